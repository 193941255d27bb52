"""The tables `verifications` and `draws` of `labels.sqlite`."""

from collections.abc import Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from prefsmith.data.row import Row
from prefsmith.workspace.label_store import LabelStore


class StoredDraw(NamedTuple):
    """A pair of a verification's sample: a row of the table `draws`."""

    pair_id: str
    prompt_hash: str
    max_flip_score: float | None


class VerificationStore:
    """Uses the connection and transaction of `labels`, so that draws and the queue change atomically."""

    def __init__(self, labels: LabelStore) -> None:
        self._labels, self._database = labels, labels.database

    def find_verification(self, settings_key: str) -> int | None:
        """Return the number of the unreleased verification that was started with `settings_key`, or None."""
        query = "SELECT max(number) FROM verifications WHERE settings_key = ? AND NOT is_released"
        return self._database.execute(query, [settings_key]).fetchall()[0][0]

    def has_unreleased_verification(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM verifications WHERE NOT is_released").fetchall())

    def get_settings_keys(self) -> dict[int, str]:
        """Return the settings key of every verification, by its number."""
        return dict(self._database.execute("SELECT number, settings_key FROM verifications").fetchall())

    def start_verification(self, number: int, settings_key: str) -> None:
        self._database.execute("INSERT INTO verifications VALUES (?, ?, 0)", [number, settings_key])

    def release_verifications(self, number: int | None = None) -> None:
        """Release verification `number`, or all, and remove their unanswered draws from the queue."""
        self._database.execute(
            "UPDATE verifications SET is_released = 1 WHERE number = coalesce(?, number)", [number]
        )
        self._labels.cancel_selections(self.list_waiting_ids(number))

    def queue_draws(self, verification: int, draws: Sequence[tuple[Row, float | None]]) -> None:
        """Store each (row, max_flip_score) as a draw, and append it to the queue."""
        self._labels.queue_for_verification(row for row, _ in draws)
        self._database.executemany(
            "INSERT INTO draws VALUES (NULL, ?, ?, ?, ?)",
            [(verification, row.pair.id, row.pair.hashes[0], score) for row, score in draws],
        )

    def cancel_last_draws(self, verification: int, max_count: int) -> None:
        """Delete up to `max_count` draws after the last answered one. Deleting others would add bias."""
        outcomes = self._labels.get_outcomes()
        last_ids = islice((draw.pair_id for draw in reversed(self.list_draws(verification))), max_count)
        cancelled_ids = list(takewhile(lambda pair_id: pair_id not in outcomes, last_ids))
        self._database.executemany(
            "DELETE FROM draws WHERE verification = ? AND pair_id = ?",
            [(verification, pair_id) for pair_id in cancelled_ids],
        )
        self._labels.cancel_selections(cancelled_ids)

    def list_draws(self, verification: int | None = None) -> list[StoredDraw]:
        """Return the draws of `verification`, or of every verification, in order."""
        query = (
            "SELECT pair_id, prompt_hash, max_flip_score FROM draws "
            "WHERE verification = coalesce(?, verification) ORDER BY number"
        )
        return list(map(StoredDraw._make, self._database.execute(query, [verification])))

    def list_waiting_ids(self, verification: int | None) -> list[str]:
        """Return the ids of those pairs of `list_draws` that have no answer."""
        outcomes = self._labels.get_outcomes()
        return [draw.pair_id for draw in self.list_draws(verification) if draw.pair_id not in outcomes]

    def get_last_draw_number(self, verification: int) -> int:
        query = "SELECT max(number) FROM draws WHERE verification = ?"
        return self._database.execute(query, [verification]).fetchall()[0][0]
