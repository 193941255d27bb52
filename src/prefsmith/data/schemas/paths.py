"""Paths into nested rows: dotted names, and JMESPath expressions for everything else."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.data.cells import RowError, decode_literal

_EXPRESSION_CHARACTER = re.compile(r"""[\[*|({"`@]""")
# In these nodes of a parsed expression, only the first child is evaluated on the row.
_CHAINED_NODE_TYPES = {
    *("subexpression", "index_expression", "pipe", "flatten"),
    *("projection", "filter_projection", "value_projection"),
}


class Projection(list[Any]):
    """The value at a path in each item of a list, such as each annotation's label. None where absent."""


def is_expression(path: str) -> bool:
    """Whether `path` is a JMESPath expression, as opposed to a column name or a dotted name."""
    return _EXPRESSION_CHARACTER.search(path) is not None


def get_path_value(value: Any, path: str) -> Any:
    """Return the value at the dotted name or JMESPath expression `path`, or None."""
    return (
        evaluate_expression(path, value) if is_expression(path) else get_nested_value(value, path.split("."))
    )


def get_nested_value(value: Any, keys: Sequence[str]) -> Any:
    """Return the value at `keys`, or a `Projection` if several items of a list on the path have a value.

    A decimal key is an index into a list.
    """
    for depth, key in enumerate(keys):
        if not isinstance(value := decode_literal(value), list):
            value = value.get(key) if isinstance(value, dict) else None
        elif key.isdecimal():
            value = value[int(key)] if int(key) < len(value) else None
        else:
            projection = Projection(
                # Label Studio exports skipped annotations too.
                get_nested_value(item, keys[depth:])
                if isinstance(item, dict) and not item.get("was_cancelled")
                else None
                for item in value
            )
            present_values = [item for item in projection if item is not None]
            # A nested projection stays nested, so that one annotator's answers are not counted as votes.
            if len(present_values) > 1 or any(isinstance(item, Projection) for item in present_values):
                return projection
            return present_values[0] if present_values else None
    return value


def evaluate_expression(expression: str, value: Any) -> Any:
    """Evaluate the JMESPath `expression` on `value`. Raise `RowError` if an operand has the wrong type."""
    parsed_expression, keys = compile_expression(expression)
    if isinstance(value, dict):
        # CSV and Parquet files hold nested values as JSON text.
        value = value | {name: decode_literal(value[name]) for name in value.keys() & keys if keys[name]}
    try:
        return parsed_expression.search(value, _get_options())
    except (ValueError, TypeError, IndexError, re.error) as error:
        # The text of a JMESPath type error contains the complete operand.
        cause = re.sub(r"(?s) for value: .*, expected", ", expected", str(error))[:200]
        raise RowError("bad_message", f"the path {expression[:60]!r} fails on this row ({cause})") from None


@lru_cache(maxsize=256)
def compile_expression(expression: str) -> tuple[Any, dict[str, bool]]:
    """Return the parsed JMESPath `expression`, and whether it reads inside each top-level key."""
    import jmespath  # Most inputs need no expression.

    try:
        parsed_expression = jmespath.compile(expression)
    except (ValueError, RecursionError) as error:
        raise PrefsmithError(
            f"--columns: {expression[:200]!r} is neither a column nor a valid JMESPath expression "
            f"({str(error).splitlines()[0].rstrip(':')})."
        ) from None
    return parsed_expression, dict(sorted(_iter_top_level_keys(parsed_expression.parsed)))


def _iter_top_level_keys(node: Any, is_container: bool = False) -> Iterator[tuple[str, bool]]:
    if node["type"] == "field":
        yield node["value"], is_container
    elif node["type"] in _CHAINED_NODE_TYPES:
        yield from _iter_top_level_keys(node["children"][0], node["type"] != "pipe")
    elif node["type"] != "expref":
        for child in node["children"]:
            yield from _iter_top_level_keys(child)


@cache
def _get_options() -> Any:
    import jmespath

    from prefsmith.data.schemas.path_functions import PathFunctions

    return jmespath.Options(custom_functions=PathFunctions())
