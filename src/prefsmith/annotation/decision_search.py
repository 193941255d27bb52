"""Search over the decisions in `decisions/`, one Parquet row group at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic_core import from_json

from prefsmith.core.pair import Pair
from prefsmith.data.row import Row
from prefsmith.data.writing import decode_record
from prefsmith.judging.message_display import DATA_ROLES, list_displayed_texts

# "gold" is a row whose decision is "drop" because `curated/` has it, or a near duplicate, with a gold label.
DecisionGroup = Literal["keep", "flip", "gold", "drop"]

_PAGE_SIZE = 10
_MESSAGE_COLUMNS = ("prompt", "chosen", "rejected")
_GOLD_DETAIL_PREFIX = "the gold label"


def search_decisions(
    workspace: Path, group: DecisionGroup | None, text: str, start_index: int
) -> tuple[list[dict[str, Any]], int | None]:
    """Return a page of matching rows from `start_index` on, and the index of the next match, if any."""
    rows: list[dict[str, Any]] = []
    for group_offset, file, group_index in _iter_row_groups(workspace, start_index):
        local_indices = np.flatnonzero(_match_rows(file, group_index, group, text))
        local_indices = local_indices[local_indices + group_offset >= start_index]
        if not len(local_indices):
            continue
        table = file.read_row_group(group_index)
        for local_index in local_indices.tolist():
            if len(rows) == _PAGE_SIZE:
                return rows, group_offset + local_index
            rows.append(_decode_row(table, local_index, group_offset))
    return rows, None


def count_decisions(workspace: Path, group: DecisionGroup | None, text: str) -> dict[str, int]:
    """Return the number of matching rows and of all rows. A `text` makes it read every message."""
    counts = {"matching": 0, "total": 0}
    for _, file, group_index in _iter_row_groups(workspace, 0):
        is_match = _match_rows(file, group_index, group, text)
        counts["matching"] += int(is_match.sum())
        counts["total"] += len(is_match)
    return counts


def read_decision_row(workspace: Path, row_index: int) -> dict[str, Any] | None:
    """Return the decision row at `row_index`, or None if the index is out of range."""
    for group_offset, file, group_index in _iter_row_groups(workspace, row_index):
        return _decode_row(file.read_row_group(group_index), row_index - group_offset, group_offset)
    return None


def to_pair_row(row: dict[str, Any]) -> Row | None:
    """Convert a decision row to a `Row`. Return None if its input could not be parsed as a pair."""
    if not row["id"]:
        return None
    pair = Pair(
        row["prompt"],
        row["chosen"],
        row["rejected"],
        row["source"] or "",
        tools=row.get("tools"),
        id=row["id"],
    )
    return Row(row["file"], row["row"], pair)


def _decode_row(table: pa.Table, local_index: int, group_offset: int) -> dict[str, Any]:
    row = table.slice(local_index, 1)
    extra_fields = {"row_index": group_offset + local_index, "group": _classify_rows(row)[0].as_py()}
    return decode_record(row.to_pylist()[0]) | extra_fields


def _classify_rows(table: pa.Table) -> pa.ChunkedArray:
    """Return the `DecisionGroup` of each row."""
    is_gold = pc.and_(
        pc.equal(table["reason"], "in_gold"), pc.starts_with(table["detail"], _GOLD_DETAIL_PREFIX)
    )
    return pc.if_else(is_gold, "gold", table["decision"])


def _match_rows(file: Any, group_index: int, group: DecisionGroup | None, text: str) -> np.ndarray:
    """Return a mask of the matching rows of a row group, reading only the columns that the query needs."""
    is_match = np.ones(file.metadata.row_group(group_index).num_rows, bool)
    if group:
        groups = _classify_rows(file.read_row_group(group_index, ["decision", "reason", "detail"]))
        is_match &= pc.equal(groups, group).to_numpy()
    if text and is_match.any():
        columns = ["id", "source", "reason", *_MESSAGE_COLUMNS]
        is_match &= _match_text(file.read_row_group(group_index, columns), text)
    return is_match


def _iter_row_groups(workspace: Path, start_index: int) -> Iterator[tuple[int, Any, int]]:
    """Yield (index of the first row, file, group index) for each row group that ends after `start_index`."""
    group_offset = 0
    for path in sorted((workspace / "decisions").glob("*.parquet")):
        with pq.ParquetFile(path) as file:
            for group_index in range(file.num_row_groups):
                row_count = file.metadata.row_group(group_index).num_rows
                if group_offset + row_count > start_index:
                    yield group_offset, file, group_index
                group_offset += row_count


def _extract_displayed_texts(messages: pa.Array) -> pa.Array:
    """Return the text that the page shows for each of `messages`, which are structs or JSON strings."""
    if not pa.types.is_struct(messages.type):
        decoded = list(map(from_json, messages.storage.to_pylist()))
    elif pc.any(pc.is_in(messages.field("role"), pa.array(DATA_ROLES))).as_py():
        decoded = messages.to_pylist()
    else:
        return messages.field("content")
    return pa.array(["\n".join(list_displayed_texts(message)) for message in decoded], pa.string())


def _match_text(table: pa.Table, text: str) -> np.ndarray:
    """Return a mask of the rows whose id, source, reason or displayed text contains `text`, ignoring case."""

    def contains_text(strings: Any) -> np.ndarray:
        matches = pc.match_substring(strings.cast(pa.string()), text, ignore_case=True)
        return matches.fill_null(False).to_numpy(zero_copy_only=False)

    is_match = contains_text(table["id"]) | contains_text(table["source"]) | contains_text(table["reason"])
    for column in _MESSAGE_COLUMNS:
        message_lists = table[column].combine_chunks()
        contents = _extract_displayed_texts(message_lists.flatten())
        is_match[pc.list_parent_indices(message_lists).to_numpy()[contains_text(contents)]] = True
    return is_match
