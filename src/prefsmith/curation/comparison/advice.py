"""The notes in the summary and the report about labels that could not be decided."""

from prefsmith.annotation.status_report import Status
from prefsmith.core.reports.names import abbreviate_names
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.decisions.audit import is_source_refuted
from prefsmith.curation.decisions.diagnostics import JUDGE_SOURCE_NAME, DecisionDiagnostics
from prefsmith.curation.verification.messages import list_verification_notes
from prefsmith.workspace.run_state import RESUME_COMMAND

_MAX_NAMED_SOURCES = 3
_DEFAULT_QUEUE_SIZE = CurateSettings.model_fields["queue_size"].default


def list_decision_notes(
    diagnostics: DecisionDiagnostics, suspected_count: int, status: Status, settings: CurateSettings
) -> list[str]:
    """Return one note for each limit of the evidence, with the step that would remove it."""
    notes = list_verification_notes(
        diagnostics.verified, diagnostics.labels_to_verify, suspected_count, settings
    )
    if diagnostics.rule != "calibrated" or (diagnostics.verified and diagnostics.verified.flip_status):
        return notes
    if diagnostics.flips_refuted:
        return [
            "A verification refuted the earlier flips, so labels that look wrong are dropped as suspected.",
            *notes,
        ]
    return [*_list_evidence_notes(diagnostics, suspected_count, status, settings), *notes]


def format_round_command(status: Status, settings: CurateSettings, is_audit: bool) -> str:
    """Return the command that queues one more round for annotators. An audit's pairs are all random."""
    round_number = 1 + max((round_status.number for round_status in status.rounds), default=0)
    arguments = [RESUME_COMMAND, f"--rounds {round_number}"]
    if round_number > settings.patience:
        arguments.append(f"--patience {round_number}")
    if not settings.queue_size:
        arguments.append(f"--queue-size {_DEFAULT_QUEUE_SIZE}")
    if is_audit:
        arguments.append("--audit-share 1")
    elif settings.audit_share == 1:
        arguments.append("--reset audit-share")
    return " ".join([*arguments, "--wait"])


def list_unaudited_sources(diagnostics: DecisionDiagnostics) -> list[str]:
    """Return the sources that only lack an audit to be validated."""
    excluded_names = {*_list_refuted_sources(diagnostics), JUDGE_SOURCE_NAME}
    return [
        name
        for name, source in diagnostics.sources.items()
        if not source.validated and name not in excluded_names
    ]


def _list_refuted_sources(diagnostics: DecisionDiagnostics) -> list[str]:
    if not any(source.validated for source in diagnostics.sources.values()):
        return []
    return [
        name
        for name, source in diagnostics.sources.items()
        if is_source_refuted(source.validated, source.audited)
    ]


def _list_evidence_notes(
    diagnostics: DecisionDiagnostics, suspected_count: int, status: Status, settings: CurateSettings
) -> list[str]:
    notes = []
    if diagnostics.unjudged_count:
        notes.append(
            "The filter models do no better than chance on gold, so they could not judge "
            f"{diagnostics.unjudged_count:,} labels, which were kept. "
            "Give more gold pairs or a stronger model."
        )
    if refuted_names := _list_refuted_sources(diagnostics):
        notes.append(
            f"The audit of {_format_source_list(refuted_names, diagnostics)} contradicts the signals, so "
            "those labels were kept unchanged. Deciding them needs a model or a scorer that is accurate "
            "there."
        )
    if settings.flip_precision < 1 and (names := list_unaudited_sources(diagnostics)):
        audit_command = format_round_command(status, settings, is_audit=True)
        queue_size = settings.queue_size or _DEFAULT_QUEUE_SIZE
        source_list = _format_source_list(names, diagnostics)
        dropped_note = (
            f"; {suspected_count:,} suspected labels were dropped instead" if suspected_count else ""
        )
        notes.append(
            f"No label of {source_list} was flipped, since no random sample in gold confirms the evidence "
            f"there{dropped_note}. To enable flips, have annotators label random pairs from there: "
            f"run `{audit_command}`, which queues up to {queue_size:,} of them, or give them with --add-gold."
        )
    if diagnostics.more_gold:
        notes.append(
            "The evidence is too weak to flip a label; "
            f"that takes at least {diagnostics.more_gold:,} more gold pairs."
        )
    return notes


def _format_source_list(names: list[str], diagnostics: DecisionDiagnostics) -> str:
    short_names = abbreviate_names(diagnostics.sources)
    source_list = ", ".join(short_names[name] for name in names[:_MAX_NAMED_SOURCES])
    other_count = len(names) - _MAX_NAMED_SOURCES
    return f"{source_list} and {other_count:,} more" if other_count > 0 else source_list
