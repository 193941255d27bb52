"""Tries a fine-tuned filter with the job's spare tokens, and adds its signal if gold supports it.

Two models are cross-fitted, on the even and on the odd folds. Each trains on a sample of its half of the pool
and selects its checkpoint on its half of gold, and scores only the other half.
"""

import math
from bisect import bisect
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from prefsmith.core.hashing import hash_texts
from prefsmith.core.logistic_regression import fit_logistic_regression
from prefsmith.core.progress import log
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.context import RunContext
from prefsmith.curation.cross_fitting import FoldData, cross_fit
from prefsmith.curation.decisions.features import STYLE_FEATURE_COUNT, Evidence, SignalArray
from prefsmith.curation.evidence.filter_models import FilterTrainingData, score_with_fine_tuned_models
from prefsmith.curation.evidence.signal_set import SignalSet, scatter_values
from prefsmith.curation.evidence.token_budget import (
    MAX_COST_RATIO,
    ExampleSize,
    estimate_fine_tuning_tokens,
    estimate_spare_tokens,
)
from prefsmith.curation.examples import FoldExample, fingerprint_examples
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.labelling.types import DataSplits
from prefsmith.curation.pool.row_metadata import IndexArray
from prefsmith.curation.trainers import MIN_UPDATE_COUNT
from prefsmith.workspace.directory import Step

FINE_TUNED_MODEL = "fine-tuned model"

_MODEL_COUNT = 2
# With fewer gold pairs, the likelihood-ratio test would detect only a very large gain.
_MIN_GOLD_PAIRS = 100
# Each model selects its checkpoint on at most this many gold pairs, and trains on the others of its half.
_MAX_VALIDATION_PAIRS = 200
# The fraction of the spare tokens that training may use. The rest is for scoring.
_MAX_TRAINING_FRACTION = 0.5
# The critical value of a likelihood-ratio test at the 5% level, for one weight that cannot be negative.
_MIN_LOG_LIKELIHOOD_GAIN = 1.35
# Makes the ridge penalty negligible. Otherwise a copy of a signal would gain by sharing its penalty.
_FEATURE_SCALE = 10


@dataclass(frozen=True)
class _TrialPlan:
    training_pair_count: int  # The limit for each model.
    scored_row_count: int  # The limit for the pool rows that the two models score together.


def add_fine_tuned_signal(
    signals: SignalSet,
    context: RunContext,
    inputs: PreparedInputs,
    splits: DataSplits,
    training_data: FilterTrainingData,
    step_directory: str,
) -> SignalSet:
    """Add the fine-tuned signal, or record it as ignored if it does not improve gold's likelihood.

    `signals` is returned unchanged if gold or the spare tokens are insufficient for a trial.
    """
    settings = context.job.settings
    if not (plan := _plan_trial(signals, splits, training_data.examples, settings)):
        return signals
    steps = _train_models(context, splits.gold, training_data, plan.training_pair_count, step_directory)

    def compute_differences(row_indices: IndexArray) -> tuple[SignalArray, SignalArray]:
        gold_values, result = score_with_fine_tuned_models(
            context, inputs, splits.folds, steps, signals.gold_examples, row_indices
        )
        return gold_values, result.values

    gold_values, _ = compute_differences(np.empty(0, np.intp))
    gain = compute_log_likelihood_gain(signals.noise_model.gold.evidence, gold_values)
    is_used = gain > _MIN_LOG_LIKELIHOOD_GAIN
    log.info(
        "%s signal %s: it raises gold's log-likelihood by %.1f over the heads, and %.2f is required.",
        *("Using" if is_used else "Ignoring", FINE_TUNED_MODEL, gain, _MIN_LOG_LIKELIHOOD_GAIN),
    )
    keyed_signals = signals.with_cache_key_parts(
        [step.key for step in steps], is_used and plan.scored_row_count
    )
    if not is_used:
        return keyed_signals.with_ignored_signal(FINE_TUNED_MODEL, gold_values)

    def score_rows_within_limit(row_indices: IndexArray) -> tuple[SignalArray, SignalArray]:
        """Score a random subset, so that the calibration sample has the signal as often as the pool."""
        is_candidate = signals.exclusions.is_included
        # The calibration sample gets only its part of the limit, which the later request selects again.
        if len(row_indices) > len(signals.sample.row_indices):
            is_candidate = np.isin(np.arange(len(is_candidate)), row_indices)
        # With the same seed, the subset would start with the calibration sample.
        subset_indices = inputs.pool.sample_rows(is_candidate, plan.scored_row_count, settings.seed + 1)
        positions = np.flatnonzero(np.isin(row_indices, subset_indices))
        _, values = compute_differences(row_indices[positions])
        return gold_values, scatter_values(len(row_indices), positions, values)

    scored_signals = keyed_signals.with_scored_signal(
        FINE_TUNED_MODEL, score_rows_within_limit, is_expensive=True
    )
    scored_count = int(np.isfinite(scored_signals.evidence.signals[FINE_TUNED_MODEL]).sum())
    skipped_count = int(signals.exclusions.is_included.sum()) - scored_count
    if skipped_count > scored_signals.skipped_counts.get(FINE_TUNED_MODEL, 0):
        log.info(
            "Signal %s scored %d pairs, its limit within %d times the tokens of one `train`. "
            "--filter-tune %s has no such limit.",
            *(FINE_TUNED_MODEL, scored_count, MAX_COST_RATIO, settings.tune),
        )
    return scored_signals.with_skipped_count(FINE_TUNED_MODEL, skipped_count)


