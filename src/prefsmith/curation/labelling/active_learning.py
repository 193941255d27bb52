"""The labelling rounds: train on the labels so far, select pairs, and have annotators and judges label them.

Every iteration starts from the stored labels, so a resumed run behaves like an uninterrupted one.
"""

from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import expit

from prefsmith.core.confidence_intervals import estimate_accuracy
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.logistic_regression import FloatArray
from prefsmith.core.pair import Pair
from prefsmith.core.progress import log
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.context import RunContext
from prefsmith.curation.cross_fitting import FoldData, cross_fit
from prefsmith.curation.examples import FoldExample, fingerprint_examples
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.labelling.acquisition import compute_neighbour_counts, select_informative_pairs
from prefsmith.curation.labelling.audit_targets import find_unaudited_rows
from prefsmith.curation.labelling.judge_labeller import LabelsPending
from prefsmith.curation.labelling.learning_curve import save_learning_curve
from prefsmith.curation.labelling.queue_order import (
    merge_audit_evenly,
    order_for_annotators,
    order_for_audit,
    order_for_seed_sample,
    shuffle_by_hash,
)
from prefsmith.curation.labelling.response_lists import ResponseCounts, SelectionQuota, is_list_candidate
from prefsmith.curation.labelling.retrieval import Retriever
from prefsmith.curation.labelling.splits import (
    build_splits,
    describe_annotation_step,
    describe_missing_gold,
    save_splits,
)
from prefsmith.curation.labelling.suspects import select_suspects
from prefsmith.curation.labelling.types import CollectedLabels, DataSplits
from prefsmith.curation.pool.row_metadata import compute_membership_mask, to_hash_array
from prefsmith.curation.trainers import DIFFERENCES_FILE
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.label_store import AUDIT, SEED, LabelStore, Round, Selection
from prefsmith.workspace.run_state import update_run_state
from prefsmith.workspace.verification_store import VerificationStore

# The rounds select from a random sample of a large pool, which is as informative as all of it.
_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_GOLD_PAIR, _SAMPLE_ROWS_PER_SOURCE = 20_000, 20, 50
_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_GOLD_PAIR = 10_000, 20


@dataclass(frozen=True)
class _RoundState:
    """The stored state at the start of an iteration."""

    splits: DataSplits
    rounds: list[Round]
    selections: list[Selection]
    pending_count: int  # Queued pairs that have no answer yet.
    answered_count: int  # Pairs that were answered since the current round started.
    pool_sample: list[FoldExample]  # The selected pairs, and a sample of the others.
    unselected: list[FoldExample]  # The part of `pool_sample` that no round has selected.
    audit_targets: list[FoldExample]  # If there are any, the next audit samples only these.

    @property
    def number(self) -> int:
        return self.rounds[-1].number

    def list_selected_pairs(self) -> list[Pair]:
        """Return the queued pairs and the judges' pairs. A pair can occur twice."""
        pairs = [selection.queued.pair for selection in self.selections if selection.queued]
        return pairs + [
            example.pair for example in self.pool_sample if example.pair.id in self.splits.selections
        ]


