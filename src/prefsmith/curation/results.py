"""The result types of `curate`."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from prefsmith.annotation.decision_search import count_decisions
from prefsmith.annotation.status_report import Status
from prefsmith.core.confidence_intervals import Estimate
from prefsmith.curation.comparison.outcomes import Outcome
from prefsmith.curation.decisions.diagnostics import DecisionDiagnostics
from prefsmith.curation.decisions.policy import DECISION_NAMES, DROP, FLIP, KEEP, REASONS, Decisions
from prefsmith.curation.pool.exclusions import RowExclusions
from prefsmith.data.results import Result
from prefsmith.evaluation.probing.measurement import ProbeStats
from prefsmith.evaluation.results import ModelEvaluation

MODEL_TITLES = {
    "raw_plus_gold": "raw plus gold",
    "gold_only": "gold only",
    "curated": "curated",
    "curated_hard": "curated, hard labels",
}


def get_model_titles(has_verifier_sample: bool) -> dict[str, str]:
    """Return `MODEL_TITLES`, which say "verifier sample" where that replaces gold."""
    gold_name = "verifier sample" if has_verifier_sample else "gold"
    return {name: title.replace("gold", gold_name) for name, title in MODEL_TITLES.items()}


@dataclass(frozen=True)
class PoolCounts:
    """Row counts by decision. `read` is `kept` plus `flipped` plus the sum of `dropped`."""

    read: int
    kept: int
    flipped: int
    dropped: dict[str, int]

    @classmethod
    def from_decisions(cls, decisions: Decisions, exclusions: RowExclusions) -> PoolCounts:
        counts = np.bincount(decisions.decisions, minlength=len(DECISION_NAMES)).tolist()
        reason_counts = np.bincount(
            decisions.reasons[decisions.is_decided & (decisions.decisions == DROP)]
        ).tolist()
        dropped = exclusions.count_reasons() + Counter(dict(zip(REASONS, reason_counts, strict=False)))
        del dropped["verifier"]  # Those rows are excluded only from the policy.
        return cls(len(decisions.decisions), counts[KEEP], counts[FLIP], dict(dropped.most_common()))

    def separate_gold_rows(self, workspace_path: Path) -> tuple[int, dict[str, int]]:
        """Return the count of rows that gold replaces, and `dropped` without those and unselected rows."""
        has_gold_rows = "in_gold" in self.dropped
        gold_count = count_decisions(workspace_path, "gold", "")["matching"] if has_gold_rows else 0
        omitted_counts = Counter(in_gold=gold_count, unselected=self.dropped.get("unselected", 0))
        return gold_count, dict((Counter(self.dropped) - omitted_counts).most_common())


@dataclass(frozen=True)
class BenchmarkGain:
    """The scores of an untouched model and of the curated model on one benchmark."""

    score: float
    curated_score: float
    gain: Estimate  # The curated model's, on the rows that both models scored.


@dataclass(frozen=True)
class UntouchedBaseline:
    """A reward model that the user gave, against the curated model. Without `pairs` it has no estimates."""

    model: str
    title: str
    is_base_model: bool  # Whether it is --model. Otherwise it is only a --filter-model.
    verdict: str = ""  # Says whether to replace it.
    pairs: int = 0  # The number of test pairs that are compared: all but `unscored` and `trained_on`.
    unscored: int = 0
    trained_on: int = 0
    accuracy: Estimate | None = None
    curated_accuracy: Estimate | None = None  # On the same pairs.
    gain: Estimate | None = None  # The curated model's.
    outcome: Outcome | None = None
    required_test_pairs: int | None = None
    benchmarks: dict[str, BenchmarkGain] = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    """The exported models on the test split. `gain` is the curated model's, over each baseline."""

    pairs: int
    prompts: int
    accuracy: dict[str, Estimate]
    gain: dict[str, Estimate]
    helped: bool
    outcome: Outcome
    required_test_pairs: int | None  # The total that would probably settle an inconclusive outcome.
    verdict: str
    hard_label_gain: dict[str, Estimate]  # That of `curated_hard`, if it was trained.
    hard_label_verdict: str | None
    untouched: list[UntouchedBaseline]


@dataclass(frozen=True)
class Change:
    """The two values of a setting or input that differs between two runs."""

    earlier: Any
    current: Any


@dataclass(frozen=True)
class EarlierRun:
    """An earlier finished run in the workspace, against the current one. None means unknown."""

    run: int
    changes: dict[str, Change] | None
    pool: PoolCounts
    gold_pairs: int
    test_pairs: int
    accuracy: dict[str, Estimate]  # On its own test split.
    outcome: Outcome
    shared_test_pairs: int | None  # The number of pairs with the same label in both test splits.
    test_changed: bool | None
    gain: Estimate | None  # The current curated model's over that run's, on the shared pairs.


@dataclass(frozen=True)
class AblationPoint:
    at: float  # A round number, or a percentage of the pool's pairs.
    pairs: int  # The number of pool pairs, in addition to gold.
    accuracy: Estimate  # On the test split.


@dataclass(frozen=True)
class Ablations:
    by_round: dict[str, list[AblationPoint]]
    by_share: dict[str, list[AblationPoint]]


@dataclass(frozen=True)
class CurateResult(Result):
    """The result of a finished `curate` run, which is also saved as `results.json`."""

    pool: PoolCounts
    gold_pairs: int
    gold_dropped: dict[str, int]
    test_dropped: dict[str, int]
    gold_in_pool: dict[str, int]
    test: Comparison
    run: int  # The number of this run in the workspace's history.
    earlier_runs: list[EarlierRun]
    filters_informed: bool
    findings: DecisionDiagnostics
    ablations: Ablations | None
    trained_on: dict[str, int]  # The number of pool pairs in each model's training set.
    tune: str
    chosen_settings: dict[str, dict[str, Any]]
    steps_run: list[str]
    curated: Path
    training_set: Path
    test_split: Path
    decisions: Path
    model: Path
    report: Path
    benchmarks: dict[str, ModelEvaluation]  # By model. Gains are over raw plus gold.
    probes: dict[str, dict[str, ProbeStats]]  # By model and probe. Empty if the test split is too small.
    status: Status  # The rounds, the labels and the spending.
    finished: bool  # Always true. A run that has to wait returns only a `Status`, where it is false.

    @property
    def model_titles(self) -> dict[str, str]:
        return get_model_titles(self.status.has_verifier_sample)

    def _get_summary(self) -> dict[str, Any]:
        summary = {f"pool.{name}": value for name, value in vars(self.pool).items()}
        summary |= {"gold_pairs": self.gold_pairs, "test.pairs": self.test.pairs}
        summary |= {f"test.accuracy[{name!r}]": accuracy for name, accuracy in self.test.accuracy.items()}
        return summary | {"test.verdict": self.test.verdict, "model": self.model, "report": self.report}
