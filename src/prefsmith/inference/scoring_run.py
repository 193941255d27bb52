"""The resources that `score` and `rank` share: the output, the model and the float32 agreement sample."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from time import perf_counter
from typing import Any

from prefsmith.core.errors import Unscorable
from prefsmith.core.files import StrPath
from prefsmith.core.progress import create_progress_bar, log
from prefsmith.core.settings.model import RewardSettings
from prefsmith.data.dropped import DroppedLog, get_dropped_path
from prefsmith.data.results import Result
from prefsmith.data.writing import open_output_with_log, write_lines
from prefsmith.inference.float32_agreement import AgreementSample, Float32Agreement
from prefsmith.inference.reward_model import RewardModel
from prefsmith.inference.row_tasks import ConversationGroup, GroupBatch
from prefsmith.inference.scoring_pipeline import GroupResult


class ScoringRun(ExitStack):
    """A context manager that commits `output` if the block succeeds. Without one, rows stay in memory."""

    def __init__(self, output: StrPath | None, input_paths: list[Path]) -> None:
        super().__init__()
        self.output = None if output is None else Path(output).expanduser()
        self._output_lines: list[bytes] = []
        self._dropped_buffer = BytesIO()
        self._temporary_path: Path | None = None
        self.dropped_log = DroppedLog(self._dropped_buffer)
        if self.output:
            output_context = open_output_with_log(self.output, input_paths)
            self._temporary_path, self.dropped_log = self.enter_context(output_context)
        self.scratch_directory = self._temporary_path and self._temporary_path.parent

    def load_model(self, model: StrPath | RewardModel, settings: RewardSettings, expected_count: int) -> None:
        """Set `model`. A `RewardModel` keeps its workers after the block, since the caller owns it."""
        if isinstance(model, RewardModel):
            model.check_settings_match(settings)
            self.model = model
        else:
            model_settings = settings.select_fields(RewardSettings)
            self.model = RewardModel(model, expected_count=expected_count, **model_settings)
            self.callback(self.model.encoder_pool.stop_workers)
        self.model.start_workers_if_needed(expected_count)
        self._agreement_sample = AgreementSample(self.model.dtype)

    def iter_scored_rows[Row](
        self, batches: Iterable[GroupBatch[Row]], row_count: int, unit: str
    ) -> Iterator[tuple[Row, GroupResult]]:
        """Yield each row with its rewards. Raise `PrefsmithError` at the end if no row could be scored."""
        has_rewards = False
        with create_progress_bar("Scoring", row_count, unit) as progress_bar:
            scored_rows = self.model.pipeline.iter_scored_rows(batches, progress_bar.update)
            for index, (row, result) in enumerate(scored_rows):
                if not isinstance(result, Unscorable):
                    has_rewards = True
                    self._agreement_sample.add_row(index, result)
                yield row, result
        if not has_rewards:
            raise self.dropped_log.build_empty_result_error()

    def write_lines(self, lines: Iterable[bytes]) -> float:
        """Consume the output's JSON `lines`, and return the elapsed seconds."""
        start_time = perf_counter()
        if self._temporary_path:
            write_lines(lines, self._temporary_path)
        else:
            self._output_lines += lines
        return perf_counter() - start_time

    def measure_agreement(self, groups: Iterable[ConversationGroup]) -> Float32Agreement | None:
        return self._agreement_sample.measure_agreement(self.model, groups)

    def finish_result[R: Result](self, result: R) -> R:
        """Attach the rows that are in memory to `result`, and warn if any row has no scores."""
        location: Any = "the result's table `dropped_rows`"
        if self.output:
            location = get_dropped_path(self.output)
        else:
            result.attach_table("output", self._output_lines)
            result.attach_table("dropped_rows", self._dropped_buffer.getvalue().splitlines())
        if self.dropped_log.counts:
            log.warning("%s Rows without scores are listed in %s.", self.dropped_log.first_row, location)
        return result