def run_labelling_rounds(
    context: RunContext, inputs: PreparedInputs, splits: DataSplits, max_rounds: int
) -> CollectedLabels:
    """Run rounds until round `max_rounds` is complete or the accuracy on gold stops improving.

    Raises:
        LabelsPending: Annotators or judges have to answer first.
        PrefsmithError: There is too little gold, and no pair can be queued for annotators.
    """
    settings, labeller = context.job.settings, context.judge_labeller
    get_retriever = cache(lambda: Retriever(context, inputs))
    state = _load_round_state(context, inputs, splits)
    has_gold = not describe_missing_gold(state.splits, context.job)
    labeller.log_cost_estimate(
        state.splits, has_gold, state.pool_sample, len(state.selections), max_rounds - state.number
    )
    while True:
        splits, remaining_rounds = state.splits, max_rounds - state.number
        if message := describe_missing_gold(splits, context.job):
            raise _queue_seed_sample(context, state, message)
        labels = CollectedLabels(
            splits, labeller.label_selected_pairs(splits, state.pool_sample, state.selections)
        )
        save_learning_curve(context.workspace, splits.gold, context.trainers)
        # A round that starts after only a few answers would be wasted.
        if settings.wait and settings.queue_size and state.pending_count > state.answered_count:
            reason = (
                f"Round {state.number} has {state.pending_count:,} pairs for annotators, "
                "and ends once half are answered"
            )
            raise _build_pending_error(context.workspace, reason, can_skip=True)

        audit, reserved_ids = _reserve_audit_pairs(settings, state, remaining_rounds)
        selectable = [example for example in state.unselected if example.pair.id not in reserved_ids]
        candidates, capacity = [], len(selectable)
        response_counts = ResponseCounts.from_pairs(state.list_selected_pairs())
        if remaining_rounds > 0 and settings.select == "informative":
            selectable = [example for example in selectable if response_counts.is_selectable(example.pair)]
            capacity = response_counts.compute_capacity([example.pair for example in selectable])
            candidate_count = max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_GOLD_PAIR * len(splits.gold))
            candidates = shuffle_by_hash(selectable, "candidate", settings.seed)[:candidate_count]
        differences = _predict_out_of_fold(context, state.number, labels, candidates)
        gold_differences = differences[: len(splits.gold)]
        gains = _save_round_accuracy(context.workspace, state.rounds, labels, gold_differences)
        if reason_to_stop := _get_stop_reason(context, state.number, max_rounds, gains, len(selectable)):
            log.info("Stopping the labelling rounds: %s.", reason_to_stop)
            return labels

        free_count = max(0, settings.queue_size - state.pending_count - len(audit))
        queue_capacity = 0 if state.audit_targets else free_count
        selectable_count = int(splits.exclusions.is_included.sum()) - len(state.pool_sample) + capacity
        count = _compute_round_size(
            context, gold_differences, queue_capacity, selectable_count // remaining_rounds
        )
        if settings.select == "random":
            selected = shuffle_by_hash(selectable, "candidate", settings.seed)[:count]
        elif settings.select == "suspects":
            unavailable_ids = reserved_ids | {selection.pair_id for selection in state.selections}
            selected = select_suspects(context, inputs, labels, unavailable_ids, count)
        elif settings.select == "paper":
            unavailable_ids = reserved_ids | {selection.pair_id for selection in state.selections}
            selected = get_retriever().retrieve_pairs(splits, expit(gold_differences), unavailable_ids, count)
        else:
            selected = _select_informative(context, labels, candidates, differences, response_counts, count)
        if not selected and not audit:
            return labels
        _start_round(context, state.number + 1, selected, queue_capacity, audit)
        splits = build_splits(context, inputs, previous=splits)
        save_splits(context.workspace, inputs, splits)
        update_run_state(context.workspace, last_label=splits.last_label_number)
        state = _load_round_state(context, inputs, splits)


def _load_round_state(context: RunContext, inputs: PreparedInputs, splits: DataSplits) -> _RoundState:
    with LabelStore.open(context.workspace.path) as store:
        if not store.list_rounds():
            store.start_round(0, [])
        rounds = store.list_rounds()
        selections = store.list_selections()
        # A round does not wait for a verification's pairs.
        drawn_ids = {draw.pair_id for draw in VerificationStore(store).list_draws()}
        pending_ids = [pair_id for pair_id in store.list_pending_ids() if pair_id not in drawn_ids]
        answered_ids = {label.pair_id for label in store.list_answers(after=rounds[-1].last_label_number)}
    pool, seed, is_included = inputs.pool, context.job.settings.seed, splits.exclusions.is_included
    is_selected = compute_membership_mask(pool.metadata["id"], to_hash_array(splits.selections))
    is_selectable = is_included & ~is_selected
    sample_size = max(_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_GOLD_PAIR * len(splits.gold))
    target_indices = np.empty(0, np.intp)
    if context.job.settings.audit_share == 1:
        is_target = is_selectable & inputs.has_label & find_unaudited_rows(context.workspace, pool)
        target_indices = pool.sample_rows_per_group(
            is_target, inputs.source_groups, context.job.settings.queue_size, seed
        )
    row_indices = np.concatenate(
        [
            target_indices,
            np.flatnonzero(is_included & is_selected),
            pool.sample_rows(is_selectable, sample_size, seed),
            pool.sample_rows_per_group(
                is_selectable & inputs.has_label, inputs.source_groups, _SAMPLE_ROWS_PER_SOURCE, seed
            ),
        ]
    )
    examples = inputs.example_loader.load_examples(np.unique(row_indices), splits.folds)
    pool_sample = list(examples.values())
    return _RoundState(
        splits=replace(splits, exclusions=inputs.example_loader.exclude_unreadable_rows(splits.exclusions)),
        rounds=rounds,
        selections=selections,
        pending_count=len(pending_ids),
        answered_count=len(answered_ids - {*pending_ids, *drawn_ids}),
        pool_sample=pool_sample,
        unselected=[example for example in pool_sample if example.pair.id not in splits.selections],
        audit_targets=[examples[index] for index in target_indices.tolist() if index in examples],
    )


