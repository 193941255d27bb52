"""Replaces each row of a table with the rows that a path or an export declaration selects from it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from prefsmith.data.cells import RowError, decode_literal
from prefsmith.data.dropped import to_json_line
from prefsmith.data.readers.table import Batch, BrokenRow, Table, split_into_batches
from prefsmith.data.schemas.exports import Export
from prefsmith.data.schemas.paths import evaluate_expression, get_path_value


def select_rows(table: Table, selector: str | Export) -> Table:
    """Return the table of the rows that `selector`, which is a path or an export, finds in `table`.

    The rows keep the number of the row that contains them. If `table` is one document, they count from 1.
    """

    def iter_selected_rows() -> Iterator[tuple[int, Any]]:
        numbered_rows = table.iter_rows()
        first_rows = list(islice(numbered_rows, 2))
        for row_number, row in chain(first_rows, numbered_rows):
            for index, selected_row in enumerate(_select_from_row(row, selector), 1):
                yield index if len(first_rows) == 1 else row_number, selected_row

    def iter_batches() -> Iterator[Batch]:
        return split_into_batches(iter_selected_rows())

    return replace(table, iter_batches=iter_batches)


def is_export_row(row: dict[str, Any], condition: str) -> bool:
    try:
        return bool(evaluate_expression(condition, row))
    except RowError:
        return False


def _select_from_row(row: Any, selector: str | Export) -> list[Any]:
    if not isinstance(row, dict):
        return [row]
    try:
        if isinstance(selector, str):
            selection = get_path_value(row, selector)
        elif is_export_row(row, selector.condition):
            selection = evaluate_expression(selector.rows, row)
        else:
            raise RowError("broken_row", f"the row does not match the file's format ({selector.name})")
        if (selection := decode_literal(selection)) is None:
            raise RowError("broken_row", "the row has nothing at the path of --columns rows")
        if selection == []:
            raise RowError("unpaired", "the row has no responses that were compared")
    except RowError as error:
        return [BrokenRow(to_json_line(row).decode().rstrip(), str(error), error.reason)]
    return selection if isinstance(selection, list) else [selection]
