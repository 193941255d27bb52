"""Rewards from judges: a tournament among the rollouts of each prompt, with model rewards as the prior."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from scipy.special import logit

from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.core.pair import Pair, hash_messages
from prefsmith.core.settings.serving import JudgedRewardSettings
from prefsmith.inference.comparison_worker import ComparisonWorker, Waves
from prefsmith.inference.conversations import ConversationEncoder
from prefsmith.inference.judge_health import is_usable
from prefsmith.inference.judged_rollouts import JudgedRollout, RolloutParser
from prefsmith.inference.tournament import Match, Tournament
from prefsmith.inference.unscorable import Reward
from prefsmith.judging.backends.base import REFUSED, TOO_LONG
from prefsmith.judging.judge_client import CUT_OFF, UNREADABLE

if TYPE_CHECKING:
    from prefsmith.inference.reward_model import RewardModel

_UNSCORABLE_DETAILS = {
    TOO_LONG: "two responses of its length exceed the judge's context window",
    REFUSED: "the judge refused it",
    CUT_OFF: "the judge's replies about it were cut off at the token limit (,reply=TOKENS in --judge)",
    UNREADABLE: "the judge's replies about it have no valid answer",
}


@dataclass
class GroupRewards:
    """One reward per rollout, and the counts of the comparisons behind them."""

    rewards: list[Reward]
    pairing_count: int = 0  # All pairs of distinct responses to the same prompt.
    comparison_count: int = 0  # Pairs that were sent to the judges, including cached ones.
    abstention_counts: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class _Candidate:
    """A distinct response to a prompt."""

    rollout: JudgedRollout
    indices: list[int]  # Of the rollouts that have this response.
    prior_reward: float


class GroupRanker:
    """Ranks rollouts with the judges of `settings`. It is thread-safe. Call `close` to release the replies.

    Raises:
        PrefsmithError: A judge, a gold file or the policy is invalid.
    """

    def __init__(self, settings: JudgedRewardSettings, model: RewardModel | None) -> None:
        self._opponent_count = settings.opponents
        self._has_model = model is not None
        self._max_gap = float(logit(settings.sure)) if model else math.inf
        self._reward_per_log_odds = 1.0
        encoder = None
        if model:
            encoder = model.encoder
            self._reward_per_log_odds = 1 / model.pipeline.reward_std
        elif settings.policy:
            from prefsmith.model.pretrained import load_policy_renderer

            renderer = load_policy_renderer(settings.policy, settings.trust_remote_code)
            encoder = ConversationEncoder(renderer, renderer)
        self.parser = RolloutParser(
            encoder, model.encoder.renderer.reasoning if model else settings.reasoning
        )
        self._worker = ComparisonWorker(settings)
        self.session = self._worker.session

    def submit_rollouts(
        self, rollouts: Sequence[JudgedRollout | Unscorable], model_rewards: Sequence[Reward]
    ) -> Future[GroupRewards]:
        """Rank the rollouts of each prompt. `model_rewards` is empty if there is no model.

        The future raises `PrefsmithError` if a judge is unavailable, if `max_cost` is reached, or if a prompt
        has a single rollout and there is no model.
        """
        return self._worker.submit_job(self._rank_rollouts(rollouts, model_rewards or [0.0] * len(rollouts)))

    def close(self) -> None:
        self._worker.close()

    def _rank_rollouts(
        self, rollouts: Sequence[JudgedRollout | Unscorable], prior_rewards: Sequence[Reward]
    ) -> Waves[GroupRewards]:
        result = GroupRewards(
            [
                rollout if isinstance(rollout, Unscorable) else reward
                for rollout, reward in zip(rollouts, prior_rewards, strict=True)
            ]
        )
        groups = _group_candidates(rollouts, result.rewards)
        # An unscorable rollout may be the second one of any group.
        if not self._has_model and not any(isinstance(rollout, Unscorable) for rollout in rollouts):
            for first_candidate, *other_candidates in groups:
                if not other_candidates and len(first_candidate.indices) == 1:
                    raise PrefsmithError(
                        f"Conversation {first_candidate.indices[0] + 1} is the only rollout of its prompt, "
                        "so the judges have nothing to compare it with. Sample at least 2 rollouts per "
                        "prompt, also for validation, or add a reward model."
                    )
        result.pairing_count = sum(math.comb(len(candidates), 2) for candidates in groups)
        yield from _merge_waves([self._rank_candidates(candidates, result) for candidates in groups])
        return result

    def _rank_candidates(self, candidates: list[_Candidate], result: GroupRewards) -> Waves[None]:
        """Run the tournament of one prompt, and write its rewards and counts to `result`."""
        prior_scores = [candidate.prior_reward / self._reward_per_log_odds for candidate in candidates]
        tournament = Tournament(prior_scores, self._opponent_count, self._max_gap)
        failures: dict[Match, str] = {}  # The reason code of each match that no judge answered.
        answered_indices: set[int] = set()

        def judge_matches(matches: list[Match]) -> Waves[None]:
            judgements = yield [
                _build_pair(candidates[first], candidates[second]) for first, second in matches
            ]
            outcomes = {}
            for match, judgement in zip(matches, judgements, strict=True):
                if not is_usable(judgement):
                    failures[match] = str(judgement.abstention_reason)
                    continue
                failures.pop(match, None)
                answered_indices.update(match)
                outcomes[match] = judgement.probability
                result.abstention_counts.update(filter(None, [judgement.abstention_reason]))
            tournament.add_outcomes(outcomes)

        while matches := tournament.select_matches():
            result.comparison_count += len(matches)
            yield from judge_matches(matches)
        if failures:  # A transient failure must not cost a rollout its reward.
            yield from judge_matches(list(failures))
        result.abstention_counts.update(failures.values())
        # With a model, every rollout has a reward without the judges.
        if failures and not self._has_model:
            scorable = yield from _remove_unscorable(candidates, failures, answered_indices, result)
            if len(scorable) < len(candidates):
                return (yield from self._rank_candidates(scorable, result))
        tournament.add_outcomes(_assign_forfeits(failures))
        for candidate, adjustment in zip(candidates, tournament.adjustments.tolist(), strict=True):
            for index in candidate.indices:
                result.rewards[index] = candidate.prior_reward + adjustment * self._reward_per_log_odds
        return None


def _group_candidates(
    rollouts: Sequence[JudgedRollout | Unscorable], prior_rewards: Sequence[Reward]
) -> list[list[_Candidate]]:
    """Return the candidates of each prompt, sorted by hash so that the order of `rollouts` has no effect."""
    groups: defaultdict[str, dict[str, _Candidate]] = defaultdict(dict)
    for index, (rollout, reward) in enumerate(zip(rollouts, prior_rewards, strict=True)):
        if not (isinstance(rollout, Unscorable) or isinstance(reward, Unscorable)):
            group = groups[hash_messages(rollout.prompt)]
            candidate = group.setdefault(hash_messages(rollout.response), _Candidate(rollout, [], reward))
            candidate.indices.append(index)
    return [[group[response_hash] for response_hash in sorted(group)] for group in groups.values()]


def _build_pair(first: _Candidate, second: _Candidate) -> Pair:
    return Pair(
        first.rollout.prompt, first.rollout.response, second.rollout.response, tools=first.rollout.tools
    )


def _remove_unscorable(
    candidates: list[_Candidate], failures: dict[Match, str], answered_indices: set[int], result: GroupRewards
) -> Waves[list[_Candidate]]:
    """Mark in `result` the candidates that caused `failures`, and return the others.

    A comparison of a suspect with itself shows whether it or its opponent is the cause. If none is, the
    candidates that are not in `answered_indices` are unscorable.
    """
    suspect_reasons = {
        index: reason
        for match, reason in failures.items()
        for index in match
        if index not in answered_indices or reason in (TOO_LONG, REFUSED)
    }
    if not suspect_reasons:
        return candidates
    judgements = yield [_build_pair(candidates[index], candidates[index]) for index in suspect_reasons]
    removal_reasons = {
        index: reason
        for (index, reason), judgement in zip(suspect_reasons.items(), judgements, strict=True)
        if not is_usable(judgement)
        and (index not in answered_indices or judgement.abstention_reason == reason)
    } or {index: reason for index, reason in suspect_reasons.items() if index not in answered_indices}
    for candidate_index, reason in removal_reasons.items():
        for index in candidates[candidate_index].indices:
            result.rewards[index] = Unscorable(reason, _UNSCORABLE_DETAILS[reason])
    return [candidate for index, candidate in enumerate(candidates) if index not in removal_reasons]


def _assign_forfeits(failures: dict[Match, str]) -> dict[Match, float]:
    """Return a loss for the side of each failed match that has more failures, so that they hide no losses."""
    matches = [match for match, reason in failures.items() if reason != TOO_LONG]
    failure_counts = Counter(index for match in matches for index in match)
    return {
        (first, second): float(failure_counts[first] < failure_counts[second])
        for first, second in matches
        if failure_counts[first] != failure_counts[second]
    }


def _merge_waves(tournaments: list[Waves[None]]) -> Waves[None]:
    """Run `tournaments` in lockstep, so that the number of waves does not grow with their count."""
    pairs_by_tournament = {waves: pairs for waves in tournaments if (pairs := next(waves, None))}
    while pairs_by_tournament:
        judgements = iter((yield [pair for pairs in pairs_by_tournament.values() for pair in pairs]))
        for waves, pairs in list(pairs_by_tournament.items()):
            try:
                pairs_by_tournament[waves] = waves.send(list(islice(judgements, len(pairs))))
            except StopIteration:
                del pairs_by_tournament[waves]
