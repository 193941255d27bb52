"""Checks that signals calibrated on gold behave the same way on the pool.

An audit is gold that was drawn from the pool at random. Without one, a source whose labels are wrong cannot
be distinguished from a source on which the signals are wrong.
"""

from dataclasses import replace
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from prefsmith.core.logistic_regression import FloatArray
from prefsmith.core.progress import log
from prefsmith.curation.decisions.features import (
    GOLD_MODEL,
    JUDGES,
    NO_LABEL,
    SIBLINGS,
    Evidence,
    GoldEvidence,
    SignalArray,
)
from prefsmith.curation.decisions.noise_model import MIN_INFORMED_TO_JUDGE, LabelLogOdds, LabelNoiseModel

MIN_AUDIT_PAIRS = 40
MIN_SOURCE_AUDIT_PAIRS = 20
_MAX_WRONG_FRACTION = 0.75
# Limits in standard errors. A false alarm on the gold model discards the whole audit, so its limit is higher.
_MAX_GOLD_MODEL_SHIFT = 3
_MAX_SIGNAL_SHIFT = 2.5
_MAX_OVERCONFIDENCE = 2.5
# Gold that never disagrees with the pool is often a selection of confirmed labels, so its limit is lower.
_MAX_CONFIRMED_GOLD_SHIFT = 2
_MAX_DIFFICULTY_SHIFT = 2.8
_COMBINED_SIGNAL = "combined"


def is_random_sample(gold: GoldEvidence, is_tested: NDArray[np.bool_], pool: Evidence) -> bool:
    """Return whether the `is_tested` gold rows can be a random sample of `pool`.

    A file of corrections or of suspected errors is not one, and would make a clean pool appear noisy.
    """
    shift = _compute_agreement_shift(gold, is_tested, pool, GOLD_MODEL)
    return bool(
        gold.pool_was_wrong[is_tested].mean() <= _MAX_WRONG_FRACTION and shift <= _MAX_GOLD_MODEL_SHIFT
    )


def is_signal_shifted(gold: GoldEvidence, pool: Evidence, name: str) -> bool:
    """Return whether signal `name` agrees with the pool's labels more or less on the audit than on `pool`.

    A scorer that was trained on gold does, and its accuracy on gold then says nothing about the pool.
    """
    is_tested = (gold.evidence.groups != NO_LABEL) & np.isfinite(gold.evidence.signals[name])
    if is_tested.sum() < MIN_SOURCE_AUDIT_PAIRS:
        return False
    return _compute_agreement_shift(gold, is_tested, pool, name) > _MAX_SIGNAL_SHIFT


def _compute_agreement_shift(
    gold: GoldEvidence, is_tested: NDArray[np.bool_], pool: Evidence, name: str
) -> float:
    """Return the difference of the signal's means on those gold rows and `pool`, in standard errors."""
    tested = gold.orient_to_pool_labels()[is_tested]
    pool = pool[
        (pool.groups != NO_LABEL) & np.isin(pool.groups, tested.groups) & np.isfinite(pool.signals[name])
    ]
    if not len(pool):
        return np.nan
    values = pool.signals[name].astype(float)
    group_count = int(tested.groups.max()) + 1
    row_counts = np.bincount(pool.groups, minlength=group_count)
    group_means = np.bincount(pool.groups, values, group_count) / np.maximum(1, row_counts)
    residuals = tested.signals[name] - np.where(row_counts, group_means, values.mean())[tested.groups]
    # Pairs of one prompt are correlated, which increases the variance if gold was sampled by prompt.
    prompt_indices = np.unique(tested.metadata["prompt"], return_inverse=True)[1]
    prompt_sums = np.bincount(prompt_indices, residuals - residuals.mean())
    clustered_variance = np.square(prompt_sums).sum() / len(tested)
    variance = max(values.var(), clustered_variance) * (1 / len(tested) + 1 / len(pool))
    return float(abs(residuals.mean()) / np.sqrt(variance + 1e-12))


