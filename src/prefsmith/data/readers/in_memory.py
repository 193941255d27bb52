"""Reads in-memory rows: a `datasets.Dataset`, a data frame, an Arrow table or a list."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import Pair
from prefsmith.data.dropped import format_name_list, to_json_line
from prefsmith.data.readers.arrow import iter_numbered_batches
from prefsmith.data.readers.table import BATCH_ROW_COUNT, Batch, BrokenRow, Table, split_into_batches


def is_frame(value: object) -> bool:
    """Whether `value` is from a table library. Checks module names, so that no library is imported."""
    libraries = {base_class.__module__.partition(".")[0] for base_class in type(value).__mro__}
    return bool(libraries & {"datasets", "pandas", "polars", "pyarrow"})


def create_object_table(rows: Any, name: str) -> Table:
    """Wrap the in-memory `rows` in a table whose source is `name`."""
    if isinstance(rows, Mapping):
        raise PrefsmithError(
            f"The input is a mapping with the keys {format_name_list(map(str, rows))}. "
            "Give one split, or a list of rows."
        )
    if not isinstance(rows, Iterable) and not is_frame(rows):
        raise PrefsmithError(
            f"An input must be a path, a table or a list of rows, not {type(rows).__name__}."
        )
    return Table(f"<{name}>", name, partial(iter_object_batches, rows, name))


def iter_object_batches(rows: Any, name: str) -> Iterator[Batch]:
    if hasattr(rows, "with_format"):  # datasets
        tables = rows.with_format("arrow").iter(BATCH_ROW_COUNT)
        return iter_numbered_batches(tables, name)
    if hasattr(rows, "to_batches"):  # pyarrow
        return iter_numbered_batches(rows.to_batches(), name)
    if hasattr(rows, "iter_rows"):  # Polars
        rows = rows.iter_rows(named=True)
    elif hasattr(rows, "iloc"):  # pandas
        rows = _iter_pandas_rows(rows)
    return split_into_batches(enumerate(map(_normalize_row, rows), 1))


def _iter_pandas_rows(frame: Any) -> Iterator[dict[str, Any]]:
    for start in range(0, len(frame), BATCH_ROW_COUNT):
        chunk = frame.iloc[start : start + BATCH_ROW_COUNT].astype(object)
        yield from chunk.where(chunk.notna(), None).to_dict("records")


def _normalize_row(row: Any) -> Any:
    """Return `row` with built-in types only, or a `BrokenRow` if it is not serializable as JSON."""
    try:
        row = _to_builtin_types(row)
        to_json_line(row)
    except (ValueError, RecursionError) as error:
        text = reprlib.repr(row) if isinstance(error, RecursionError) else row
        return BrokenRow(ascii(text), f"the row cannot be saved as JSON ({error}). Correct or remove it")
    return row


def _to_builtin_types(value: Any) -> Any:
    """Recursively convert pairs, mappings, tuples and NumPy values to the types that JSON decodes to."""
    if isinstance(value, Pair):
        return value.to_record()
    if isinstance(value, Mapping):
        return {str(key): _to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_to_builtin_types(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
