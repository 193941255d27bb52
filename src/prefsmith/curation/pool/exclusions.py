"""The reason for which each excluded row takes no further part in curation."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The detail of a row that annotators labelled as a tie or left undecided. It is part of cache keys.
NO_WINNER_DETAIL = "people gave it no winner"


@dataclass
class RowExclusions:
    codes: NDArray[np.uint32]  # 0 for an included row, and otherwise a value of `notes`.
    notes: dict[tuple[str, str], int]  # The code of each (reason, detail).

    @classmethod
    def create_empty(cls, count: int) -> RowExclusions:
        return cls(np.zeros(count, np.uint32), {("", ""): 0})

    @classmethod
    def from_notes(cls, notes: Sequence[tuple[str, str] | None]) -> RowExclusions:
        """Build exclusions from each row's (reason, detail), or None for an included row."""
        code_by_note = {("", ""): 0}
        codes = [code_by_note.setdefault(note, len(code_by_note)) if note else 0 for note in notes]
        return cls(np.array(codes, np.uint32), code_by_note)

    @property
    def is_included(self) -> NDArray[np.bool_]:
        return self.codes == 0

    def copy(self) -> RowExclusions:
        return RowExclusions(self.codes.copy(), dict(self.notes))

    def exclude_rows(self, rows: Any, reason: str, detail: str) -> None:
        """Exclude `rows`, which is any NumPy index. A row that is already excluded keeps its reason."""
        previous_codes = self.codes[rows]
        if not np.all(previous_codes):
            code = self.notes.setdefault((reason, detail), len(self.notes))
            self.codes[rows] = np.where(previous_codes, previous_codes, code)

    def merge_exclusions(self, rows: Any, other: RowExclusions) -> None:
        """Add the exclusions of `other`, which has one entry for each of `rows`."""
        codes = np.array([self.notes.setdefault(note, len(self.notes)) for note in other.notes], np.uint32)
        previous_codes = self.codes[rows]
        self.codes[rows] = np.where(previous_codes, previous_codes, codes[other.codes])

    def compute_digest(self) -> str:
        """Return a hash of every row's note. It is independent of the order in which notes were added."""
        hashes = np.array([zlib.crc32("\n".join(note).encode()) for note in self.notes], np.uint32)
        return hashlib.sha256(hashes[self.codes].data).hexdigest()[:16]

    def count_reasons(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        row_counts = np.bincount(self.codes, minlength=len(self.notes)).tolist()
        for (reason, _), row_count in list(zip(self.notes, row_counts, strict=True))[1:]:
            counts[reason] += row_count
        return +counts


def format_reason_counts(reasons: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
