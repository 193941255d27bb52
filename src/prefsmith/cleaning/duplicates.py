"""Checks across rows: duplicates, conflicting labels and preference cycles."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from prefsmith.cleaning.near_duplicates import compute_duplicate_orientation
from prefsmith.cleaning.validation import EMPTY_NOTE, has_unusable_empty_side
from prefsmith.core.pair import Pair
from prefsmith.data.row import NO_WINNER_DETAILS
from prefsmith.data.text.word_hashes import Hashes, Indices
from prefsmith.data.votes import DUPLICATE_NOTE, STATUS_CODES, VOTE_NOTE, count_votes

KEPT, DUPLICATE, VOTE, EMPTY, TIE, NEAR_DUPLICATE, CONFLICT, CYCLE, NEUTRAL, EQUAL_RATING = range(10)
# The reason and detail of each code. "{}" is replaced by the location of the row that caused the drop.
DROP_NOTES = {
    DUPLICATE: DUPLICATE_NOTE,
    VOTE: VOTE_NOTE,
    EMPTY: EMPTY_NOTE,
    TIE: ("tie", NO_WINNER_DETAILS["tie"]),
    NEAR_DUPLICATE: ("near_duplicate", "it nearly repeats {}"),
    CONFLICT: ("conflict", "{} has nearly the same pair with the opposite label"),
    CYCLE: ("cycle", "other pairs of this prompt put its rejected response above its chosen one"),
    NEUTRAL: ("neutral", "its rating is neither good nor bad, and --format kto needs one of those labels"),
    EQUAL_RATING: ("tie", "all responses to its prompt have this rating. --unpaired keep keeps it"),
}

_MARGIN_TOLERANCE = 1e-6
# From this iteration on, every edge without a positive margin is removed at once.
_MAX_INCREMENTAL_ITERATIONS = 20


class DuplicateDetector:
    """Assigns each row a reason code, and the index of the row that caused it to be dropped.

    The initial codes come from merging the rows of each pair as votes.
    """

    def __init__(self, metadata: np.ndarray, keep_ties: bool) -> None:
        self._metadata = metadata
        # `RowStore.set_labels` overwrites these fields of `metadata`.
        self._input_labels = {name: metadata[name].copy() for name in ("status", "soft_label")}
        self.votes = votes = count_votes(metadata, metadata["soft_label"], metadata["weight"])
        self.cause_indices = votes.representative_indices.copy()
        is_merged = self.cause_indices != np.arange(len(metadata))
        self.is_relabelled = votes.is_contested & ~is_merged
        conditions = {
            VOTE: is_merged & votes.is_contested,
            DUPLICATE: is_merged,
            TIE: (votes.statuses == STATUS_CODES["tie"]) & (not keep_ties),
            EMPTY: has_unusable_empty_side(metadata["empty_side"], votes.statuses != STATUS_CODES[None]),
        }
        self.reason_codes = np.select(
            list(conditions.values()), list(map(np.uint8, conditions)), np.uint8(KEPT)
        )

    @property
    def is_kept(self) -> NDArray[np.bool_]:
        return self.reason_codes == KEPT

    def mark_near_duplicates(
        self, candidates: Iterable[tuple[int, list[int]]], load_pair: Callable[[int], Pair], similarity: float
    ) -> None:
        """Set the reason codes of near duplicates and of conflicts.

        `candidates` yields a row's index and the indices of earlier rows that it may duplicate. A row is
        compared with originals, never with their copies, so that small edits cannot accumulate.
        """
        original_by_copy: dict[int, int] = {}
        is_reversed = np.zeros(len(self._metadata), bool)
        for index, earlier_indices in candidates:
            pair = load_pair(index)
            original_indices = (original_by_copy.get(earlier, earlier) for earlier in earlier_indices)
            for original_index in dict.fromkeys(original_indices):
                original = load_pair(original_index)
                if original.status != pair.status:
                    continue
                orientation = compute_duplicate_orientation(original, pair, similarity)
                if not orientation:
                    continue
                original_by_copy[index] = original_index
                is_reversed[index] = is_conflict = orientation < 0 and not pair.status
                if is_conflict and self.reason_codes[original_index] == KEPT:
                    self.reason_codes[original_index] = CONFLICT
                    self.cause_indices[original_index] = index
                self.reason_codes[index] = CONFLICT if is_conflict else NEAR_DUPLICATE
                self.cause_indices[index] = original_index
                break
        if is_reversed.any():
            original_by_row = np.arange(len(self._metadata))
            original_by_row[list(original_by_copy)] = list(original_by_copy.values())
            self._resolve_conflicts(original_by_row, is_reversed)

    def _resolve_conflicts(self, original_by_row: Indices, is_reversed: NDArray[np.bool_]) -> None:
        """Count the votes of conflicting near duplicates together, and keep one row if a response wins."""
        representatives = self.votes.representative_indices
        indices = np.flatnonzero(self.reason_codes[original_by_row[representatives]] == CONFLICT)
        representatives = representatives[indices]
        labels = self._metadata[indices]
        for name, values in self._input_labels.items():
            labels[name] = values[indices]
        is_swapped = labels["vote_keys"][:, 0] != self._metadata["vote_keys"][representatives, 0]
        original_keys = self._metadata["vote_keys"][original_by_row[representatives]]
        is_opposite = is_swapped != is_reversed[representatives]
        labels["vote_keys"] = np.where(is_opposite[:, None], original_keys[:, ::-1], original_keys)

        votes = count_votes(labels, labels["soft_label"], labels["weight"])
        is_decided = votes.statuses[votes.representative_indices] == STATUS_CODES[None]
        indices, winners = indices[is_decided], indices[votes.representative_indices[is_decided]]
        self.cause_indices[indices] = winners
        self.reason_codes[indices] = np.where(indices == winners, KEPT, VOTE)
        self.is_relabelled[indices] = indices == winners
        self.votes.statuses[indices] = votes.statuses[is_decided]
        self.votes.soft_labels[indices] = votes.soft_labels[is_decided]

    def mark_neutral_ratings(self) -> None:
        is_neutral = (self.votes.statuses == STATUS_CODES["unpaired"]) & (self.votes.soft_labels == 0.5)
        self.reason_codes[self.is_kept & is_neutral] = NEUTRAL

    def mark_residual_ties(self, file_codes: Indices) -> int:
        """Drop the unpaired rows if all are ties in files that mostly give pairs. Return their count.

        The output then has only pairs, as trainers of preference pairs require.
        """
        is_unpaired_row = self.votes.statuses == STATUS_CODES["unpaired"]
        is_unpaired = self.is_kept & is_unpaired_row
        # The second vote key of an unpaired row depends only on its prompt.
        _, prompt_indices = np.unique(self._metadata["vote_keys"][is_unpaired, 1], return_index=True)
        tie_counts = np.bincount(file_codes[is_unpaired][prompt_indices], minlength=file_codes.max() + 1)
        pair_counts = np.bincount(file_codes[~is_unpaired_row], minlength=len(tie_counts))
        if not self._metadata["is_tied"][is_unpaired].all() or (tie_counts > pair_counts).any():
            return 0
        self.reason_codes[is_unpaired] = EQUAL_RATING
        return int(is_unpaired.sum())

    def find_cycle_rows(self) -> Indices:
        """Return the indices of kept rows whose removal makes the preference graph acyclic.

        Each row is an edge from its winner to its loser. The responses on cycles are scored by least
        squares, and the edges that contradict those scores most are removed until no cycle is left. So one
        outlier among many consistent labels is removed alone, while all of A > B > C > A is removed.
        """
        winners, losers = self._metadata["vote_keys"].T
        indices = np.flatnonzero(self.is_kept & (self.votes.statuses == STATUS_CODES[None]))
        # An edge can be on a cycle only if its winner also loses and its loser also wins.
        indices = indices[
            np.isin(winners[indices], losers[indices]) & np.isin(losers[indices], winners[indices])
        ]
        removed_indices = [indices[:0]]
        while len(indices) >= 3:
            indices, components, margins = _score_cycle_edges(indices, winners[indices], losers[indices])
            min_margins = np.zeros(components.max(initial=0) + 1)
            if len(removed_indices) < _MAX_INCREMENTAL_ITERATIONS:
                np.minimum.at(min_margins, components, margins)
            is_removed = margins < min_margins[components] / 2 + _MARGIN_TOLERANCE
            if not is_removed.any():
                break
            removed_indices.append(indices[is_removed])
            indices = indices[~is_removed]
        return np.concatenate(removed_indices)


def _score_cycle_edges(
    row_indices: Indices, winners: Hashes, losers: Hashes
) -> tuple[Indices, Indices, NDArray[np.float64]]:
    """Return the rows on a cycle, their strongly connected components, and their margins.

    A margin is the winner's least-squares score minus the loser's.
    """
    from scipy import sparse  # Slow to import, and most data sets do not reach this function.

    nodes, endpoints = np.unique([winners, losers], return_inverse=True)
    graph = sparse.coo_array((np.ones(len(row_indices)), tuple(endpoints)), shape=(len(nodes), len(nodes)))
    _, node_components = sparse.csgraph.connected_components(graph, connection="strong")
    winner_components, loser_components = node_components[endpoints]
    is_on_cycle = winner_components == loser_components
    edge_count = int(is_on_cycle.sum())
    coordinates = (np.tile(np.arange(edge_count), 2), endpoints[:, is_on_cycle].ravel())
    incidence = sparse.csr_array(
        (np.repeat([1.0, -1.0], edge_count), coordinates), shape=(edge_count, len(nodes))
    )
    scores = sparse.linalg.lsqr(incidence, np.ones(edge_count), atol=1e-12, btol=1e-12, iter_lim=500)[0]
    return row_indices[is_on_cycle], winner_components[is_on_cycle], incidence @ scores
