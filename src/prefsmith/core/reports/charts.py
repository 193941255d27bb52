"""Charts as inline SVG. They contain no names, which the page shows in a legend that can wrap."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup

if TYPE_CHECKING:
    from prefsmith.core.confidence_intervals import Estimate

_GOLDEN_ANGLE_DEGREES = 137.5
_GREY_INDEX = 5  # Its hue would be too close to that of index 0.
# Matplotlib takes no CSS colours, so it draws with placeholders that `_render_svg` replaces.
_TEXT_PLACEHOLDER = "#010203"
_SERIES_PLACEHOLDER = re.compile(r"#fe([0-9a-f]{4})\b")
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _TEXT_PLACEHOLDER
    ),
}


@dataclass(frozen=True)
class Line:
    """The points of a line, and optionally the (low, high) values of a shaded band around it."""

    x_values: Sequence[float]
    y_values: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None


def get_series_colour(index: int) -> str:
    """Return a CSS colour that is readable as text in both themes. Low indices differ the most."""
    hue = f"{(255 + _GOLDEN_ANGLE_DEGREES * index) % 360:g}"
    chroma = 0 if index == _GREY_INDEX else 0.14
    return f"light-dark(oklch(.49 {chroma} {hue}), oklch(.78 {chroma} {hue}))"


def compute_axis_limits(estimates: Iterable[Estimate | None], includes_zero: bool = False) -> tuple[int, int]:
    """Return the multiples of 5 that enclose the intervals of `estimates`."""
    bounds = [bound for estimate in estimates if estimate for bound in (estimate.low, estimate.high)]
    if includes_zero or not bounds:
        bounds.append(0)
    low = 5 * math.floor(min(bounds) / 5)
    return low, max(low + 5, 5 * math.ceil(max(bounds) / 5))


def render_histogram(groups: Mapping[int, np.ndarray], x_label: str) -> Markup:
    """Plot a stacked histogram of the probabilities in `groups`, whose keys are series colour indices."""
    bin_edges = np.linspace(0, 1, 21)
    with _create_axes(x_label, "Pairs") as axes:
        axes.hist(
            [bin_edges[:-1]] * len(groups),
            bin_edges,
            weights=[np.histogram(values, len(bin_edges) - 1, (0, 1))[0] for values in groups.values()],
            stacked=True,
            color=list(map(_get_placeholder, groups)),
        )
        return _render_svg(axes, x_label)


def render_line_chart(
    lines: Sequence[Line], x_label: str, y_label: str, ideal_line: Line | None = None
) -> Markup:
    """Plot each of `lines` in the series colour of its index, and `ideal_line` dashed."""
    with _create_axes(x_label, y_label) as axes:
        if ideal_line:
            axes.plot(ideal_line.x_values, ideal_line.y_values, "--", color=_TEXT_PLACEHOLDER, linewidth=1)
        for index, line in reversed(list(enumerate(lines))):
            colour = _get_placeholder(index)
            axes.plot(line.x_values, line.y_values, marker="osD^vP"[index % 6], color=colour, markersize=3)
            if line.band:
                axes.fill_between(line.x_values, *line.band, color=colour, alpha=0.08, linewidth=0)
        axes.xaxis.get_major_locator().set_params(integer=True)
        return _render_svg(axes, x_label)


def _get_placeholder(series_index: int) -> str:
    return f"#fe{series_index:04x}"


@contextmanager
def _create_axes(x_label: str, y_label: str) -> Iterator[Any]:
    import matplotlib  # Slow to import, and needed only at the end of a run.
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE | {"svg.hashsalt": x_label}):
        # At this width, the text is still readable on a phone.
        yield Figure(figsize=(4.2, 2.7), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)


def _render_svg(axes: Any, x_label: str) -> Markup:
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(buffer, format="svg", transparent=True, metadata=no_metadata)
    body = buffer.getvalue().partition("<svg")[2].replace(_TEXT_PLACEHOLDER, "currentColor")
    body = _SERIES_PLACEHOLDER.sub(lambda match: get_series_colour(int(match[1], 16)), body)
    return Markup('<svg class="chart" role="img" aria-label="{}"').format(x_label) + Markup(body)
