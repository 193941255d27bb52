"""Converts cell values to text, numbers and lists."""

import ast
import math
import re
import unicodedata
from typing import Any

from pydantic_core import from_json, to_json

_DECIMAL_COMMA = re.compile(r"[-+]?(\d+,(\d{1,2}|\d{4,})|0,\d+)")
_FULLWIDTH_CHARACTER = re.compile("[\uff01-\uff5e]")
_MAX_MAGNITUDE = 1e30  # Sums and differences of such numbers still fit in float32.
_MISSING_NUMBER_TEXTS = {"", "-", "na", "n/a", "nan", "none", "null"}
# The combined depth of a row and a JSON cell in it must stay under pydantic's limit of 200 levels.
MAX_DEPTH = 64
# pandas saves a NumPy array in CSV with whitespace instead of commas. Matches an item's end and that space.
_ARRAY_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d.}])(\s+(?=[-\d{'"]))?""")


class RowError(Exception):
    """A row cannot be parsed. `reason` is the reason code, and the message gives the cause and the fix.

    `cells` is the affected part of the row, if the error does not apply to all of it.
    """

    def __init__(self, reason: str, message: str, cells: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.cells = cells


def is_missing(value: object) -> bool:
    # pandas writes an empty cell as NaN.
    return value is None or (isinstance(value, float) and math.isnan(value))


def to_text(value: Any) -> str:
    """Convert a string, a number or an empty cell to a string. Raise `RowError` for other values."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, int | float):
        return to_json(value).decode()
    raise RowError("bad_message", "a message holds something other than text. Give its content as a string")


def to_number(value: Any, column: str) -> float | None:
    """Convert a cell of `column` to a float, or to None if it is empty. Raise `RowError` if invalid."""
    if is_missing(value):
        return None
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value) if _FULLWIDTH_CHARACTER.search(value) else value
        value = value.strip().lower().replace("\N{MINUS SIGN}", "-")
        if value in _MISSING_NUMBER_TEXTS:
            return None
        value = value.replace(",", ".") if _DECIMAL_COMMA.fullmatch(value) else value
        value = {"true": 1, "false": 0}.get(value, value)
    try:
        if abs(number := float(value)) <= _MAX_MAGNITUDE:
            return number
    except TypeError, ValueError, OverflowError:
        pass
    raise RowError("bad_number", f"'{column}' holds {truncate_repr(value)}. Give a number, such as 1234.5")


def to_list(value: Any, column: str) -> list[Any]:
    """Return the list that a cell of `column` holds or serializes. Raise `RowError` for other values."""
    if not isinstance(items := decode_literal(value), list):
        raise RowError("bad_message", f"'{column}' holds {truncate_repr(value)}. Give a list")
    return items


def decode_literal(value: Any) -> Any:
    """Decode a string that is a JSON or Python literal of a list or dict. Return other values unchanged."""
    if not isinstance(value, str) or not value.startswith(("[", "{")):
        return value
    try:
        decoded = from_json(value)
    except ValueError:
        try:
            decoded = from_json(to_json(ast.literal_eval(_ARRAY_ITEM.sub(_insert_comma, value))))
        except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
            return value
    return value if is_too_deep(decoded) else decoded


def is_too_deep(value: Any) -> bool:
    """Whether `value` has more than `MAX_DEPTH` levels of nested lists and dicts."""
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        containers = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, (dict, list))
        ]
        if not containers:
            return False
    return True


def _insert_comma(match: re.Match[str]) -> str:
    return match[1] + ("," if match[2] else "")


def truncate_repr(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 40 else text[:40] + "..."
