"""Finds the parts of a source from which no gold was sampled, such as a file that was added later."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaincc

from prefsmith.core.logistic_regression import FloatArray
from prefsmith.curation.decisions.audit import MIN_AUDIT_PAIRS
from prefsmith.curation.decisions.features import NO_LABEL
from prefsmith.curation.labelling.types import DataSplits
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import HashArray, IndexArray, compute_membership_mask
from prefsmith.workspace.label_store import AUDIT, SEED

_SIGNIFICANCE_LEVEL = 0.01
# A part counts as sampled if it has this fraction of the gold pairs that a uniform sample would give it.
_MIN_SAMPLED_FRACTION = 1 / 3


def split_unsampled_groups(pool: Pool, groups: NDArray[np.int16], splits: DataSplits) -> NDArray[np.int16]:
    """Return `groups` with each source's unsampled rows moved to a group of their own.

    A row is unsampled if its file, its category or a run of consecutive rows has significantly fewer gold
    pairs than a uniform sample of each source would give it.
    """
    sampled_gold = [
        example
        for example in splits.gold
        if (selection := splits.selections.get(example.pair.id)) is None
        or selection.sampling in (SEED, AUDIT)
    ]
    gold_indices = splits.get_pool_copies(sampled_gold)[0]
    gold_indices = gold_indices[(gold_indices >= 0) & (groups[gold_indices] != NO_LABEL)]
    if len(gold_indices) < MIN_AUDIT_PAIRS:
        return groups
    is_eligible = splits.exclusions.is_included & (groups != NO_LABEL)
    is_eligible[gold_indices] = True
    group_count = int(groups.max()) + 1
    gold_counts = np.bincount(groups[gold_indices], minlength=group_count)
    sampling_rates = gold_counts / np.maximum(1, np.bincount(groups[is_eligible], minlength=group_count))
    row_rates = sampling_rates[groups] * is_eligible
    design_effect = _estimate_design_effect(pool.metadata["prompt"], row_rates, gold_indices)

    is_gold = np.zeros(len(pool), bool)
    is_gold[gold_indices] = True
    # Each gold row is a part, and so is each run of rows between two of them.
    run_codes = 2 * np.cumsum(is_gold, dtype=np.int32) - is_gold
    is_unsampled = np.zeros(len(pool), bool)
    for part_codes in (pool.compute_file_codes(), pool.metadata["category"], run_codes):
        expected_counts = np.bincount(part_codes, row_rates) / design_effect
        part_count = len(expected_counts)
        observed_counts = np.bincount(part_codes[gold_indices], minlength=part_count) / design_effect
        # The Poisson probability of at most the observed count, with Bonferroni's correction.
        p_values = gammaincc(observed_counts + 1, expected_counts) * min(part_count, len(gold_indices))
        is_sparse = observed_counts < _MIN_SAMPLED_FRACTION * expected_counts
        is_unsampled |= (is_sparse & (p_values < _SIGNIFICANCE_LEVEL))[part_codes]
    return np.where(is_unsampled & (row_rates > 0), groups + group_count, groups).astype(np.int16)


def _estimate_design_effect(prompts: HashArray, row_rates: FloatArray, gold_indices: IndexArray) -> float:
    """Return the factor by which sampling whole prompts inflates the variance of a count of gold pairs."""
    gold_prompts, gold_counts = np.unique(prompts[gold_indices], return_counts=True)
    has_gold_prompt = compute_membership_mask(prompts, gold_prompts)
    expected_counts = np.bincount(
        np.searchsorted(gold_prompts, prompts[has_gold_prompt]), row_rates[has_gold_prompt]
    )
    # For a gold pair: the other gold pairs of its prompt, minus those that independent sampling would give.
    excess_count = gold_counts @ (gold_counts - 1 - expected_counts) + row_rates[gold_indices].sum()
    return max(1.0, 1 + float(excess_count) / len(gold_indices))
