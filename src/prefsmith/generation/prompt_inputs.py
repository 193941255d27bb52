"""Opens the inputs of `generate`: the usual tables, text files, and lists of prompts in Python."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.data.readers import hub
from prefsmith.data.readers.discovery import Inputs, is_input_name, open_tables, to_input_list
from prefsmith.data.readers.in_memory import create_object_table, is_frame
from prefsmith.data.readers.spreadsheets import ColumnPredicate, detect_encoding
from prefsmith.data.readers.table import Batch, Table, split_into_batches

_FILE_SUFFIXES = (
    *(".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv"),
    *(".parquet", ".arrow", ".feather", ".xlsx", ".gz", ".zst"),
)


def open_prompt_tables(inputs: Inputs, is_column: ColumnPredicate) -> list[Table]:
    """Open `inputs`. A single string is always a path or a Hub id, and a list of strings can be prompts."""
    is_series = is_frame(inputs) and hasattr(inputs, "to_list")
    is_column_view = type(inputs).__name__ == "Column"  # Of `datasets`.
    items = (
        list(inputs)
        if isinstance(inputs, Iterable) and (is_series or is_column_view)
        else to_input_list(inputs)
    )
    if not items:
        raise PrefsmithError("No input was given. Name a file of prompts, or give a list of them.")
    if not is_input_name(inputs) and _is_prompt_list(items):
        return [create_object_table([{"prompt": item} for item in items], "prompts")]
    tables: list[Table] = []
    for item in items:
        is_text_file = is_input_name(item) and str(item).lower().endswith(".txt")
        if is_text_file and (path := Path(item).expanduser()).is_file():
            tables.append(Table(str(path), path.stem, partial(_iter_line_batches, path), path))
        else:
            tables += open_tables([item], is_column)
    return tables


def _is_prompt_list(items: list[Any]) -> bool:
    """Whether `items` are prompts, as strings or message lists, as opposed to names of inputs."""
    texts = [item for item in items if isinstance(item, str)]
    # `Path.is_file` is false for a text that is too long for a path.
    if texts and (
        all(map(_is_name_like, texts)) or any(_is_name_like(text) and Path(text).is_file() for text in texts)
    ):
        return False
    if any(isinstance(item, os.PathLike) for item in items):
        return False
    first_row = next(iter(items[0]), None) if isinstance(items[0], list | tuple) else None
    return bool(texts) or (isinstance(first_row, Mapping) and bool(first_row.keys() & {"role", "from"}))


def _is_name_like(text: str) -> bool:
    """Whether `text` is an existing path, or could be a mistyped path or a Hub id."""
    if text.split() != [text]:
        return bool(text.strip()) and Path(text).exists()
    is_hub_id = text.startswith(hub.HUB_PREFIX) or bool(hub.UNPREFIXED_ID.fullmatch(text))
    return (
        is_hub_id
        or text.lower().endswith(_FILE_SUFFIXES)
        or text.startswith(("/", "~/", "./"))
        or Path(text).exists()
    )


def _iter_line_batches(path: Path) -> Iterator[Batch]:
    encoding = detect_encoding(path)
    try:
        with path.open(encoding=encoding) as file:
            lines = ((number, line.removeprefix("\ufeff").strip()) for number, line in enumerate(file, 1))
            yield from split_into_batches((number, line) for number, line in lines if line)
    except UnicodeDecodeError:
        raise PrefsmithError(f"{path} is not valid {encoding} text. Save it as UTF-8.") from None
