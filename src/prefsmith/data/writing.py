"""Writes rows as JSON or Parquet, in TRL's conversational format."""

import tempfile
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import batched, count, islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import check_no_input_overwritten, write_path_atomically
from prefsmith.core.pair import is_plain
from prefsmith.data.dropped import DroppedLog, get_dropped_path, to_json_line
from prefsmith.data.readers.arrow import iter_parquet_batches
from prefsmith.data.readers.table import OPENERS_BY_SUFFIX

_MESSAGE_COLUMNS = ("prompt", "chosen", "rejected", "completion", "response_a", "response_b")
_JSON_COLUMNS = ("meta", "tools", "opinions", "attributes")
# TRL fails on a null margin, so rows without these fields get values that do not affect the loss.
NEUTRAL_VALUES = {"weight": 1.0, "margin": 0.0}
_OUTPUT_SUFFIXES = (".jsonl", ".jsonl.gz", ".jsonl.zst", ".json", ".parquet")
ROW_GROUP_SIZE = 4096
_TYPE_INFERENCE_ROW_COUNT = 256
_ROWS_PER_SHARD = 100_000


def write_records(records: Iterable[dict[str, Any]], path: Path) -> int:
    """Stream `records` to `path`, in the format that its suffix names. Return the row count."""
    return write_lines(map(to_json_line, records), path)


def write_lines(lines: Iterable[bytes], path: Path, required_fields: Collection[str] = ()) -> int:
    """Like `write_records`, for rows that are already serialized as JSON lines.

    A field of `NEUTRAL_VALUES` is written in every row if any row has it, or if it is in `required_fields`.
    """
    lines = _fill_neutral_fields(lines, required_fields) if required_fields else lines
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        if not (row_count := _write_parquet(lines, iter([path]), rows_per_file=None)):
            from prefsmith.data.tables import build_pairs_table, write_table  # It imports pyarrow.

            write_table(build_pairs_table([]), path)
        return row_count
    field_counts: Counter[str] = Counter()
    row_count = _write_json(_count_neutral_fields(lines, field_counts), path)
    if partial_fields := [name for name, field_count in field_counts.items() if field_count < row_count]:
        # `datasets` loads an absent field as null. Rewriting keeps all other files to a single pass.
        with tempfile.TemporaryFile(dir=path.parent) as spool:
            with OPENERS_BY_SUFFIX.get(suffix, open)(path, "rb") as file:
                spool.writelines(line.removeprefix(b",") for line in file if line not in (b"[\n", b"]\n"))
            spool.seek(0)
            _write_json(_fill_neutral_fields(spool, partial_fields), path)
    return row_count


def find_neutral_fields(lines: Iterable[bytes]) -> list[str]:
    """Return the fields of `NEUTRAL_VALUES` that any of the pairs in `lines` has."""
    field_counts: Counter[str] = Counter()
    deque(_count_neutral_fields(lines, field_counts), maxlen=0)
    return list(field_counts)


def _fill_neutral_fields(lines: Iterable[bytes], fields: Collection[str]) -> Iterator[bytes]:
    for record in map(from_json, lines):
        yield to_json_line(
            record | {name: NEUTRAL_VALUES[name] for name in fields if record.get(name) is None}
        )


def _count_neutral_fields(lines: Iterable[bytes], field_counts: Counter[str]) -> Iterator[bytes]:
    """Yield `lines`, and count the pairs that have a value for each field of `NEUTRAL_VALUES`."""
    for line in lines:
        # The substring test avoids parsing. A match may be a nested key.
        if (b'"weight":' in line or b'"margin":' in line) and "prompt" in (record := from_json(line)):
            field_counts.update(name for name in NEUTRAL_VALUES if record.get(name) is not None)
        yield line


def _write_json(lines: Iterable[bytes], path: Path) -> int:
    suffix = path.suffix.lower()
    options = {".gz": {"compresslevel": 4}, ".jsonl": {"buffering": 2**20}}.get(suffix, {})
    with OPENERS_BY_SUFFIX.get(suffix, open)(path, "wb", **options) as file:
        row_count = 0
        is_array = suffix == ".json"
        if is_array:
            file.write(b"[\n")
        for line in lines:
            file.write(b"," + line if is_array and row_count else line)
            row_count += 1
        if is_array:
            file.write(b"]\n")
        return row_count


def write_shards(records: Iterable[dict[str, Any]], directory: Path) -> int:
    """Write `records` as numbered Parquet files that share one schema. Return the row count."""
    paths = (directory / f"part-{shard_index:05}.parquet" for shard_index in count())
    return _write_parquet(map(to_json_line, records), paths, _ROWS_PER_SHARD)


