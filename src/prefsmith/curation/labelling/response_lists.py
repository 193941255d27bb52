"""Limits on the pairs that are selected from unlabelled response lists.

The pairs of one list share their prompt and responses, so their labels are strongly correlated.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.pair import Pair
from prefsmith.curation.pool.row_metadata import IndexArray

# Over all rounds. A list of N responses therefore gets at most N labels.
MAX_SELECTIONS_PER_RESPONSE = 2

ResponseKey = tuple[str, str]


def is_list_candidate(pair: Pair) -> bool:
    """Return whether `pair` is an unlabelled pair from a list of three or more responses."""
    return pair.status == "unlabelled" and pair.list_id is not None


def get_sampling_group(pair: Pair) -> str:
    """Return the id of a list candidate's list. Any other pair is a group of its own."""
    return pair.list_id if pair.list_id and is_list_candidate(pair) else pair.id


def _get_response_keys(pair: Pair) -> list[ResponseKey]:
    prompt_hash, *response_hashes = pair.hashes
    return [(prompt_hash, response_hash) for response_hash in response_hashes]


class ResponseCounts(Counter[ResponseKey]):
    """The number of selected pairs that contain each response of a list."""

    @classmethod
    def from_pairs(cls, selected: Iterable[Pair]) -> ResponseCounts:
        """Count the distinct pairs of `selected`."""
        pairs = {pair.id: pair for pair in selected if pair.list_id}.values()
        return cls(key for pair in pairs for key in _get_response_keys(pair))

    def is_selectable(self, pair: Pair) -> bool:
        return not is_list_candidate(pair) or all(
            self[key] < MAX_SELECTIONS_PER_RESPONSE for key in _get_response_keys(pair)
        )

    def compute_capacity(self, selectable: Sequence[Pair]) -> int:
        """Return an upper bound on the number of `selectable` pairs that all later rounds can select."""
        list_pairs = list(filter(is_list_candidate, selectable))
        pair_counts = Counter(key for pair in list_pairs for key in _get_response_keys(pair))
        remaining_count = sum(
            min(count, MAX_SELECTIONS_PER_RESPONSE - self[key]) for key, count in pair_counts.items()
        )
        return len(selectable) - len(list_pairs) + remaining_count // 2


@dataclass(frozen=True)
class SelectionQuota:
    """Restricts one round's greedy selection to `MAX_SELECTIONS_PER_RESPONSE` and to round-robin by group.

    Indexing returns the quota of those pairs, which shares both count arrays with this one.
    """

    is_list_candidate: NDArray[np.bool_]  # [pairs]
    group_indices: IndexArray  # [pairs], into `group_counts`.
    response_indices: IndexArray  # [2, pairs], into `response_counts`.
    group_counts: IndexArray  # The selections of this round.
    response_counts: IndexArray  # The selections of all rounds.

    @classmethod
    def from_pairs(cls, pairs: Sequence[Pair], earlier_counts: ResponseCounts) -> SelectionQuota:
        groups, group_indices = np.unique(list(map(get_sampling_group, pairs)), return_inverse=True)
        index_by_key: dict[ResponseKey, int] = {}
        response_indices = [
            [index_by_key.setdefault(key, len(index_by_key)) for key in _get_response_keys(pair)]
            for pair in pairs
        ]
        return cls(
            np.array(list(map(is_list_candidate, pairs))),
            group_indices,
            np.array(response_indices).T,
            np.zeros(len(groups), np.intp),
            np.array([earlier_counts[key] for key in index_by_key]),
        )

    def __getitem__(self, indices: IndexArray) -> SelectionQuota:
        return replace(
            self,
            is_list_candidate=self.is_list_candidate[indices],
            group_indices=self.group_indices[indices],
            response_indices=self.response_indices[:, indices],
        )

    def get_allowed_mask(self, is_available: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return the pairs of `is_available` that the next step may select."""
        is_exhausted = self.response_counts[self.response_indices].max(0) >= MAX_SELECTIONS_PER_RESPONSE
        is_allowed: NDArray[np.bool_] = is_available & ~(is_exhausted & self.is_list_candidate)
        if is_allowed.any():
            counts = self.group_counts[self.group_indices]
            is_allowed &= counts == counts[is_allowed].min()
        return is_allowed

    def record_selection(self, index: int) -> None:
        self.group_counts[self.group_indices[index]] += 1
        self.response_counts[self.response_indices[:, index]] += 1
