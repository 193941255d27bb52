"""Detects the schema of each row of a table, and parses the row with that schema."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import Pair
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.cells import MAX_DEPTH, RowError, is_missing, is_too_deep
from prefsmith.data.dropped import Dropped, to_json_line
from prefsmith.data.readers.table import Batch, BrokenRow
from prefsmith.data.row import Row
from prefsmith.data.schemas.columns import RESPONSE_STEMS, Columns
from prefsmith.data.schemas.listwise import Candidate, ResponseListSchema, merge_repeated_responses
from prefsmith.data.schemas.pair_builder import PairBuilder
from prefsmith.data.schemas.pairwise import ChosenRejectedSchema, SideBySideSchema, UnpairedRecordSchema
from prefsmith.data.schemas.pointwise import PointwiseSchema, find_rating_column
from prefsmith.data.schemas.ratings import RatingScale

Schema = ChosenRejectedSchema | SideBySideSchema | ResponseListSchema | PointwiseSchema | UnpairedRecordSchema

_MAX_CACHED_SCHEMAS = 1000


class SchemaError(PrefsmithError):
    """A table's rows can be decoded, but the meaning of its columns or labels is ambiguous."""


@dataclass(frozen=True, slots=True)
class PromptGroup:
    """The rows that share one prompt, with their row numbers. Each row has one response."""

    rows: list[tuple[int, dict[str, Any]]]
    is_tied: bool = False  # `Row.is_tied`, for the only row of a group that was split.


@dataclass(frozen=True, slots=True)
class _RatedRow:
    number: int
    raw: dict[str, Any]
    schema: PointwiseSchema
    candidate: Candidate


