"""The common type of all inputs: numbered rows, in batches that can be sent to a worker process."""

import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from prefsmith.core.errors import PrefsmithError

# Decodes and returns (row number, row) tuples when called. Numbers start at 1, as in an editor.
Batch = Callable[[], Iterable[tuple[int, Any]]]

BATCH_ROW_COUNT = 2048
MAX_ROW_BYTES = 64 * 2**20
OPENERS_BY_SUFFIX: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".zst": zstd.open, ".zstd": zstd.open}


@dataclass(frozen=True)
class Table:
    """A re-readable sequence of rows: a file, a worksheet, a Hub dataset or an in-memory object."""

    name: str  # For error messages and the `file` of each row.
    source: str
    iter_batches: Callable[[], Iterator[Batch]]  # Every call starts at the first row.
    path: Path | None = None
    version: str = ""  # A fingerprint of the rows, for a table without a `path`.
    licence: str | None = None
    input: str = ""  # The user's path, glob pattern or Hub id that matched this table.
    # For a JSON file: like `iter_batches`, but an object that wraps the rows is itself the only row.
    iter_document_batches: Callable[[], Iterator[Batch]] | None = None

    def to_document_table(self) -> Table:
        return replace(self, iter_batches=self.iter_document_batches or self.iter_batches)

    def iter_rows(self) -> Iterator[tuple[int, Any]]:
        return (row for batch in self.iter_batches() for row in batch())

    def iter_objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Like `iter_rows`, but raise `PrefsmithError` at a row that is not a dict."""
        for row_number, row in self.iter_rows():
            if not isinstance(row, dict):
                message = (
                    row.error if isinstance(row, BrokenRow) else "the row is not an object. Write it as {...}"
                )
                raise PrefsmithError(f"{self.name}, row {row_number}: {message}.")
            yield row_number, row


@dataclass(frozen=True, slots=True)
class BrokenRow:
    """The text of a row that cannot be decoded, and the error message."""

    text: str
    error: str
    reason: str = "broken_row"


def split_into_batches(rows: Iterable[Any]) -> Iterator[Callable[[], Iterable[Any]]]:
    for chunk in batched(rows, BATCH_ROW_COUNT):
        yield partial(iter, chunk)


@contextmanager
def open_decompressed(path: Path) -> Iterator[Any]:
    """Open `path` for binary reading, decompressing it according to its suffix."""
    try:
        with OPENERS_BY_SUFFIX.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error, zstd.ZstdError) as error:
        raise PrefsmithError(
            f"{path} is not a complete {path.suffix} file ({error}). Copy or compress it again."
        ) from None
