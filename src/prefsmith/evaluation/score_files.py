"""Reads and writes score files, which have one row of `scores` per benchmark row."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.core.files import StrPath, write_path_atomically
from prefsmith.core.pair import normalize_name
from prefsmith.data.cells import RowError, is_missing, to_list, to_number, truncate_repr
from prefsmith.data.readers.discovery import open_tables
from prefsmith.data.writing import write_records
from prefsmith.evaluation.benchmarks import BENCHMARK_SPECS
from prefsmith.evaluation.loading import Benchmark
from prefsmith.evaluation.question import Question
from prefsmith.evaluation.rewards import TIE, TRAINED_ON, BenchmarkRewards, QuestionRewards
from prefsmith.evaluation.row_fields import RowFields

_ID_COLUMNS = ("pair_id", "pair_uid", "bon_uid", "question_id", "id")

# (file and row number, row)
_LocatedRow = tuple[str, dict[str, Any]]


def read_score_files(
    paths: Sequence[StrPath], benchmarks: list[Benchmark]
) -> dict[str, list[BenchmarkRewards]]:
    """Return the rewards for each of `benchmarks`, by file name.

    Each file holds one model's rewards for all benchmarks. If the files' row counts instead equal those of
    several `benchmarks`, in order, the files together hold a single model's rewards.

    Raises:
        PrefsmithError: A file has the wrong row count or order, or an invalid score.
    """
    files = [(str(path), list(_read_rows(path))) for path in paths]
    row_counts = [len(benchmark.questions) for benchmark in benchmarks]
    if len(benchmarks) > 1 and [len(rows) for _, rows in files] == row_counts:
        files = [(str(paths[0]), [row for _, rows in files for row in rows])]
    rewards_by_file = {}
    for name, rows in files:
        if len(rows) != sum(row_counts):
            expected = " and ".join(
                f"{benchmark.title} has {len(benchmark.questions):,}" for benchmark in benchmarks
            )
            raise PrefsmithError(
                f"{name} has {len(rows):,} rows, and {expected}. Give one row per benchmark row, in order."
            )
        remaining_rows = iter(rows)
        rewards_by_file[name] = [
            _parse_rows(list(islice(remaining_rows, len(benchmark.questions))), benchmark)
            for benchmark in benchmarks
        ]
    return rewards_by_file


def write_score_file(
    path: Path,
    benchmarks: list[Benchmark],
    model_rewards: list[BenchmarkRewards],
    trained_rows: list[set[int]],
) -> None:
    """Write one model's rewards in the format that `read_score_files` reads."""
    records = (
        {"benchmark": benchmark.name, "id": question.id}
        | _build_score_columns(rewards.original[index])
        | ({"trained_on": index in trained_indices} if any(trained_rows) else {})
        for benchmark, rewards, trained_indices in zip(benchmarks, model_rewards, trained_rows, strict=True)
        for index, question in enumerate(benchmark.questions)
    )
    with write_path_atomically(path) as temporary_path:
        write_records(records, temporary_path)


def _build_score_columns(rewards: QuestionRewards) -> dict[str, Any]:
    if isinstance(rewards, Unscorable):
        return {"scores": None, "unscored": rewards.reason}
    return {"scores": rewards}


def _read_rows(path: StrPath) -> Iterator[_LocatedRow]:
    for table in open_tables(Path(path), lambda column: normalize_name(column).startswith("score")):
        for row_number, row in table.iter_objects():
            # `score` also writes the unrated responses, which are not in a benchmark.
            if row.get("status") != "unpaired" or not is_missing(row.get("soft_label")):
                yield f"{table.name}, row {row_number}", row


def _parse_rows(rows: list[_LocatedRow], benchmark: Benchmark) -> BenchmarkRewards:
    _check_row_order(rows, benchmark)
    question_rewards = []
    for (location, row), question in zip(rows, benchmark.questions, strict=True):
        try:
            question_rewards.append(_parse_rewards(row, question) if question.is_labelled else TIE)
        except RowError as error:
            raise PrefsmithError(f"{location}: {error}.") from None
    return BenchmarkRewards(question_rewards, redacted={})


def _parse_rewards(row: dict[str, Any], question: Question) -> QuestionRewards:
    fields = RowFields(row)
    if str(row.get("trained_on")).lower() == "true":
        return TRAINED_ON
    if reason := fields.get_optional_string("unscored"):
        return Unscorable(reason)
    if "score_chosen" in row:
        values = [row["score_chosen"], row.get("score_rejected")]
        # The `score` command writes nulls for a pair that it cannot score.
        if values == [None, None]:
            return Unscorable("null_scores")
        if not question.is_correct[0]:
            values.reverse()
        if question.is_unpaired and values[1] in (None, ""):
            values.pop()
    else:
        values = to_list(fields["scores"], "scores")
    response_count = len(question.responses)
    if len(values) != response_count:
        raise RowError(
            "", f"it has {len(values)} scores, and {question.location} has {response_count} responses"
        )
    try:
        rewards = [reward for value in values if (reward := to_number(value, "scores")) is not None]
    except RowError:
        rewards = []
    if len(rewards) != len(values):
        raise RowError("", f"the scores {truncate_repr(values)} are not all finite numbers")
    return rewards


def _check_row_order(rows: list[_LocatedRow], benchmark: Benchmark) -> None:
    """Reject rows that name another benchmark, or that have the benchmark's ids in a different order.

    Ids are optional, so ids that are not a permutation of the benchmark's are ignored.
    """
    row_fields = [RowFields(row) for _, row in rows]
    row_ids = [next(filter(None, map(fields.get_optional_string, _ID_COLUMNS)), "") for fields in row_fields]
    expected_ids = [question.id or "" for question in benchmark.questions]
    has_same_ids = sorted(row_ids) == sorted(expected_ids)
    other_benchmarks = BENCHMARK_SPECS.keys() - {benchmark.name}
    for index, (location, _) in enumerate(rows):
        is_other_benchmark = row_fields[index].get_optional_string("benchmark") in other_benchmarks
        if is_other_benchmark or (has_same_ids and row_ids[index] != expected_ids[index]):
            raise PrefsmithError(
                f"{location} is not for {benchmark.questions[index].location}. "
                "Give the scores in the benchmarks' order."
            )