@dataclass
class TableParser:
    """Parses any batch of one table independently of the other batches. Rows may differ in schema."""

    file: str
    source: str
    licence: str | None
    settings: ReadSettings
    is_only_input: bool = True
    # A row with a subset of these columns has their schema, and its other cells are empty.
    default_columns: tuple[str, ...] = ()
    # The distinct normalized winners and votes of the table, which determine what numeric labels mean.
    label_values: set[str] | None = None
    scales: Mapping[str, RatingScale] = field(default_factory=dict)  # By rating column.
    keep_unpaired: bool = False  # Whether to yield unpaired feedback.
    keep_unrated: bool = False  # Whether that includes single responses without a rating.
    _schema_cache: dict[tuple[Any, ...], tuple[Columns, Schema | None]] = field(
        default_factory=dict, repr=False
    )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_schema_cache": {}}

    def parse_batch(self, batch: Batch) -> Iterator[Row | Dropped]:
        """Yield a `Row` for each pair in `batch`, and a `Dropped` for each row that gives no pair."""
        for row_number, row in batch():
            if isinstance(row, BrokenRow):
                yield Dropped(self.file, row_number, row.reason, row.error, raw=row.text)
            elif isinstance(row, PromptGroup):
                yield from self._parse_group(row)
            else:
                yield from self._parse_row(row_number, row)

    def get_schema(self, row: dict[str, Any]) -> tuple[Columns, Schema | None]:
        """Return the columns of `row` and its schema, or None if none matches. Cached by column names."""
        is_unpaired_record = row.get("status") == "unpaired"
        # A table of both pairs and rated responses has empty `chosen` and `rejected` cells in some rows.
        has_only_response = _is_blank(row.get("chosen", True)) and _is_blank(row.get("rejected", True))
        key = is_unpaired_record, has_only_response, *row
        if (entry := self._schema_cache.get(key)) is None:
            if len(self._schema_cache) > _MAX_CACHED_SCHEMAS:
                self._schema_cache.clear()
            uses_default_columns = row.keys() <= set(self.default_columns)
            columns = Columns(self.default_columns if uses_default_columns else row, self.settings.columns)
            if has_only_response and columns.find_by_role("response") and find_rating_column(columns):
                names = (name for name in columns.names if name not in ("chosen", "rejected"))
                columns = Columns(names, self.settings.columns)
            try:
                if is_unpaired_record:
                    schema: Schema | None = UnpairedRecordSchema(self._create_builder(columns))
                else:
                    columns, schema = self._detect_chat_log(columns) or (
                        columns,
                        self._detect_schema(columns),
                    )
                if isinstance(schema, SideBySideSchema) and self.label_values is not None:
                    schema.label_parser.resolve_numeric_labels(
                        self.label_values, self.settings.winner_values, self.is_only_input
                    )
            except PrefsmithError as error:
                raise SchemaError(f"{self.file}: {error}") from None
            entry = self._schema_cache[key] = columns, schema
        return entry

    def _parse_row(self, row_number: int, row: Any) -> Iterable[Row | Dropped]:
        try:
            if not isinstance(row, dict):
                raise RowError("broken_row", "the row is not an object. Give each pair as {...}")
            _check_depth(row)
            columns, schema = self.get_schema(row)
            if schema is None:
                raise RowError(
                    "unknown_columns",
                    f"the columns are {columns}. Specify which hold the prompt and the responses with "
                    "--columns ROLE=NAME",
                )
            if isinstance(schema, PointwiseSchema):
                return self._parse_group(PromptGroup([(row_number, row)]))
            cells = columns.extract_cells(row)
            if isinstance(schema, ResponseListSchema):
                results = schema.parse_responses(cells, self.keep_unpaired)
                response_count = sum(isinstance(result, Pair) for result in results)
                is_tied = response_count > 1 and self.settings.pairing != "none"
                return [self._build_row(row_number, row, result, is_tied) for result in results]
            if isinstance(schema, UnpairedRecordSchema):
                if not self.keep_unpaired:
                    raise RowError("unpaired", "the row rates one response, and this command needs pairs")
                return [Row(self.file, row_number, schema.parse_record(cells, self.keep_unrated))]
            return [Row(self.file, row_number, pair) for pair in schema.parse_pairs(cells)]
        except RowError as error:
            return [self._build_dropped_row(row_number, row, error)]

    def classify_group(self, group: PromptGroup) -> Literal["pairs", "tied", "unpaired"]:
        """Return whether `group` gives pairs or unpaired feedback. "tied" is feedback that would be ties."""
        rated_rows = [row for row in self._parse_candidates(group) if isinstance(row, _RatedRow)]
        # Scores on different scales are not comparable.
        if len({row.schema.scale.bounds for row in rated_rows}) > 1:
            return "unpaired"
        candidates = [row.candidate for row in rated_rows]
        if self.settings.pairing == "none" and all(candidate.score is None for candidate in candidates):
            return "unpaired"
        if not rated_rows or not rated_rows[0].schema.is_feedback(candidates):
            return "pairs"
        scores = [candidate.score for candidate in merge_repeated_responses(candidates)]
        return "tied" if len(scores) > 1 and len(set(scores)) == 1 else "unpaired"

    def _parse_candidates(self, group: PromptGroup) -> Iterator[_RatedRow | Dropped]:
        for row_number, row in group.rows:
            columns, schema = self.get_schema(row)
            assert isinstance(schema, PointwiseSchema)
            try:
                _check_depth(row)
                yield _RatedRow(row_number, row, schema, schema.parse_candidate(columns.extract_cells(row)))
            except RowError as error:
                yield self._build_dropped_row(row_number, row, error)

    def _parse_group(self, group: PromptGroup) -> Iterator[Row | Dropped]:
        """Pair the responses of `group`. Every pair gets the row number of the first valid row."""
        rated_rows = []
        for row in self._parse_candidates(group):
            if isinstance(row, Dropped):
                yield row
            else:
                rated_rows.append(row)
        if not rated_rows:
            return
        row_number, schema = rated_rows[0].number, rated_rows[-1].schema
        candidates = [row.candidate for row in rated_rows]
        try:
            is_single = self.keep_unpaired and len(candidates) == 1
            if is_single and (candidates[0].score is None or schema.is_feedback(candidates)):
                pairs = [schema.build_feedback(candidates[0].metadata, candidates[0], self.keep_unrated)]
            else:
                pairs = schema.build_pairs(candidates)
            yield from [Row(self.file, row_number, pair, group.is_tied) for pair in pairs]
        except RowError as error:
            yield from (self._build_dropped_row(row.number, row.raw, error) for row in rated_rows)

    def _build_row(self, row_number: int, row: Any, result: Pair | RowError, is_tied: bool) -> Row | Dropped:
        if isinstance(result, Pair):
            return Row(self.file, row_number, result, is_tied and result.status == "unpaired")
        return self._build_dropped_row(row_number, result.cells or row, result)

    def _build_dropped_row(self, row_number: int, row: Any, error: RowError) -> Dropped:
        raw = to_json_line(row).decode().rstrip() if is_too_deep(row) else row
        return Dropped(self.file, row_number, error.reason, str(error), raw=raw)

    def _create_builder(self, columns: Columns) -> PairBuilder:
        return PairBuilder(columns, self.source, self.licence, self.settings.licences)

    def _detect_chat_log(self, columns: Columns) -> tuple[Columns, Schema | None] | None:
        """Return the columns and the schema of a rated conversation whose last message is the response."""
        dialogue_column = columns.find_by_name("messages", "conversations", "conversation")
        if (
            not dialogue_column
            or dialogue_column in columns.mapped_columns.values()
            or not find_rating_column(columns)
            or columns.find_by_name("rejected_response", "rejected_messages")
            or self._detect_schema(columns)
        ):
            return None
        columns = Columns(columns.names, self.settings.columns | {"response": dialogue_column})
        return columns, self._detect_schema(columns)

    def _detect_schema(self, columns: Columns) -> Schema | None:
        """Return the schema that the user's mapping implies, or else the first that matches `columns`."""
        builder = self._create_builder(columns)
        mapped = columns.mapped_columns
        if "response_a" in mapped and "response_b" in mapped:
            return SideBySideSchema(columns, builder, {"a": mapped["response_a"], "b": mapped["response_b"]})
        if "responses" in mapped:
            return ResponseListSchema(columns, builder, self.settings, self.scales, [mapped["responses"]])
        if "response" in mapped:
            return PointwiseSchema(columns, builder, self.settings, self.scales, mapped["response"])

        chosen_column = columns.find_by_role("chosen")
        rejected_column = columns.find_by_role("rejected")
        if chosen_column and rejected_column:
            if "winner" in mapped:
                return SideBySideSchema(columns, builder, {"a": chosen_column, "b": rejected_column})
            if "votes" in mapped:
                raise PrefsmithError(
                    f"votes cannot name '{chosen_column}' or '{rejected_column}'. Specify the order in "
                    "which the voters saw them: --columns response_a=NAME,response_b=NAME."
                )
            return ChosenRejectedSchema(columns, builder, chosen_column, rejected_column)

        # Next to `responses`, columns such as `answer_a` are the options of a multiple-choice prompt.
        has_options = "responses" in columns.names and not columns.find_numbered("response")
        numbered_columns = {} if has_options else columns.find_numbered(*RESPONSE_STEMS)
        response_column = columns.find_by_role("response")
        if response_column and (base_column := columns.find_by_name("response_base")):  # Magpie Ultra
            numbered_columns = {"": response_column, "base": base_column}
        if len(numbered_columns) == 2:
            return SideBySideSchema(columns, builder, numbered_columns)
        if not builder.prompt_column:
            return None
        if list_columns := list(numbered_columns.values()) or columns.find_all_by_role("responses")[:1]:
            return ResponseListSchema(columns, builder, self.settings, self.scales, list_columns)
        if response_column and (find_rating_column(columns) or columns.find_by_role("refusal")):
            return PointwiseSchema(columns, builder, self.settings, self.scales, response_column)
        return None


def _is_blank(value: Any) -> bool:
    return is_missing(value) or value == ""


def _check_depth(row: dict[str, Any]) -> None:
    if is_too_deep(row):
        raise RowError("broken_row", f"the row is nested over {MAX_DEPTH} levels deep. Flatten or remove it")
