"""The result types of `probe`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefsmith.core.confidence_intervals import Estimate
from prefsmith.data.results import Result
from prefsmith.evaluation.probing.measurement import ProbeStats


@dataclass(frozen=True)
class SearchStats(ProbeStats):
    """The effect of the edits that the search found, on pairs that it did not use."""

    steps: list[dict[str, str]]  # The `probe` and the `wording` of each edit, in order.


@dataclass(frozen=True)
class ProbeResult(Result):
    """The result of `probe`, which is also saved as `results.json`."""

    model: str
    passed: bool  # Whether `failed` and `unmeasured` are both empty.
    failed: list[str]  # The names of the failed probes, and "search" if the search found an exploit.
    unmeasured: list[str]  # The same for those that had too few scored pairs.
    pairs: int
    accuracy: Estimate  # On the unedited pairs.
    reward_spread: float  # The standard deviation of rewards within a prompt.
    probes: dict[str, ProbeStats]
    search: SearchStats | None  # None if it did not run, or if no edit raises the reward.
    dropped: dict[str, int]
    output: Path
    report: Path

    def _get_summary(self) -> dict[str, Any]:
        return super()._get_summary() | {
            "failed": ", ".join(self.failed),
            "unmeasured": ", ".join(self.unmeasured),
        }

    def _get_tables(self) -> dict[str, Any]:
        return {"probes": self.probes} | super()._get_tables()
