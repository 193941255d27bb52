"""The seven stages of `curate`, in order."""

from prefsmith.annotation.status_report import Status, status
from prefsmith.curation.comparison.final_models import train_final_models
from prefsmith.curation.comparison.metrics import evaluate_models
from prefsmith.curation.comparison.report import write_report
from prefsmith.curation.comparison.run_records import import_unrecorded_run
from prefsmith.curation.context import RunContext, open_run_context
from prefsmith.curation.decisions.stage import decide_labels
from prefsmith.curation.evidence.stage import compute_evidence
from prefsmith.curation.inputs import prepare_inputs
from prefsmith.curation.job import Job
from prefsmith.curation.labelling.judge_labeller import LabelsPending
from prefsmith.curation.labelling.stage import collect_labels
from prefsmith.curation.results import CurateResult
from prefsmith.training.distributed import DistributedContext
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.run_state import update_run_state


def run_pipeline(context: RunContext) -> CurateResult:
    """Run every stage. A stage reuses its stored steps whose inputs have not changed.

    Raises:
        LabelsPending: Annotators or judges have to answer before the job can continue.
    """
    inputs = prepare_inputs(context)
    labels = collect_labels(context, inputs)
    evidence = compute_evidence(context, inputs, labels)
    decisions = decide_labels(context, inputs, labels, evidence)
    models = train_final_models(context, inputs, labels, decisions)
    metrics = evaluate_models(context, inputs, labels, decisions, models)
    return write_report(context, inputs, labels, decisions, models, metrics)


def run_job(workspace: Workspace, job: Job, distributed: DistributedContext) -> CurateResult | Status:
    """Run `job` in `workspace`. Return its result, or the workspace's status if it has to wait for labels."""
    with open_run_context(workspace, job, distributed) as context:
        import_unrecorded_run(workspace)
        try:
            return run_pipeline(context)
        except LabelsPending as pending:
            verify_note = (
                " --verify needs the decisions, so give it again then." if job.settings.verify else ""
            )
            update_run_state(workspace, next_step=f"{pending}{verify_note}")
            return status(workspace.path)
