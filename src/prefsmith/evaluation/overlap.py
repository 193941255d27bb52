"""Finds the benchmark rows that an evaluated model was trained on."""

from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from pathlib import Path

from prefsmith.core.files import StrPath
from prefsmith.core.pair import Pair
from prefsmith.evaluation.loading import Benchmark
from prefsmith.inference.reward_backends import SERVER_PATTERN, Model

# A row with many responses has hundreds of pairs, which all share its prompt.
_MAX_PAIRS_PER_ROW = 16


def find_trained_rows(model: Model, benchmarks: list[Benchmark]) -> list[set[int]]:
    """Return, for each benchmark, the indices of the questions that overlap the training pairs of `model`."""
    comparisons = [
        (benchmark_index, question_index, question, response_indices)
        for benchmark_index, benchmark in enumerate(benchmarks)
        for question_index, question in enumerate(benchmark.questions)
        for response_indices in ([(0, 0)] if question.is_unpaired else question.pairs[:_MAX_PAIRS_PER_ROW])
    ]

    def load_pairs() -> Iterator[Pair]:
        for *_, question, (better, worse) in comparisons:
            rejected = [] if question.is_unpaired else question.responses[worse]
            yield Pair(question.prompt, question.responses[better], rejected)

    trained_rows: list[set[int]] = [set() for _ in benchmarks]
    for index in find_trained_indices(model, load_pairs):
        benchmark_index, question_index, *_ = comparisons[index]
        trained_rows[benchmark_index].add(question_index)
    return trained_rows


def find_trained_indices(model: Model, load_pairs: Callable[[], Iterable[Pair]]) -> set[int]:
    """Return the indices of the pairs that overlap the training pairs of `model`, if it has a record."""
    if not (location := get_model_location(model)):
        return set()
    from prefsmith.inference.trained_pairs import find_trained_pairs

    return find_trained_pairs(location, load_pairs)


def get_model_location(model: Model) -> StrPath | None:
    """Return the directory or Hub id that has the files of `model`, if there is one.

    In `MODEL@URL`, the model may be just a name on the server, so only a local directory counts.
    """
    if not isinstance(model, str | PathLike):
        return model.get_location()
    if not (server := SERVER_PATTERN.fullmatch(str(model))):
        return model
    return server["model"] if server["model"] and Path(server["model"]).expanduser().is_dir() else None
