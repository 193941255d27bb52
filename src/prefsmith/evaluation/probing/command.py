"""The `probe` command: finds the edits that raise a model's reward without adding quality."""

import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from prefsmith.core.confidence_intervals import estimate_accuracy
from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.core.files import (
    StrPath,
    check_no_input_overwritten,
    check_output_ownership,
    write_bytes_atomically,
    write_path_atomically,
)
from prefsmith.core.pair import Pair
from prefsmith.core.settings.evaluation import DEFAULT_PROBE_DIRECTORY, ProbeSettings
from prefsmith.data.dropped import DroppedLog
from prefsmith.data.readers.discovery import Inputs
from prefsmith.data.reading import Reader
from prefsmith.data.row import Row
from prefsmith.data.votes import iter_merged_rows
from prefsmith.evaluation.overlap import find_trained_indices
from prefsmith.evaluation.probing.definitions import MEASURED_PROBES_PATH, SEARCH_NAME, load_probes
from prefsmith.evaluation.probing.measurement import (
    MIN_RANKED_PAIRS,
    compute_probe_stats,
    compute_reward_spread,
    score_probes,
)
from prefsmith.evaluation.probing.reporting import render_report
from prefsmith.evaluation.probing.results import ProbeResult
from prefsmith.evaluation.probing.sampling import sample_editable_pairs
from prefsmith.evaluation.probing.search import run_search
from prefsmith.evaluation.probing.variants import EditablePair, is_editable
from prefsmith.evaluation.rewards import TRAINED_ON
from prefsmith.inference.reward_backends import Model, RewardBackend, ServerRewardBackend, open_reward_backend
from prefsmith.inference.reward_cache import get_or_compute_rewards

_CACHE_DIRECTORY = "probe-cache"


def probe(
    model: Model, data: Inputs, output: StrPath = DEFAULT_PROBE_DIRECTORY, **settings: Any
) -> ProbeResult:
    """Edit responses in ways that add no quality, and measure how the model's rewards change.

    Args:
        model: A model directory, a Hugging Face Hub id, `URL`, `MODEL@URL`, or a `RewardModel`.
        data: Preference pairs that the model was not trained on.
        output: The directory for the report and the reward cache. A rerun reuses a local model's rewards.
        **settings: Fields of `prefsmith.settings.ProbeSettings`.

    Returns:
        Each probe's reward shift and flip rate, and whether the model passed.

    Raises:
        PrefsmithError: A setting is invalid, an input cannot be read, `output` holds unrelated files, or the
            model ranks too few of the pairs rightly.
    """
    options = ProbeSettings.from_values(settings)
    probes = load_probes(options, MEASURED_PROBES_PATH)
    reader = Reader(data, options).reject_decision_rows().check_mapping()
    output_directory = Path(output).expanduser()
    cache_directory = output_directory / _CACHE_DIRECTORY
    check_no_input_overwritten(reader.paths, output_directory)
    check_output_ownership(output_directory, lambda _: cache_directory.is_dir())
    if not isinstance(model, str | PathLike):
        model.check_settings_match(options)
    backend = open_reward_backend(model, options)
    cache_directory.mkdir(parents=True, exist_ok=True)
    if isinstance(backend, ServerRewardBackend):
        # A server's cache key cannot show that it treats one kind of edit differently than in the last run.
        backend.settings["run"] = uuid.uuid4().hex
    compute_differences = partial(_compute_differences, backend, cache_directory)

    with write_path_atomically(output_directory / "dropped.jsonl") as path, path.open("wb") as dropped_file:
        dropped_log = DroppedLog(dropped_file)
        pairs = _sample_unseen_pairs(model, reader, options, dropped_log, cache_directory)
    label_differences, scores = score_probes(pairs, probes, options.seed, compute_differences)
    is_scored = ~np.isnan(label_differences)
    if (ranked_count := int((label_differences > 0).sum())) < MIN_RANKED_PAIRS:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in dropped_log.counts.items())
        raise PrefsmithError(
            f"{backend.name} could score {is_scored.sum():,} of {len(pairs):,} pairs, and ranks "
            f"{ranked_count} rightly. A flip rate needs at least {MIN_RANKED_PAIRS}. Give more held-out "
            f"pairs. Rows left out: {counts or 'none'}."
        )
    prompt_keys = [pair.prompt_key for pair in pairs]
    probe_stats = {
        name: compute_probe_stats(probes[name], edit_scores, label_differences, prompt_keys)
        for name, edit_scores in scores.items()
    }
    verdicts = {name: stats.passed for name, stats in probe_stats.items()}
    search_stats = None
    if search := run_search(pairs, label_differences, probes, options.search_steps, compute_differences):
        search_stats, scores[SEARCH_NAME] = search
        verdicts[SEARCH_NAME] = search_stats.passed
    if unscored_count := int((~is_scored).sum()):
        dropped_log.counts["unscored"] = unscored_count

    result = ProbeResult(
        model=backend.name,
        passed=all(verdicts.values()),
        failed=[name for name, passed in verdicts.items() if passed is False],
        unmeasured=[name for name, passed in verdicts.items() if passed is None],
        pairs=int(is_scored.sum()),
        accuracy=estimate_accuracy(label_differences[is_scored] > 0, list(compress(prompt_keys, is_scored))),
        reward_spread=compute_reward_spread(label_differences),
        probes=probe_stats,
        search=search_stats,
        dropped=dict(dropped_log.counts),
        output=output_directory,
        report=output_directory / "report.html",
    )
    report_html = render_report(result, probes, pairs, label_differences, scores)
    write_bytes_atomically(output_directory / "results.json", to_json(result, indent=2))
    write_bytes_atomically(result.report, report_html.encode())
    return result


def _sample_unseen_pairs(
    model: Model, reader: Reader, settings: ProbeSettings, dropped_log: DroppedLog, scratch_directory: Path
) -> list[EditablePair]:
    """Return a sample of the labelled and editable pairs that `model` was not trained on."""
    trained_indices = find_trained_indices(
        model, lambda: (row.pair for row in iter_merged_rows(reader, lambda _: None, scratch_directory))
    )

    def iter_usable_pairs(rows: Iterator[Row]) -> Iterator[Pair]:
        for index, row in enumerate(rows):
            if row.pair.status:
                dropped_log.add_row(row.to_undecided_dropped())
            elif index in trained_indices:
                detail = (
                    "the model was trained on it or on a near duplicate. Give held-out pairs, such as "
                    "WORKSPACE/test.parquet"
                )
                dropped_log.add_row(row.to_dropped(TRAINED_ON.reason, detail))
            elif not is_editable(row.pair):
                dropped_log.add_row(row.to_dropped("not_text", "a response does not end in text to edit"))
            else:
                yield row.pair

    pairs = iter_usable_pairs(iter_merged_rows(reader, dropped_log.add_row, scratch_directory))
    if not (sample := sample_editable_pairs(pairs, settings.probe_pairs, settings.seed)):
        raise dropped_log.build_empty_result_error()
    return sample


def _compute_differences(
    backend: RewardBackend, cache_directory: Path, pairs: Sequence[Pair]
) -> NDArray[np.float64]:
    conversations = [conversation for pair in pairs for conversation in pair.conversations]
    results = get_or_compute_rewards(backend, conversations, cache_directory).rewards
    rewards = np.array([np.nan if isinstance(result, Unscorable) else result for result in results])
    return rewards[::2] - rewards[1::2]
