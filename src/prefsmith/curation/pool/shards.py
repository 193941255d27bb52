"""Reads the pool into shards. Each is written atomically and named by a hash of its inputs."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, chain, compress, groupby
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.lib.recfunctions import require_fields
from pydantic import Field, TypeAdapter

from prefsmith.cleaning.validation import find_empty_side, find_structural_error
from prefsmith.core.executors.process_pool import Executor
from prefsmith.core.files import hash_file, write_path_atomically
from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.pair import Pair
from prefsmith.core.progress import create_progress_bar
from prefsmith.core.settings.data import ReadSettings, SplitBy
from prefsmith.curation.pool.row_metadata import (
    ROW_METADATA_DTYPE,
    CategoryEncoder,
    IndexArray,
    build_row_metadata,
)
from prefsmith.data.dropped import Dropped
from prefsmith.data.readers.table import Table
from prefsmith.data.reading import ParseErrorMonitor, Reader, ReadStats, RowBatch
from prefsmith.data.row import Row
from prefsmith.data.tables import OPTIONAL_COLUMNS, build_pairs_table, set_columns, to_records, write_table
from prefsmith.data.text.attributes import get_category
from prefsmith.data.text.contamination import BenchmarkIndex, mark_contaminated_rows
from prefsmith.data.votes import LABEL_DTYPE, VOTE_FIELDS, set_vote_fields

SHARD_DIRECTORY = "shards"

_BATCHES_PER_SHARD = 4
_ROW_BATCH_SIZE = 4096
# Each stage spends some milliseconds per shard. So small files share shards if there are many.
_MIN_SMALL_FILE_COUNT = 100
_SMALL_FILE_BYTES = 2**17
_MEAN_FILES_PER_SHARD = 64
_MAX_FILES_PER_SHARD = 128
# The vote fields are read only to merge duplicates, so the pool does not keep them in memory.
_STORED_METADATA_DTYPE = np.dtype([*ROW_METADATA_DTYPE.descr, *VOTE_FIELDS])
# Increment when a change to reading or cleaning changes a shard, or a workspace's copy of gold or test.
READING_VERSION = 5


@dataclass(frozen=True)
class Shard:
    """Consecutive rows of one file or of several small ones, including unreadable ones.

    The source, category and refusal codes in its metadata index `sources`, `categories` and `refusals`.
    """

    path: Path
    tally: ReadStats  # If the rows are from several files, `file` is their common directory.
    content: str  # A hash of its pairs in order, which names its files in the `ShardCache`.
    is_plain: bool
    columns: list[str]  # The optional columns that have a value.
    sources: list[str]
    categories: list[str]
    refusals: list[str]  # The reason codes of its dropped rows.
    file_stats: list[ReadStats] = field(default_factory=list)  # Empty if all rows are from one file.
    # Row indices and their soft labels from merged votes. They depend on other shards, and are not stored.
    merged_soft_labels: Annotated[Any, Field(exclude=True)] = None

    def list_file_stats(self) -> list[ReadStats]:
        return self.file_stats or [self.tally]

    def list_row_files(self) -> np.ndarray:
        """Return the input file of each row."""
        stats = self.list_file_stats()
        return np.repeat(np.array([item.file for item in stats], object), [item.rows for item in stats])

    def load_metadata(self) -> np.ndarray:
        """Return the row metadata.

        Fields that the file lacks are zero, because a shard whose input is missing cannot be rebuilt.
        """
        return require_fields(np.load(self.path.with_suffix(".npy")), ROW_METADATA_DTYPE)

    def load_labels(self) -> np.ndarray:
        """Return the vote fields and statuses as `LABEL_DTYPE` records, with zeros in the other fields."""
        metadata = np.load(self.path.with_suffix(".npy"))
        labels = require_fields(metadata, LABEL_DTYPE)
        if "vote_keys" not in metadata.dtype.names:
            labels["vote_keys"] = np.column_stack([metadata["winner"], metadata["loser"]])
        return labels

    def load_table(self, columns: list[str] | None = None) -> pa.Table:
        """Return the shard's table, in which the rows of `merged_soft_labels` have those and no status."""
        with pq.ParquetFile(self.path) as file:
            table = file.read(columns, use_threads=False)
        if self.merged_soft_labels is None:
            return table
        indices, soft_labels = self.merged_soft_labels
        for name, merged_values in (("soft_label", soft_labels.astype(float).round(6)), ("status", None)):
            if name in table.column_names:
                values = table[name].to_numpy().copy()
                values[indices] = merged_values
                table = set_columns(table, {name: pa.array(values, table[name].type, from_pandas=True)})
        return table

    def load_rows(self, row_indices: IndexArray) -> list[Row]:
        return [row for _, rows in self.iter_row_batches(row_indices) for row in rows]

    def iter_row_batches(self, row_indices: IndexArray) -> Iterator[tuple[slice, list[Row]]]:
        """Yield consecutive slices of `row_indices`, each with its rows.

        As Python objects, the rows of a shard of short pairs take many times the memory of its table.
        """
        table = self.load_table().drop_columns("detail").combine_chunks()
        files = self.list_row_files()[row_indices]
        for start in range(0, len(row_indices), _ROW_BATCH_SIZE):
            window = slice(start, start + _ROW_BATCH_SIZE)
            records = to_records(table.take(row_indices[window]))
            yield (
                window,
                [
                    Row(file, record.pop("row"), Pair(**record))
                    for file, record in zip(files[window], records, strict=True)
                ],
            )


