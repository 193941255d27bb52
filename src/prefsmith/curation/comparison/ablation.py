"""The paper's ablations: what each part of the pipeline contributes, by round and by fraction of the data."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.confidence_intervals import estimate_accuracy
from prefsmith.core.progress import log
from prefsmith.curation.comparison.final_trainers import create_final_trainer
from prefsmith.curation.comparison.training_sets import TrainingSet, TrainingSets
from prefsmith.curation.context import RunContext
from prefsmith.curation.decisions.features import JUDGES
from prefsmith.curation.decisions.stage import add_verifier_labels
from prefsmith.curation.evidence.stage import CalibratedEvidence, compute_evidence
from prefsmith.curation.examples import FoldExample, fingerprint_examples
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.labelling.splits import describe_missing_gold
from prefsmith.curation.labelling.types import CollectedLabels, DataSplits
from prefsmith.curation.pool.row_metadata import IndexArray, compute_membership_mask, to_hash_array
from prefsmith.curation.results import AblationPoint, Ablations
from prefsmith.curation.trainers import DIFFERENCES_FILE
from prefsmith.workspace.label_store import SelectionSummary

_DATA_FRACTIONS = (0, 1 / 16, 1 / 4, 1 / 2, 1)


def run_ablations(
    context: RunContext,
    inputs: PreparedInputs,
    labels: CollectedLabels,
    evidence: CalibratedEvidence,
    training_sets: TrainingSets,
) -> Ablations:
    """Train and test one model per ablation. Earlier rounds are decided again with their own labels."""
    final_splits = labels.splits
    last_round = max((selection.round or 0 for selection in final_splits.selections.values()), default=0)
    labels_by_round = {
        number: _restrict_to_round(context, inputs, labels, number) for number in range(last_round)
    }
    labels_by_round = {
        number: round_labels
        for number, round_labels in (labels_by_round | {last_round: labels}).items()
        if not describe_missing_gold(round_labels.splits, context.job)
    }
    evaluate_point = partial(_evaluate_point, context, final_splits.test)
    by_round = defaultdict(list)
    for number, round_labels in labels_by_round.items():
        is_last, sets = number == last_round, training_sets
        if not is_last:
            sets = _decide_round(context, inputs, round_labels, number, evidence.flips_refuted)
        pools = {
            "gold only": sets.sample_raw(fraction=0),
            "original": sets.sample_raw(),
            "filtered": sets.sample_kept(),
            "filtered with flips": sets.sample_kept_and_flipped(),
            "curated": sets.sample_curated(),
        }
        for name, pool in pools.items():
            by_round[name].append(evaluate_point(number, pool, round_labels.splits.gold))
        if context.judge_labeller.ensemble:
            # This ablation must not benefit from later human labels, so it uses the initial gold.
            initial_gold = labels_by_round[min(labels_by_round)].splits.gold
            relabelled_ids = _get_labelled_ids(labels, number) - {example.pair.id for example in initial_gold}
            examples = _load_relabelled_examples(
                context, inputs, labels, relabelled_ids, evidence if is_last else None
            )
            unguided = context.judge_labeller.label_without_guidance(examples)
            by_round["unguided judges"].append(evaluate_point(number, unguided, initial_gold))
    by_share = {
        name: [
            evaluate_point(100 * fraction, sample(fraction), final_splits.gold)
            for fraction in _DATA_FRACTIONS
        ]
        for name, sample in (
            ("original", training_sets.sample_raw),
            ("curated", training_sets.sample_curated),
        )
    }
    return Ablations(dict(by_round), by_share)


def _filter_selections(splits: DataSplits, round_number: int) -> dict[str, SelectionSummary]:
    return {
        key: selection
        for key, selection in splits.selections.items()
        if selection.round is not None and selection.round <= round_number
    }


def _restrict_to_round(
    context: RunContext, inputs: PreparedInputs, labels: CollectedLabels, round_number: int
) -> CollectedLabels:
    """Return the labels up to that round, with only as much of the pool as a final model trains on."""
    splits = labels.splits
    selections, exclusions = _filter_selections(splits, round_number), splits.exclusions.copy()
    gold = [
        example
        for example in splits.gold
        if example.pair.id in selections or example.pair.id not in splits.selections
    ]
    is_used = compute_membership_mask(inputs.pool.metadata["id"], to_hash_array(selections))
    is_used[_sample_training_rows(context, inputs, exclusions.is_included & inputs.has_label)] = True
    exclusions.exclude_rows(~is_used, "not_sampled", "")
    return CollectedLabels(
        replace(splits, gold=gold, selections=selections, exclusions=exclusions),
        labels.judge_labels.select_ids({*selections, *(example.pair.id for example in gold)}),
    )


def _sample_training_rows(
    context: RunContext, inputs: PreparedInputs, selection_mask: NDArray[np.bool_]
) -> IndexArray:
    """Return the indices of all rows of `selection_mask`, or of at most --train-pairs."""
    settings = context.job.settings
    return inputs.pool.sample_rows(selection_mask, settings.train_pairs or len(inputs.pool), settings.seed)


def _decide_round(
    context: RunContext,
    inputs: PreparedInputs,
    labels: CollectedLabels,
    round_number: int,
    flips_refuted: bool,
) -> TrainingSets:
    evidence = compute_evidence(context, inputs, labels, ablation_round=round_number)
    if flips_refuted:
        evidence = evidence.with_refuted_flips()
    evidence = add_verifier_labels(evidence, inputs)
    decisions = evidence.policy.make_decisions(evidence.evidence, evidence.exclusions.is_included)
    decisions = decisions.with_verifier_labels(evidence.evidence)
    splits, signs = labels.splits, evidence.evidence.signs
    return TrainingSets(context.job, inputs, splits.folds, signs, decisions, splits.verifier_sample_ids)


def _get_labelled_ids(labels: CollectedLabels, round_number: int) -> set[str]:
    """Return the ids of the pairs selected up to that round that annotators or judges have labelled."""
    gold_ids = {example.pair.id for example in labels.splits.gold}
    labelled_ids = gold_ids | labels.judge_labels.probabilities.keys()
    return labelled_ids & _filter_selections(labels.splits, round_number).keys()


def _load_relabelled_examples(
    context: RunContext,
    inputs: PreparedInputs,
    labels: CollectedLabels,
    pair_ids: set[str],
    evidence: CalibratedEvidence | None,
) -> list[FoldExample]:
    """Return the pool's rows for `pair_ids`, and every other row that has a judges' signal in `evidence`."""
    pool = inputs.pool
    is_selected = pool.exclusions.is_included & compute_membership_mask(
        pool.metadata["id"], to_hash_array(pair_ids)
    )
    is_selected &= ~labels.splits.overlaps_test
    if evidence:
        is_selected |= np.isfinite(evidence.evidence.get_signal(JUDGES)) & evidence.exclusions.is_included
    row_indices = _sample_training_rows(context, inputs, is_selected)
    return list(inputs.example_loader.load_examples(row_indices, labels.splits.folds).values())


def _evaluate_point(
    context: RunContext,
    test: list[FoldExample],
    position: float,
    pool: TrainingSet | list[FoldExample],
    gold: list[FoldExample],
) -> AblationPoint:
    def train_and_predict(directory: Path) -> None:
        log.info("Training an ablation on %d pairs of the pool", len(pool))
        if isinstance(pool, TrainingSet):
            differences = create_final_trainer(context).predict_differences(pool, gold, test)
        else:
            differences = context.trainers.final.predict_with_final_model(pool, gold, test)
        np.save(directory / DIFFERENCES_FILE, differences)

    pool_fingerprint = pool.fingerprint if isinstance(pool, TrainingSet) else fingerprint_examples(pool)
    fingerprints = [pool_fingerprint, fingerprint_examples(gold), fingerprint_examples(test)]
    step = context.workspace.run_step(
        f"ablations/{fingerprints[0][:8]}{fingerprints[1][:8]}",
        [context.trainers.cache_key_parts, fingerprints],
        train_and_predict,
    )
    is_correct = np.load(step.path / DIFFERENCES_FILE) > 0
    return AblationPoint(
        position, len(pool), estimate_accuracy(is_correct, [example.prompt for example in test])
    )
