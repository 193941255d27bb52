"""Signals that the user supplies: local or served reward models, and score columns."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.executors.process_pool import Executor
from prefsmith.core.files import write_path_atomically
from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.settings.evaluation import EvalSettings
from prefsmith.core.settings.model import ModelSettings
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.decisions.features import SignalArray
from prefsmith.curation.evidence.model_tasks import RewardDifferenceTask, score_gold_pairs
from prefsmith.curation.examples import FoldExample
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import IndexArray
from prefsmith.curation.pool.shard_cache import ShardCache
from prefsmith.curation.pool.shard_tasks import ScoreColumnTask
from prefsmith.inference.reward_backends import RewardBackend, ServerRewardBackend, open_reward_backend


class ExternalScorer(Protocol):
    """A --filter-model or --filter-scores signal. `key` changes whenever its values could."""

    name: str
    key: str
    is_expensive: bool  # Whether scoring a row runs a model.

    def score_gold(
        self, gold: Sequence[FoldExample], row_indices: IndexArray, pool_was_wrong: NDArray[np.bool_]
    ) -> SignalArray:
        """Return the signal for `gold`.

        Args:
            row_indices: The index of each pair's copy in the pool, or -1.
            pool_was_wrong: Whether that copy has the opposite label.
        """

    def score_pool(self, row_indices: IndexArray) -> SignalArray:
        """Return one value per pool row: positive if `chosen` is better, and NaN if the row has no score."""


def open_external_scorers(
    settings: CurateSettings, pool: Pool, shard_cache: ShardCache
) -> list[ExternalScorer]:
    """Open the scorers that `settings` names. Raises `PrefsmithError` for an invalid model or column."""
    return [
        *(_ColumnScorer(names, pool, shard_cache) for names in settings.filter_scores),
        *(
            _RewardModelScorer(name, settings, pool, shard_cache)
            for name in dict.fromkeys(settings.filter_model)
        ),
    ]


class _RewardModelScorer:
    is_expensive = True

    def __init__(self, model: str, settings: CurateSettings, pool: Pool, shard_cache: ShardCache) -> None:
        # --max-tokens applies to the model that is being trained, and not to this one.
        eval_settings = EvalSettings(
            **settings.select_fields(ModelSettings, max_tokens=None), protocol=settings.protocol
        )
        if re.search(r"https?://([^/]*@|.*\?)", model):
            raise PrefsmithError(
                "--filter-model is stored in the workspace, so its URL cannot have a password or a query. "
                "Set PREFSMITH_API_KEY."
            )
        backend = open_reward_backend(model, eval_settings)
        self.name = backend.name
        self.key = resolve_cache_key(backend, shard_cache.directory)
        self._model = model
        self._eval_settings = eval_settings
        self._shard_cache = shard_cache
        executor = Executor() if isinstance(backend, ServerRewardBackend) else pool.executor
        self._map_tasks = executor.map_with_model

    def score_gold(
        self, gold: Sequence[FoldExample], row_indices: IndexArray, pool_was_wrong: NDArray[np.bool_]
    ) -> SignalArray:
        return score_gold_pairs(self._shard_cache, self._create_task(), [example.pair for example in gold])

    def score_pool(self, row_indices: IndexArray) -> SignalArray:
        return self._shard_cache.get_or_compute(
            self._create_task(), row_indices, f"Scoring with {self.name}", self._map_tasks
        ).values

    def _create_task(self) -> RewardDifferenceTask:
        """Return a new task each time, so that the model's memory is released between uses."""
        return RewardDifferenceTask(self.key, self._model, self._eval_settings)


def resolve_cache_key(backend: RewardBackend, directory: Path) -> str:
    """Return the backend's cache key, reusing a stored one whose probe rewards are close.

    A server's rewards vary slightly with its batching, which must not invalidate the cache.
    """
    probes = backend.settings.get("probes", [])
    key_prefix = f"model-{hash_texts([to_canonical_json(backend.settings | {'probes': None})])[:16]}"
    for path in sorted(directory.glob(f"{key_prefix}-*/probes.json")):
        if np.allclose(json.loads(path.read_bytes()), probes, rtol=0.02, atol=0.05):
            return path.parent.name
    key = f"{key_prefix}-{hash_texts([to_canonical_json(probes)])[:8]}"
    with write_path_atomically(directory / key / "probes.json") as temporary_path:
        temporary_path.write_text(json.dumps(probes))
    return key


class _ColumnScorer:
    is_expensive = False

    def __init__(self, names: str, pool: Pool, shard_cache: ShardCache) -> None:
        # Scores can change while the pairs do not, so the key includes the input files' hash.
        self.name = names
        self.key = f"scores-{hash_texts([names, pool.key])[:16]}"
        self._task = ScoreColumnTask(self.key, names.split(","))
        self._pool = pool
        self._shard_cache = shard_cache
        if np.isnan(self.score_pool(np.flatnonzero(pool.exclusions.is_included))).all():
            raise PrefsmithError(f"--filter-scores {names}: no pair of the pool has numbers in both columns.")

    def score_gold(
        self, gold: Sequence[FoldExample], row_indices: IndexArray, pool_was_wrong: NDArray[np.bool_]
    ) -> SignalArray:
        """Prefer the scores of the pool's copy, since a corrected label rarely has its scores swapped too."""
        differences = np.array(
            [self._task.compute_difference(example.pair.meta) for example in gold], np.float32
        )
        gold_indices = np.flatnonzero(row_indices >= 0)
        gold_indices = gold_indices[np.argsort(row_indices[gold_indices])]
        pool_values = self.score_pool(row_indices[gold_indices]) * np.where(
            pool_was_wrong[gold_indices], -1, 1
        )
        differences[gold_indices] = np.where(np.isnan(pool_values), differences[gold_indices], pool_values)
        return differences

    def score_pool(self, row_indices: IndexArray) -> SignalArray:
        return self._shard_cache.get_or_compute(
            self._task, row_indices, "Reading scores", self._pool.executor.map_tasks
        ).values
