"""The targets of the pointwise loss, which is the binary cross-entropy of sigmoid(reward + offset).

The offset is the log-odds of the row's baseline: the mean target of its prompt, or of all rows if no other
row has that prompt. It is a constant of the data, so a head needs no bias, imbalanced classes need no
reweighting, and a reward does not have to explain why one prompt is rated higher than another.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from prefsmith.core.pair import Pair

_BISECTION_STEP_COUNT = 40
_ROW_DTYPE = np.dtype([("prompt_key", "u8"), ("rating", "f8"), ("weight", "f8")])


@dataclass(frozen=True)
class PointwiseTargets:
    """Maps the unpaired rows that it was built from to their targets."""

    ratings: NDArray[np.float64]  # Distinct and ascending.
    soft_labels: NDArray[np.float64]  # One per rating.
    prompt_keys: NDArray[np.uint64]  # Distinct and ascending.
    baselines: NDArray[np.float64]  # One per prompt.
    intercept: float = 0.0  # Added to every offset. It cancels the level of a model's initial rewards.

    @classmethod
    def from_pairs(cls, pairs: Iterable[Pair]) -> PointwiseTargets:
        """`pairs` must be unpaired rows, and not empty.

        A rating's soft label is its mid-rank, scaled so that the lowest is 0 and the highest 1. Like pairs,
        it depends only on the order of the ratings, and it separates the levels that most rows have.
        """
        values = (
            (_get_prompt_key(pair), pair.soft_label, 1 if pair.weight is None else pair.weight)
            for pair in pairs
        )
        rows = np.fromiter(values, _ROW_DTYPE)
        weights = rows["weight"].clip(1e-30)
        weights /= weights.mean()
        ratings, rating_indices = np.unique(rows["rating"], return_inverse=True)
        rating_weights = np.bincount(rating_indices, weights)
        mid_ranks = rating_weights.cumsum() - rating_weights / 2
        soft_labels = (mid_ranks - mid_ranks[0]) / (np.ptp(mid_ranks) or 1)

        # Each mean has one pseudo-row. A prompt whose rows all have one rating then counts about as one row.
        weighted_labels = weights * soft_labels[rating_indices]
        base_rate = (weighted_labels.sum() + 0.5) / (len(rows) + 1)
        prompt_keys, prompt_indices, row_counts = np.unique(
            rows["prompt_key"], return_inverse=True, return_counts=True
        )
        prompt_means = (np.bincount(prompt_indices, weighted_labels) + base_rate) / (
            np.bincount(prompt_indices, weights) + 1
        )
        return cls(ratings, soft_labels, prompt_keys, np.where(row_counts > 1, prompt_means, base_rate))

    def get_target(self, pair: Pair) -> tuple[float, float]:
        """Return the margin, which is the negative offset, and the soft label."""
        soft_label, baseline = self._get_label_and_baseline(pair)
        return math.log((1 - baseline) / baseline) - self.intercept, soft_label

    def get_advantage(self, pair: Pair) -> float:
        """Return the soft label minus the baseline, or NaN if `pair` is not an unpaired row."""
        if pair.status != "unpaired":
            return math.nan
        soft_label, baseline = self._get_label_and_baseline(pair)
        return soft_label - baseline

    def fit_intercept(self, pairs: Iterable[Pair], rewards: torch.Tensor) -> PointwiseTargets:
        """Return a copy whose mean prediction for the `rewards` of `pairs` is their mean baseline."""
        baselines = torch.tensor(
            [self._get_label_and_baseline(pair)[1] for pair in pairs], dtype=torch.float64
        )
        logits = rewards + baselines.logit()
        low, high = -float(rewards.max()), -float(rewards.min())
        for _ in range(_BISECTION_STEP_COUNT):
            middle = (low + high) / 2
            low, high = (
                (middle, high) if (logits + middle).sigmoid().sum() < baselines.sum() else (low, middle)
            )
        return replace(self, intercept=low)

    def _get_label_and_baseline(self, pair: Pair) -> tuple[float, float]:
        soft_label = self.soft_labels[self.ratings.searchsorted(pair.soft_label or 0.0)]
        return float(soft_label), float(self.baselines[self.prompt_keys.searchsorted(_get_prompt_key(pair))])


def _get_prompt_key(pair: Pair) -> np.uint64:
    return np.uint64(int(pair.hashes[0][:16], 16))
