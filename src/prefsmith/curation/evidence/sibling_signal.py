"""Adds the sibling signal, which `siblings.py` computes, to a signal set."""

import numpy as np
from scipy.special import expit

from prefsmith.curation.decisions.features import (
    NO_LABEL,
    SIBLINGS,
    Evidence,
    SignalArray,
)
from prefsmith.curation.decisions.noise_model import (
    MIN_CALIBRATION_PAIRS,
    LabelNoiseModel,
)
from prefsmith.curation.evidence.siblings import compute_gold_sibling_fraction, compute_sibling_leads
from prefsmith.curation.evidence.signal_set import (
    SignalSet,
    scatter_values,
)
from prefsmith.curation.pool.row_metadata import IndexArray

_MAX_EXCESS_GOLD_SIBLING_FRACTION = 0.15


def add_sibling_signal(signals: SignalSet) -> SignalSet:
    """Add the signal from the labels of pairs that share a response, if enough gold pairs have it.

    Pairs from one ranked list have correlated errors, so they do not count as siblings.
    """
    evidence, noise_model = signals.evidence, signals.noise_model
    gold = noise_model.gold.evidence
    row_indices = np.flatnonzero(
        signals.exclusions.is_included & (evidence.groups != NO_LABEL) & ~evidence.metadata["is_listed"]
    )
    winners, losers = (
        np.r_[gold.metadata[name], evidence.metadata[name][row_indices]] for name in ("winner", "loser")
    )
    excess_fraction = compute_gold_sibling_fraction(winners, losers, len(gold)) - len(gold) / len(winners)
    if excess_fraction > _MAX_EXCESS_GOLD_SIBLING_FRACTION:
        # Gold's siblings would be cleaner than the pool's, so gold pairs contribute their pool labels.
        gold_surprises = _compute_surprises(noise_model, noise_model.gold.orient_to_pool_labels())
        gold_surprises[noise_model.gold.pool_was_wrong] *= -1
    else:
        gold_surprises = expit(
            -noise_model.compute_log_odds(gold, use_mean_parameters=True).by_evidence[:, 0]
        )
    surprises = np.r_[
        gold_surprises * ~gold.metadata["is_listed"], _compute_surprises(noise_model, evidence, row_indices)
    ]
    gold_leads, leads = np.split(compute_sibling_leads(winners, losers, surprises), [len(gold)])
    if np.count_nonzero(gold_leads) < MIN_CALIBRATION_PAIRS:
        return signals
    return signals.with_signal(
        SIBLINGS, gold_leads, scatter_values(len(evidence), row_indices, leads, fill_value=0)
    )


def _compute_surprises(
    noise_model: LabelNoiseModel, evidence: Evidence, row_indices: IndexArray | None = None
) -> SignalArray:
    """Return how much each row's label raises the probability of its chosen response."""
    log_odds = noise_model.compute_log_odds(evidence, row_indices, use_mean_parameters=True)
    return expit(log_odds.total[:, 0]) - expit(log_odds.by_evidence[:, 0])