_SHARD_ADAPTER = TypeAdapter(Shard)


def get_hashed_path(directory: Path, key: str, suffix: str) -> Path:
    """Return a path in one of 256 subdirectories, which stay small because each write lists its directory."""
    return directory / key[:2] / f"{key}{suffix}"


def load_shard(directory: Path, key: str) -> Shard | None:
    """Return the shard `key`, or None if any of its files is missing."""
    path = get_hashed_path(directory, key, ".parquet")
    if not all(path.with_suffix(suffix).is_file() for suffix in (".parquet", ".npy", ".json")):
        return None
    return replace(_SHARD_ADAPTER.validate_json(path.with_suffix(".json").read_bytes()), path=path)


@dataclass(frozen=True)
class ShardWriter:
    """Parses, validates and decontaminates batches of rows, and writes them as one shard."""

    split_by: SplitBy
    benchmarks: BenchmarkIndex | None

    def __call__(self, batches: Sequence[RowBatch], path: Path) -> Shard:
        parsed_rows = [row for batch in batches for row in batch()]
        checked_rows = [
            row.to_dropped(*error)
            if isinstance(row, Row) and (error := find_structural_error(row.pair))
            else row
            for row in parsed_rows
        ]
        valid_rows = [row for row in checked_rows if isinstance(row, Row)]
        decontaminated_rows = iter(mark_contaminated_rows(valid_rows, self.benchmarks))
        rows = [next(decontaminated_rows) if isinstance(row, Row) else row for row in checked_rows]

        pairs = [row.pair for row in rows if isinstance(row, Row)]
        sources, categories, refusals = CategoryEncoder(), CategoryEncoder(), CategoryEncoder()
        pair_metadata = require_fields(build_row_metadata(pairs, self.split_by), _STORED_METADATA_DTYPE)
        set_vote_fields(pair_metadata, pairs)
        pair_metadata["source"] = [sources.encode_name(pair.source) for pair in pairs]
        pair_metadata["category"] = [categories.encode_name(get_category(pair) or "") for pair in pairs]
        pair_metadata["empty_side"] = list(map(find_empty_side, pairs))
        metadata = np.zeros(len(rows), _STORED_METADATA_DTYPE)
        metadata[[isinstance(row, Row) for row in rows]] = pair_metadata
        metadata["number"] = [row.number if isinstance(row, Row) else row.row for row in rows]
        metadata["refusal"] = [
            refusals.encode_name("" if isinstance(row, Row) else row.reason) for row in rows
        ]

        table = build_pairs_table([_to_record(row) for row in rows])
        details = [None if isinstance(row, Row) else row.detail for row in rows]
        table = table.append_column("detail", pa.array(details, pa.string()))
        tally = ReadStats.from_rows(parsed_rows)
        file_stats = [
            ReadStats.from_rows(list(group)) for _, group in groupby(parsed_rows, lambda row: row.file)
        ]
        if has_several_files := len(file_stats) > 1:
            tally = replace(tally, file=os.path.commonpath([stats.file for stats in file_stats]))
        shard = Shard(
            path,
            tally,
            content=_hash_pairs(metadata),
            is_plain=pa.types.is_struct(table["prompt"].type.value_type),
            columns=[name for name in OPTIONAL_COLUMNS if table[name].null_count < len(table)],
            sources=list(sources),
            categories=list(categories),
            refusals=list(refusals),
            file_stats=file_stats if has_several_files else [],
        )
        _save_shard(shard, table.append_column("row", pa.array(metadata["number"], pa.int64())), metadata)
        return shard


def _hash_pairs(metadata: np.ndarray) -> str:
    return hashlib.sha256(metadata["winner"].tobytes() + metadata["loser"].tobytes()).hexdigest()[:32]


