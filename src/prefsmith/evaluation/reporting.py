"""Renders the HTML report of `eval`."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from math import isclose
from statistics import fmean
from typing import Any

import numpy as np
from markupsafe import Markup

from prefsmith.core.auc import count_comparisons
from prefsmith.core.confidence_intervals import Estimate, Slice
from prefsmith.core.pair import Pair
from prefsmith.core.reports.charts import Line, render_line_chart
from prefsmith.core.reports.names import abbreviate_names, shorten_paths
from prefsmith.core.reports.pages import render_page
from prefsmith.evaluation.benchmarks import PAPER_BENCHMARKS
from prefsmith.evaluation.diagnostics import Diagnostics
from prefsmith.evaluation.loading import Benchmark
from prefsmith.evaluation.question import ScoredQuestions
from prefsmith.evaluation.ranking import rank_models
from prefsmith.evaluation.results import BenchmarkResult, EvalResult
from prefsmith.evaluation.rewards import BenchmarkRewards, select_common_questions
from prefsmith.evaluation.unpaired import to_auc_columns
from prefsmith.judging.message_display import render_excerpt

_MAX_MISTAKES_PER_MODEL = 5
# With many models, each gets fewer mistakes, and at least one.
_MAX_MISTAKES_PER_BENCHMARK = 20
_MAX_CHARTED_MODELS = 6
_MAX_BEST_OF_N_CHARTS = 8
# From the README of Skywork-Reward-V2 (arXiv 2507.01352), in the order of `PAPER_BENCHMARKS`.
_PUBLISHED_SCORES = {
    "Qwen3-0.6B": (85.2, 61.3, 65.3, 68.3, 74.5, 74.4, 67.6),
    "Qwen3-1.7B": (90.3, 68.3, 67.6, 70.5, 78.1, 78.7, 72.9),
    "Qwen3-4B": (93.4, 75.5, 69.5, 74.7, 80.6, 81.6, 69.3),
    "Qwen3-8B": (93.7, 78.2, 70.6, 75.1, 81.2, 82.6, 73.4),
    "Llama-3.2-1B": (89.9, 64.3, 66.6, 67.4, 76.7, 76.4, 65.0),
    "Llama-3.2-3B": (93.0, 74.7, 69.1, 72.1, 80.5, 81.1, 69.2),
    "Llama-3.1-8B": (96.4, 84.1, 77.3, 83.4, 86.4, 92.8, 80.0),
    "Llama-3.1-8B-40M": (97.8, 86.5, 79.8, 87.2, 89.3, 96.0, 83.4),
}


def render_report(
    result: EvalResult, benchmarks: list[Benchmark], rewards_by_model: dict[str, list[BenchmarkRewards]]
) -> str:
    """Return the report's HTML. Each list in `rewards_by_model` is aligned with `benchmarks`."""
    evaluations = result.contenders
    # A model's index in this list determines its colour.
    names = sorted(
        evaluations, key=lambda name: -fmean(item.score for item in evaluations[name].benchmarks.values())
    )
    titles = shorten_paths(names)
    sections: list[dict[str, Any]] = []
    mistakes = []
    for index, benchmark in enumerate(benchmarks):
        rewards = {name: rewards_by_model[name][index] for name in names}
        section = _build_section(
            benchmark, {name: evaluations[name].benchmarks[benchmark.name] for name in names}
        )
        sections.append(section | {"ranking": rank_models(benchmark, evaluations, rewards)})
        mistakes += [item | {"benchmark_index": index} for item in _find_worst_mistakes(benchmark, rewards)]
    rankings = [section["ranking"] for section in sections]
    win_counts = Counter(ranking.leader for ranking in rankings if ranking and ranking.is_significant)
    return render_page(
        "evaluation.html",
        result=result,
        names=names,
        titles=titles,
        benchmarks=sections,
        win_counts=dict(win_counts.most_common()),
        overall_winner=next((name for name in win_counts if win_counts[name] == len(benchmarks)), None),
        has_partial_scores=any(section["names_by_missing"] for section in sections),
        published_benchmarks=[
            section
            for section in sections
            if section["name"] in PAPER_BENCHMARKS
            and not all(item.partial for item in section["results"].values())
        ],
        published_scores={
            name: dict(zip(PAPER_BENCHMARKS, scores, strict=True))
            for name, scores in _PUBLISHED_SCORES.items()
        },
        chart_legend={titles[name]: index for index, name in enumerate(names[:_MAX_CHARTED_MODELS])},
        mistakes=mistakes,
    )


