"""The outcome and the verdict of the comparison, and the number of test pairs that would settle it."""

import numpy as np
import pytest

from prefsmith.core.confidence_intervals import Estimate, estimate_paired_difference
from prefsmith.curation.comparison.outcomes import classify_gains
from prefsmith.curation.comparison.verdict import compare_models

OUTCOMES = ("helped", "hurt", "no difference", "inconclusive")
BASELINES = ("raw_plus_gold", "gold_only")


def compare_by_counts(pair_count, **correct_counts):
    """Compare models that are each correct on a prefix of `pair_count` independent pairs."""
    is_correct = {name: np.arange(pair_count) < count for name, count in correct_counts.items()}
    return compare_models(is_correct, list(map(str, range(pair_count))))


def simulate_test_split(rng, pair_count, pairs_per_prompt, gains):
    """Each baseline disagrees with the curated model on 16% of the prompts, on all pairs of the prompt."""
    prompt_indices = np.arange(pair_count) // pairs_per_prompt
    is_correct = {"curated": (rng.random(pair_count) < 0.7)[prompt_indices]}
    for name, gain in zip(BASELINES, gains, strict=True):
        probabilities = np.where(is_correct["curated"], (0.08 + gain / 200) / 0.7, (0.08 - gain / 200) / 0.3)
        is_correct[name] = is_correct["curated"] ^ (rng.random(pair_count)[prompt_indices] < probabilities)
    return is_correct, prompt_indices


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([(9, 6, 12), (4, 1, 7)], "helped"),
        ([(1, 0.5, 1.5), (1, 0.5, 1.5)], "helped"),
        ([(9, 6, 12), (-4, -7, -1)], "hurt"),
        ([(9, 6, 12), (0, -1.9, 1.9)], "no difference"),
        ([(9, 6, 12), (0, -3, 3)], "inconclusive"),
        ([(9, 6, 12), (1, -0.5, 2.5)], "inconclusive"),
        ([(0, -1, 1), (0, -5, 5)], "inconclusive"),
    ],
)
def test_outcome_depends_on_gain_over_better_baseline(gains, expected):
    assert classify_gains(Estimate(*gain) for gain in gains) == expected


@pytest.mark.parametrize(
    ("pair_count", "correct_counts", "expected_outcome", "expected_text"),
    [
        (200, (140, 150, 160), "helped", "Curation helped. The curated model is 10.0 points above raw plus"),
        (200, (140, 170, 160), "hurt", "5.0 points below gold only."),
        (1000, (700, 701, 700), "no difference", "within 2 points of zero"),
        (40, (30, 30, 30), "inconclusive", "level with gold only. About"),
        (50, (30, 39, 40), "inconclusive", "2.0 points above gold only (within chance)."),
    ],
)
def test_verdict_names_only_its_outcome(pair_count, correct_counts, expected_outcome, expected_text):
    test = compare_by_counts(pair_count, **dict(zip((*BASELINES, "curated"), correct_counts, strict=True)))
    assert test.outcome == expected_outcome and test.helped == (expected_outcome == "helped")
    assert [outcome for outcome in OUTCOMES if outcome in test.verdict] == [expected_outcome]
    assert expected_text in test.verdict and test.hard_label_verdict is None
    if expected_outcome == "inconclusive":
        assert test.required_test_pairs > pair_count and f"{test.required_test_pairs:,} test" in test.verdict
    else:
        assert test.required_test_pairs is None


def test_copies_of_one_model_need_no_more_test_pairs():
    is_correct = dict.fromkeys((*BASELINES, "curated"), np.arange(22) < 15)
    test = compare_models(is_correct, list(map(str, range(22))), (), dict.fromkeys(is_correct, "gold"))
    assert (test.outcome, test.required_test_pairs) == ("no difference", None) and "one model" in test.verdict


def test_hard_label_model_has_own_sentence_and_does_not_affect_verdict():
    test = compare_by_counts(200, raw_plus_gold=140, gold_only=150, curated=160, curated_hard=180)
    assert test.helped and tuple(test.gain) == BASELINES and test.accuracy["curated_hard"].value == 90
    assert "DPO" in test.hard_label_verdict
    assert "20.0 points above raw plus gold, and 10.0 points above the curated" in test.hard_label_verdict


def test_required_pairs_are_plausible_for_single_prompt():
    is_correct = {name: np.arange(20) < 10 for name in BASELINES} | {"curated": np.arange(20) < 12}
    assert 100 < compare_models(is_correct, ["prompt"] * 20).required_test_pairs < 10_000


@pytest.mark.parametrize(
    ("pair_count", "pairs_per_prompt", "gains"),
    [(75, 1, (0, 0)), (75, 1, (8, 3)), (75, 1, (1, 1)), (300, 1, (2, -3)), (300, 4, (5, 5))],
)
def test_required_pairs_usually_settle_comparison(pair_count, pairs_per_prompt, gains):
    rng = np.random.default_rng(0)

    def is_settled(new_pair_count):
        is_correct, prompts = simulate_test_split(rng, new_pair_count, pairs_per_prompt, gains)
        new_gains = [
            estimate_paired_difference(is_correct["curated"], is_correct[name], prompts) for name in BASELINES
        ]
        return classify_gains(new_gains) != "inconclusive"

    tests = [
        compare_models(*simulate_test_split(rng, pair_count, pairs_per_prompt, gains)) for _ in range(60)
    ]
    required_counts = [test.required_test_pairs for test in tests if test.outcome == "inconclusive"]
    assert len(required_counts) > 30
    settled_fraction = np.mean([is_settled(count) for count in required_counts])
    assert settled_fraction > 0.6
    if not any(gains):
        assert np.mean([is_settled(count // 2) for count in required_counts]) < 0.5
