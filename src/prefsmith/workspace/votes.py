"""The label record, and the aggregation of annotators' labels into one outcome per pair."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

# Values of `Label.winner` other than a response hash.
TIE = "tie"
UNDECIDED = "undecided"
ABSTAIN = "abstain"
WITHDRAWN = "withdrawn"  # Retracts the labeller's earlier label.


@dataclass(frozen=True, slots=True)
class Label:
    """A gold label from a human, or a silver label from the judges. The fields are SQL column names."""

    pair_id: str
    winner: str  # A response hash, or one of the constants above.
    kind: Literal["gold", "silver"]
    labeller: str
    sampling: str
    origin: str = ""  # The file that the label was read from, or the app.
    shown_first: str | None = None
    confidence: float | None = None
    submission: str | None = None  # An idempotency key from the browser, so that a retry is stored once.
    # Gold: note, attributes or partial_attributes, tools, seconds, and is_ruling for the lead annotator.
    # Silver: the opinions.
    details: dict[str, Any] = field(default_factory=dict)


class Votes:
    """Each annotator's latest label of each pair, and the lead annotator's rulings, which override them."""

    def __init__(self, labels: Iterable[Label] = ()) -> None:
        self.by_pair: dict[str, dict[str, Label]] = defaultdict(dict)
        self.rulings: dict[str, Label] = {}
        for label in labels:
            self.add_label(label)

    def add_label(self, label: Label) -> None:
        if label.details.get("is_ruling"):
            self.rulings[label.pair_id] = label
            return
        labels = self.by_pair[label.pair_id]
        # A file that is imported again with a labeller name replaces its unnamed vote.
        labels.pop(get_default_labeller(label.origin).casefold(), None)
        labels[label.labeller.casefold()] = label
        if label.winner == WITHDRAWN:
            del labels[label.labeller.casefold()]

    def get_labels(self, pair_id: str) -> dict[str, Label]:
        """Return the pair's labels by case-folded labeller name."""
        return self.by_pair.get(pair_id, {})

    def get_corrected_attributes(self) -> dict[str, dict[str, str]]:
        """Return the attributes that annotators corrected, by pair id."""
        return {
            label.pair_id: attributes
            for labels in self.by_pair.values()
            for label in labels.values()
            if (attributes := label.details.get("attributes"))
        }

    def get_outcome(self, pair_id: str) -> str | None:
        """Return the ruling, else the majority of decided labels, else UNDECIDED. None if no label."""
        if ruling := self.rulings.get(pair_id):
            return ruling.winner
        if not self.get_labels(pair_id):
            return None
        counts = Counter(self.list_winners(pair_id))
        return next((winner for winner, count in counts.items() if count > counts.total() / 2), UNDECIDED)

    def list_winners(self, pair_id: str) -> list[str]:
        return [label.winner for label in self.get_labels(pair_id).values() if label.winner != UNDECIDED]

    def list_disputed_ids(self) -> list[str]:
        """Return the ids of the pairs on which annotators disagree and that have no ruling."""
        return [
            pair_id
            for pair_id in self.by_pair
            if len(set(self.list_winners(pair_id))) > 1 and pair_id not in self.rulings
        ]

    def get_outcomes(self) -> dict[str, str]:
        return {
            pair_id: outcome
            for pair_id in [*self.by_pair, *self.rulings]
            if (outcome := self.get_outcome(pair_id))
        }


def count_changed_pairs(before: Votes, after: Votes) -> int:
    """Return the number of pairs whose outcome or corrected attributes differ. `curate` reads only those."""
    changed_ids = set()
    for get_values in (Votes.get_outcomes, Votes.get_corrected_attributes):
        old, new = get_values(before), get_values(after)
        changed_ids |= {
            pair_id for pair_id in old.keys() | new.keys() if old.get(pair_id) != new.get(pair_id)
        }
    return len(changed_ids)


def get_default_labeller(origin: str) -> str:
    """Return the labeller name for a file that names none. It is stored, so its text must not change."""
    return f"unnamed, in {origin}"
