"""Compares the final models on the test split, and states the verdict."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.confidence_intervals import Estimate, estimate_accuracy, estimate_paired_difference
from prefsmith.curation.comparison.outcomes import (
    EQUIVALENCE_MARGIN,
    Outcome,
    classify_gains,
    estimate_required_pairs,
)
from prefsmith.curation.results import MODEL_TITLES, Comparison, UntouchedBaseline

# The models that are trained without curation. The verdict compares the curated model with only these.
_VERDICT_BASELINES = ("raw_plus_gold", "gold_only")
_HEADLINES: dict[Outcome, str] = {
    "helped": "Curation helped.",
    "hurt": "Curation hurt.",
    "no difference": "Curation made no difference.",
    "inconclusive": "The comparison is inconclusive.",
}


def compare_models(
    is_correct: Mapping[str, NDArray[np.bool_]],
    prompts: Sequence[str],
    untouched: Sequence[UntouchedBaseline] = (),
    data_fingerprints: Mapping[str, str] | None = None,
    titles: Mapping[str, str] = MODEL_TITLES,
) -> Comparison:
    """Compare the final models, given whether each one ranks each test pair correctly.

    Models with equal `data_fingerprints` are copies of one model, so their gain is exactly 0.
    """

    def estimate_gains(model: str, baselines: Sequence[str]) -> dict[str, Estimate]:
        return {
            name: Estimate(0.0, 0.0, 0.0)
            if data_fingerprints and data_fingerprints[model] == data_fingerprints[name]
            else estimate_paired_difference(is_correct[model], is_correct[name], prompts)
            for name in baselines
        }

    gains = estimate_gains("curated", _VERDICT_BASELINES)
    outcome, required_pair_count = classify_gains(gains.values()), None
    sentences = [_HEADLINES[outcome], f"The curated model is {_format_gains(gains, titles)}."]
    if all(gain.low == gain.high for gain in gains.values()):
        sentences[1:] = [
            "The curated model and both baselines trained on the same pairs, so they are one model."
        ]
    elif outcome == "no difference":
        sentences.append(
            f"The 95% interval of its gain over the better baseline is within {EQUIVALENCE_MARGIN:g} points "
            "of zero."
        )
    elif outcome == "inconclusive":
        baselines_correct = [is_correct[name] for name in _VERDICT_BASELINES]
        required_pair_count = estimate_required_pairs(is_correct["curated"], baselines_correct, prompts)
        sentences.append(format_required_pairs(required_pair_count, len(prompts)))
    hard_label_gains, hard_label_verdict = {}, None
    if "curated_hard" in is_correct:
        hard_label_gains = estimate_gains("curated_hard", ("raw_plus_gold", "curated"))
        hard_label_verdict = (
            "For DPO and other trainers that take curated/ with hard labels: a reward model trained that way "
            f"is {format_gain(hard_label_gains['raw_plus_gold'], titles['raw_plus_gold'])}, "
            f"and {format_gain(hard_label_gains['curated'], 'the curated model')}."
        )
    return Comparison(
        pairs=len(prompts),
        prompts=len(set(prompts)),
        accuracy={name: estimate_accuracy(outcomes, prompts) for name, outcomes in is_correct.items()},
        gain=gains,
        helped=outcome == "helped",
        outcome=outcome,
        required_test_pairs=required_pair_count,
        verdict=" ".join(sentences),
        hard_label_gain=hard_label_gains,
        hard_label_verdict=hard_label_verdict,
        untouched=list(untouched),
    )


def format_gain(gain: Estimate, baseline_title: str) -> str:
    """Return a phrase such as "4.0 points above gold only"."""
    if not gain.value:
        return f"{'the same as' if gain.low == gain.high else 'level with'} {baseline_title}"
    text = f"{abs(gain.value):.1f} points {'above' if gain.value > 0 else 'below'} {baseline_title}"
    return f"{text} (within chance)" if gain.low <= 0 <= gain.high else text


def format_required_pairs(required_pair_count: int, pair_count: int) -> str:
    return (
        f"About {required_pair_count:,} test pairs (--test), instead of {pair_count:,}, "
        "would probably settle it."
    )


def _format_gains(gains: dict[str, Estimate], titles: Mapping[str, str]) -> str:
    return ", and ".join(format_gain(gain, titles[name]) for name, gain in gains.items())
