"""The values that the labelling stage returns."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from prefsmith.curation.examples import FoldExample
from prefsmith.curation.labelling.overlap import OverlapIndex, PoolCopy
from prefsmith.curation.pool.exclusions import RowExclusions
from prefsmith.curation.pool.folds import Folds
from prefsmith.curation.pool.row_metadata import IndexArray
from prefsmith.data.dropped import Dropped
from prefsmith.workspace.label_store import CANCELLED, OVERRULED, VERIFICATION, SelectionSummary


@dataclass(frozen=True)
class DataSplits:
    """Gold, the test split, and the pool rows that remain to be decided.

    No gold pair and no included pool row has a test pair's prompt or responses, and no included row is a copy
    of a gold pair. This holds for near duplicates too.
    """

    exclusions: RowExclusions
    folds: Folds
    gold: list[FoldExample]
    test: list[FoldExample]
    dropped_rows: dict[str, list[Dropped]]  # By role, "gold" or "test".
    gold_in_pool: Counter[str]  # The numbers of pool copies that "agreed" and "disagreed" with gold.
    selections: dict[str, SelectionSummary]  # How each pair was selected for labelling, by pair id.
    pool_copies: dict[str, PoolCopy]  # By the id of the gold pair.
    overlaps_test: NDArray[np.bool_]  # For each pool row.
    overlap_index: OverlapIndex
    # By gold prompt: its fold, and whether it is a test prompt.
    prompt_assignments: dict[str, tuple[int, bool]]
    last_label_number: int  # Of the newest stored label that these splits include.
    has_rounds: bool  # Whether a labelling round has started.
    # The pairs of `gold` and `test` that are labelled by --verifier, in a job without human gold.
    verifier_sample_ids: frozenset[str] = frozenset()

    @property
    def human_gold(self) -> list[FoldExample]:
        return [example for example in self.gold if example.pair.id not in self.verifier_sample_ids]

    @property
    def unbiased_gold(self) -> list[FoldExample]:
        """Gold without the pairs that were selected by whether the evidence agrees with their pool label."""
        biased_ids = {
            pair_id
            for pair_id, selection in self.selections.items()
            if selection.sampling in (OVERRULED, VERIFICATION, CANCELLED, "suspects")
        }
        return [example for example in self.gold if example.pair.id not in biased_ids]

    def get_pool_copies(self, gold: Sequence[FoldExample]) -> tuple[IndexArray, NDArray[np.bool_]]:
        """Return the pool index of each example's exact or near copy, or -1, and whether it disagrees."""
        copies = [self.pool_copies.get(example.pair.id, PoolCopy(-1, False)) for example in gold]
        row_indices, disagrees = (
            np.array([(copy.row_index, copy.disagrees) for copy in copies], np.intp).reshape(-1, 2).T
        )
        return row_indices, disagrees.astype(bool)


@dataclass(frozen=True)
class JudgeLabels:
    """The judges' labels from the rounds, which the paper calls silver."""

    # By the id of a pool or gold pair: the probability that its own label is correct.
    probabilities: dict[str, float] = field(default_factory=dict)
    examples: list[FoldExample] = field(default_factory=list)  # With the judges' soft label.
    unlabelled_ids: frozenset[str] = frozenset()  # The pairs that have no other label.

    def select_ids(self, pair_ids: Collection[str]) -> JudgeLabels:
        """Return only the labels of `pair_ids`."""
        return JudgeLabels(
            {pair_id: value for pair_id, value in self.probabilities.items() if pair_id in pair_ids},
            [example for example in self.examples if example.pair.id in pair_ids],
            self.unlabelled_ids,
        )


@dataclass(frozen=True)
class CollectedLabels:
    splits: DataSplits
    judge_labels: JudgeLabels
