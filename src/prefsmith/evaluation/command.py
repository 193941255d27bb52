"""The `eval` command: scores the benchmarks, compares the models and writes the report."""

import re
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from statistics import mode
from typing import Any

from pydantic_core import to_json

from prefsmith.core.errors import PrefsmithError, Unscorable
from prefsmith.core.files import (
    StrPath,
    check_no_input_overwritten,
    check_output_ownership,
    write_bytes_atomically,
)
from prefsmith.core.hashing import hash_texts, to_canonical_json
from prefsmith.core.settings.evaluation import DEFAULT_EVAL_DIRECTORY, EvalSettings
from prefsmith.data.readers.discovery import Inputs, get_local_paths, is_input_name, to_input_list
from prefsmith.evaluation.loading import Benchmark, open_benchmarks
from prefsmith.evaluation.overlap import find_trained_rows
from prefsmith.evaluation.reporting import render_report
from prefsmith.evaluation.results import EvalResult, ModelEvaluation, compute_correlations
from prefsmith.evaluation.rewards import BenchmarkRewards, select_common_questions
from prefsmith.evaluation.score_files import read_score_files, write_score_file
from prefsmith.evaluation.scoring import score_benchmarks
from prefsmith.inference import reward_cache
from prefsmith.inference.reward_backends import SERVER_PATTERN, Model, RewardBackend, open_reward_backend

Paths = StrPath | Sequence[StrPath]


def eval(
    model: Model | Sequence[Model] = (),
    benchmark: Inputs = (),
    *,
    scores: Paths = (),
    output: StrPath = DEFAULT_EVAL_DIRECTORY,
    **settings: Any,
) -> EvalResult:
    """Evaluate models, servers, judges or score files on benchmarks, and compare each with the first.

    Args:
        model: One or more of: a model directory, a Hugging Face Hub id, `URL`, `MODEL@URL`, or a
            `RewardModel`, which keeps the settings that it was loaded with.
        benchmark: One or more of: a benchmark's name, `all`, `NAME=PATH`, preference pairs or unpaired
            feedback.
        scores: Files of precomputed rewards, with one row per benchmark row.
        output: The directory for the report and the reward cache. A cached reward is not computed again.
        **settings: Fields of `prefsmith.settings.EvalSettings`.

    Returns:
        Each model's scores with confidence intervals, and the path of the report.

    Raises:
        PrefsmithError: A setting is invalid, an input cannot be read, `output` holds unrelated files, or no
            benchmark has a row that can be scored.
    """
    options = EvalSettings.from_values(settings)
    output_directory = Path(output).expanduser()
    models: list[Any] = to_input_list(model or ()) if isinstance(model, Iterable | None) else [model]
    score_files = to_input_list(scores or ())
    if not models and not score_files and not options.judge:
        raise PrefsmithError("Give a MODEL, a server's URL, --judge, or --scores FILE.")
    if options.normalize and (not models or any(SERVER_PATTERN.fullmatch(str(name)) for name in models)):
        raise PrefsmithError("--normalize cannot scale the rewards of a server, a judge or a file. Omit it.")
    if not options.judge and not any(map(is_input_name, models)):
        for loaded_model in models:
            loaded_model.check_settings_match(options)
    check_output_directory(output_directory)
    return evaluate_models(
        models, open_benchmarks(benchmark, options), output_directory, options, score_files
    )


def check_output_directory(output_directory: Path) -> None:
    """Raise `PrefsmithError` if `output_directory` has files and was not created by `eval`."""
    has_reward_cache = (output_directory / reward_cache.FILE_NAME).exists()
    check_output_ownership(output_directory, lambda _: has_reward_cache)


