"""Estimates of the decisions' precision, and statistics of their effect on the pool. Rates are in percent."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.confidence_intervals import Estimate, estimate_accuracy
from prefsmith.core.logistic_regression import FloatArray
from prefsmith.curation.decisions.audit import MIN_SOURCE_AUDIT_PAIRS
from prefsmith.curation.decisions.calibration import Float32Array
from prefsmith.curation.decisions.features import NO_LABEL, Evidence
from prefsmith.curation.decisions.intervals import estimate_percentage, estimate_precision
from prefsmith.curation.decisions.noise_model import LabelLogOdds
from prefsmith.curation.decisions.policy import (
    FLIP,
    KEEP,
    REASONS,
    DecisionPolicy,
    Decisions,
    compute_correct_probabilities,
    find_flip_threshold,
    is_judged,
)
from prefsmith.curation.pool.pool import Pool
from prefsmith.workspace.verification_results import VerifiedDecisions

_GOLD_FACTORS = (1.25, 1.5, 2, 3, 5, 10)
# Below this error rate, no amount of gold would lead to flips.
_MIN_CORRECTABLE_ERROR_RATE = 0.05
_MAX_CATEGORY_COUNT = 20
_MERGED_SOURCES_NAME = "(the smallest sources)"
JUDGE_SOURCE_NAME = "(labelled by the judges)"


@dataclass(frozen=True)
class SignalStats:
    """Statistics of one signal. It did not score `skipped` pairs, whose decision it could not change."""

    accuracy: Estimate | None  # On gold.
    weight: float  # Its normalized weight, from 0 to 1.
    pairs: int
    skipped: int


@dataclass(frozen=True)
class SourceDecisionStats:
    pairs: int
    kept: int
    flipped: int
    audited: int
    audited_wrong: int
    wrong: Estimate | None  # The percentage of wrong labels, or None if it cannot be estimated.
    validated: bool  # Whether a random sample confirms the evidence on this source, as flips require.
    # The percentage of wrong labels that the decisions assume. It is untested unless `wrong` has that value.
    fitted_wrong: float | None = None

    @property
    def is_audit_rate(self) -> bool:
        """Whether `wrong` is the raw rate of the audit, and not the noise model's estimate."""
        if not self.wrong or not self.audited:
            return False
        return math.isclose(self.wrong.value, 100 * self.audited_wrong / self.audited)


@dataclass(frozen=True)
class StyleStats:
    """Style statistics of a set. A win rate counts only pairs whose responses differ in that feature."""

    longer_wins: float | None
    more_formatted_wins: float | None
    categories: dict[str, float]


@dataclass(frozen=True)
class DecisionDiagnostics:
    rule: str
    informed: bool  # Whether gold shows that the signals are informative.
    unjudged_count: int  # Labels that were kept because no informative signal covers them.
    kept_right: Estimate | None
    flipped_right: Estimate | None
    # If weak evidence prevents all flips, a lower bound on the extra gold pairs needed.
    more_gold: int | None
    sources: dict[str, SourceDecisionStats]
    evidence: dict[str, SignalStats]
    styles: dict[str, StyleStats]  # Of the pool, the curated pairs and gold.
    verified: VerifiedDecisions | None = None  # None unless --verify has frozen the decisions.
    # Whether a verification refuted the evidence, so that no source is validated.
    flips_refuted: bool = False
    labels_to_verify: int = 0  # About how many more answers from annotators verification would take.

    @classmethod
    def from_decisions(
        cls,
        pool: Pool,
        evidence: Evidence,
        decisions: Decisions,
        policy: DecisionPolicy,
        sample_weights: FloatArray,
        signal_stats: dict[str, SignalStats],
    ) -> DecisionDiagnostics:
        sample, gold = policy.noise_model.sample, policy.noise_model.gold.evidence
        log_odds = policy.noise_model.compute_log_odds(sample)
        sample_decisions = decisions.decisions[pool.find_indices(sample.metadata["id"])]
        correct_probabilities = compute_correct_probabilities(log_odds.total, sample)
        is_row_judged = is_judged(log_odds, sample)
        is_estimable = is_row_judged & policy.is_validated[sample.groups]
        is_kept, is_flipped = (sample_decisions == decision for decision in (KEEP, FLIP))
        can_flip = policy.settings.rule == "calibrated" and policy.settings.flip_precision < 1
        # Without a validated source, more gold of the same kind would not enable flips.
        can_flip &= bool(policy.is_validated[sample.groups].any())
        needs_more_gold = can_flip and not (decisions.decisions == FLIP).any()
        signs = evidence.signs.astype(np.int8)
        orientations = np.select(
            [decisions.decisions == KEEP, decisions.decisions == FLIP], [signs, -signs], np.int8(0)
        )
        styles = {
            "pool": _compute_style_stats(pool.metadata, signs * decisions.is_decided, pool.categories),
            "curated": _compute_style_stats(pool.metadata, orientations, pool.categories),
            "gold": _compute_style_stats(gold.metadata, np.ones(len(gold), np.int8), []),
        }
        return cls(
            rule=policy.settings.rule,
            informed=bool(is_row_judged[~policy.noise_model.is_excluded(sample)].all()),
            unjudged_count=int(np.count_nonzero(decisions.reasons == REASONS.index("unjudged"))),
            kept_right=estimate_precision(
                correct_probabilities[is_kept], sample_weights[is_kept], is_estimable[is_kept]
            ),
            flipped_right=estimate_precision(
                1 - correct_probabilities[is_flipped], sample_weights[is_flipped], is_estimable[is_flipped]
            ),
            more_gold=_estimate_required_gold(policy, log_odds, sample_weights) if needs_more_gold else None,
            sources=_compute_source_stats(
                pool, evidence, decisions, policy, 1 - correct_probabilities, is_estimable
            ),
            evidence=signal_stats,
            styles=styles,
        )


