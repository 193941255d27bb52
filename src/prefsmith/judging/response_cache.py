"""The SQLite cache of judges' and policies' replies and of opinions, which also tracks their cost."""

import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import acquire_exclusive_lock
from prefsmith.judging.response_schemas import ResponseSchema

_SCHEMA = """
CREATE TABLE IF NOT EXISTS calls (
    number INTEGER PRIMARY KEY,
    judge TEXT NOT NULL,
    request TEXT,  -- Null while the call is under way, and for good if its reply never came.
    text TEXT,
    p_first REAL,
    cut_at INTEGER,
    tokens_in INTEGER,
    tokens_out INTEGER,
    cost REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS calls_by_request ON calls (request);
CREATE TABLE IF NOT EXISTS opinions (key TEXT PRIMARY KEY, opinion TEXT NOT NULL) WITHOUT ROWID;
"""
_SELECT_REPLIES = "SELECT text, p_first, cut_at, tokens_in, tokens_out FROM calls"
# Precedes the request key of a failed reply, whose cost still counts, but which no lookup finds.
_FAILURE_PREFIX = "failed "


@dataclass(frozen=True, slots=True)
class Reply:
    """A judge's raw reply, or a policy's sample. The fields are columns of the table `calls`, in order."""

    text: str
    p_first: float | None  # The probability that Candidate 1 is better, if the backend reports it.
    cut_at: int | None  # The token limit, if the reply was truncated at it.
    tokens_in: int
    tokens_out: int


@dataclass(frozen=True)
class Spending:
    """One judge's totals. `cost` includes the maximum cost of each request whose reply never arrived."""

    calls: int = 0
    tokens_in: int = 0
    tokens_out: int = 0
    cost: float = 0.0


