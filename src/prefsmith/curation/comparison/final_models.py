"""Stage 5 of `curate`: train and export the curated model and its baselines."""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from prefsmith.core.pair import Pair
from prefsmith.core.progress import log
from prefsmith.core.settings.training import LearningSettings
from prefsmith.curation.comparison.exports import export_training_set
from prefsmith.curation.comparison.final_trainers import FinalTrainer, create_final_trainer
from prefsmith.curation.comparison.model_card import write_curation_section
from prefsmith.curation.comparison.training_sets import TrainingSet, TrainingSets
from prefsmith.curation.context import RunContext
from prefsmith.curation.decisions.stage import DecisionResult
from prefsmith.curation.examples import FoldExample, fingerprint_examples
from prefsmith.curation.inputs import PreparedInputs
from prefsmith.curation.labelling.learning_curve import save_learning_curve
from prefsmith.curation.labelling.types import CollectedLabels
from prefsmith.curation.pool.row_metadata import to_hash_array
from prefsmith.curation.pool.shard_tasks import PairSketchTask
from prefsmith.curation.results import get_model_titles
from prefsmith.data.dropped import DroppedLog
from prefsmith.data.row import Row
from prefsmith.data.text.sketches import SKETCH_VERSION, iter_pair_sketches
from prefsmith.inference.trained_pairs import save_trained_pairs
from prefsmith.model.export import export_classifier
from prefsmith.model.hardware import release_freed_memory
from prefsmith.training.debiasing import compute_source_count, create_counterfactuals
from prefsmith.training.examples import COUNTERFACTUAL_SOURCE
from prefsmith.training.run_metadata import (
    DROPPED_FILE,
    RunMetadata,
    TrainResult,
    write_metrics,
    write_run_metadata,
)
from prefsmith.training.slice_metrics import compute_slice_accuracies
from prefsmith.workspace.directory import Step

MODEL_DIRECTORIES = {
    "raw_plus_gold": "baselines/raw_plus_gold",
    "gold_only": "baselines/gold_only",
    "curated": "model",
    "curated_hard": "baselines/curated_hard",
}
# Increment when a model's directory gains a file, or the same data gives another model.
_MODEL_VERSION = 1


@dataclass(frozen=True)
class FinalModel:
    step: Step  # Its directory is the exported model, and its result the selected hyperparameters.
    data_fingerprint: str
    pool_pair_count: int


@dataclass(frozen=True)
class FinalModels:
    models: dict[str, FinalModel]  # By the names in `MODEL_TITLES`.
    training_sets: TrainingSets
    training_set_directory: Path


def train_final_models(
    context: RunContext, inputs: PreparedInputs, labels: CollectedLabels, decisions: DecisionResult
) -> FinalModels:
    """Train every model in the same way, and export the curated model's data to `training_set/`."""
    workspace, splits, signs = context.workspace, labels.splits, decisions.evidence.evidence.signs
    if not splits.verifier_sample_ids:
        save_learning_curve(workspace, splits.gold, context.trainers)
    training_sets = TrainingSets(
        context.job, inputs, splits.folds, signs, decisions.decisions, splits.verifier_sample_ids
    )
    pools = {
        "raw_plus_gold": training_sets.sample_raw(),
        "gold_only": training_sets.sample_raw(fraction=0),
        "curated": training_sets.sample_curated(),
    }
    # A further head needs no backbone pass, whereas fine-tuning would cost as much as the curated model.
    if context.job.settings.tune == "head" and training_sets.has_soft_targets:
        pools["curated_hard"] = training_sets.sample_curated_hard()
    else:
        workspace.remove_step(MODEL_DIRECTORIES["curated_hard"])
    models, trained_pairs = dict[str, FinalModel](), dict[str, tuple[TrainingSet, list[Pair]]]()
    steps_by_data: dict[str, Step] = {}
    for name, pool in pools.items():
        gold = _remove_soft_labels(splits.gold) if pool.has_hard_labels else splits.gold
        fingerprints = [pool.fingerprint, fingerprint_examples(gold)]
        if counterfactuals := _create_counterfactual_examples(context, pool, gold):
            fingerprints.append(fingerprint_examples(counterfactuals))
        trainer = create_final_trainer(context, counterfactuals)
        data_fingerprint = "".join(fingerprints)
        if equivalent := steps_by_data.get(data_fingerprint):
            build = partial(_copy_model, equivalent, workspace.path / MODEL_DIRECTORIES[name])
        else:
            build = partial(
                _train_and_export, context, trainer, name, pool, gold, bool(splits.verifier_sample_ids)
            )
        key_parts = [context.trainers.cache_key_parts, *fingerprints, [SKETCH_VERSION, _MODEL_VERSION]]
        step = steps_by_data[data_fingerprint] = workspace.run_step(MODEL_DIRECTORIES[name], key_parts, build)
        trained_pairs[name] = _select_trained_pairs(trainer, pool, gold, step.result, step.path)
        models[name] = FinalModel(step, data_fingerprint, len(trained_pairs[name][0]))
        if name in ("curated", "curated_hard"):
            has_soft_targets = training_sets.has_soft_targets and not pool.has_hard_labels
            write_curation_section(workspace, step, decisions, models[name].pool_pair_count, has_soft_targets)
    trained_pool, trained_gold = trained_pairs["curated"]
    training_set_directory = export_training_set(
        workspace,
        (row.pair for row in trained_pool.iter_rows()),
        [inputs.pool.key, trained_pool.fingerprint],
        trained_gold,
    )
    return FinalModels(models, training_sets, training_set_directory)


