"""The section of a model's card that says how its data was curated."""

from prefsmith.annotation.status_report import status
from prefsmith.core.reports.cards import render_card
from prefsmith.curation.decisions.stage import DecisionResult
from prefsmith.curation.results import PoolCounts
from prefsmith.curation.verification.messages import list_precision_sentences
from prefsmith.workspace.directory import Step, Workspace

_CARD_FILE = "README.md"
_HEADING = "\n## Curation\n\n"


def write_curation_section(
    workspace: Workspace, model: Step, decisions: DecisionResult, pool_pair_count: int, has_soft_targets: bool
) -> None:
    """Add or replace the last section of the card of `model`.

    It is not written by the model's step, because an answer can change the bounds and no training pair.
    """
    diagnostics = decisions.diagnostics
    counts = PoolCounts.from_decisions(decisions.decisions, decisions.evidence.exclusions)
    gold_row_count, dropped_counts = counts.separate_gold_rows(workspace.path)
    section = render_card(
        "model_card_curation.md",
        rule=diagnostics.rule,
        counts=counts,
        verifier=status(workspace.path).verifier,
        gold_row_count=gold_row_count,
        dropped_counts=dropped_counts,
        pool_pair_count=pool_pair_count,
        has_soft_targets=has_soft_targets,
        precision_sentences=list_precision_sentences(
            diagnostics.verified, diagnostics.kept_right, diagnostics.flipped_right
        ),
    )
    other_sections = (model.path / _CARD_FILE).read_text("utf-8").partition(_HEADING)[0]
    workspace.update_step_file(model, _CARD_FILE, f"{other_sections.rstrip()}\n{_HEADING}{section}".encode())