def _predict_out_of_fold(
    context: RunContext, round_number: int, labels: CollectedLabels, candidates: list[FoldExample]
) -> FloatArray:
    """Return cross-fitted reward differences for gold, then the judges' examples, then `candidates`."""
    trainers, gold, silver = context.trainers, labels.splits.gold, labels.judge_labels.examples
    targets = [*gold, *silver, *candidates]
    trainers.heads.register_examples(targets)

    def get_examples(data: FoldData) -> list[list[FoldExample]]:
        return [data.load_pool(), data.gold, [example for example in targets if example.fold == data.fold]]

    target_folds = np.array([example.fold for example in targets])
    folds = np.unique(target_folds).tolist()
    steps = cross_fit(
        context.workspace,
        f"rounds/{round_number}",
        folds,
        gold,
        load_pool=lambda: silver,
        get_cache_key_parts=lambda data: [
            trainers.cache_key_parts,
            *map(fingerprint_examples, get_examples(data)),
            # `cache_key_parts` has --tune, and not --filter-tune.
            *([context.job.filter_tune] if context.job.filter_tune != context.job.settings.tune else []),
        ],
        train_model=lambda data, directory: np.save(
            directory / DIFFERENCES_FILE, trainers.filters.predict_for_round(*get_examples(data))
        ),
    )
    differences = np.empty(len(targets))
    for fold, step in zip(folds, steps, strict=True):
        differences[target_folds == fold] = np.load(step.path / DIFFERENCES_FILE)
    return differences


def _save_round_accuracy(
    workspace: Workspace, rounds: list[Round], labels: CollectedLabels, gold_differences: FloatArray
) -> list[float]:
    """Store the current round's accuracy on gold. Return the gain of every round that has one, in points."""
    gold = labels.splits.gold
    is_correct = {
        example.pair.id: bool(value > 0) for example, value in zip(gold, gold_differences, strict=True)
    }
    was_correct = (rounds[-2].metrics or {}).get("right", {}) if len(rounds) > 1 else {}
    # Later gold is harder, so two rounds are compared only on the pairs that both had.
    changes = [is_correct[pair_id] - was_correct[pair_id] for pair_id in was_correct if pair_id in is_correct]
    accuracy = estimate_accuracy(list(is_correct.values()), [example.prompt for example in gold])
    metrics = {
        "accuracy": asdict(accuracy),
        "gain": 100 * fmean(changes) if changes else None,
        "right": is_correct,
    }
    with LabelStore.open(workspace.path) as store:
        store.finish_round(rounds[-1].number, metrics)
    log.info(
        "Round %d: %.1f%% accuracy on %d gold pairs, with %d silver labels.",
        *(rounds[-1].number, accuracy.value, len(gold), len(labels.judge_labels.examples)),
    )
    history: list[Any] = [*(earlier.metrics or {} for earlier in rounds[:-1]), metrics]
    return [entry["gain"] for entry in history if entry.get("gain") is not None]


def _get_stop_reason(
    context: RunContext, round_number: int, max_rounds: int, gains: list[float], selectable_count: int
) -> str | None:
    settings = context.job.settings
    if round_number >= max_rounds:
        return f"round {round_number} was the last"
    if len(gains) >= settings.patience and max(gains[-settings.patience :]) < settings.min_gain:
        return f"the last {settings.patience} rounds each gained less than {settings.min_gain:g} points"
    if not context.judge_labeller.has_judges and not (settings.wait and settings.queue_size):
        return "no judge is significantly better than chance, and the job does not wait for annotators"
    return None if selectable_count else "no pair is left to select"


def _reserve_audit_pairs(
    settings: CurateSettings, state: _RoundState, remaining_rounds: int
) -> tuple[list[FoldExample], set[str]]:
    """Return the next round's audit, and the ids that the selection must skip.

    Later rounds' audits are reserved too, since a sample of the pairs that selection skipped is biased.
    """
    audit_counts = Counter(
        selection.queued.pair.source
        for selection in state.selections
        if selection.queued and selection.sampling in (SEED, AUDIT)
    )
    ordered = order_for_audit(state.audit_targets or state.unselected, audit_counts, settings.seed)
    audit_size = round(settings.audit_share * max(0, settings.queue_size - state.pending_count))
    later_count = min(
        (remaining_rounds - 1) * round(settings.audit_share * settings.queue_size), len(ordered) // 10
    )
    reserved = ordered[: audit_size + max(0, later_count) * settings.wait]
    return ordered[:audit_size], {example.pair.id for example in reserved}


