"""The SQLite store of all labels, the pairs that each round selected, and each gold prompt's fold."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from prefsmith.data.row import Row
from prefsmith.data.splitting import shuffle_keys
from prefsmith.workspace.votes import ABSTAIN, Label, Votes

# Values of `sampling` other than the strategies of --select. SEED and AUDIT are random samples of the pool.
OVERRULED = "overruled"
IMPORTED = "imported"
SEED = "seed"
AUDIT = "audit"
VERIFICATION = "verification"
CANCELLED = "cancelled"  # A pair that has left the queue. An answer that still arrives is gold.

_SCHEMA = """
CREATE TABLE IF NOT EXISTS labels (
    number INTEGER PRIMARY KEY,
    pair_id TEXT NOT NULL,
    winner TEXT NOT NULL,
    kind TEXT NOT NULL CHECK (kind IN ('gold', 'silver')),
    labeller TEXT NOT NULL,
    sampling TEXT NOT NULL,
    origin TEXT NOT NULL,
    shown_first TEXT,
    confidence REAL,
    submission TEXT UNIQUE,
    details TEXT NOT NULL,
    labelled_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ'))
);
CREATE INDEX IF NOT EXISTS labels_by_pair ON labels (pair_id);
CREATE TRIGGER IF NOT EXISTS labels_never_change BEFORE UPDATE ON labels
    BEGIN SELECT RAISE(ABORT, 'labels are append-only'); END;
CREATE TRIGGER IF NOT EXISTS labels_never_go BEFORE DELETE ON labels
    BEGIN SELECT RAISE(ABORT, 'labels are append-only'); END;
