"""Reads the gold pairs that provide the judges' few-shot examples and weights."""

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.pair import Pair
from prefsmith.data.reading import Reader
from prefsmith.data.votes import iter_merged_rows


def read_gold_pairs(reader: Reader) -> list[Pair]:
    """Return the distinct pairs that have a winner after their votes are merged, sorted by id."""
    rows = iter_merged_rows(reader, lambda skipped_row: None)
    gold = sorted((row.pair for row in rows if not row.pair.status), key=lambda pair: pair.id)
    if not gold:
        raise PrefsmithError(
            f"{reader.tables[0].name} has no pair with a winner. Give --gold labelled pairs."
        )
    return gold
