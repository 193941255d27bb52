"""Reads CSV, TSV and xlsx files, whose header may be any of the first rows."""

import csv
import datetime
import io
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.progress import log
from prefsmith.data.messages import decode_messages
from prefsmith.data.readers.table import (
    MAX_ROW_BYTES,
    Batch,
    BrokenRow,
    Table,
    open_decompressed,
    split_into_batches,
)

# Whether a string is a known column name.
ColumnPredicate = Callable[[str], bool]
NumberedCells = tuple[int, list[Any] | BrokenRow]

MAX_WORKBOOK_BYTES = 2 * 2**30
_HEADER_SEARCH_ROW_COUNT = 50
_ENCODING_SAMPLE_BYTES = 16 * 2**20
_DELIMITERS = ",;\t|"
_EXCEL_MAX_CELL_LENGTH = 32_767


class _HeaderScore(NamedTuple):
    """The counts of a row's distinct non-empty cells. A higher score is more likely to be the header."""

    known_name_count: int
    name_count: int


def detect_encoding(path: Path) -> str:
    """Return the encoding of a CSV file, which Excel saves in UTF-8, UTF-16 or the system's code page."""
    import chardet

    with open_decompressed(path) as file:
        head = file.read(_ENCODING_SAMPLE_BYTES) + file.readline(MAX_ROW_BYTES)
    encoding = chardet.detect(head, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(head) + 1)[
        "encoding"
    ]
    if encoding in (None, "ascii"):
        return "utf-8"
    if not encoding.lower().startswith("utf"):
        log.warning("%s is not UTF-8, and is read as %s.", path, encoding)
    return encoding


def iter_csv_batches(path: Path, encoding: str, is_column: ColumnPredicate) -> Iterator[Batch]:
    """Read a CSV or TSV file, detecting its delimiter and its header row."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with open_decompressed(path) as file:
        lines = _iter_lines(io.TextIOWrapper(file, encoding, newline=""), path)
        first_lines = list(islice(lines, _HEADER_SEARCH_ROW_COUNT))
        # Prose has many commas and semicolons, so the delimiter is detected from the header alone.
        headers = {
            delimiter: _find_header(_iter_csv_rows(first_lines, delimiter), is_column)[1]
            for delimiter in _DELIMITERS
        }
        delimiter = max(headers, key=lambda candidate: _score_header(headers[candidate], is_column))
        header = headers[delimiter]
        rows = _iter_csv_rows(
            chain(first_lines, lines),
            delimiter,
            skip_initial_space=all(name.startswith(" ") for name in header[1:]),
            column_count=len(header),
        )
        try:
            yield from split_into_batches(_iter_records(rows, is_column, path))
        except csv.Error as error:
            raise PrefsmithError(f"{path}, {error}. Correct the quotes.") from None


def open_sheet_tables(path: Path, source: str, is_column: ColumnPredicate) -> list[Table]:
    """Return a table for each worksheet with two or more known columns, or else for the best worksheet.

    The tables keep their cells in memory, because a worksheet cannot be parsed incrementally.
    """
    if not (sheets := _read_workbook(path)):
        raise PrefsmithError(f"{path} has no sheet. Save it again.")
    scores = {}
    for name, rows in sheets.items():
        _, header = _find_header(rows[:_HEADER_SEARCH_ROW_COUNT], is_column)
        scores[name] = _score_header(header, is_column)
    selected_names = [name for name, score in scores.items() if score.known_name_count >= 2]
    selected_names = selected_names or [max(scores, key=scores.__getitem__)]
    skipped_names = [
        name for name, score in scores.items() if score.name_count and name not in selected_names
    ]
    if skipped_names:
        log.warning("%s: no header of pairs was found in these sheets: %s.", path, ", ".join(skipped_names))

    def iter_sheet_batches(rows: list[NumberedCells]) -> Iterator[Batch]:
        return split_into_batches(_iter_records(iter(rows), is_column, path))

    return [
        Table(
            name=f"{path}, sheet {name}",
            source=source if len(selected_names) == 1 else f"{source}/{name}",
            iter_batches=partial(iter_sheet_batches, sheets[name]),
            path=path,
        )
        for name in selected_names
    ]


def _iter_lines(file: io.TextIOWrapper, path: Path) -> Iterator[str]:
    try:
        while line := file.readline(MAX_ROW_BYTES + 1):
            if len(line) > MAX_ROW_BYTES:
                raise PrefsmithError(
                    f"{path}: a line is over {MAX_ROW_BYTES >> 20} MiB. Put one pair per row."
                )
            yield line
    except UnicodeDecodeError:
        raise PrefsmithError(f"{path} is not valid {file.encoding} text. Save it as CSV UTF-8.") from None


def _iter_csv_rows(
    lines: Iterable[str], delimiter: str, skip_initial_space: bool = False, column_count: int = 0
) -> Iterator[NumberedCells]:
    """Yield each row's first line number and cells, and recover from quoting errors where possible.

    Args:
        column_count: The number of cells in the header, or 0 if the header is not yet known.

    Raises:
        csv.Error: A quoting error makes the row boundaries ambiguous.
    """
    lines = iter(lines)
    pushed_back_lines: deque[str] = deque()
    row_lines: list[str] = []  # The lines that were consumed for the current row.

    def read_line() -> str | None:
        line = pushed_back_lines.popleft() if pushed_back_lines else next(lines, None)
        if line:
            row_lines.append(line)
        return line

    def is_complete_row(line: str) -> bool:
        return not line.strip() or len(next(csv.reader([line], delimiter=delimiter))) == column_count

    line_number = 1
    while True:
        row_lines.clear()
        try:
            reader = csv.reader(
                iter(read_line, None), delimiter=delimiter, skipinitialspace=skip_initial_space, strict=True
            )
            if (cells := next(reader, None)) is None:
                return
        except csv.Error:
            cells = None
        # Many programs write TSV without quoting, so in TSV an unmatched quote can be ordinary text.
        is_unquoted_tsv = (
            delimiter == "\t"
            and (cells is None or len(row_lines) > 1)
            and all(line.count("\t") == column_count - 1 for line in row_lines if line.strip())
        )
        if is_unquoted_tsv:
            for offset, line in enumerate(row_lines):
                yield line_number + offset, line.rstrip("\r\n").split("\t")
        elif cells is None:
            if len(row_lines) == 1 and row_lines[0].count('"') % 2:
                read_line()
            # The next lines are either more rows, or the rest of a cell, which must not be parsed as rows.
            if column_count and not all(map(is_complete_row, row_lines[1:])):
                raise csv.Error(
                    f"row {line_number}: a quote is not closed or not doubled, so the row's end is ambiguous"
                )
            pushed_back_lines.extendleft(reversed(row_lines[1:]))
            del row_lines[1:]
            yield (
                line_number,
                BrokenRow(row_lines[0], "a quote is not closed or not doubled. Correct the quotes"),
            )
        else:
            yield line_number, cells
        line_number += len(row_lines)


def _read_workbook(path: Path) -> dict[str, list[NumberedCells]]:
    """Return the rows of each worksheet by its name."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise PrefsmithError(
                    f"{path} unpacks to over {MAX_WORKBOOK_BYTES >> 30} GiB. Save it as CSV."
                )
        with CalamineWorkbook.from_path(path) as workbook:
            return {name: list(_iter_sheet_rows(workbook, name)) for name in workbook.sheet_names}
    except (zipfile.BadZipFile, CalamineError) as error:
        raise PrefsmithError(f"{path} cannot be read as xlsx ({error}). Save it again.") from None


