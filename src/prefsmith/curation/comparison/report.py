"""Stage 7 of `curate`: assemble the result, and write `results.json` and `report.html`."""

from collections import Counter
from dataclasses import replace
from itertools import chain

from pydantic_core import to_json

from prefsmith.annotation.status_report import Status, status
from prefsmith.curation.comparison.advice import format_round_command, list_decision_notes
from prefsmith.curation.comparison.final_models import FinalModels
from prefsmith.curation.comparison.html_report import load_examples, render_report
from prefsmith.curation.comparison.metrics import TestMetrics
from prefsmith.curation.comparison.run_history import record_run
from prefsmith.curation.context import RunContext
from prefsmith.curation.decisions.stage import DecisionResult
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.labelling.types import CollectedLabels
from prefsmith.curation.results import CurateResult, PoolCounts
from prefsmith.data.dropped import to_json_line
from prefsmith.workspace.run_state import (
    RESUME_COMMAND,
    WORKSPACE_PLACEHOLDER,
    format_next_step,
    update_run_state,
)


def write_report(
    context: RunContext,
    inputs: PreparedInputs,
    labels: CollectedLabels,
    decisions: DecisionResult,
    models: FinalModels,
    metrics: TestMetrics,
) -> CurateResult:
    """Write the result files, delete the caches that this run superseded, and mark the job as finished."""
    workspace, job, splits = context.workspace, context.job, labels.splits
    counts = PoolCounts.from_decisions(decisions.decisions, decisions.evidence.exclusions)
    workspace_status = status(workspace.path)
    notes = _list_notes(context, counts, decisions, workspace_status)
    next_step = " ".join([_describe_job_state(workspace_status.waiting, decisions), *notes])
    run_number, earlier_runs = record_run(
        context, inputs.pool.key, splits, counts, workspace_status.labels, metrics
    )
    result = CurateResult(
        pool=counts,
        gold_pairs=len(splits.human_gold),
        gold_dropped=dict(Counter(row.reason for row in splits.dropped_rows["gold"])),
        test_dropped=dict(Counter(row.reason for row in splits.dropped_rows["test"])),
        gold_in_pool=dict(splits.gold_in_pool),
        test=metrics.comparison,
        run=run_number,
        earlier_runs=earlier_runs,
        filters_informed=decisions.diagnostics.informed,
        findings=decisions.diagnostics,
        ablations=metrics.ablations,
        trained_on={name: model.pool_pair_count for name, model in models.models.items()},
        tune=str(job.settings.tune),
        chosen_settings={name: model.step.result for name, model in models.models.items()},
        steps_run=workspace.steps_run,
        curated=workspace.path / "curated",
        training_set=models.training_set_directory,
        test_split=metrics.test_split_path,
        decisions=workspace.path / "decisions",
        model=workspace.path / "model",
        report=workspace.path / "report.html",
        benchmarks=metrics.benchmarks,
        probes=metrics.probes,
        status=replace(
            workspace_status,
            test_accuracy=metrics.comparison.accuracy,
            verified=decisions.diagnostics.verified,
            finished=True,
            next_step=format_next_step(next_step, workspace.path),
        ),
        finished=True,
    )
    dropped_rows = chain.from_iterable(splits.dropped_rows.values())
    workspace.write_file("gold.dropped.jsonl", b"".join(map(to_json_line, dropped_rows)))
    workspace.write_file("results.json", to_json(result, indent=2))
    examples = load_examples(result, inputs, decisions.decisions)
    page = render_report(result, decisions.decisions, examples, job, notes)
    workspace.write_file(result.report.name, page.encode())
    inputs.pool.discard_other_shards()
    inputs.shard_cache.discard_stale(("filter", "scores", "containment", "verifier"))
    update_run_state(workspace, finished=True, next_step=next_step)
    return result


def _describe_job_state(waiting_count: int, decisions: DecisionResult) -> str:
    report_path = f"{WORKSPACE_PLACEHOLDER}/report.html"
    if not waiting_count:
        return f"The job is done. Its report is {report_path}."
    subject = "1 pair waits" if waiting_count == 1 else f"{waiting_count:,} pairs wait"
    instruction = f" Use `prefsmith annotate {WORKSPACE_PLACEHOLDER}`, and then run `{RESUME_COMMAND}`."
    verified = decisions.diagnostics.verified
    # The verification's note has the instructions for its own pairs.
    if verified and waiting_count <= verified.kept.waiting_count + verified.flipped.waiting_count:
        instruction = ""
    return f"{subject} in the queue for annotators.{instruction} The report so far is {report_path}."


def _list_notes(
    context: RunContext, counts: PoolCounts, decisions: DecisionResult, workspace_status: Status
) -> list[str]:
    suspected_count = counts.dropped.get("suspected", 0)
    notes = [
        context.judge_labeller.get_next_step(),
        *list_decision_notes(decisions.diagnostics, suspected_count, workspace_status, context.job.settings),
    ]
    if unlabelled_count := counts.dropped.get("unlabelled"):
        round_command = format_round_command(workspace_status, context.job.settings, is_audit=False)
        advice = "" if workspace_status.waiting else f"; for another round, run `{round_command}`"
        notes.append(f"{unlabelled_count:,} pairs have no label{advice}.")
    max_pair_count = context.job.settings.train_pairs
    if max_pair_count and decisions.decisions.is_decided.sum() > max_pair_count:
        notes.append(
            f"Each model trained on at most {max_pair_count:,} pool pairs; to use more, raise --train-pairs."
        )
    return list(filter(None, notes))
