"""Merges the rows of one pair into one row, with the label that a `votes` column would give."""

import math
import pickle
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.pair import Message, Pair, Status
from prefsmith.data.dropped import Dropped
from prefsmith.data.reading import Reader
from prefsmith.data.row import Row

STATUS_CODES: dict[Status | None, int] = {None: 0, "tie": 1, "unlabelled": 2, "unpaired": 3}
# The reason and the detail for a row that is merged into another. {} is that row's location.
DUPLICATE_NOTE = "duplicate", "it repeats {}"
VOTE_NOTE = "vote", "its vote is counted in {}"

_WIN, _TIE, _UNLABELLED, _UNPAIRED = STATUS_CODES.values()
# Fractions and weights are summed as integers, so that an even split is exact.
_FRACTION_SCALE = 10**6
# The results of `compute_vote_keys`, and `Pair.vote_counts`.
VOTE_FIELDS = [("vote_keys", "2u8"), ("vote_counts", "3u4")]
# A missing soft label or weight is NaN.
LABEL_DTYPE = np.dtype([*VOTE_FIELDS, ("status", "u1"), ("soft_label", "f4"), ("weight", "f4")])
_LABEL_STRUCT = struct.Struct("=2Q3IBff")
_LOCATION_STRUCT = struct.Struct("=qq")  # A file code and a row number.


@dataclass(frozen=True)
class VoteCount:
    """The result for each input row. A row is kept only if its representative index is its index."""

    representative_indices: NDArray[np.intp]
    is_contested: NDArray[np.bool_]  # The labelled rows of its pair differ in winner or soft label.
    # The merged label for the representative of a contested pair, and the row's label otherwise.
    statuses: NDArray[np.uint8]
    soft_labels: NDArray[np.float32]


def compute_vote_keys(pair: Pair) -> tuple[int, int]:
    """Hash the prompt with the chosen and with the rejected response, ignoring whitespace around messages."""
    parts = [pair.prompt, pair.chosen, pair.rejected]
    stripped_parts = [list(map(_strip_content, messages)) for messages in parts]
    if stripped_parts != parts:
        pair = Pair(stripped_parts[0], stripped_parts[1], stripped_parts[2], tools=pair.tools, id=pair.id)
    prompt_hash, chosen_hash, rejected_hash = pair.hashes
    prompt_key = int(prompt_hash[:16], 16)
    return prompt_key ^ int(chosen_hash[:16], 16), prompt_key ^ int(rejected_hash[:16], 16)


def set_vote_fields(records: np.ndarray, pairs: Sequence[Pair]) -> None:
    """Fill the `VOTE_FIELDS` of `records`, which has one record per pair."""
    records["vote_keys"] = np.array(list(map(compute_vote_keys, pairs)), np.uint64).reshape(-1, 2)
    records["vote_counts"] = np.reshape([pair.vote_counts for pair in pairs], (-1, 3))


def _strip_content(message: Message) -> Message:
    content = message["content"]
    if isinstance(content, str) and (content[:1].isspace() or content[-1:].isspace()):
        return message | {"content": content.strip()}
    return message


