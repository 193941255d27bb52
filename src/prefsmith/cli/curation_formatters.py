"""The terminal summaries of the commands that work on a workspace."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prefsmith.cli.formatters import format_benchmark_lines, format_judge_lines
from prefsmith.cli.terminal_text import (
    format_estimate,
    format_gain,
    format_items,
    format_reason_counts,
    sanitize_text,
)
from prefsmith.core.display.escaping import escape_controls

if TYPE_CHECKING:
    from prefsmith.annotation.command import AnnotationServer
    from prefsmith.annotation.spreadsheets.command import LabelsResult
    from prefsmith.annotation.status_report import Status
    from prefsmith.curation.budgeting.command import Budget
    from prefsmith.curation.decisions.diagnostics import DecisionDiagnostics
    from prefsmith.curation.demo.command import DemoResult
    from prefsmith.curation.results import Comparison, CurateResult

_MAX_LISTED_AUDITS = 20
_MAX_LISTED_SOURCES = 6


def format_annotate_result(result: AnnotationServer) -> str:
    vote_count = result.waiting_for_votes
    vote_note = f", and {vote_count:,} more need another vote" if vote_count else ""
    lines = [f"{result.waiting:,} pairs are queued{vote_note}. Each link contains one person's access token."]
    lines += [f"{name}: {link}" for name, link in {"The lead": result.lead, **result.invitations}.items()]
    return "\n".join([*lines, "Stop with Ctrl-C."])


def format_labels_result(result: LabelsResult) -> str:
    summary = ""
    if result.read or result.blank:
        summary = f"Read {result.read:,} answers ({result.new:,} new) and {result.blank:,} blank rows. "
    summary += f"{result.waiting:,} pairs are queued for annotators."
    if result.output:
        summary += f"\nQueue: {result.output}"
    return summary


def format_status(status: Status) -> str:
    from prefsmith.curation.verification.messages import list_verified_figures

    lines = [*_format_labelling_lines(status), *_format_verifier_lines(status)]
    if verified_figures := list_verified_figures(status.verified):
        lines += ["Decisions in the last finished run:", *(f"  {line}" for line in verified_figures.values())]
    if status.test_accuracy:
        lines.append("Accuracy on the test split in the last finished run:")
    gold_name, width = ("verifier sample", 26) if status.has_verifier_sample else ("gold", 15)
    for name, accuracy in status.test_accuracy.items():
        lines.append(
            f"  {name.replace('_', ' ').replace('gold', gold_name):<{width}}{format_estimate(accuracy)}"
        )
    return "\n".join([*lines, "", status.next_step])


def _format_verifier_lines(status: Status) -> list[str]:
    return list(map(escape_controls, status.verifier.list_sentences())) if status.verifier else []


def _format_labelling_lines(status: Status) -> Iterator[str]:
    if status.rounds:
        yield "Round  Selected    Gold  Silver  Accuracy on gold, cross-fitted"
    for row in status.rounds:
        gain = "" if row.gain is None else f", {row.gain:+.1f} on the same pairs"
        accuracy = f"{format_estimate(row.accuracy)}{gain}" if row.accuracy else "not yet"
        yield f"{row.number:>5}{row.selected:>10,}{row.gold:>8,}{row.silver:>8,}  {accuracy}"
    counts = status.labels
    yield (
        f"Gold: {counts['imported']:,} imported, {counts['people']:,} from annotators "
        f"(besides {counts['discarded']:,} without a winner and {status.waiting:,} waiting). "
        f"Silver: {counts['silver']:,} ({counts['abstained']:,} abstentions)."
    )
    if status.disputed:
        yield (
            f"Annotators disagree on {status.disputed:,} pairs. Until the lead resolves them in "
            "`prefsmith annotate`, the majority wins and an even split discards the pair."
        )
    for source, audit in list(status.audits.items())[:_MAX_LISTED_AUDITS]:
        yield (
            f"Audit of {sanitize_text(source)}: of {audit.pairs:,} labels, "
            f"{format_estimate(audit.agreement)} were confirmed."
        )
    if len(status.audits) > _MAX_LISTED_AUDITS:
        yield f"Those are the {_MAX_LISTED_AUDITS} lowest of {len(status.audits):,} audits; --json has all."
    yield from format_judge_lines(status.judges, status.spent)


def format_curate_result(result: CurateResult | Status, *extra_lines: str) -> str:
    from prefsmith.annotation.status_report import Status

    if isinstance(result, Status):
        return format_status(result)
    pool = result.pool
    gold_row_count, dropped_counts = pool.separate_gold_rows(result.decisions.parent)
    gold_note = f"replaced by gold {gold_row_count:,}, " if gold_row_count else ""
    unselected_count = pool.dropped.get("unselected")
    unselected_note = f"not selected for labelling {unselected_count:,}, " if unselected_count else ""
    gold_line = (
        f"Gold: trained on {result.gold_pairs:,}, dropped {format_reason_counts(result.gold_dropped)}."
    )
    lines = [*_format_labelling_lines(result.status), ""] if result.status.rounds else []
    lines += [
        f"Pool: read {pool.read:,}, kept {pool.kept:,}, flipped {pool.flipped:,}, "
        f"{gold_note}{unselected_note}dropped {format_reason_counts(dropped_counts)}.",
        *_format_diagnostic_lines(result.findings),
        *([] if result.status.has_verifier_sample and not result.gold_pairs else [gold_line]),
        *_format_verifier_lines(result.status),
        *extra_lines,
        "",
        f"Accuracy on {result.test.pairs:,} held-out pairs (--tune {result.tune}):",
    ]
    lines += [*_format_comparison_lines(result.test, result.model_titles), "", *_format_history_lines(result)]
    if evaluation := result.benchmarks.get("curated"):
        lines += [
            "The curated model on benchmarks:",
            *format_benchmark_lines(
                evaluation.benchmarks, evaluation.gain, result.model_titles["raw_plus_gold"]
            ),
            "",
        ]
    if probes := result.probes.get("curated"):
        failed_names = ", ".join(name for name, stats in probes.items() if stats.passed is False)
        measured_count = sum(stats.passed is not None for stats in probes.values())
        failures = sanitize_text(failed_names, 400) or "none"
        lines += [f"Of {measured_count} measured probes, the curated model fails: {failures}.", ""]
    lines += [
        result.status.next_step,
        "",
        f"Curated pairs: {result.curated}",
        f"Training set:  {result.training_set}",
        f"Reward model:  {result.model}",
        f"Report:        {result.report}",
    ]
    return "\n".join(lines)


def _format_comparison_lines(test: Comparison, titles: dict[str, str]) -> Iterator[str]:
    rows = [(titles[name], format_estimate(accuracy)) for name, accuracy in test.accuracy.items()]
    for baseline in test.untouched:
        if baseline.accuracy:
            subset_note = f", on {baseline.pairs:,} pairs" if baseline.pairs < test.pairs else ""
            rows.append((escape_controls(baseline.title), format_estimate(baseline.accuracy) + subset_note))
    title_width = max(len(title) for title, _ in rows) + 2
    yield from (f"  {title:<{title_width}}{accuracy}" for title, accuracy in rows)
    yield from ("", test.verdict)
    for baseline in test.untouched:
        yield escape_controls(baseline.verdict)
        for name, scores in baseline.benchmarks.items():
            yield f"  The curated model's gain over it on {sanitize_text(name)}: {format_gain(scores.gain)}"
    if test.hard_label_verdict:
        yield test.hard_label_verdict


def _format_history_lines(result: CurateResult, max_run_count: int = 5) -> Iterator[str]:
    from prefsmith.curation.comparison.run_descriptions import format_test_change, list_run_differences

    if not result.earlier_runs:
        return
    rows = [(f"{result.run} (this)", result.pool, result.test.accuracy, "")]
    for run in result.earlier_runs[::-1][:max_run_count]:
        notes = filter(None, [format_gain(run.gain) if run.gain else "", format_test_change(run)])
        differences = escape_controls("; ".join(list_run_differences(run)))
        rows.append((str(run.run), run.pool, run.accuracy, f"  {'; '.join(notes)}\n{'':<12}{differences}"))
    yield f"{'Run':<10}{'Kept':>11}{'Flipped':>11}{'Curated':>9}  Gain of this run, on the same test pairs"
    for title, pool, accuracy, details in rows:
        yield f"{title:<10}{pool.kept:>11,}{pool.flipped:>11,}{accuracy['curated'].value:>8.1f}%{details}"
    if len(result.earlier_runs) > max_run_count:
        yield f"The report has all {len(result.earlier_runs):,} earlier runs."
    yield ""


def _format_diagnostic_lines(diagnostics: DecisionDiagnostics) -> Iterator[str]:
    from prefsmith.core.reports.names import abbreviate_names
    from prefsmith.curation.comparison.recommendations import list_noisy_sources
    from prefsmith.curation.verification.messages import list_precision_sentences

    estimates = diagnostics.kept_right, diagnostics.flipped_right
    yield from (f"  {sentence}" for sentence in list_precision_sentences(diagnostics.verified, *estimates))
    error_rates, audit_counts = list[str](), list[str]()
    short_names = abbreviate_names(diagnostics.sources)
    noisy_names = list_noisy_sources(diagnostics.sources)
    for name in noisy_names[:_MAX_LISTED_SOURCES]:
        title = sanitize_text(short_names[name], 200)
        if (stats := diagnostics.sources[name]).is_audit_rate:
            audit_counts.append(f"{title} {stats.audited_wrong:,} of {stats.audited:,}")
        elif stats.wrong:
            error_rates.append(f"{title} {stats.wrong.value:.0f}%")
    ending = ", ..." if len(noisy_names) > _MAX_LISTED_SOURCES else "."
    if error_rates:
        yield f"  Estimated label error rates: {', '.join(error_rates)}{ending}"
    if audit_counts:
        yield f"  Wrong labels in the audit: {', '.join(audit_counts)}{ending}"
    skipped_counts = {
        name: f"{stats.skipped:,}" for name, stats in diagnostics.evidence.items() if stats.skipped
    }
    if skipped_counts:
        yield f"  Pairs that were not scored, by signal: {format_items(skipped_counts)}."


def format_budget_result(result: Budget) -> str:
    lines = [
        f"{name:<8}{stage.pairs:>13,} pairs at {stage.price:g}{stage.cost:>14,.2f}"
        for name, stage in result.stages.items()
    ]
    if result.stages:
        lines.append(
            f"The plan costs {result.cost:,.2f} and yields about {result.curated_pairs:,} curated pairs."
        )
    return "\n".join([*lines, *result.notes])


def format_demo_result(result: DemoResult) -> str:
    return format_curate_result(
        result,
        f"Synthetic ground truth: {result.labels_right_before:.1f}% of the pool's labels were correct, "
        f"and {result.labels_right_after:.1f}% of the curated ones are.",
    )
