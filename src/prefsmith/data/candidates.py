"""Reads prompts with any number of responses, for best-of-N."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import Pair
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.cells import RowError, is_missing, to_list
from prefsmith.data.planning import apply_rows_path
from prefsmith.data.readers.table import Table
from prefsmith.data.schemas.columns import RESPONSE_STEMS, Columns
from prefsmith.data.schemas.listwise import to_candidate
from prefsmith.data.schemas.pair_builder import PairBuilder


@dataclass(frozen=True, slots=True)
class Candidates:
    """The responses in row `number` of `file`."""

    file: str
    number: int
    # Each response is paired with itself, so that it carries the prompt, the tools and the row's metadata.
    responses: list[Pair]
    metadata: list[dict[str, Any]]  # Each response's other fields, such as its `model`.


# Parses some rows of one table when called. It is picklable, so a worker process can do the parsing.
CandidateBatch = Callable[[], Iterator[Candidates]]


def iter_candidate_batches(tables: list[Table], settings: ReadSettings) -> Iterator[CandidateBatch]:
    for table in tables:
        for batch in (apply_rows_path(table, settings) or table).iter_batches():
            yield partial(_read_candidates, replace(table, iter_batches=partial(iter, [batch])), settings)


def _read_candidates(table: Table, settings: ReadSettings) -> Iterator[Candidates]:
    """Yield the responses of each row of `table`. Raise `PrefsmithError` at an unreadable row."""
    get_columns = lru_cache(partial(Columns, mapping=settings.columns))
    get_builder = lru_cache(
        partial(PairBuilder, source=table.source, licence=table.licence, licences=settings.licences)
    )
    for row_number, row in table.iter_objects():
        try:
            columns = get_columns(tuple(row))
            responses, metadata = _parse_responses(columns.extract_cells(row), columns, get_builder(columns))
            yield Candidates(table.name, row_number, responses, metadata)
        except RowError as error:
            raise PrefsmithError(f"{table.name}, row {row_number}: {error}.") from None


def _parse_responses(
    cells: dict[str, Any], columns: Columns, builder: PairBuilder
) -> tuple[list[Pair], list[dict[str, Any]]]:
    if list_column := columns.find_by_role("responses"):
        items = to_list(cells.pop(list_column), list_column)
    else:
        values = [cells.pop(name) for name in columns.find_numbered(*RESPONSE_STEMS).values()]
        items = [value for value in values if not is_missing(value)]
    if not items or not builder.prompt_column:
        raise RowError(
            "unknown_columns",
            f"it needs a prompt and a list of responses, and has the columns {columns}. "
            "Try --columns prompt=NAME,responses=NAME",
        )
    candidates = [to_candidate(item, None) for item in items]
    responses = [builder.build_pair(cells.copy(), item.response, item.response) for item in candidates]
    return responses, [item.metadata for item in candidates]