def _iter_sheet_rows(workbook: Any, sheet_name: str) -> Iterator[NumberedCells]:
    sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
    rows = sheet.to_python(skip_empty_area=False)
    # Copy a vertically merged cell, such as a prompt with several responses, to each of its rows.
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges or ():
        for row in rows[first_row + 1 : last_row + 1]:
            row[column : column + 1] = rows[first_row][column : column + 1]
    for row_number, row in enumerate(rows, 1):
        cells = [_convert_excel_cell(cell) for cell in row]
        if any(isinstance(cell, str) and len(cell) == _EXCEL_MAX_CELL_LENGTH for cell in cells):
            message = (
                f"a cell was truncated at Excel's limit of {_EXCEL_MAX_CELL_LENGTH:,} characters. "
                "Save the data as JSONL"
            )
            yield row_number, BrokenRow("\t".join(map(str, cells)), message)
        else:
            yield row_number, cells


def _convert_excel_cell(cell: Any) -> Any:
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return str(cell) if isinstance(cell, datetime.date | datetime.time | datetime.timedelta) else cell


def _score_header(names: list[str], is_column: ColumnPredicate) -> _HeaderScore:
    distinct_names = {name.strip() for name in names} - {""}
    return _HeaderScore(sum(map(is_column, distinct_names)), len(distinct_names))


def _find_header(rows: Iterable[NumberedCells], is_column: ColumnPredicate) -> tuple[int, list[str]]:
    """Return the first row with the most known column names, or else with the most distinct cells."""
    candidates = [(number, list(map(str, cells))) for number, cells in rows if isinstance(cells, list)]
    if not candidates:
        return 0, []
    scores = [_score_header(names, is_column) for _, names in candidates]
    counts = [score.known_name_count for score in scores]
    if not any(counts):
        counts = [score.name_count for score in scores]
    elif max(counts) == 1 and scores[0].name_count >= max(score.name_count for score in scores):
        return candidates[0]  # One known name in a later row, such as "answer", is probably a value.
    return candidates[counts.index(max(counts))]


def _iter_records(
    rows: Iterator[NumberedCells], is_column: ColumnPredicate, path: Path
) -> Iterator[tuple[int, Any]]:
    """Yield the rows below the header as dicts, skipping blank rows and repeated headers."""
    first_rows = list(islice(rows, _HEADER_SEARCH_ROW_COUNT))
    header_row_number, header = _find_header(first_rows, is_column)
    names = [name.strip() for name in header]
    if duplicate_names := [name for name, count in Counter(names).items() if name and count > 1]:
        raise PrefsmithError(
            f"{path}, row {header_row_number}: two columns are named {duplicate_names[0]!r}. Rename one."
        )
    column_count = max((position for position, name in enumerate(names, 1) if name), default=0)
    for row_number, cells in chain(first_rows, rows):
        if row_number <= header_row_number or cells == header:
            continue
        if isinstance(cells, BrokenRow):
            yield row_number, cells
        elif any(str(cell).strip() for cell in cells[len(names) :]):
            # A delimiter in unquoted text shifts cells beyond the last column.
            message = (
                f"the row has {len(cells)} cells, and the header has {column_count}. "
                "Quote text that contains the delimiter"
            )
            yield row_number, BrokenRow("\t".join(map(str, cells)), message)
        elif any(str(cell).strip() for cell in cells):
            record = dict.fromkeys(filter(None, names))
            for position, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
                if cell != "":
                    record[name or f"column {position}"] = decode_messages(cell)
            yield row_number, record
