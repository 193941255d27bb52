"""Accuracies and accuracy differences, in percent, with 95% confidence intervals.

Outcomes of pairs that share a prompt are correlated, so variances are clustered by prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    """A point estimate and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Slice:
    """The size and the accuracy of a subset of pairs."""

    pairs: int
    accuracy: Estimate


def estimate_accuracy(correct: ArrayLike, prompts: Sequence[str]) -> Estimate:
    """Return the mean of `correct` with a Wilson interval at the effective sample size.

    The effective sample size is the number of independent pairs whose mean would have the same variance.
    """
    outcomes = np.asarray(correct, float)
    accuracy = outcomes.mean()
    variance, t_quantile, cluster_count = compute_clustered_variance(outcomes, prompts)
    effective_size = min(len(outcomes), accuracy * (1 - accuracy) / variance) if variance else cluster_count
    return compute_wilson_interval(accuracy, effective_size, t_quantile)


def compute_wilson_interval(rate: float, sample_size: float, t_quantile: float) -> Estimate:
    correction = t_quantile**2 / sample_size
    centre = (rate + correction / 2) / (1 + correction)
    half_width = np.sqrt(rate * (1 - rate) * correction + correction**2 / 4) / (1 + correction)
    return to_percent(rate, max(0, centre - half_width), min(1, centre + half_width))


def estimate_paired_difference(
    correct: ArrayLike, baseline_correct: ArrayLike, prompts: Sequence[str]
) -> Estimate:
    """Return the accuracy of `correct` minus that of `baseline_correct`, on the same pairs."""
    differences = np.asarray(correct, float) - np.asarray(baseline_correct, float)
    mean = differences.mean()
    variance, t_quantile, _ = compute_clustered_variance(differences, prompts)
    # Add one pseudo-disagreement, so that models that agree on a few pairs get a nonzero interval width.
    half_width = t_quantile * np.sqrt(variance + 1 / len(differences) ** 2)
    return to_percent(mean, max(-1, mean - half_width), min(1, mean + half_width))


def estimate_mean(values: NDArray[np.float64], prompts: Sequence[str]) -> Estimate:
    """Return the mean of `values`, in their own unit."""
    mean = float(values.mean())
    variance, t_quantile, _ = compute_clustered_variance(values, prompts)
    half_width = t_quantile * variance**0.5
    return Estimate(mean, mean - half_width, mean + half_width)


def compute_clustered_variance(values: NDArray[np.float64], prompts: ArrayLike) -> tuple[float, float, int]:
    """Return the cluster-robust variance of the mean, the 97.5% t quantile and the cluster count."""
    cluster_indices = np.unique(prompts, return_inverse=True)[1]
    residual_sums = np.bincount(cluster_indices, values - values.mean())
    cluster_count = len(residual_sums)
    degrees_of_freedom = max(1, cluster_count - 1)
    variance = np.square(residual_sums).sum() / len(values) ** 2 * cluster_count / degrees_of_freedom
    return float(variance), float(stdtrit(degrees_of_freedom, 0.975)), cluster_count


def to_percent(value: float, low: float, high: float) -> Estimate:
    return Estimate(100 * float(value), 100 * float(low), 100 * float(high))
