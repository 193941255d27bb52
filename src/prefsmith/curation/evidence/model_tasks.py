"""Per-shard computations that need a model. Each is sent to a worker, and loads its model there."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from prefsmith.core.errors import Unscorable
from prefsmith.core.files import write_path_atomically
from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.pair import Pair
from prefsmith.core.settings.evaluation import EvalSettings
from prefsmith.core.settings.model import ModelSettings
from prefsmith.curation.decisions.features import SignalArray
from prefsmith.curation.examples import remove_tie_labels
from prefsmith.curation.job import Job
from prefsmith.curation.pool.exclusions import RowExclusions
from prefsmith.curation.pool.row_metadata import IndexArray
from prefsmith.curation.pool.shard_cache import ShardCache, ShardResult, store_shard_result
from prefsmith.curation.pool.shards import Shard
from prefsmith.curation.trainers import select_filter_views
from prefsmith.data.dropped import Dropped
from prefsmith.inference.reward_backends import RewardBackend, open_reward_backend
from prefsmith.model.embeddings import Embedder, get_embedding_text
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training.examples import to_examples
from prefsmith.training.feature_cache import FeatureExtractor, get_features_version
from prefsmith.training.head_trainer import MAX_SELECTION_PAIRS

_UNSCORABLE_DETAIL = "the model cannot read it"


@dataclass(frozen=True)
class _ModelTask:
    """A task whose loaded model is omitted when it is pickled."""

    key: str
    model: str

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class RewardDifferenceTask(_ModelTask):
    """Computes each pair's chosen minus rejected reward."""

    settings: EvalSettings

    def __call__(self, shard: Shard, row_indices: IndexArray) -> ShardResult:
        return self.score_pairs([row.pair for row in shard.load_rows(row_indices)])

    def score_pairs(self, pairs: Sequence[Pair]) -> ShardResult:
        rewards = self._backend.compute_rewards([side for pair in pairs for side in pair.conversations], int)
        values = np.full(len(pairs), np.nan, np.float32)
        notes: list[tuple[str, str] | None] = []
        for index, (chosen, rejected) in enumerate(batched(rewards, 2)):
            if isinstance(chosen, Unscorable):
                notes.append((chosen.reason, _UNSCORABLE_DETAIL))
            elif isinstance(rejected, Unscorable):
                notes.append((rejected.reason, _UNSCORABLE_DETAIL))
            else:
                values[index] = np.float32(chosen) - np.float32(rejected)
                notes.append(None)
        return ShardResult(values, RowExclusions.from_notes(notes))

    @cached_property
    def _backend(self) -> RewardBackend:
        backend = open_reward_backend(self.model, self.settings)
        backend.load_model()
        return backend


@dataclass(frozen=True)
class _FeatureTask(_ModelTask):
    """Computes feature differences. They are cached, so that refitted heads need no backbone pass."""

    settings: ModelSettings

    def _compute_views(self, shard: Shard, row_indices: IndexArray, view_indices: list[int]) -> ShardResult:
        """Return chosen minus rejected features in float16: [rows, views, hidden]."""
        reader = self._reader
        shape = len(row_indices), len(view_indices), reader.network.head.in_features
        values = np.full(shape, np.nan, np.float16)
        notes: list[tuple[str, str] | None] = []
        for window, rows in shard.iter_row_batches(row_indices):
            dropped_rows: list[Dropped] = []
            rows = remove_tie_labels(rows)
            examples = list(to_examples(rows, reader.renderer, dropped_rows.append, keep_unlabelled=True))
            readable_ids = {id(example.row) for example in examples}
            is_readable = np.array([id(row) in readable_ids for row in rows])
            values[window][is_readable] = reader.compute_feature_differences(examples, view_indices).numpy()
            dropped_notes = ((row.reason, row.detail) for row in dropped_rows)
            notes += [None if id(row) in readable_ids else next(dropped_notes) for row in rows]
        return ShardResult(values, RowExclusions.from_notes(notes))

    @cached_property
    def _reader(self) -> FeatureExtractor:
        return FeatureExtractor(PretrainedModelLoader(self.model, self.settings), self.settings)


