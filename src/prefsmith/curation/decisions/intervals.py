"""95% intervals for the percentage of a set's labels that are correct, from the noise model's resamples."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, logit

from prefsmith.core.confidence_intervals import Estimate
from prefsmith.core.logistic_regression import FloatArray
from prefsmith.curation.decisions.calibration import Float32Array

# The squared ratio of Student's 97.5% quantile for the resample count to the normal one.
_VARIANCE_FACTOR = (2.07 / 1.96) ** 2
# The relative standard deviation of the log-odds that resampling does not show: the model's form is only
# approximate, and thresholds are fitted to its errors. It was set on simulated regimes.
_LOG_ODDS_ERROR = 0.1
# The prior keeps the fitted error rate above 0, and a few hundred gold pairs cannot resolve less than this.
_MIN_STD = 0.005


def estimate_percentage(probabilities: Float32Array, sample_weights: FloatArray) -> Estimate | None:
    """Estimate the weighted mean of `probabilities`, which has one column per resample.

    The interval is that of a beta-binomial count, so it is skewed near 0 and 100, and wide for few rows.
    """
    if not len(probabilities):
        return None
    weights = sample_weights / sample_weights.sum()
    fractions = weights @ probabilities
    mean = float(np.clip(fractions.mean(), 1e-6, 1 - 1e-6))
    max_variance = mean * (1 - mean)
    variance = _VARIANCE_FACTOR * fractions.var(ddof=1) + (_LOG_ODDS_ERROR * logit(mean) * max_variance) ** 2
    concentration = np.clip(max_variance / (variance + _MIN_STD**2) - 1, 1, 1e6)
    row_count = round(1 / np.square(weights).sum())
    counts = np.arange(row_count + 1)
    log_masses = betaln(
        counts + concentration * mean, row_count - counts + concentration * (1 - mean)
    ) - betaln(counts + 1, row_count - counts + 1)
    cumulative_masses = np.exp(log_masses - log_masses.max()).cumsum()
    low, high = (
        np.searchsorted(cumulative_masses / cumulative_masses[-1], [0.025, 0.975]) / row_count
    ).tolist()
    return Estimate(100 * mean, 100 * min(low, mean), 100 * max(high, mean))


def estimate_precision(
    probabilities: Float32Array, sample_weights: FloatArray, is_estimable: NDArray[np.bool_]
) -> Estimate | None:
    """Estimate the percentage of correct labels, or return None if most rows are not `is_estimable`.

    The interval allows for the other rows being all correct or all wrong.
    """
    estimate = estimate_percentage(probabilities[is_estimable], sample_weights[is_estimable])
    if not estimate or (coverage := float(np.average(is_estimable, weights=sample_weights))) < 0.5:
        return None
    return Estimate(estimate.value, coverage * estimate.low, coverage * estimate.high + 100 * (1 - coverage))
