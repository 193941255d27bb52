"""Splitting the inputs into pool, gold and test by prompt."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress

import numpy as np
from numpy.typing import NDArray

from prefsmith.annotation.spreadsheets.command import ensure_queue_sheet
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.data import SplitBy
from prefsmith.curation.context import RunContext
from prefsmith.curation.examples import FoldExample
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.job import Job
from prefsmith.curation.labelling.overlap import (
    CONTAINS_TEST_PROMPT,
    TEST_PROMPT,
    TEST_RESPONSES,
    OverlapIndex,
    PoolCopy,
)
from prefsmith.curation.labelling.types import DataSplits
from prefsmith.curation.pool.exclusions import NO_WINNER_DETAIL, RowExclusions, format_reason_counts
from prefsmith.curation.pool.folds import Folds
from prefsmith.curation.pool.pool import Pool
from prefsmith.curation.pool.row_metadata import build_row_metadata, compute_membership_mask, to_hash_array
from prefsmith.curation.pool.shard_tasks import ContainmentTask
from prefsmith.curation.verifier_labels import VERIFIER_NOTE
from prefsmith.curation.verifier_sample import (
    describe_small_sample,
    needs_verifier_sample,
    sample_verifier_labels,
)
from prefsmith.data.dropped import Dropped
from prefsmith.data.splitting import compute_prompt_key, get_split_text
from prefsmith.data.text.containment import ContainmentIndex
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.label_store import IMPORTED, OVERRULED, SEED, LabelStore, Selection
from prefsmith.workspace.run_state import RESUME_COMMAND, WORKSPACE_PLACEHOLDER, format_next_step
from prefsmith.workspace.verification_store import VerificationStore
from prefsmith.workspace.votes import TIE, UNDECIDED, Label

MIN_GOLD_PAIRS = 20
# Selecting a checkpoint for one fold needs two other folds: one to train on and one to validate on.
_MIN_GOLD_FOLDS = 3
_TEST_OVERLAP_NOTES = {
    TEST_PROMPT: ("test_prompt", "its prompt, or a near duplicate, is in the test split"),
    TEST_RESPONSES: ("test_responses", "its two responses are near duplicates of a test pair's"),
    CONTAINS_TEST_PROMPT: ("test_prompt", "one of its user turns contains a prompt of the test split"),
}


def build_splits(
    context: RunContext, inputs: PreparedInputs, previous: DataSplits | None = None
) -> DataSplits:
    """Split the inputs, using every stored label except a verification's. This stores no label and no fold.

    Args:
        previous: Earlier splits of the same inputs, whose near-duplicate index is reused if it is current.

    Raises:
        PrefsmithError: Too few gold, test or pool pairs remain, and no labelling round could change that.
    """
    job, settings, pool = context.job, context.job.settings, inputs.pool
    with LabelStore.open(context.workspace.path) as store:
        last_label_number, outcomes = store.get_last_label_number(), store.get_outcomes()
        withheld_ids = _list_verifying_ids(VerificationStore(store), job, pool)
        outcomes = {pair_id: winner for pair_id, winner in outcomes.items() if pair_id not in withheld_ids}
        selections = store.list_selections()
        summaries = {summary.pair_id: summary for summary in store.list_selection_summaries()}
        answered, dropped_answers = _load_answered_examples(context, inputs, selections, outcomes)
        uses_verifier_sample = needs_verifier_sample(job, len(answered))
        sample = sample_verifier_labels(inputs, outcomes, settings.seed) if uses_verifier_sample else []
        has_rounds = bool(store.list_rounds()) and not uses_verifier_sample
        overlap_index = _build_overlap_index(context, inputs, answered, previous)
        get_group_key = overlap_index.groups.get_group_key
        prompts = _select_assignable_prompts(inputs, answered, selections, get_group_key, settings.split_by)
        prompts |= {example.prompt for example in sample}
        assignments = store.plan_folds(
            prompts, get_group_key, settings.folds, settings.test_share, settings.seed
        )
    group_folds = {get_group_key(prompt): fold for prompt, (fold, _) in sorted(assignments.items())}
    folds = Folds(settings.folds, group_folds, overlap_index.groups)

    labelled = [*inputs.imported_examples["gold"], *answered, *sample]
    sample_ids = frozenset(example.pair.id for example in sample)
    if job.test:
        test = inputs.imported_examples["test"]
        test_prompts = {example.prompt for example in test}
    else:
        test_prompts = {prompt for prompt, (_, is_test) in assignments.items() if is_test}
        test = [example for example in labelled if example.prompt in test_prompts]
        labelled = [example for example in labelled if example.prompt not in test_prompts]
    pool_codes, labelled_codes = overlap_index.match_test(
        to_hash_array(test_prompts),
        [example.pair for example in test],
        [example.pair for example in labelled],
    )
    pool_codes[compute_membership_mask(pool.metadata["prompt"], to_hash_array(test_prompts))] = TEST_PROMPT
    containment_masks = _match_contained_prompts(inputs, test, labelled, settings.split_by)
    for codes, is_match in zip((pool_codes, labelled_codes), containment_masks, strict=True):
        codes[is_match & (codes != TEST_PROMPT)] = CONTAINS_TEST_PROMPT
    gold, dropped_gold = [], [*inputs.dropped_rows["gold"], *dropped_answers]
    for example, code in zip(labelled, labelled_codes.tolist(), strict=True):
        if not code:
            gold.append(example.assign_fold(folds))
        elif example.pair.id not in sample_ids:
            dropped_gold.append(example.row.to_dropped(*_TEST_OVERLAP_NOTES[code]))

    exclusions = pool.exclusions.copy()
    for code, note in _TEST_OVERLAP_NOTES.items():
        exclusions.exclude_rows(pool_codes == code, *note)
    human_gold = [example for example in gold if example.pair.id not in sample_ids]
    audited_copies, all_copies = _find_gold_copies(pool, overlap_index, human_gold, settings.split_by)
    gold_in_pool = _exclude_gold_copies(exclusions, all_copies, inputs.has_label)
    _exclude_annotated_rows(exclusions, pool, outcomes, dropped_gold)
    if settings.verifier:
        is_decided = inputs.verifier_labels.signs != 0
        is_decided &= ~compute_membership_mask(pool.metadata["id"], to_hash_array(withheld_ids))
        exclusions.exclude_rows(is_decided, *VERIFIER_NOTE)
        # The audit has to represent the rows that remain.
        audited_copies = {key: copy for key, copy in audited_copies.items() if not is_decided[copy.row_index]}
    splits = DataSplits(
        exclusions=exclusions,
        folds=folds,
        gold=gold,
        test=[example.assign_fold(folds) for example in test],
        dropped_rows={"gold": dropped_gold, "test": inputs.dropped_rows["test"]},
        gold_in_pool=gold_in_pool,
        selections=summaries,
        pool_copies=audited_copies,
        overlaps_test=pool_codes > 0,
        overlap_index=overlap_index,
        prompt_assignments=assignments,
        last_label_number=last_label_number,
        has_rounds=has_rounds,
        verifier_sample_ids=sample_ids,
    )
    _check_splits(context, inputs, splits)
    return splits


def save_splits(workspace: Workspace, inputs: PreparedInputs, splits: DataSplits) -> None:
    """Store the imported gold labels and the prompts' folds, which freezes the test prompts."""
    pairs = (example.pair for example in inputs.imported_examples["gold"])
    with LabelStore.open(workspace.path) as store:
        store.record_labels(Label(pair.id, pair.winner, "gold", pair.source, IMPORTED) for pair in pairs)
        # If a verifier sample froze its test prompts, no human label could reach the test split later.
        if not splits.verifier_sample_ids:
            store.save_folds(splits.prompt_assignments)


