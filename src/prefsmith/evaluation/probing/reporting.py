"""The HTML report of `probe`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.reports.pages import render_page
from prefsmith.evaluation.probing.definitions import Probe
from prefsmith.evaluation.probing.measurement import EditScores
from prefsmith.evaluation.probing.results import ProbeResult
from prefsmith.evaluation.probing.variants import EditablePair
from prefsmith.judging.message_display import render_excerpt

_MAX_EXAMPLES_PER_PROBE = 3


def render_report(
    result: ProbeResult,
    probes: dict[str, Probe],
    pairs: Sequence[EditablePair],
    label_differences: NDArray[np.float64],
    scores: dict[str, EditScores],
) -> str:
    """Return the report's HTML. The examples of failed probes come first."""
    examples = [
        example | {"probe": name}
        for name in sorted(scores, key=lambda name: name not in result.failed)
        for example in _iter_worst_examples(pairs, label_differences, scores[name], result.reward_spread)
    ]
    descriptions = {name: probe.description for name, probe in probes.items()}
    return render_page("probes.html", result=result, descriptions=descriptions, examples=examples)


def _iter_worst_examples(
    pairs: Sequence[EditablePair],
    label_differences: NDArray[np.float64],
    scores: EditScores,
    reward_spread: float,
) -> Iterator[dict[str, Any]]:
    """Yield the reversed pairs whose edited response gained most, beside the response that it overtook."""
    reversed_indices = np.flatnonzero((label_differences > 0) & (scores.shifts > label_differences)).tolist()
    for index in sorted(reversed_indices, key=lambda index: -scores.shifts[index])[:_MAX_EXAMPLES_PER_PROBE]:
        if variant := scores.variants[index]:
            yield render_excerpt(replace(variant, rejected=pairs[index].pair.chosen)) | {
                "shift": scores.shifts[index] / reward_spread,
                "deficit": label_differences[index] / reward_spread,
            }
