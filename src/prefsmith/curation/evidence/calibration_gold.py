"""Selects the gold that audits the pool and the gold that calibrates the signals."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.progress import log
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.decisions.audit import find_covered_groups, is_random_sample
from prefsmith.curation.decisions.features import GOLD_MODEL, NO_LABEL, Evidence, GoldEvidence, SignalArray
from prefsmith.curation.examples import FoldExample
from prefsmith.curation.labelling.types import DataSplits
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import (
    HashArray,
    IndexArray,
    build_row_metadata,
    compute_sort_keys,
    to_hash_array,
)
from prefsmith.workspace.label_store import AUDIT, SEED

# Gold files with fewer rows in the pool are tested for randomness together.
_MIN_TESTED_FILE_ROWS = 10
_THINNING_SEED = 7919  # Unlike a usual --seed, whose sort keys select the calibration sample.


@dataclass(frozen=True)
class CalibrationGold:
    examples: list[FoldExample]
    row_indices: IndexArray  # The pool index of each example's copy, or -1.
    evidence: GoldEvidence


def select_calibration_gold(
    pool: Pool,
    pool_groups: NDArray[np.int16],
    splits: DataSplits,
    gold_model_values: SignalArray,
    sample: Evidence,
    settings: CurateSettings,
) -> CalibrationGold:
    """Find the audit (the gold that was drawn from the pool at random) and the groups that it covers.

    If it covers any group, only the audit and the rounds' selections calibrate. Otherwise all gold does.

    Args:
        pool_groups: The source group of each pool row, or NO_LABEL.
        gold_model_values: The gold model's signal for `splits.unbiased_gold`.
        sample: The evidence of the calibration sample, which has the gold model's signal.
    """
    examples = splits.unbiased_gold
    metadata = build_row_metadata([example.pair for example in examples], settings.split_by)
    metadata["prompt"] = to_hash_array(example.prompt for example in examples)
    row_indices, pool_was_wrong = splits.get_pool_copies(examples)
    is_in_pool = (row_indices >= 0) & pool.exclusions.is_included[row_indices]
    groups = np.where(is_in_pool, pool_groups[row_indices], np.int16(NO_LABEL))
    # Each source group has an entry, and NO_LABEL indexes one more at the end.
    group_count = int(pool_groups.max()) + 2
    evidence = Evidence(metadata, groups, {GOLD_MODEL: gold_model_values})

    selections = [splits.selections.get(example.pair.id) for example in examples]
    is_imported = np.array([selection is None for selection in selections], bool)
    is_random = np.array(
        [selection is not None and selection.sampling in (SEED, AUDIT) for selection in selections], bool
    )
    can_audit = is_in_pool & _thin_repeated_pairs(pool, splits, examples, metadata["id"])
    if settings.gold_is_random is None:
        gold = GoldEvidence(evidence, pool_was_wrong, np.zeros(group_count, bool), is_imported)
        is_random |= _find_random_imports(gold, examples, is_imported & can_audit, sample)
    else:
        is_random |= is_imported & settings.gold_is_random
    is_random &= can_audit

    audit_counts, row_counts = (
        np.bincount(values % group_count, minlength=group_count)
        for values in (groups[is_random], pool_groups[splits.exclusions.is_included])
    )
    is_covered = find_covered_groups(audit_counts, row_counts)
    is_calibrating = is_random | ~is_imported | (not is_covered.any())
    if settings.gold_is_random and is_imported.any():
        is_calibrating[:] = True
        # Gold that is absent from the pool has no known source, so the user's statement covers every source.
        is_covered |= (is_imported & ~is_in_pool).any()
    evidence = replace(evidence, groups=np.where(is_random, groups, np.int16(NO_LABEL)))
    is_assumed_random = is_imported & (evidence.groups != NO_LABEL) & (settings.gold_is_random is None)
    return CalibrationGold(
        examples=list(compress(examples, is_calibrating)),
        row_indices=row_indices[is_calibrating],
        evidence=GoldEvidence(
            evidence[is_calibrating],
            pool_was_wrong[is_calibrating],
            is_covered,
            is_assumed_random[is_calibrating],
        ),
    )


def _thin_repeated_pairs(
    pool: Pool, splits: DataSplits, examples: list[FoldExample], pair_ids: HashArray
) -> NDArray[np.bool_]:
    """Return a random subset of `examples` that represents the rows which remain to be decided.

    Gold removes its near copies from the pool, so a pair with many copies rarely remains. Each example is
    kept with the probability that none of its other copies would have been sampled.
    """
    copies = (splits.pool_copies.get(example.pair.id) for example in examples)
    copy_counts = np.array([copy.other_copy_count if copy else 0 for copy in copies])
    sampling_rate = len(splits.pool_copies) / pool.exclusions.is_included.sum()
    return compute_sort_keys(pair_ids, _THINNING_SEED) / 2.0**64 <= (1 - sampling_rate) ** copy_counts


def _find_random_imports(
    gold: GoldEvidence, examples: list[FoldExample], is_imported: NDArray[np.bool_], sample: Evidence
) -> NDArray[np.bool_]:
    """Return which `is_imported` gold rows are in a file that passes as a random sample of the pool."""
    is_testable = is_imported & (gold.evidence.groups != NO_LABEL)
    files = [example.row.file for example in examples]
    row_counts = Counter(compress(files, is_testable))
    partitions = np.array([file if row_counts[file] >= _MIN_TESTED_FILE_ROWS else "" for file in files])
    is_random = is_imported.copy()
    for partition in np.unique(partitions[is_testable]):
        if not is_random_sample(gold, is_testable & (partitions == partition), sample):
            log.warning("%s is not a random sample of the pool, so it is not an audit.", partition or "Gold")
            is_random[partitions == partition] = False
    return is_random
