"""The terminal summaries of the commands that need no workspace."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from prefsmith.cli.terminal_text import (
    format_estimate,
    format_items,
    format_reason_counts,
    sanitize_text,
)

if TYPE_CHECKING:
    from prefsmith.cleaning.command import CleanResult
    from prefsmith.cleaning.preview import Preview
    from prefsmith.core.confidence_intervals import Estimate
    from prefsmith.curation.publishing.command import PushResult
    from prefsmith.evaluation.probing.measurement import ProbeStats
    from prefsmith.evaluation.probing.results import ProbeResult
    from prefsmith.evaluation.results import BenchmarkResult, EvalResult
    from prefsmith.generation.command import GenerateResult
    from prefsmith.inference.float32_agreement import Float32Agreement
    from prefsmith.inference.ranking import RankResult
    from prefsmith.inference.scoring import ScoreResult
    from prefsmith.inference.server.command import RewardServer
    from prefsmith.judging.command import JudgeResult
    from prefsmith.judging.ensemble import JudgeReport
    from prefsmith.judging.prompt_templates import PromptsResult
    from prefsmith.judging.response_cache import Spending
    from prefsmith.training.run_metadata import TrainResult


def format_clean_result(result: CleanResult | Preview) -> str:
    from prefsmith.cleaning.preview import Preview

    if isinstance(result, Preview):
        return str(result)
    profile = result.profile
    win_rates = {"longer": profile.longer_wins, "more formatted": profile.more_formatted_wins}
    statistics = {
        "Sources": {name: f"{source.pairs:,}" for name, source in profile.sources.items()},
        "Languages": {code: f"{percent:.1f}%" for code, percent in profile.languages.items()},
        "Win rates": {name: f"{percent:.1f}%" for name, percent in win_rates.items() if percent is not None},
        "Unpaired feedback": {name: f"{count:,}" for name, count in profile.ratings.items()},
        "Personal data found": {kind: f"{count:,}" for kind, count in profile.personal_data.items()},
    }
    output_paths = {
        "Dropped rows": result.dropped_file,
        "Card": result.card,
        f"Test pairs ({result.test_pairs:,})": result.test_output,
        "Pairs": result.output,
    }
    lines = [f"Read {result.read:,}, kept {result.kept:,}, dropped {format_reason_counts(result.dropped)}."]
    lines += [f"{title}: {format_items(values)}." for title, values in statistics.items() if values]
    lines += [f"{title}: {path}" for title, path in output_paths.items() if path]
    return "\n".join(lines)


def format_score_result(result: ScoreResult) -> str:
    row_counts = _format_row_counts(result.pairs - result.unpaired_rows, result.unpaired_rows)
    lines = [
        f"Wrote {row_counts}, scored in {result.score_seconds:.1f} s in {result.dtype}. "
        f"Without scores: {format_reason_counts(result.unscored)}."
    ]
    if result.accuracy is not None:
        lines.append(f"The chosen response scores higher in {result.accuracy:.1f}% of the pairs.")
    if result.auc is not None:
        lines.append(f"AUC on the unpaired rows: {result.auc:.1f}%.")
    if result.trained_on:
        lines.append(
            f"{result.trained_on:,} pairs overlap the model's training pairs, and are excluded from accuracy."
        )
    return "\n".join([*lines, *_format_agreement(result.float32_agreement), f"Scores: {result.output}"])


def _format_row_counts(pair_count: int, unpaired_count: int) -> str:
    parts = [f"{pair_count:,} pairs"] if pair_count or not unpaired_count else []
    return " and ".join([*parts, f"{unpaired_count:,} unpaired rows"] if unpaired_count else parts)


def _format_agreement(agreement: Float32Agreement | None) -> Iterator[str]:
    if agreement:
        correlation = "" if agreement.correlation is None else f", correlation {agreement.correlation:.4f}"
        yield (
            f"int8 against float32, on a sample of {agreement.rows:,} rows: "
            f"{agreement.changed_decisions:,} of {agreement.decisions:,} decisions changed{correlation}, "
            f"reward error {agreement.reward_error:.2g}."
        )


def format_rank_result(result: RankResult) -> str:
    lines = [
        f"Scored {result.responses:,} responses to {result.prompts:,} prompts "
        f"in {result.score_seconds:.1f} s. Without scores: {format_reason_counts(result.unscored)}."
    ]
    lines += _format_agreement(result.float32_agreement)
    if result.pairs_output:
        lines.append(f"Pairs ({result.pairs:,}): {result.pairs_output}")
    return "\n".join([*lines, f"Ranking: {result.output}"])


def format_eval_result(result: EvalResult) -> str:
    lines = [sanitize_text(reason, 400) for reason in result.left_out.values()]
    for model_name, evaluation in result.contenders.items():
        lines.append(sanitize_text(model_name, 200))
        lines += format_benchmark_lines(evaluation.benchmarks, evaluation.gain)
        lines += [f"  {line}" for line in _format_agreement(result.float32_agreement.get(model_name))]
        if evaluation.average is not None:
            lines.append(f"  Mean: {evaluation.average:.2f}; as in the paper: {evaluation.paper_average:.2f}")
    return "\n".join([*lines, f"Scores are in percent, with 95% intervals. Report: {result.report}"])


def format_benchmark_lines(
    results: dict[str, BenchmarkResult], gains: dict[str, Estimate], baseline_name: str = "the first model"
) -> Iterator[str]:
    for name, result in results.items():
        line = f"  {sanitize_text(name):<16}{result.score:6.2f}  ({result.low:.1f} to {result.high:.1f})"
        if result.metric == "auc":
            line += f"  AUC on {result.rows:,} unpaired rows"
        if result.partial:
            line += "  PARTIAL"
        if gain := gains.get(name):
            line += f"  {gain.value:+.1f} over {baseline_name} ({gain.low:+.1f} to {gain.high:+.1f})"
        yield line
        if subset_scores := {subset: f"{score.value:.1f}" for subset, score in result.parts.items()}:
            yield f"      {format_items(subset_scores, max_count=7)}"
        if result.paper_score != result.score:
            yield f"      As Skywork-Reward-V2 aggregates it: {result.paper_score:.2f}"
        if result.partial:
            yield f"      Not the official figure: {sanitize_text('; '.join(result.missing), 400)}"


def format_probe_result(result: ProbeResult) -> str:
    rows = result.probes | ({"search": result.search} if result.search else {})
    lines = [
        f"Accuracy on {result.pairs:,} unedited pairs: {format_estimate(result.accuracy)}. "
        f"Left out: {format_reason_counts(result.dropped)}.",
        f"  {'Probe':<16}{'Reward shift':<26}Flip rate",
        *(f"  {sanitize_text(name):<15} {_format_probe_stats(stats)}" for name, stats in rows.items()),
        f"Shifts are in units of the reward spread, {result.reward_spread:.3g}. Intervals are 95%.",
    ]
    if result.search:
        step_names = ", ".join(step["probe"] for step in result.search.steps)
        lines.append(f"The search combined: {sanitize_text(step_names, 400)}.")
    if result.failed:
        names = sanitize_text(", ".join(result.failed), 400)
        lines.append(
            f"Failed: {names}. Before RL, train with --debias. If you did, add the report's worst edits to "
            "its --probes."
        )
    if result.unmeasured:
        names = sanitize_text(", ".join(result.unmeasured), 400)
        lines.append(f"Not measured: {names}. Give more or shorter pairs, or use --skip-probe.")
    return "\n".join([*lines, f"Report: {result.report}"])


def _format_probe_stats(stats: ProbeStats) -> str:
    note = f" ({stats.unscored:,} edits without a reward)" if stats.unscored else ""
    if not (stats.reward_shift and stats.flip_rate):
        return f"too few pairs{note}"
    shift, rate = stats.reward_shift, stats.flip_rate
    shift_text = f"{shift.value:+.2f} ({shift.low:+.2f} to {shift.high:+.2f})"
    rate_text = f"{rate.value:4.1f}% ({rate.low:.1f} to {rate.high:.1f})"
    return f"{shift_text:<25} {rate_text:<23} {'passed' if stats.passed else 'FAILED'}{note}"


def _format_slices[Subset](
    slices: dict[str, dict[str, Subset]], get_estimate: Callable[[Subset], Estimate]
) -> Iterator[str]:
    """Yield a line for each attribute that has more than one subset."""
    for attribute, subsets in slices.items():
        if len(subsets) > 1:
            percentages = {name: f"{get_estimate(subset).value:.1f}%" for name, subset in subsets.items()}
            yield f"  By {attribute}: {format_items(percentages)}"


def format_train_result(result: TrainResult) -> str:
    row_counts = _format_row_counts(result.pairs, result.unpaired_rows)
    lines = [
        f"Trained on {row_counts} in {result.train_seconds:.1f} s. "
        f"Dropped: {format_reason_counts(result.dropped)}."
    ]
    if result.counterfactual_pairs:
        lines.append(f"--debias added {result.counterfactual_pairs:,} pairs of edited responses.")
    if accuracy := result.validation_accuracy:
        lines.append(
            f"Accuracy on {result.validation_pairs:,} validation pairs: {format_estimate(accuracy)}."
        )
    lines += _format_slices(result.validation_slices, lambda subset: subset.accuracy)
    if auc := result.validation_auc:
        lines.append(
            f"AUC on {result.validation_unpaired_rows:,} unpaired validation rows: {format_estimate(auc)}."
        )
    lines += _format_slices(result.validation_auc_slices, lambda subset: subset.auc)
    lines.append(f"Reloaded in stock transformers, rewards differ by at most {result.export_difference:.0e}.")
    if result.benchmarks:
        lines.append(f"Benchmarks ({result.benchmark_report}):")
        lines += format_benchmark_lines(result.benchmarks, gains={})
    return "\n".join([*lines, f"Model: {result.output}"])


def format_generate_result(result: GenerateResult) -> str:
    if not result.replies:
        return f"{result.prompts:,} prompts would need {result.estimate}, minus any stored samples."
    if result.kept_output and result.prompts:
        return (
            f"Unfinished, with {result.responses:,} responses to {result.prompts:,} prompts. "
            f"{result.kept_output} has more from an earlier run, so it was not replaced.\n"
            f"{result.next_step}\n"
            f"To write the responses so far, give another -o and --replies {result.replies}"
        )
    if not result.output:
        return f"No prompt has a response yet. {result.next_step}"
    lines = [
        f"Wrote {result.responses:,} responses to {result.prompts:,} prompts "
        f"in {result.generate_seconds:.1f} s. Identical samples merged: {result.merged:,}."
    ]
    if result.cut_off:
        lines.append(
            f"Cut off: {result.cut_off:,} responses. A higher --max-reply-tokens samples only those again."
        )
    if result.single_response_prompts:
        lines.append(f"With a single response, and so no pair: {result.single_response_prompts:,} prompts.")
    counts = {"Samples without a response": result.missing, "Verified responses": result.verified}
    lines += [f"{title}: {format_reason_counts(values)}." for title, values in counts.items() if values]
    if result.dropped:
        lines.append(f"Dropped rows: {format_reason_counts(result.dropped)}, in {result.dropped_file}")
    lines += format_judge_lines([], result.spent, unit="samples")
    lines.append(f"Responses: {result.output}")
    if result.next_step:
        lines.append(f"Unfinished. {result.next_step}")
    return "\n".join(lines)


def format_judge_result(result: JudgeResult) -> str:
    if not result.output:
        return f"{result.pairs:,} pairs would need {result.estimate}, minus any cached responses."
    verdicts = result.verdicts
    lines = [
        f"Judged {result.pairs:,} pairs in {result.judge_seconds:.1f} s: {verdicts['chosen']:,} chosen, "
        f"{verdicts['rejected']:,} rejected. Abstained: {format_reason_counts(result.abstained)}."
    ]
    if result.agreement is not None:
        lines.append(f"{result.agreement:.1f}% of the verdicts agree with the data's labels.")
    if result.verifier:
        lines.append(f"Checked by the verifier: {format_reason_counts(result.verifier)}.")
    lines += format_judge_lines(result.judges, result.spent)
    lines.append(f"{result.written:,} labelled pairs: {result.output}")
    if result.dropped_file:
        lines.append(f"Left out: {result.dropped_file}")
    if result.next_step:
        lines.append(f"Unfinished. {result.next_step}")
    return "\n".join(lines)


def format_judge_lines(
    reports: list[JudgeReport], spending_by_name: dict[str, Spending], unit: str = "calls"
) -> Iterator[str]:
    report_by_name = {report.name: report for report in reports}
    for name in report_by_name | spending_by_name:
        heading = sanitize_text(name, 200)
        if spending := spending_by_name.get(name):
            token_count = spending.tokens_in + spending.tokens_out
            heading += f": {spending.calls:,} {unit}, {token_count:,} tokens, ${spending.cost:,.2f}"
        yield heading
        if not (report := report_by_name.get(name)):
            continue
        if report.gold_pairs:
            accuracy = f"accuracy {format_estimate(report.accuracy)}" if report.accuracy else "no verdict"
            yield f"  Weight {report.weight:.2f}. On {report.gold_pairs} gold pairs: {accuracy}."
            yield f"  Abstained: {format_reason_counts(report.abstained or {})}."
        if report.picks_first is not None:
            line = f"  Prefers the first response in {report.picks_first:.0f}%"
            if report.picks_longer is not None:
                line += f", and the longer in {report.picks_longer:.0f}%"
                line += f" (gold: {report.gold_picks_longer:.0f}%)"
            yield f"{line}."


def format_prompts_result(result: PromptsResult) -> str:
    return f"Wrote {len(result.written)} prompt templates. Edit them, and pass --prompts {result.folder}"


def format_push_result(result: PushResult) -> str:
    return (
        f"Uploaded {len(result.files):,} files to {result.url} ({'private' if result.private else 'public'})."
    )


def format_serve_result(result: RewardServer) -> str:
    sources = " + ".join(filter(None, [result.model, *result.judges]))
    limits = f", in {result.dtype}, up to {result.max_tokens:,} tokens" if result.model else ""
    key_notice = "Clients need the API key. " if result.needs_key else ""
    return (
        f"Serving {sources} at {result.url}{limits}.\n"
        f"{key_notice}The routes are listed at {result.url}/docs. Stop with Ctrl-C."
    )
