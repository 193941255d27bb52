"""Scores a stream of rows, and overlaps a GPU's work with reading, tokenizing, packing and writing."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch

from prefsmith.core.errors import Unscorable
from prefsmith.inference.encoder_pool import EncoderPool
from prefsmith.inference.row_tasks import (
    Chunk,
    ConversationGroup,
    EncodedPart,
    GroupBatch,
    encode_part,
    read_chunk,
    split_into_parts,
)
from prefsmith.model.scorer import Scorer

GroupResult = list[float] | Unscorable

# A part's characters per token of the token budget. This fills about four packs, the last one partly.
_PART_CHARACTERS_PER_TOKEN = 25
# A GPU is idle until a job's first part is ready, so that one is small. Each next one is ready in time.
_FIRST_PART_FRACTIONS = (0.2, 0.25, 0.3, 0.4, 0.5, 0.65, 0.8)
# Padded batches gain from sorting more sequences by length.
_PADDED_PART_MULTIPLE = 8
_CPU_PART_CHARACTERS = 2**23
# Reading takes about a fifth of the workers' time, and a chunk is several megabytes.
_CHUNKS_PER_WORKER = 0.25


@dataclass(frozen=True)
class ScoringPipeline:
    """`pool` reads chunks and encodes their parts. The calling thread submits them and yields the results."""

    pool: EncoderPool
    scorer: Scorer
    reward_mean: float
    reward_std: float

    def normalize_rewards(self, raw_rewards: torch.Tensor) -> list[float]:
        return ((raw_rewards - self.reward_mean) / self.reward_std).tolist()

    def iter_scored_rows[Row](
        self, batches: Iterable[GroupBatch[Row]], on_progress: Callable[[int], object]
    ) -> Iterator[tuple[Row, GroupResult]]:
        """Yield each row of `batches` with its result, in order."""
        part_sizes = self._get_part_sizes()
        tasks = ((batch, part_sizes[-1:] if index else part_sizes) for index, batch in enumerate(batches))
        return self._score_chunks(self.pool.map_tasks(read_chunk, tasks, _CHUNKS_PER_WORKER), on_progress)

    def score_groups(
        self, groups: Sequence[ConversationGroup], on_progress: Callable[[int], object]
    ) -> list[GroupResult]:
        chunk = Chunk(groups, split_into_parts(groups, self._get_part_sizes()))
        return [result for _, result in self._score_chunks([chunk], on_progress)]

    def _get_part_sizes(self) -> list[int]:
        """The sizes do not depend on the workers, because the last digits of a reward depend on its batch."""
        if not self.scorer.is_asynchronous:
            return [_CPU_PART_CHARACTERS]
        size = _PART_CHARACTERS_PER_TOKEN * self.scorer.token_budget
        if not self.scorer.get_pack_planner():
            size *= _PADDED_PART_MULTIPLE
        return [*(int(fraction * size) for fraction in _FIRST_PART_FRACTIONS), size]

    def _score_chunks(
        self, chunks: Iterable[Chunk], on_progress: Callable[[int], object]
    ) -> Iterator[tuple[Any, GroupResult]]:
        started_chunks: deque[Chunk] = deque()

        def iter_tasks() -> Iterator[tuple[Any, ...]]:
            for chunk in chunks:
                if chunk.parts:
                    started_chunks.append(chunk)
                    yield from ((part, self.scorer.get_pack_planner()) for part in chunk.parts)

        encoded_parts = self.pool.map_tasks(encode_part, iter_tasks())
        pending_results: Iterator[tuple[Any, GroupResult]] = iter(())
        for first_part in encoded_parts:
            chunk = started_chunks.popleft()
            parts = chain([first_part], islice(encoded_parts, len(chunk.parts) - 1))
            submissions = [self._submit_part(part, on_progress) for part in parts]
            # A chunk is yielded after the next one is submitted, so a GPU has work while the caller writes.
            yield from pending_results
            pending_results = _iter_results(chunk.rows, submissions)
        yield from pending_results

    def _submit_part(
        self, part: EncodedPart, on_progress: Callable[[int], object]
    ) -> Callable[[], dict[int, GroupResult]]:
        """Queue the forward passes of `part`. The returned function waits for the result of each row."""
        results: dict[int, GroupResult] = dict(part.errors_by_row)
        sequence_counts_by_row = part.sequence_counts_by_row
        plan = part.inputs
        if isinstance(plan, list):
            plan = self.scorer.plan_scoring(plan, len(sequence_counts_by_row))
        on_progress(len(part.errors_by_row))
        wait_for_rewards = self.scorer.submit_plan(plan, on_progress)

        def wait_for_results() -> dict[int, GroupResult]:
            rewards = iter(self.normalize_rewards(wait_for_rewards()))
            for index, sequence_count in sequence_counts_by_row.items():
                results[index] = list(islice(rewards, sequence_count))
            return results

        return wait_for_results


def _iter_results(
    rows: Sequence[Any], submissions: list[Callable[[], dict[int, GroupResult]]]
) -> Iterator[tuple[Any, GroupResult]]:
    results: dict[int, GroupResult] = {}
    for wait_for_results in submissions:
        results |= wait_for_results()
    yield from ((row, results[index]) for index, row in enumerate(rows))
