"""The report's summary: the model to use, the order of the sources by noise, and the next step."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from prefsmith.core.confidence_intervals import Estimate
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.comparison.advice import format_round_command, list_unaudited_sources
from prefsmith.curation.comparison.final_models import MODEL_DIRECTORIES
from prefsmith.curation.decisions.audit import MIN_SOURCE_AUDIT_PAIRS
from prefsmith.curation.decisions.diagnostics import SourceDecisionStats
from prefsmith.curation.results import Comparison, CurateResult
from prefsmith.workspace.run_state import RESUME_COMMAND, WORKSPACE_PLACEHOLDER, format_next_step

# An audit is the next step only if the unaudited sources have this fraction of the decided pairs.
_MIN_UNAUDITED_FRACTION = 0.1
# Added to a source's size, so that a few dropped pairs do not make a tiny source the noisiest.
_PRIOR_PAIR_COUNT = 10
_ANNOTATE_COMMAND = f"prefsmith annotate {WORKSPACE_PLACEHOLDER}"


@dataclass(frozen=True)
class ModelChoice:
    name: str  # A key of `MODEL_TITLES`, or the title of an untouched model.
    location: str
    accuracy: Estimate
    reason: str


@dataclass(frozen=True)
class NextStep:
    reason: str
    commands: list[str]  # Quoted for a POSIX shell, to be run in order.


def choose_model(test: Comparison, workspace_path: Path) -> ModelChoice:
    """Return the most accurate model in the verdict, unless an untouched model has to be kept."""
    name = max(("curated", "gold_only", "raw_plus_gold"), key=lambda name: test.accuracy[name].value)
    unbeaten = [
        (baseline.gain.value, baseline.title, baseline.model, baseline.accuracy)
        for baseline in test.untouched
        if baseline.gain and baseline.accuracy and baseline.outcome != "helped"
    ]
    if unbeaten:
        gain_value, title, model, accuracy = min(unbeaten)
        if name == "curated" or gain_value <= test.gain[name].value:
            return ModelChoice(title, model, accuracy, "The curated model is not significantly better.")
    if test.outcome == "helped":
        reason = "It is significantly better than both baselines."
    elif name != "curated" and test.gain[name].high < 0:
        reason = "It is significantly better than the curated model."
    else:
        rival = "the better baseline" if name == "curated" else "the curated model"
        reason = f"It scores at least as high as {rival}, but is not significantly better."
    return ModelChoice(name, str(workspace_path / MODEL_DIRECTORIES[name]), test.accuracy[name], reason)


def sort_by_noise(sources: dict[str, SourceDecisionStats]) -> dict[str, SourceDecisionStats]:
    """Sort `sources` by the lower bound of the error rate, and then by the fraction that was not kept."""

    def compute_sort_key(name: str) -> tuple[float, float]:
        source = sources[name]
        changed_fraction = (source.pairs - source.kept) / (source.pairs + _PRIOR_PAIR_COUNT)
        return source.wrong.low if source.wrong else -1, changed_fraction

    return {name: sources[name] for name in sorted(sources, key=compute_sort_key, reverse=True)}


def list_noisy_sources(sources: dict[str, SourceDecisionStats]) -> list[str]:
    """Return the names of the sources that can be ranked by noise, the noisiest first.

    Among many small audits, some have a high rate by chance. Such a source is therefore included only if its
    lower bound is above the rate in the other sources' audits.
    """
    sources = sort_by_noise(sources)
    if not any(source.wrong for source in sources.values()):
        return [name for name, source in sources.items() if source.kept < source.pairs]
    audit_count = sum(source.audited for source in sources.values())
    wrong_count = sum(source.audited_wrong for source in sources.values())

    def is_ranked(source: SourceDecisionStats) -> bool:
        if not source.wrong:
            return False
        if not 0 < source.audited < min(MIN_SOURCE_AUDIT_PAIRS, audit_count):
            return True
        return source.wrong.low > 100 * (wrong_count - source.audited_wrong) / (audit_count - source.audited)

    return [name for name, source in sources.items() if is_ranked(source)]


def choose_next_step(result: CurateResult, settings: CurateSettings, workspace_path: Path) -> NextStep:
    """Return the first that applies: use queued pairs, get missing labels, verify, or use the model."""
    if step := _choose_labelling_step(result, settings):
        return NextStep(step.reason, [format_next_step(command, workspace_path) for command in step.commands])
    choice = choose_model(result.test, workspace_path)
    if choice.name in MODEL_DIRECTORIES:
        return NextStep(
            "Serve the model to your trainer.", [f"prefsmith serve {shlex.quote(choice.location)}"]
        )
    return NextStep(
        "Review the decisions on the lead's page.", [format_next_step(_ANNOTATE_COMMAND, workspace_path)]
    )


def _choose_labelling_step(result: CurateResult, settings: CurateSettings) -> NextStep | None:
    findings, status = result.findings, result.status
    if status.waiting:
        return NextStep(
            f"Have annotators label the queued pairs ({status.waiting:,}), and then resume the job.",
            [_ANNOTATE_COMMAND, RESUME_COMMAND],
        )
    # More labels do not change frozen decisions.
    if not findings.verified:
        round_command = format_round_command(status, settings, is_audit=False)
        decided_count = sum(source.pairs for source in findings.sources.values())
        unaudited_count = sum(findings.sources[name].pairs for name in list_unaudited_sources(findings))
        can_flip = (
            findings.rule == "calibrated" and settings.flip_precision < 1 and not findings.flips_refuted
        )
        if unlabelled_count := result.pool.dropped.get("unlabelled"):
            return NextStep(
                f"{unlabelled_count:,} pairs have no label. Start another round.", [round_command]
            )
        if findings.unjudged_count:
            reason = "The filter models do no better than chance on gold. Queue more pairs for annotators."
            return NextStep(reason, [round_command])
        if can_flip and unaudited_count > _MIN_UNAUDITED_FRACTION * decided_count:
            return NextStep(
                f"{unaudited_count:,} labels cannot be flipped until an audit confirms the evidence on their "
                "source. Queue random pairs for annotators.",
                [format_round_command(status, settings, is_audit=True)],
            )
    if findings.labels_to_verify:
        count_text = f"{findings.labels_to_verify:,}{' more' if findings.verified else ''}"
        return NextStep(
            f"Verify the decisions: queue {count_text} random pairs for annotators, whose answers bound the "
            "share of correct labels.",
            [f"{RESUME_COMMAND} --verify {findings.labels_to_verify}"],
        )
    return None
