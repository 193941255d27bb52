"""Export of the queue as a spreadsheet, without labels, sources or scores, and in random response order."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import write_path_atomically
from prefsmith.core.pair import STANDARD_ROLES, Message, Pair, is_plain
from prefsmith.judging.message_display import render_messages
from prefsmith.judging.prompt_templates import get_history, is_order_swapped
from prefsmith.judging.response_schemas import Attributes
from prefsmith.workspace.label_store import Selection

# The columns in order, with their widths in characters.
COLUMN_WIDTHS = {
    "id": 8,
    "conversation": 55,
    "response_a": 55,
    "response_b": 55,
    "winner": 14,
    "note": 20,
    "labeller": 12,
    **{name: 40 if field.description else 18 for name, field in Attributes.model_fields.items()},
    "protocol": 45,
    "model_check_a": 35,
    "model_check_b": 35,
}
# Prevents spreadsheet programs from parsing an id as a number.
ID_PREFIX = "pair-"

_WINNER_CHOICES = ("a", "b", "tie", "cannot decide")
# Excel limits a cell to 32,767 UTF-16 code units.
_MAX_CELL_CODE_UNITS = 32_000


def order_for_sheet(pair: Pair) -> Pair:
    """Return `pair` with response A as `chosen`. The order is a hash of the pair."""
    return pair.flipped() if is_order_swapped(pair) else pair


def write_sheet(queue: Sequence[Selection], path: Path) -> None:
    """Write `queue` to a new .xlsx or .csv file. Raise `PrefsmithError` for any other `path`."""
    writer = {".xlsx": _write_workbook, ".csv": _write_csv}.get(path.suffix.lower())
    if not writer:
        raise PrefsmithError(f"Cannot write the queue to {path}. Use an .xlsx or a .csv file name.")
    if path.exists():
        raise PrefsmithError(f"{path} exists, and may hold labels. Choose a new file name.")
    with write_path_atomically(path) as temporary_path:
        rows = [
            _build_row(selection.queued.pair, selection.guidance) for selection in queue if selection.queued
        ]
        writer(rows, temporary_path)


def _build_row(pair: Pair, guidance: dict[str, Any]) -> list[str]:
    displayed_pair = order_for_sheet(pair)
    cells = {
        "id": ID_PREFIX + pair.id,
        "conversation": _format_transcript(get_history(pair)),
        "response_a": _format_transcript(displayed_pair.chosen),
        "response_b": _format_transcript(displayed_pair.rejected),
        "protocol": guidance.get("protocol", ""),
    } | (guidance.get("attributes") or {})
    for side, response_hash in zip("ab", displayed_pair.hashes[1:], strict=True):
        if check := guidance.get("checks", {}).get(response_hash):
            cells[f"model_check_{side}"] = f"{check['outcome']}: {check['reason']}"
    return [_truncate_cell(cells.get(name, "")) for name in COLUMN_WIDTHS]


def _format_transcript(messages: list[Message]) -> str:
    if len(messages) == 1:
        return _format_message(messages[0])
    return "\n\n".join(f"{message['role'].upper()}: {_format_message(message)}" for message in messages)


def _format_message(message: Message) -> str:
    """Return the app's raw text of `message`. A plain message skips the slow Markdown rendering."""
    if is_plain(message) and message["role"] in STANDARD_ROLES:
        return message["content"]
    return render_messages([message])[0]["text"]


def _truncate_cell(text: str) -> str:
    """Remove the middle of `text` if it exceeds the cell limit."""
    encoded = text.encode("utf-16-le")  # Two bytes per code unit.
    if len(encoded) <= 2 * _MAX_CELL_CODE_UNITS:
        return text
    head = encoded[:_MAX_CELL_CODE_UNITS].decode("utf-16-le", "ignore")
    tail = encoded[-_MAX_CELL_CODE_UNITS:].decode("utf-16-le", "ignore")
    return f"{head}\n\n[The middle of this text does not fit in a cell.]\n\n{tail}"


def _write_workbook(rows: list[list[str]], path: Path) -> None:
    from xlsxwriter import Workbook

    with Workbook(path) as workbook:
        sheet = workbook.add_worksheet("queue")
        text_format = workbook.add_format({"text_wrap": True, "valign": "top", "num_format": "@"})
        sheet.write_row(0, 0, COLUMN_WIDTHS, workbook.add_format({"bold": True}))
        sheet.freeze_panes(1, 0)
        choices = {name: get_args(field.annotation) for name, field in Attributes.model_fields.items()}
        choices["winner"] = _WINNER_CHOICES
        for column_index, (name, width) in enumerate(COLUMN_WIDTHS.items()):
            sheet.set_column(column_index, column_index, width, text_format)
            if options := list(choices.get(name, ())):
                validation = {"validate": "list", "source": options}
                sheet.data_validation(1, column_index, max(1, len(rows)), column_index, validation)
            for row_index, cells in enumerate(rows, 1):
                if cells[column_index]:
                    sheet.write_string(row_index, column_index, cells[column_index], text_format)


def _write_csv(rows: list[list[str]], path: Path) -> None:
    def escape_formula(cell: str) -> str:
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    # The byte order mark makes Excel read the file as UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(COLUMN_WIDTHS)
        writer.writerows(map(escape_formula, row) for row in rows)
