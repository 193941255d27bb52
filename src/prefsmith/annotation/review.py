"""The pairs that the lead reviews: those with a disagreement, a ruling or an annotator's note."""

from typing import Any, Literal

from prefsmith.annotation.serializers import order_for_annotator, serialize_pair
from prefsmith.core.pair import Pair
from prefsmith.workspace.label_store import LabelStore
from prefsmith.workspace.votes import UNDECIDED, Votes

ReviewGroup = Literal["disputed", "ruled", "noted"]


def list_review_ids(store: LabelStore, group: ReviewGroup) -> list[str]:
    """Return the ids of the pairs in `group`, in display order."""
    answers = store.list_answers()
    votes = Votes(answers)
    if group == "disputed":
        # Even splits come first, since they are discarded until the lead resolves them.
        return sorted(votes.list_disputed_ids(), key=lambda pair_id: votes.get_outcome(pair_id) != UNDECIDED)
    if group == "ruled":
        ruled_ids = [label.pair_id for label in reversed(answers) if label.details.get("is_ruling")]
        return list(dict.fromkeys(ruled_ids))
    skips = store.get_skips()
    return [
        pair_id
        for pair_id in dict.fromkeys([*skips, *reversed(votes.by_pair)])
        if any(entry.get("note") for entry in _list_entries(pair_id, votes, skips))
    ]


def serialize_reviews(store: LabelStore, pair_ids: list[str]) -> list[dict[str, Any]]:
    """Return the page's JSON for those of `pair_ids` that have a vote, a skip with details or a ruling."""
    votes = Votes(store.list_answers_for_pairs(pair_ids))
    skips = store.get_skips()
    reviews = []
    for pair_id in pair_ids:
        has_entry = votes.get_outcome(pair_id) or pair_id in skips
        selection = store.get_selection(pair_id) if has_entry else None
        if selection and selection.queued:
            pair = order_as_ruled(order_for_annotator(selection.queued.pair, name=""), votes)
            reviews.append(serialize_pair(pair, selection.guidance) | serialize_answers(pair, votes, skips))
    return reviews


def order_as_ruled(pair: Pair, votes: Votes) -> Pair:
    """Return `pair` in the order in which the lead ruled on it, so that "left" is the same in every tab."""
    ruling = votes.rulings.get(pair.id)
    return pair.flipped() if ruling and ruling.shown_first == pair.hashes[2] else pair


def serialize_answers(displayed_pair: Pair, votes: Votes, skips: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return a pair's votes, ruling and outcome, and the hash of its left response, which a ruling needs."""
    pair_id = displayed_pair.id
    ruling = votes.rulings.get(pair_id)
    return {
        "votes": [
            entry | {"choice": to_choice(displayed_pair, entry["choice"])}
            for entry in _list_entries(pair_id, votes, skips)
        ],
        "ruling": to_choice(displayed_pair, ruling.winner if ruling else None),
        "outcome": to_choice(displayed_pair, votes.get_outcome(pair_id)),
        "left": displayed_pair.winner,
    }


def to_choice(displayed_pair: Pair, winner: str | None) -> str | None:
    """Convert a response hash to "left" or "right". Any other `winner` is returned unchanged."""
    _, left_hash, right_hash = displayed_pair.hashes
    return {left_hash: "left", right_hash: "right"}.get(winner or "", winner)


def _list_entries(pair_id: str, votes: Votes, skips: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each annotator's name, choice and details for a pair. A vote supersedes a skip."""
    labels = votes.get_labels(pair_id)
    entries = [label.details | {"name": label.labeller, "choice": label.winner} for label in labels.values()]
    return entries + [
        details | {"name": name, "choice": "skip"}
        for name, details in skips.get(pair_id, {}).items()
        if name.casefold() not in labels
    ]