def _compute_source_stats(
    pool: Pool,
    evidence: Evidence,
    decisions: Decisions,
    policy: DecisionPolicy,
    error_probabilities: Float32Array,
    is_estimable: NDArray[np.bool_],
) -> dict[str, SourceDecisionStats]:
    sample, gold = policy.noise_model.sample, policy.noise_model.gold
    is_decided = decisions.is_decided
    # `counts` is indexed by [group + 1, decision], since the group NO_LABEL is -1.
    flat_counts = np.bincount(3 * (evidence.groups[is_decided] + 1) + decisions.decisions[is_decided])
    counts = np.pad(flat_counts, (0, -len(flat_counts) % 3)).reshape(-1, 3)
    sources = {}
    for group in (np.flatnonzero(counts.sum(1)) - 1).tolist():
        is_in_sample = sample.groups == group
        is_audited = (gold.evidence.groups == group) & (group != NO_LABEL)
        # The model's estimate needs an audit that could have contradicted it, or --gold-is-random.
        is_tested = group == NO_LABEL or not 0 < is_audited.sum() < MIN_SOURCE_AUDIT_PAIRS
        estimate = None
        if is_tested and is_estimable[is_in_sample].all():
            estimate = estimate_percentage(error_probabilities[is_in_sample], np.ones(is_in_sample.sum()))
        elif is_audited.any():
            estimate = estimate_accuracy(
                gold.pool_was_wrong[is_audited], gold.evidence.metadata["prompt"][is_audited].tolist()
            )
        first_source, *other_sources = np.unique(sample.metadata["source"][is_in_sample]).tolist()
        decision_counts = counts[group + 1].tolist()
        if group == NO_LABEL:
            name = JUDGE_SOURCE_NAME
        else:
            name = _MERGED_SOURCES_NAME if other_sources else pool.sources[first_source]
        # A source's unsampled rows have a later group than its other rows.
        if name in sources:
            name += " (not sampled)"
        sources[name] = SourceDecisionStats(
            pairs=sum(decision_counts),
            kept=decision_counts[KEEP],
            flipped=decision_counts[FLIP],
            audited=int(is_audited.sum()),
            audited_wrong=int(gold.pool_was_wrong[is_audited].sum()),
            wrong=estimate,
            validated=bool(policy.is_validated[group]),
            fitted_wrong=100 * float(error_probabilities[is_in_sample].mean()),
        )
    return sources


def _estimate_required_gold(
    policy: DecisionPolicy, log_odds: LabelLogOdds, sample_weights: FloatArray
) -> int | None:
    """Return a lower bound on the extra gold pairs needed for a flip, or None if the pool is clean.

    At best, k times as much gold multiplies the log-odds by sqrt(k) and divides their spread by sqrt(k).
    """
    sample = policy.noise_model.sample
    error_probabilities = 1 - compute_correct_probabilities(log_odds.total, sample).mean(1)
    error_rate = sample_weights @ error_probabilities / sample_weights.sum()
    if is_judged(log_odds, sample).all() and error_rate < _MIN_CORRECTABLE_ERROR_RATE:
        return None
    by_evidence = log_odds.by_evidence.mean(1, keepdims=True)
    by_label = log_odds.by_label.mean(1, keepdims=True)
    for factor in _GOLD_FACTORS:
        deviations = log_odds.total - by_evidence - by_label
        projected_log_odds = by_evidence * factor**0.5 + by_label + deviations / factor**0.5
        probabilities = compute_correct_probabilities(projected_log_odds, sample)
        if find_flip_threshold(probabilities, sample_weights, policy.settings.flip_precision):
            break
    return round((factor - 1) * len(policy.noise_model.gold.evidence))


def _compute_style_stats(
    metadata: np.ndarray, orientations: NDArray[np.int8], categories: list[str]
) -> StyleStats:
    """`orientations` is 1 for an unchanged pair, -1 for a flipped one, and 0 for one outside the set."""

    def compute_win_rate(leads: np.ndarray) -> float | None:
        win_count = np.count_nonzero(leads * orientations > 0)
        loss_count = np.count_nonzero(leads * orientations < 0)
        return 100 * win_count / (win_count + loss_count) if win_count + loss_count else None

    counts = np.bincount(metadata["category"][orientations != 0], minlength=len(categories))
    # Every set reports the same categories, so that the sets can be compared.
    codes_by_size = np.argsort(-np.bincount(metadata["category"], minlength=len(categories)), kind="stable")
    percentages = {
        categories[code] or "(none)": 100 * int(counts[code]) / max(1, int(counts.sum()))
        for code in (codes_by_size[:_MAX_CATEGORY_COUNT].tolist() if len(categories) > 1 else [])
    }
    return StyleStats(
        compute_win_rate(metadata["length_ratio"]), compute_win_rate(metadata["markup_lead"]), percentages
    )
