"""Formats a pair for the terminal."""

from pydantic_core import to_json

from prefsmith.core.pair import Pair
from prefsmith.data.text.pii import redact_pii

_MAX_TEXT_LENGTH = 200


def format_pair(pair: Pair, pii_grade: int | None) -> list[str]:
    """Return one line for each message of `pair`, shortened, and with control characters escaped.

    Personal data of `pii_grade` or higher is redacted, unless that is None.
    """
    side_names = ("first", "second") if pair.status else ("chosen", "rejected")
    if pair.status == "unpaired":
        side_names = ("response", "")
    messages = [(message["role"], message) for message in pair.prompt]
    for name, side in zip(side_names, (pair.chosen, pair.rejected), strict=True):
        messages += [(name, message) for message in side]
    lines = []
    for name, message in messages:
        fields = {key: value for key, value in message.items() if key != "role"}
        text = fields["content"] if len(fields) == 1 else fields
        text = redact_pii(text, pii_grade) if pii_grade else text
        text = text if isinstance(text, str) else to_json(text, fallback=str).decode()
        ellipsis = "..." if len(text) > _MAX_TEXT_LENGTH else ""
        lines.append(f"  {repr(name)[1:-1] + ':':<10} {text[:_MAX_TEXT_LENGTH]!r}{ellipsis}")
    if pair.status == "unpaired":
        lines.append(f"  {'rating:':<10} {pair.soft_label:g}")
    return lines
