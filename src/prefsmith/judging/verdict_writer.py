"""Turns verdicts into the rows that `judge` writes. A row has a label, and its winner is `chosen`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from prefsmith.core.pair import swap_meta_sides
from prefsmith.data.dropped import Dropped, DroppedLog
from prefsmith.data.row import Row
from prefsmith.judging.list_pairs import MAX_OPPONENT_COUNT
from prefsmith.verifiers.pairs import DECIDED_OUTCOMES

UNSELECTED = "unselected"
_VERDICT_COLUMNS = (
    *("verdict", "confidence", "abstention", "opinions", "attributes", "check_chosen", "check_rejected"),
    *("verifier", "labelled_by", "swapped"),
)


@dataclass
class PendingRow:
    """An input row with its verdict's columns so far, which refer to the input's order of the responses."""

    row: Row
    columns: dict[str, Any]
    needs_judges: bool

    @classmethod
    def from_outcome(cls, row: Row, outcome: str | None, is_selected: bool, has_judges: bool) -> PendingRow:
        """`outcome` is one of the verifier's `PAIR_OUTCOMES`, or None without a verifier."""
        is_decided = outcome in DECIDED_OUTCOMES
        columns: dict[str, Any] = {
            "verdict": outcome if is_decided else "abstain",
            "confidence": None,
            "abstention": None if is_decided else UNSELECTED if has_judges else outcome,
            "opinions": {} if has_judges else None,
        }
        if outcome:
            columns["verifier"] = "decided" if is_decided else outcome
        return cls(row, columns, needs_judges=has_judges and is_selected and not is_decided)


@dataclass
class VerdictWriter:
    """Counts verdicts in the input's order of the responses."""

    dropped_log: DroppedLog
    verdicts: Counter[str] = field(default_factory=lambda: Counter(chosen=0, rejected=0, abstain=0))
    abstention_reasons: Counter[str] = field(default_factory=Counter)
    labelled_verdicts: Counter[str] = field(default_factory=Counter)

    @property
    def agreement_percent(self) -> float | None:
        labelled_count = self.labelled_verdicts.total()
        return 100 * self.labelled_verdicts["chosen"] / labelled_count if labelled_count else None

    def iter_records(self, rows: Iterable[PendingRow]) -> Iterator[dict[str, Any]]:
        """Yield the rows that have a label from the input or a verdict, and log the others."""
        for pending in rows:
            row, verdict, reason = pending.row, pending.columns["verdict"], pending.columns["abstention"]
            self.verdicts[verdict] += 1
            if reason:
                self.abstention_reasons[reason] += 1
            elif not row.pair.status:
                self.labelled_verdicts[verdict] += 1
            if not (reason and row.pair.status):
                yield _build_record(pending)
            elif reason == UNSELECTED:
                # The texts of all such pairs would take quadratic space.
                detail = f"each response of a list meets {MAX_OPPONENT_COUNT} others. Or give --pairing all"
                self.dropped_log.add_row(Dropped(row.file, row.number, reason, detail, {"id": row.pair.id}))
            else:
                detail = "the pair has no label, and got no verdict"
                record = _build_record(pending)
                self.dropped_log.add_row(Dropped(row.file, row.number, reason, detail, record))


def _build_record(pending: PendingRow) -> dict[str, Any]:
    """Apply the verdict to a pair without a label. Only the verifier's also replaces an input's label."""
    pair, columns = pending.row.pair, pending.columns
    labelled_by = None if pair.status else "input"
    if "verdict" in pair.meta and pair.meta.keys() & {
        "opinions",
        "swapped",
    }:  # The input is an earlier output.
        labelled_by = labelled_by and pair.meta.get("labelled_by", labelled_by)
        pair = replace(
            pair, meta={name: pair.meta[name] for name in pair.meta if name not in _VERDICT_COLUMNS}
        )
    has_verifier_label = columns.get("verifier") == "decided"
    is_relabelled = has_verifier_label or bool(pair.status and not columns["abstention"])
    is_swapped = is_relabelled and columns["verdict"] == "rejected"
    if is_swapped:
        pair, columns = pair.flipped(), swap_meta_sides(columns)
    if is_relabelled:
        pair = replace(pair, status=None, margin=None, soft_label=None)
        labelled_by = "verifier" if has_verifier_label else "judges"
    return pair.to_record() | columns | {"labelled_by": labelled_by, "swapped": is_swapped}