def read_shards(directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the records that `write_shards` wrote to `directory`."""
    for path in sorted(directory.glob("*.parquet")):
        yield from (decode_record(record) for batch in iter_parquet_batches(path) for _, record in batch())


def decode_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return a shard's `record` with its JSON columns and JSON messages decoded."""
    sides = {
        name: [from_json(message) for message in side]
        for name in _MESSAGE_COLUMNS
        if (side := record.get(name)) and isinstance(side[0], str)
    }
    return record | sides | {name: from_json(record[name]) for name in _JSON_COLUMNS if record.get(name)}


def _write_parquet(lines: Iterable[bytes], paths: Iterator[Path], rows_per_file: int | None) -> int:
    import pyarrow as pa  # Slow to import, and not needed for JSONL.
    import pyarrow.parquet as pq

    path = next(paths)
    # The schema depends on every row, so the rows are spooled to disk until it is known.
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        types: dict[str, pa.DataType] = {}
        has_plain_messages = True
        row_count = 0
        for group_lines in batched(lines, _TYPE_INFERENCE_ROW_COUNT):
            row_count += len(group_lines)
            spool.writelines(group_lines)
            records = [from_json(line, cache_strings="keys") for line in group_lines]
            for name in dict.fromkeys(name for record in records for name in record):
                values = [record.get(name) for record in records]
                if name in _MESSAGE_COLUMNS:
                    has_plain_messages &= all(is_plain(message) for side in values for message in side or ())
                has_fixed_type = name in _MESSAGE_COLUMNS or name in _JSON_COLUMNS
                types[name] = _widen_type(types.get(name, pa.null()), [] if has_fixed_type else values)

        def build_column(name: str, values: list[Any]) -> pa.Array:
            if name in _JSON_COLUMNS:
                return build_json_column(values)
            if name in _MESSAGE_COLUMNS:
                return build_message_column(values, has_plain_messages)
            if types[name] == pa.json_():
                return build_json_column(values).cast(pa.json_())
            data_type = pa.float64() if types[name] == pa.null() else types[name]
            return pa.array(
                [NEUTRAL_VALUES.get(name) if value is None else value for value in values], data_type
            )

        def build_table(rows: list[dict[str, Any]]) -> pa.Table:
            return pa.table({name: build_column(name, [row.get(name) for row in rows]) for name in types})

        spool.seek(0)
        while spool.peek(1):
            file_lines = islice(spool, rows_per_file)
            with pq.ParquetWriter(path, build_table([]).schema, compression="zstd") as writer:
                while rows := [from_json(line) for line in islice(file_lines, ROW_GROUP_SIZE)]:
                    writer.write_table(build_table(rows))
            path = next(paths, path)
    return row_count


def _widen_type(data_type: Any, values: list[Any]) -> Any:
    """Return an Arrow type that holds `values` and those of `data_type` without loss, or else JSON."""
    import pyarrow as pa

    with suppress(pa.ArrowException, OverflowError):
        array = pa.array(values)
        # Objects with different keys would get each other's keys, and Parquet has no empty struct.
        if array.to_pylist() == values and "struct<>" not in str(array.type):
            schemas = [pa.schema({"column": item}) for item in (data_type, array.type)]
            common_type = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            # The text of a type has a colon for each field.
            field_counts = {
                str(item).count(":") for item in (data_type, array.type, common_type) if "struct" in str(item)
            }
            if len(field_counts) <= 1:
                return common_type
    return pa.json_()


def build_json_column(values: list[Any]) -> Any:
    """Return an Arrow array of `values` as JSON strings. None becomes null."""
    import pyarrow as pa

    return pa.array([None if value is None else _to_json_text(value) for value in values], pa.string())


def build_message_column(sides: list[Any], as_struct: bool) -> Any:
    """Return an Arrow array of the message lists `sides`, with each message as a struct or as JSON.

    Use `as_struct` only if all messages have just a role and text. A wider struct would give every message
    a null `tool_calls`, which chat templates treat as a tool call.
    """
    import pyarrow as pa

    if as_struct:
        return pa.array(sides, pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})))
    texts = [side and [_to_json_text(message) for message in side] for side in sides]
    return pa.array(texts, pa.list_(pa.string())).cast(pa.list_(pa.json_()))


def _to_json_text(value: object) -> str:
    return to_json_line(value)[:-1].decode()


def check_output_path(output: Path) -> None:
    """Raise `PrefsmithError` if `output` is a directory or has an unsupported suffix."""
    if output.is_dir() or not output.name.lower().endswith(_OUTPUT_SUFFIXES):
        raise PrefsmithError(f"Cannot write to {output}. Name a {', '.join(_OUTPUT_SUFFIXES)} file.")


@contextmanager
def open_output_with_log(output: Path, inputs: list[Path]) -> Iterator[tuple[Path, DroppedLog]]:
    """Yield a temporary path for `output` and its dropped-row log. Both are committed only on success."""
    check_output_path(output)
    log_path = get_dropped_path(output)
    check_no_input_overwritten(inputs, output, log_path)
    with (
        write_path_atomically(log_path) as temporary_log_path,
        write_path_atomically(output) as temporary_path,
        temporary_log_path.open("wb") as file,
    ):
        dropped_log = DroppedLog(file)
        yield temporary_path, dropped_log
    if not dropped_log.counts:
        log_path.unlink()
