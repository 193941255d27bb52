"""Stage 3 of `curate`: compute every signal about the pool's labels, and calibrate the signals on gold.

Calibration is part of this stage because it determines which rows the expensive signals have to score.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import expit

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.logistic_regression import FloatArray
from prefsmith.core.settings.decisions import RuleSettings
from prefsmith.curation.context import RunContext
from prefsmith.curation.decisions.audit import restrict_to_validated_groups
from prefsmith.curation.decisions.diagnostics import SignalStats
from prefsmith.curation.decisions.features import (
    BEST_MODEL,
    GOLD_MODEL,
    NO_LABEL,
    Evidence,
    GoldEvidence,
    SignalArray,
)
from prefsmith.curation.decisions.noise_model import (
    MIN_INFORMED_TO_JUDGE,
    LabelNoiseModel,
)
from prefsmith.curation.decisions.policy import DecisionPolicy
from prefsmith.curation.evidence.calibration_gold import select_calibration_gold
from prefsmith.curation.evidence.coverage import split_unsampled_groups
from prefsmith.curation.evidence.external_signal import add_external_signal
from prefsmith.curation.evidence.filter_models import (
    FilterModels,
    FilterTrainingData,
    select_training_indices,
)
from prefsmith.curation.evidence.fine_tuned_signal import FINE_TUNED_MODEL, add_fine_tuned_signal
from prefsmith.curation.evidence.judge_signal import add_judge_signal, get_stored_judge_signal
from prefsmith.curation.evidence.sibling_signal import add_sibling_signal
from prefsmith.curation.evidence.signal_set import (
    CalibrationSample,
    SignalSet,
    hash_array,
    sample_calibration_rows,
    scatter_values,
)
from prefsmith.curation.examples import FoldExample, fingerprint_examples
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.labelling.types import CollectedLabels, DataSplits
from prefsmith.curation.pool.exclusions import RowExclusions, format_reason_counts
from prefsmith.curation.pool.folds import Folds
from prefsmith.curation.pool.row_metadata import IndexArray, compute_membership_mask, to_hash_array
from prefsmith.data.row import NO_WINNER_DETAILS

# Increment when the same evidence gives other decisions or diagnostics.
_DECISIONS_VERSION = 3


@dataclass(frozen=True)
class CalibratedEvidence:
    evidence: Evidence  # For every pool row.
    exclusions: RowExclusions
    policy: DecisionPolicy
    sample_weights: FloatArray  # For the rows of `policy.noise_model.sample`.
    signal_stats: dict[str, SignalStats]
    cache_key_parts: list[object]  # Everything that the decisions depend on.
    flips_refuted: bool = False

    def with_refuted_flips(self) -> CalibratedEvidence:
        """Return this evidence with no validated source, for a job in which a verification refuted it."""
        policy = replace(self.policy, is_validated=np.zeros_like(self.policy.is_validated))
        key_parts = [*self.cache_key_parts, "flips refuted"]
        return replace(self, policy=policy, cache_key_parts=key_parts, flips_refuted=True)


def compute_evidence(
    context: RunContext,
    inputs: PreparedInputs,
    labels: CollectedLabels,
    ablation_round: int | None = None,
    can_query_judges: bool = True,
) -> CalibratedEvidence:
    """Compute and calibrate the signals for the pool rows that `labels.splits` includes.

    Args:
        ablation_round: For an ablation, the round whose labels `labels` holds. Its filter models are stored
            separately, and no request is sent to the judges.
        can_query_judges: If false, only the judges' stored verdicts are used.

    Raises:
        LabelsPending: Requests to the judges remain unanswered.
        PrefsmithError: The model can read none of the pool's pairs.
    """
    settings, pool, splits = context.job.settings, inputs.pool, labels.splits
    if ablation_round is None:
        step_directory, training_indices = "filters", select_training_indices(context, inputs, splits)
    else:
        is_labelled = splits.exclusions.is_included & inputs.has_label
        step_directory = f"ablations/round-{ablation_round}"
        training_indices = pool.sample_rows(is_labelled, settings.filter_pairs, settings.seed)
    judge_values = get_stored_judge_signal(pool, labels)
    exclusions = splits.exclusions.copy()
    is_unlabelled = ~inputs.has_label & np.isnan(judge_values)
    if splits.selections:
        is_selected = compute_membership_mask(pool.metadata["id"], to_hash_array(splits.selections))
        exclusions.exclude_rows(
            is_unlabelled & pool.metadata["is_listed"] & ~is_selected,
            "unselected",
            "it is one of the pairs of a response list, and no round selected it",
        )
    exclusions.exclude_rows(is_unlabelled, "unlabelled", NO_WINNER_DETAILS["unlabelled"])
    loaded_indices = np.union1d(
        training_indices, np.flatnonzero(np.isfinite(judge_values) & exclusions.is_included)
    )
    filter_models = FilterModels(context, inputs, splits, step_directory, loaded_indices)

    signals = _compute_gold_model_signal(
        context, inputs, replace(splits, exclusions=exclusions), filter_models
    )
    training_indices = training_indices[signals.exclusions.is_included[training_indices]]
    training_data = _build_training_data(signals, context, inputs, labels, filter_models, training_indices)
    signals = _add_best_model_signal(signals, filter_models, training_data)
    if settings.rule == "calibrated":
        signals = add_sibling_signal(signals)
    if context.job.tries_fine_tuned_filter:
        signals = add_fine_tuned_signal(signals, context, inputs, splits, training_data, step_directory)
    for scorer in inputs.external_scorers:
        signals = add_external_signal(signals, scorer)
    signals = add_judge_signal(
        signals, context, pool, labels, judge_values, can_query=can_query_judges and ablation_round is None
    )

    noise_model = _validate_groups(signals.noise_model)
    if splits.verifier_sample_ids:
        # Signals that separate correct from incorrect answers say nothing about the remaining pairs.
        noise_model = replace(noise_model, excluded_groups=tuple(range(noise_model.group_count)))
    signals = replace(signals, noise_model=noise_model)
    signals.noise_model.fit_all_signal_sets(signals.evidence, signals.exclusions.is_included)
    signals = signals.with_cache_key_parts(
        pool.key, signals.exclusions.compute_digest(), splits.folds.fingerprint
    )
    return CalibratedEvidence(
        evidence=signals.evidence,
        exclusions=signals.exclusions,
        policy=signals.build_policy(),
        sample_weights=signals.sample.weights,
        signal_stats=signals.compute_signal_stats(),
        cache_key_parts=list(signals.cache_key_parts),
    )


def _compute_gold_model_signal(
    context: RunContext, inputs: PreparedInputs, splits: DataSplits, filter_models: FilterModels
) -> SignalSet:
    """Return the first signal set. Scoring every row also finds the rows that the model cannot read."""
    settings, pool = context.job.settings, inputs.pool
    exclusions = inputs.example_loader.exclude_unreadable_rows(splits.exclusions)
    steps = filter_models.train_fold_models("gold", load_pool=list, pool_key=None, learns_gold=True)
    row_indices = np.flatnonzero(exclusions.is_included)
    gold_values, result = filter_models.compute_reward_differences(steps, splits.unbiased_gold, row_indices)
    exclusions.merge_exclusions(row_indices, result.exclusions)
    # A pool whose labelled pairs are all gold has nothing to decide, which is not an error.
    if splits.exclusions.is_included.any() and not exclusions.is_included.any():
        reasons = format_reason_counts(exclusions.count_reasons())
        raise PrefsmithError(f"No pair of the pool is left to decide on ({reasons}). Give another pool.")

    groups = np.where(inputs.has_label, inputs.source_groups, np.int16(NO_LABEL))
    if settings.gold_is_random is None:
        groups = split_unsampled_groups(pool, groups, splits)
    evidence = Evidence(
        pool.metadata, groups, {GOLD_MODEL: scatter_values(len(pool), row_indices, result.values)}
    )
    sample = CalibrationSample.from_pool(pool, exclusions.is_included, groups, settings.seed)
    sample_evidence = _select_with_prompt_groups(evidence, sample.row_indices, splits.folds)
    gold = select_calibration_gold(
        pool, groups, replace(splits, exclusions=exclusions), gold_values, sample_evidence, settings
    )
    return SignalSet(
        evidence=evidence,
        exclusions=exclusions,
        gold_examples=gold.examples,
        gold_row_indices=gold.row_indices,
        sample=sample,
        noise_model=LabelNoiseModel(
            gold.evidence,
            sample_evidence,
            int(max(inputs.source_groups.max(), groups.max())) + 1,
            settings.seed,
        ),
        settings=RuleSettings(**settings.select_fields(RuleSettings)),
        cache_key_parts=(
            _DECISIONS_VERSION,
            fingerprint_examples(splits.unbiased_gold),
            context.job.get_decision_settings(),
            [step.key for step in steps],
            _hash_audit(gold.evidence),
            hash_array(gold.evidence.is_covered),
            hash_array(gold.evidence.is_assumed_random),
            hash_array(groups),
        ),
    )


def _build_training_data(
    signals: SignalSet,
    context: RunContext,
    inputs: PreparedInputs,
    labels: CollectedLabels,
    filter_models: FilterModels,
    training_indices: IndexArray,
) -> FilterTrainingData:
    """Return the best model's training data.

    Under the paper's rule it trains on the judges' labels, or without any on the pool. By default it trains
    on gold and on the pool, with each label softened by its source's estimated error rate.
    """
    settings, splits, judge_labels = context.job.settings, labels.splits, labels.judge_labels
    is_paper_rule, silver = settings.rule == "paper", judge_labels.examples
    pool_examples = []
    if not is_paper_rule or len({example.fold for example in silver}) <= 1:
        pool_examples = [filter_models.loaded_examples[index] for index in training_indices.tolist()]
        silver = [example for example in silver if example.pair.id in judge_labels.unlabelled_ids]

    def load_training_examples() -> list[FoldExample]:
        if is_paper_rule or not pool_examples:
            return [*pool_examples, *silver]
        is_training = np.isin(np.arange(len(inputs.pool)), training_indices)
        sample_indices = sample_calibration_rows(inputs.pool, is_training, settings.seed)
        sample = _select_with_prompt_groups(signals.evidence, sample_indices, splits.folds)
        log_odds = replace(signals.noise_model, sample=sample).compute_log_odds(
            signals.evidence[training_indices]
        )
        probabilities = np.where(
            log_odds.informed > MIN_INFORMED_TO_JUDGE, expit(log_odds.by_label).mean(1), 1
        ).tolist()
        return [*map(FoldExample.with_soft_label, pool_examples, probabilities, strict=True), *silver]

    pool_key = [
        fingerprint_examples(pool_examples),
        fingerprint_examples(silver),
        not is_paper_rule and [_hash_audit(signals.noise_model.gold), fingerprint_examples(splits.gold)],
    ]
    return FilterTrainingData([*pool_examples, *silver], cache(load_training_examples), pool_key)


def _add_best_model_signal(
    signals: SignalSet, filter_models: FilterModels, training_data: FilterTrainingData
) -> SignalSet:
    steps = filter_models.train_fold_models(
        "best",
        training_data.load_examples,
        training_data.cache_key,
        learns_gold=signals.settings.rule != "paper",
    )

    def score_rows(row_indices: IndexArray) -> tuple[SignalArray, SignalArray]:
        gold_values, result = filter_models.compute_reward_differences(
            steps, signals.gold_examples, row_indices
        )
        return gold_values, result.values

    scored_signals = signals.with_scored_signal(BEST_MODEL, score_rows, filter_models.is_expensive)
    return scored_signals.with_cache_key_parts([step.key for step in steps])


def _validate_groups(noise_model: LabelNoiseModel) -> LabelNoiseModel:
    """Apply the audit's checks, comparing gold only with sample rows that also have the fine-tuned signal.

    Otherwise the signals would be more confident on gold, and it would not pass as a random sample.
    """
    sample = noise_model.sample
    is_scored = np.isfinite(sample.get_signal(FINE_TUNED_MODEL))
    is_compared = is_scored | ~np.isin(sample.groups, sample.groups[is_scored])
    if is_compared.all():
        return restrict_to_validated_groups(noise_model)
    return replace(
        restrict_to_validated_groups(replace(noise_model, sample=sample[is_compared])), sample=sample
    )


def _select_with_prompt_groups(evidence: Evidence, row_indices: IndexArray, folds: Folds) -> Evidence:
    """Return those rows with group keys as prompt keys, so that near duplicates are resampled together."""
    selected = evidence[row_indices]
    selected.metadata["prompt"] = folds.groups.get_group_keys(selected.metadata["prompt"])
    return selected


def _hash_audit(gold: GoldEvidence) -> str:
    return hash_array((gold.evidence.groups != NO_LABEL) * (1 + gold.pool_was_wrong))
