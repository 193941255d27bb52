"""Classifies paired gains as one of four outcomes, and estimates the test size that would be conclusive."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from prefsmith.core.confidence_intervals import Estimate

Outcome = Literal["helped", "hurt", "no difference", "inconclusive"]

# In percentage points of accuracy. A smaller gain or loss counts as no difference.
EQUIVALENCE_MARGIN = 2.0

# The required probabilities of a conclusive test: over the plausible true gains, and if they are all 0.
_MIN_PREDICTIVE_POWER = 0.85
_MIN_POWER_WITHOUT_GAIN = 0.7
_SIMULATED_TEST_COUNT = 2000
_SIZE_GROWTH_FACTOR = 1.1


def classify_gains(gains: Iterable[Estimate]) -> Outcome:
    """Return the outcome of a model's `gains` over its baselines.

    The gain over the best baseline is the minimum of the gains, so its interval has the minimum bounds.
    """
    low, high = np.min([(gain.low, gain.high) for gain in gains], axis=0)
    if not _is_conclusive(low, high):
        return "inconclusive"
    if low > 0:
        return "helped"
    return "hurt" if high < 0 else "no difference"


def estimate_required_pairs(
    is_correct: NDArray[np.bool_], baselines_correct: Sequence[NDArray[np.bool_]], prompts: Sequence[str]
) -> int:
    """Return the size of a test split on which `classify_gains` would probably be conclusive.

    The measured gains are too uncertain to be used as the true ones. Each simulated test therefore draws
    true gains from their sampling distribution, and then its own sampling error (predictive power).
    The size must also suffice for true gains of 0, which are common and which an inconclusive test cannot
    exclude. The larger split is assumed to have as many pairs per prompt as this one.
    """
    differences = 100 * (is_correct[:, None].astype(float) - np.stack(baselines_correct, axis=1))
    covariance = _estimate_gain_covariance(differences, prompts)
    true_errors, test_errors = np.random.default_rng(0).multivariate_normal(
        np.zeros(len(covariance)), covariance, (2, _SIMULATED_TEST_COUNT), method="cholesky"
    )
    plausible_gains, prompt_count = differences.mean(axis=0) + true_errors, len(set(prompts))

    def compute_power(true_gains: NDArray[np.float64] | float, size_ratio: float) -> float:
        t_quantile = stdtrit(max(1, size_ratio * prompt_count - 1), 0.975)
        half_widths = t_quantile * np.sqrt(covariance.diagonal() / size_ratio)
        gains = true_gains + test_errors / math.sqrt(size_ratio)
        return float(
            _is_conclusive((gains - half_widths).min(axis=1), (gains + half_widths).min(axis=1)).mean()
        )

    size_ratio = _SIZE_GROWTH_FACTOR
    # This terminates, because every interval that is narrower than the margin is conclusive.
    while (
        compute_power(0, size_ratio) < _MIN_POWER_WITHOUT_GAIN
        or compute_power(plausible_gains, size_ratio) < _MIN_PREDICTIVE_POWER
    ):
        size_ratio *= _SIZE_GROWTH_FACTOR
    return _round_up_to_two_digits(math.ceil(size_ratio * len(prompts)))


def _is_conclusive(low: NDArray[np.float64], high: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (low > 0) | (high < 0) | ((low > -EQUIVALENCE_MARGIN) & (high < EQUIVALENCE_MARGIN))


def _estimate_gain_covariance(
    differences: NDArray[np.float64], prompts: Sequence[str]
) -> NDArray[np.float64]:
    """Return the covariance of the column means of `differences`, [pairs, baselines], clustered by prompt."""
    pair_count, residuals = len(differences), differences - differences.mean(axis=0)
    cluster_indices = np.unique(prompts, return_inverse=True)[1]
    residual_sums = np.stack([np.bincount(cluster_indices, column) for column in residuals.T])
    cluster_count = residual_sums.shape[1]
    covariance = residual_sums @ residual_sums.T * cluster_count / max(1, cluster_count - 1)
    # With very few prompts the clustered variance can be 0, so that of independent pairs is its lower bound.
    variance_deficits = np.maximum(0, np.square(residuals).sum(axis=0) - covariance.diagonal())
    # One pseudo-disagreement of 100 points is added, as in `estimate_paired_difference`.
    return (covariance + np.diag(variance_deficits + 100**2)) / pair_count**2


def _round_up_to_two_digits(count: int) -> int:
    unit = 10 ** max(0, len(str(count)) - 2)
    return math.ceil(count / unit) * unit
