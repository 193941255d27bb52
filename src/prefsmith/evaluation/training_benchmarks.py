"""The benchmarks of a training job, which are removed from its data and evaluated on its models."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import StrPath
from prefsmith.core.pair import get_message_text
from prefsmith.core.progress import log
from prefsmith.core.settings.cleaning import ContaminationSettings
from prefsmith.core.settings.data import ReadSettings
from prefsmith.core.settings.evaluation import EvalSettings
from prefsmith.core.settings.model import ModelSettings
from prefsmith.core.settings.training import LearningSettings
from prefsmith.data.benchmark_registry import BenchmarkItem, iter_benchmark_items, open_benchmark_tables
from prefsmith.data.dropped import Dropped
from prefsmith.data.readers.discovery import get_local_paths
from prefsmith.data.row import Row
from prefsmith.data.text.contamination import BenchmarkIndex, mark_contaminated_rows
from prefsmith.evaluation.command import check_output_directory, evaluate_models
from prefsmith.evaluation.loading import open_benchmarks
from prefsmith.evaluation.question import Question
from prefsmith.evaluation.results import EvalResult


class TrainingBenchmarks:
    """Loads `--benchmark` and `--against` on construction, so that an invalid one fails before training.

    Attributes:
        paths: The local files that were read.
        index: The contamination index of their prompts, or None if neither setting is given.
    """

    def __init__(self, settings: LearningSettings, output_directory: Path) -> None:
        self._output_directory = output_directory
        # The token limit and the column mapping of the training data do not apply to benchmarks.
        self._eval_settings = EvalSettings(**settings.select_fields(ModelSettings, max_tokens=None))
        read_settings = ReadSettings()
        self._benchmarks = open_benchmarks(settings.benchmark, read_settings) if settings.benchmark else []
        if self._benchmarks:
            check_output_directory(output_directory)
        against_tables = open_benchmark_tables(settings.against) if settings.against else []
        benchmark_tables = [table for benchmark in self._benchmarks for table in benchmark.tables]
        self.paths = get_local_paths([*against_tables, *benchmark_tables])
        self.index: BenchmarkIndex | None = None
        if self._benchmarks or against_tables:
            items = chain(
                (
                    _to_benchmark_item(question)
                    for benchmark in self._benchmarks
                    for question in benchmark.questions
                ),
                (item for table in against_tables for item in iter_benchmark_items(table, read_settings)),
            )
            self.index = BenchmarkIndex(items, ContaminationSettings().ngram, whole_pairs=False)

    def drop_contaminated_rows(
        self, rows: Iterable[Row], on_drop: Callable[[Dropped], None]
    ) -> Iterator[Row]:
        """Yield the rows that share no prompt with a benchmark, and call `on_drop` for each of the others."""
        for row in mark_contaminated_rows(rows, self.index):
            if isinstance(row, Dropped):
                on_drop(row)
            else:
                yield row

    def evaluate_models(self, models: Sequence[StrPath], protocol: str | None = None) -> EvalResult | None:
        """Evaluate `models`, or return None if there are no benchmarks or the evaluation fails.

        A failure is only logged, because training has already succeeded. `protocol` applies to servers.
        """
        if not self._benchmarks:
            return None
        settings = self._eval_settings.model_copy(update={"protocol": protocol} if protocol else None)
        try:
            result = evaluate_models(models, self._benchmarks, self._output_directory, settings)
        except PrefsmithError as error:
            log.warning("The benchmarks were not run: %s", error)
            return None
        for reason in result.left_out.values():
            log.warning("Skipping a benchmark: %s", reason)
        return result


def _to_benchmark_item(question: Question) -> BenchmarkItem:
    messages = question.prompt + question.responses[0]
    user_texts = [get_message_text(message) for message in messages if message["role"] == "user"]
    return BenchmarkItem(question.location, user_texts, [])
