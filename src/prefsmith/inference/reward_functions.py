"""Reward functions with the signatures that TRL and verl call."""

import json
import os
import weakref
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.settings.model import RolloutSettings
from prefsmith.core.settings.serving import JudgedRewardSettings
from prefsmith.inference.client import prefsmith_reward
from prefsmith.inference.client.prefsmith_reward import Scores, compute_score, encode_json

if TYPE_CHECKING:
    from prefsmith.inference.group_ranking import GroupRanker
    from prefsmith.inference.reward_model import RewardModel

__all__ = ["RewardFunction", "compute_score"]


class RewardFunction(prefsmith_reward.RewardFunction):
    """A picklable callable for `reward_funcs` of TRL's GRPOTrainer and RLOOTrainer.

    Args:
        model: The URL of a `prefsmith serve` server, a loaded `RewardModel`, or a model to load in this
            process at the first call. An unpickled function loads its model again. It is optional with the
            setting `judge`.
        name: The name under which TRL logs the reward.
        tools: Tool definitions to pass to the chat template.
        unscorable: For a rollout that cannot be scored, such as an overlong one: "raise", "skip" to return
            None, or a number to return as its reward. The default is a server's `--unscorable`, or "raise".
        **settings: Fields of `prefsmith.settings.JudgedRewardSettings`. Not allowed with a URL.

    Attributes:
        unscorable_counts: The number of rollouts that were skipped or given the floor, by reason.
        abstention_counts: The number of the judges' comparisons without a verdict, by reason.

    Raises:
        PrefsmithError: A setting is invalid, is given together with a URL, or differs from a loaded
            model's.
    """

    def __init__(
        self,
        model: StrPath | RewardModel | None = None,
        name: str = "prefsmith",
        tools: Any = None,
        unscorable: str | float | None = None,
        **settings: Any,
    ) -> None:
        self._settings = options = JudgedRewardSettings.from_values(settings)
        self._model_settings = {
            name: settings[name] for name in settings.keys() & RolloutSettings.model_fields
        }
        if not isinstance(model, str | os.PathLike | None):
            from prefsmith.inference.reward_model import RewardModel

            if not isinstance(model, RewardModel):
                raise PrefsmithError(
                    f"`model` must be a URL, a path, a Hub id or a RewardModel, not {type(model).__name__}."
                )
            model.check_settings_match(options)
            self._model = model
            self._model_settings = model.settings.model_dump(exclude_unset=True)
            model = model.location
        self._model_name = None if model is None else str(model)
        self._is_remote = str(model).startswith(("http://", "https://"))
        if self._is_remote and settings:
            raise PrefsmithError(f"`{next(iter(settings))}` cannot be set for a URL. Pass it to `serve`.")
        options.check_reward_sources(has_model=model is not None)
        super().__init__(str(model), name, tools, unscorable)
        self._has_judges = bool(options.judge)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_model", "_ranker")}

    def close(self) -> None:
        """Release the judges' reply store for another function or process. A later call reopens it."""
        if ranker := vars(self).pop("_ranker", None):
            ranker.close()

    @cached_property
    def _model(self) -> RewardModel | None:
        if self._model_name is None:
            return None
        from prefsmith.inference.reward_model import RewardModel

        return RewardModel(self._model_name, **self._model_settings)

    @cached_property
    def _ranker(self) -> GroupRanker:
        from prefsmith.inference.group_ranking import GroupRanker

        ranker = GroupRanker(self._settings, self._model)
        weakref.finalize(self, ranker.close)
        return ranker

    def _create_connection(self, url: str) -> None:
        if self._is_remote:
            super()._create_connection(url)

    def _compute_scores(self, rollouts: list[dict[str, Any]], keeps_groups: bool) -> Scores:
        if self._is_remote:
            return super()._compute_scores(rollouts, keeps_groups)
        from prefsmith.inference import unscorable

        # The model gets the values that a server would, so arrays become lists.
        rollouts = json.loads(encode_json(rollouts))
        policy = "raise" if self._unscorable is None else self._unscorable
        rewards: list[unscorable.Reward] = []
        abstention_counts = Counter[str]()
        if model := self._model:
            encodings = model.encode_conversations(rollouts, self._tools, allow_unscorable=True)
            unscorable.check_scorable(encodings, policy)
            sequences = unscorable.select_scorable(encodings)
            rewards = unscorable.insert_unscorable(
                encodings, model.score_tokens(sequences) if sequences else []
            )
        if self._has_judges:
            parsed_rollouts = self._ranker.parser.parse_rollouts(rollouts, self._tools)
            unscorable.check_scorable(parsed_rollouts, policy)
            future = self._ranker.submit_rollouts(parsed_rollouts, rewards)
            try:
                group_rewards = future.result()
            finally:
                future.cancel()  # After Ctrl-C, no further wave is paid for.
            rewards, abstention_counts = group_rewards.rewards, group_rewards.abstention_counts
        return Scores(
            unscorable.apply_policy(rewards, policy), unscorable.find_unscorable(rewards), abstention_counts
        )
