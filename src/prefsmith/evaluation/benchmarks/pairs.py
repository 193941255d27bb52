"""A user's preference pairs as a benchmark. The metric is accuracy, and equal rewards count as incorrect."""

from collections.abc import Iterator
from dataclasses import replace

from prefsmith.core.pair import Pair
from prefsmith.data.dropped import Dropped
from prefsmith.data.row import Row
from prefsmith.data.text.attributes import get_category
from prefsmith.evaluation.benchmarks.spec import (
    Metric,
    ScoreSamples,
)
from prefsmith.evaluation.bootstrap import Observation, Samples
from prefsmith.evaluation.question import Question, ScoredQuestions, compute_win_fraction

_MAX_SOURCE_COUNT = 50


def to_question(row: Row | Dropped) -> Question:
    """Convert a row. A row that was merged into another becomes a tie, so that score files stay aligned."""
    if isinstance(row, Dropped):
        row = Row(row.file, row.row, replace(Pair(**row.pair or {}), status="tie"))
    pair = row.pair
    has_winner = not pair.status
    is_unpaired = pair.status == "unpaired"
    return Question(
        prompt=pair.prompt,
        responses=[pair.chosen] if is_unpaired else [pair.chosen, pair.rejected],
        is_correct=[True] if is_unpaired else [True, not has_winner],
        subset=pair.source,
        id=pair.id,
        metadata={"category": get_category(pair)},
        tools=pair.tools,
        location=f"{row.file}, row {row.number}",
        rating=pair.soft_label if is_unpaired else None,
    )


def _iter_observations(scored_questions: ScoredQuestions) -> Iterator[Observation]:
    source_count = len({question.subset for question, _ in scored_questions})
    for question, rewards in scored_questions:
        accuracy = compute_win_fraction(question, rewards)
        yield "all", question, accuracy
        if 1 < source_count <= _MAX_SOURCE_COUNT:
            yield f"source {question.subset}", question, accuracy


def _aggregate_means(means: dict[str, Samples]) -> ScoreSamples:
    return ScoreSamples(means["all"], {name: samples for name, samples in means.items() if name != "all"})


METRIC = Metric(_iter_observations, _aggregate_means)
