"""Loads the questions of the benchmarks that `--benchmark` names."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.settings.data import ReadSettings
from prefsmith.data.benchmark_registry import (
    exclude_score_tables,
    get_benchmark_locations,
    normalize_benchmark_name,
    parse_benchmark_spec,
)
from prefsmith.data.cells import RowError
from prefsmith.data.dropped import Dropped
from prefsmith.data.readers.discovery import Inputs, is_input_name, open_tables, to_input_list
from prefsmith.data.readers.table import Table
from prefsmith.data.reading import Reader
from prefsmith.data.schemas.columns import create_column_predicate
from prefsmith.data.text.pii import redact_pii
from prefsmith.data.usable_fraction import check_usable_fraction
from prefsmith.data.votes import merge_votes
from prefsmith.evaluation.benchmarks import BENCHMARK_SPECS, pairs
from prefsmith.evaluation.benchmarks.spec import BenchmarkSpec, Metric
from prefsmith.evaluation.question import Question
from prefsmith.evaluation.row_fields import RowFields

_MAX_LISTED_MISMATCHES = 4


@dataclass(frozen=True)
class Benchmark:
    """The loaded questions of a public benchmark or of a user's pairs."""

    name: str
    title: str
    questions: list[Question]
    metric: Metric
    tables: list[Table]
    size_mismatches: list[str]  # Messages about how the data differs from the complete benchmark.
    skipped_count: int = 0  # Rows of a user's data that yielded no question.

    @cached_property
    def uses_auc(self) -> bool:
        """Whether the score is the AUC on the unpaired rows, which is so if they outnumber the pairs."""
        unpaired_count = sum(question.is_unpaired for question in self.questions)
        return unpaired_count > 0 and unpaired_count > sum(
            bool(question.pairs) for question in self.questions
        )

    @cached_property
    def redacted_questions(self) -> dict[int, Question]:
        """Redacted copies of the questions that contain personal data, by index. Ties are omitted."""
        redacted_questions = {}
        for index, question in enumerate(self.questions):
            prompt, responses = redact_pii([question.prompt, question.responses], lowest_grade=1)
            if question.pairs and (prompt, responses) != (question.prompt, question.responses):
                redacted_questions[index] = replace(question, prompt=prompt, responses=responses)
        return redacted_questions


def open_benchmarks(inputs: Inputs, settings: ReadSettings) -> list[Benchmark]:
    """Load each of `inputs`, which is a benchmark's name, `all`, `NAME=PATH` or a user's pairs.

    Raises:
        PrefsmithError: `inputs` is empty, a row is malformed, or a benchmark has only ties or one rating.
    """
    data_by_name: dict[str, list[Any]] = defaultdict(list)
    for item in to_input_list(inputs):
        for name, data in parse_benchmark_spec(item):
            data_by_name[name or _choose_unique_name(item, data_by_name)] += data
    if not data_by_name:
        raise PrefsmithError(f"Give a --benchmark: all, {', '.join(BENCHMARK_SPECS)}, or a file of pairs.")
    # Load the given data before any download, so that an error in a local file is reported immediately.
    benchmarks = {name: _load_benchmark(name, data, settings) for name, data in data_by_name.items() if data}
    for name, data in data_by_name.items():
        if not data:
            benchmarks[name] = _load_benchmark(
                name, get_benchmark_locations(name, official_only=True), settings
            )
    return [benchmarks[name] for name in data_by_name]


def _choose_unique_name(item: Any, used_names: Container[str]) -> str:
    """Name a user's pairs after their file, unless a public benchmark has that name."""
    stem = Path(item).name.partition(".")[0] if is_input_name(item) else ""
    if not stem or normalize_benchmark_name(stem):
        stem = "pairs"
    candidates = chain([stem], (f"{stem}-{suffix}" for suffix in count(2)))
    return next(name for name in candidates if name not in used_names)


def _load_benchmark(name: str, data: list[Any], settings: ReadSettings) -> Benchmark:
    if spec := BENCHMARK_SPECS.get(name):
        tables = exclude_score_tables(open_tables(data, create_column_predicate({})))
        questions = [question for table in tables for question in _iter_questions(spec, table)]
        size_mismatches = _list_size_mismatches(spec, Counter(question.subset for question in questions))
        benchmark = Benchmark(name, spec.title, questions, spec.metric, tables, size_mismatches)
    else:
        reader = Reader(data, settings, unpaired=True).check_mapping()
        skipped_rows: list[Dropped] = []
        questions = list(map(pairs.to_question, merge_votes(reader.iter_valid_rows(skipped_rows.append))))
        first_rows = {row.reason: row for row in reversed(skipped_rows)}
        check_usable_fraction(
            len(questions), Counter(row.reason for row in skipped_rows), settings, first_rows
        )
        benchmark = Benchmark(name, name, questions, pairs.METRIC, reader.tables, [], len(skipped_rows))
    if benchmark.uses_auc and len(ratings := {question.rating for question in questions} - {None}) == 1:
        raise PrefsmithError(
            f"All unpaired rows of {benchmark.tables[0].name} have the rating {ratings.pop():g}, on a scale "
            "from 0 (bad) to 1 (good), so they have no AUC. Add rows with another rating."
        )
    if not any(question.is_labelled for question in questions):
        raise PrefsmithError(f"{benchmark.tables[0].name} has no row with a better and a worse response.")
    return benchmark


def _iter_questions(spec: BenchmarkSpec, table: Table) -> Iterator[Question]:
    for row_number, row in table.iter_objects():
        location = f"{table.name}, row {row_number}"
        try:
            yield replace(spec.parse_row(RowFields(row), table), location=location)
        except RowError as error:
            hint = _build_schema_hint(RowFields(row), table)
            raise PrefsmithError(f"{location} is not a valid {spec.title} row: {error}. {hint}") from None


def _build_schema_hint(fields: RowFields, table: Table) -> str:
    """Return advice for a row that failed to parse. It names another benchmark if the row fits that one."""
    for name, spec in BENCHMARK_SPECS.items():
        with suppress(RowError):
            spec.parse_row(fields, table)
            return f"It has the schema of {spec.title}: give --benchmark {name}=PATH."
    return "Give the benchmark's original files, or give your own pairs without NAME=."


def _list_size_mismatches(spec: BenchmarkSpec, row_counts: Counter[str]) -> list[str]:
    messages = [
        f"{subset} has {row_counts[subset]:,} rows of {expected_count:,}"
        for subset, expected_count in spec.subset_sizes.items()
        if abs(row_counts[subset] - expected_count) > spec.size_tolerance * expected_count
    ]
    known_subsets = (*spec.subset_sizes, spec.auxiliary_subset)
    messages += [f"{subset} is no part of it" for subset in row_counts if subset not in known_subsets]
    unlisted_count = len(messages) - _MAX_LISTED_MISMATCHES
    if unlisted_count < 2:
        return messages
    return [*messages[:_MAX_LISTED_MISMATCHES], f"{unlisted_count} more parts are incomplete"]
