"""The cards of the lead's Decisions tab: a row of `decisions/` with its evidence and its human labels."""

from typing import Any

import pyarrow.parquet as pq

from prefsmith.annotation.decision_explanations import (
    describe_pending_change,
    describe_winner,
    explain_decision,
)
from prefsmith.annotation.decision_search import to_pair_row
from prefsmith.annotation.review import order_as_ruled, serialize_answers, to_choice
from prefsmith.annotation.serializers import serialize_pair
from prefsmith.core.pair import Pair, hash_messages
from prefsmith.data.row import NO_WINNER_DETAILS
from prefsmith.data.tables import to_records
from prefsmith.workspace.decision_columns import GAP_COLUMNS, OTHER_GAP_PREFIX
from prefsmith.workspace.directory import Workspace
from prefsmith.workspace.label_store import LabelStore
from prefsmith.workspace.votes import TIE, UNDECIDED, Label, Votes

_COPIED_FIELDS = ("group", "reason", "source", "file", "row", "row_index")
_PAPER_RULE_SIGNALS = ("gold model", "best model", "judges")
# These decisions do not depend on the signals.
_REASONS_WITHOUT_SIGNALS = ("unvalidated", "unjudged", "empty_rejected", "verified", "verifier")


def get_decisions_version(workspace: Workspace) -> str:
    """Return a text that changes whenever `curate` replaces `decisions/` or `curated/`."""
    steps = map(workspace.get_finished_step, ("decisions", "curated"))
    return " ".join(step.key for step in steps if step)


def build_cards(workspace: Workspace, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the page's JSON for `rows`. Without a ruling, the row's chosen response is on the left."""
    pair_ids = [row["id"] for row in rows if row["id"]]
    with LabelStore.open(workspace.path) as store:
        votes = Votes(store.list_answers_for_pairs(pair_ids))
        skips, imported_labels = store.get_skips(), store.get_imported_labels(pair_ids)
    gold_winners = _read_gold_winners(workspace, [row["id"] for row in rows if row["group"] == "gold"])
    step = workspace.get_finished_step("decisions")
    diagnostics = step.result if step else {}
    cards = []
    for row in rows:
        card = {name: row[name] for name in _COPIED_FIELDS}
        labelled_by = _get_label_origin(row)
        card["explanation"] = explain_decision(row, labelled_by, row["id"] in gold_winners)
        if pair_row := to_pair_row(row):
            pair = order_as_ruled(pair_row.pair, votes)
            # The sides of the row's chosen and rejected response.
            sides = ("left", "right") if pair.winner == pair_row.pair.winner else ("right", "left")
            card |= serialize_pair(pair, guidance={}) | serialize_answers(pair, votes, skips)
            # The store also has the labels of gold files that the job no longer names.
            imported_label = imported_labels.get(pair.id) if row["reason"] == "in_gold" else None
            card |= _describe_outcome(row, pair, sides, card, gold_winners.get(pair.id), imported_label)
            card |= {"labelled_by": labelled_by, "chosen_side": sides[0]}
            card["evidence"] = _build_evidence(row, sides, diagnostics)
        cards.append(card)
    return cards


def _read_gold_winners(workspace: Workspace, pair_ids: list[str]) -> dict[str, str]:
    """Return the winning response's hash for each of `pair_ids` in the last file of `curated/`, its gold."""
    path = max((workspace.path / "curated").glob("*.parquet"), default=None)
    if not path or not pair_ids:
        return {}
    records = to_records(pq.read_table(path, columns=["id", "chosen"], filters=[("id", "in", pair_ids)]))
    return {record["id"]: hash_messages(record["chosen"]) for record in records}


def _get_label_origin(row: dict[str, Any]) -> str | None:
    """Return who chose the row's chosen response: "pool", "judges", "verifier", or None."""
    if "labelled_by" in row:
        return row["labelled_by"]
    # Version 0.1.0 did not write the column.
    if row["detail"].startswith("the judges' label"):
        return "judges"
    return "pool" if row["p_right"] is not None or row["detail"].startswith("the gold label, ") else None


def _describe_outcome(
    row: dict[str, Any],
    pair: Pair,
    sides: tuple[str, str],
    answers: dict[str, Any],
    gold_winner: str | None,
    imported_label: Label | None,
) -> dict[str, Any]:
    """Return the winner in `curated/`, and how the human labels in `answers` change it in the next run."""
    group, reason, outcome = row["group"], row["reason"], answers["outcome"]
    winner = {"keep": sides[0], "flip": sides[1], "gold": to_choice(pair, gold_winner)}.get(group)
    is_in_gold = group == "gold" and gold_winner is not None
    is_discarded = reason in (TIE, UNDECIDED) and row["detail"] != NO_WINNER_DETAILS[TIE]
    # A gold file overrides the answers.
    follows_answers = reason == "verified" or is_discarded or (is_in_gold and not imported_label)
    can_overrule = follows_answers or row["p_right"] is not None or reason in ("unlabelled", "unselected")
    if follows_answers:
        has_change = not outcome or winner != (None if outcome in (TIE, UNDECIDED) else outcome)
    else:
        has_change = can_overrule and bool(outcome)
    return {
        "winner": winner,
        "result": describe_winner(group, winner, is_in_gold),
        "pending": describe_pending_change(outcome, bool(answers["ruling"])) if has_change else None,
        "can_overrule": can_overrule,
        "imported": imported_label
        and {"name": imported_label.labeller, "choice": to_choice(pair, imported_label.winner)},
    }


def _build_evidence(
    row: dict[str, Any], sides: tuple[str, str], diagnostics: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the signals and the source's error rate, or None if the decision depends on neither."""
    if row["p_right"] is None or row["reason"] in _REASONS_WITHOUT_SIGNALS:
        return None
    is_paper_rule, sources = diagnostics.get("rule") == "paper", diagnostics.get("sources", {})
    gaps = {name: row.get(column) for name, column in GAP_COLUMNS.items()} | {
        column.removeprefix(OTHER_GAP_PREFIX): gap
        for column, gap in row.items()
        if column.startswith(OTHER_GAP_PREFIX)
    }
    # A pair without siblings has 0, and a signal that did not score the pair has None.
    signals = [
        {"name": name, "favors": _to_side(gap, sides), "gap": abs(gap)}
        for name, gap in gaps.items()
        if gap or (gap == 0 and name != "siblings")
    ]
    if (probability := row["judges_p"]) is not None:
        percent = 100 * max(probability, 1 - probability)
        signals.append({"name": "judges", "favors": _to_side(probability - 0.5, sides), "percent": percent})
    evidence = {"is_frozen": bool(row.get("frozen")), "is_paper_rule": is_paper_rule}
    if is_paper_rule:
        return evidence | {"signals": [signal for signal in signals if signal["name"] in _PAPER_RULE_SIGNALS]}
    for signal in signals:
        signal["weight"] = diagnostics.get("evidence", {}).get(signal["name"], {}).get("weight")
    # A row does not record whether it is in the unsampled part of its source, which has its own rate.
    has_source_rate = _get_label_origin(row) == "pool" and f"{row['source']} (not sampled)" not in sources
    return evidence | {
        "signals": sorted(signals, key=lambda signal: -(signal["weight"] or 0)),
        "source": sources.get(row["source"]) if has_source_rate else None,
    }


def _to_side(gap: float, sides: tuple[str, str]) -> str | None:
    return None if gap == 0 else sides[gap < 0]
