"""The gold model and the best model, which are cross-fitted and give the first two signals."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from prefsmith.core.hashing import hash_texts
from prefsmith.core.settings.evaluation import EvalSettings
from prefsmith.core.settings.model import ModelSettings
from prefsmith.curation.context import RunContext
from prefsmith.curation.cross_fitting import cross_fit
from prefsmith.curation.decisions.features import SignalArray
from prefsmith.curation.evidence.model_tasks import FilterFeatureTask, RewardDifferenceTask, score_gold_pairs
from prefsmith.curation.examples import FoldExample, fingerprint_examples
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.labelling.types import DataSplits
from prefsmith.curation.pool.folds import Folds
from prefsmith.curation.pool.row_metadata import IndexArray
from prefsmith.curation.pool.shard_cache import ShardResult
from prefsmith.curation.pool.shard_tasks import HeadDifferenceTask
from prefsmith.curation.trainers import HEAD_FILE
from prefsmith.workspace.directory import Step

_SAMPLED_SHARDS_FILE = "filters/sample.json"


@dataclass(frozen=True)
class FilterTrainingData:
    """The pool and silver examples on which the best model and the fine-tuned filter train."""

    examples: list[FoldExample]  # Before their labels are softened.
    load_examples: Callable[[], list[FoldExample]]  # Returns them with the labels to train on.
    cache_key: object  # Changes whenever the result of `load_examples` would.


def select_training_indices(context: RunContext, inputs: PreparedInputs, splits: DataSplits) -> IndexArray:
    """Return the sample of labelled pool rows on which the best model trains.

    When files are added, the sample does not change until the new rows are half of the pool.
    """
    pool, settings, path = inputs.pool, context.job.settings, context.workspace.path / _SAMPLED_SHARDS_FILE
    is_candidate = splits.exclusions.is_included & inputs.has_label
    shard_hashes = [shard.content for shard in pool.shards]
    sampled_hashes = set(json.loads(path.read_bytes()) if path.exists() else ())
    was_candidate = is_candidate & np.repeat(
        [name in sampled_hashes for name in shard_hashes], np.diff(pool.starts)
    )
    min_row_count = max(settings.filter_pairs, is_candidate.sum() / 2)
    if sampled_hashes <= set(shard_hashes) and was_candidate.sum() >= min_row_count:
        return pool.sample_rows(was_candidate, settings.filter_pairs, settings.seed)
    context.workspace.write_file(_SAMPLED_SHARDS_FILE, json.dumps(shard_hashes).encode())
    return pool.sample_rows(is_candidate, settings.filter_pairs, settings.seed)


class FilterModels:
    """Trains and applies filter models for one set of splits.

    Their steps are stored under `step_directory`. The pool rows at `loaded_indices` are kept in memory, and
    all other rows are scored shard by shard.
    """

    def __init__(
        self,
        context: RunContext,
        inputs: PreparedInputs,
        splits: DataSplits,
        step_directory: str,
        loaded_indices: IndexArray,
    ) -> None:
        self._context, self._splits, self._step_directory = context, splits, step_directory
        self._inputs, self._shard_cache, self._trainers = inputs, inputs.shard_cache, context.trainers
        self.is_expensive = self._trainers.filters is not self._trainers.heads
        self.loaded_examples = inputs.example_loader.load_examples(loaded_indices, splits.folds)
        if not self.is_expensive:
            self._trainers.heads.register_examples([*self.loaded_examples.values(), *splits.gold])

    def train_fold_models(
        self, name: str, load_pool: Callable[[], list[FoldExample]], pool_key: object, learns_gold: bool
    ) -> list[Step]:
        """Return one step per fold. `pool_key` must change whenever the result of `load_pool` would."""
        trainers, tune = self._trainers, self.is_expensive and self._context.job.filter_tune
        return cross_fit(
            self._context.workspace,
            f"{self._step_directory}/{name}",
            range(self._splits.folds.count),
            self._splits.gold,
            load_pool,
            get_cache_key_parts=lambda data: [
                *(trainers.cache_key_parts, tune, pool_key, learns_gold, fingerprint_examples(data.gold))
            ],
            train_model=lambda data, directory: trainers.filters.save_filter(
                data.load_pool(), data.gold, learns_gold, directory
            ),
        )

    def compute_reward_differences(
        self, steps: list[Step], gold: Sequence[FoldExample], row_indices: IndexArray
    ) -> tuple[SignalArray, ShardResult]:
        """Score `gold` and the pool rows at the sorted `row_indices`, each with the model of its fold."""
        if self.is_expensive:
            return score_with_fine_tuned_models(
                self._context, self._inputs, self._splits.folds, steps, gold, row_indices
            )
        heads = np.stack([np.load(step.path / HEAD_FILE) for step in steps])
        is_loaded = np.isin(row_indices, list(self.loaded_examples))
        examples = [*gold, *(self.loaded_examples[index] for index in row_indices[is_loaded].tolist())]
        features = self._trainers.heads.get_filter_features(examples).numpy()
        differences = np.einsum("ij,ij->i", features, heads[[example.fold for example in examples]])
        result = ShardResult.from_values(np.empty(len(row_indices), np.float32))
        result.values[is_loaded] = differences[len(gold) :]
        result.set_rows(~is_loaded, self._score_shards_with_heads(heads, steps, row_indices[~is_loaded]))
        return differences[: len(gold)], result

    def _score_shards_with_heads(
        self, heads: SignalArray, steps: list[Step], row_indices: IndexArray
    ) -> ShardResult:
        job, folds, executor = self._context.job, self._splits.folds, self._context.executor
        feature_task = FilterFeatureTask.from_job(job, self._context.model_loader, self._shard_cache)
        self._shard_cache.compute_missing(
            feature_task, row_indices, "Reading features", executor.map_with_model
        )
        key = hash_texts([feature_task.key, folds.fingerprint, *(step.key for step in steps)])[:16]
        head_task = HeadDifferenceTask(
            f"filter-{key}", self._shard_cache.get_directory(feature_task), heads, folds
        )
        return self._shard_cache.get_or_compute(head_task, row_indices, "Applying heads", executor.map_tasks)


def score_with_fine_tuned_models(
    context: RunContext,
    inputs: PreparedInputs,
    folds: Folds,
    steps: list[Step],
    gold: Sequence[FoldExample],
    row_indices: IndexArray,
) -> tuple[SignalArray, ShardResult]:
    """Score `gold` and the pool rows at the sorted `row_indices`. Fold n uses `steps[n % len(steps)]`."""
    model_settings = context.job.settings.select_fields(
        ModelSettings, max_tokens=context.trainers.token_limit
    )
    settings = EvalSettings(**model_settings)
    row_step_indices = folds.get_folds(inputs.pool.metadata["prompt"][row_indices]) % len(steps)
    gold_step_indices = np.array([example.fold for example in gold]) % len(steps)
    gold_values = np.empty(len(gold), np.float32)
    result = ShardResult.from_values(np.empty(len(row_indices), np.float32))
    for step_index, step in enumerate(steps):
        task = RewardDifferenceTask(f"filter-{step.key}", str(step.path.resolve()), settings)
        is_step_gold = gold_step_indices == step_index
        gold_pairs = [example.pair for example in compress(gold, is_step_gold)]
        gold_values[is_step_gold] = score_gold_pairs(inputs.shard_cache, task, gold_pairs)
        positions = np.flatnonzero(row_step_indices == step_index)
        step_result = inputs.shard_cache.get_or_compute(
            task, row_indices[positions], f"Scoring with {step.path.name}", context.executor.map_with_model
        )
        result.set_rows(positions, step_result)
    return gold_values, result
