"""The features from which a final head is fitted, read from wherever the filter models left them."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from prefsmith.core.progress import create_progress_bar
from prefsmith.curation.comparison.training_sets import TrainingSet
from prefsmith.curation.context import RunContext
from prefsmith.curation.evidence.model_tasks import ExitFeatureTask
from prefsmith.curation.head_fitting import HeadLabels
from prefsmith.curation.pool.exclusions import RowExclusions
from prefsmith.curation.pool.row_metadata import IndexArray, compute_membership_mask, to_hash_array
from prefsmith.curation.pool.shard_cache import ShardResult, read_shard_result
from prefsmith.curation.pool.shards import Shard
from prefsmith.data.dropped import Dropped
from prefsmith.training.head_trainer import MAX_SELECTION_PAIRS


class PoolFeatures:
    """The feature differences of a training set's rows, at each exit on which a head can be exported.

    The filters' sample has them in the `HeadTrainer`, and the other rows in the shard cache. Rows that have
    neither, as after fine-tuned filters, are added to the first if they are few, and otherwise to the second.
    """

    def __init__(self, context: RunContext, training_set: TrainingSet) -> None:
        self._heads, self._settings = context.trainers.heads, context.job.settings
        inputs = training_set.inputs
        task = ExitFeatureTask.from_job(context.job, context.model_loader)
        self._directory = inputs.shard_cache.get_directory(task)
        unstored_indices = inputs.shard_cache.find_missing(task, np.flatnonzero(training_set.is_selected))
        is_missing = ~compute_membership_mask(
            inputs.pool.metadata["id"][unstored_indices], to_hash_array(self._heads.get_known_ids())
        )
        if is_missing.sum() > MAX_SELECTION_PAIRS:
            inputs.shard_cache.compute_missing(
                task, unstored_indices[is_missing], "Reading features", context.executor.map_with_model
            )
            unstored_indices = unstored_indices[~is_missing]
        self._is_stored = training_set.is_selected.copy()
        self._is_stored[unstored_indices] = False
        self._examples = inputs.example_loader.load_examples(unstored_indices, training_set.folds)
        self._heads.register_examples(list(self._examples.values()))
        self._exclusions = inputs.example_loader.exclude_unreadable_rows(
            RowExclusions.create_empty(len(inputs.pool))
        )

    def iter_batches(
        self, subset: TrainingSet, exit_indices: list[int], on_drop: Callable[[Dropped], None]
    ) -> Iterator[tuple[torch.Tensor, HeadLabels]]:
        """Yield features [pairs, exits, hidden] and labels for `subset`, which is part of the training set.

        `on_drop` receives the rows that the model cannot read.
        """
        with create_progress_bar("Collecting features", len(subset)) as bar:
            for shard, start, local_indices in subset.iter_shards():
                result = self._read_shard(shard, start, local_indices, exit_indices)
                notes = list(result.exclusions.notes)
                for window, rows in shard.iter_row_batches(local_indices):
                    row_indices, codes = start + local_indices[window], result.exclusions.codes[window]
                    pairs, signs = [], []
                    for row, index, code in zip(rows, row_indices.tolist(), codes.tolist(), strict=True):
                        if code:
                            on_drop(row.to_dropped(*notes[code]))
                        else:
                            pairs.append(pair := subset.apply_label(row.pair, index))
                            signs.append(1.0 if pair.chosen == row.pair.chosen else -1.0)
                    features = torch.from_numpy(result.values[window][codes == 0])
                    prompts = subset.inputs.pool.metadata["prompt"][row_indices[codes == 0]]
                    yield (
                        features * torch.tensor(signs)[:, None, None],
                        HeadLabels.from_pairs(pairs, subset.folds.get_folds(prompts), False, self._settings),
                    )
                    bar.update(len(rows))

    def _read_shard(
        self, shard: Shard, start: int, local_indices: IndexArray, exit_indices: list[int]
    ) -> ShardResult:
        """Return the features of the shard's rows, for the labels that they have in the shard."""
        row_indices = start + local_indices
        shape = len(row_indices), len(exit_indices), self._heads.features.differences.shape[2]
        exclusions = RowExclusions(self._exclusions.codes[row_indices], dict(self._exclusions.notes))
        result = ShardResult(np.empty(shape, np.float32), exclusions)
        if (is_stored := self._is_stored[row_indices]).any():
            stored = read_shard_result(self._directory, shard, local_indices[is_stored])
            result.set_rows(is_stored, ShardResult(stored.values[:, exit_indices], stored.exclusions))
        if (is_loaded := ~is_stored & exclusions.is_included).any():
            examples = [self._examples[index] for index in row_indices[is_loaded].tolist()]
            result.values[is_loaded] = self._heads.get_exit_features(examples)[:, exit_indices].numpy()
        return result