CREATE TABLE IF NOT EXISTS prompts (
    key TEXT PRIMARY KEY,
    fold INTEGER NOT NULL,
    is_frozen_for_test INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS rounds (
    number INTEGER PRIMARY KEY,
    last_label INTEGER NOT NULL,
    measure TEXT
);
CREATE TABLE IF NOT EXISTS selections (
    number INTEGER PRIMARY KEY,
    pair_id TEXT NOT NULL UNIQUE,
    round INTEGER REFERENCES rounds,
    sampling TEXT NOT NULL,
    queued TEXT,
    guidance TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS verdicts (pair_id TEXT PRIMARY KEY, winner TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS skips (
    pair_id TEXT NOT NULL,
    labeller TEXT NOT NULL,
    details TEXT NOT NULL,
    PRIMARY KEY (pair_id, labeller)
);
CREATE TABLE IF NOT EXISTS verifications (
    number INTEGER PRIMARY KEY,
    settings_key TEXT NOT NULL,
    is_released INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS draws (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    verification INTEGER NOT NULL REFERENCES verifications,
    pair_id TEXT NOT NULL,
    prompt_hash TEXT NOT NULL,
    max_flip_score REAL
);
"""


@dataclass(frozen=True, slots=True)
class Selection:
    """A pair that was selected for labelling: a row of the table `selections`."""

    pair_id: str
    round: int | None  # None if only a verification drew the pair, or the lead overruled its decision.
    sampling: str
    # Set if the pair is queued for annotators. The full row is stored, so its label outlives the pool file.
    queued: Row | None = None
    # Shown to the annotator: attributes, protocol, and checks by response hash.
    guidance: dict[str, Any] = field(default_factory=dict)


class SelectionSummary(NamedTuple):
    """A selection without its texts, which are slow to read."""

    pair_id: str
    round: int | None
    sampling: str
    is_queued: bool  # Whether annotators are asked to label it, even if they already have.

    @property
    def requesting_round(self) -> int | None:
        """The round that requested its gold label. None if a verification or the lead did."""
        return None if self.sampling in (OVERRULED, VERIFICATION, CANCELLED) else self.round


@dataclass(frozen=True)
class Round:
    """A labelling round: a row of the table `rounds`."""

    number: int
    last_label_number: int  # The number of the newest label when the round selected its pairs.
    metrics: dict[str, Any] | None  # Metrics of the model trained on its labels. None until it finishes.


_LABEL_COLUMNS = [label_field.name for label_field in fields(Label)]
_IS_ANSWER = f"kind = 'gold' AND sampling != '{IMPORTED}'"
_IS_LISTED = "pair_id IN (SELECT value FROM json_each(?))"
_INSERT_SELECTION = "INSERT INTO selections VALUES (NULL, ?, ?, ?, ?, ?)"
_REPLACE_ROW_AND_SAMPLING = (
    "ON CONFLICT (pair_id) DO UPDATE SET queued = excluded.queued, sampling = excluded.sampling"
)


class LabelStore:
    """Reads and writes `labels.sqlite`. Labels are append-only, and numbered in order of insertion.

    An *answer* is a gold label of a selected pair, as opposed to one that was imported with `--gold`.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    @classmethod
    @contextmanager
    def open(cls, workspace_path: Path) -> Iterator[LabelStore]:
        """Open the store in one transaction, which commits if the block succeeds and otherwise rolls back."""
        path = workspace_path / "labels.sqlite"
        # With a concurrent writer, a deferred transaction would fail instead of waiting.
        # The annotation app uses the connection from several threads.
        database = sqlite3.connect(path, timeout=60, isolation_level="IMMEDIATE", check_same_thread=False)
        with closing(database):
            database.executescript(_SCHEMA)
            with database:
                yield cls(database)

    def begin_transaction(self) -> AbstractContextManager[object]:
        """Return a context manager that commits or rolls back on exit, for a store that stays open."""
        return self.database

    def get_data_version(self) -> int:
        """Return a number that changes whenever another connection commits."""
        return self.database.execute("PRAGMA data_version").fetchall()[0][0]

    def record_labels(self, labels: Iterable[Label]) -> int:
        """Append the labels that are new or differ from their source's latest label. Return their count."""

        def get_source_key(label: Label) -> tuple[str, ...]:
            if label.kind == "silver":
                return (label.pair_id,)
            return (label.pair_id, label.labeller, label.origin)

        def get_content(label: Label) -> object:
            return label.winner, (label.labeller if label.kind == "silver" else label.details)

        latest = {get_source_key(label): get_content(label) for label in self.list_labels()}
        new_labels = [label for label in labels if latest.get(get_source_key(label)) != get_content(label)]
        self.append_labels(new_labels)
        return len(new_labels)

    def append_labels(self, labels: Iterable[Label]) -> None:
        """Append `labels`, except those whose `submission` is already stored."""
        self.database.executemany(
            f"INSERT INTO labels ({', '.join(_LABEL_COLUMNS)}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (submission) DO NOTHING",
            [
                [*(getattr(label, name) for name in _LABEL_COLUMNS[:-1]), _dump_json(label.details)]
                for label in labels
            ],
        )

    def list_labels(self, kind: str | None = None) -> list[Label]:
        """Return the labels of `kind`, or all labels, oldest first."""
        return [label for _, label in self._query_labels("kind LIKE ?", kind or "%")]

    def get_last_label_number(self) -> int:
        return self.database.execute("SELECT coalesce(max(number), 0) FROM labels").fetchone()[0]

    def list_answers(self, after: int = 0) -> list[Label]:
        """Return the answers whose label number is greater than `after`, oldest first."""
        return [label for _, label in self.list_answers_after(after)]

    def get_imported_ids(self) -> set[str]:
        query = "SELECT pair_id FROM labels WHERE sampling = ?"
        return {pair_id for (pair_id,) in self.database.execute(query, [IMPORTED])}

    def list_answers_after(self, number: int) -> list[tuple[int, Label]]:
        """Return the answers whose label number is greater than `number`, each with its number."""
        return self._query_labels(f"{_IS_ANSWER} AND number > ?", number)

    def list_answers_for_pairs(self, pair_ids: list[str]) -> list[Label]:
        condition = f"{_IS_ANSWER} AND {_IS_LISTED}"
        return [label for _, label in self._query_labels(condition, _dump_json(pair_ids))]

    def get_imported_labels(self, pair_ids: list[str]) -> dict[str, Label]:
        """Return the latest label that a gold file gave to each of `pair_ids` that has one."""
        condition = f"sampling = '{IMPORTED}' AND {_IS_LISTED}"
        return {label.pair_id: label for _, label in self._query_labels(condition, _dump_json(pair_ids))}

    def get_outcomes(self) -> dict[str, str]:
        return Votes(self.list_answers()).get_outcomes()

    def save_skip(self, pair_id: str, labeller: str, details: dict[str, Any]) -> None:
        """Store what `labeller` entered before skipping a pair, as in `Label.details`. It is not a label."""
        query = "INSERT OR REPLACE INTO skips VALUES (?, ?, ?)"
        self.database.execute(query, [pair_id, labeller, _dump_json(details)])

    def get_skips(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Return the details of each latest skip that has any, by pair id and then by labeller."""
        skips: dict[str, dict[str, dict[str, Any]]] = {}
        for pair_id, labeller, details in self.database.execute("SELECT * FROM skips WHERE details != '{}'"):
            skips.setdefault(pair_id, {})[labeller] = from_json(details)
        return skips

    def set_verdicts(self, winners: dict[str, str]) -> None:
        """Store the judges' winner by pair id, including for gold pairs. Verdicts do not count as labels."""
        self.database.executemany("INSERT OR REPLACE INTO verdicts VALUES (?, ?)", winners.items())

    def get_verdicts(self) -> dict[str, str]:
        return dict(self.database.execute("SELECT * FROM verdicts WHERE winner != ?", [ABSTAIN]).fetchall())

    def start_round(self, number: int, selections: Iterable[Selection]) -> None:
        """Store round `number` and its `selections` in queue order, skipping pairs selected before."""
        self.database.execute(
            "INSERT INTO rounds VALUES (?, ?, NULL) "
            "ON CONFLICT (number) DO UPDATE SET last_label = excluded.last_label",
            [number, self.get_last_label_number()],
        )
        # The lead annotator may have overruled one of these pairs while the round was selecting them.
        self.database.executemany(
            f"{_INSERT_SELECTION} ON CONFLICT (pair_id) DO NOTHING", map(_serialize_selection, selections)
        )

    def save_selection(self, selection: Selection) -> None:
        """Store the pair that a gold label refers to, unless its row is already stored."""
        on_conflict = f"{_REPLACE_ROW_AND_SAMPLING} WHERE queued IS NULL"
        self.database.execute(f"{_INSERT_SELECTION} {on_conflict}", _serialize_selection(selection))

    def finish_round(self, number: int, metrics: dict[str, Any]) -> None:
        self.database.execute("UPDATE rounds SET measure = ? WHERE number = ?", [_dump_json(metrics), number])

    def list_rounds(self) -> list[Round]:
        rows = self.database.execute("SELECT * FROM rounds ORDER BY number")
        return [
            Round(number, last_label, metrics and from_json(metrics)) for number, last_label, metrics in rows
        ]

    def list_selections(self) -> list[Selection]:
        rows = self.database.execute("SELECT * FROM selections ORDER BY number").fetchall()
        return list(map(_deserialize_selection, rows))

    def list_selection_summaries(self) -> list[SelectionSummary]:
        # With `typeof`, SQLite does not read the long value from disk.
        is_queued = f"typeof(queued) = 'text' AND sampling NOT IN ('{CANCELLED}', '{OVERRULED}')"
        query = f"SELECT pair_id, round, sampling, {is_queued} FROM selections ORDER BY number"
        return list(map(SelectionSummary._make, self.database.execute(query).fetchall()))

    def get_selection(self, pair_id: str) -> Selection:
        rows = self.database.execute("SELECT * FROM selections WHERE pair_id = ?", [pair_id]).fetchall()
        return _deserialize_selection(rows[0])

    def list_pending_ids(self) -> list[str]:
        """Return the ids of the queued pairs that have no answer, in queue order."""
        outcomes = self.get_outcomes()
        return [
            selection.pair_id
            for selection in self.list_selection_summaries()
            if selection.is_queued and selection.pair_id not in outcomes
        ]

    def list_queue(self) -> list[Selection]:
        return list(map(self.get_selection, self.list_pending_ids()))

    def queue_for_verification(self, rows: Iterable[Row]) -> None:
        """Append `rows` to the queue without guidance. A pair that is already queued keeps its position."""
        # A pair that is stored but not queued moves to the end.
        on_conflict = (
            f"{_REPLACE_ROW_AND_SAMPLING}, number = (SELECT max(number) + 1 FROM selections) "
            f"WHERE queued IS NULL OR sampling = '{CANCELLED}'"
        )
        selections = (Selection(row.pair.id, None, VERIFICATION, row) for row in rows)
        self.database.executemany(f"{_INSERT_SELECTION} {on_conflict}", map(_serialize_selection, selections))

    def cancel_selections(self, pair_ids: Iterable[str]) -> None:
        """Remove from the queue those of `pair_ids` that `queue_for_verification` added."""
        self.database.executemany(
            "UPDATE selections SET sampling = ? WHERE pair_id = ? AND sampling = ?",
            [(CANCELLED, pair_id, VERIFICATION) for pair_id in pair_ids],
        )

    def cancel_round_selections(self, pair_ids: Iterable[str]) -> None:
        """Remove from the queue those of `pair_ids` that a round selected."""
        self.database.executemany(
            "UPDATE selections SET sampling = ? WHERE pair_id = ? AND sampling != ?",
            [(CANCELLED, pair_id, VERIFICATION) for pair_id in pair_ids],
        )

    def save_folds(self, assignments: dict[str, tuple[int, bool]]) -> None:
        """Store the result of `plan_folds`. Stored prompts keep their assignment."""
        rows = [(key, *assignment) for key, assignment in assignments.items()]
        self.database.executemany("INSERT OR IGNORE INTO prompts VALUES (?, ?, ?)", rows)

    def plan_folds(
        self,
        prompts: Iterable[str],
        get_group: Callable[[str], str],
        fold_count: int,
        test_fraction: float,
        seed: int,
    ) -> dict[str, tuple[int, bool]]:
        """Assign new groups of gold prompts evenly to the folds and the test split.

        Stored prompts never move, and a new prompt follows the stored prompts of its group.
        Returns, for every gold prompt ever seen, its fold and whether it is frozen for testing.
        """
        query = "SELECT * FROM prompts ORDER BY is_frozen_for_test, key"
        stored_assignments = {
            key: (fold, bool(is_frozen)) for key, fold, is_frozen in self.database.execute(query)
        }
        # Frozen prompts are sorted last, so a group that has any is assigned to the test split.
        groups = {get_group(key): assignment for key, assignment in stored_assignments.items()}
        new_prompts = {key: get_group(key) for key in prompts if key not in stored_assignments}
        new_groups = shuffle_keys(set(new_prompts.values()) - groups.keys(), seed)
        frozen_count = sum(is_frozen for _, is_frozen in groups.values())
        missing_count = round(test_fraction * (len(groups) + len(new_groups))) - frozen_count
        group_counts = Counter(groups.values())
        for index, group in enumerate(new_groups):
            is_frozen = index < missing_count
            groups[group] = min(
                ((fold, is_frozen) for fold in range(fold_count)), key=group_counts.__getitem__
            )
            group_counts[groups[group]] += 1
        return stored_assignments | {key: groups[group] for key, group in new_prompts.items()}

    def _query_labels(self, condition: str, value: object) -> list[tuple[int, Label]]:
        query = f"SELECT number, {', '.join(_LABEL_COLUMNS)} FROM labels WHERE {condition} ORDER BY number"
        rows = self.database.execute(query, [value]).fetchall()
        return [
            (number, Label(**dict(zip(_LABEL_COLUMNS, [*cells, from_json(details)], strict=True))))
            for number, *cells, details in rows
        ]


def _serialize_selection(selection: Selection) -> tuple[Any, ...]:
    queued_json = _dump_json(selection.queued.to_record()) if selection.queued else None
    return selection.pair_id, selection.round, selection.sampling, queued_json, _dump_json(selection.guidance)


def _deserialize_selection(row: tuple[Any, ...]) -> Selection:
    _, pair_id, round_number, sampling, queued_json, guidance_json = row
    queued = Row.from_record(from_json(queued_json)) if queued_json else None
    return Selection(pair_id, round_number, sampling, queued, from_json(guidance_json))


def _dump_json(value: object) -> str:
    return to_json(value, inf_nan_mode="null").decode()