def copy_step(step: Step, directory: Path) -> Any:
    """Copy the files of `step` to `directory` and return its result, to build a step with the same output.

    Two final models have the same data if, for example, the pool is unlabelled.
    """
    for path in step.path.glob("[!.]*"):
        shutil.copyfile(path, directory / path.name)
    return step.result


def _copy_model(step: Step, output_directory: Path, directory: Path) -> dict[str, Any]:
    """Copy the model of `step` to `directory`, with metadata that names its `output_directory`."""
    chosen_settings = copy_step(step, directory)
    metadata = RunMetadata.from_directory(directory)
    write_run_metadata(replace(metadata, result=replace(metadata.result, output=output_directory)), directory)
    return chosen_settings


def _remove_soft_labels(examples: list[FoldExample]) -> list[FoldExample]:
    return [example.with_label(replace(example.pair, soft_label=None)) for example in examples]


def _create_counterfactual_examples(
    context: RunContext, pool: TrainingSet, gold: list[FoldExample]
) -> list[FoldExample]:
    """Return the examples of --debias, which are edits of the pairs that this model trains on."""
    if not context.debiasing_probes:
        return []
    seed, pair_count = context.job.settings.seed, len(pool) + len(gold)
    # Pairs share prompts, so the sample of different prompts is drawn from more pairs than it needs.
    rows = pool.sample_rows(8 * compute_source_count(pair_count), seed).iter_rows()
    source_pairs = [*(example.pair for example in gold), *(row.pair for row in rows)]
    pairs = create_counterfactuals(source_pairs, pair_count, context.debiasing_probes, seed)
    examples = pool.inputs.example_loader.tokenize_rows((Row("", 0, pair) for pair in pairs), lambda _: None)
    return [example.assign_fold(pool.folds) for example in examples]


def _select_trained_pairs(
    trainer: FinalTrainer,
    pool: TrainingSet,
    gold: list[FoldExample],
    chosen_settings: dict[str, Any],
    model_directory: Path,
) -> tuple[TrainingSet, list[Pair]]:
    """Return the pool and gold pairs that the model trained on: those neither held out nor dropped."""
    pool, gold_pairs = trainer.select_trained_pairs(pool, gold, chosen_settings)
    with (model_directory / DROPPED_FILE).open("rb") as file:
        dropped_ids = to_hash_array(from_json(line)["pair"]["id"] for line in file)
    return pool.exclude_pairs(dropped_ids), gold_pairs


def _train_and_export(
    context: RunContext,
    trainer: FinalTrainer,
    name: str,
    pool: TrainingSet,
    gold: list[FoldExample],
    has_verifier_sample: bool,
    directory: Path,
) -> dict[str, Any]:
    log.info("Training on %s", get_model_titles(has_verifier_sample)[name])
    release_freed_memory()
    job, model_loader, split_by = context.job, context.model_loader, context.job.settings.split_by
    with (directory / DROPPED_FILE).open("wb") as dropped_file:
        dropped_log = DroppedLog(dropped_file)
        training = trainer.train_model(pool, gold, dropped_log.add_row)
    output = training.output
    export_difference = export_classifier(
        output.classifier, model_loader, directory, [example.pair for example in gold]
    )
    trained_pool, other_pairs = _select_trained_pairs(
        trainer, pool, gold, training.chosen_settings, directory
    )
    trained_gold = [pair for pair in other_pairs if pair.source != COUNTERFACTUAL_SOURCE]
    sketches = chain(
        trained_pool.iter_sketches(PairSketchTask.from_split_by(split_by)),
        iter_pair_sketches(trained_gold, split_by),
    )
    save_trained_pairs(sketches, split_by, model_loader.name, directory)

    pair_count = len(trained_pool) + len(trained_gold)
    validation_accuracy, validation_slices = compute_slice_accuracies(
        training.validation, output.validation_differences > 0, split_by
    )
    result = TrainResult(
        read=pair_count + len(training.validation) + dropped_log.counts.total(),
        pairs=pair_count,
        validation_pairs=len(training.validation),
        dropped=dict(dropped_log.counts),
        validation_accuracy=validation_accuracy,
        validation_slices=validation_slices,
        chosen_settings=training.chosen_settings,
        train_seconds=output.seconds,
        export_difference=export_difference,
        output=context.workspace.path / MODEL_DIRECTORIES[name],
        counterfactual_pairs=len(other_pairs) - len(trained_gold),
    )
    # A model is shared without its workspace, so the settings of judges and servers are left out.
    settings = job.settings.model_dump(
        include={*LearningSettings.model_fields, "tune", "folds", "train_pairs"}
    )
    settings["epochs"] = training.epochs or job.settings.epochs
    settings["labels"] = "hard" if pool.has_hard_labels else "soft"
    gold_names = job.gold or ["verifier labels" if has_verifier_sample else "gold labels"]
    input_names = [*(job.pool if len(trained_pool) or has_verifier_sample else ()), *gold_names]
    dataset_names = [Path(name).name if Path(name).is_absolute() else name for name in input_names]
    write_metrics(output.metrics, directory)
    write_run_metadata(RunMetadata(model_loader.name, dataset_names, settings, result), directory)
    return training.chosen_settings
