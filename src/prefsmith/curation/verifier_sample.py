"""The sample of verifier labels that replaces gold and the test split in a job without human gold."""

from collections.abc import Iterable

import numpy as np

from prefsmith.core.progress import log
from prefsmith.curation.context import RunContext
from prefsmith.curation.examples import FoldExample, remove_tie_labels
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.job import Job
from prefsmith.curation.labelling.types import DataSplits
from prefsmith.curation.pool.row_metadata import compute_membership_mask, compute_sort_keys, to_hash_array
from prefsmith.workspace.label_store import LabelStore
from prefsmith.workspace.run_state import update_run_state
from prefsmith.workspace.verifier_summary import VerifierSummary

_MAX_PAIR_COUNT, _MAX_PROMPT_COUNT = 2000, 1000
# With this many answers, human labels can fill both gold and the test split.
_MIN_ANSWER_COUNT = 40


def needs_verifier_sample(job: Job, answer_count: int) -> bool:
    """Whether the job has --verifier, has no human gold, and does not wait for any."""
    # Judges are weighted on gold, and must not receive verifier-labelled pairs.
    has_other_labels = job.gold or job.settings.judge or answer_count >= _MIN_ANSWER_COUNT
    return bool(job.settings.verifier) and not has_other_labels and not job.get_max_rounds(has_rounds=False)


def sample_verifier_labels(
    inputs: PreparedInputs, answered_ids: Iterable[str], seed: int
) -> list[FoldExample]:
    """Return random decided pairs with their label and no fold, on as many prompts as possible."""
    pool, signs = inputs.pool, inputs.verifier_labels.signs
    is_candidate = (signs != 0) & ~compute_membership_mask(pool.metadata["id"], to_hash_array(answered_ids))
    prompts = np.unique(pool.metadata["prompt"][is_candidate])
    prompts = np.sort(prompts[np.argsort(compute_sort_keys(prompts, seed))[:_MAX_PROMPT_COUNT]])
    if not len(prompts):
        return []
    row_indices = pool.sample_rows_per_group(
        is_candidate & compute_membership_mask(pool.metadata["prompt"], prompts),
        np.searchsorted(prompts, pool.metadata["prompt"]),
        _MAX_PAIR_COUNT // len(prompts),
        seed,
    )
    rows = remove_tie_labels(pool.load_rows(row_indices))
    winners = {
        row.pair.id: row.pair.hashes[1 if sign > 0 else 2]
        for row, sign in zip(rows, signs[row_indices].tolist(), strict=True)
    }
    examples = inputs.example_loader.tokenize_rows(rows, lambda _: None, keep_unlabelled=True)
    return [example.with_winner(winners[example.pair.id]) for example in examples]


def describe_small_sample(splits: DataSplits, job: Job, min_pair_count: int) -> str:
    examples = [*splits.gold, *([] if job.test else splits.test)]
    return (
        f"The verifier labelled too few pairs to train and test on: {len(examples)}, on "
        f"{len({example.prompt for example in examples})} prompts. A pair needs one correct and one "
        f"incorrect response. It takes {min_pair_count} outside the test split, on {job.settings.folds} or "
        "more prompts. Add prompts or responses, check --reference, or give --gold FILE."
    )


def record_verifier_labels(context: RunContext, inputs: PreparedInputs, splits: DataSplits) -> None:
    """Store the verifier's counts, and remove the pairs that it decides from the annotators' queue."""
    summary, signs = None, inputs.verifier_labels.signs
    if context.verifier:
        with LabelStore.open(context.workspace.path) as store:
            pending_ids = store.list_pending_ids()
            row_indices = inputs.pool.find_indices(to_hash_array(pending_ids)).tolist()
            store.cancel_round_selections(
                pair_id
                for pair_id, index in zip(pending_ids, row_indices, strict=True)
                if index >= 0 and signs[index]
            )
        summary = VerifierSummary(
            name=context.verifier.name,
            labelled=int(np.count_nonzero(signs)),
            overruled=int(np.count_nonzero((signs < 0) & inputs.has_label)),
            undecided=inputs.verifier_labels.undecided_counts,
            sample_pairs=len(splits.gold) - len(splits.human_gold),
            labels_test_split=bool(splits.verifier_sample_ids) and not context.job.test,
        )
        log.info("%s", summary.list_sentences()[0])
    update_run_state(context.workspace, verifier=summary)
