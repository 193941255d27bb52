"""Converts the fields of a result, and the rows in its output files, to Arrow tables."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from prefsmith.core.pair import Pair, is_plain

_DATA_FILE_SUFFIXES = {".jsonl", ".json", ".parquet", ".gz", ".zst"}


def is_estimate(value: Any) -> bool:
    """Compare the field names, since the module that defines `Estimate` imports SciPy."""
    return is_dataclass(value) and [field.name for field in fields(value)] == ["value", "low", "high"]


def iter_fields(instance: Any, max_depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each field. A nested dataclass is followed by its fields, as `a.b`."""
    for field in fields(instance):
        value = getattr(instance, field.name)
        yield field.name, value
        if max_depth and is_dataclass(value):
            yield from ((f"{field.name}.{name}", item) for name, item in iter_fields(value, max_depth - 1))


def is_table(value: Any) -> bool:
    if isinstance(value, Path):
        return value.suffix.lower() in _DATA_FILE_SUFFIXES or any(value.glob("*.parquet"))
    return isinstance(value, dict | list)


def has_output_rows(table_source: Any) -> bool:
    is_pair_list = isinstance(table_source, list) and isinstance(next(iter(table_source), None), Pair)
    return is_pair_list or isinstance(table_source, Path)


def build_table(source: Any) -> Any:
    """Return an Arrow table for `source`, for which `is_table` is true."""
    import pyarrow as pa  # Slow to import.
    import pyarrow.parquet as pq

    from prefsmith.data.readers.discovery import open_tables

    if not isinstance(source, Path):
        records = list(_iter_records(source))
    elif source.is_dir() or source.suffix.lower() == ".parquet":
        return pq.read_table(source)
    else:
        records = [row for table in open_tables(source, lambda _: False) for _, row in table.iter_rows()]
    names = dict.fromkeys(name for record in records for name in record) or ("name", "value")
    return pa.table({name: _build_column([record.get(name) for record in records]) for name in names})


def to_data_frame(table: Any) -> Any:
    """Convert `table` to pandas. Messages that Arrow holds as JSON become dicts, like all others."""
    import pyarrow as pa

    frame = table.to_pandas()
    for field in table.schema:
        if isinstance(getattr(field.type, "value_type", None), pa.JsonType):
            frame[field.name] = [
                side and list(map(from_json, side)) for side in table[field.name].to_pylist()
            ]
    return frame


def _iter_records(value: Any, key_columns: tuple[str, ...] = ("name", "key", "subkey")) -> Iterator[Any]:
    """Yield a record for each item of nested dicts and lists. The dicts' keys go in `key_columns`."""
    if isinstance(value, dict) and key_columns:
        for key, item in value.items():
            yield from ({key_columns[0]: key} | record for record in _iter_records(item, key_columns[1:]))
    elif isinstance(value, list):
        for item in value:
            yield from [item] if isinstance(item, dict) else _iter_records(item, key_columns)
    elif isinstance(value, bytes):
        yield from_json(value)
    else:
        yield _to_record(value)


def _to_record(value: Any) -> dict[str, Any]:
    """Return the columns of one row. An estimate in the field `a` becomes `a`, `a.low` and `a.high`."""
    if isinstance(value, Pair):
        return value.to_record()
    if not is_dataclass(value):
        return {"value": value}
    record = {}
    for name, item in iter_fields(value):
        children = item.values() if isinstance(item, dict) else item if isinstance(item, list) else [item]
        if not any(map(is_dataclass, children)):
            record[name.removesuffix(".value")] = item
    return record


def _build_column(values: list[Any]) -> Any:
    """Return an Arrow array. As in Parquet outputs, objects and values of mixed types become JSON text."""
    import pyarrow as pa

    from prefsmith.data.writing import build_json_column, build_message_column

    items = [item for value in values if isinstance(value, list) for item in value]
    try:
        if items and all(isinstance(item, dict) and "role" in item for item in items):
            return build_message_column(values, all(map(is_plain, items)))
        if not any(isinstance(value, dict) for value in values):
            return pa.array(values)
    except pa.ArrowException, OverflowError:
        pass
    return build_json_column(values)
