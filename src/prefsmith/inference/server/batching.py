"""Dynamic batching: all requests share one queue, which only the event loop accesses."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from prefsmith.core.progress import log
from prefsmith.inference.server.errors import HttpError
from prefsmith.inference.server.metrics import Metrics
from prefsmith.model.packing import Tokens

if TYPE_CHECKING:
    from prefsmith.inference.reward_model import RewardModel

# A batch holds the tokens of this many forward passes, counted before prefix sharing. A larger batch would
# only delay its first responses.
_FORWARD_PASSES_PER_BATCH = 8


@dataclass(eq=False)
class _Request:
    sequences: Sequence[Tokens]
    future: asyncio.Future[list[float]]
    dequeued_count: int = 0  # Leading `sequences` that have been assigned to a batch.
    rewards: list[float] = field(default_factory=list)


# The sequences that each request contributes to a batch.
_Batch = dict[_Request, Sequence[Tokens]]


def check_queue_capacity(conversation_count: int, queued_count: int, max_queued_count: int) -> None:
    """Raise `HttpError` 413 if the conversations exceed the queue's capacity, or 429 if it is full."""
    if conversation_count > max_queued_count:
        raise HttpError(
            413, f"A request can have at most {max_queued_count:,} conversations. Split the request."
        )
    if queued_count + conversation_count > max_queued_count:
        raise HttpError(429, "The queue is full. Try again shortly, or raise --max-queue.")


class Batcher:
    """Queues tokenized conversations, and scores whatever is queued in batches on `executor`."""

    def __init__(
        self, model: RewardModel, executor: Executor, max_queued_count: int, metrics: Metrics
    ) -> None:
        self._model = model
        self._executor = executor
        self._metrics = metrics
        self._max_queued_count = max_queued_count
        self.queued_count = 0  # Conversations, not requests.
        self._queue: OrderedDict[_Request, None] = OrderedDict()
        self._drain_task: asyncio.Task[None] | None = None

    async def compute_rewards(self, sequences: Sequence[Tokens]) -> list[float]:
        """Return one reward per sequence. Cancelling the call removes its sequences from the queue."""
        if not sequences:
            return []
        check_queue_capacity(len(sequences), self.queued_count, self._max_queued_count)
        request = _Request(sequences, asyncio.get_running_loop().create_future())
        self._queue[request] = None
        self.queued_count += len(sequences)
        if not self._drain_task or self._drain_task.done():
            self._drain_task = asyncio.create_task(self._drain_queue())
        try:
            return await request.future
        finally:
            self._queue.pop(request, None)
            self.queued_count -= len(sequences) - request.dequeued_count

    async def _drain_queue(self) -> None:
        while self._queue:
            await self._process_batch(self._dequeue_batch())

    def _dequeue_batch(self) -> _Batch:
        batch = {}
        token_budget = _FORWARD_PASSES_PER_BATCH * self._model.scorer.total_token_budget
        while self._queue and token_budget > 0:
            request = next(iter(self._queue))
            start_index = request.dequeued_count
            while request.dequeued_count < len(request.sequences) and token_budget > 0:
                token_budget -= len(request.sequences[request.dequeued_count])
                request.dequeued_count += 1
            batch[request] = request.sequences[start_index : request.dequeued_count]
            self.queued_count -= len(batch[request])
            # Round-robin, so that a large request does not block the requests behind it.
            self._queue.move_to_end(request)
            if request.dequeued_count == len(request.sequences):
                del self._queue[request]
        return batch

    async def _process_batch(self, batch: _Batch) -> None:
        """Score `batch` and resolve its requests. On failure, bisect it so that only the cause fails."""
        batch = {request: sequences for request, sequences in batch.items() if not request.future.done()}
        all_sequences = [sequence for sequences in batch.values() for sequence in sequences]
        if not all_sequences:
            return
        try:
            scoring_future = self._executor.submit(self._score_sequences, all_sequences)
            rewards = iter(await asyncio.wrap_future(scoring_future))
        except Exception as error:
            requests = list(batch)
            if len(requests) > 1:
                for half in (requests[::2], requests[1::2]):
                    await self._process_batch({request: batch[request] for request in half})
            elif not requests[0].future.done():
                log.error("Scoring failed: %s: %s", type(error).__name__, error)
                requests[0].future.set_exception(HttpError(500, f"Scoring failed: {error}"))
            return
        for request, sequences in batch.items():
            request.rewards += [next(rewards) for _ in sequences]
            if len(request.rewards) == len(request.sequences) and not request.future.done():
                request.future.set_result(request.rewards)

    def _score_sequences(self, sequences: list[Tokens]) -> list[float]:
        scorer = self._model.scorer
        previous_reused_count = scorer.reused_token_count
        try:
            rewards = self._model.score_tokens(sequences)
        except Exception:
            # A non-finite value in one response can spread to the cached prefix that other responses share.
            scorer.clear_prefix_caches()
            raise
        self._metrics.batch_size.observe(len(sequences))
        self._metrics.scored_tokens.inc(sum(map(len, sequences)))
        self._metrics.reused_tokens.inc(scorer.reused_token_count - previous_reused_count)
        return rewards
