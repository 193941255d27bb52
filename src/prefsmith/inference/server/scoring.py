"""Scores a request's inputs with the model and the judges, and applies the policy for unscorable ones."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from prefsmith.core.errors import Unscorable
from prefsmith.core.pair import get_message_text
from prefsmith.core.progress import log
from prefsmith.inference.client.prefsmith_reward import GROUPS_REQUIRED_STATUS_CODE
from prefsmith.inference.group_ranking import GroupRanker, GroupRewards
from prefsmith.inference.server.batching import Batcher, check_queue_capacity
from prefsmith.inference.server.encoding import InputParser, RequestEncoder
from prefsmith.inference.server.errors import HttpError
from prefsmith.inference.server.metrics import Metrics
from prefsmith.inference.unscorable import (
    Reward,
    apply_policy,
    check_scorable,
    find_unscorable,
    insert_unscorable,
    select_scorable,
)

_GROUPS_REQUIRED_MESSAGE = (
    "This server has --judge, so its rewards are relative, and a request needs all rollouts of a prompt. "
    "Use /rank, `score_responses`, or /score with `complete_groups`. From this server's "
    "/prefsmith_reward.py, use `RewardFunction` in TRL, `compute_group_rewards` with slime's --group-rm, or "
    "`compute_scores` on whole batches. For a trainer that sends single rollouts, such as verl or OpenRLHF, "
    "train a model on the output of `prefsmith judge`, and serve that alone."
)


@dataclass(frozen=True)
class ScoredInputs:
    """The reward and the token count of each input of a request."""

    rewards: list[Any]  # None for a skipped input.
    token_counts: list[int]
    unscorable_reasons: dict[int, str]  # By index, for the inputs that were skipped or got the floor.
    group_rewards: GroupRewards | None  # None without judges.


@dataclass(frozen=True)
class ServedModel:
    request_encoder: RequestEncoder
    batcher: Batcher


@dataclass
class ScoringService:
    """The scoring path that all routes share. It has a `model`, a `ranker` or both."""

    model_name: str
    max_tokens: int | None
    model: ServedModel | None
    ranker: GroupRanker | None
    metrics: Metrics
    unscorable_policy: str | float
    reasoning: str | None
    max_queued_count: int
    _judging_count: int = field(default=0, init=False)  # Conversations that wait for the judges.

    def __post_init__(self) -> None:
        self.metrics.queued_conversations.set_function(self._count_queued_conversations)

    def check_capacity(self, conversation_count: int) -> None:
        check_queue_capacity(conversation_count, self._count_queued_conversations(), self.max_queued_count)

    async def score_inputs(
        self,
        inputs: Sequence[Any],
        tools: Any = None,
        parse_input: InputParser | None = None,
        policy: str | float | None = None,
        has_complete_groups: bool = False,
    ) -> ScoredInputs:
        """Score `inputs`, which `parse_input` converts. An invalid input raises before any is queued.

        `policy` defaults to `unscorable_policy`, except for "skip", which a route must request.
        Judges require `has_complete_groups`: that `inputs` has all rollouts of each of its prompts.
        """
        if self.ranker and not has_complete_groups:
            raise HttpError(GROUPS_REQUIRED_STATUS_CODE, _GROUPS_REQUIRED_MESSAGE)
        if policy is None:
            policy = "raise" if self.unscorable_policy == "skip" else self.unscorable_policy
        self.check_capacity(len(inputs))
        rewards: list[Reward] = []
        token_counts = [0] * len(inputs)
        group_rewards = None
        if self.model:
            encoded_inputs = await self.model.request_encoder.encode_inputs(inputs, tools, parse_input)
            encodings = [encoding for encoding, _ in encoded_inputs]
            response_lengths = [length for _, length in encoded_inputs]
            token_counts = [0 if isinstance(item, Unscorable) else len(item) for item in encodings]
            self._check_scorable(encodings, policy)
            sequences = select_scorable(encodings)
            rewards = insert_unscorable(encodings, await self.model.batcher.compute_rewards(sequences))
        if self.ranker:
            group_rewards, response_lengths = await self._rank_inputs(
                self.ranker, inputs, tools, rewards, policy
            )
            rewards = group_rewards.rewards
        self._record_unscorable(rewards, policy)
        final_rewards = apply_policy(rewards, policy)
        unscorable_reasons = find_unscorable(rewards)
        scored_indices = [index for index in range(len(inputs)) if index not in unscorable_reasons]
        self.metrics.observe_rewards(
            [final_rewards[index] for index in scored_indices],
            [response_lengths[index] for index in scored_indices],
        )
        return ScoredInputs(final_rewards, token_counts, unscorable_reasons, group_rewards)

    async def _rank_inputs(
        self,
        ranker: GroupRanker,
        inputs: Sequence[Any],
        tools: Any,
        model_rewards: list[Reward],
        policy: str | float,
    ) -> tuple[GroupRewards, list[int]]:
        """Return the judges' result, and the character count of each response."""
        self._judging_count += len(inputs)
        try:
            rollouts = await asyncio.to_thread(ranker.parser.parse_rollouts, inputs, tools)
            self._check_scorable(rollouts, policy)
            group_rewards = await asyncio.wrap_future(ranker.submit_rollouts(rollouts, model_rewards))
        finally:
            self._judging_count -= len(inputs)
        self.metrics.observe_comparisons(group_rewards)
        responses = ([] if isinstance(rollout, Unscorable) else rollout.response for rollout in rollouts)
        return group_rewards, [
            sum(len(get_message_text(message)) for message in response if message["role"] == "assistant")
            for response in responses
        ]

    def _count_queued_conversations(self) -> int:
        return self._judging_count + (self.model.batcher.queued_count if self.model else 0)

    def _check_scorable(self, items: Sequence[object], policy: str | float) -> None:
        """Fail a request with the policy "raise" before it is queued."""
        if policy == "raise":
            self._record_unscorable(items, policy)
            check_scorable(items, policy)

    def _record_unscorable(self, items: Sequence[object], policy: str | float) -> None:
        action = policy if isinstance(policy, str) else "floor"
        for reason, count in Counter(find_unscorable(items).values()).items():
            self.metrics.unscorable_conversations.labels(reason, action).inc(count)
            log.warning("Unscorable conversations: count=%d, reason=%s, action=%s.", count, reason, action)
