"""A Swiss-system tournament, which ranks N items with O(N log N) comparisons and a Bradley-Terry fit."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from prefsmith.core.logistic_regression import FloatArray

Match = tuple[int, int]

# Of a score around its prior, in squared log-odds. One win then reverses a prior gap of up to this size.
_PRIOR_VARIANCE = 2.0
# Scores are rounded, so that items with equivalent results get exactly equal scores.
_SCORE_DECIMALS = 6


class Tournament:
    """Selects matches in waves, and estimates each item's score in log-odds.

    Args:
        prior_scores: The scores before any match. Ties are broken by index.
        opponent_count: The maximum number of matches of an item. The default is log2(N), and at least 2.
        max_gap: Two items are matched only if their prior scores differ by less than this.
        wave_count: The number of waves over which the matches are spread. The default is log2(N), the
            minimum for the winners to meet until one is left, or 1 if all pairings are matched.
    """

    def __init__(
        self,
        prior_scores: Sequence[float],
        opponent_count: int | None = None,
        max_gap: float = math.inf,
        wave_count: int | None = None,
    ) -> None:
        self._prior_scores = np.array(prior_scores, float)
        self.adjustments: FloatArray = np.zeros(len(prior_scores))  # The scores minus the prior scores.
        knockout_depth = max(2, math.ceil(math.log2(len(prior_scores) or 1)))
        self._opponent_count = opponent_count or knockout_depth
        if wave_count is None:
            wave_count = knockout_depth if self._opponent_count < len(prior_scores) - 1 else 1
        self._max_gap = max_gap
        self._wave_count = wave_count
        self._wave_number = 0
        self._opponents: list[set[int]] = [set() for _ in prior_scores]
        self._outcomes: dict[Match, float] = {}

    def select_matches(self) -> list[Match]:
        """Return the next wave, which pairs items with similar scores. It is empty after the last one."""
        matches: list[Match] = []
        while not matches and self._wave_number < self._wave_count:
            self._wave_number += 1
            limit = math.ceil(self._opponent_count * self._wave_number / self._wave_count)
            order = np.argsort(self._prior_scores + self.adjustments, kind="stable").tolist()
            for distance in range(1, 2 * limit + 1):
                for first, second in zip(order, order[distance:], strict=False):
                    if self._can_match(first, second, limit):
                        self._opponents[first].add(second)
                        self._opponents[second].add(first)
                        matches.append((first, second))
        return matches

    def add_outcomes(self, outcomes: dict[Match, float]) -> None:
        """Refit `adjustments`. An outcome is the probability that the match's first item is better."""
        from scipy.optimize import minimize  # Slow to import.

        if not outcomes:
            return
        self._outcomes |= outcomes
        first, second = np.array(list(self._outcomes)).T
        targets = np.array(list(self._outcomes.values()))
        prior_gaps = self._prior_scores[first] - self._prior_scores[second]
        item_count = len(self._prior_scores)

        def compute_loss_and_gradient(adjustments: FloatArray) -> tuple[float, FloatArray]:
            gaps = prior_gaps + adjustments[first] - adjustments[second]
            loss = np.sum(np.logaddexp(0, gaps) - targets * gaps)
            errors = expit(gaps) - targets
            gradient = np.bincount(first, errors, item_count) - np.bincount(second, errors, item_count)
            penalty_gradient = adjustments / _PRIOR_VARIANCE
            return loss + adjustments @ penalty_gradient / 2, gradient + penalty_gradient

        fit = minimize(
            compute_loss_and_gradient, np.zeros(item_count), jac=True, method="L-BFGS-B", tol=1e-12
        )
        self.adjustments = fit.x.round(_SCORE_DECIMALS)

    def _can_match(self, first: int, second: int, opponent_limit: int) -> bool:
        return (
            max(len(self._opponents[first]), len(self._opponents[second])) < opponent_limit
            and second not in self._opponents[first]
            and abs(self._prior_scores[first] - self._prior_scores[second]) < self._max_gap
        )
