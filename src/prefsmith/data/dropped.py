"""Records and logs of dropped rows."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from pydantic_core import to_json

from prefsmith.core.errors import PrefsmithError

DROPPED_SUFFIX = ".dropped.jsonl"
LABELLING_ADVICE = (
    " To label the responses, use `prefsmith judge` or `prefsmith curate`, with --judge, or with --verifier "
    "if the rows have reference answers."
)


@dataclass(frozen=True, slots=True)
class Dropped:
    """The location, reason code, explanation and content of a dropped row."""

    file: str
    row: int
    reason: str
    detail: str
    pair: dict[str, Any] | None = None  # The pair's record, if the row was parsed.
    raw: Any = None  # The original row, if it was not parsed.

    @property
    def is_read_error(self) -> bool:
        """Whether the row could not be read, as opposed to being valid but unusable."""
        return self.pair is None and self.reason not in ("unpaired", "unrated", "cut_off")

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}: {self.detail}."


class EmptyResultError(PrefsmithError):
    """Every row was dropped."""


class DroppedLog:
    """Writes dropped rows to `file` as JSON Lines, and counts them by reason."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.counts: Counter[str] = Counter()
        self.first_rows: dict[str, Dropped] = {}  # By reason.
        # Applied to each row before it is written, for example to redact personal data.
        self.redactor: Callable[[Dropped], Dropped] | None = None

    @property
    def first_row(self) -> Dropped | None:
        return next(iter(self.first_rows.values()), None)

    def add_row(self, dropped: Dropped) -> None:
        dropped = self.redactor(dropped) if self.redactor else dropped
        self.first_rows.setdefault(dropped.reason, dropped)
        self.counts[dropped.reason] += 1
        self._file.write(to_json_line(dropped))

    def build_empty_result_error(self) -> EmptyResultError:
        """Return the error to raise if every row was dropped."""
        counts = ", ".join(f"{count:,} {reason}" for reason, count in self.counts.most_common())
        advice = LABELLING_ADVICE if "unlabelled" in dict(self.counts.most_common(1)) else ""
        return EmptyResultError(
            f"No usable pair is left ({counts}). First dropped row: {self.first_row}{advice}"
        )


def get_dropped_path(output: Path) -> Path:
    """Return the path of the dropped-row log that belongs to the file `output`."""
    return output.with_name(output.name + DROPPED_SUFFIX)


def format_name_list(names: Iterable[str]) -> str:
    """Format up to 12 of `names` for an error message."""
    return ", ".join(repr(name[:40]) for name in islice(names, 12)) or "none"


def to_json_line(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null", bytes_mode="base64", fallback=str) + b"\n"
