"""Reads JSON and JSON Lines files."""

import codecs
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from pydantic_core import from_json, to_json

from prefsmith.core.errors import PrefsmithError
from prefsmith.data.dropped import format_name_list
from prefsmith.data.readers.table import (
    MAX_ROW_BYTES,
    Batch,
    BrokenRow,
    open_decompressed,
    split_into_batches,
)

MAX_JSON_BYTES = 4 * 2**30
_HEAD_BYTES = 16 * 2**20
_BLOCK_BYTES = 4 * 2**20
# The keys under which a JSON object commonly holds its list of rows.
_WRAPPER_KEYS = ("data", "rows", "pairs", "records", "examples", "items", "train")
_SURROGATE_ERROR = "a text has half a surrogate pair, as from an emoji that was cut. Remove that \\u escape"


def iter_json_batches(path: Path, unwrap: bool = True) -> Iterator[Batch]:
    """Read JSON Lines or one JSON document. The content decides, since tools use either suffix for both.

    Args:
        unwrap: Yield the rows inside a wrapper object or a pandas export, instead of the object itself.
    """
    with open_decompressed(path) as file:
        head = file.read(_HEAD_BYTES)
        if b"\0" in head[:4096]:
            raise PrefsmithError(f"{path} is not UTF-8 text. Save it as UTF-8.")
        stripped_head = head.removeprefix(codecs.BOM_UTF8).lstrip()
        first_line, _, remainder = stripped_head.partition(b"\n" if b"\n" in stripped_head else b"\r")
        has_more_lines = bool(remainder.strip())
        if not has_more_lines:
            first_line += file.readline(MAX_ROW_BYTES + 1)
        file.seek(0)
        is_long_document = len(first_line) > MAX_ROW_BYTES and ".json" in map(str.lower, path.suffixes)
        if not is_long_document and not _is_document_start(first_line.rstrip(), has_more_lines):
            yield from _iter_line_batches(file, path, unwrap)
            return
        head_rows = []
        if len(head) == _HEAD_BYTES and stripped_head.startswith(b"["):
            # A caller that samples only the first rows does not have to parse the whole document.
            with suppress(ValueError):
                head_rows = from_json(stripped_head, allow_partial=True)[:-1]
        yield from split_into_batches(enumerate(head_rows, 1))
        numbered_rows = enumerate(_read_document(file, path, unwrap), 1)
        yield from split_into_batches(islice(numbered_rows, len(head_rows), None))


def _is_document_start(first_line: bytes, has_more_lines: bool) -> bool:
    """Whether `first_line` starts a JSON document, as opposed to being a row of JSON Lines."""
    if not has_more_lines:
        return first_line.startswith(b"[")
    if first_line.startswith(b"["):
        try:
            from_json(first_line)
        except ValueError as error:
            return "EOF" in str(error)
    # A row of JSON Lines ends with a closing brace, never with an opening bracket.
    return first_line.endswith((b"{", b"["))


def _read_document(file: IO[bytes], path: Path, unwrap: bool) -> list[Any]:
    # Seeking checks the decompressed size without loading the file into memory.
    file.seek(MAX_JSON_BYTES)
    if file.read(1):
        raise PrefsmithError(f"{path} is over {MAX_JSON_BYTES >> 30} GiB of JSON. Save it as JSONL.")
    file.seek(0)
    try:
        return _parse_document(file.read().removeprefix(codecs.BOM_UTF8), unwrap)
    except ValueError as error:
        raise PrefsmithError(
            f"{path} is not valid JSON: {error}. Save one array of objects, or one object per line, as UTF-8."
        ) from None


def _parse_document(content: bytes, unwrap: bool) -> list[Any]:
    """Return the rows of a JSON document. Raise `ValueError` if it is invalid."""
    try:
        return _extract_rows(from_json(content), unwrap)
    except ValueError as error:
        if not _is_surrogate_error(error):
            raise
    try:
        # Python's parser accepts a lone surrogate, so only the rows that have one are lost.
        return list(map(_reject_surrogates, _extract_rows(json.loads(content), unwrap)))
    except RecursionError:
        raise ValueError("recursion limit exceeded") from None


def _is_surrogate_error(error: ValueError) -> bool:
    return "hex escape" in str(error)


def _reject_surrogates(row: Any) -> Any:
    try:
        to_json(row)
    except ValueError:
        return BrokenRow(json.dumps(row), _SURROGATE_ERROR)
    return row


def _extract_rows(document: Any, unwrap: bool) -> list[Any]:
    """Return the rows of a JSON array, a wrapper object or a pandas export. Other values are one row."""
    if not isinstance(document, dict) or not unwrap:
        return document if isinstance(document, list) else [document]
    if document.keys() >= {"columns", "data"} and isinstance(document["columns"], list):  # orient="split"
        with suppress(TypeError, ValueError):
            return [dict(zip(map(str, document["columns"]), row, strict=True)) for row in document["data"]]
    list_keys = [
        key
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if any(key in _WRAPPER_KEYS for key in list_keys):
        if len(list_keys) == 1:
            return document[list_keys[0]]
        message = f"the file holds several sets of rows ({format_name_list(list_keys)}). Select one"
        return [BrokenRow("", message)]
    if document and all(isinstance(cells, dict) for cells in document.values()):
        # pandas saves {column: {index: cell}} by default, and {index: {column: cell}} with orient="index".
        if "".join(document).isdigit():
            return list(document.values())
        if all("".join(cells).isdigit() for cells in document.values()):
            indices = dict.fromkeys(index for cells in document.values() for index in cells)
            return [{name: cells.get(index) for name, cells in document.items()} for index in indices]
    return [document]


def _iter_line_batches(file: IO[bytes], path: Path, unwrap: bool) -> Iterator[Batch]:
    """Yield one batch for each block of about `_BLOCK_BYTES`, extended to the end of its last line."""
    first_row_number = 1
    while block := file.read(_BLOCK_BYTES):
        line_remainder = file.readline(MAX_ROW_BYTES + 1)
        last_line_start = block.rfind(b"\n") + 1
        if len(block) - last_line_start + len(line_remainder.rstrip(b"\n")) > MAX_ROW_BYTES:
            row_number = first_row_number + block.count(b"\n")
            raise PrefsmithError(
                f"{path}, row {row_number}: the line is over {MAX_ROW_BYTES >> 20} MiB. "
                "Put one pair per line."
            )
        block += line_remainder
        yield partial(_parse_lines, block, first_row_number, unwrap)
        first_row_number += block.count(b"\n")


def _parse_lines(block: bytes, first_row_number: int, unwrap: bool) -> Iterator[tuple[int, Any]]:
    lines = block.split(b"\n" if b"\n" in block else b"\r")
    is_single_line_file = first_row_number == 1 and not any(lines[1:])
    for row_number, line in enumerate(lines, first_row_number):
        if line := line.removeprefix(codecs.BOM_UTF8).strip().removesuffix(b","):
            try:
                if is_single_line_file:
                    yield from enumerate(_parse_document(line, unwrap), 1)
                else:
                    yield row_number, from_json(line, cache_strings="keys")
            except ValueError as error:
                cause = str(error).replace("line 1 column", "column")
                message = f"the line is not JSON in UTF-8 ({cause}). Correct or remove it"
                message = _SURROGATE_ERROR if _is_surrogate_error(error) else message
                yield row_number, BrokenRow(line.decode(errors="backslashreplace"), message)
