"""Stage 2 of `curate`: split the inputs, and collect labels from annotators and judges."""

from prefsmith.core.progress import log
from prefsmith.curation.context import RunContext
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.labelling.active_learning import run_labelling_rounds
from prefsmith.curation.labelling.splits import build_splits, save_splits
from prefsmith.curation.labelling.types import CollectedLabels
from prefsmith.curation.verifier_sample import record_verifier_labels
from prefsmith.workspace.label_store import LabelStore
from prefsmith.workspace.run_state import update_run_state
from prefsmith.workspace.verification_store import VerificationStore


def collect_labels(context: RunContext, inputs: PreparedInputs) -> CollectedLabels:
    """Split the inputs and run the labelling rounds, if the job has any.

    The job is stored only after its inputs have passed the checks in `build_splits`.

    Raises:
        LabelsPending: Annotators or judges have to answer first.
    """
    workspace, job = context.workspace, context.job
    if job.settings.verify == 0:
        with LabelStore.open(workspace.path) as store:
            VerificationStore(store).release_verifications()
    splits = build_splits(context, inputs)
    save_splits(workspace, inputs, splits)
    workspace.save_job(job.model_dump(mode="json", exclude={"settings": {"verify"}}))
    record_verifier_labels(context, inputs, splits)
    pool_count = int(splits.exclusions.is_included.sum())
    update_run_state(
        workspace,
        finished=False,
        next_step=None,
        pool_pairs=pool_count,
        imported_pairs=len({example.pair.id for example in inputs.imported_examples["gold"]}),
        last_label=splits.last_label_number,
    )
    log.info(
        "Pairs: %d in the pool, %d gold, %d to test on", pool_count, len(splits.human_gold), len(splits.test)
    )
    max_rounds = job.get_max_rounds(splits.has_rounds)
    if max_rounds or splits.has_rounds:
        labels = run_labelling_rounds(context, inputs, splits, max_rounds)
    else:
        labels = CollectedLabels(splits, context.judge_labeller.label_selected_pairs(splits, [], []))
    return labels
