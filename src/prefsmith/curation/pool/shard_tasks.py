"""Per-shard computations that need no model."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from prefsmith.core.pair import normalize_name
from prefsmith.core.settings.data import SplitBy
from prefsmith.curation.pool.folds import Folds
from prefsmith.curation.pool.row_metadata import IndexArray
from prefsmith.curation.pool.shard_cache import ShardResult, read_shard_result
from prefsmith.curation.pool.shards import Shard
from prefsmith.data.text.containment import ContainmentIndex
from prefsmith.data.text.sketches import SKETCH_VERSION, compute_pair_sketches


@dataclass(frozen=True)
class HeadDifferenceTask:
    """Applies the head of each pair's fold to the pair's stored features."""

    key: str
    features_directory: Path
    heads: NDArray[np.float32]  # [folds, width]
    folds: Folds

    def __call__(self, shard: Shard, row_indices: IndexArray) -> ShardResult:
        features = read_shard_result(self.features_directory, shard, row_indices)
        heads = self.heads[self.folds.get_folds(shard.load_metadata()["prompt"][row_indices])]
        return ShardResult(
            np.einsum("ij,ij->i", features.values, heads, dtype=np.float32), features.exclusions
        )


@dataclass(frozen=True)
class PairSketchTask:
    """Computes each pair's sketch for near-duplicate detection."""

    key: str
    split_by: SplitBy

    @classmethod
    def from_split_by(cls, split_by: SplitBy) -> PairSketchTask:
        return cls(f"sketches-{SKETCH_VERSION}-{split_by}", split_by)

    def __call__(self, shard: Shard, row_indices: IndexArray) -> ShardResult:
        return ShardResult.from_values(
            compute_pair_sketches((row.pair for row in shard.load_rows(row_indices)), self.split_by)
        )


@dataclass(frozen=True)
class ContainmentTask:
    """Computes whether a user turn of each pair contains a prompt of `index`."""

    key: str
    index: ContainmentIndex

    def __call__(self, shard: Shard, row_indices: IndexArray) -> ShardResult:
        return ShardResult.from_values(
            self.index.match_pairs(row.pair for row in shard.load_rows(row_indices))
        )


@dataclass(frozen=True)
class ScoreColumnTask:
    """Computes the difference of the two --filter-scores columns."""

    key: str
    columns: list[str]

    def __call__(self, shard: Shard, row_indices: IndexArray) -> ShardResult:
        meta_texts = shard.load_table(["meta"])["meta"].take(row_indices).to_pylist()
        return ShardResult.from_values(
            np.array([self.compute_difference(from_json(meta or "{}")) for meta in meta_texts], np.float32)
        )

    def compute_difference(self, meta: dict[str, Any]) -> float:
        """Return the chosen minus the rejected score, or NaN if either is missing or not a number."""
        cells = {normalize_name(name): value for name, value in meta.items()}
        try:
            chosen, rejected = (
                float(str(cells[normalize_name(name)]).replace(",", ".")) for name in self.columns
            )
        except KeyError, ValueError:
            return math.nan
        return chosen - rejected if abs(chosen - rejected) < 1e30 else math.nan