def _build_section(benchmark: Benchmark, results: dict[str, BenchmarkResult]) -> dict[str, Any]:
    """Return the tables and charts of one benchmark, given each model's result on it."""

    def build_rows(
        get_column: Callable[[BenchmarkResult], Mapping[str, Any] | None],
    ) -> dict[str, dict[str, Any]]:
        rows = defaultdict[str, dict[str, Any]](dict)
        for name, result in results.items():
            for title, value in (get_column(result) or {}).items():
                rows[title][name] = value
        return rows

    names_by_missing = defaultdict(list)
    for name, result in results.items():
        if result.partial:
            names_by_missing[tuple(result.missing)].append(name)
    variants = build_rows(lambda result: result.variants)
    parts = {f"overall, {name.replace('_', ' ')}": row for name, row in variants.items()}
    parts |= build_rows(lambda result: result.parts)
    charted_results = list(results.values())[:_MAX_CHARTED_MODELS]
    return {
        "name": benchmark.name,
        "title": benchmark.title,
        "uses_auc": benchmark.uses_auc,
        "results": results,
        "scores": {name: Estimate(result.score, result.low, result.high) for name, result in results.items()},
        "names_by_missing": names_by_missing,
        "parts": parts,
        "short_part_titles": abbreviate_names(parts),
        "slices": {
            "Category": build_rows(_get_distinct_categories),
            "Characters in the longer response": build_rows(
                lambda result: result.diagnostics.by_length if result.diagnostics else None
            ),
        },
        "auc_slices": {
            "Source": build_rows(
                lambda result: (
                    result.unpaired.by_source if result.unpaired and not benchmark.uses_auc else None
                )
            ),
            "Category": build_rows(lambda result: result.unpaired.by_category if result.unpaired else None),
            "Characters in the response": build_rows(
                lambda result: result.unpaired.by_length if result.unpaired else None
            ),
        },
        "styles": list(build_rows(lambda result: result.diagnostics.prefers if result.diagnostics else None)),
        "calibration_chart": _render_calibration_chart([result.diagnostics for result in charted_results]),
        "best_of_n_charts": {
            subset: _render_best_of_n_chart(charted_results, subset)
            for subset in list(charted_results[0].best_of_n)[:_MAX_BEST_OF_N_CHARTS]
        },
    }


def _get_distinct_categories(result: BenchmarkResult) -> dict[str, Slice]:
    """Return the accuracy by category, or nothing if that only repeats the scores of the parts."""
    categories = result.diagnostics.by_category if result.diagnostics else {}
    is_repeated = all(
        any(
            title.endswith(name) and isclose(part.value, item.accuracy.value)
            for title, part in result.parts.items()
        )
        for name, item in categories.items()
    )
    return {} if is_repeated else categories


def _render_calibration_chart(model_diagnostics: list[Diagnostics | None]) -> Markup:
    lines = [
        Line([item.confidence for item in bins], [item.accuracy for item in bins])
        for bins in (diagnostics.calibration if diagnostics else [] for diagnostics in model_diagnostics)
    ]
    return render_line_chart(lines, "Confidence (%)", "Accuracy (%)", Line((50, 100), (50, 100)))


def _render_best_of_n_chart(results: list[BenchmarkResult], subset: str) -> Markup:
    """Plot each model's curve, and the oracle on the rows that the first model scored."""
    curves = [result.best_of_n[subset].model if subset in result.best_of_n else [] for result in results]
    oracle_line, *lines = (
        Line(range(1, len(values) + 1), values) for values in (results[0].best_of_n[subset].oracle, *curves)
    )
    return render_line_chart(lines, "Responses drawn", "Best-of-N accuracy (%)", oracle_line)


def _find_worst_mistakes(
    benchmark: Benchmark, rewards_by_model: dict[str, BenchmarkRewards]
) -> list[dict[str, Any]]:
    """Return each model's pairs with the most negative reward differences, at most one per question.

    They are followed by its worst unpaired rows, which have a `rating`. A pair that is among the worst
    of several models is returned once, with the `rewards` of each.
    """
    count = max(1, min(_MAX_MISTAKES_PER_MODEL, _MAX_MISTAKES_PER_BENCHMARK // len(rewards_by_model)))
    mistakes: dict[tuple[int, int, int], dict[str, Any]] = {}
    for name, benchmark_rewards in rewards_by_model.items():
        (scored_questions,) = select_common_questions(benchmark, [benchmark_rewards])
        worst_pairs = (
            min((rewards[better] - rewards[worse], index, better, worse) for better, worse in question.pairs)
            for index, (question, rewards) in enumerate(scored_questions)
        )
        for difference, index, better, worse in heapq.nsmallest(count, worst_pairs):
            if difference >= 0:
                break
            question, rewards = scored_questions[index]
            if (key := (id(question), better, worse)) not in mistakes:
                responses = question.responses[better], question.responses[worse]
                excerpt = render_excerpt(Pair(question.prompt, *responses, tools=question.tools))
                mistakes[key] = excerpt | {"location": question.location, "rewards": {}}
            mistakes[key]["rewards"][name] = rewards[better], rewards[worse]
        (scored_questions,) = select_common_questions(benchmark, [benchmark_rewards], unpaired=True)
        for question, rewards in _find_misordered_questions(scored_questions, count):
            if (key := (id(question), 0, 0)) not in mistakes:
                excerpt = render_excerpt(
                    Pair(question.prompt, question.responses[0], [], tools=question.tools)
                )
                details: dict[str, Any] = {
                    "location": question.location,
                    "rating": question.rating,
                    "rewards": {},
                }
                mistakes[key] = excerpt | {"sides": excerpt["sides"][:1]} | details
            mistakes[key]["rewards"][name] = rewards
    return list(mistakes.values())


def _find_misordered_questions(scored_questions: ScoredQuestions, count: int) -> ScoredQuestions:
    """Return up to `count` unpaired questions that are ordered wrongly in most comparisons, worst first."""
    concordant_counts, comparison_counts = count_comparisons(*to_auc_columns(scored_questions)[:2])
    indices = np.flatnonzero(concordant_counts < comparison_counts / 2)
    order = np.argsort(concordant_counts[indices] / comparison_counts[indices], kind="stable")
    return [scored_questions[index] for index in indices[order[:count]]]
