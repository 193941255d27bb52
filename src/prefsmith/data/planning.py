"""Determines how to read a table from a sample of its rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from pydantic_core import from_json

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.annotations import Annotations, load_annotations
from prefsmith.data.cells import RowError
from prefsmith.data.dropped import Dropped, format_name_list
from prefsmith.data.grouping import iter_grouped_rows, iter_list_batches
from prefsmith.data.rating_scan import RatingsByColumn, collect_ratings, resolve_scales
from prefsmith.data.readers.table import Batch, Table
from prefsmith.data.row import Row
from prefsmith.data.schemas.columns import Columns
from prefsmith.data.schemas.detection import SchemaError, TableParser
from prefsmith.data.schemas.exports import EXPORTS, Export
from prefsmith.data.schemas.listwise import ResponseListSchema
from prefsmith.data.schemas.pairwise import SideBySideSchema, UnpairedRecordSchema
from prefsmith.data.schemas.pointwise import PointwiseSchema
from prefsmith.data.schemas.ratings import UNSCANNED_COLUMN, is_undirected_column
from prefsmith.data.selection import is_export_row, select_rows

_SAMPLE_ROW_COUNT = 500
_MAX_LABEL_VALUES = 100
_EXPORT_SAMPLE_ROW_COUNT = 50
# A user who maps one of these roles to a column of a table has described its format.
_RESPONSE_ROLES = {"chosen", "rejected", "response_a", "responses", "response"}
# A user who maps one of these roles has chosen other labels than an annotation tool's answers.
_LABEL_ROLES = {"winner", "votes", "strength", "score_a", *_RESPONSE_ROLES} - {"response_a"}


@dataclass(frozen=True)
class ReadPlan:
    """How to read one table."""

    table: Table  # The rows to parse: those that `export` or the role `rows` selects, or else all.
    parser: TableParser
    needs_grouping: bool
    has_response_lists: bool
    column_names: list[str]
    mapped_roles: set[str]
    has_decisions: bool
    has_labels: bool  # Whether the sample has a labelled pair or a rated response.
    sample_ratings: RatingsByColumn  # `parser.scales` is inferred from these until `Reader` replaces it.
    export: Export | None = None

    def iter_batches(self) -> Iterator[Batch]:
        if not self.needs_grouping and not self.has_response_lists:
            return self.table.iter_batches()
        rows = iter_grouped_rows(self.table, self.parser) if self.needs_grouping else self.table.iter_rows()
        return iter_list_batches(rows, self.parser)

    def describe_rating_scales(self) -> list[str]:
        return [
            f"{scale.description} for '{column}'"
            for column, scale in self.parser.scales.items()
            if scale.bounds and scale.description and column != UNSCANNED_COLUMN
            if self.has_labels or not is_undirected_column(column)  # Otherwise its rows are rejected.
        ]

    def iter_rows(self) -> Iterator[Row | Dropped]:
        return chain.from_iterable(map(self.parser.parse_batch, self.iter_batches()))


def build_read_plan(table: Table, settings: ReadSettings, is_only_input: bool) -> ReadPlan:
    """Return the plan of the standard schemas if it finds labels, or else that of a matching export.

    The answers in an annotation tool's export override the labels that the standard schemas find.

    Raises:
        PrefsmithError: The file is invalid or empty.
        SchemaError: The meaning of its columns is ambiguous.
    """
    if selected_table := apply_rows_path(table, settings):
        plan = _build_standard_plan(selected_table, settings, is_only_input)
        return replace(plan, mapped_roles=plan.mapped_roles | {"rows"})
    rows = (row for _, row in table.iter_rows())
    first_rows = list(islice(rows, _SAMPLE_ROW_COUNT))
    sample = [row for row in first_rows[:_EXPORT_SAMPLE_ROW_COUNT] if isinstance(row, dict)]
    if (annotations := load_annotations(table, sample)) and (
        settings.columns.get("votes") in annotations.answers
        or not _find_mapped_roles(sample, settings) & _LABEL_ROLES
    ):
        return _build_annotation_plan(table, annotations, settings, is_only_input)
    try:
        plan = _build_standard_plan(table, settings, is_only_input, chain(first_rows, rows))
    except SchemaError:
        if export_plan := _find_export_plan(table, settings, is_only_input):
            return export_plan
        raise
    return plan if plan.has_labels else _find_export_plan(table, settings, is_only_input) or plan


def apply_rows_path(table: Table, settings: ReadSettings) -> Table | None:
    """Return the rows at the path of the role `rows`, or None if that is unset or `table` lacks it."""
    documents = table.to_document_table()
    if "rows" in settings.columns and "rows" in _find_mapped_roles(load_sample(documents), settings):
        return select_rows(documents, settings.columns["rows"])
    return None


def load_sample(table: Table, row_count: int = _EXPORT_SAMPLE_ROW_COUNT) -> list[dict[str, Any]]:
    """Return the objects among the first `row_count` rows."""
    return [row for _, row in islice(table.iter_rows(), row_count) if isinstance(row, dict)]


def _find_mapped_roles(sample: list[dict[str, Any]], settings: ReadSettings) -> set[str]:
    distinct_names = set(map(tuple, sample))
    return {role for names in distinct_names for role in Columns(names, settings.columns).mapped_columns}


def _build_annotation_plan(
    table: Table, annotations: Annotations, settings: ReadSettings, is_only_input: bool
) -> ReadPlan:
    """Return the plan whose labels are the answers, or one without labels. Raise if there is neither."""
    answered_table = annotations.table  # The first rows of `table` may have no answers.
    exports = [annotations.build_export(settings.columns), *_iter_exports(answered_table, settings)]
    answered_plan = _find_labelled_plan(answered_table, filter(None, exports), settings, is_only_input)
    if answered_plan and answered_plan.export:
        plan = _build_export_plan(table, answered_plan.export, settings, is_only_input)
        return replace(plan, has_labels=True)
    has_imported_labels = bool(annotations.reviewed_fields)
    with suppress(SchemaError):
        plan = _build_standard_plan(table, settings, is_only_input)
        if plan.parser.default_columns and not plan.has_labels:
            return plan
        has_imported_labels |= plan.has_labels
    message = annotations.describe_ambiguity()
    if has_imported_labels:
        flag = f"rows={annotations.container or '@'}"
        if annotations.reviewed_fields and not annotations.container:
            flag = "chosen={},rejected={}".format(*annotations.reviewed_fields)
        message += f" To ignore the answers and keep the imported labels, give --columns {flag}."
    raise SchemaError(message)


def _find_export_plan(table: Table, settings: ReadSettings, is_only_input: bool) -> ReadPlan | None:
    return _find_labelled_plan(table, _iter_exports(table, settings), settings, is_only_input)


def _iter_exports(table: Table, settings: ReadSettings) -> Iterator[Export]:
    """Yield the exports whose condition holds, unless the user has mapped the responses of `table`."""
    sample = load_sample(table)
    if not sample or _find_mapped_roles(sample, settings) & _RESPONSE_ROLES:
        return
    max_mismatch_count = len(sample) // 10
    for export in EXPORTS:
        mismatches = (row for row in sample if not is_export_row(row, export.condition))
        if next(islice(mismatches, max_mismatch_count, None), None) is None:
            yield export


def _find_labelled_plan(
    table: Table, exports: Iterable[Export], settings: ReadSettings, is_only_input: bool
) -> ReadPlan | None:
    """Return the plan of the first of `exports` whose rows have labels."""
    for export in exports:
        with suppress(SchemaError):
            if (plan := _build_export_plan(table, export, settings, is_only_input)).has_labels:
                return plan
    return None


def _build_export_plan(table: Table, export: Export, settings: ReadSettings, is_only_input: bool) -> ReadPlan:
    export_table = select_rows(table, export)
    user_roles = _find_mapped_roles(load_sample(export_table), settings)
    export_columns = {role: name for role, name in export.columns.items() if role not in user_roles}
    export_settings = settings.model_copy(update={"columns": settings.columns | export_columns})
    plan = _build_standard_plan(export_table, export_settings, is_only_input, is_export=True)
    return replace(plan, mapped_roles=plan.mapped_roles - set(export_columns), export=export)


def _build_standard_plan(
    table: Table,
    settings: ReadSettings,
    is_only_input: bool,
    rows: Iterator[Any] | None = None,
    is_export: bool = False,
) -> ReadPlan:
    """`rows` are those of `table`, if the caller has opened it: a JSON document is parsed at each opening."""
    remaining_rows = rows or (row for _, row in table.iter_rows())
    first_rows = list(islice(remaining_rows, _SAMPLE_ROW_COUNT))
    if not first_rows:
        raise PrefsmithError(f"{table.name} has no rows. Give a file with at least one pair.")
    sample = [row for row in first_rows if isinstance(row, dict)]

    parser = TableParser(table.name, table.source, table.licence, settings, is_only_input)
    recognised_columns = [tuple(row) for row in sample if parser.get_schema(row)[1]]
    parser.default_columns = max(recognised_columns, key=len, default=())
    # Detection is a large part of the time for a small file, so it is repeated only if its result can change.
    if any(tuple(row) != parser.default_columns for row in sample):
        parser = replace(parser, _schema_cache={})
    schemas = [parser.get_schema(row) for row in sample]

    label_values = _collect_label_values(parser, sample)
    has_side_by_side_rows = any(isinstance(schema, SideBySideSchema) for _, schema in schemas)
    # Numeric labels need a full scan: 1 means the second response if 0 occurs, and the first if 2 occurs.
    if has_side_by_side_rows and not any(map(str.isalpha, label_values)):
        label_values = _collect_label_values(parser, chain(sample, remaining_rows))
    parser.label_values = label_values
    sample_ratings = collect_ratings(parser, sample)
    if has_side_by_side_rows or sample_ratings:
        scales = resolve_scales(sample_ratings, settings.rating_scale, is_only_input)
        parser = replace(parser, scales=scales, _schema_cache={})
    _check_implicit_prompts(parser, sample)
    if not is_export:  # An export has its rating in the column of the highest precedence.
        _check_one_rating_column(parser, sample)

    mapped_roles = {role for columns, _ in schemas for role in columns.mapped_columns} - {"rows"}
    mapped_roles &= settings.columns.keys()
    for row, (columns, schema) in zip(sample, schemas, strict=True):
        if isinstance(schema, ResponseListSchema):
            with suppress(RowError):  # Reported when the row is parsed.
                mapped_roles |= schema.find_nested_roles(columns.extract_cells(row))
    needs_grouping = any(isinstance(schema, PointwiseSchema) for _, schema in schemas)
    has_feedback = needs_grouping or any(isinstance(schema, UnpairedRecordSchema) for _, schema in schemas)
    return ReadPlan(
        table=table,
        parser=parser,
        needs_grouping=needs_grouping,
        has_response_lists=any(isinstance(schema, ResponseListSchema) for _, schema in schemas),
        column_names=list(sample[0]) if sample else [],
        mapped_roles=mapped_roles,
        sample_ratings=sample_ratings,
        has_decisions=any(map(_is_decision_row, sample)),
        has_labels=any(
            row.pair.status != "unlabelled"
            if isinstance(row, Row)
            else has_feedback and not row.is_read_error
            for row in islice(parser.parse_batch(lambda: enumerate(sample)), _SAMPLE_ROW_COUNT)
        ),
    )


def _is_decision_row(row: dict[str, Any]) -> bool:
    # `score` and `judge` move the columns that they do not read to `meta`.
    meta = row.get("meta")
    if isinstance(meta, str) and '"p_right"' in meta:
        with suppress(ValueError):
            meta = from_json(meta)
    cells = row | meta if isinstance(meta, dict) else row
    return "p_right" in cells and cells.get("decision") in ("keep", "flip", "drop")


def _check_implicit_prompts(parser: TableParser, sample: list[dict[str, Any]]) -> None:
    """Raise if over 10% of the rows without a prompt column have no prompt in their responses either.

    The prompt is then probably in an unrecognised column, and a common prefix of two responses must not be
    mistaken for it.
    """
    implicit_prompt_rows = [row for row in sample if not parser.get_schema(row)[0].find_by_role("prompt")]
    failed_rows = [
        row
        for row in parser.parse_batch(lambda: enumerate(implicit_prompt_rows))
        if isinstance(row, Dropped) and row.reason == "empty_prompt"
    ]
    if len(failed_rows) > len(implicit_prompt_rows) / 10:
        raise SchemaError(
            f"{parser.file}: no prompt is among the columns {format_name_list(failed_rows[0].raw)}, nor at "
            "the start of both responses. Name its column: --columns prompt=NAME."
        )


def _check_one_rating_column(parser: TableParser, sample: list[dict[str, Any]]) -> None:
    """Raise if the single responses in `sample` have different ratings in two columns."""
    rows_by_schema = defaultdict(list)
    for row in sample:
        rows_by_schema[parser.get_schema(row)].append(row)
    for (columns, schema), rows in rows_by_schema.items():
        if isinstance(schema, PointwiseSchema) and (names := schema.find_other_rating_columns(columns, rows)):
            choices = " or ".join(f"--columns score={name}" for name in (schema.rating_column, *names))
            raise PrefsmithError(
                f"{parser.file}: more than one column could be the rating. Choose with {choices}."
            )


def _collect_label_values(parser: TableParser, rows: Iterable[Any]) -> set[str]:
    """Return the distinct normalized labels of the side-by-side rows among `rows`."""
    label_values: set[str] = set()
    for row in rows:
        if not isinstance(row, dict):
            continue
        columns, schema = parser.get_schema(row)
        if isinstance(schema, SideBySideSchema) and len(label_values) < _MAX_LABEL_VALUES:
            try:
                label_values.update(schema.label_parser.list_label_values(columns.extract_cells(row)))
            except RowError:
                continue  # Reported when the row is parsed.
    return label_values
