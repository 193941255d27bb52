"""Groups the rows of a table by prompt, and batches rows that expand to many pairs."""

import math
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from prefsmith.data.cells import RowError
from prefsmith.data.readers.table import BATCH_ROW_COUNT, Batch, Table
from prefsmith.data.schemas.detection import PromptGroup, TableParser
from prefsmith.data.schemas.listwise import ResponseListSchema
from prefsmith.data.schemas.pointwise import PointwiseSchema

# Groups are in the order of their first rows. A row of a split group stays at its own position.
_SELECT_ROWS_BY_GROUP = """
SELECT key, kind, number, cells FROM rows
JOIN (SELECT key, MIN(rowid) AS first FROM rows GROUP BY key) USING (key)
LEFT JOIN split_groups USING (key)
ORDER BY CASE WHEN kind IS NULL THEN first ELSE rows.rowid END, rows.rowid
"""
_SELECT_ROWS_WITH_SHARED_PROMPT = """
SELECT key, number, cells FROM rows
WHERE key IN (SELECT key FROM rows WHERE typeof(key) = 'text' GROUP BY key HAVING COUNT(*) > 1)
ORDER BY key, rowid
"""


def iter_grouped_rows(table: Table, parser: TableParser) -> Iterator[tuple[int, Any]]:
    """Yield a `PromptGroup` for each prompt of the pointwise rows, and all other rows unchanged.

    A group that gives unpaired feedback is split into single rows, so that those keep their input order.
    """

    def compute_key(row_number: int, row: Any) -> str | int:
        if isinstance(row, dict):
            columns, schema = parser.get_schema(row)
            if isinstance(schema, PointwiseSchema):
                with suppress(RowError):  # Reported when the row is parsed.
                    return schema.compute_group_key(columns.extract_cells(row))
        return row_number

    # With an empty name, SQLite creates a temporary file.
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE rows (key, number, cells)")
        database.executemany(
            "INSERT INTO rows VALUES (?, ?, ?)",
            ((compute_key(number, row), number, pickle.dumps(row)) for number, row in table.iter_rows()),
        )
        database.execute("CREATE TABLE split_groups (key PRIMARY KEY, kind)")
        if parser.keep_unpaired:
            for key, records in groupby(database.execute(_SELECT_ROWS_WITH_SHARED_PROMPT), itemgetter(0)):
                if (kind := parser.classify_group(PromptGroup(_load_rows(records)))) != "pairs":
                    database.execute("INSERT INTO split_groups VALUES (?, ?)", (key, kind))
        for (key, kind), records in groupby(database.execute(_SELECT_ROWS_BY_GROUP), itemgetter(0, 1)):
            rows = _load_rows(records)
            if kind:
                yield from ((row[0], PromptGroup([row], is_tied=kind == "tied")) for row in rows)
            else:
                yield from [(rows[0][0], PromptGroup(rows))] if isinstance(key, str) else rows


def _load_rows(records: Iterable[tuple[Any, ...]]) -> list[tuple[int, Any]]:
    return [(row_number, pickle.loads(pickled_row)) for *_, row_number, pickled_row in records]


def iter_list_batches(rows: Iterable[tuple[int, Any]], parser: TableParser) -> Iterator[Batch]:
    """Batch `rows` by the number of pairs that they expand to, which can be quadratic in the list length."""
    batch = []
    pair_count = 0
    for row_number, row in rows:
        response_count = _count_responses(row, parser)
        batch.append((row_number, row))
        if parser.settings.pairing != "best-worst":
            pair_count += max(response_count, math.comb(response_count, 2))
        else:
            pair_count += response_count
        if pair_count >= BATCH_ROW_COUNT:
            yield partial(iter, batch)
            batch = []
            pair_count = 0
    if batch:
        yield partial(iter, batch)


def _count_responses(row: Any, parser: TableParser) -> int:
    if isinstance(row, PromptGroup):
        return len(row.rows)
    if isinstance(row, dict):
        columns, schema = parser.get_schema(row)
        if isinstance(schema, ResponseListSchema):
            with suppress(RowError):  # Reported when the row is parsed.
                return schema.count_responses(columns.extract_cells(row))
    return 2
