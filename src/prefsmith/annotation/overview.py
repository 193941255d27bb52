"""Progress, agreement and annotator statistics for the lead's page."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, median
from typing import Any

from prefsmith.annotation.access_tokens import Person
from prefsmith.annotation.agreement import compute_krippendorff_alpha
from prefsmith.annotation.status_report import status
from prefsmith.core.pair import Pair
from prefsmith.workspace.label_store import LabelStore, SelectionSummary
from prefsmith.workspace.votes import TIE, UNDECIDED, Label, Votes

# The time spent on one pair is capped, because a longer time means that the annotator took a break.
_MAX_SECONDS_PER_PAIR = 900


def build_overview(workspace: Path, members: list[Person]) -> dict[str, Any]:
    """Return the JSON for the Team tab."""
    with LabelStore.open(workspace) as store:
        votes = Votes(store.list_answers())
        verdicts = store.get_verdicts()
        summaries = store.list_selection_summaries()
        outcomes = votes.get_outcomes()
        winners_by_id = {pair_id: votes.list_winners(pair_id) for pair_id in votes.by_pair}
        overlap_ids = {pair_id for pair_id, winners in winners_by_id.items() if len(winners) > 1}
        # A pair with only a ruling was selected for looking wrong, so it would bias the agreement.
        voted_ids = filter(votes.get_labels, outcomes)
        compared_ids = [pair_id for pair_id in voted_ids if pair_id in verdicts or pair_id in overlap_ids]
        selections = {pair_id: store.get_selection(pair_id) for pair_id in compared_ids}
    pairs = {pair_id: selection.queued.pair for pair_id, selection in selections.items() if selection.queued}
    attributes = {
        pair_id: selection.guidance.get("attributes") or {} for pair_id, selection in selections.items()
    }
    attributes |= votes.get_corrected_attributes()

    def compute_agreement(objectivity: str) -> dict[str, Any]:
        """Return the agreement among annotators, and between their outcome and the judges' verdict."""
        annotator_units = []
        judge_units = []
        for pair_id in compared_ids:
            if objectivity not in ("all", attributes[pair_id].get("objectivity")):
                continue
            if pair_id in overlap_ids:
                annotator_units.append(_encode_winners(pairs[pair_id], winners_by_id[pair_id]))
            if pair_id in verdicts and outcomes[pair_id] != UNDECIDED:
                judge_units.append(_encode_winners(pairs[pair_id], [outcomes[pair_id], verdicts[pair_id]]))
        return {
            name: {"pairs": len(units), "alpha": compute_krippendorff_alpha(units)}
            for name, units in (("people", annotator_units), ("judges", judge_units))
        }

    return {
        "status": status(workspace),
        "queue": _summarize_rounds([summary for summary in summaries if summary.is_queued], outcomes),
        "agreement": {group: compute_agreement(group) for group in ("all", "objective", "subjective")},
        "people": _summarize_annotators(votes, members),
        "disputed": len(votes.list_disputed_ids()),
    }


def _encode_winners(pair: Pair, winners: Iterable[str]) -> list[str | bool]:
    """Convert `winners` to nominal values: a tie, or whether the response with the lower hash won.

    Hash order is effectively random, so neither value is more likely a priori.
    """
    return [TIE if winner == TIE else winner == min(pair.hashes[1:]) for winner in winners]


def _summarize_rounds(
    queued_selections: list[SelectionSummary], outcomes: dict[str, str]
) -> list[dict[str, int | None]]:
    """Return the queue's counts by round. The round of a verification's pairs is None."""
    queued_counts = Counter(selection.requesting_round for selection in queued_selections)
    answered_counts = Counter(
        selection.requesting_round for selection in queued_selections if selection.pair_id in outcomes
    )
    return [
        {"round": round_number, "pairs": pair_count, "answered": answered_counts[round_number]}
        for round_number, pair_count in queued_counts.items()
    ]


def _summarize_annotators(votes: Votes, members: list[Person]) -> list[dict[str, Any]]:
    """Return each annotator's speed, position bias and agreement, in descending order of label count."""
    member_names = {person.name.casefold(): person.name for person in members}
    labels_by_annotator: dict[str, list[Label]] = {annotator: [] for annotator in member_names}
    agreements: dict[str, list[bool]] = defaultdict(list)
    for pair_labels in votes.by_pair.values():
        for annotator, label in pair_labels.items():
            labels_by_annotator.setdefault(annotator, []).append(label)
            if label.winner != UNDECIDED:
                agreements[annotator] += [
                    other.winner == label.winner
                    for other in pair_labels.values()
                    if other is not label and other.winner != UNDECIDED
                ]
    rows = []
    for annotator, labels in labels_by_annotator.items():
        durations = [
            min(seconds, _MAX_SECONDS_PER_PAIR)
            for label in labels
            if (seconds := label.details.get("seconds"))
        ]
        chose_left = [
            label.winner == label.shown_first for label in labels if label.winner not in (TIE, UNDECIDED)
        ]
        rows.append(
            {
                "name": member_names.get(annotator) or labels[0].labeller,
                "has_link": annotator in member_names,
                "labels": len(labels),
                "median_seconds": median(durations) if durations else None,
                "hours": sum(durations) / 3600,
                "left": 100 * fmean(chose_left) if chose_left else None,
                # The threshold is three standard errors, since many annotators are tested repeatedly.
                "is_one_sided": abs(2 * sum(chose_left) - len(chose_left)) > 3 * len(chose_left) ** 0.5,
                "agrees": 100 * fmean(agreements[annotator]) if agreements[annotator] else None,
                "undecided": sum(label.winner == UNDECIDED for label in labels),
            }
        )
    return sorted(rows, key=lambda row: -row["labels"])
