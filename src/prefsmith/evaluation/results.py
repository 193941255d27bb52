"""Computes each benchmark's scores from rewards, and compares models."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np

from prefsmith.core.auc import estimate_auc_difference
from prefsmith.core.confidence_intervals import Estimate
from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.data.cells import RowError
from prefsmith.data.results import Result
from prefsmith.evaluation.benchmarks import BENCHMARK_SPECS, PAPER_BENCHMARKS
from prefsmith.evaluation.benchmarks.spec import ScoreSamples
from prefsmith.evaluation.best_of_n import BestOfNCurve, compute_best_of_n_curves
from prefsmith.evaluation.bootstrap import bootstrap_means, compute_estimate
from prefsmith.evaluation.diagnostics import (
    Diagnostics,
    RedactionEffect,
    compute_diagnostics,
    compute_redaction_effect,
)
from prefsmith.evaluation.loading import Benchmark
from prefsmith.evaluation.question import ScoredQuestions
from prefsmith.evaluation.rewards import TRAINED_ON, BenchmarkRewards, select_common_questions
from prefsmith.evaluation.unpaired import UnpairedResult, compute_unpaired_result, to_auc_columns
from prefsmith.inference.float32_agreement import Float32Agreement

_MIN_MODELS_FOR_CORRELATION = 3
_SCORE_COLUMNS = ("score", "low", "high", "partial", "paper_score", "rows", "trained_on", "metric")


@dataclass(frozen=True)
class BenchmarkResult:
    """One model's result on one benchmark. Scores are in percent."""

    score: float
    low: float  # `low` and `high` bound the 95% interval of `score`.
    high: float
    partial: bool  # If true, `score` is not the official score, and `missing` gives the reasons.
    missing: list[str]
    paper_score: float  # Aggregated as in Skywork-Reward-V2.
    variants: dict[str, Estimate]  # Alternative aggregates.
    parts: dict[str, Estimate]  # Sub-scores.
    rows: int  # Rows that count towards `score`.
    unscored: dict[str, int]  # Rows without rewards, by reason.
    trained_on: int  # Rows that are excluded because they overlap an evaluated model's training pairs.
    without_winner: int
    best_of_n: dict[str, BestOfNCurve]
    diagnostics: Diagnostics | None  # None if no scored row has two responses.
    redaction: RedactionEffect | None
    metric: Literal["accuracy", "auc"] = "accuracy"  # `score` is the AUC if most rows are unpaired.
    unpaired: UnpairedResult | None = None

    @classmethod
    def from_rewards(cls, benchmark: Benchmark, rewards: BenchmarkRewards) -> BenchmarkResult:
        unscored_counts = Counter(
            result.reason
            for question, result in zip(benchmark.questions, rewards.original, strict=True)
            if question.is_labelled and isinstance(result, Unscorable)
        )
        trained_count = unscored_counts.pop(TRAINED_ON.reason, 0)
        missing = benchmark.size_mismatches + [
            f"{count:,} {'row has' if count == 1 else 'rows have'} no rewards ({reason})"
            for reason, count in unscored_counts.items()
        ]
        if trained_count:
            rows = "1 row overlaps" if trained_count == 1 else f"{trained_count:,} rows overlap"
            verb = "is" if trained_count == 1 else "are"
            missing.append(f"{rows} the pairs that a model was trained on, and {verb} left out")

        (scored_questions,) = select_common_questions(benchmark, [rewards])
        unpaired = compute_unpaired_result(*select_common_questions(benchmark, [rewards], unpaired=True))
        estimate, parts, variants = _estimate_scores(benchmark, scored_questions, unpaired)
        spec = BENCHMARK_SPECS.get(benchmark.name)
        paper_estimate = variants[spec.paper_variant] if spec and spec.paper_variant else estimate
        if spec:
            main_questions = [
                (question, question_rewards)
                for question, question_rewards in scored_questions
                if question.subset != spec.auxiliary_subset
            ]
            # The auxiliary subset counts only if the data has no other rows.
            scored_questions = main_questions or scored_questions
        tie_count = sum(not question.is_labelled for question in benchmark.questions)
        return cls(
            score=estimate.value,
            low=estimate.low,
            high=estimate.high,
            partial=bool(missing),
            missing=missing,
            paper_score=paper_estimate.value,
            variants=variants,
            parts=parts,
            rows=unpaired.rows if unpaired and benchmark.uses_auc else len(scored_questions),
            unscored=dict(unscored_counts),
            trained_on=trained_count,
            without_winner=benchmark.skipped_count + tie_count,
            best_of_n=compute_best_of_n_curves(scored_questions),
            diagnostics=compute_diagnostics(scored_questions) if scored_questions else None,
            redaction=_measure_redaction_effect(benchmark, rewards),
            metric="auc" if benchmark.uses_auc else "accuracy",
            unpaired=unpaired,
        )


