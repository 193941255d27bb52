"""Reads pairs from any input. Every row becomes pairs or a `Dropped` record with the reason."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import Pair
from prefsmith.core.progress import log
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.criteria import check_criterion_columns
from prefsmith.data.dropped import Dropped, format_name_list
from prefsmith.data.feedback import apply_rating_scales
from prefsmith.data.planning import ReadPlan, build_read_plan
from prefsmith.data.readers.discovery import Inputs, get_local_paths, open_tables
from prefsmith.data.readers.table import Table
from prefsmith.data.row import Row
from prefsmith.data.schemas.columns import Columns, create_column_predicate
from prefsmith.data.schemas.detection import SchemaError
from prefsmith.data.schemas.paths import compile_expression, is_expression
from prefsmith.data.suggestions import describe_missing_header, suggest_flags
from prefsmith.data.text.pii import redact_dropped_row

# Parses some rows of one table when called. It is picklable, so a worker process can do the parsing.
RowBatch = Callable[[], Iterable[Row | Dropped]]

# A table whose first rows are all unreadable is rejected after this many, without reading the rest.
_EARLY_REJECTION_ROW_COUNT = 10_000


class Reader:
    """Reads the rows of `inputs`.

    The constructor samples every table, so that an ambiguous schema raises `PrefsmithError` before a job
    starts.

    Args:
        unpaired: Yield the ratings that give no pair with a winner as unpaired feedback. Otherwise a single
            response is `Dropped`, and equally rated responses are ties.
        unrated: With `unpaired`, also yield single responses without a rating. Their `soft_label` is None.
    """

    def __init__(
        self, inputs: Inputs, settings: ReadSettings, unpaired: bool = False, unrated: bool = False
    ) -> None:
        self.tables = open_tables(inputs, create_column_predicate(settings.columns))
        self.paths: list[Path] = get_local_paths(self.tables)
        is_only_input = len(self.tables) == 1
        plans = [_plan_table(table, settings, is_only_input) for table in self.tables]
        if unrated:
            plans = [_plan_unrated_responses(plan, is_only_input) for plan in plans]
        self.plans = apply_rating_scales(plans, settings, unpaired, unrated)
        self.mapped_roles = {role for plan in self.plans for role in plan.mapped_roles}
        self._settings = settings
        check_criterion_columns((plan.table, plan.parser) for plan in self.plans)
        for description, name in self.describe_rating_scales().items():
            log.info("Reading %s with the rating scale %s.", name, description)
        for export, name in {plan.export: plan.table.name for plan in self.plans}.items():
            if export and export.assumption:
                log.warning("Reading %s as %s, assuming that %s.", name, export.name, export.assumption)

    def describe_rating_scales(self) -> dict[str, str]:
        """Return a description of each distinct rating scale, with the first table that has it."""
        descriptions: dict[str, str] = {}
        for plan in self.plans:
            for description in plan.describe_rating_scales():
                descriptions.setdefault(description, plan.table.name)
        return descriptions

    def check_mapping(self, *other_readers: Reader) -> Reader:
        """Raise if `--columns` does not fit the inputs of this reader and `other_readers`.

        That is so if it names a column that no input has, or if no row of an input is readable with it.
        """
        mapped_roles = self.mapped_roles.union(*(reader.mapped_roles for reader in other_readers))
        for role, name in self._settings.columns.items():
            if role not in mapped_roles:
                if is_expression(name):
                    compile_expression(name)  # Raises at a syntax error.
                raise PrefsmithError(
                    f"--columns {role}={name}: no input has that column. "
                    f"{self.tables[0].name} has {format_name_list(self.plans[0].column_names)}."
                )
        for reader in (self, *other_readers):
            for table, plan in zip(reader.tables, reader.plans, strict=True):
                if not plan.has_labels:
                    _check_readable(table, plan)
        return self

    def suggest_label_flags(self) -> str:
        """Return the result of `suggest_flags` for the first input in which no label was found, or ""."""
        tables = (table for table, plan in zip(self.tables, self.plans, strict=True) if not plan.has_labels)
        return next((suggest_flags(table, self._settings) for table in tables), "")

    def reject_decision_rows(self) -> Reader:
        """Raise if an input has rows of a workspace's `decisions/`, whose labels must not be trained on."""
        for table, plan in zip(self.tables, self.plans, strict=True):
            if plan.has_decisions:
                parent = table.path.parent if table.path else None
                workspace = parent.parent if parent and parent.name == "decisions" else Path("WORKSPACE")
                raise PrefsmithError(
                    f"{table.name} is curate's log of decisions: it has the labels from before flipping, and "
                    f"the test prompts. Use {workspace / 'training_set'}, the pairs that the model was "
                    f"trained on, or {workspace / 'curated'}."
                )
        return self

    def iter_batches(self) -> Iterator[RowBatch]:
        return chain.from_iterable(self.iter_batches_by_table())

    def iter_batches_by_table(self) -> Iterator[Iterator[RowBatch]]:
        """Yield an iterator over the batches of each of `tables`."""
        return map(_attach_parser, self.plans)

    def iter_rows(self) -> Iterator[Row | Dropped]:
        """Yield every pair and every dropped row. Raise if more than half of a table is unreadable."""
        error_monitor = ParseErrorMonitor()
        for batch in self.iter_batches():
            rows = list(batch())
            error_monitor.add_stats(ReadStats.from_rows(rows))
            yield from rows
        error_monitor.finish_table()

    def iter_valid_rows(self, on_skip: Callable[[Dropped], object]) -> Iterator[Row]:
        """Yield every pair, and raise at an unreadable row. `on_skip` gets readable rows without a pair."""
        for batch in self.iter_batches():
            yield from iter_valid_batch_rows(batch, on_skip)