def describe_missing_gold(splits: DataSplits, job: Job) -> str | None:
    """Return an error message if `splits` has too few gold or test pairs to continue, and otherwise None."""
    dropped_notes = {
        role: _format_dropped_note(Counter(row.reason for row in rows))
        for role, rows in splits.dropped_rows.items()
    }
    if job.test and not splits.test:
        return f"No pair of {job.test[0]} is left to test on{dropped_notes['test']}. Give --test other pairs."
    fold_count = len({example.fold for example in splits.gold})
    is_too_small = len(splits.gold) < MIN_GOLD_PAIRS or fold_count < _MIN_GOLD_FOLDS
    if (is_too_small or not splits.test) and needs_verifier_sample(job, len(splits.human_gold)):
        return describe_small_sample(splits, job, MIN_GOLD_PAIRS)
    if not job.gold and not splits.gold:
        advice = (
            " The verifier's labels suffice without --judge and --rounds." if job.settings.verifier else ""
        )
        is_missing_by_flag = {
            "--wait": not job.settings.wait,
            "--rounds 8": not job.get_max_rounds(splits.has_rounds),
            "--queue-size 100": not job.settings.queue_size,
        }
        flags = " ".join(compress(is_missing_by_flag, is_missing_by_flag.values()))
        alternative = f", or have annotators label first: {flags}" if flags else ""
        return f"There is no gold yet. Give --gold FILE{alternative}.{advice}"
    if is_too_small:
        return (
            f"{job.gold[0] if job.gold else 'The workspace'} has too few gold pairs: "
            f"{len(splits.gold)} outside the test split, on "
            f"{len({example.prompt for example in splits.gold})} prompts{dropped_notes['gold']}. "
            f"Give at least {MIN_GOLD_PAIRS}, on {job.settings.folds} or more prompts; "
            "a few hundred work well."
        )
    if not splits.test:
        return "No test pair is left. Give more gold prompts, or pairs with --test."
    return None


