"""The bounds of a verification, and the decisions that follow from its answers."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefsmith.core.settings.decisions import RuleSettings
from prefsmith.curation.decisions.policy import DROP, FLIP, KEEP, REASONS
from prefsmith.curation.verification.bounds import compute_precision_bounds
from prefsmith.curation.verification.proposal import Proposal
from prefsmith.curation.verification.sample import VerificationSample, estimate_sample_size

FLIP_COUNT, KEPT_COUNT = 1000, 2000
PAIR_IDS = np.arange(FLIP_COUNT + KEPT_COUNT, dtype=np.uint64)


def is_covered(outcomes, population):
    low, high = compute_precision_bounds(outcomes, len(population))
    return low - 1e-9 <= np.mean(population) <= high + 1e-9


@pytest.mark.parametrize(("size", "correct_count"), [(40, 37), (40, 20), (3000, 2790), (3000, 2100)])
def test_bounds_ever_miss_with_probability_below_five_percent(size, correct_count):
    """Follow every order of answers exactly, with a look at the bounds after each answer."""
    population = np.arange(size) < correct_count
    # By the number of correct answers so far: the probability that no bound has missed, and one such order.
    states = {0: (1.0, [])}
    for drawn_count in range(40):
        next_states = {}
        for seen_count, (probability, outcomes) in states.items():
            correct_probability = (correct_count - seen_count) / (size - drawn_count)
            for outcome, step in ((True, correct_probability), (False, 1 - correct_probability)):
                if probability * step > 1e-5:
                    total = next_states.get(seen_count + outcome, (0,))[0] + probability * step
                    next_states[seen_count + outcome] = total, [*outcomes, outcome]
        states = {count: state for count, state in next_states.items() if is_covered(state[1], population)}
    assert 0.95 <= sum(probability for probability, _ in states.values()) < 0.999


def test_bounds_hold_when_annotators_skip_the_wrong_decisions():
    population = np.random.default_rng(0).permutation(np.arange(1000) < 700).tolist()
    assert is_covered([outcome or None for outcome in population[:100]], population)


@given(st.lists(st.booleans(), min_size=1, max_size=60), st.integers(0, 10**7), st.integers(0, 20))
def test_bounds_contain_the_sample_precision_and_ignore_a_waiting_tail(outcomes, extra_count, waiting_count):
    population_size = len(outcomes) + waiting_count + extra_count
    low, high = compute_precision_bounds(outcomes, population_size)
    assert 0 <= low <= np.mean(outcomes) <= high <= 1
    if extra_count > 1000:
        assert compute_precision_bounds(outcomes + [None] * waiting_count, population_size) == (low, high)


def test_bounds_of_a_complete_sample_do_not_depend_on_its_order():
    outcomes = [True] * 38 + [False] * 32
    low, high = compute_precision_bounds(outcomes, 1000)
    assert (low, high) == compute_precision_bounds(outcomes[::-1], 1000) and low < 0.4 < 0.65 < high


def test_bounds_are_exact_for_a_census_and_narrow_for_a_perfect_sample():
    assert compute_precision_bounds([True] * 9 + [False], 10) == pytest.approx((0.9, 0.9))
    assert compute_precision_bounds([True] * 70, 10**6)[0] > 0.93
    assert compute_precision_bounds([None, None], 10) == compute_precision_bounds([], 0) == (0, 1)


def create_sample(is_validated, **settings):
    """The first rows are proposed flips, from the most to the least certain, and the others are kept."""
    probabilities = np.r_[np.linspace(0.01, 0.1, FLIP_COUNT), np.full(KEPT_COUNT, 0.95)].astype(np.float32)
    is_flip = PAIR_IDS < FLIP_COUNT
    decision, reason = (FLIP, "likely_wrong") if is_validated else (DROP, "suspected")
    proposal = Proposal(
        probabilities,
        np.where(is_flip, decision, KEEP).astype(np.uint8),
        np.where(is_flip, REASONS.index(reason), REASONS.index("likely_right")).astype(np.uint8),
        np.where(is_flip, probabilities + (not is_validated), np.nan).astype(np.float32),
    )
    return VerificationSample(proposal, [], RuleSettings(**settings))


def answer_draws(sample, count, is_label_wrong):
    draws = sample.draw_rows(count, PAIR_IDS, seed=0)
    answered = [replace(draw, is_label_correct=not is_label_wrong(draw.row_index)) for draw in draws]
    return replace(sample, draws=sample.draws + answered)


def list_unanswered_flips(sample):
    decisions = sample.make_decisions()
    return np.flatnonzero((decisions.decisions == FLIP) & (decisions.reasons != REASONS.index("verified")))


def test_hundred_answers_apply_suspected_flips_that_are_precise():
    sample = answer_draws(create_sample(False), 100, lambda index: index < FLIP_COUNT and index % 50)
    assert (sample.result.flip_status, sample.count_required_labels()) == ("supported", 0)
    assert (sample.result.flipped.sample_count, sample.result.kept.sample_count) == (70, 30)
    assert len(list_unanswered_flips(sample)) == FLIP_COUNT - 70
    assert sample.count_uncovered_rows(sample.make_decisions()) == 0


@pytest.mark.parametrize("is_validated", [False, True])
def test_few_answers_leave_flips_unchanged(is_validated):
    sample = answer_draws(create_sample(is_validated), 10, lambda index: index < FLIP_COUNT)
    assert sample.result.flip_status == "pending" and sample.count_required_labels() == 90
    assert len(list_unanswered_flips(sample)) == is_validated * (FLIP_COUNT - 7)


@pytest.mark.parametrize("is_validated", [False, True])
def test_imprecise_flips_are_withdrawn_and_not_trained_on(is_validated):
    sample = answer_draws(create_sample(is_validated), 100, lambda index: index < FLIP_COUNT and index % 3)
    assert sample.result.flip_status == "withdrawn" and not len(list_unanswered_flips(sample))
    assert sample.make_decisions().is_suspected.sum() == FLIP_COUNT - 70
    assert all(draw.max_flip_score is None for draw in sample.draw_rows(20, PAIR_IDS, seed=0))


@pytest.mark.parametrize("correct_flip_count", [0, 600])
def test_queueing_more_pairs_does_not_restore_refuted_flips(correct_flip_count):
    """The sample is below the target, and its upper bound is above it."""
    draws = create_sample(True).draw_rows(100, PAIR_IDS, seed=0)
    flip_indices = sorted(
        draw.row_index for draw in draws if correct_flip_count <= draw.row_index < FLIP_COUNT
    )
    wrong_flips = set(flip_indices[:7])
    sample = answer_draws(
        create_sample(True), 100, lambda index: index < FLIP_COUNT and index not in wrong_flips
    )
    assert sample.result.flip_status == ("tightened" if correct_flip_count else "withdrawn")
    assert sample.result.flipped.high > 93
    queued = replace(sample, draws=sample.draws + sample.draw_rows(100, PAIR_IDS, seed=0))
    assert queued.refutes_proposal
    assert np.array_equal(list_unanswered_flips(queued), list_unanswered_flips(sample))
    if not correct_flip_count:
        assert answer_draws(sample, 100, lambda index: index < FLIP_COUNT).result.flip_status == "supported"


@pytest.mark.parametrize("is_refuted", [False, True])
def test_refutation_excludes_doubtful_labels_whose_soft_label_is_a_flip(is_refuted):
    sample = create_sample(True)
    proposal, rows = sample.proposal, slice(-2, None)
    proposal.decisions[rows], proposal.reasons[rows] = DROP, REASONS.index("doubtful")
    proposal.correct_probability[rows] = 0.3, 0.6
    sample = answer_draws(sample, 100, lambda index: index < FLIP_COUNT and not is_refuted)
    assert sample.make_decisions().is_suspected[rows].tolist() == [is_refuted, False]


def test_tightened_flips_are_verified_only_by_new_answers():
    def is_label_wrong(index):
        return index < FLIP_COUNT and (index < 600 or index % 2)

    first = answer_draws(create_sample(False), 100, is_label_wrong)
    assert first.result.flip_status == "tightened" and first.result.flipped.correct_count < 65
    assert not len(list_unanswered_flips(first))
    second = answer_draws(first, first.count_required_labels(), is_label_wrong)
    assert (second.result.flipped.sample_count, second.result.kept.sample_count) == (70, 60)
    assert len({draw.row_index for draw in second.draws}) == 200
    flips = list_unanswered_flips(second)
    assert second.result.flip_status == "supported" and 400 < len(flips) < 700
    assert second.result.flipped.pair_count == len(flips) + 70


def test_lower_target_applies_the_same_flips_and_paper_rule_keeps_them():
    def is_label_wrong(index):
        return index < FLIP_COUNT and index % 12

    sample = answer_draws(create_sample(True, flip_precision=0.99), 100, is_label_wrong)
    assert len(list_unanswered_flips(sample)) == 0
    for settings in (RuleSettings(flip_precision=0.8), RuleSettings(rule="paper")):
        assert len(list_unanswered_flips(replace(sample, settings=settings))) == FLIP_COUNT - 70
    assert not len(list_unanswered_flips(replace(sample, settings=RuleSettings(flip_precision=1))))


def test_draws_mix_the_groups_and_only_top_up_the_waiting_pairs():
    sample = create_sample(True)
    draws = sample.draw_rows(100, PAIR_IDS, seed=0)
    assert 20 < sum(draw.max_flip_score is not None for draw in draws[:50]) < 45
    assert replace(sample, draws=draws).draw_rows(100, PAIR_IDS, seed=0) == []
    assert len(replace(sample, draws=draws).draw_rows(10**5, PAIR_IDS, seed=0)) == len(PAIR_IDS) - 100


def test_sample_size_is_a_hundred_at_the_default_target_and_at_most_the_pool():
    assert estimate_sample_size(10**6, 10**6, 0.93) == 100 < estimate_sample_size(10**6, 10**6, 0.8)
    assert estimate_sample_size(5, 20, 0.93) == 25
