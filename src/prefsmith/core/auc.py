"""ROC AUC of rewards against ratings, in percent, with 95% confidence intervals.

The AUC is the fraction of the pairs of rows with different ratings that the rewards order correctly. Equal
rewards count as half. With more than two distinct ratings, this is the concordance index.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from prefsmith.core.confidence_intervals import (
    Estimate,
    compute_clustered_variance,
    compute_wilson_interval,
    to_percent,
)

_MAX_SLICE_COUNT = 50


@dataclass(frozen=True)
class AucSlice:
    """The size and the AUC of a subset of unpaired rows."""

    rows: int
    auc: Estimate


def compute_auc(rewards: ArrayLike, ratings: ArrayLike) -> float | None:
    """Return the AUC, or None if `ratings` has fewer than two distinct values."""
    concordant_counts, comparison_counts = count_comparisons(rewards, ratings)
    return 100 * float(concordant_counts.sum() / comparison_counts.sum()) if comparison_counts.any() else None


def estimate_auc(rewards: ArrayLike, ratings: ArrayLike, prompts: ArrayLike) -> Estimate | None:
    """Return the AUC with a Wilson interval, or None if `ratings` has fewer than two distinct values.

    The variance is DeLong's, clustered by `prompts`. It is too low if a class has few rows that are all
    ordered correctly, so the effective sample size is limited to that of random rewards.
    """
    concordant_counts, comparison_counts = count_comparisons(rewards, ratings)
    if not comparison_counts.any():
        return None
    auc, variance, t_quantile, max_size = _estimate_ratio(concordant_counts, comparison_counts, prompts)
    effective_size = min(max_size, auc * (1 - auc) / variance) if variance else max_size
    return compute_wilson_interval(auc, effective_size, t_quantile)


def estimate_auc_difference(
    rewards: ArrayLike, baseline_rewards: ArrayLike, ratings: ArrayLike, prompts: ArrayLike
) -> Estimate | None:
    """Return the AUC of `rewards` minus that of `baseline_rewards`, on the same rows."""
    concordant_counts, comparison_counts = count_comparisons(rewards, ratings)
    if not comparison_counts.any():
        return None
    count_differences = concordant_counts - count_comparisons(baseline_rewards, ratings)[0]
    difference, variance, t_quantile, max_size = _estimate_ratio(
        count_differences, comparison_counts, prompts
    )
    # Add one pseudo-disagreement, so that models that agree on a few rows get a nonzero interval width.
    half_width = t_quantile * np.sqrt(variance + 1 / max_size**2)
    return to_percent(difference, max(-1, difference - half_width), min(1, difference + half_width))


def estimate_slice_aucs(
    rewards: ArrayLike, ratings: ArrayLike, prompts: ArrayLike, slice_names: Sequence[str | None]
) -> dict[str, AucSlice]:
    """Return the AUC of the largest slices that have one. `slice_names` has one element per row."""
    indices_by_name = defaultdict(list)
    for index, name in enumerate(slice_names):
        indices_by_name[name].append(index)
    columns = list(map(np.asarray, (rewards, ratings, prompts)))
    return {
        name: AucSlice(row_count, auc)
        for name, row_count in Counter(filter(None, slice_names)).most_common(_MAX_SLICE_COUNT)
        if (auc := estimate_auc(*(column[indices_by_name[name]] for column in columns)))
    }


def _estimate_ratio(
    counts: NDArray[np.float64], comparison_counts: NDArray[np.intp], prompts: ArrayLike
) -> tuple[float, float, float, float]:
    """Return the ratio of the two sums, its variance, the t quantile and the maximum effective size."""
    ratio = float(counts.sum() / comparison_counts.sum())
    influences = 2 * (counts - ratio * comparison_counts) / comparison_counts.mean()
    variance, _, cluster_count = compute_clustered_variance(influences, prompts)
    # For classes of m and n rows this is 2mn / (m + n), which is at most twice the smaller class.
    balanced_size = float(comparison_counts.mean())
    t_quantile = float(stdtrit(max(1, min(cluster_count, balanced_size) - 1), 0.975))
    return ratio, variance, t_quantile, min(1.5 * balanced_size, np.inf if variance else cluster_count)


def count_comparisons(rewards: ArrayLike, ratings: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return, per row, how many rows with another rating it is ordered correctly with, and how many exist.

    Two ratings are compared at the highest bit in which their ranks differ, which takes O(n log^2 n) time.
    """
    reward_ranks = np.unique(rewards, return_inverse=True)[1]
    rating_ranks = np.unique(ratings, return_inverse=True)[1]
    row_count = len(rating_ranks)
    concordant_counts = np.zeros(row_count)
    for bit in range(int(rating_ranks.max(initial=0)).bit_length()):
        group_starts = (rating_ranks >> (bit + 1)) * row_count
        is_higher = ((rating_ranks >> bit) & 1) == 1
        for mask, ranks in ((is_higher, reward_ranks), (~is_higher, row_count - 1 - reward_ranks)):
            keys = group_starts + ranks
            other_keys = np.sort(keys[~mask])
            positions = other_keys.searchsorted(keys[mask]) + other_keys.searchsorted(keys[mask], "right")
            concordant_counts[mask] += positions / 2 - other_keys.searchsorted(group_starts[mask])
    return concordant_counts, row_count - np.bincount(rating_ranks)[rating_ranks]
