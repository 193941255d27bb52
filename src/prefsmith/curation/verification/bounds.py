"""Exact 95% bounds on the precision of a finite set of decisions, valid at all sample sizes at once.

This is the prior-posterior-ratio confidence sequence for sampling without replacement (Waudby-Smith and
Ramdas, arXiv 2006.04347). A count of correct decisions is excluded once the sample is 20 times as likely
under a beta-binomial mixture as under that count. By Ville's inequality, that ever happens to the true count
with probability at most 5%.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, gammaln

_ERROR_PROBABILITY = 0.05
# The mixture affects only the width. These parameters make the bounds tightest at precisions above 85%.
_PRIOR_CORRECT, _PRIOR_WRONG = 9.0, 0.75

CountArray = NDArray[np.int64]


def compute_precision_bounds(outcomes: Sequence[bool | None], population_size: int) -> tuple[float, float]:
    """Return the lower and the upper bound on the fraction of correct decisions in the population.

    Args:
        outcomes: Whether each sampled decision is correct, in the order of the random draw. None is an
            unanswered pair. Annotators may skip the hard pairs, so it counts against each bound.
        population_size: The number of decisions that the sample was drawn from.
    """
    correct_counts, wrong_counts = (
        np.cumsum([outcome is value for outcome in outcomes], dtype=np.int64) for value in (True, False)
    )
    if not len(outcomes) or not (answer_count := correct_counts[-1] + wrong_counts[-1]):
        return 0, 1
    sample_precision = correct_counts[-1] / answer_count
    # The bounds hold for every prefix at once. Each side uses the best one that ends a run of answers.
    is_answered = np.array([outcome is not None for outcome in outcomes])
    last_indices = np.flatnonzero(is_answered & ~np.r_[is_answered[1:], False])
    correct_counts, wrong_counts = correct_counts[last_indices], wrong_counts[last_indices]
    sample_sizes = last_indices + 1
    min_correct = _find_min_counts(
        correct_counts, sample_sizes, population_size, _PRIOR_CORRECT, _PRIOR_WRONG
    )
    min_wrong = _find_min_counts(wrong_counts, sample_sizes, population_size, _PRIOR_WRONG, _PRIOR_CORRECT)
    return (
        float(min(sample_precision, min_correct.max() / population_size)),
        float(max(sample_precision, 1 - min_wrong.max() / population_size)),
    )


def _find_min_counts(
    success_counts: CountArray,
    sample_sizes: CountArray,
    population_size: int,
    prior_successes: float,
    prior_failures: float,
) -> CountArray:
    """Return, for each sample, the smallest count of successes in the population that it does not exclude."""
    failure_counts = sample_sizes - success_counts
    mixture_log_likelihood = betaln(
        prior_successes + success_counts, prior_failures + failure_counts
    ) - betaln(prior_successes, prior_failures)
    min_log_likelihood = mixture_log_likelihood + np.log(_ERROR_PROBABILITY)
    # The likelihood increases up to its mode, which is never excluded, so a binary search finds the bound.
    lower = success_counts
    upper = np.minimum(success_counts * (population_size + 1) // sample_sizes, population_size)
    while (lower < upper).any():
        middle = (lower + upper) // 2
        log_likelihood = (
            _compute_log_falling_factorial(middle, success_counts)
            + _compute_log_falling_factorial(population_size - middle, failure_counts)
            - _compute_log_falling_factorial(population_size, sample_sizes)
        )
        is_excluded = log_likelihood <= min_log_likelihood
        lower, upper = np.where(is_excluded, middle + 1, lower), np.where(is_excluded, upper, middle)
    return lower


def _compute_log_falling_factorial(start: CountArray | int, length: CountArray) -> NDArray[np.float64]:
    return gammaln(start + 1) - gammaln(start - length + 1)
