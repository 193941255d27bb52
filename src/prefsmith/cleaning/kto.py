"""Converts cleaned rows to TRL's unpaired preference format, which has one labelled response per row."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from prefsmith.cleaning.row_store import RowStore
from prefsmith.data.dropped import to_json_line
from prefsmith.data.formats import to_kto_record
from prefsmith.data.schemas.ratings import SOFT_LABEL_KEYS
from prefsmith.data.votes import STATUS_CODES


def iter_kto_lines(store: RowStore, selection_mask: NDArray[np.bool_]) -> Iterator[bytes]:
    """Yield each response of the selected rows once, at its first occurrence.

    A rated response is labelled by its rating, also in a pair. Another is labelled true if it wins more
    pairs than it loses, and false if fewer. If it wins as many as it loses, it is omitted.
    """
    metadata = store.metadata[selection_mask]
    is_unpaired = metadata["status"] == STATUS_CODES["unpaired"]
    votes = np.tile([1.0, -1.0], (len(metadata), 1))  # [rows, sides]
    # A rating outweighs any number of pairs.
    votes[is_unpaired, 0] = np.sign(metadata["soft_label"][is_unpaired] - 0.5) * len(metadata)
    votes[is_unpaired, 1] = 0
    for index, (_, line) in enumerate(store.iter_indexed_lines(selection_mask)):
        if not is_unpaired[index] and SOFT_LABEL_KEYS[0].encode() in line:
            ratings = list(map(from_json(line)["meta"].get, SOFT_LABEL_KEYS))
            # The ratings of a pair that was flipped later are obsolete.
            if all(isinstance(rating, int | float) for rating in ratings) and ratings[0] > ratings[1]:
                votes[index] = np.sign(np.array(ratings) - 0.5) * len(metadata)
    _, first_indices, response_indices = np.unique(
        metadata["vote_keys"].ravel(), return_index=True, return_inverse=True
    )
    net_votes = np.zeros(votes.size)
    net_votes[first_indices] = np.bincount(response_indices, votes.ravel())
    lines = store.iter_indexed_lines(selection_mask)
    for (_, line), row_votes in zip(lines, net_votes.reshape(-1, 2), strict=True):
        record = from_json(line)
        for side, net_vote in zip(("chosen", "rejected"), row_votes.tolist(), strict=True):
            if net_vote:
                yield to_json_line(to_kto_record(record, side, label=net_vote > 0))
