"""The pool pairs on which each final model trains, in addition to gold. They stay on disk."""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.pair import Pair
from prefsmith.curation.decisions.features import SignalArray
from prefsmith.curation.decisions.policy import DROP, FLIP, KEEP, Decisions
from prefsmith.curation.examples import FoldExample, apply_soft_label, apply_winner
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.job import Job
from prefsmith.curation.pool.folds import Folds
from prefsmith.curation.pool.row_metadata import HashArray, IndexArray, compute_membership_mask, to_hash_array
from prefsmith.curation.pool.shard_cache import read_shard_result
from prefsmith.curation.pool.shard_tasks import PairSketchTask
from prefsmith.curation.pool.shards import Shard
from prefsmith.data.dropped import Dropped
from prefsmith.data.row import Row


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """A selection of pool rows and the changes to their labels. Each array has one entry per pool row.

    Every iteration reads the rows from their shards again, in pool order.
    """

    inputs: PreparedInputs
    folds: Folds
    is_selected: NDArray[np.bool_]
    signs: SignalArray  # -1 for an unlabelled row whose second response the judges prefer, and otherwise 1.
    is_flipped: NDArray[np.bool_]
    correct_probabilities: NDArray[np.float32]  # A value below 1 gives the row a soft label.
    has_hard_labels: bool  # Whether soft labels, such as vote fractions, are removed.
    # The rows that lose their margin and soft label, since --verifier replaces their label.
    has_verifier_label: NDArray[np.bool_]

    def __len__(self) -> int:
        return int(np.count_nonzero(self.is_selected))

    def __iter__(self) -> Iterator[FoldExample]:
        return self.iter_examples(on_drop=lambda _: None)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that can affect a model trained on the set. It reads no text."""
        digest = hashlib.sha256()
        for shard, start, local_indices in self.iter_shards():
            row_indices = start + local_indices
            metadata = self.inputs.pool.metadata[row_indices]
            table = shard.load_table(["weight", "margin", "soft_label", "list_id"]).take(local_indices)
            if self.has_hard_labels:
                table = table.drop_columns("soft_label")
            columns = [
                *(metadata[name] for name in ("id", "winner", "loser", "status")),
                self.folds.get_folds(metadata["prompt"]),
                self.signs[row_indices] < 0,
                self.is_flipped[row_indices],
                self.correct_probabilities[row_indices],
                np.array([zlib.crc32(repr(name).encode()) for name in table["list_id"].to_pylist()]),
                table["weight"].fill_null(np.inf).to_numpy(),
                *(
                    np.where(
                        self.has_verifier_label[row_indices], np.inf, column.fill_null(np.inf).to_numpy()
                    )
                    for column in table.drop_columns(["weight", "list_id"]).columns
                ),
            ]
            digest.update(np.rec.fromarrays(columns).tobytes())
        return digest.hexdigest()[:16]

    def sample_rows(self, count: int, seed: int) -> Self:
        """Return at most `count` of the rows. Samples with the same `seed` have most rows in common."""
        is_sampled = np.zeros_like(self.is_selected)
        is_sampled[self.inputs.pool.sample_rows(self.is_selected, count, seed)] = True
        return replace(self, is_selected=is_sampled)

    def exclude_prompts(self, group_keys: HashArray) -> Self:
        row_keys = self.folds.groups.get_group_keys(self.inputs.pool.metadata["prompt"])
        return replace(self, is_selected=self.is_selected & ~compute_membership_mask(row_keys, group_keys))

    def exclude_pairs(self, pair_ids: HashArray) -> Self:
        is_excluded = compute_membership_mask(self.inputs.pool.metadata["id"], pair_ids)
        return replace(self, is_selected=self.is_selected & ~is_excluded)

    def iter_shards(self) -> Iterator[tuple[Shard, int, IndexArray]]:
        """Yield (shard, start index, local indices) for each shard that has a selected row."""
        pool = self.inputs.pool
        for shard, start in zip(pool.shards, pool.starts.tolist(), strict=False):
            if len(local_indices := np.flatnonzero(self.is_selected[start : start + shard.tally.rows])):
                yield shard, start, local_indices

    def iter_rows(self) -> Iterator[Row]:
        """Yield the rows with the labels to train on."""
        for shard, start, local_indices in self.iter_shards():
            for window, rows in shard.iter_row_batches(local_indices):
                for row, index in zip(rows, (start + local_indices[window]).tolist(), strict=True):
                    yield Row(row.file, row.number, self.apply_label(row.pair, index))

    def iter_examples(self, on_drop: Callable[[Dropped], None]) -> Iterator[FoldExample]:
        """Yield the tokenized rows. `on_drop` receives those that the model cannot read."""
        examples = self.inputs.example_loader.iter_tokenized_rows(self.iter_rows(), on_drop)
        return (example.assign_fold(self.folds) for example in examples)

    def iter_sketches(self, task: PairSketchTask) -> Iterator[np.ndarray]:
        """Yield each shard's pair sketches. They do not depend on the label, so stored ones are used."""
        shard_cache, map_tasks = self.inputs.shard_cache, self.inputs.pool.executor.map_tasks
        shard_cache.compute_missing(task, np.flatnonzero(self.is_selected), "Sketching", map_tasks)
        for shard, _, local_indices in self.iter_shards():
            yield read_shard_result(shard_cache.get_directory(task), shard, local_indices).values

    def apply_label(self, pair: Pair, row_index: int) -> Pair:
        """Return `pair`, which is the pool's row `row_index`, with the label to train on."""
        if pair.status:
            pair = apply_winner(pair, pair.hashes[1 if self.signs[row_index] > 0 else 2])
        if self.is_flipped[row_index]:
            pair = pair.flipped()
        if self.has_verifier_label[row_index]:
            pair = apply_winner(pair, pair.winner)
        pair = apply_soft_label(pair, float(self.correct_probabilities[row_index]))
        if self.has_hard_labels and pair.soft_label is not None:
            pair = replace(pair, soft_label=None)
        return pair