def count_votes(
    labels: np.ndarray, soft_labels: NDArray[np.float32], weights: NDArray[np.float32]
) -> VoteCount:
    """Merge the rows of each pair. `labels` has the fields `vote_keys`, `vote_counts` and `status`.

    A labelled row without `vote_counts` is one vote, and every vote has the weight of its row. The response
    with the larger mean vote fraction wins if it has more votes than "tie". A pair's representative is its
    first row in which the winner is `chosen`, so no row has to be flipped. The rows of one unpaired response
    get the weighted mean of their ratings.
    """
    winners, losers = labels["vote_keys"].T
    result = VoteCount(
        representative_indices=np.arange(len(labels)),
        is_contested=np.zeros(len(labels), bool),
        statuses=labels["status"].copy(),
        soft_labels=soft_labels.copy(),
    )
    is_unpaired = labels["status"] == _UNPAIRED
    _merge_ratings(result, *_group_repeated_pairs(winners, losers, is_unpaired), weights)
    indices, starts = _group_repeated_pairs(winners, losers, ~is_unpaired)
    if not len(indices):
        return result
    groups = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(indices)))

    def compute_group_sums(values: np.ndarray) -> NDArray[np.int64]:
        """Return, for each row, the sum of `values` over its group."""
        return np.add.reduceat(values.astype(np.int64), starts)[groups]

    def find_first_in_group(ranks: np.ndarray) -> NDArray[np.intp]:
        """Return, for each row, the position of the first row of its group with the lowest of `ranks`."""
        return np.lexsort((ranks, groups))[starts][groups]

    # A lead is a vote fraction minus one half.
    # Votes and leads are positive for the response with the lower hash.
    signs = np.where(winners[indices] < losers[indices], 1, -1)
    statuses = labels["status"][indices]
    is_labelled = statuses != _UNLABELLED
    votes = signs * (statuses == _WIN)
    fractions = np.where(np.isnan(soft_labels[indices]), 0.5 + np.abs(votes) / 2, soft_labels[indices])
    leads = signs * is_labelled * (np.rint(fractions * _FRACTION_SCALE) - _FRACTION_SCALE // 2)

    is_zero_weight = weights[indices] == 0
    weights = np.nan_to_num(weights[indices].astype(float), nan=1).clip(1e-30) * is_labelled
    max_weights = np.maximum.reduceat(weights, starts)[groups].clip(1e-30)
    weights = np.rint(weights / max_weights * _FRACTION_SCALE).astype(np.int64)

    first_rows = find_first_in_group(statuses)
    is_split = compute_group_sums(is_labelled & (votes != votes[first_rows])) > 0
    is_contested = is_split | (compute_group_sums(is_labelled & (leads != leads[first_rows])) > 0)

    chosen_counts, rejected_counts, tie_counts = labels["vote_counts"][indices].astype(np.int64).T
    vote_counts = chosen_counts + rejected_counts + tie_counts
    counted_leads = signs * (chosen_counts - rejected_counts) * (_FRACTION_SCALE // 2)
    total_leads = compute_group_sums(weights * np.where(vote_counts, counted_leads, leads))
    leaders = np.sign(total_leads)
    is_leader_chosen = is_labelled & (signs == leaders)
    # The leader's votes minus the votes for "tie". A tie whose soft label favours one response is only
    # partly a vote for "tie".
    margins = np.where(
        vote_counts,
        (np.where(is_leader_chosen, chosen_counts, rejected_counts) - tie_counts) * _FRACTION_SCALE,
        np.where(votes, is_leader_chosen * _FRACTION_SCALE, 2 * np.abs(leads) - _FRACTION_SCALE),
    )
    has_winner = (compute_group_sums(weights * margins) > 0) & (compute_group_sums(is_leader_chosen) > 0)
    is_settled = ~is_contested | (~is_split & (votes[first_rows] != 0))
    outcomes = np.where(is_settled, votes[first_rows], leaders * has_winner)

    # The representative's weight becomes the pair's, so a positive weight has precedence over an equal label.
    is_eligible = is_labelled & (signs * outcomes >= 0)
    representatives = find_first_in_group(np.where(is_eligible, 2 * is_zero_weight + (votes != outcomes), 4))
    result.representative_indices[indices] = indices[representatives]
    result.is_contested[indices] = is_contested
    merged_rows = np.unique(representatives[is_contested])
    mean_leads = total_leads[merged_rows] / compute_group_sums(weights * vote_counts.clip(1))[merged_rows]
    result.statuses[indices[merged_rows]] = np.where(outcomes[merged_rows], _WIN, _TIE)
    result.soft_labels[indices[merged_rows]] = (
        0.5 + signs[merged_rows] * mean_leads / _FRACTION_SCALE
    ).round(6)
    return result


def _merge_ratings(
    result: VoteCount, indices: NDArray[np.intp], starts: NDArray[np.intp], weights: NDArray[np.float32]
) -> None:
    """Merge in `result` the groups of unpaired rows that `_group_repeated_pairs` returned."""
    if not len(indices):
        return
    groups = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(indices)))
    ratings = result.soft_labels[indices].astype(float)
    # The representative's weight becomes the response's, so a positive weight has precedence.
    representatives = indices[np.lexsort((weights[indices] == 0, groups))[starts]]
    row_weights = np.nan_to_num(weights[indices].astype(float), nan=1).clip(1e-30)
    mean_ratings = np.add.reduceat(row_weights * ratings, starts) / np.add.reduceat(row_weights, starts)
    result.representative_indices[indices] = representatives[groups]
    result.is_contested[indices] = (np.add.reduceat(ratings != ratings[starts][groups], starts) > 0)[groups]
    result.soft_labels[representatives] = mean_ratings.round(6)