def find_covered_groups(audit_counts: NDArray[np.intp], row_counts: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Return which groups the audit represents, given each group's audit size and pool size.

    A small source needs only a third of the pairs that a uniform sample of the pool would give it.
    """
    expected_counts = audit_counts.sum() * row_counts / max(1, int(row_counts.sum()))
    required_counts = np.clip(expected_counts / 3, 1, MIN_SOURCE_AUDIT_PAIRS)
    return np.logical_and(audit_counts >= required_counts, audit_counts.sum() >= MIN_AUDIT_PAIRS)


def is_source_refuted(is_validated: bool, audit_count: int) -> bool:
    """Return whether a source failed validation with enough audited pairs, so that more would not help."""
    return not is_validated and audit_count >= MIN_SOURCE_AUDIT_PAIRS


def restrict_to_validated_groups(noise_model: LabelNoiseModel) -> LabelNoiseModel:
    """Return a model without the groups that the audit does not cover, or where it refutes the signals.

    Such a group would distort the calibration of the others. Without any audit no group is excluded, because
    nothing then shows that gold represents one group less than another.
    """
    gold, sample = noise_model.gold, noise_model.sample
    if gold.is_assumed_random.any() and not _confirm_random_gold(noise_model):
        groups = np.where(gold.is_assumed_random, np.int16(NO_LABEL), gold.evidence.groups)
        audit_counts, row_counts = (
            np.bincount(values[values != NO_LABEL], minlength=len(gold.is_covered))
            for values in (groups, sample.groups)
        )
        is_covered = gold.is_covered & find_covered_groups(audit_counts, row_counts)
        gold = replace(gold, evidence=replace(gold.evidence, groups=groups), is_covered=is_covered)
        noise_model = replace(noise_model, gold=gold)
    groups_with_rows = set(sample.groups.tolist()) - {NO_LABEL}
    remaining_groups = {group for group in groups_with_rows if gold.is_covered[group]}
    while remaining_groups:
        if excluded_groups := tuple(sorted(groups_with_rows - remaining_groups)):
            noise_model = replace(noise_model, excluded_groups=excluded_groups)
        overconfidence = _compute_overconfidence(noise_model)
        worst_group = max(sorted(remaining_groups), key=overconfidence.__getitem__)
        if overconfidence[worst_group] <= _MAX_OVERCONFIDENCE:
            break
        remaining_groups.remove(worst_group)
    return noise_model


def find_validated_groups(noise_model: LabelNoiseModel) -> NDArray[np.bool_]:
    """Return which groups are covered, not excluded, and predicted without overconfidence on their audit."""
    is_validated = noise_model.gold.is_covered & (_compute_overconfidence(noise_model) <= _MAX_OVERCONFIDENCE)
    is_validated[list(noise_model.excluded_groups)] = False
    return is_validated


def _confirm_random_gold(noise_model: LabelNoiseModel) -> bool:
    """Repeat the test for randomness with all signals. It fails if they are uninformative."""
    gold = noise_model.gold
    gold_log_odds, sample_log_odds = _compute_log_odds_without(noise_model, JUDGES)
    if not (gold_log_odds.informed > MIN_INFORMED_TO_JUDGE).any():
        log.warning(
            "No signal can test whether gold is a random sample of the pool, so no error rate is stated. "
            "If it is one, give --gold-is-random."
        )
        return False
    shift = _compute_gold_shift(
        noise_model, gold_log_odds.by_evidence[:, 0], sample_log_odds.by_evidence[:, 0]
    )
    has_disagreement = gold.pool_was_wrong[gold.is_assumed_random].any()
    if is_shifted := shift > (_MAX_GOLD_MODEL_SHIFT if has_disagreement else _MAX_CONFIRMED_GOLD_SHIFT):
        log.warning("Gold is not a random sample of the pool, so it is not an audit.")
    return not is_shifted and not _is_difficulty_shifted(noise_model)


def _is_difficulty_shifted(noise_model: LabelNoiseModel) -> bool:
    """Return whether the signals are more or less confident on gold than on the pool, whatever the labels.

    Gold that keeps only clear pairs would make the signals appear more accurate than they are.
    """
    gold_confidences, sample_confidences = (
        np.abs(log_odds.by_evidence[:, 0])
        for log_odds in _compute_log_odds_without(noise_model, JUDGES, SIBLINGS)
    )
    # The signs cancel when gold is oriented to the pool's labels.
    signs = np.where(noise_model.gold.pool_was_wrong, np.float32(-1), np.float32(1))
    shift = _compute_gold_shift(noise_model, signs * gold_confidences, sample_confidences)
    if is_shifted := shift > _MAX_DIFFICULTY_SHIFT:
        log.warning("Gold's pairs are easier or harder than the pool's, so it is not an audit.")
    return is_shifted


def _compute_log_odds_without(noise_model: LabelNoiseModel, *signal_names: str) -> list[LabelLogOdds]:
    """Return the log-odds of gold and of the pool's sample, from all signals except `signal_names`."""
    return [
        noise_model.compute_log_odds(
            reduce(Evidence.drop_signal, signal_names, evidence), use_mean_parameters=True
        )
        for evidence in (noise_model.gold.evidence, noise_model.sample)
    ]


def _compute_gold_shift(
    noise_model: LabelNoiseModel, gold_values: SignalArray, sample_values: SignalArray
) -> float:
    """Return the agreement shift of those values, on the gold that is assumed to be random."""
    combined = noise_model.with_signal(_COMBINED_SIGNAL, gold_values, sample_values)
    is_tested = noise_model.gold.is_assumed_random
    return _compute_agreement_shift(combined.gold, is_tested, combined.sample, _COMBINED_SIGNAL)


def _compute_overconfidence(noise_model: LabelNoiseModel) -> FloatArray:
    """Return how overconfident the model is on each group's audit, in standard errors.

    The statistic is the score test for scaling a group's log-odds, with and without the pool's label. It
    detects a source on which the signals are less accurate than on the others.
    """
    gold = noise_model.gold
    group_count = len(gold.is_covered)
    is_audit = gold.evidence.groups != NO_LABEL
    audit = gold.orient_to_pool_labels()[is_audit]
    signs = np.where(gold.pool_was_wrong[is_audit], -1, 1)
    log_odds = noise_model.compute_log_odds(audit, use_mean_parameters=True)
    statistics = []
    for values in (log_odds.by_evidence, log_odds.total):
        truth_log_odds = signs * values[:, 0]
        errors = expit(-truth_log_odds)
        scores = np.bincount(audit.groups, truth_log_odds * errors, group_count)
        variances = np.bincount(audit.groups, truth_log_odds**2 * errors * (1 - errors), group_count)
        statistics.append(-scores / np.sqrt(variances + 1e-12))
    return np.maximum(*statistics)