@dataclass(frozen=True)
class TrainingSets:
    """Each set has all of its candidates or at most --train-pairs, or a `fraction` of that.

    All sets are sampled with the same sort keys, so they have most of their pairs in common.
    """

    job: Job
    inputs: PreparedInputs
    folds: Folds
    signs: SignalArray  # As in `TrainingSet`.
    decisions: Decisions
    # The pairs that every model gets with its gold, and that no set may repeat.
    verifier_sample_ids: frozenset[str] = frozenset()

    @property
    def has_soft_targets(self) -> bool:
        """Whether the curated model trains on label probabilities, instead of on the pairs of `curated/`."""
        return self.job.settings.rule != "paper" and self.job.settings.labels != "hard"

    def sample_raw(self, fraction: float = 1) -> TrainingSet:
        """Return pairs with the pool's original labels."""
        training_set = self._sample_set(self.decisions.is_decided & self.inputs.has_label, fraction)
        return replace(training_set, has_verifier_label=np.broadcast_to(False, len(self.signs)))

    def sample_curated(self, fraction: float = 1) -> TrainingSet:
        """Return the curated model's pairs. With soft labels, these include the doubtful pairs."""
        if not self.has_soft_targets:
            return self.apply_decisions(self.decisions.decisions, fraction)
        # A soft label below 0.5 is a flip, which needs validated evidence.
        training_set = self._sample_set(self.decisions.is_decided & ~self.decisions.is_suspected, fraction)
        has_verifier_label = training_set.has_verifier_label
        return replace(
            training_set,
            is_flipped=has_verifier_label & (self.decisions.decisions == FLIP),
            # Rounding keeps the last digits of a refit from invalidating stored models.
            correct_probabilities=np.where(has_verifier_label, 1, self.decisions.targets.round(3)),
        )

    def sample_curated_hard(self) -> TrainingSet:
        """Return the pool pairs of `curated/`, as a trainer that ignores `soft_label` reads them."""
        return replace(self.apply_decisions(self.decisions.decisions), has_hard_labels=True)

    def sample_kept(self) -> TrainingSet:
        return self.apply_decisions(np.where(self.decisions.decisions == KEEP, KEEP, DROP))

    def sample_kept_and_flipped(self) -> TrainingSet:
        """Under the paper's rule, every decided pair that is not kept is flipped, as its recycling does."""
        codes = self.decisions.decisions
        if self.job.settings.rule == "paper":
            codes = np.where(self.decisions.is_decided & (codes == DROP), FLIP, codes)
        return self.apply_decisions(codes)

    def apply_decisions(self, codes: np.ndarray, fraction: float = 1) -> TrainingSet:
        """Return pairs without label probabilities, given KEEP, FLIP or DROP for each pool row."""
        return replace(self._sample_set(codes != DROP, fraction), is_flipped=codes == FLIP)

    def _sample_set(self, is_candidate: NDArray[np.bool_], fraction: float) -> TrainingSet:
        """Return a set with unchanged labels. An unlabelled row gets the judges' label."""
        settings = self.job.settings
        candidates = TrainingSet(
            self.inputs,
            self.folds,
            is_candidate,
            self.signs,
            is_flipped=np.broadcast_to(False, is_candidate.shape),
            correct_probabilities=np.broadcast_to(np.float32(1), is_candidate.shape),
            has_hard_labels=settings.labels == "hard",
            has_verifier_label=self.decisions.has_verifier_label,
        )
        if self.verifier_sample_ids:
            candidates = candidates.exclude_pairs(to_hash_array(self.verifier_sample_ids))
        count = min(settings.train_pairs or len(candidates), len(candidates))
        return candidates.sample_rows(round(fraction * count), settings.seed)