def iter_valid_batch_rows(batch: RowBatch, on_skip: Callable[[Dropped], object]) -> Iterator[Row]:
    """Like `Reader.iter_valid_rows`, for one batch."""
    for row in batch():
        if isinstance(row, Row):
            yield row
        elif not row.is_read_error:
            on_skip(row)
        elif row.reason == "unknown_columns":
            raise PrefsmithError(str(row))
        else:
            raise PrefsmithError(f"{row} `prefsmith clean` drops and logs such rows.")


def read_pairs(
    inputs: Inputs, undecided: bool = False, unpaired: bool = False, **settings: Any
) -> Iterator[Pair]:
    """Read preference pairs, detecting the file format and the schema.

    Args:
        inputs: A file, a directory, a glob pattern, a Hub dataset id, a `datasets.Dataset`, a data frame,
            an Arrow table or a list of rows; or a list of these.
        undecided: Also yield ties and unlabelled pairs, which have a `status`. Otherwise they are skipped
            and counted in a warning.
        unpaired: Also yield ratings that give no pair with a winner, with the `status` "unpaired".
        **settings: Fields of `prefsmith.settings.ReadSettings`, such as `columns` and `pairing`.

    Returns:
        A lazy iterator over the pairs, in input order.

    Raises:
        PrefsmithError: A setting is invalid, or an input is missing, empty or ambiguous. Also raised
            during iteration, at the first unreadable row.
    """
    reader = Reader(inputs, ReadSettings.from_values(settings), unpaired).check_mapping()

    def iter_pairs() -> Iterator[Pair]:
        skip_counts: Counter[str] = Counter()
        for row in reader.iter_valid_rows(lambda dropped: skip_counts.update([dropped.reason])):
            if row.pair.status in ("tie", "unlabelled") and not undecided:
                skip_counts[row.pair.status] += 1
            else:
                yield row.pair
        if skip_counts:
            summary = ", ".join(f"{count:,} {reason}" for reason, count in skip_counts.items())
            log.warning("Skipped rows: %s.", summary)

    return iter_pairs()


@dataclass(frozen=True)
class ReadStats:
    """Counts for some rows of one table. Workspaces store the field names."""

    file: str = ""
    rows: int = 0
    faults: int = 0  # The number of unreadable rows.
    first_fault: str = ""  # The error message of the first unreadable row.

    @classmethod
    def from_rows(cls, rows: list[Row | Dropped]) -> ReadStats:
        if not rows:
            return cls()
        errors = [row for row in rows if isinstance(row, Dropped) and row.is_read_error]
        return cls(rows[0].file, len(rows), len(errors), str(errors[0]) if errors else "")


class ParseErrorMonitor:
    """Sums the `ReadStats` of consecutive batches by table, and rejects a table that is mostly unreadable."""

    def __init__(self) -> None:
        self._total = ReadStats()

    def add_stats(self, stats: ReadStats, skip_table_check: bool = False) -> None:
        """Add one batch. If it starts a new table, call `finish_table` first, unless `skip_table_check`."""
        if stats.rows and stats.file != self._total.file:
            if not skip_table_check:
                self.finish_table()
            self._total = ReadStats(stats.file)
        self._total = ReadStats(
            file=self._total.file,
            rows=self._total.rows + stats.rows,
            faults=self._total.faults + stats.faults,
            first_fault=self._total.first_fault or stats.first_fault,
        )
        if self._total.faults == self._total.rows >= _EARLY_REJECTION_ROW_COUNT:
            self.finish_table()

    def finish_table(self) -> None:
        """Raise if more than half of the current table's rows are unreadable, and warn if any are."""
        total = self._total
        if total.faults > total.rows / 2:
            raise PrefsmithError(
                f"{total.first_fault} {total.faults:,} of the {total.rows:,} rows read are not pairs."
            )
        if total.faults:
            log.warning("%s Unreadable rows dropped from this file: %d.", total.first_fault, total.faults)


def _attach_parser(plan: ReadPlan) -> Iterator[RowBatch]:
    return (partial(plan.parser.parse_batch, batch) for batch in plan.iter_batches())


def _plan_table(table: Table, settings: ReadSettings, is_only_input: bool) -> ReadPlan:
    try:
        return build_read_plan(table, settings, is_only_input)
    except SchemaError as error:
        raise PrefsmithError(f"{error}{suggest_flags(table, settings)}") from None


def _plan_unrated_responses(plan: ReadPlan, is_only_input: bool) -> ReadPlan:
    """Return `plan`, or if it has no schema, one that reads a response or a chat log from each row."""
    settings = plan.parser.settings
    columns = Columns(plan.column_names, settings.columns)
    name = columns.find_by_role("response") or columns.find_by_name(
        "messages", "conversations", "conversation"
    )
    if plan.parser.default_columns or not name or "rows" in plan.mapped_roles:
        return plan
    settings = settings.model_copy(update={"columns": settings.columns | {"response": name}})
    return _plan_table(plan.table, settings, is_only_input)


def _check_readable(table: Table, plan: ReadPlan) -> None:
    """Raise with tested advice, if there is any, when all of the first rows of `table` are unreadable."""
    first_error = None
    for row in islice(plan.parser.parse_batch(plan.table.iter_rows), _EARLY_REJECTION_ROW_COUNT):
        if isinstance(row, Row) or not row.is_read_error:
            return
        first_error = first_error or row
    if first_error:
        if header_advice := describe_missing_header(table, first_error):
            raise PrefsmithError(header_advice)
        if advice := suggest_flags(table, plan.parser.settings):
            raise PrefsmithError(f"{redact_dropped_row(first_error, lowest_grade=1)}{advice}")
