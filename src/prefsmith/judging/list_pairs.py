"""Limits the pairs of a response list that judges compare, whose number would be quadratic."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from prefsmith.data.row import Row

MAX_OPPONENT_COUNT = 8


def mark_selected_rows(rows: Iterable[Row]) -> Iterator[tuple[Row, bool]]:
    """Yield each row, and whether it is selected. A response is in at most `MAX_OPPONENT_COUNT` such pairs.

    The responses of a list form a ring in the order of their hashes, and each meets its nearest neighbours.
    """
    for list_id, group in groupby(rows, lambda row: row.pair.list_id):
        if list_id is None:
            yield from ((row, True) for row in group)
            continue
        list_rows = list(group)
        ring = sorted({response for row in list_rows for response in row.pair.hashes[1:]})
        index_by_hash = {response: index for index, response in enumerate(ring)}
        is_sparse = 2 * len(list_rows) <= MAX_OPPONENT_COUNT * len(ring)
        for row in list_rows:
            distance = abs(index_by_hash[row.pair.hashes[1]] - index_by_hash[row.pair.hashes[2]])
            yield row, is_sparse or 2 * min(distance, len(ring) - distance) <= MAX_OPPONENT_COUNT