def describe_annotation_step(workspace: Workspace) -> str:
    """Return how to label the queued pairs and resume, with `WORKSPACE_PLACEHOLDER` for the path."""
    sheet = ensure_queue_sheet(workspace.path)
    return (
        f"Label them with `prefsmith annotate {WORKSPACE_PLACEHOLDER}`, or fill in the winner "
        f"column of {WORKSPACE_PLACEHOLDER}/{sheet} and save it. Then run `{RESUME_COMMAND}`."
    )


def _list_verifying_ids(store: VerificationStore, job: Job, pool: Pool) -> set[str]:
    """Return the pool pairs whose answers verify frozen decisions, and must not inform the evidence."""
    number = store.find_verification(job.verification_key)
    pair_ids = [draw.pair_id for draw in store.list_draws(number)] if number else []
    return set(compress(pair_ids, pool.find_indices(to_hash_array(pair_ids)) >= 0))


def _load_answered_examples(
    context: RunContext, inputs: PreparedInputs, selections: list[Selection], outcomes: dict[str, str]
) -> tuple[list[FoldExample], list[Dropped]]:
    """Return the queued pairs to which annotators gave a winner, and those that are unusable as gold."""
    imported_ids = {example.pair.id for example in inputs.imported_examples["gold"]}
    rows = {
        selection.pair_id: selection.queued
        for selection in selections
        if selection.queued
        and outcomes.get(selection.pair_id, TIE) not in (TIE, UNDECIDED)
        and selection.pair_id not in imported_ids
    }
    # An overruled pair is stored without its tools and extra columns, so the pool's row replaces it.
    overruled_ids = {selection.pair_id for selection in selections if selection.sampling == OVERRULED}
    row_indices = inputs.pool.find_indices(to_hash_array(overruled_ids & rows.keys()))
    rows |= {row.pair.id: row for row in inputs.pool.load_rows(row_indices[row_indices >= 0])}
    dropped_rows: list[Dropped] = []
    clean_rows = context.benchmarks.drop_contaminated_rows(rows.values(), dropped_rows.append)
    examples = inputs.example_loader.tokenize_rows(clean_rows, dropped_rows.append, keep_unlabelled=True)
    return [example.with_winner(outcomes[example.pair.id]) for example in examples], dropped_rows


