"""The noise model, the decision policy and the sibling signal, on simulated evidence."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefsmith.core.settings.decisions import RuleSettings
from prefsmith.curation.decisions.audit import is_random_sample, restrict_to_validated_groups
from prefsmith.curation.decisions.diagnostics import _estimate_required_gold
from prefsmith.curation.decisions.features import (
    BEST_MODEL,
    GOLD_MODEL,
    JUDGES,
    NO_LABEL,
    SIBLINGS,
    Evidence,
    GoldEvidence,
)
from prefsmith.curation.decisions.intervals import estimate_percentage
from prefsmith.curation.decisions.noise_model import LabelNoiseModel
from prefsmith.curation.decisions.policy import DROP, FLIP, KEEP, REASONS, DecisionPolicy, find_flip_threshold
from prefsmith.curation.evidence.siblings import compute_sibling_leads
from prefsmith.curation.pool.row_metadata import ROW_METADATA_DTYPE

POOL_SIZE = 3000


def generate_evidence(count, skill, rng, groups=0):
    """Return the signals of two models on correctly labelled pairs, with mean `skill`."""
    differences = (skill + rng.normal(size=count) + 0.5 * rng.normal(size=(2, count))).astype(np.float32)
    metadata = np.zeros(count, ROW_METADATA_DTYPE)
    metadata["length_ratio"] = rng.normal(size=count).clip(-2, 2)
    metadata["prompt"] = rng.integers(2**60, size=count)
    return Evidence(
        metadata,
        np.resize(groups, count).astype(np.int16),
        {GOLD_MODEL: differences[0], BEST_MODEL: differences[1]},
    )


def simulate_decisions(
    select_errors, skill=1.0, gold_size=300, groups=0, has_audit=False, create_extra_signal=None, **settings
):
    """Corrupt the pool labels that `select_errors` returns, then fit a policy and decide the pool.

    `create_extra_signal` maps the error mask to a third signal, oriented towards the better response.
    """
    rng = np.random.default_rng(0)
    pool, gold = (generate_evidence(count, skill, rng, groups) for count in (POOL_SIZE, gold_size))
    is_wrong, gold_is_wrong = (
        select_errors(evidence, rng.random(len(evidence))) for evidence in (pool, gold)
    )
    if create_extra_signal:
        for evidence, part_is_wrong in ((pool, is_wrong), (gold, gold_is_wrong)):
            evidence.signals["extra"] = create_extra_signal(part_is_wrong, rng).astype(np.float32)
    for column in (pool.metadata["length_ratio"], *pool.signals.values()):
        column[is_wrong] *= -1
    if not has_audit:
        gold.groups[:] = NO_LABEL
    group_count = int(np.max(groups)) + 1
    noise_model = LabelNoiseModel(
        GoldEvidence(gold, gold_is_wrong, np.ones(group_count + 1, bool), np.zeros(gold_size, bool)),
        pool,
        group_count,
        seed=0,
    )
    policy = DecisionPolicy.from_noise_model(noise_model, np.ones(POOL_SIZE), RuleSettings(**settings))
    decisions = policy.make_decisions(pool)
    return SimpleNamespace(
        probabilities=decisions.correct_probability,
        is_wrong=is_wrong,
        pool=pool,
        policy=policy,
        decisions=decisions,
        is_kept=decisions.decisions == KEEP,
        is_flipped=decisions.decisions == FLIP,
    )


def create_random_errors(rate):
    return lambda _, uniform_draws: uniform_draws < rate


def estimate_required_gold(simulation):
    log_odds = simulation.policy.noise_model.compute_log_odds(simulation.pool)
    return _estimate_required_gold(simulation.policy, log_odds, np.ones(POOL_SIZE))


def test_sibling_signal_on_gold_does_not_judge_rows_without_siblings():
    rng = np.random.default_rng(0)
    pool, gold = (generate_evidence(count, 0, rng) for count in (POOL_SIZE, 300))
    gold.groups[:] = NO_LABEL
    gold.signals[SIBLINGS] = rng.normal(2, 1, 300).astype(np.float32)
    pool.signals[SIBLINGS] = np.zeros(POOL_SIZE, np.float32)
    policy = DecisionPolicy.from_noise_model(
        LabelNoiseModel(
            GoldEvidence(gold, np.zeros(300, bool), np.ones(2, bool), np.zeros(300, bool)), pool, 1, 0
        ),
        np.ones(POOL_SIZE),
        RuleSettings(),
    )
    assert (policy.make_decisions(pool).reasons == REASONS.index("unjudged")).all()


def test_probabilities_are_calibrated_under_random_flips():
    simulation = simulate_decisions(create_random_errors(0.3))
    for low, high in [(0, 0.1), (0.1, 0.6), (0.6, 0.9), (0.9, 1)]:
        is_in_bin = (low <= simulation.probabilities) & (simulation.probabilities < high)
        assert is_in_bin.sum() > 100
        assert simulation.probabilities[is_in_bin].mean() == pytest.approx(
            1 - simulation.is_wrong[is_in_bin].mean(), abs=0.06
        )


@pytest.mark.parametrize(("keep_precision", "flip_precision"), [(0.92, 0.93), (0.97, 0.98)])
def test_decisions_meet_target_precisions(keep_precision, flip_precision):
    simulation = simulate_decisions(
        create_random_errors(0.3),
        skill=1.5,
        has_audit=True,
        keep_precision=keep_precision,
        flip_precision=flip_precision,
    )
    assert 1 - simulation.is_wrong[simulation.is_kept].mean() == pytest.approx(keep_precision, abs=0.025)
    assert (
        simulation.is_flipped.sum() > 50
        and simulation.is_wrong[simulation.is_flipped].mean() >= flip_precision
    )


def test_flip_precision_of_one_flips_nothing():
    assert not simulate_decisions(create_random_errors(0.3), skill=4, flip_precision=1).is_flipped.any()


def test_length_bias_is_detected_and_labels_against_it_are_kept():
    simulation = simulate_decisions(
        lambda evidence, uniform_draws: (uniform_draws < 0.6) & (evidence.metadata["length_ratio"] > 0)
    )
    assert 1 - simulation.probabilities.mean() == pytest.approx(simulation.is_wrong.mean(), abs=0.04)
    is_longer = simulation.pool.metadata["length_ratio"] > 0
    assert not simulation.is_flipped[is_longer].any() and simulation.probabilities[is_longer].mean() > 0.93
    assert simulation.is_wrong[simulation.is_flipped].mean() > 0.9


def test_error_rates_are_estimated_per_source():
    simulation = simulate_decisions(
        lambda evidence, uniform_draws: uniform_draws < np.array([0, 0.45, 1])[evidence.groups],
        groups=[0, 1, 2],
    )
    error_rates = [1 - simulation.probabilities[simulation.pool.groups == group].mean() for group in range(3)]
    assert error_rates == pytest.approx([0, 0.45, 1], abs=0.06)
    assert (
        simulation.is_kept[simulation.pool.groups == 0].mean() > 0.97
        and simulation.is_flipped[simulation.pool.groups == 2].mean() > 0.9
    )


def test_audit_corrects_estimate_when_errors_correlate_with_model():
    def select_gold_model_errors(evidence, uniform_draws):
        return (uniform_draws < 0.7) & (evidence.signals[GOLD_MODEL] < 0)

    simulations = (
        simulate_decisions(select_gold_model_errors, has_audit=has_audit) for has_audit in (False, True)
    )
    unaudited_error, audited_error = (
        abs(1 - simulation.probabilities.mean() - simulation.is_wrong.mean()) for simulation in simulations
    )
    assert audited_error < 0.05 < unaudited_error


@pytest.mark.parametrize("has_audit", [False, True])
def test_signal_that_generated_labels_does_not_confirm_them(has_audit):
    def generate_labeller_scores(is_wrong, rng):
        return np.where(is_wrong, -1, 1) * rng.exponential(size=len(is_wrong))

    simulation = simulate_decisions(
        create_random_errors(0.25), create_extra_signal=generate_labeller_scores, has_audit=has_audit
    )
    assert 1 - simulation.probabilities.mean() == pytest.approx(0.25, abs=0.06)
    assert 1 - simulation.is_wrong[simulation.is_kept].mean() > 0.88


def test_row_with_missing_signal_uses_remaining_signals():
    simulation = simulate_decisions(
        create_random_errors(0.3),
        create_extra_signal=lambda is_wrong, rng: 3 + rng.normal(size=len(is_wrong)),
    )
    assert simulation.is_flipped.sum() > 0.9 * simulation.is_wrong.sum()
    simulation.pool.signals["extra"][:1000] = np.nan
    decisions = simulation.policy.make_decisions(simulation.pool)
    assert decisions.correct_probability[:1000] == pytest.approx(
        simulate_decisions(create_random_errors(0.3)).probabilities[:1000], abs=1e-4
    )
    assert decisions.correct_probability[1000:] == pytest.approx(simulation.probabilities[1000:], abs=1e-4)


@pytest.mark.parametrize(("skill", "gold_size"), [(0, 20), (0, 300), (0.4, 25), (0.25, 300)])
def test_weak_evidence_flips_nothing_and_requests_more_gold(skill, gold_size):
    simulation = simulate_decisions(create_random_errors(0.3), skill=skill, gold_size=gold_size)
    assert not simulation.is_flipped.any() and (skill or simulation.is_kept.all())
    assert estimate_required_gold(simulation) >= gold_size / 4


def test_clean_pool_is_kept_and_requests_no_gold():
    simulation = simulate_decisions(create_random_errors(0), has_audit=True)
    assert simulation.is_kept.mean() > 0.99 and not simulation.is_flipped.any()
    assert estimate_required_gold(simulation) is None


def test_query_priority_is_zero_when_signal_cannot_change_decision():
    simulation = simulate_decisions(
        create_random_errors(0.3),
        skill=1.5,
        create_extra_signal=lambda is_wrong, rng: 0.4 + rng.normal(size=len(is_wrong)),
    )
    is_queried = (
        simulation.policy.compute_query_priorities(simulation.pool, np.arange(POOL_SIZE), "extra") > 0
    )
    simulation.pool.signals["extra"][~is_queried] = np.nan
    assert is_queried.mean() < 0.6
    assert (
        simulation.policy.make_decisions(simulation.pool).decisions != simulation.decisions.decisions
    ).mean() < 0.005


@pytest.mark.parametrize("recycle", [False, True])
def test_paper_rule_decisions_and_query_priorities(recycle):
    policy = simulate_decisions(create_random_errors(0.3), rule="paper", recycle=recycle).policy
    rows = [
        (1, 1, np.nan, "models_agree"),
        (1, 1, -1, "models_agree"),
        (1, -1, 1, "judges_agree"),
        (1, -1, -1, "best_model_disagrees"),
        (1, 0, np.nan, "best_model_disagrees"),
        (-1, 1, 1, "gold_model_disagrees"),
        (0, np.nan, np.nan, "gold_model_disagrees"),
    ]
    *columns, reasons = zip(*rows, strict=True)
    signals = dict(zip((GOLD_MODEL, BEST_MODEL, JUDGES), np.float32(columns), strict=True))
    evidence = Evidence(np.zeros(7, ROW_METADATA_DTYPE), np.zeros(7, np.int16), signals)
    decisions = policy.make_decisions(evidence)
    assert tuple(REASONS[code] for code in decisions.reasons) == reasons
    assert decisions.decisions.tolist() == [KEEP] * 3 + [FLIP if recycle else DROP] * 4
    priorities = policy.compute_query_priorities(evidence, np.arange(7), BEST_MODEL)
    assert priorities.tolist() == [1, 1, 1, 1, 1, 0, 0]
    assert policy.compute_query_priorities(evidence, np.arange(7), JUDGES).tolist() == [0, 0, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(("error_rate", "is_random"), [(0.3, True), (0.65, False), (1, False), (0, False)])
def test_gold_selected_by_outcome_is_not_random_sample(error_rate, is_random):
    rng = np.random.default_rng(1)
    gold = GoldEvidence(
        generate_evidence(300, 1, rng), rng.random(300) < error_rate, np.ones(2, bool), np.zeros(300, bool)
    )
    pool = generate_evidence(POOL_SIZE, 1, rng)
    pool.signals[GOLD_MODEL][rng.random(POOL_SIZE) < 0.3] *= -1
    assert is_random_sample(gold, np.ones(300, bool), pool) == is_random


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(6, 9), st.booleans(), st.floats(0.1, 0.5)), min_size=1)
)
def test_sibling_lead_excludes_label_of_scored_pair(edges):
    pairs = [(first, second) if first_wins else (second, first) for first, second, first_wins, _ in edges]
    winners, losers = np.array(pairs, np.uint64).T.copy()
    surprises = np.float32([edge[3] for edge in edges])
    before = compute_sibling_leads(winners, losers, surprises)[0]
    winners[0], losers[0] = losers[0], winners[0]
    assert compute_sibling_leads(winners, losers, surprises)[0] == pytest.approx(-before, abs=1e-5)


def test_sibling_lead_favors_response_that_wins_other_pairs():
    leads = compute_sibling_leads(np.uint64([1, 1, 4, 7]), np.uint64([2, 3, 1, 8]), np.float32([0.3] * 4))
    assert np.sign(leads.round(5)).tolist() == [0, 0, -1, 0]


@pytest.mark.parametrize(("gold_skill", "is_audit"), [(1, True), (2, False)])
def test_gold_of_easier_pairs_is_not_an_audit(gold_skill, is_audit):
    """Half of the labels are wrong, so their agreement with the signals does not reveal the selection."""
    rng = np.random.default_rng(0)
    pool, gold = generate_evidence(1000, 1, rng), generate_evidence(200, gold_skill, rng)
    for values in pool.signals.values():
        values[::2] *= -1
    gold_evidence = GoldEvidence(gold, np.arange(200) % 2 == 0, np.array([True, False]), np.ones(200, bool))
    noise_model = restrict_to_validated_groups(LabelNoiseModel(gold_evidence, pool, 1, seed=0))
    assert noise_model.gold.is_covered[0] == is_audit


@pytest.mark.parametrize(
    ("certain_count", "doubtful_count", "has_flips"), [(9, 0, False), (30, 0, True), (30, 2000, False)]
)
def test_flips_must_correct_ten_labels_and_ten_percent_of_the_errors(
    certain_count, doubtful_count, has_flips
):
    probabilities = np.repeat([[0.01], [0.5], [0.999]], [certain_count, doubtful_count, 100], axis=0)
    assert (find_flip_threshold(probabilities, np.ones(len(probabilities)), 0.93) > 0) == has_flips


def test_estimated_interval_is_skewed_wide_for_few_rows_and_reaches_a_hundred():
    def estimate_rows(probability, row_count):
        return estimate_percentage(np.full((row_count, 24), probability, np.float32), np.ones(row_count))

    many, few = estimate_rows(0.95, 2000), estimate_rows(0.95, 10)
    assert many.value - many.low > many.high - many.value > 1
    assert (few.low, few.high) == (80, 100)
    assert estimate_rows(0.997, 2700).high == 100