@dataclass(frozen=True)
class ExitFeatureTask(_FeatureTask):
    """Computes the features at each exit on which a final head can be exported: [rows, exits, hidden]."""

    @classmethod
    def from_job(cls, job: Job, model_loader: PretrainedModelLoader) -> ExitFeatureTask:
        settings = ModelSettings(**job.settings.select_fields(ModelSettings))
        return cls(f"exits-{_hash_backbone(model_loader, settings)}", job.model, settings)

    def __call__(self, shard: Shard, row_indices: IndexArray) -> ShardResult:
        return self._compute_views(shard, row_indices, self._reader.exportable_view_indices)


@dataclass(frozen=True)
class FilterFeatureTask(_FeatureTask):
    """Computes the features of the filter heads: [rows, 2 * hidden]."""

    # If given, the same pass stores the results of `ExitFeatureTask` there.
    exit_directory: Path | None = None

    @classmethod
    def from_job(
        cls, job: Job, model_loader: PretrainedModelLoader, shard_cache: ShardCache
    ) -> FilterFeatureTask:
        """Return a task that also stores exit features, if the final heads will read them from shards."""
        exit_task, max_pair_count = ExitFeatureTask.from_job(job, model_loader), job.settings.train_pairs
        stores_exits = job.settings.tune == "head" and (max_pair_count or math.inf) > MAX_SELECTION_PAIRS
        return cls(
            f"features-{_hash_backbone(model_loader, exit_task.settings)}",
            job.model,
            exit_task.settings,
            shard_cache.get_directory(exit_task) if stores_exits else None,
        )

    def __call__(self, shard: Shard, row_indices: IndexArray) -> ShardResult:
        filter_views = select_filter_views(self._reader.exit_depths)
        exit_views = self._reader.exportable_view_indices if self.exit_directory else []
        result = self._compute_views(shard, row_indices, [*filter_views, *exit_views])
        filter_values, exit_values = np.split(result.values, [len(filter_views)], axis=1)
        if self.exit_directory:
            exit_result = ShardResult(exit_values, result.exclusions)
            store_shard_result(self.exit_directory, shard, row_indices, exit_result)
        return ShardResult(filter_values.reshape(len(row_indices), -1), result.exclusions)


def _hash_backbone(model_loader: PretrainedModelLoader, settings: ModelSettings) -> str:
    """Return a hash of everything that a pair's features depend on."""
    key_parts = [model_loader.fingerprint, settings.dtype, model_loader.renderer.max_tokens]
    # Stored features of version 1 have no version in their key.
    if (features_version := get_features_version(model_loader)) > 1:
        key_parts.append(features_version)
    return hash_texts([to_canonical_json(key_parts)])[:16]


@dataclass(frozen=True)
class EmbeddingTask(_ModelTask):
    """Embeds each pair's conversation."""

    device: str

    def __call__(self, shard: Shard, row_indices: IndexArray) -> ShardResult:
        return ShardResult.from_values(
            self._embedder.encode_texts(
                [get_embedding_text(row.pair) for row in shard.load_rows(row_indices)]
            )
        )

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self.model, Path(), self.device)


def score_gold_pairs(
    shard_cache: ShardCache, task: RewardDifferenceTask, pairs: Sequence[Pair]
) -> SignalArray:
    """Return reward differences for pairs that are in no shard. They are cached beside the task's shards."""
    path = shard_cache.get_directory(task) / "gold.json"
    differences = json.loads(path.read_bytes()) if path.exists() else {}
    if missing_pairs := [pair for pair in pairs if pair.id + pair.winner not in differences]:
        values = task.score_pairs(missing_pairs).values.tolist()
        differences |= {
            pair.id + pair.winner: value for pair, value in zip(missing_pairs, values, strict=True)
        }
        with write_path_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(differences))
    return np.array([differences[pair.id + pair.winner] for pair in pairs], np.float32)
