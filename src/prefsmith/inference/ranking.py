"""The `rank` command: best-of-N selection with a reward model."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.core.executors.process_pool import Executor
from prefsmith.core.files import StrPath, check_no_input_overwritten, write_path_atomically
from prefsmith.core.pair import Pair
from prefsmith.core.settings.model import RankSettings
from prefsmith.data.candidates import iter_candidate_batches
from prefsmith.data.dropped import Dropped, to_json_line
from prefsmith.data.readers.discovery import Inputs, get_local_paths, open_tables
from prefsmith.data.results import Result
from prefsmith.data.schemas.columns import create_column_predicate
from prefsmith.data.schemas.ratings import parse_rating
from prefsmith.data.writing import check_output_path, write_lines
from prefsmith.inference.float32_agreement import Float32Agreement
from prefsmith.inference.reward_model import RewardModel
from prefsmith.inference.row_tasks import count_responses, read_prompt_rows
from prefsmith.inference.scoring_run import ScoringRun

# A response, its other fields and its reward.
_ScoredResponse = tuple[Pair, dict[str, Any], float]


@dataclass(frozen=True)
class RankResult(Result):
    """The result of `rank`."""

    prompts: int
    responses: int
    unscored: dict[str, int]  # Prompts with null scores, by reason.
    pairs: int  # Prompts whose best response scored above their worst.
    score_seconds: float
    float32_agreement: Float32Agreement | None  # With `dtype="int8"`.
    output: Path | None
    pairs_output: Path | None


def rank(
    model: StrPath | RewardModel, data: Inputs, output: StrPath | None = None, **settings: Any
) -> RankResult:
    """Give each prompt of `data` a row with its `responses`, their `scores` and the index of the `best`.

    Args:
        model: A reward model directory, a Hugging Face Hub id or a `RewardModel`.
        data: Rows with a prompt and a list of responses, as paths or in-memory rows.
        output: The file to write. Its extension selects the format. If None, the rows stay in memory.
        **settings: Fields of `prefsmith.settings.RankSettings`.

    Returns:
        Counts of the prompts, responses and best-worst pairs. Its `to_arrow` and `to_pandas` return the rows.

    Raises:
        PrefsmithError: A setting is invalid, `model` or `data` cannot be read, no prompt can be scored, or
            `pairs_output` is set and would be empty.
    """
    options = RankSettings.from_values(settings)
    tables = open_tables(data, create_column_predicate(options.columns))
    input_paths = get_local_paths(tables)
    pairs_output = options.pairs_output
    if pairs_output:
        check_output_path(pairs_output)
        output_paths = [] if output is None else [Path(output).expanduser()]
        check_no_input_overwritten(input_paths + output_paths, pairs_output)

    iter_batches = partial(iter_candidate_batches, tables, options)
    with Executor() as executor:
        response_counts = list(chain.from_iterable(executor.map_tasks(count_responses, zip(iter_batches()))))
    prompt_count = len(response_counts)
    if not prompt_count:
        raise PrefsmithError(f"{tables[0].name} has no rows. Give a file with at least one prompt.")
    pair_count = 0
    with ScoringRun(output, input_paths) as run:
        pairs_file = run.enter_context(tempfile.TemporaryFile(dir=run.scratch_directory))  # noqa: SIM115
        run.load_model(model, options, sum(response_counts))

        def iter_ranked_records() -> Iterator[dict[str, Any]]:
            nonlocal pair_count
            batches = (partial(read_prompt_rows, batch, bool(pairs_output)) for batch in iter_batches())
            scored_rows = run.iter_scored_rows(batches, prompt_count, "prompts")
            for (file, number, record, responses), result in scored_rows:
                if isinstance(result, Unscorable):
                    run.dropped_log.add_row(Dropped(file, number, result.reason, result.detail))
                    yield record
                    continue
                metadata = record.get("response_meta") or [{}] * len(result)
                eligible_indices = [
                    index
                    for index, fields in enumerate(metadata)
                    if options.cut_off == "keep" or parse_rating(fields.get("cut_off")) != "true"
                ]
                best = max(eligible_indices or range(len(result)), key=result.__getitem__)
                worst = min(eligible_indices, key=result.__getitem__, default=best)
                yield record | {"scores": result, "best": best}
                if result[best] > result[worst]:
                    pair_count += 1
                    if pairs_output:
                        sides = [
                            (responses[index], metadata[index], result[index]) for index in (best, worst)
                        ]
                        pairs_file.write(to_json_line(_build_best_worst_record(*sides)))

        score_seconds = run.write_lines(map(to_json_line, iter_ranked_records()))
        if pairs_output:
            if not pair_count:
                raise PrefsmithError("No prompt has responses with different scores. Omit --pairs-output.")
            pairs_file.seek(0)
            write_lines(pairs_file, run.enter_context(write_path_atomically(pairs_output)))
    groups = (group for batch in iter_batches() for _, group in read_prompt_rows(batch, False))
    return run.finish_result(
        RankResult(
            prompts=prompt_count,
            responses=sum(response_counts),
            unscored=dict(run.dropped_log.counts),
            pairs=pair_count,
            score_seconds=score_seconds,
            float32_agreement=run.measure_agreement(groups),
            output=run.output,
            pairs_output=pairs_output,
        )
    )


def _build_best_worst_record(best: _ScoredResponse, worst: _ScoredResponse) -> dict[str, Any]:
    (best_pair, best_fields, best_reward), (worst_pair, worst_fields, worst_reward) = best, worst
    meta = best_pair.meta.copy()
    for side, response, fields in (
        ("chosen", best_pair, best_fields),
        ("rejected", worst_pair, worst_fields),
    ):
        # The message already has fields such as `reasoning_content`.
        meta |= {f"{name}_{side}": value for name, value in fields.items() if name not in response.chosen[-1]}
    pair = replace(best_pair, rejected=worst_pair.chosen, meta=meta, id="")
    return pair.to_record() | {"score_chosen": best_reward, "score_rejected": worst_reward}
