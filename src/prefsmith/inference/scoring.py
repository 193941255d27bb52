"""The `score` command: adds a reward model's two rewards to each pair, and one to each unpaired row."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from prefsmith.core.auc import compute_auc
from prefsmith.core.errors import Unscorable
from prefsmith.core.executors.process_pool import Executor
from prefsmith.core.files import StrPath
from prefsmith.core.settings.data import SplitBy
from prefsmith.core.settings.model import ScoreSettings
from prefsmith.data.dropped import Dropped, DroppedLog, to_json_line
from prefsmith.data.readers.discovery import Inputs
from prefsmith.data.reading import Reader
from prefsmith.data.results import Result
from prefsmith.inference.float32_agreement import Float32Agreement
from prefsmith.inference.reward_model import RewardModel
from prefsmith.inference.row_tasks import compute_batch_sketches, count_pairs, read_pair_rows
from prefsmith.inference.scoring_run import ScoringRun
from prefsmith.inference.trained_pairs import match_trained_sketches


@dataclass(frozen=True)
class ScoreResult(Result):
    """The result of `score`."""

    pairs: int  # Rows written, including `unpaired_rows`.
    unscored: dict[str, int]  # By reason: rows with null scores, and input rows that yielded no pair.
    accuracy: float | None  # In percent, on the pairs that have a winner, excluding those in `trained_on`.
    trained_on: int  # Pairs that overlap the pairs that the model was trained on.
    score_seconds: float  # Includes reading and writing the pairs, but not loading the model.
    dtype: str
    float32_agreement: Float32Agreement | None  # With `dtype="int8"`.
    output: Path | None
    unpaired_rows: int = 0
    auc: float | None = None  # In percent, on the unpaired rows, excluding those in `trained_on`.


def score(
    model: StrPath | RewardModel, data: Inputs, output: StrPath | None = None, **settings: Any
) -> ScoreResult:
    """Add the columns `score_chosen` and `score_rejected` to the pairs of `data`, in order.

    A single response, rated or not, gets its reward as `score_chosen`, and a null `score_rejected`.
    If `model` was trained on any of the pairs, a Boolean column `trained_on` marks them.

    Args:
        model: A reward model directory, a Hugging Face Hub id or a `RewardModel`.
        data: Preference pairs or unpaired feedback, as paths or in-memory rows.
        output: The file to write. Its extension selects the format. If None, the rows stay in memory.
        **settings: Fields of `prefsmith.settings.ScoreSettings`.

    Returns:
        Row counts and the model's accuracy or AUC. Its `to_arrow` and `to_pandas` return the scored rows.

    Raises:
        PrefsmithError: A setting is invalid, `model` or `data` cannot be read, or no pair can be scored.
    """
    options = ScoreSettings.from_values(settings)
    reader = Reader(data, options, unpaired=True, unrated=True).check_mapping()
    labelled_count = correct_count = unpaired_count = 0
    unpaired_rewards, ratings = array("d"), array("d")
    with ScoringRun(output, reader.paths) as run:
        pair_count = _check_rows(reader, run.dropped_log)
        run.load_model(model, options, 2 * pair_count)
        trained_indices = match_trained_sketches(run.model.get_location(), partial(_iter_sketches, reader))

        def iter_scored_lines() -> Iterator[bytes]:
            nonlocal labelled_count, correct_count, unpaired_count
            batches = (partial(read_pair_rows, batch) for batch in reader.iter_batches())
            scored_rows = run.iter_scored_rows(batches, pair_count, "pairs")
            for index, ((file, number, has_winner, rating, line), result) in enumerate(scored_rows):
                chosen_reward = rejected_reward = None
                if isinstance(result, Unscorable):
                    record = from_json(line)
                    unpaired_count += record.get("status") == "unpaired"
                    run.dropped_log.add_row(Dropped(file, number, result.reason, result.detail, record))
                elif len(result) == 1:
                    unpaired_count += 1
                    (chosen_reward,) = result
                    if rating is not None and index not in trained_indices:
                        unpaired_rewards.append(chosen_reward)
                        ratings.append(rating)
                else:
                    chosen_reward, rejected_reward = result
                    if has_winner and index not in trained_indices:
                        labelled_count += 1
                        correct_count += chosen_reward > rejected_reward
                scores = {"score_chosen": chosen_reward, "score_rejected": rejected_reward}
                overlap = {"trained_on": index in trained_indices} if trained_indices else {}
                # Joins the two JSON objects.
                yield line.removesuffix(b"}\n") + b"," + to_json_line(scores | overlap)[1:]

        score_seconds = run.write_lines(iter_scored_lines())
    groups = (row.pair.conversations for row in reader.iter_valid_rows(lambda already_logged: None))
    return run.finish_result(
        ScoreResult(
            pairs=pair_count,
            unscored=dict(run.dropped_log.counts),
            accuracy=100 * correct_count / labelled_count if labelled_count else None,
            trained_on=len(trained_indices),
            score_seconds=score_seconds,
            dtype=run.model.dtype,
            float32_agreement=run.measure_agreement(groups),
            output=run.output,
            unpaired_rows=unpaired_count,
            auc=compute_auc(unpaired_rewards, ratings),
        )
    )


def _check_rows(reader: Reader, dropped_log: DroppedLog) -> int:
    """Read every row and return the pair count, so that a malformed last line wastes no hours of scoring."""
    pair_count = 0
    with Executor() as executor:
        for batch_pair_count, skipped_rows in executor.map_tasks(count_pairs, zip(reader.iter_batches())):
            pair_count += batch_pair_count
            for row in skipped_rows:
                dropped_log.add_row(row)
    return pair_count


def _iter_sketches(reader: Reader, split_by: SplitBy) -> Iterator[np.ndarray]:
    with Executor() as executor:
        yield from executor.map_tasks(partial(compute_batch_sketches, split_by), zip(reader.iter_batches()))
