"""Splits sequences into forward passes. Worker processes import this module, and have no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any, Protocol

from prefsmith.model.packing import Tokens


class BatchPlanner(Protocol):
    """A `Backbone`, or its `PackPlanner`."""

    def plan_batches(self, groups: Sequence[Sequence[Tokens]]) -> Iterator[list[int]]: ...

    def prepare_batch(self, sequences: Sequence[Tokens]) -> Any: ...


@dataclass(frozen=True)
class ScoringPlan:
    """The forward passes that score a list of sequences."""

    batches: list[Any]  # What `BatchPlanner.prepare_batch` returned.
    progress_increments: list[int]  # [batches]
    output_indices: list[int]  # [sequences], into the concatenated rewards of `batches`

    @classmethod
    def from_sequences(
        cls, sequences: Sequence[Tokens], planner: BatchPlanner, progress_total: int
    ) -> ScoringPlan:
        """Split `sequences` into batches, whose progress increments sum to `progress_total`."""
        # Duplicates are scored once, so that their rewards are exactly equal.
        keys = [sequence.tobytes() for sequence in sequences]
        unique_items = list(dict(zip(keys, sequences, strict=True)).items())
        output_index_by_key: dict[bytes, int] = {}
        batches = []
        progress_counts = [0]
        for indices in planner.plan_batches([[sequence] for _, sequence in unique_items]):
            batch_keys, batch_sequences = zip(*(unique_items[index] for index in indices), strict=True)
            batches.append(planner.prepare_batch(batch_sequences))
            output_index_by_key.update(zip(batch_keys, count(len(output_index_by_key))))
            progress_counts.append(len(output_index_by_key) * progress_total // len(unique_items))
        return cls(
            batches=batches,
            progress_increments=[stop - start for start, stop in pairwise(progress_counts)],
            output_indices=[output_index_by_key[key] for key in keys],
        )
