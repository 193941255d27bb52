"""Resolves the user's paths, glob patterns, Hub ids and Python objects to tables."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.pair import Pair
from prefsmith.core.progress import log
from prefsmith.data.dropped import DROPPED_SUFFIX, format_name_list
from prefsmith.data.readers import hub
from prefsmith.data.readers.arrow import iter_arrow_batches, iter_parquet_batches
from prefsmith.data.readers.in_memory import create_object_table, is_frame
from prefsmith.data.readers.json_files import iter_json_batches
from prefsmith.data.readers.spreadsheets import (
    ColumnPredicate,
    detect_encoding,
    iter_csv_batches,
    open_sheet_tables,
)
from prefsmith.data.readers.table import OPENERS_BY_SUFFIX, Table
from prefsmith.data.results import Result

# A file, directory, glob pattern or Hub id; a dataset, frame, row list or result; or a list of these.
Inputs = StrPath | Iterable[Any] | Result

_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_SUPPORTED_SUFFIXES = (*_TEXT_SUFFIXES, ".parquet", ".arrow", ".feather", ".xlsx")
_SUPPORTED_FORMATS = "JSONL, JSON, CSV or TSV (plain, .gz or .zst), Parquet, Arrow or xlsx"
_METADATA_FILENAMES = ("dataset_info.json", "dataset_infos.json", "state.json")
_SHARD_NAME = re.compile(r"(part|data|shard|train)[-_]\d+.*")
_SPLIT_NAME = re.compile(r"(train|test|validation)[-_.]")


def to_input_list(inputs: Inputs) -> list[Any]:
    """Return `inputs` as a list in which each item is a name or an in-memory collection of rows."""
    is_single = is_input_name(inputs) or is_frame(inputs) or isinstance(inputs, Mapping)
    items = list(inputs) if isinstance(inputs, Iterable) and not is_single else [inputs]
    if not is_single and items and isinstance(items[0], Mapping | Pair) and not is_frame(items[0]):
        return [items]
    return [item.to_input() if isinstance(item, Result) else item for item in items]


def is_input_name(item: object) -> bool:
    """Whether `item` is a path, a glob pattern or a Hub id, as opposed to in-memory rows."""
    return isinstance(item, str | os.PathLike)


def resolve_input_name(name: StrPath, base_directory: Path = Path()) -> str:
    """Return a Hub id unchanged and a path as absolute. A relative path starts at `base_directory`."""
    if _is_hub_id(name, base_directory):
        return str(name)
    return str((base_directory / Path(name).expanduser()).resolve())


def is_input_missing(name: str) -> bool:
    """Whether `name`, a result of `resolve_input_name`, is a local path or pattern that matches nothing."""
    return Path(name).is_absolute() and not Path(name).exists() and not glob.glob(name, recursive=True)  # noqa: PTH207


def get_local_paths(tables: Iterable[Table]) -> list[Path]:
    return [table.path for table in tables if table.path]


def open_tables(inputs: Inputs, is_column: ColumnPredicate) -> list[Table]:
    """Open the tables of `inputs`. A file that several inputs match is opened once.

    Args:
        is_column: Whether a string is a known column name. Used to find a spreadsheet's header row.

    Raises:
        PrefsmithError: `inputs` is empty, or an input is missing, unsupported or has several splits.
    """
    tables_by_key: dict[object, list[Table]] = {}
    for input_number, item in enumerate(to_input_list(inputs), 1):
        if not is_input_name(item):
            tables_by_key[input_number] = [create_object_table(item, f"input {input_number}")]
        elif _is_hub_id(item, Path()):
            tables_by_key[str(item)] = [replace(hub.open_hub_table(str(item)), input=str(item))]
        else:
            for path, source in _iter_data_files(Path(item).expanduser()):
                if path.resolve() not in tables_by_key:
                    file_tables = _open_file_tables(path, source, is_column)
                    tables_by_key[path.resolve()] = [replace(table, input=str(item)) for table in file_tables]
    if not tables_by_key:
        raise PrefsmithError("No input was given. Name at least one file of pairs.")
    return [table for tables in tables_by_key.values() for table in tables]


def _is_hub_id(name: StrPath, base_directory: Path) -> bool:
    """False for a name that could be a mistyped local path, so that it is never sent to the Hub."""
    if str(name).startswith(hub.HUB_PREFIX):
        return True
    match = hub.UNPREFIXED_ID.fullmatch(name) if isinstance(name, str) else None
    return match is not None and not (base_directory / match[1]).exists() and not _get_data_suffix(Path(name))


def _iter_data_files(path: Path) -> Iterator[tuple[Path, str]]:
    """Yield each data file that the file, directory or glob pattern `path` matches, and its source name."""
    if path.is_file():
        if not _get_data_suffix(path):
            raise PrefsmithError(f"{path} has an unsupported file type. Give {_SUPPORTED_FORMATS}.")
        yield path, _get_source_name(path, path.parent)
        return
    if path.is_dir():
        root = path
        files = list(_walk_files(path))
        _check_single_split(filter(_get_data_suffix, files), path)
    elif glob.has_magic(str(path)):
        root = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        files = [file for match in matches if not _is_ignored(match) for file in _walk_files(match)]
    else:
        raise PrefsmithError(f"{path} does not exist. Check the path.")
    skipped_names = [
        file.name
        for file in files
        if not _get_data_suffix(file) and file.suffix.lower() not in (".md", ".toml")
    ]
    if skipped_names:
        log.warning("%s: skipping files of unsupported types: %s.", path, format_name_list(skipped_names))
    data_files = list(filter(_get_data_suffix, files))
    if not data_files:
        raise PrefsmithError(f"{path} holds no data files. Give {_SUPPORTED_FORMATS}.")
    for file in data_files:
        yield file, _get_source_name(file, root)


def _walk_files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    if (path / "dataset_dict.json").exists():
        splits = sorted(child.name for child in path.iterdir() if child.is_dir())
        raise PrefsmithError(f"{path} holds the splits {', '.join(splits)}. Name the directory of one split.")
    if (path / "workspace.json").exists():
        raise PrefsmithError(
            f"{path} is a workspace. For training, use {path / 'training_set'}, which has the final model's "
            f"soft labels and weights. For hard labels, use {path / 'curated'}."
        )
    for child in sorted(path.iterdir()):
        if _is_ignored(child):
            continue
        is_symlink_cycle = child.is_dir() and path.resolve().is_relative_to(child.resolve())
        if not is_symlink_cycle:
            yield from _walk_files(child)


def _check_single_split(files: Iterable[Path], directory: Path) -> None:
    """Raise if train and evaluation files share a directory. Reading both would train on the test pairs."""
    split_files = {(file.parent, match[1]): file for file in files if (match := _SPLIT_NAME.match(file.name))}
    for (parent, split), file in split_files.items():
        if split != "train" and (parent, "train") in split_files:
            raise PrefsmithError(
                f"{file} is in the same directory as a train split. Name the files to read, as in "
                f"'{parent / 'train*'}', or all of them as '{directory / '*'}'."
            )


def _is_ignored(path: Path) -> bool:
    # Excel's lock files begin with ~$.
    name = path.name
    return name.startswith((".", "_", "~$")) or name.endswith(DROPPED_SUFFIX) or name in _METADATA_FILENAMES


def _get_data_suffix(path: Path) -> str | None:
    """Return the lowercase suffix before any compression suffix, or None if the format is unsupported."""
    is_compressed = path.suffix.lower() in OPENERS_BY_SUFFIX
    suffix = (Path(path.stem) if is_compressed else path).suffix.lower()
    return suffix if suffix in (_TEXT_SUFFIXES if is_compressed else _SUPPORTED_SUFFIXES) else None


def _get_source_name(path: Path, root: Path) -> str:
    """Return `path` relative to `root`, without suffixes. A shard is named after its directory."""
    stem = path.name[: path.name.lower().rindex(_get_data_suffix(path) or "")]
    directory_names = path.parent.relative_to(root).parts
    if _SHARD_NAME.fullmatch(stem):
        return "/".join(directory_names) or root.resolve().name
    return "/".join([*directory_names, stem])


def _open_file_tables(path: Path, source: str, is_column: ColumnPredicate) -> list[Table]:
    match _get_data_suffix(path):
        case ".xlsx":
            return open_sheet_tables(path, source, is_column)
        case ".csv" | ".tsv":
            iter_batches = partial(iter_csv_batches, path, detect_encoding(path), is_column)
        case ".parquet":
            iter_batches = partial(iter_parquet_batches, path)
        case ".arrow" | ".feather":
            iter_batches = partial(iter_arrow_batches, path)
        case _:
            iter_batches = partial(iter_json_batches, path)
            iter_documents = partial(iter_batches, unwrap=False)
            return [Table(str(path), source, iter_batches, path, iter_document_batches=iter_documents)]
    return [Table(str(path), source, iter_batches, path)]
