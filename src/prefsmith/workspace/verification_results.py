"""The result of a verification, which is `findings.verified`."""

from dataclasses import dataclass
from typing import Literal

FlipStatus = Literal["supported", "pending", "tightened", "withdrawn"]


@dataclass(frozen=True)
class VerifiedPrecision:
    """The answers for one group of frozen decisions, and 95% bounds on its precision in percent."""

    sample_count: int  # Sampled pairs to which annotators gave a winner.
    correct_count: int
    low: float
    high: float
    pair_count: int  # The size of the group.
    tie_count: int  # Sampled pairs without a winner, which the bounds do not count.
    waiting_count: int  # Sampled pairs without an answer.


@dataclass(frozen=True)
class VerifiedDecisions:
    kept: VerifiedPrecision
    flipped: VerifiedPrecision
    # What the sample shows about --flip-precision. None if no flip is proposed, or under the paper's rule.
    flip_status: FlipStatus | None
    # Kept or flipped pairs that are in neither group, such as those added to the pool after the freeze.
    uncovered_count: int = 0
    sheet: str | None = None  # The spreadsheet of the waiting pairs, relative to the workspace.