@dataclass(frozen=True)
class ModelEvaluation:
    """One model's results on all benchmarks."""

    benchmarks: dict[str, BenchmarkResult]
    average: float | None  # Over the seven public benchmarks. None if any is absent or partial.
    paper_average: float | None
    gain: dict[str, Estimate]  # The paired difference from the first model, by benchmark.

    @classmethod
    def from_rewards(
        cls,
        benchmarks: list[Benchmark],
        model_rewards: list[BenchmarkRewards],
        baseline_rewards: list[BenchmarkRewards],
    ) -> ModelEvaluation:
        """Evaluate `model_rewards`. There are no gains if it is the same object as `baseline_rewards`."""
        results = {}
        gains = {}
        for benchmark, rewards, baseline in zip(benchmarks, model_rewards, baseline_rewards, strict=True):
            results[benchmark.name] = BenchmarkResult.from_rewards(benchmark, rewards)
            if model_rewards is not baseline_rewards and (
                gain := estimate_gain(benchmark, rewards, baseline)
            ):
                gains[benchmark.name] = gain
        complete_results = [
            result for name, result in results.items() if name in PAPER_BENCHMARKS and not result.partial
        ]
        is_complete = len(complete_results) == len(PAPER_BENCHMARKS)
        return cls(
            benchmarks=results,
            average=fmean(result.score for result in complete_results) if is_complete else None,
            paper_average=fmean(result.paper_score for result in complete_results) if is_complete else None,
            gain=gains,
        )


@dataclass(frozen=True)
class Correlation:
    """The correlation between two benchmarks' scores, across the evaluated models."""

    benchmarks: tuple[str, str]
    pearson: float
    spearman: float
    partial: bool


@dataclass(frozen=True)
class EvalResult(Result):
    """The result of `eval`."""

    benchmarks: dict[str, BenchmarkResult]  # The results of the first entry of `contenders`.
    contenders: dict[str, ModelEvaluation]  # One entry per model, server, judge ensemble or score file.
    correlations: list[Correlation]
    left_out: dict[str, str]  # The reason for each benchmark on which some model could score no row.
    scored: int  # Conversations whose rewards were not cached.
    score_seconds: float
    report: Path
    float32_agreement: dict[str, Float32Agreement]  # By model, with `dtype="int8"`.

    def _get_summary(self) -> dict[str, Any]:
        scores = {
            f"{model} on {benchmark}{' (AUC)' * (result.metric == 'auc')}{' (partial)' * result.partial}": (
                Estimate(result.score, result.low, result.high)
            )
            for model, benchmark, result in self._iter_results()
        }
        return {"report": self.report, "left_out": ", ".join(self.left_out)} | scores

    def _get_tables(self) -> dict[str, Any]:
        scores, parts = [], []
        for model, benchmark, result in self._iter_results():
            keys = {"model": model, "benchmark": benchmark}
            gain = self.contenders[model].gain.get(benchmark)
            gain_columns = {"gain": gain.value, "gain.low": gain.low, "gain.high": gain.high} if gain else {}
            scores.append(keys | {name: getattr(result, name) for name in _SCORE_COLUMNS} | gain_columns)
            parts += [keys | {"part": name} | vars(score) for name, score in result.parts.items()]
        return {"scores": scores, "parts": parts} | super()._get_tables()

    def _iter_results(self) -> Iterator[tuple[str, str, BenchmarkResult]]:
        for model, evaluation in self.contenders.items():
            yield from ((model, benchmark, result) for benchmark, result in evaluation.benchmarks.items())


