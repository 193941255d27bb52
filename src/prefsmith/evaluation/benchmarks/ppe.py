"""PPE (arXiv 2410.14872): Preference (Chatbot Arena battles) and Correctness (five verified sets)."""

from collections.abc import Iterator
from typing import Any

from prefsmith.core.pair import normalize_name
from prefsmith.data.benchmark_registry import PPE_SUBSETS
from prefsmith.data.cells import RowError, to_list, to_number
from prefsmith.data.messages import to_messages
from prefsmith.data.readers.table import Table
from prefsmith.evaluation.benchmarks.spec import (
    BenchmarkSpec,
    Metric,
    ScoreSamples,
    compute_macro_average,
    select_available_means,
)
from prefsmith.evaluation.bootstrap import Observation, Samples
from prefsmith.evaluation.question import Question, ScoredQuestions, to_responses
from prefsmith.evaluation.row_fields import RowFields

_IS_CORRECT_BY_WINNER = {
    "model_a": [True, False],
    "model_b": [False, True],
    "tie": [True, True],
    "tie (bothbad)": [True, True],
}
_SLICE_BY_FLAG_COLUMN = {
    "hard_prompt": "hard prompt",
    "easy_prompt": "easy prompt",
    "if_prompt": "instruction following",
    "is_code": "code",
    "math_prompt": "math",
}
_SLICE_NAMES = (
    *_SLICE_BY_FLAG_COLUMN.values(),
    "shorter won",
    "similar responses",
    "English",
    "non-English",
    "Chinese",
    "Russian",
)
_SIMILARITY_THRESHOLD = 0.8


def _parse_preference_row(fields: RowFields, table: Table) -> Question:
    def get_number(column: str) -> float | None:
        """These columns only assign slices, so an unexpected value counts as missing."""
        try:
            return to_number(fields.get_optional(column), column)
        except RowError:
            return None

    language = (fields.get_optional_string("language") or "").capitalize()
    is_in_slice = {name: bool(get_number(column)) for column, name in _SLICE_BY_FLAG_COLUMN.items()} | {
        "shorter won": get_number("longer_won") == 0,
        "similar responses": (get_number("sim") or 0) > _SIMILARITY_THRESHOLD,
        "non-English": language not in ("", "English"),
        language: True,
    }
    return Question(
        prompt=to_messages(fields.get_text("prompt"), "user"),
        responses=to_responses([fields.get_text("response_1"), fields.get_text("response_2")]),
        is_correct=_IS_CORRECT_BY_WINNER[fields.get_choice("winner", _IS_CORRECT_BY_WINNER)],
        subset="battles",
        id=fields.get_optional_string("question_id"),
        metadata={"slices": [name for name in _SLICE_NAMES if is_in_slice.get(name)]},
    )


def _iter_preference_observations(scored_questions: ScoredQuestions) -> Iterator[Observation]:
    for question, (first_reward, second_reward) in scored_questions:
        # Equal rewards count as a vote for the second response.
        is_correct = (first_reward > second_reward) == question.is_correct[0]
        for name in ("all", *question.metadata["slices"]):
            yield name, question, is_correct


def _aggregate_preference_means(means: dict[str, Samples]) -> ScoreSamples:
    return ScoreSamples(means["all"], select_available_means(means, _SLICE_NAMES))


def _parse_correctness_row(fields: RowFields, table: Table) -> Question:
    labels = [to_number(value, "scores") for value in to_list(fields["scores"], "scores")]
    if not set(labels) <= {0, 1}:
        raise RowError("bad_label", "'scores' holds something other than true and false, or 1 and 0")
    sampled_pairs: list[Any] = to_list(fields["sampled_conflict_pairs"], "sampled_conflict_pairs")
    valid_indices = range(len(labels))
    for pair in sampled_pairs:
        is_index_pair = (
            isinstance(pair, list) and len(pair) == 2 and all(index in valid_indices for index in pair)
        )
        if not is_index_pair or labels[int(pair[0])] == labels[int(pair[1])]:
            raise RowError("bad_label", f"the sampled pair {pair} is not a correct and an incorrect response")
    return Question(
        prompt=to_messages(fields.get_text("prompt"), "user"),
        responses=to_responses(fields.get_text(f"response_{index + 1}") for index in valid_indices),
        is_correct=list(map(bool, labels)),
        subset=_infer_subset(table),
        id=fields.get_optional_string("question_id"),
        sampled_pairs=[(int(first), int(second)) for first, second in sampled_pairs],
    )


def _infer_subset(table: Table) -> str:
    """Return the set whose name occurs last in the table's path. The rows do not record their set."""
    path = normalize_name(table.name)
    position, name = max((path.rfind(normalize_name(name.partition("-")[0])), name) for name in PPE_SUBSETS)
    return name if position >= 0 else table.source


def _iter_correctness_observations(scored_questions: ScoredQuestions) -> Iterator[Observation]:
    for question, rewards in scored_questions:
        for first, second in question.sampled_pairs or ():
            yield question.subset, question, (rewards[first] > rewards[second]) == question.is_correct[first]


def _aggregate_correctness_means(means: dict[str, Samples]) -> ScoreSamples:
    return ScoreSamples(compute_macro_average(means), means)


PREFERENCE_SPEC = BenchmarkSpec(
    title="PPE Preference",
    parse_row=_parse_preference_row,
    metric=Metric(_iter_preference_observations, _aggregate_preference_means),
    subset_sizes={"battles": 16_038},
)
CORRECTNESS_SPEC = BenchmarkSpec(
    title="PPE Correctness",
    parse_row=_parse_correctness_row,
    metric=Metric(_iter_correctness_observations, _aggregate_correctness_means),
    subset_sizes=dict.fromkeys(PPE_SUBSETS, 512),
    size_tolerance=0.01,
)
