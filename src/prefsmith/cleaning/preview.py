"""`clean --preview`: show how the first rows of each input are read."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any

from prefsmith.cleaning.command import open_cleaning_reader
from prefsmith.cleaning.validation import validate_row
from prefsmith.core.settings.cleaning import CleanSettings
from prefsmith.data.display import format_pair
from prefsmith.data.dropped import format_name_list
from prefsmith.data.planning import ReadPlan
from prefsmith.data.readers.discovery import Inputs
from prefsmith.data.results import Result
from prefsmith.data.row import Row
from prefsmith.data.text.pii import redact_dropped_row, redact_pii

_MAX_TABLE_COUNT = 10
_COUNTED_PAIR_COUNT = 500
_SHOWN_PAIR_COUNT = 3


@dataclass(frozen=True)
class TablePreview:
    """How the first rows of one file, sheet or data set are read."""

    name: str
    export: str | None  # The tool whose format it has, unless it has a standard schema.
    columns: list[str]
    meta_columns: list[str]  # The columns that are kept in `meta`.
    counts: dict[str, int]  # The number of usable pairs, as "usable", and of other rows by reason.
    pairs: list[str]  # The first pairs, formatted.
    first_error: str | None
    rating_scales: list[str]

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in self.counts.items())
        lines = [
            f"{self.name}, read as {self.export}" if self.export else self.name,
            f"Columns: {format_name_list(self.columns)}.",
            f"Kept in meta: {format_name_list(self.meta_columns)}.",
            *(f"Rating scale: {description}." for description in self.rating_scales),
            f"The first {sum(self.counts.values()):,} pairs: {counts}.",
            *self.pairs,
        ]
        return "\n".join([*lines, f"First row left out: {self.first_error}"] if self.first_error else lines)


@dataclass(frozen=True)
class Preview(Result):
    """The first `tables` of `table_count`, and flags to try if one has no labels."""

    tables: list[TablePreview]
    table_count: int
    advice: str

    def __str__(self) -> str:
        sections = [*map(str, self.tables), self.advice]
        if omitted_count := self.table_count - len(self.tables):
            sections.append(f"{omitted_count:,} more files are not shown.")
        return "\n\n".join([*filter(None, sections), "Nothing was written."])


def preview(inputs: Inputs, **settings: Any) -> Preview:
    """Show how `clean` reads the first rows of each input. Nothing is written, and no judge is called.

    Args:
        inputs: Files, directories, Hub data sets or in-memory rows.
        **settings: Fields of `prefsmith.settings.CleanSettings`. Those for reading and `pii` have an effect.

    Raises:
        PrefsmithError: A setting or an input is invalid, or the columns of an input are ambiguous.
    """
    options = CleanSettings.from_values(settings)
    reader = open_cleaning_reader(inputs, options)
    pii_grade = options.pii_grade if options.pii in ("redact", "drop") else None
    tables = [_build_table_preview(plan, pii_grade) for plan in reader.plans[:_MAX_TABLE_COUNT]]
    return Preview(tables, len(reader.plans), reader.suggest_label_flags().strip())


def _build_table_preview(plan: ReadPlan, pii_grade: int | None) -> TablePreview:
    rows = list(islice(plan.iter_rows(), _COUNTED_PAIR_COUNT))
    parsed_rows = [row for row in rows if isinstance(row, Row)]
    errors = [error for row in rows if (error := validate_row(row) if isinstance(row, Row) else row)]
    first_error = errors[0] if errors else None
    names = [plan.column_names, list(parsed_rows[0].pair.meta) if parsed_rows else []]
    if pii_grade:
        first_error = first_error and redact_dropped_row(first_error, pii_grade)
        names = redact_pii(names, pii_grade)
    return TablePreview(
        name=plan.table.name,
        export=plan.export.name if plan.export else None,
        columns=names[0],
        meta_columns=names[1],
        counts={"usable": len(rows) - len(errors)} | Counter(error.reason for error in errors),
        pairs=[_format_row(row, pii_grade) for row in parsed_rows[:_SHOWN_PAIR_COUNT]],
        first_error=f"row {first_error.row}: {first_error.detail}." if first_error else None,
        rating_scales=plan.describe_rating_scales(),
    )


def _format_row(row: Row, pii_grade: int | None) -> str:
    status = f" ({row.pair.status})" if row.pair.status else ""
    return "\n".join([f"Row {row.number}{status}", *format_pair(row.pair, pii_grade)])