def _save_shard(shard: Shard, table: pa.Table, metadata: np.ndarray) -> None:
    write_table(table, shard.path)
    with write_path_atomically(shard.path.with_suffix(".npy")) as temporary_path:
        np.save(temporary_path, metadata)
    with write_path_atomically(shard.path.with_suffix(".json")) as temporary_path:
        temporary_path.write_bytes(_SHARD_ADAPTER.dump_json(shard))


def isolate_missing_input(directory: Path, key: str, name: str, missing_names: Collection[str]) -> str:
    """Return the key of a shard that has the rows of the missing input `name` from the shard `key`.

    That is a new shard if `key` also has the rows of an existing input, since those are read again.
    """
    shard = load_shard(directory, key)
    stats_by_file = {stats.file: stats for stats in shard.file_stats} if shard else {}
    if not shard or name not in stats_by_file or all(file in missing_names for file in stats_by_file):
        return key
    is_selected = shard.list_row_files() == name
    metadata = np.load(shard.path.with_suffix(".npy"))[is_selected]
    new_key = hash_texts([key, name])
    path = get_hashed_path(directory, new_key, ".parquet")
    new_shard = replace(
        shard, path=path, tally=stats_by_file[name], content=_hash_pairs(metadata), file_stats=[]
    )
    _save_shard(new_shard, shard.load_table().filter(is_selected), metadata)
    return new_key


def _to_record(row: Row | Dropped) -> dict[str, Any]:
    if isinstance(row, Row):
        return row.pair.to_record()
    return row.pair or {"meta": {"unreadable": row.raw}}


def compute_table_keys(reader: Reader, settings: ReadSettings, writer: ShardWriter) -> list[str]:
    """Return, for each table of `reader`, a hash of everything that its shards depend on."""
    shared_key_parts = [
        READING_VERSION,
        _BATCHES_PER_SHARD,
        settings.select_fields(ReadSettings),
        writer.split_by,
        writer.benchmarks and writer.benchmarks.fingerprint,
    ]
    keys = []
    for table in reader.tables:
        version = hash_file(table.path) if table.path else table.version
        key_parts = [shared_key_parts, table.name, table.source, table.licence, version]
        keys.append(hash_texts([to_canonical_json(key_parts)]))
    return keys


def _group_tables(tables: list[Table]) -> Iterator[list[int]]:
    """Yield the indices of the consecutive tables that share shards.

    The end of a group depends on a hash of the table's name, so a new file leaves other groups unchanged.
    """
    is_small = [bool(table.path and table.path.stat().st_size <= _SMALL_FILE_BYTES) for table in tables]
    # The files that are listed one by one, as by a shell's glob, count as one input.
    inputs = ["" if table.input == table.name else table.input for table in tables]
    small_file_counts = Counter(compress(inputs, is_small))
    group: list[int] = []
    for index, table in enumerate(tables):
        group.append(index)
        if (
            small_file_counts[inputs[index]] < _MIN_SMALL_FILE_COUNT
            or is_small[index : index + 2] != [True, True]
            or inputs[index + 1] != inputs[index]
            or int(hash_texts([table.name]), 16) % _MEAN_FILES_PER_SHARD == 0
            or len(group) == _MAX_FILES_PER_SHARD
        ):
            yield group
            group = []


def write_shards(
    reader: Reader, keys: list[str], writer: ShardWriter, directory: Path, executor: Executor
) -> dict[str, list[str]]:
    """Write the missing shards, given the table `keys`. Return all shard keys, by input name.

    A shard that several inputs share is listed for each.
    """
    keys_by_input: dict[str, list[str]] = {table.input: [] for table in reader.tables}

    def iter_missing_shards() -> Iterator[tuple[list[RowBatch], Path]]:
        batches_by_table = list(reader.iter_batches_by_table())
        for indices in _group_tables(reader.tables):
            batches = chain.from_iterable(batches_by_table[index] for index in indices)
            batch_groups = batched(batches, _BATCHES_PER_SHARD) if len(indices) == 1 else [tuple(batches)]
            for number, shard_batches in enumerate(batch_groups):
                key = hash_texts([*(keys[index] for index in indices), str(number)])
                for name in {reader.tables[index].input for index in indices}:
                    keys_by_input[name].append(key)
                if not load_shard(directory, key):
                    yield list(shard_batches), get_hashed_path(directory, key, ".parquet")

    error_monitor = ParseErrorMonitor()
    with create_progress_bar("Reading") as bar:
        for shard in executor.map_tasks(writer, iter_missing_shards()):
            # This only stops early at a mostly unreadable file. `Pool` reports the errors of all shards.
            for stats in shard.list_file_stats():
                error_monitor.add_stats(stats, skip_table_check=True)
            bar.update(shard.tally.rows)
    return keys_by_input
