"""Compares the curated model with the trained reward models that the user gave, as they were given."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.confidence_intervals import estimate_accuracy, estimate_paired_difference
from prefsmith.core.errors import PrefsmithError
from prefsmith.core.hashing import hash_texts
from prefsmith.core.progress import log
from prefsmith.core.settings.evaluation import EvalSettings
from prefsmith.core.settings.model import ModelSettings
from prefsmith.curation.comparison.outcomes import (
    EQUIVALENCE_MARGIN,
    classify_gains,
    estimate_required_pairs,
)
from prefsmith.curation.comparison.verdict import format_gain, format_required_pairs
from prefsmith.curation.context import RunContext
from prefsmith.curation.evidence.external_scorers import resolve_cache_key
from prefsmith.curation.evidence.model_tasks import RewardDifferenceTask
from prefsmith.curation.examples import FoldExample, fingerprint_examples
from prefsmith.curation.results import BenchmarkGain, UntouchedBaseline
from prefsmith.curation.trainers import DIFFERENCES_FILE
from prefsmith.evaluation.overlap import get_model_location
from prefsmith.inference.reward_backends import open_reward_backend
from prefsmith.inference.trained_pairs import find_trained_pairs
from prefsmith.model.training_input import is_reward_model


def compare_untouched_models(
    context: RunContext,
    cache_directory: Path,
    test: Sequence[FoldExample],
    curated_correct: NDArray[np.bool_],
    curated_directory: Path,
) -> list[UntouchedBaseline]:
    """Evaluate each --filter-model, and --model if it is a reward model, against the curated model.

    A model that fails is reported without a comparison, because training has already succeeded.

    Args:
        cache_directory: The shard cache's directory, which holds the cache keys of reward models.
        curated_correct: Whether the curated model ranks each pair of `test` correctly.
    """
    job = context.job
    base_models = [job.model] if is_reward_model(context.model_loader.config) else []
    baselines = []
    for model, title in create_titles([*base_models, *job.settings.filter_model]).items():
        baseline = UntouchedBaseline(model, title, is_base_model=model in base_models)
        try:
            differences = _score_test_split(context, cache_directory, model, test)
        except PrefsmithError as error:
            log.warning("Cannot evaluate %s on the test split: %s", model, error)
            baselines.append(replace(baseline, verdict=f"{title} could not be evaluated: {error}"))
            continue
        is_trained_on = np.zeros(len(test), bool)
        if location := get_model_location(model):
            is_trained_on[list(find_trained_pairs(location, lambda: (item.pair for item in test)))] = True
        baseline = replace(baseline, benchmarks=_compare_on_benchmarks(context, model, curated_directory))
        prompts = [example.prompt for example in test]
        baselines.append(
            compare_on_common_pairs(baseline, differences, is_trained_on, curated_correct, prompts)
        )
    return baselines


def create_titles(models: Sequence[str]) -> dict[str, str]:
    """Return a unique title for each distinct model. Directories are shortened unless they collide."""
    names = {model: Path(model).name if Path(model).is_absolute() else model for model in models}
    name_counts = Counter(names.values())
    return {model: f"untouched {name if name_counts[name] == 1 else model}" for model, name in names.items()}


def compare_on_common_pairs(
    baseline: UntouchedBaseline,
    differences: NDArray[np.float32],
    is_trained_on: NDArray[np.bool_],
    curated_correct: NDArray[np.bool_],
    prompts: Sequence[str],
) -> UntouchedBaseline:
    """Return `baseline` with its results on the test pairs that it scored and was not trained on.

    Args:
        differences: Its chosen minus rejected reward for each test pair, or NaN if it has none.
    """
    is_common = np.isfinite(differences) & ~is_trained_on
    baseline = replace(
        baseline,
        pairs=int(is_common.sum()),
        trained_on=int(is_trained_on.sum()),
        unscored=int((~is_common & ~is_trained_on).sum()),
    )
    if baseline.pairs:
        prompts = list(compress(prompts, is_common))
        is_correct, curated_correct = differences[is_common] > 0, curated_correct[is_common]
        gain = estimate_paired_difference(curated_correct, is_correct, prompts)
        outcome, required_pair_count = classify_gains([gain]), None
        if outcome == "inconclusive":
            required_pair_count = estimate_required_pairs(curated_correct, [is_correct], prompts)
        baseline = replace(
            baseline,
            accuracy=estimate_accuracy(is_correct, prompts),
            curated_accuracy=estimate_accuracy(curated_correct, prompts),
            gain=gain,
            outcome=outcome,
            required_test_pairs=required_pair_count,
        )
    return replace(baseline, verdict=" ".join([_format_advice(baseline), *_list_caveats(baseline)]))


def _score_test_split(
    context: RunContext, cache_directory: Path, model: str, test: Sequence[FoldExample]
) -> NDArray[np.float32]:
    # The model has its own input format and context length, so --max-tokens does not apply.
    settings = context.job.settings
    eval_settings = EvalSettings(
        **settings.select_fields(ModelSettings, max_tokens=None), protocol=settings.protocol
    )
    model_key = resolve_cache_key(open_reward_backend(model, eval_settings), cache_directory)

    def save_differences(directory: Path) -> None:
        log.info("Testing the untouched model %s", model)
        task = RewardDifferenceTask(model_key, model, eval_settings)
        np.save(directory / DIFFERENCES_FILE, task.score_pairs([example.pair for example in test]).values)

    step = context.workspace.run_step(
        f"tests/untouched-{hash_texts([model])[:8]}",
        [model_key, fingerprint_examples(test)],
        save_differences,
    )
    return np.load(step.path / DIFFERENCES_FILE)


def _compare_on_benchmarks(
    context: RunContext, model: str, curated_directory: Path
) -> dict[str, BenchmarkGain]:
    """Evaluate `model` with only the curated model, so that its excluded rows affect no other score."""
    evaluation = context.benchmarks.evaluate_models([model, curated_directory], context.job.settings.protocol)
    if not evaluation:
        return {}
    untouched, curated = evaluation.contenders.values()
    return {
        name: BenchmarkGain(untouched.benchmarks[name].score, curated.benchmarks[name].score, gain)
        for name, gain in curated.gain.items()
    }


def _format_advice(baseline: UntouchedBaseline) -> str:
    if not baseline.gain:
        return f"No test pair is left to compare the curated model with {baseline.title}."
    comparison = f"the curated model is {format_gain(baseline.gain, 'it')}"
    if baseline.required_test_pairs:
        required_pairs = format_required_pairs(baseline.required_test_pairs, baseline.pairs)
        return f"Keep {baseline.title} for now: {comparison}. {required_pairs}"
    if baseline.outcome == "no difference":
        return f"Keep {baseline.title}: the curated model is within {EQUIVALENCE_MARGIN:g} points of it."
    return f"{'Replace' if baseline.outcome == 'helped' else 'Keep'} {baseline.title}: {comparison}."


def _list_caveats(baseline: UntouchedBaseline) -> list[str]:
    caveats = []
    exclusion_counts = {"cannot score": baseline.unscored, "was trained on": baseline.trained_on}
    if reasons := [f"{reason} {count:,}" for reason, count in exclusion_counts.items() if count]:
        test_pair_count = baseline.pairs + sum(exclusion_counts.values())
        caveats.append(
            f"Of the {test_pair_count:,} test pairs, it {' and '.join(reasons)}, "
            f"so {baseline.pairs:,} are compared."
        )
    if baseline.trained_on and baseline.is_base_model:
        caveats.append(
            "Every final model starts from it, so their test accuracies may be too high. "
            "Give --test pairs that it was not trained on."
        )
    if regressions := [name for name, result in baseline.benchmarks.items() if result.gain.high < 0]:
        caveats.append(f"The curated model is significantly worse on {', '.join(regressions)}.")
    return caveats