def compute_log_likelihood_gain(gold: Evidence, gold_values: SignalArray) -> float:
    """Return how much the signal `gold_values` raises the maximum log-likelihood of gold's labels."""

    def fit_log_likelihood(evidence: Evidence) -> float:
        features = evidence.build_feature_matrix(list(evidence.signals)).astype(float)
        signal_count = features.shape[1] - STYLE_FEATURE_COUNT
        features[:, :signal_count] /= np.sqrt(np.square(features[:, :signal_count]).mean(0)) + 1e-9
        features *= _FEATURE_SCALE
        return -float(np.logaddexp(0, -features @ fit_logistic_regression(features, signal_count)).sum())

    with_signal = gold.with_signal(FINE_TUNED_MODEL, np.nan_to_num(gold_values))
    return max(0, fit_log_likelihood(with_signal) - fit_log_likelihood(gold))


def _plan_trial(
    signals: SignalSet, splits: DataSplits, examples: list[FoldExample], settings: CurateSettings
) -> _TrialPlan | None:
    """Divide the spare tokens between training and scoring, or log why there is no trial and return None."""
    gold_halves, pool_halves = (
        [[example for example in part if example.fold % _MODEL_COUNT == half] for half in range(_MODEL_COUNT)]
        for part in (splits.gold, examples)
    )
    if len(signals.gold_examples) < _MIN_GOLD_PAIRS or not all(gold_halves):
        log.info(
            "The filter models are heads: comparing a fine-tuned filter with them needs %d gold pairs for "
            "calibration, in even and odd folds, and there are %d.",
            *(_MIN_GOLD_PAIRS, len(signals.gold_examples)),
        )
        return None
    min_pair_count = math.ceil(MIN_UPDATE_COUNT / settings.epochs) * settings.batch_size
    if (available_count := min(map(len, pool_halves))) < min_pair_count:
        log.info(
            "The filter models are heads: a fine-tuned filter needs %d pool pairs in each half of the folds "
            "for %d updates, and the sample of up to --filter-pairs has %d.",
            *(min_pair_count, MIN_UPDATE_COUNT, available_count),
        )
        return None
    pair_size = ExampleSize.from_examples(examples).with_pair_count(1)
    pool_size = pair_size * int(signals.exclusions.is_included.sum())
    spare_tokens = estimate_spare_tokens(pool_size, splits, settings)
    spare_tokens -= ExampleSize.from_examples(signals.gold_examples).token_count
    validation_sizes = [ExampleSize.from_examples(_split_gold(gold)[1]) for gold in gold_halves]

    def estimate_training_tokens(pair_count: int) -> float:
        training_size = pair_size * pair_count
        return sum(estimate_fine_tuning_tokens(training_size, size, settings) for size in validation_sizes)

    required_tokens = estimate_training_tokens(min_pair_count) / _MAX_TRAINING_FRACTION
    if spare_tokens < required_tokens:
        log.info(
            "The filter models are heads: a fine-tuned filter needs %d tokens, and the job has %d left "
            "within %d times those of one `train` on the pool.",
            *(required_tokens, max(0, spare_tokens), MAX_COST_RATIO),
        )
        return None
    max_pair_count = max(map(len, pool_halves)) + len(_split_gold(max(gold_halves, key=len))[0])
    pair_counts = range(min_pair_count, max_pair_count + 1)
    stop = bisect(pair_counts, _MAX_TRAINING_FRACTION * spare_tokens, lo=1, key=estimate_training_tokens)
    pair_count = pair_counts[stop - 1]
    scored_row_count = (spare_tokens - estimate_training_tokens(pair_count)) / pair_size.token_count
    return _TrialPlan(pair_count, int(min(scored_row_count, pool_size.pair_count)))


def _train_models(
    context: RunContext,
    gold: list[FoldExample],
    training_data: FilterTrainingData,
    pair_count: int,
    step_directory: str,
) -> list[Step]:
    """Return the steps of the models that score the even and the odd folds."""
    trainers = context.trainers

    def merge_folds(examples: list[FoldExample]) -> list[FoldExample]:
        return [replace(example, fold=example.fold % _MODEL_COUNT) for example in examples]

    def train_model(data: FoldData, directory: Path) -> None:
        training_gold, validation = _split_gold(data.gold)
        # The pairs of a ranked list stay adjacent, so that their responses are computed once.
        pool = sorted(data.load_pool(), key=lambda entry: hash_texts([entry.pair.list_id or entry.pair.id]))
        trainers.final.save_filter([*training_gold, *pool][:pair_count], validation, False, directory)

    return cross_fit(
        context.workspace,
        f"{step_directory}/fine-tuned",
        range(_MODEL_COUNT),
        merge_folds(gold),
        load_pool=lambda: merge_folds(training_data.load_examples()),
        get_cache_key_parts=lambda data: [
            *(trainers.cache_key_parts, training_data.cache_key, pair_count, fingerprint_examples(data.gold))
        ],
        train_model=train_model,
    )


def _split_gold(gold: list[FoldExample]) -> tuple[list[FoldExample], list[FoldExample]]:
    """Return the gold that a model trains on, and the gold that selects its checkpoint."""
    gold = sorted(gold, key=lambda example: (example.prompt, example.pair.id))
    return gold[_MAX_VALIDATION_PAIRS:], gold[:_MAX_VALIDATION_PAIRS]
