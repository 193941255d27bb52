"""Stage 6 of `curate`: evaluate the exported models on the test split and on the tracked benchmarks."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from prefsmith.core.progress import create_progress_bar
from prefsmith.core.settings.training import CurateSettings
from prefsmith.curation.comparison.ablation import run_ablations
from prefsmith.curation.comparison.exports import export_test_split
from prefsmith.curation.comparison.final_models import FinalModels, copy_step
from prefsmith.curation.comparison.probes import probe_models
from prefsmith.curation.comparison.untouched_models import compare_untouched_models
from prefsmith.curation.comparison.verdict import compare_models
from prefsmith.curation.context import RunContext
from prefsmith.curation.decisions.stage import DecisionResult
from prefsmith.curation.examples import FoldExample, fingerprint_examples
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.labelling.types import CollectedLabels
from prefsmith.curation.results import Ablations, Comparison, get_model_titles
from prefsmith.curation.trainers import DIFFERENCES_FILE
from prefsmith.evaluation.probing.measurement import ProbeStats
from prefsmith.evaluation.results import ModelEvaluation
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.model.scorer import Scorer
from prefsmith.workspace.directory import Step


@dataclass(frozen=True)
class TestMetrics:
    comparison: Comparison
    is_correct: dict[str, NDArray[np.bool_]]  # By model name, for each test pair.
    benchmarks: dict[str, ModelEvaluation]  # By model name.
    probes: dict[str, dict[str, ProbeStats]]  # By model name.
    ablations: Ablations | None
    test_split_path: Path


def evaluate_models(
    context: RunContext,
    inputs: PreparedInputs,
    labels: CollectedLabels,
    decisions: DecisionResult,
    models: FinalModels,
) -> TestMetrics:
    """Reload and score each exported model, run the ablations if requested, and export `test.parquet`."""
    test, is_correct = labels.splits.test, {}
    steps_by_data: dict[str, Step] = {}
    for name, model in models.models.items():
        if equivalent := steps_by_data.get(model.data_fingerprint):
            build = partial(copy_step, equivalent)
        else:
            build = partial(_score_test_split, context.job.settings, name, model.step.path, test)
        key_parts = [model.step.key, fingerprint_examples(test)]
        step = context.workspace.run_step(f"tests/{name}", key_parts, build)
        steps_by_data[model.data_fingerprint] = step
        is_correct[name] = np.load(step.path / DIFFERENCES_FILE) > 0
    test_split_path = export_test_split(context.workspace, context.job, [example.pair for example in test])
    untouched = compare_untouched_models(
        context, inputs.shard_cache.directory, test, is_correct["curated"], models.models["curated"].step.path
    )
    # This evaluation is the last, so that `eval/report.html` describes the final models.
    evaluation = context.benchmarks.evaluate_models([model.step.path for model in models.models.values()])
    benchmarks = dict(zip(models.models, evaluation.contenders.values(), strict=True)) if evaluation else {}
    ablations = None
    if context.job.settings.ablate:
        ablations = run_ablations(context, inputs, labels, decisions.evidence, models.training_sets)
    data_fingerprints = {name: model.data_fingerprint for name, model in models.models.items()}
    return TestMetrics(
        comparison=compare_models(
            is_correct,
            [example.prompt for example in test],
            untouched,
            data_fingerprints,
            get_model_titles(bool(labels.splits.verifier_sample_ids)),
        ),
        is_correct=is_correct,
        benchmarks=benchmarks,
        probes=probe_models(context, models.models, test),
        ablations=ablations,
        test_split_path=test_split_path,
    )


def _score_test_split(
    settings: CurateSettings, name: str, model_directory: Path, test: list[FoldExample], directory: Path
) -> None:
    scorer = Scorer.from_pretrained(PretrainedModelLoader(model_directory, settings), settings)
    with create_progress_bar(f"Testing {name}", len(test)) as bar:
        differences = scorer.compute_reward_differences([example.tokens for example in test], bar.update)
    np.save(directory / DIFFERENCES_FILE, differences)
