"""Formats counts, estimates and untrusted text for a terminal."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prefsmith.core.confidence_intervals import Estimate


def format_reason_counts(counts: dict[str, int]) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
    return f"{sum(counts.values()):,} ({reasons})" if counts else "none"


def format_items(values: dict[str, str], max_count: int = 6) -> str:
    """Join the first `max_count` names and values, with an ellipsis if there are more."""
    items = [f"{sanitize_text(name)} {value}" for name, value in list(values.items())[:max_count]]
    if len(values) > max_count:
        items.append("...")
    return ", ".join(items)


def sanitize_text(text: str, max_length: int = 40) -> str:
    """Truncate `text` and escape it, since text from the data can contain terminal control codes."""
    return repr(text[:max_length])[1:-1]


def format_gain(gain: Estimate) -> str:
    return f"{gain.value:+.1f} (95% interval {gain.low:+.1f} to {gain.high:+.1f})"


def format_estimate(estimate: Estimate) -> str:
    return f"{estimate.value:.1f}% (95% interval {estimate.low:.1f} to {estimate.high:.1f})"
