"""Renders `report.html`."""

import re
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from prefsmith.core.pair import Pair
from prefsmith.core.reports.charts import Line, render_histogram, render_line_chart
from prefsmith.core.reports.names import abbreviate_names
from prefsmith.core.reports.pages import render_page
from prefsmith.curation.comparison.outcomes import EQUIVALENCE_MARGIN
from prefsmith.curation.comparison.recommendations import (
    choose_model,
    choose_next_step,
    list_noisy_sources,
    sort_by_noise,
)
from prefsmith.curation.comparison.run_descriptions import format_test_change, list_run_differences
from prefsmith.curation.decisions.policy import DECISION_NAMES, DROP, FLIP, KEEP, Decisions
from prefsmith.curation.decisions.writer import read_decision_row
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.job import Job
from prefsmith.curation.results import AblationPoint, CurateResult
from prefsmith.curation.verification.messages import list_precision_sentences
from prefsmith.judging.message_display import render_excerpt
from prefsmith.workspace.run_state import WORKSPACE_PLACEHOLDER, format_next_step

_EXAMPLES_PER_DECISION = 8
_EXAMPLES_PER_NOISY_SOURCE = 4
_NOISY_SOURCE_COUNT = 3
_MAX_OPEN_SOURCES = 25
_COMMAND = re.compile(rf"`(prefsmith \w+ {re.escape(WORKSPACE_PLACEHOLDER)}[\w .-]*)`")
# Series colours that no final model has: green, yellow and red.
_DECISION_COLOURS = {"keep": 7, "flip": 4, "drop": 6}
# An ablation that is also a final model has that model's index in `MODEL_TITLES`, and therefore its colour.
_ABLATION_NAMES = ["original", "gold only", "curated", "filtered with flips", "filtered", "unguided judges"]


def load_examples(result: CurateResult, inputs: PreparedInputs, decisions: Decisions) -> list[dict[str, Any]]:
    """Return random rows of `decisions/`: of each decision, and those not kept in the noisiest sources."""
    pool = inputs.pool
    samples = [
        pool.sample_rows(decisions.is_decided & (decisions.decisions == code), _EXAMPLES_PER_DECISION, 0)
        for code in (FLIP, DROP, KEEP)
    ]
    is_changed = decisions.is_decided & (decisions.decisions != KEEP)
    for name in list_noisy_sources(result.findings.sources)[:_NOISY_SOURCE_COUNT]:
        if name in pool.sources:
            is_in_source = pool.metadata["source"] == pool.sources.index(name)
            samples.append(pool.sample_rows(is_changed & is_in_source, _EXAMPLES_PER_NOISY_SOURCE, 0))
    return [
        read_decision_row(result.decisions, pool, row_index) | {"has_label": inputs.has_label[row_index]}
        for row_index in dict.fromkeys(np.concatenate(samples).tolist())
    ]


def render_report(
    result: CurateResult, decisions: Decisions, examples: list[dict[str, Any]], job: Job, notes: list[str]
) -> str:
    """Return the self-contained HTML report of `result`. `notes` may contain `WORKSPACE_PLACEHOLDER`."""
    findings, ablations, workspace_path = result.findings, result.ablations, result.report.parent.resolve()
    sources = sort_by_noise(findings.sources)
    short_names = abbreviate_names({*sources, *(row["source"] for row in examples)})
    noisy_names = list_noisy_sources(sources)
    gold_row_count, dropped_counts = result.pool.separate_gold_rows(workspace_path)
    return render_page(
        "curation.html",
        result=result,
        job=job,
        gold_row_count=gold_row_count,
        dropped_counts=dropped_counts,
        workspace_path=workspace_path,
        choice=choose_model(result.test, workspace_path),
        next_step=choose_next_step(result, job.settings, workspace_path),
        sources=sources,
        short_source_names=short_names,
        noisiest_sources=noisy_names[:_NOISY_SOURCE_COUNT],
        unranked_count=sum(bool(source.wrong) for name, source in sources.items() if name not in noisy_names),
        max_open_sources=_MAX_OPEN_SOURCES,
        # In each note, every second part is a command.
        notes=[[format_next_step(part, workspace_path) for part in _COMMAND.split(note)] for note in notes],
        settings=job.get_learning_settings() | job.get_decision_settings(),
        precision_sentences=list_precision_sentences(
            findings.verified, findings.kept_right, findings.flipped_right
        ),
        titles=result.model_titles,
        equivalence_margin=EQUIVALENCE_MARGIN,
        earlier_runs=[
            (run, list_run_differences(run), format_test_change(run)) for run in reversed(result.earlier_runs)
        ],
        decision_legend=_DECISION_COLOURS,
        decision_chart=_render_decision_chart(decisions),
        ablation_names=_ABLATION_NAMES,
        round_chart=ablations and _render_ablation_chart(ablations.by_round, "Round"),
        share_chart=ablations
        and _render_ablation_chart(ablations.by_share, "Share of the pool's pairs used (%)"),
        examples=[
            row
            | render_excerpt(Pair(row["prompt"], row["chosen"], row["rejected"], tools=row.get("tools")))
            | {"source": short_names[row["source"]], "file_name": Path(row["file"]).name}
            for row in examples
        ],
    )


def _render_decision_chart(decisions: Decisions) -> Markup | None:
    if not decisions.is_decided.any():
        return None
    groups = {
        _DECISION_COLOURS[name]: decisions.correct_probability[
            decisions.is_decided & (decisions.decisions == code)
        ]
        for code, name in enumerate(DECISION_NAMES)
    }
    return render_histogram(groups, "Probability that the label is correct")


def _render_ablation_chart(points_by_name: dict[str, list[AblationPoint]], axis_label: str) -> Markup | None:
    if all(len(points) == 1 for points in points_by_name.values()):
        return None
    lines = []
    for name in _ABLATION_NAMES:
        rows = [(point.at, *astuple(point.accuracy)) for point in points_by_name.get(name, [])]
        x_values, y_values, lows, highs = np.reshape(rows, (-1, 4)).T.tolist()
        lines.append(Line(x_values, y_values, (lows, highs)))
    return render_line_chart(lines, axis_label, "Test accuracy (%)")
