"""Access tokens of the labelling app, stored as hashes, and the port of the links that contain them."""

import hashlib
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from prefsmith.core.errors import PrefsmithError

_SCHEMA = """
CREATE TABLE IF NOT EXISTS tokens (hash TEXT PRIMARY KEY, name TEXT NOT NULL, is_lead INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS server (id INTEGER PRIMARY KEY CHECK (id = 1), port INTEGER NOT NULL);
"""
_MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class Person:
    """A user of the app. The lead manages the annotators and resolves their disagreements."""

    name: str
    is_lead: bool


class AccessTokenStore:
    """Maps tokens to people. Updates replace the in-memory dict, so threads read it without a lock."""

    def __init__(self, workspace: Path) -> None:
        self._path = workspace / "team.sqlite"
        with self._open_database() as database:
            rows = database.execute("SELECT * FROM tokens").fetchall()
        self._person_by_hash = {token_hash: Person(name, bool(is_lead)) for token_hash, name, is_lead in rows}

    @property
    def members(self) -> list[Person]:
        """The distinct people who have a valid token."""
        return list(dict.fromkeys(self._person_by_hash.values()))

    def get_person(self, token: str) -> Person | None:
        return self._person_by_hash.get(_hash_token(token))

    def issue_token(self, name: str, is_lead: bool = False) -> str:
        """Return a new token for `name`, which is case-insensitive. Earlier tokens remain valid."""
        name = " ".join(name.split())
        if not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
            raise PrefsmithError(f"A name must have 1 to {_MAX_NAME_LENGTH} printable characters.")
        existing_names = (member.name for member in self.members if member.name.casefold() == name.casefold())
        person = Person(next(existing_names, name), is_lead)
        token = secrets.token_urlsafe(24)
        token_hash = _hash_token(token)
        with self._open_database() as database:
            database.execute("INSERT INTO tokens VALUES (?, ?, ?)", (token_hash, person.name, is_lead))
        self._person_by_hash = self._person_by_hash | {token_hash: person}
        return token

    def revoke_tokens(self, name: str, except_token: str) -> None:
        """Revoke every token of `name` other than `except_token`. The person's labels are kept."""
        retained_hash = _hash_token(except_token)
        with self._open_database() as database:
            database.execute("DELETE FROM tokens WHERE name = ? AND hash != ?", (name, retained_hash))
        self._person_by_hash = {
            token_hash: person
            for token_hash, person in self._person_by_hash.items()
            if person.name != name or token_hash == retained_hash
        }

    def get_port(self) -> int | None:
        """Return the port of the app's previous run, if there was one."""
        with self._open_database() as database:
            return database.execute("SELECT max(port) FROM server").fetchone()[0]

    def save_port(self, port: int) -> None:
        with self._open_database() as database:
            database.execute("INSERT OR REPLACE INTO server VALUES (1, ?)", [port])

    @contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._path)) as database, database:
            database.executescript(_SCHEMA)
            yield database


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