def _build_overlap_index(
    context: RunContext, inputs: PreparedInputs, answered: Sequence[FoldExample], previous: DataSplits | None
) -> OverlapIndex:
    pool = inputs.pool
    row_indices = pool.find_indices(to_hash_array(example.pair.id for example in answered))
    is_in_pool = (row_indices >= 0) & pool.exclusions.is_included[row_indices]
    examples = chain(*inputs.imported_examples.values(), compress(answered, ~is_in_pool))
    extra_pairs = [example.pair for example in examples]
    if previous and previous.overlap_index.extra_pairs == extra_pairs:
        return previous.overlap_index
    return OverlapIndex(
        context.workspace.path, pool, pool.metadata["prompt"], extra_pairs, context.job.settings.split_by
    )


def _match_contained_prompts(
    inputs: PreparedInputs, test: Sequence[FoldExample], labelled: Sequence[FoldExample], split_by: SplitBy
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return whether a user turn contains a prompt of `test`, for each pool row and each of `labelled`."""
    pool = inputs.pool
    index = ContainmentIndex(get_split_text(example.pair, split_by) for example in test)
    pool_matches = np.zeros(len(pool), bool)
    if test:
        task = ContainmentTask(f"containment-{index.fingerprint}", index)
        row_indices = np.flatnonzero(pool.exclusions.is_included)
        pool_matches[row_indices] = inputs.shard_cache.get_or_compute(
            task, row_indices, "Finding test prompts", pool.executor.map_tasks
        ).values
    return pool_matches, index.match_pairs(example.pair for example in labelled)


def _select_assignable_prompts(
    inputs: PreparedInputs,
    answered: Sequence[FoldExample],
    selections: list[Selection],
    get_group_key: Callable[[str], str],
    split_by: SplitBy,
) -> set[str]:
    """Return the prompts that may become test prompts: those of imported gold and of the random seed sample.

    A prompt that a later round selected is excluded. It is atypical, and has influenced judges and models.
    """
    seed_ids = {selection.pair_id for selection in selections if selection.sampling == SEED}
    selected_groups = {
        get_group_key(compute_prompt_key(selection.queued.pair, split_by))
        for selection in selections
        if selection.queued and selection.sampling != SEED
    }
    seeds = (example for example in answered if example.pair.id in seed_ids)
    prompts = {example.prompt for example in chain(inputs.imported_examples["gold"], seeds)}
    return {prompt for prompt in prompts if get_group_key(prompt) not in selected_groups}


def _find_gold_copies(
    pool: Pool, overlap_index: OverlapIndex, gold: Sequence[FoldExample], split_by: SplitBy
) -> tuple[dict[str, PoolCopy], list[PoolCopy]]:
    """Return the pool row that each gold pair audits, by pair id, and all of gold's exact and near copies."""
    pairs = [example.pair for example in gold]
    metadata = build_row_metadata(pairs, split_by)
    row_indices = pool.find_indices(metadata["id"])
    disagreements = pool.metadata["winner"][row_indices] != metadata["winner"]
    audited_copies = {
        pair.id: PoolCopy(row_index, disagrees)
        for pair, row_index, disagrees in zip(
            pairs, row_indices.tolist(), disagreements.tolist(), strict=True
        )
        if row_index >= 0
    }
    copy_by_row = {copy.row_index: copy for copy in audited_copies.values()}
    for pair, near_copies in zip(pairs, overlap_index.find_near_copies(pairs), strict=True):
        other_copy_count = len(near_copies) - (pair.id not in audited_copies)
        for copy in near_copies:
            # A gold pair audits one row, and a row is audited once.
            if copy_by_row.setdefault(copy.row_index, copy) is copy:
                audited_copies.setdefault(pair.id, copy)
        if pair.id in audited_copies:
            audited_copies[pair.id] = audited_copies[pair.id]._replace(other_copy_count=other_copy_count)
    return audited_copies, list(copy_by_row.values())


def _exclude_gold_copies(
    exclusions: RowExclusions, copies: list[PoolCopy], has_label: NDArray[np.bool_]
) -> Counter[str]:
    """Add `copies` to `exclusions`. Return how many of their labels agreed and disagreed with gold."""
    counts = Counter[str]()
    for outcome, disagrees in (("agreed", False), ("disagreed", True)):
        row_indices = np.array([copy.row_index for copy in copies if copy.disagrees == disagrees], np.intp)
        row_indices = row_indices[(exclusions.codes[row_indices] == 0) & has_label[row_indices]]
        exclusions.exclude_rows(row_indices, "in_gold", f"the gold label, which {outcome}, is used")
        counts[outcome] = len(row_indices)
    exclusions.exclude_rows(
        np.array([copy.row_index for copy in copies], np.intp), "in_gold", "the gold label is used"
    )
    return counts


def _exclude_annotated_rows(
    exclusions: RowExclusions, pool: Pool, outcomes: dict[str, str], dropped_gold: list[Dropped]
) -> None:
    """Add to `exclusions` the pool rows that have a human label but are not in gold."""

    def exclude_ids(pair_ids: Iterable[str], reason: str, detail: str) -> None:
        exclusions.exclude_rows(
            compute_membership_mask(pool.metadata["id"], to_hash_array(pair_ids)), reason, detail
        )

    for outcome in (TIE, UNDECIDED):
        pair_ids = [pair_id for pair_id, winner in outcomes.items() if winner == outcome]
        exclude_ids(pair_ids, outcome, NO_WINNER_DETAIL)
    # The pool's label must not replace a human label, even if the model cannot read the labelled pair.
    exclude_ids(outcomes, "in_gold", "people have labelled it")
    for reason in sorted({row.reason for row in dropped_gold} - {"unlabelled"}):
        pair_ids = [row.pair["id"] for row in dropped_gold if row.pair and row.reason == reason]
        exclude_ids(pair_ids, "in_gold", f"gold has it, and left it out: {reason}")


def _check_splits(context: RunContext, inputs: PreparedInputs, splits: DataSplits) -> None:
    job, workspace = context.job, context.workspace
    can_label = job.get_max_rounds(splits.has_rounds) > 0
    if (message := describe_missing_gold(splits, job)) and (not can_label or (job.test and not splits.test)):
        raise PrefsmithError(message)
    if message and not job.settings.wait:
        with LabelStore.open(workspace.path) as store:
            pending_count = len(store.list_pending_ids())
        if pending_count and splits.has_rounds:
            message = (
                "--no-wait needs gold to measure the judges and the model, and there is too little. "
                f"{pending_count:,} pairs are queued for annotators. "
                + format_next_step(describe_annotation_step(workspace), workspace.path)
            )
        raise PrefsmithError(message)
    if splits.has_rounds or inputs.verifier_labels.signs.any():
        return
    is_included = splits.exclusions.is_included
    prompts = inputs.pool.metadata["prompt"][is_included & (inputs.has_label | can_label)]
    if np.count_nonzero(np.bincount(splits.folds.get_folds(prompts))) >= 2:
        return
    advice = "Give a pool with more prompts, besides those of the test split"
    if unlabelled_count := int(is_included.sum()) - len(prompts):
        advice = "Give --rounds above 0 to have pairs labelled, or name the labels: --columns winner=NAME"
    prompt_count = len(np.unique(splits.folds.groups.get_group_keys(prompts)))
    dropped_note = _format_dropped_note(
        splits.exclusions.count_reasons() + Counter(unlabelled=unlabelled_count)
    )
    raise PrefsmithError(
        f"{job.pool[0]} has too few pairs to curate: {len(prompts)}, on {prompt_count} prompts"
        f"{dropped_note}. {advice}."
    )


def _format_dropped_note(reason_counts: Counter[str]) -> str:
    return f" (excluded: {format_reason_counts(reason_counts)})" if reason_counts else ""