def compute_correlations(evaluations: list[ModelEvaluation]) -> list[Correlation]:
    """Return a correlation for every two benchmarks whose scores vary across `evaluations`."""
    if len(evaluations) < _MIN_MODELS_FOR_CORRELATION:
        return []
    from scipy.stats import rankdata  # Slow to import.

    results_by_benchmark = {
        name: [evaluation.benchmarks[name] for evaluation in evaluations]
        for name in evaluations[0].benchmarks
    }
    scores = {name: [result.score for result in results] for name, results in results_by_benchmark.items()}
    varying_names = [name for name, values in scores.items() if np.ptp(values)]
    return [
        Correlation(
            benchmarks=(first, second),
            pearson=float(np.corrcoef(scores[first], scores[second])[0, 1]),
            spearman=float(np.corrcoef(rankdata(scores[first]), rankdata(scores[second]))[0, 1]),
            partial=any(
                result.partial for result in results_by_benchmark[first] + results_by_benchmark[second]
            ),
        )
        for first, second in combinations(varying_names, 2)
    ]


def _estimate_scores(
    benchmark: Benchmark, scored_questions: ScoredQuestions, unpaired: UnpairedResult | None
) -> tuple[Estimate, dict[str, Estimate], dict[str, Estimate]]:
    """Return the score, its parts and its variants. In mixed data, the other metric is one of the parts."""
    if unpaired and benchmark.uses_auc:
        sources = unpaired.by_source if len(unpaired.by_source) > 1 else {}
        parts = {f"source {name}": source.auc for name, source in sources.items()}
        if scored_questions:
            parts["accuracy on pairs"] = compute_estimate(
                _bootstrap_scores(benchmark, scored_questions).score
            )
        return unpaired.auc, parts, {}
    samples = _bootstrap_scores(benchmark, scored_questions)
    parts = {name: compute_estimate(values) for name, values in samples.parts.items()}
    if unpaired:
        parts["AUC on unpaired rows"] = unpaired.auc
    variants = {name: compute_estimate(values) for name, values in samples.variants.items()}
    return compute_estimate(samples.score), parts, variants


def _bootstrap_scores(
    benchmark: Benchmark, scored_questions: ScoredQuestions, noise_seed: int = 0
) -> ScoreSamples:
    try:
        means = bootstrap_means(benchmark.metric.iter_observations(scored_questions), noise_seed)
        return benchmark.metric.aggregate_means(means)
    except RowError as error:
        raise PrefsmithError(f"{benchmark.title} cannot be scored: {error}.") from None


def estimate_gain(
    benchmark: Benchmark, rewards: BenchmarkRewards, baseline: BenchmarkRewards
) -> Estimate | None:
    """Return the paired difference in score on the questions that both models scored, if there are any."""
    model_questions, baseline_questions = select_common_questions(
        benchmark, [rewards, baseline], benchmark.uses_auc
    )
    if benchmark.uses_auc:
        return estimate_auc_difference(
            to_auc_columns(model_questions)[0], *to_auc_columns(baseline_questions)
        )
    if not model_questions:
        return None
    model_samples = _bootstrap_scores(benchmark, model_questions, noise_seed=1)
    baseline_samples = _bootstrap_scores(benchmark, baseline_questions)
    return compute_estimate(model_samples.score - baseline_samples.score, min_value=-1)


def _measure_redaction_effect(benchmark: Benchmark, rewards: BenchmarkRewards) -> RedactionEffect | None:
    before, after = [], []
    for index, redacted_rewards in rewards.redacted.items():
        original_rewards = rewards.original[index]
        if not isinstance(original_rewards, Unscorable) and not isinstance(redacted_rewards, Unscorable):
            before.append((benchmark.questions[index], original_rewards))
            after.append((benchmark.questions[index], redacted_rewards))
    return compute_redaction_effect(before, after) if before else None