def _compute_round_size(
    context: RunContext, gold_differences: FloatArray, queue_capacity: int, pool_rows_per_round: int
) -> int:
    settings, judged_count = context.job.settings, 0
    if context.judge_labeller.has_judges:
        judged_count = int(compute_neighbour_counts(expit(gold_differences)).sum())
    # The paper's formula would give the judges all of a small pool, and leave none for later rounds'
    # annotators.
    if settings.wait and settings.queue_size:
        judged_count = min(judged_count, pool_rows_per_round)
    return min(max(queue_capacity, judged_count), settings.round_size or queue_capacity + judged_count)


def _select_informative(
    context: RunContext,
    labels: CollectedLabels,
    candidates: list[FoldExample],
    differences: FloatArray,
    response_counts: ResponseCounts,
    count: int,
) -> list[FoldExample]:
    gold, silver = labels.splits.gold, labels.judge_labels.examples
    examples = [*gold, *silver, *candidates]
    # A label that is correct with probability p has (2p - 1)^2 of the information of a certain one.
    silver_weights = [max(1e-6, (2 * (example.pair.soft_label or 1) - 1) ** 2) for example in silver]
    label_weights = np.array([1.0] * len(gold) + silver_weights + [0.0] * len(candidates))
    features = context.trainers.heads.get_filter_features(examples).numpy()
    quota = None
    if any(is_list_candidate(example.pair) for example in candidates):
        quota = SelectionQuota.from_pairs([example.pair for example in examples], response_counts)
    indices = select_informative_pairs(features, differences, label_weights, count, quota)
    return [examples[index] for index in indices]


def _start_round(
    context: RunContext,
    number: int,
    selected: list[FoldExample],
    queue_capacity: int,
    audit: list[FoldExample],
) -> None:
    """Store a round. The first `queue_capacity` selected pairs and `audit` go to annotators."""
    rule, labeller = context.job.settings.select, context.judge_labeller
    attributes = labeller.get_attributes(selected if queue_capacity else [])
    queue = merge_audit_evenly(order_for_annotators(selected, attributes)[:queue_capacity], audit)
    guidance = labeller.build_guidance(queue)
    audit_ids = {example.pair.id for example in audit}
    selections = []
    for example in queue:
        pair_id = example.pair.id
        sampling = AUDIT if pair_id in audit_ids else rule
        selections.append(Selection(pair_id, number, sampling, example.row, guidance[pair_id]))
    selections += [
        Selection(example.pair.id, number, rule) for example in selected if example.pair.id not in guidance
    ]
    log.info("Round %d selected %d pairs, %d of them for annotators.", number, len(selections), len(queue))
    with LabelStore.open(context.workspace.path) as store:
        store.start_round(number, selections)


def _queue_seed_sample(context: RunContext, state: _RoundState, missing_gold_message: str) -> Exception:
    """Queue a random sample unless one is pending, and return the exception that ends the run."""
    settings, pending_count = context.job.settings, state.pending_count
    if not (pending_count or (state.unselected and settings.queue_size)):
        return PrefsmithError(missing_gold_message)
    if not pending_count:
        seeds = order_for_seed_sample(state.unselected, state.list_selected_pairs(), settings.seed)
        seeds = seeds[: settings.queue_size]
        guidance = context.judge_labeller.build_guidance(seeds)
        selections = [
            Selection(example.pair.id, state.number, SEED, example.row, guidance[example.pair.id])
            for example in seeds
        ]
        with LabelStore.open(context.workspace.path) as store:
            store.start_round(state.number, selections)
        pending_count = len(seeds)
    if state.splits.gold:
        log.warning("%s", missing_gold_message)
    reason = f"There is too little gold yet, so {pending_count:,} random pairs are queued for annotators"
    return _build_pending_error(context.workspace, reason, can_skip=False)


def _build_pending_error(workspace: Workspace, reason: str, can_skip: bool) -> LabelsPending:
    return LabelsPending(
        f"{reason}. {describe_annotation_step(workspace)}"
        + (" To continue without annotators, add --no-wait." if can_skip else "")
    )
