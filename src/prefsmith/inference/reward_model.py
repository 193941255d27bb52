"""`RewardModel`: scores conversations in the calling process."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.pair import Message
from prefsmith.core.settings.model import RewardSettings, RolloutSettings
from prefsmith.data.messages import build_rollouts
from prefsmith.inference.conversations import ConversationEncoder, Tools
from prefsmith.inference.encoder_pool import EncoderPool, choose_worker_count
from prefsmith.inference.rollout_checks import check_responses_distinguishable
from prefsmith.inference.row_tasks import ConversationGroup
from prefsmith.inference.scoring_pipeline import GroupResult, ScoringPipeline
from prefsmith.model.hardware import choose_devices
from prefsmith.model.packing import Tokens
from prefsmith.model.pretrained import PretrainedModelLoader, load_policy_renderer
from prefsmith.model.scorer import Scorer

# A smaller job is done before workers have repaid the time to copy the tokenizer to them.
_MIN_CONVERSATIONS_FOR_WORKERS = 1024
_CONVERSATIONS_PER_TASK = 128
_MODEL_FILE_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja", ".npy")


class RewardModel:
    """A trained reward model, loaded in this process.

    Args:
        model: A model directory or a Hugging Face Hub id.
        expected_count: The number of conversations that will be scored. On a GPU, the worker processes for a
            large job then start while the model loads, and otherwise at the first large call.
        **settings: Fields of `prefsmith.settings.RolloutSettings`.

    Raises:
        PrefsmithError: A setting is invalid, `model` cannot be loaded as a reward model, or `normalize` is
            set and `model` has no reference statistics.
    """

    def __init__(self, model: StrPath, *, expected_count: int = 0, **settings: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            raise PrefsmithError(f"`model` must be a directory or a Hub id, not {type(model).__name__}.")
        self.name = str(model)
        self.settings = options = RolloutSettings.from_values(settings)
        self._gpu_count = sum(device.type == "cuda" for device in choose_devices(options.device))
        self.encoder_pool = EncoderPool()
        try:
            self.start_workers_if_needed(expected_count)
            self._load_model(model, options)
        except BaseException:
            self.encoder_pool.stop_workers()
            raise
        self.pipeline = ScoringPipeline(self.encoder_pool, self.scorer, self._reward_mean, self._reward_std)

    def _load_model(self, model: StrPath, options: RolloutSettings) -> None:
        model_loader = PretrainedModelLoader(model, options)
        self._directory = Path(model_loader.name).resolve() if Path(model_loader.name).is_dir() else None
        self.location: StrPath = self._directory or self.name
        self._file_versions = self._list_file_versions()
        self._reward_mean = 0.0
        self._reward_std = 1.0
        if options.normalize:
            if not hasattr(model_loader.config, "std"):
                raise PrefsmithError(
                    f"--normalize: {model} has no reference mean and standard deviation. "
                    "Train it with --normalize-to DATA."
                )
            self._reward_mean = model_loader.config.mean
            self._reward_std = model_loader.config.std
        policy_renderer = (
            load_policy_renderer(options.policy, options.trust_remote_code) if options.policy else None
        )
        self.encoder = ConversationEncoder(model_loader.renderer, policy_renderer)
        self.encoder_pool.set_encoder(self.encoder)
        self.scorer = Scorer.from_pretrained(model_loader, options)
        self.dtype = str(self.scorer.dtype).removeprefix("torch.")

    def score(self, conversations: Iterable[Any], tools: Tools = None) -> list[float]:
        """Score complete conversations.

        Args:
            conversations: Each is a list of messages that ends with an assistant message, a string in a chat
                template, or a dict with the keys `prompt` and `response`.
            tools: Tool definitions to pass to the chat template.

        Returns:
            One reward per conversation, in order.

        Raises:
            PrefsmithError: A conversation is malformed or exceeds the token limit.
        """
        if isinstance(conversations, str):
            raise PrefsmithError("`conversations` is a single string. Pass a list of conversations.")
        return self.score_tokens(self.encode_conversations(list(conversations), tools))

    def encode_conversations(
        self, conversations: Sequence[Any], tools: Tools, allow_unscorable: bool = False
    ) -> list[Any]:
        """Run `ConversationEncoder.encode_conversations`, in worker processes for a large job."""
        self.start_workers_if_needed(len(conversations))
        if len(conversations) <= _CONVERSATIONS_PER_TASK or not self.encoder_pool.worker_count:
            return self.encoder.encode_conversations(conversations, tools, 1, allow_unscorable)
        tasks = (
            (conversations[start : start + _CONVERSATIONS_PER_TASK], tools, start + 1, allow_unscorable)
            for start in range(0, len(conversations), _CONVERSATIONS_PER_TASK)
        )
        sequence_lists = self.encoder_pool.map_tasks(ConversationEncoder.encode_conversations, tasks)
        return list(chain.from_iterable(sequence_lists))

    def score_tokens(self, sequences: Sequence[Tokens]) -> list[float]:
        """Return one reward per sequence of token ids."""
        return self.pipeline.normalize_rewards(self.scorer.score_sequences(sequences))

    def score_responses(
        self, prompt: str | Sequence[Message], responses: Iterable[Any], tools: Tools = None
    ) -> list[float]:
        """Score several responses to one prompt. The prompt is computed once.

        Args:
            prompt: A string or a list of messages.
            responses: Each is a string or a list of messages.
            tools: Tool definitions to pass to the chat template.

        Returns:
            One reward per response, in order.

        Raises:
            PrefsmithError: A conversation is malformed or exceeds the token limit, or the responses
                differ only in a field that the chat template omits.
        """
        rollouts = build_rollouts(prompt, responses)
        rewards = self.score(rollouts, tools)
        check_responses_distinguishable(rollouts, rewards)
        return rewards

    def score_groups(
        self, groups: Sequence[ConversationGroup], on_progress: Callable[[int], object] = int
    ) -> list[GroupResult]:
        """Score groups of conversations, without raising for a group that cannot be scored.

        Args:
            groups: Each is a sequence of (messages, tools).
            on_progress: Receives the number of newly finished groups.

        Returns:
            For each group, its rewards, or `Unscorable` if any of its conversations cannot be scored.
        """
        self.start_workers_if_needed(sum(map(len, groups)))
        return self.pipeline.score_groups(groups, on_progress)

    def get_location(self) -> StrPath:
        """Return the model's directory or Hub id, for reading its other files.

        Raises:
            PrefsmithError: The directory has changed since the model was loaded.
        """
        if self._list_file_versions() != self._file_versions:
            raise PrefsmithError(f"The files of {self.name} changed after it was loaded. Load it again.")
        return self.location

    def check_settings_match(self, settings: RewardSettings) -> None:
        """Raise `PrefsmithError` if `settings` has an explicit value that the model was not loaded with."""
        for name in sorted(settings.model_fields_set & RolloutSettings.model_fields.keys()):
            if getattr(settings, name) != getattr(self.settings, name):
                raise PrefsmithError(f"`{name}` cannot change a loaded model. Pass it to `RewardModel`.")

    def start_workers_if_needed(self, conversation_count: int) -> None:
        if conversation_count >= _MIN_CONVERSATIONS_FOR_WORKERS:
            self.encoder_pool.start_workers(choose_worker_count(self._gpu_count))

    def _list_file_versions(self) -> list[tuple[str, int, int]]:
        """Return the name, size and modification time of each weight and config file of a local model."""
        paths = sorted(self._directory.glob("[!.]*")) if self._directory else []
        return [
            (path.name, path.stat().st_size, path.stat().st_mtime_ns)
            for path in paths
            if path.is_file() and path.suffix in _MODEL_FILE_SUFFIXES
        ]