class ReplyStore:
    """Stores replies by request key, and enforces `max_cost` on the total of all runs that use the file."""

    def __init__(self, database: sqlite3.Connection, max_cost: float | None) -> None:
        self._database = database
        self.max_cost = max_cost
        self.withheld_cost = 0.0  # The maximum cost of the first request that `max_cost` did not allow.
        self._total_cost = sum(spending.cost for spending in _query_spending(database).values())

    @classmethod
    @contextmanager
    def open(cls, path: Path, max_cost: float | None) -> Iterator[ReplyStore]:
        """Open or create the store under an exclusive lock, and commit when the block exits."""
        path.parent.mkdir(parents=True, exist_ok=True)
        # Two processes would both pay for the same requests, and each could spend `max_cost`.
        lock_path = path.with_name(f".{path.name}.lock")
        lock = acquire_exclusive_lock(lock_path, f"Another process is using {path}")
        with lock, closing(sqlite3.connect(path, timeout=60)) as database:
            try:
                database.executescript(_SCHEMA)
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                    raise
                raise PrefsmithError(f"Cannot store replies in {path}: {error}. Use another file.") from None
            try:
                store = cls(database, max_cost)
                store._discard_version_0_failures()
                yield store
            finally:
                database.commit()

    def get_reply(self, request_key: str) -> Reply | None:
        query = f"{_SELECT_REPLIES} WHERE request = ? ORDER BY number DESC"
        row = self._database.execute(query, [request_key]).fetchone()
        return Reply(*row) if row else None

    def has_reply(self, request_key: str, max_tokens: int) -> bool:
        """Return whether a reply is stored. One that was truncated below `max_tokens` does not count."""
        query = "SELECT 1 FROM calls WHERE request = ? AND (cut_at IS NULL OR cut_at >= ?)"
        return bool(self._database.execute(query, [request_key, max_tokens]).fetchone())

    def add_reply(self, judge_name: str, request_key: str, reply: Reply, cost: float) -> None:
        self._total_cost += cost
        token_counts = reply.tokens_in, reply.tokens_out
        self._database.execute(
            "INSERT INTO calls VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)",
            (judge_name, request_key, reply.text, reply.p_first, reply.cut_at, *token_counts, cost),
        )

    def iter_cut_off_replies(self, judge_name: str) -> Iterator[Reply]:
        query = f"{_SELECT_REPLIES} WHERE judge = ? AND cut_at IS NOT NULL"
        return starmap(Reply, self._database.execute(query, [judge_name]))

    def add_failure(self, judge_name: str, request_key: str, reply: Reply, cost: float) -> None:
        self.add_reply(judge_name, _FAILURE_PREFIX + request_key, reply, cost)

    def list_failures(self, request_key: str) -> list[Reply]:
        query = f"{_SELECT_REPLIES} WHERE request = ?"
        return list(starmap(Reply, self._database.execute(query, [_FAILURE_PREFIX + request_key])))

    def discard_reply(self, request_key: str) -> None:
        """Turn the stored replies to a request into failures, so that it is sent again."""
        query = "UPDATE calls SET request = ? || request WHERE request = ?"
        self._database.execute(query, [_FAILURE_PREFIX, request_key])

    @property
    def total_cost(self) -> float:
        """The cost of all runs that used the file, including reservations."""
        return self._total_cost

    @property
    def remaining_budget(self) -> float:
        return math.inf if self.max_cost is None else self.max_cost - self._total_cost

    @property
    def is_over_budget(self) -> bool:
        return self.withheld_cost > 0

    def record_withheld_request(self, cost: float) -> None:
        self.withheld_cost = self.withheld_cost or cost

    def can_afford(self, cost: float) -> bool:
        return not cost or (not self.is_over_budget and cost <= self.remaining_budget)

    def reserve_cost(self, judge_name: str, cost: float) -> int | None:
        """Record a request's maximum cost before it is sent, so that `max_cost` holds after a crash.

        Returns the reservation id, or None if `cost` is 0.
        """
        if not cost:
            return None
        self._total_cost += cost
        query = "INSERT INTO calls (judge, cost) VALUES (?, ?)"
        return self._database.execute(query, (judge_name, cost)).lastrowid

    def add_pending_cost(self, cost: float) -> None:
        """Count the cost of a Batch API request that has no result yet, for this run only."""
        self._total_cost += cost

    def release_reservation(self, reservation_id: int | None) -> None:
        if reservation_id:
            query = "DELETE FROM calls WHERE number = ? RETURNING cost"
            self._total_cost -= self._database.execute(query, [reservation_id]).fetchall()[0][0]

    def get_opinion(self, key: str) -> str | None:
        row = self._database.execute("SELECT opinion FROM opinions WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    def add_opinion(self, key: str, opinion_json: str) -> None:
        self._database.execute("INSERT OR REPLACE INTO opinions VALUES (?, ?)", (key, opinion_json))

    def commit(self) -> None:
        self._database.commit()

    def get_longest_reply_tokens(self, judge_name: str) -> int:
        """Return the token count of the judge's longest reply, or 0 if it has never replied."""
        query = (
            "SELECT coalesce(max(max(tokens_out, 1)), 0) FROM calls WHERE judge = ? AND request NOT LIKE ?"
        )
        return self._database.execute(query, [judge_name, f"{_FAILURE_PREFIX}%"]).fetchone()[0]

    def backfill_costs(self, judge_name: str, input_token_cost: float, output_token_cost: float) -> None:
        """Set the cost of the replies that were stored before the judge had a price."""
        query = "UPDATE calls SET cost = tokens_in * ? + tokens_out * ? WHERE judge = ? AND cost = 0"
        updated_rows = self._database.execute(
            f"{query} RETURNING cost", (input_token_cost, output_token_cost, judge_name)
        )
        self._total_cost += sum(cost for (cost,) in updated_rows)

    def get_spending(self) -> dict[str, Spending]:
        return _query_spending(self._database)

    def _discard_version_0_failures(self) -> None:
        """Discard the failures that version 0 stored as replies, and the abstentions that they caused.

        It did not store `finish_reason`, so a failure is a reply that is neither JSON nor a valid answer.
        """
        if self._database.execute("PRAGMA user_version").fetchone()[0]:
            return
        query = (
            "SELECT request, text FROM calls "
            "WHERE request IS NOT NULL AND cut_at IS NULL AND NOT json_valid(text)"
        )
        for request_key, text in self._database.execute(query).fetchall():
            if not any(schema.parse_reply(text) for schema in ResponseSchema.__subclasses__()):
                self.discard_reply(request_key)
        self._database.execute(
            "DELETE FROM opinions WHERE json_extract(opinion, '$.winner') IS NULL AND EXISTS "
            "(SELECT 1 FROM json_each(opinion, '$.requests') JOIN calls ON request = ? || value)",
            [_FAILURE_PREFIX],
        )
        self._database.execute("PRAGMA user_version = 1")
        self.commit()


def get_sample_key(key: str, offset: int) -> str:
    """Return the key of the sample that is `offset` samples after the one with `key`.

    The first sample of a prompt has the key HASH, and the others have HASH_INDEX.
    """
    prompt_key, _, index = key.partition("_")
    return f"{prompt_key}_{int(index or 0) + offset}" if offset else key


def read_spending(path: Path) -> dict[str, Spending]:
    """Return the totals by judge name. This takes no lock, so another process may be judging."""
    if not path.exists():
        return {}
    with closing(sqlite3.connect(path, timeout=60)) as database:
        return _query_spending(database)


def _query_spending(database: sqlite3.Connection) -> dict[str, Spending]:
    query = (
        "SELECT judge, count(request), coalesce(sum(tokens_in), 0), coalesce(sum(tokens_out), 0), "
        "total(cost) FROM calls GROUP BY judge"
    )
    return {judge_name: Spending(*totals) for judge_name, *totals in database.execute(query)}
