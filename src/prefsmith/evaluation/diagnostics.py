"""Error analysis of a model. Every statistic is over pairs of a better and a worse response."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import expit

from prefsmith.core.confidence_intervals import Estimate, Slice
from prefsmith.core.pair import join_message_texts
from prefsmith.data.text.attributes import count_markup
from prefsmith.evaluation.bootstrap import Observation, bootstrap_means, compute_estimate
from prefsmith.evaluation.question import Question, ScoredQuestions

LENGTH_BIN_EDGES = (500, 1000, 2000, 4000)
LENGTH_BIN_NAMES = (*(f"up to {edge:,}" for edge in LENGTH_BIN_EDGES), f"over {LENGTH_BIN_EDGES[-1]:,}")
_MAX_CATEGORY_COUNT = 50
_CONFIDENCE_BIN_COUNT = 5


@dataclass(frozen=True)
class StylePreference:
    """Among the pairs that differ in a style feature, the percentage won by the side with more of it."""

    pairs: int
    by_model: float  # Equal rewards count as half a win.
    by_labels: float


@dataclass(frozen=True)
class CalibrationBin:
    """The mean confidence and the accuracy, in percent, of pairs with similar confidence."""

    pairs: int
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Diagnostics:
    """Accuracy by slice, style bias and calibration. Rates are in percent."""

    pairs: int
    ties: float  # Pairs with equal rewards.
    by_category: dict[str, Slice]
    by_length: dict[str, Slice]  # By the character count of the longer response.
    prefers: dict[str, StylePreference]
    calibration: list[CalibrationBin]  # Confidence is the sigmoid of the absolute reward difference.
    calibration_error: float


@dataclass(frozen=True)
class RedactionEffect:
    """The change in accuracy when personal data is redacted, on the pairs that contain any."""

    pairs: int
    change: Estimate


def compute_diagnostics(scored_questions: ScoredQuestions) -> Diagnostics:
    """Return the diagnostics of all pairs in `scored_questions`, which must not be empty."""
    category_counts = Counter(_get_category(question) for question, _ in scored_questions)
    reported_categories = {name for name, _ in category_counts.most_common(_MAX_CATEGORY_COUNT)}
    reward_differences = []
    style_differences: dict[str, list[int]] = defaultdict(list)
    observations: list[Observation] = []
    for question, rewards in scored_questions:
        category = _get_category(question)
        texts = list(map(join_message_texts, question.responses))
        lengths = list(map(len, texts))
        style_features = {"longer": lengths, "more Markdown": list(map(count_markup, texts))}
        for better, worse in question.pairs:
            reward_difference = rewards[better] - rewards[worse]
            reward_differences.append(reward_difference)
            for name, values in style_features.items():
                style_differences[name].append(values[better] - values[worse])
            length_bin = LENGTH_BIN_NAMES[bisect_left(LENGTH_BIN_EDGES, max(lengths[better], lengths[worse]))]
            observations.append((f"length {length_bin}", question, reward_difference > 0))
            if category in reported_categories:
                observations.append((f"category {category}", question, reward_difference > 0))
    means = bootstrap_means(observations)
    pair_counts = Counter(name for name, _, _ in observations)

    def build_slices(prefix: str, names: Iterable[str]) -> dict[str, Slice]:
        return {
            name: Slice(pair_counts[key], compute_estimate(means[key]))
            for name in names
            if (key := f"{prefix} {name}") in means
        }

    calibration_bins = _compute_calibration_bins(np.array(reward_differences))
    return Diagnostics(
        pairs=len(reward_differences),
        ties=100 * reward_differences.count(0) / len(reward_differences),
        by_category=build_slices("category", sorted(reported_categories)),
        by_length=build_slices("length", LENGTH_BIN_NAMES),
        prefers={
            name: _compute_style_preference(np.sign(reward_differences), np.sign(differences))
            for name, differences in style_differences.items()
            if any(differences)
        },
        calibration=calibration_bins,
        calibration_error=fmean(
            [abs(bin_stats.confidence - bin_stats.accuracy) for bin_stats in calibration_bins],
            weights=[bin_stats.pairs for bin_stats in calibration_bins],
        ),
    )


def compute_redaction_effect(before: ScoredQuestions, after: ScoredQuestions) -> RedactionEffect:
    """Compare the accuracy on the same questions `before` and `after` redaction."""
    observations: list[Observation] = []
    for (question, original_rewards), (_, redacted_rewards) in zip(before, after, strict=True):
        for better, worse in question.pairs:
            was_correct = original_rewards[better] > original_rewards[worse]
            is_correct = redacted_rewards[better] > redacted_rewards[worse]
            observations.append(("change", question, int(is_correct) - int(was_correct)))
    change = compute_estimate(bootstrap_means(observations)["change"], min_value=-1)
    return RedactionEffect(len(observations), change)


def _get_category(question: Question) -> str:
    return question.metadata.get("category") or question.subset


def _compute_style_preference(reward_signs: np.ndarray, style_signs: np.ndarray) -> StylePreference:
    """Both arguments hold the sign of the better response's value minus the worse response's value."""
    differs = style_signs != 0
    return StylePreference(
        pairs=int(differs.sum()),
        by_model=50 + 50 * float((reward_signs * style_signs)[differs].mean()),
        by_labels=50 + 50 * float(style_signs[differs].mean()),
    )


def _compute_calibration_bins(reward_differences: np.ndarray) -> list[CalibrationBin]:
    confidences = expit(np.abs(reward_differences))
    correctness = (1 + np.sign(reward_differences)) / 2  # Equal rewards count as 0.5.
    # The bins divide the range from 0.5 to 1 evenly.
    bin_positions = (2 * confidences - 1) * _CONFIDENCE_BIN_COUNT
    bin_indices = np.minimum(bin_positions, _CONFIDENCE_BIN_COUNT - 1).astype(int)
    masks = [bin_indices == bin_index for bin_index in np.unique(bin_indices)]
    return [
        CalibrationBin(
            pairs=int(mask.sum()),
            confidence=100 * float(confidences[mask].mean()),
            accuracy=100 * float(correctness[mask].mean()),
        )
        for mask in masks
    ]
