"""Determines whether the model with the highest score on a benchmark is significantly the best."""

import math
from dataclasses import dataclass

from prefsmith.core.confidence_intervals import Estimate
from prefsmith.evaluation.loading import Benchmark
from prefsmith.evaluation.results import ModelEvaluation, estimate_gain
from prefsmith.evaluation.rewards import BenchmarkRewards


@dataclass(frozen=True)
class Ranking:
    leader: str  # The model with the highest score.
    rival: str  # The model over which the leader's paired gain has the lowest lower bound.
    lead: Estimate | None  # That gain, or None if the two have no scored row in common.

    @property
    def is_significant(self) -> bool:
        return self.lead is not None and self.lead.low > 0


def rank_models(
    benchmark: Benchmark, evaluations: dict[str, ModelEvaluation], rewards: dict[str, BenchmarkRewards]
) -> Ranking | None:
    """Compare the leader on `benchmark` with every other model. Return None if there is only one."""
    first_name = next(iter(evaluations))
    leader = max(evaluations, key=lambda name: evaluations[name].benchmarks[benchmark.name].score)

    def estimate_lead(name: str) -> Estimate | None:
        # A stored gain is used where there is one, so that the report has one interval per comparison.
        if name == first_name:
            return evaluations[leader].gain.get(benchmark.name)
        if leader == first_name:
            gain = evaluations[name].gain.get(benchmark.name)
            return gain and Estimate(0 - gain.value, 0 - gain.high, 0 - gain.low)
        return estimate_gain(benchmark, rewards[leader], rewards[name])

    return min(
        (Ranking(leader, name, estimate_lead(name)) for name in evaluations if name != leader),
        key=lambda ranking: ranking.lead.low if ranking.lead else -math.inf,
        default=None,
    )
