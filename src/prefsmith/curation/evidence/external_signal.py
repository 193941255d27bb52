"""Adds the signal of an `ExternalScorer` to a signal set, if gold supports it."""

import numpy as np

from prefsmith.core.progress import log
from prefsmith.curation.decisions.audit import is_signal_shifted
from prefsmith.curation.decisions.noise_model import (
    MIN_CALIBRATION_PAIRS,
)
from prefsmith.curation.evidence.external_scorers import ExternalScorer
from prefsmith.curation.evidence.signal_set import (
    SignalSet,
    hash_array,
)


def add_external_signal(signals: SignalSet, scorer: ExternalScorer) -> SignalSet:
    """Add a --filter-model or --filter-scores signal, or record it as ignored if gold does not support it."""
    name, pool_was_wrong = scorer.name, signals.noise_model.gold.pool_was_wrong
    gold_values = scorer.score_gold(signals.gold_examples, signals.gold_row_indices, pool_was_wrong)
    signals = signals.with_cache_key_parts([scorer.key, hash_array(gold_values.round(2))])
    accuracy, scored_count = signals.estimate_gold_accuracy(gold_values), int(np.isfinite(gold_values).sum())
    if scored_count < MIN_CALIBRATION_PAIRS or not accuracy or accuracy.low <= 50:
        log.warning(
            "Ignoring signal %s: it needs at least %d scored gold pairs and a 95%% lower bound on accuracy "
            "above 50%% (it scored %d, and its lower bound is %.0f%%).",
            *(name, MIN_CALIBRATION_PAIRS, scored_count, accuracy.low if accuracy else 0),
        )
        return signals.with_ignored_signal(name, gold_values)
    trial_model = signals.noise_model.with_signal(
        name, gold_values, scorer.score_pool(signals.sample.row_indices)
    )
    if is_signal_shifted(trial_model.gold, trial_model.sample, name):
        log.warning(
            "Ignoring signal %s: it behaves differently on gold than on the rest of the pool, "
            "as a scorer that was trained on gold does.",
            name,
        )
        return signals.with_ignored_signal(name, gold_values)
    return signals.with_scored_signal(
        name, lambda indices: (gold_values, scorer.score_pool(indices)), scorer.is_expensive
    )
