"""Assignment of queued pairs to annotators, with leases and overlapping votes."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prefsmith.core.settings.labelling import AnnotateSettings
from prefsmith.data.splitting import compute_sort_key
from prefsmith.workspace.label_store import CANCELLED, LabelStore, Selection
from prefsmith.workspace.votes import Label, Votes

# The displayed pair and two prefetched pairs.
_MAX_LEASES_PER_ANNOTATOR = 3


class AnnotationQueue:
    """A thread-safe, in-memory view of the label store, to which `curate` and `labels` also append.

    A lease reserves a pair for one annotator until it expires. Annotators are keyed by case-folded name.
    """

    def __init__(self, store: LabelStore, settings: AnnotateSettings) -> None:
        self._store = store
        self._settings = settings
        self._lock = threading.RLock()
        self._votes = Votes()
        # By pair id.
        self._required_vote_counts: dict[str, int] = {}  # 0 for a cancelled pair.
        self._pending_ids: dict[str, None] = {}  # An ordered set of the pairs that need more votes.
        self._lease_deadlines: dict[str, dict[str, float]] = defaultdict(dict)  # Then by annotator.
        # By annotator.
        self._answered_ids: dict[str, set[str]] = defaultdict(set)
        self._leased_ids: dict[str, list[str]] = {}
        self._skipped_ids: dict[str, set[str]] = defaultdict(set)
        # The store's state at the last read.
        self._data_version: int | None = None
        self._last_label_number = 0

    @classmethod
    @contextmanager
    def open(cls, workspace: Path, settings: AnnotateSettings) -> Iterator[AnnotationQueue]:
        with LabelStore.open(workspace) as store:
            yield cls(store, settings)

    def lease_pairs(
        self, name: str, loaded_ids: Sequence[str], drafted_ids: Sequence[str]
    ) -> tuple[list[Selection], list[str]]:
        """Renew the leases on `loaded_ids`, release the annotator's other leases, and lease more pairs.

        Those of `drafted_ids` that `name` has not answered or skipped are leased first, even if they need no
        more votes, because a draft is stored only with an answer.

        Returns:
            The newly leased selections, and those of `loaded_ids` that are no longer available to `name`.
        """
        annotator = name.casefold()
        now = time.monotonic()
        with self._sync_with_store():
            unexpired_ids = [
                pair_id
                for pair_id in self._leased_ids.get(annotator, ())
                if self._lease_deadlines[pair_id].get(annotator, 0) > now
            ]
            self.release_leases(name)
            renewed_ids: list[str] = []
            for pair_id in loaded_ids:
                if pair_id not in self._pending_ids:
                    continue
                has_lease = pair_id in unexpired_ids and annotator not in self._votes.get_labels(pair_id)
                if has_lease or self._is_available(pair_id, annotator, now):
                    renewed_ids.append(pair_id)
            new_ids = [
                pair_id
                for pair_id in dict.fromkeys(drafted_ids)
                if pair_id in self._required_vote_counts
                and pair_id not in loaded_ids
                and not self._has_responded(pair_id, annotator)
            ]
            for pair_id in self._pending_ids:
                if len(renewed_ids) + len(new_ids) >= _MAX_LEASES_PER_ANNOTATOR:
                    break
                if pair_id not in renewed_ids + new_ids and self._is_available(pair_id, annotator, now):
                    new_ids.append(pair_id)
            self._leased_ids[annotator] = renewed_ids + new_ids
            for pair_id in self._leased_ids[annotator]:
                self._lease_deadlines[pair_id][annotator] = now + 60 * self._settings.lease_minutes
            new_selections = [self._store.get_selection(pair_id) for pair_id in new_ids]
            lost_ids = [pair_id for pair_id in loaded_ids if pair_id not in renewed_ids]
            return new_selections, lost_ids

    def release_leases(self, name: str) -> None:
        annotator = name.casefold()
        with self._lock:
            for pair_id in self._leased_ids.pop(annotator, ()):
                self._lease_deadlines[pair_id].pop(annotator, None)

    def get_selection(self, pair_id: str) -> Selection | None:
        """Return the selection record of `pair_id`, or None if the pair was never queued."""
        with self._sync_with_store():
            return self._store.get_selection(pair_id) if pair_id in self._required_vote_counts else None

    def record_answer(self, label: Label, selection: Selection | None = None) -> None:
        """Commit `label` and `selection` to disk. A label is accepted even if its lease has expired."""
        with self._lock, self._store.begin_transaction():
            if selection:
                self._store.save_selection(selection)
            self._store.append_labels([label])

    def skip_pair(self, name: str, pair_id: str, details: dict[str, Any]) -> None:
        """Stop leasing the pair to `name`, and commit the `details` that they entered to disk."""
        with self._lock, self._store.begin_transaction():
            self._store.save_skip(pair_id, name, details)
            self._skipped_ids[name.casefold()].add(pair_id)

    def restore_skipped_pair(self, name: str, pair_id: str) -> bool:
        """Undo a skip. Return False if the annotator has a vote on the pair, which also needs undoing."""
        annotator = name.casefold()
        with self._sync_with_store():
            self._skipped_ids[annotator].discard(pair_id)
            return annotator not in self._votes.get_labels(pair_id)

    def clear_skips(self, name: str) -> None:
        with self._lock:
            self._skipped_ids.pop(name.casefold(), None)

    def get_progress(self, name: str) -> dict[str, Any]:
        """Return the counts of pairs that `name` answered, can still answer and skipped, and the team's."""
        annotator = name.casefold()
        with self._sync_with_store():
            answered_ids = self._answered_ids[annotator]
            pending_ids = self._pending_ids.keys()
            total_count = sum(map(bool, self._required_vote_counts.values()))
            return {
                "yours": len(answered_ids),
                "waiting": len(pending_ids) - len(pending_ids & answered_ids),
                "complete": total_count - len(pending_ids),
                "total": total_count,
                "skipped": len(pending_ids & (self._skipped_ids[annotator] - answered_ids)),
            }

    def count_pending_pairs(self) -> tuple[int, int]:
        """Return the counts of queued pairs that have no answer, and that have one but need more votes."""
        with self._sync_with_store():
            answered_count = sum(bool(self._votes.get_labels(pair_id)) for pair_id in self._pending_ids)
            return len(self._pending_ids) - answered_count, answered_count

    def _has_responded(self, pair_id: str, annotator: str) -> bool:
        return annotator in self._votes.get_labels(pair_id) or pair_id in self._skipped_ids[annotator]

    def _is_available(self, pair_id: str, annotator: str, now: float) -> bool:
        if self._has_responded(pair_id, annotator):
            return False
        labels = self._votes.get_labels(pair_id)
        deadlines = self._lease_deadlines.get(pair_id, {})
        lease_holders = {holder for holder, deadline in deadlines.items() if deadline > now}
        return len(lease_holders | labels.keys()) < self._required_vote_counts[pair_id]

    @contextmanager
    def _sync_with_store(self) -> Iterator[None]:
        """Read the store's selections and new labels, and hold the lock for the duration of the block."""
        with self._lock:
            if (data_version := self._store.get_data_version()) != self._data_version:
                self._read_selections()
                self._data_version = data_version
            for row_number, label in self._store.list_answers_after(self._last_label_number):
                self._last_label_number = row_number
                self._votes.add_label(label)
                annotator = label.labeller.casefold()
                if annotator in self._votes.get_labels(label.pair_id):
                    self._answered_ids[annotator].add(label.pair_id)
                else:
                    self._answered_ids[annotator].discard(label.pair_id)
                self._update_pending_ids(label.pair_id)
            yield

    def _read_selections(self) -> None:
        for selection in self._store.list_selection_summaries():
            pair_id = selection.pair_id
            if selection.sampling == CANCELLED:
                self._required_vote_counts[pair_id] = 0
            elif selection.is_queued and not self._required_vote_counts.get(pair_id):
                is_overlap = compute_sort_key(f"overlap {pair_id}", 0) < self._settings.overlap * 2**64
                self._required_vote_counts[pair_id] = self._settings.votes if is_overlap else 1
            self._update_pending_ids(pair_id)

    def _update_pending_ids(self, pair_id: str) -> None:
        required_vote_count = self._required_vote_counts.get(pair_id, 0)
        if pair_id in self._votes.rulings or len(self._votes.get_labels(pair_id)) >= required_vote_count:
            self._pending_ids.pop(pair_id, None)
        else:
            self._pending_ids.setdefault(pair_id)