def _group_repeated_pairs(
    winners: NDArray[np.uint64], losers: NDArray[np.uint64], selection_mask: NDArray[np.bool_]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices of selected rows whose pair is repeated, sorted by pair, and each pair's offset."""
    lower_hashes, higher_hashes = np.minimum(winners, losers), np.maximum(winners, losers)
    order = np.lexsort((higher_hashes, lower_hashes))
    order = order[selection_mask[order]]
    is_first = np.ones(len(order) + 1, bool)
    is_first[1:-1] = (np.diff(lower_hashes[order]) != 0) | (np.diff(higher_hashes[order]) != 0)
    is_repeated = ~(is_first[:-1] & is_first[1:])
    return order[is_repeated], np.flatnonzero(is_first[:-1][is_repeated])


def relabel_pair(pair: Pair, status_code: int, soft_label: float) -> Pair:
    """Return `pair` with a status and a soft label from a `VoteCount`."""
    return replace(pair, status=list(STATUS_CODES)[status_code], soft_label=round(float(soft_label), 6))


def merge_votes(rows: Iterable[Row | Dropped], directory: Path | None = None) -> Iterator[Row | Dropped]:
    """Yield each pair once and its other rows as `Dropped`. Rows are spooled to a file in `directory`."""
    label_bytes = bytearray()
    location_bytes = bytearray()
    file_codes: dict[str, int] = {}
    with tempfile.TemporaryFile(dir=directory) as spool:
        for row in rows:
            if isinstance(row, Dropped):
                yield row
                continue
            pair = row.pair
            numbers = (math.nan if value is None else value for value in (pair.soft_label, pair.weight))
            label_bytes += _LABEL_STRUCT.pack(
                *compute_vote_keys(pair), *pair.vote_counts, STATUS_CODES[pair.status], *numbers
            )
            location_bytes += _LOCATION_STRUCT.pack(
                file_codes.setdefault(row.file, len(file_codes)), row.number
            )
            pickle.dump(row, spool)

        labels = np.frombuffer(label_bytes, LABEL_DTYPE)
        files = list(file_codes)
        votes = count_votes(labels, labels["soft_label"], labels["weight"])
        spool.seek(0)
        for index, representative in enumerate(map(int, votes.representative_indices)):
            row = pickle.load(spool)
            if representative != index:
                file_code, row_number = _LOCATION_STRUCT.unpack_from(
                    location_bytes, _LOCATION_STRUCT.size * representative
                )
                reason, detail = VOTE_NOTE if votes.is_contested[index] else DUPLICATE_NOTE
                row = row.to_dropped(reason, detail.format(f"{files[file_code]}, row {row_number}"))
            elif votes.is_contested[index]:
                row.pair = relabel_pair(row.pair, votes.statuses[index], votes.soft_labels[index])
            yield row


def iter_merged_rows(
    reader: Reader, on_drop: Callable[[Dropped], object], directory: Path | None = None
) -> Iterator[Row]:
    """Like `reader.iter_valid_rows`, but yield each pair once. `on_drop` also gets the merged rows."""
    for row in merge_votes(reader.iter_valid_rows(on_drop), directory):
        if isinstance(row, Row):
            yield row
        else:
            on_drop(row)