def evaluate_models(
    models: Sequence[Model],
    benchmarks: list[Benchmark],
    output_directory: Path,
    settings: EvalSettings,
    score_files: Sequence[StrPath] = (),
) -> EvalResult:
    """Evaluate `models`, `settings.judge` and `score_files`, and write the results to `output_directory`."""
    results_path = output_directory / "results.json"
    input_paths = get_local_paths(table for benchmark in benchmarks for table in benchmark.tables)
    check_no_input_overwritten(input_paths, results_path)
    if settings.judge and (names := [benchmark.name for benchmark in benchmarks if benchmark.uses_auc]):
        raise PrefsmithError(
            f"--judge compares two responses, and most rows of {names[0]} have one. "
            "Omit --judge, or give pairs."
        )
    rewards_by_file = read_score_files(score_files, benchmarks)
    # Open every backend first, so that a misspelled model does not fail after hours of scoring.
    backends = [open_reward_backend(model, settings) for model in dict.fromkeys(models)]
    trained_rows_by_backend = [find_trained_rows(model, benchmarks) for model in dict.fromkeys(models)]
    trained_rows = [
        set[int]().union(
            *(rows[index] for rows in trained_rows_by_backend),
            *(rewards[index].get_trained_indices() for rewards in rewards_by_file.values()),
        )
        for index in range(len(benchmarks))
    ]
    skip_reasons = _find_fully_trained_benchmarks(benchmarks, trained_rows)
    _check_any_benchmark_remains(benchmarks, skip_reasons)
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / reward_cache.FILE_NAME).touch()

    judge_rewards = {}
    if settings.judge:
        from prefsmith.evaluation.judge_tournament import run_judge_tournament

        judge_rewards = {
            name: list(map(BenchmarkRewards.exclude_unpaired, rewards, benchmarks, strict=True))
            for name, rewards in run_judge_tournament(benchmarks, output_directory, settings).items()
        }
    rewards_by_model: dict[str, list[BenchmarkRewards]] = {}
    float32_agreements = {}
    computed_count = 0
    compute_seconds = 0.0
    while backends:
        # Pop the backend, so that its model is freed before the next one loads.
        backend = backends.pop(0)
        # Loaded models can share a directory, and differ only in their settings.
        if backend.name in rewards_by_model:
            backend.name += f" ({len(rewards_by_model) + 1})"
        scoring_output = score_benchmarks(backend, benchmarks, output_directory)
        rewards_by_model[backend.name] = scoring_output.rewards
        computed_count += scoring_output.computed_count
        compute_seconds += scoring_output.compute_seconds
        if scoring_output.float32_agreement:
            float32_agreements[backend.name] = scoring_output.float32_agreement
        score_path = output_directory / _build_score_file_name(backend, benchmarks)
        write_score_file(score_path, benchmarks, scoring_output.rewards, trained_rows_by_backend.pop(0))
    rewards_by_model |= judge_rewards | rewards_by_file

    # Exclude the same rows for every model, so that their scores stay comparable.
    rewards_by_model = {
        name: list(map(BenchmarkRewards.exclude_trained, rewards, trained_rows, strict=True))
        for name, rewards in rewards_by_model.items()
    }
    skip_reasons = _find_unscored_benchmarks(benchmarks, rewards_by_model) | skip_reasons
    _check_any_benchmark_remains(benchmarks, skip_reasons)
    is_kept = [benchmark.name not in skip_reasons for benchmark in benchmarks]
    benchmarks = list(compress(benchmarks, is_kept))
    rewards_by_model = {name: list(compress(rewards, is_kept)) for name, rewards in rewards_by_model.items()}

    baseline_name = next(iter(rewards_by_model))
    evaluations = {
        name: ModelEvaluation.from_rewards(benchmarks, rewards, rewards_by_model[baseline_name])
        for name, rewards in rewards_by_model.items()
    }
    result = EvalResult(
        benchmarks=evaluations[baseline_name].benchmarks,
        contenders=evaluations,
        correlations=compute_correlations(list(evaluations.values())),
        left_out=skip_reasons,
        scored=computed_count,
        score_seconds=compute_seconds,
        report=output_directory / "report.html",
        float32_agreement=float32_agreements,
    )
    report_html = render_report(result, benchmarks, rewards_by_model)
    write_bytes_atomically(results_path, to_json(result, indent=2))
    write_bytes_atomically(result.report, report_html.encode())
    return result


def _find_fully_trained_benchmarks(
    benchmarks: list[Benchmark], trained_rows: list[set[int]]
) -> dict[str, str]:
    """Return a message, by benchmark name, for each benchmark whose rows all overlap training data."""
    return {
        benchmark.name: f"All {len(row_indices):,} rows of {benchmark.title} overlap the pairs that a model "
        "was trained on, so none is left to score. Give held-out pairs, such as WORKSPACE/test.parquet."
        for benchmark, row_indices in zip(benchmarks, trained_rows, strict=True)
        if len(row_indices) == sum(question.is_labelled for question in benchmark.questions)
    }


def _find_unscored_benchmarks(
    benchmarks: list[Benchmark], rewards_by_model: dict[str, list[BenchmarkRewards]]
) -> dict[str, str]:
    """Return a message, by benchmark name, for each benchmark on which some model has no score."""
    messages = {}
    for name, model_rewards in rewards_by_model.items():
        for benchmark, rewards in zip(benchmarks, model_rewards, strict=True):
            rows = zip(benchmark.questions, rewards.original, strict=True)
            results = [result for question, result in rows if question.is_unpaired == benchmark.uses_auc]
            reasons = [result.reason for result in results if isinstance(result, Unscorable)]
            if len(reasons) == len(results):
                messages[benchmark.name] = (
                    f"{name} could score no row of {benchmark.title} ({mode(reasons)})."
                )
            elif benchmark.uses_auc and reasons:
                (scored_questions,) = select_common_questions(benchmark, [rewards], unpaired=True)
                if len({question.rating for question, _ in scored_questions}) == 1:
                    messages[benchmark.name] = (
                        f"The rows of {benchmark.title} that {name} could score all have one rating, so "
                        f"they have no AUC. {len(reasons):,} other rows have no rewards ({mode(reasons)})."
                    )
    return messages


def _check_any_benchmark_remains(benchmarks: list[Benchmark], skip_reasons: dict[str, str]) -> None:
    if all(benchmark.name in skip_reasons for benchmark in benchmarks):
        raise PrefsmithError(" ".join(skip_reasons.values()))


def _build_score_file_name(backend: RewardBackend, benchmarks: list[Benchmark]) -> str:
    """Return a relative path that is unique to the model, its settings and the benchmark data."""
    data_key = [
        (benchmark.name, len(benchmark.questions), [table.name for table in benchmark.tables])
        for benchmark in benchmarks
    ]
    digest = hash_texts([to_canonical_json([backend.settings, data_key])])
    slug = re.sub(r"[^\w.]+", "-", backend.name).strip("-.")[-40:]
    return f"scores/{slug}-{digest[:8]}.jsonl"
