"""Parsing of annotators' answers from spreadsheets of the queue."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from prefsmith.annotation.spreadsheets.writer import COLUMN_WIDTHS, ID_PREFIX, order_for_sheet
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import normalize_name
from prefsmith.data.cells import is_missing, truncate_repr
from prefsmith.data.readers.discovery import Inputs, open_tables
from prefsmith.data.readers.table import BrokenRow, Table
from prefsmith.judging.response_schemas import Attributes
from prefsmith.workspace.label_store import LabelStore, Selection
from prefsmith.workspace.votes import TIE, UNDECIDED, Label, get_default_labeller

_COLUMN_ALIASES = {normalize_name(name): name for name in COLUMN_WIDTHS} | {
    "labeler": "labeller",
    "annotator": "labeller",
}
_CHOICE_ALIASES = {
    **dict.fromkeys(("a", "responsea", "left", "first"), "a"),
    **dict.fromkeys(("b", "responseb", "right", "second"), "b"),
    **dict.fromkeys(("tie", "tied", "equal", "same", "both", "neither"), TIE),
    **dict.fromkeys(("cannotdecide", "cantdecide", "undecided", "unsure"), UNDECIDED),
}
_TEXT_ATTRIBUTES = ("qualities", "guideline")
_MAX_REPORTED_ERRORS = 5


@dataclass(frozen=True)
class SheetAnswers:
    labels: list[Label]
    blank_count: int


def read_answers(files: Inputs, workspace: Path, store: LabelStore, annotator: str | None) -> SheetAnswers:
    """Parse the labels in `files`. `annotator` is the name for rows without a labeller.

    Raises:
        PrefsmithError: Any row is invalid, so that no spreadsheet is partially imported.
    """
    selections = {selection.pair_id: selection for selection in store.list_selections()}
    # A file that is imported again without a name keeps the labeller of its earlier import.
    stored_labellers = {(label.pair_id, label.origin): label.labeller for label in store.list_answers()}
    labels: dict[tuple[str, str, str], Label] = {}
    errors = []
    blank_count = 0
    for table in open_tables(files, lambda name: normalize_name(name) in _COLUMN_ALIASES):
        origin = _get_origin(table, workspace)
        for row_number, cells in _iter_rows(table):
            try:
                if not (label := _parse_label(cells, selections, origin)):
                    blank_count += 1
                    continue
                fallback_labeller = stored_labellers.get(
                    (label.pair_id, origin), get_default_labeller(origin)
                )
                labeller = label.labeller or annotator or fallback_labeller
                key = (label.pair_id, labeller, origin)
                first_label = labels.setdefault(key, replace(label, labeller=labeller))
                if first_label.winner != label.winner:
                    raise ValueError("an earlier row gives this pair a different winner")
            except ValueError as error:
                errors.append(f"{table.name}, row {row_number}: {error}.")
    if errors:
        message = " ".join(errors[:_MAX_REPORTED_ERRORS])
        if len(errors) > _MAX_REPORTED_ERRORS:
            message += f" {len(errors) - _MAX_REPORTED_ERRORS} more rows are invalid."
        raise PrefsmithError(f"{message} No label was imported.")
    return SheetAnswers(list(labels.values()), blank_count)


def _get_origin(table: Table, workspace: Path) -> str:
    """Identify `table` by its full path, because two annotators' copies of a file have the same name."""
    if not table.path:
        return table.name
    path = table.path.resolve()
    workspace = workspace.resolve()
    return (path.relative_to(workspace) if path.is_relative_to(workspace) else path).as_posix()


def _iter_rows(table: Table) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's number and its stripped cell texts, by canonical column name."""
    for row_number, row in table.iter_rows():
        if not isinstance(row, dict):
            error = row.error if isinstance(row, BrokenRow) else "the row has no named columns"
            raise PrefsmithError(f"{table.name}, row {row_number}: {error}.")
        cells = {_COLUMN_ALIASES.get(normalize_name(str(name)), ""): value for name, value in row.items()}
        if not {"id", "winner"} <= cells.keys():
            raise PrefsmithError(
                f"{table.name} needs the columns id and winner, as `prefsmith labels -o` writes them."
            )
        texts = {name: "" if is_missing(value) else str(value).strip() for name, value in cells.items()}
        yield row_number, texts


def _parse_label(cells: dict[str, str], selections: Mapping[str, Selection], origin: str) -> Label | None:
    """Return the row's label, or None if its winner is blank. Raise `ValueError` if the row is invalid."""
    if not cells["winner"]:
        return None
    selection = selections.get(cells["id"].lower().removeprefix(ID_PREFIX))
    if not selection or not selection.queued:
        raise ValueError(f"the id {truncate_repr(cells['id'])} was never in this workspace's queue")
    if not (choice := _CHOICE_ALIASES.get(normalize_name(cells["winner"]))):
        raise ValueError(
            f"the winner {truncate_repr(cells['winner'])} is none of a, b, tie and cannot decide"
        )
    _, response_a_hash, response_b_hash = order_for_sheet(selection.queued.pair).hashes
    # The writer escapes a formula with an apostrophe.
    entered = {name: cells[name].removeprefix("'") for name in Attributes.model_fields if name in cells}
    details = {"note": cells.get("note")} | build_attribute_details(entered, selection.guidance)
    return Label(
        pair_id=selection.pair_id,
        winner={"a": response_a_hash, "b": response_b_hash}.get(choice, choice),
        kind="gold",
        labeller=cells.get("labeller", ""),
        sampling=selection.sampling,
        origin=origin,
        shown_first=response_a_hash,
        details={name: value for name, value in details.items() if value},
    )


def build_attribute_details(entered: dict[str, str], guidance: dict[str, Any]) -> dict[str, Any]:
    """Return the `Label.details` for the attributes in `guidance`, updated from `entered`.

    An empty value clears a text attribute, and leaves a categorical attribute unchanged.

    Returns:
        Nothing if no value changed, `partial_attributes` if a categorical attribute has no value, and
        otherwise `attributes`, which the judges use.

    Raises:
        ValueError: A value is not one of its attribute's allowed values.
    """
    original = guidance.get("attributes") or dict.fromkeys(_TEXT_ATTRIBUTES, "")
    values = original | {
        name: value
        for name, value in entered.items()
        if name in _TEXT_ATTRIBUTES or (value and name in Attributes.model_fields)
    }
    try:
        attributes = Attributes(**values).model_dump()
    except ValidationError as validation_error:
        for error in validation_error.errors():
            if error["type"] != "missing":
                value, expected = truncate_repr(error["input"]), error["ctx"]["expected"]
                raise ValueError(f"the {error['loc'][0]} {value} should be {expected}") from None
        return {"partial_attributes": {name: value for name, value in values.items() if value}}
    return {"attributes": attributes} if attributes != original else {}
