"""A pair with its location in the input."""

from dataclasses import dataclass
from typing import Any

from prefsmith.core.pair import Pair
from prefsmith.data.dropped import Dropped

# The detail of a dropped row by `Pair.status`. These texts are hashed into cache keys.
NO_WINNER_DETAILS = {
    "tie": "neither response won",
    "unlabelled": "the pair has no label. If a column holds one, name it, as in --columns winner=NAME",
    "unpaired": "the row rates one response, and only pairs are used",
}


@dataclass(slots=True)
class Row:
    """A pair that was read from row `number` of `file`."""

    file: str
    number: int
    pair: Pair
    # Whether `pair` is unpaired feedback only because all responses to its prompt have the same rating.
    is_tied: bool = False

    def to_dropped(self, reason: str, detail: str) -> Dropped:
        return Dropped(self.file, self.number, reason, detail, self.pair.to_record())

    def to_undecided_dropped(self) -> Dropped:
        """Return the `Dropped` record of a tied or unlabelled pair, with its status as the reason."""
        status = str(self.pair.status)
        return self.to_dropped(status, NO_WINNER_DETAILS[status])

    def to_record(self) -> dict[str, Any]:
        return self.pair.to_record() | {"file": self.file, "row": self.number}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Row:
        """The inverse of `to_record`. Modifies `record`, and validates neither its fields nor its id."""
        return cls(record.pop("file"), record.pop("row"), Pair(**record))
