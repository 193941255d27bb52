"""The `train` command: reads pairs and unpaired feedback, trains a reward model and exports it."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import (
    StrPath,
    acquire_exclusive_lock,
    check_no_input_overwritten,
    check_output_ownership,
    write_path_atomically,
)
from prefsmith.core.pair import Pair
from prefsmith.core.progress import log
from prefsmith.core.settings.training import TrainSettings
from prefsmith.data.dropped import DroppedLog
from prefsmith.data.readers.discovery import Inputs
from prefsmith.data.readers.table import Table
from prefsmith.data.reading import Reader
from prefsmith.data.text.clustering import split_by_prompt
from prefsmith.data.text.sketches import iter_pair_sketches
from prefsmith.data.usable_fraction import check_usable_fraction
from prefsmith.data.votes import iter_merged_rows
from prefsmith.evaluation.training_benchmarks import TrainingBenchmarks
from prefsmith.inference.trained_pairs import save_trained_pairs
from prefsmith.model.export import export_classifier
from prefsmith.model.network import RewardNetwork
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training.checkpoints import remove_run_directory
from prefsmith.training.debiasing import create_counterfactuals, load_debiasing_probes
from prefsmith.training.distributed import DistributedContext
from prefsmith.training.example_store import StoredExamples
from prefsmith.training.examples import Example, to_examples, tokenize_pairs
from prefsmith.training.forward_backward import compute_pair_rewards
from prefsmith.training.head_trainer import train_head
from prefsmith.training.memory_estimate import check_training_memory
from prefsmith.training.pointwise import PointwiseTargets
from prefsmith.training.run_metadata import (
    DROPPED_FILE,
    MANIFEST_FILE,
    RunMetadata,
    TrainResult,
    write_metrics,
    write_run_metadata,
)
from prefsmith.training.slice_metrics import compute_slice_accuracies, compute_slice_aucs
from prefsmith.training.trainer import TrainingOutput, get_run_directory, train_backbone
from prefsmith.training.unpaired_checks import check_unpaired_training_set, drop_single_class

# The export is verified on the shortest of this many pairs.
_VERIFICATION_CANDIDATE_COUNT = 64
_INTERCEPT_SAMPLE_SIZE = 256


def train(data: Inputs, model: StrPath, output: StrPath, **settings: Any) -> TrainResult:
    """Train a reward model and export it as a transformers sequence classifier.

    An interrupted run resumes from its last checkpoint. Under torchrun, every process must call this.

    Args:
        data: Preference pairs, unpaired feedback or both: paths, Hub dataset ids, or rows in memory.
        model: The base model's directory or Hub id.
        output: The directory to export to. It must be new, empty, or the output of an earlier `train`.
        **settings: Fields of `prefsmith.settings.TrainSettings`.

    Returns:
        Row counts, validation accuracy or AUC, and benchmark results.

    Raises:
        PrefsmithError: A setting is invalid, the data or the model cannot be read, too few rows are usable,
            all have one rating, `output` contains other files, the job does not fit in memory, the loss is
            not finite, or the export fails verification.
    """
    train_settings = TrainSettings.from_values(settings)
    reader = Reader(data, train_settings, unpaired=True).reject_decision_rows().check_mapping()
    output = Path(output).expanduser()
    reference_reader = None
    input_paths = list(reader.paths)
    if train_settings.normalize_to:
        reference_reader = Reader(train_settings.normalize_to, train_settings, unpaired=True)
        input_paths += reference_reader.paths
    check_no_input_overwritten([*input_paths, Path(model).expanduser()], output)
    check_no_input_overwritten(filter(None, [train_settings.cache]), output)
    _check_output_replaceable(output)
    debiasing_probes = load_debiasing_probes(train_settings)
    model_loader = PretrainedModelLoader(model, train_settings)
    benchmarks = TrainingBenchmarks(train_settings, _get_sibling_path(output, "eval"))
    check_no_input_overwritten(benchmarks.paths, output)

    with ExitStack() as stack:
        distributed = stack.enter_context(DistributedContext.initialize_process_group(train_settings.device))
        if distributed.world_size > 1 and train_settings.tune == "head":
            raise PrefsmithError("--tune head runs in one process. Start it without torchrun.")
        train_settings.warn_if_shard_ineffective(distributed.world_size)
        check_training_memory(model_loader, train_settings, distributed.world_size)
        output.parent.mkdir(parents=True, exist_ok=True)
        if distributed.is_main_process:
            staging_directory = stack.enter_context(write_path_atomically(output))
            staging_directory.mkdir()
        else:
            staging_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        scratch_directory = staging_directory.parent

        def store_examples(row_reader: Reader, dropped_file_name: str) -> tuple[StoredExamples, DroppedLog]:
            with (staging_directory / dropped_file_name).open("wb") as dropped_file:
                dropped_log = DroppedLog(dropped_file)
                rows = iter_merged_rows(row_reader, dropped_log.add_row, scratch_directory)
                if row_reader is reader:
                    rows = benchmarks.drop_contaminated_rows(rows, dropped_log.add_row)
                stored_examples = StoredExamples.from_examples(
                    to_examples(rows, model_loader.renderer, dropped_log.add_row),
                    stack.enter_context(tempfile.TemporaryFile(dir=scratch_directory)),
                )
                if row_reader is reader:
                    stored_examples = drop_single_class(stored_examples, dropped_log.add_row)
            if not stored_examples:
                raise dropped_log.build_empty_result_error()
            check_usable_fraction(
                len(stored_examples), dropped_log.counts, train_settings, dropped_log.first_rows
            )
            return stored_examples, dropped_log

        start_time = perf_counter()
        examples, dropped_log = store_examples(reader, DROPPED_FILE)
        if dropped_log.counts:
            log.warning(
                "%s The dropped pairs are listed in %s.", dropped_log.first_row, output / DROPPED_FILE
            )
        validation_mask = _build_validation_mask(examples, train_settings)
        training_examples = examples.select_rows(~validation_mask)
        validation_examples = examples.select_rows(validation_mask)
        pointwise = None
        if unpaired_examples := examples.select_rows(examples.unpaired_mask):
            check_unpaired_training_set(training_examples, train_settings)
            pointwise = PointwiseTargets.from_pairs(example.pair for example in unpaired_examples)
        counterfactuals = create_counterfactuals(
            _iter_debiasing_sources(training_examples, pointwise),
            len(training_examples),
            debiasing_probes,
            train_settings.seed,
        )
        all_examples = examples.add_examples(tokenize_pairs(counterfactuals, model_loader.renderer))
        counterfactual_count = len(all_examples) - len(examples)
        validation_mask = np.pad(validation_mask, (0, counterfactual_count))
        preparation_seconds = perf_counter() - start_time
        reference_examples = examples[:0]
        if reference_reader:
            reference_examples, _ = store_examples(reference_reader, "reference.dropped.jsonl")

        run_directory = None
        if train_settings.tune == "head":
            training_output, chosen_settings = train_head(
                model_loader, all_examples, validation_mask, train_settings, scratch_directory, pointwise
            )
        else:
            run_directory = get_run_directory(
                _get_sibling_path(output, "checkpoints"),
                model_loader,
                all_examples.fingerprint,
                train_settings,
            )
            lock = acquire_exclusive_lock(
                run_directory / ".lock", f"An identical training run is already using {run_directory}"
            )
            with lock if distributed.is_main_process else nullcontext():
                training_output = train_backbone(
                    model_loader,
                    all_examples.select_rows(~validation_mask),
                    validation_examples,
                    train_settings,
                    run_directory,
                    distributed,
                    log_directory=_get_sibling_path(output, "logs"),
                    target_examples=reference_examples,
                    pointwise=pointwise,
                    intercept_examples=examples.sample_unpaired(_INTERCEPT_SAMPLE_SIZE, train_settings.seed),
                )
            chosen_settings = {
                "updates": len(training_output.metrics),
                "kept_update": training_output.best_step,
            }

        result = None
        if distributed.is_main_process:
            if reference_examples:
                _set_reward_statistics(training_output, reference_examples, train_settings)
            is_unpaired = validation_examples.unpaired_mask
            differences = training_output.validation_differences.numpy()
            validation_accuracy, validation_slices = compute_slice_accuracies(
                validation_examples.select_rows(~is_unpaired),
                differences[~is_unpaired] > 0,
                train_settings.split_by,
            )
            validation_auc, validation_auc_slices = compute_slice_aucs(
                validation_examples.select_rows(is_unpaired),
                differences[is_unpaired],
                train_settings.split_by,
            )
            if is_unpaired.any() and not validation_auc and not validation_accuracy:
                log.warning(
                    "All validation rows have one rating, so they have no AUC. Raise --validation-share."
                )
            verification_pairs = [example.pair for example in examples[:_VERIFICATION_CANDIDATE_COUNT]]
            export_difference = export_classifier(
                training_output.classifier, model_loader, staging_directory, verification_pairs
            )
            result = TrainResult(
                read=len(examples) + dropped_log.counts.total(),
                pairs=int((~training_examples.unpaired_mask).sum()),
                validation_pairs=int((~is_unpaired).sum()),
                dropped=dict(dropped_log.counts),
                validation_accuracy=validation_accuracy,
                validation_slices=validation_slices,
                chosen_settings=chosen_settings,
                train_seconds=preparation_seconds + training_output.seconds,
                export_difference=export_difference,
                output=output,
                counterfactual_pairs=counterfactual_count,
                unpaired_rows=int(training_examples.unpaired_mask.sum()),
                validation_unpaired_rows=int(is_unpaired.sum()),
                validation_auc=validation_auc,
                validation_auc_slices=validation_auc_slices,
            )
            training_pairs = (example.pair for example in training_examples)
            sketches = iter_pair_sketches(training_pairs, train_settings.split_by)
            save_trained_pairs(sketches, train_settings.split_by, model_loader.name, staging_directory)
            write_metrics(training_output.metrics, staging_directory)
            dataset_names = [_get_dataset_name(table) for table in reader.tables]
            metadata = RunMetadata(model_loader.name, dataset_names, train_settings.model_dump(), result)
            write_run_metadata(metadata, staging_directory)
            _check_output_replaceable(output)
        result = distributed.all_gather_objects(result)[0]

    if run_directory and distributed.is_main_process:
        remove_run_directory(run_directory)
    # Benchmarks run after the model has been moved to `output`, so that a failure cannot lose it.
    if distributed.is_main_process and (eval_result := benchmarks.evaluate_models([output])):
        return replace(result, benchmarks=eval_result.benchmarks, benchmark_report=eval_result.report)
    return result


def _get_dataset_name(table: Table) -> str:
    """Return a name for the model card, without local directories. `hf:` can precede a local path too."""
    is_local = table.path or Path(table.name).is_absolute()
    return Path(table.path or table.name).name if is_local else table.name


def _get_sibling_path(output_directory: Path, suffix: str) -> Path:
    return Path(f"{output_directory.resolve()}.{suffix}")


def _build_validation_mask(examples: Sequence[Example], settings: TrainSettings) -> np.ndarray:
    pairs = (example.pair for example in examples)
    mask = np.array(split_by_prompt(pairs, settings.validation_share, settings.split_by, settings.seed))
    if settings.validation_share and not mask.any():
        log.warning("The validation set is empty, because all pairs have one prompt. Try --split-by history.")
    return mask


def _iter_debiasing_sources(
    examples: Sequence[Example], pointwise: PointwiseTargets | None
) -> Iterator[Pair]:
    """Yield the pairs, and each unpaired response that is rated above its baseline as both sides of a pair.

    A counterfactual prefers a response to an edit without its content, which is wrong for a bad response.
    """
    for example in examples:
        if not example.is_unpaired:
            yield example.pair
        elif pointwise and pointwise.get_advantage(example.pair) > 0:
            yield replace(example.pair, rejected=example.pair.chosen, status=None, soft_label=None)


def _set_reward_statistics(
    training_output: TrainingOutput, reference_examples: StoredExamples, settings: TrainSettings
) -> None:
    """Store the reference rewards' mean and std in the config. A transformers head has no bias to shift."""
    rewards = training_output.target_rewards
    if not len(rewards):
        network = RewardNetwork(training_output.classifier, settings)
        rewards = compute_pair_rewards(network, reference_examples, DistributedContext())
    if (is_unpaired := torch.from_numpy(reference_examples.unpaired_mask)).any():
        rewards = torch.cat([rewards[:, 0], rewards[~is_unpaired, 1]])
    config = training_output.classifier.config
    config.mean = float(rewards.mean())
    config.std = float(rewards.std().clamp_min(1e-6))


def _check_output_replaceable(output_directory: Path) -> None:
    """Raise if `output_directory` has a file that the manifest of an earlier `train` does not list."""
    try:
        owned_file_names = set(json.loads((output_directory / MANIFEST_FILE).read_bytes())["files"])
    except OSError, ValueError, KeyError, TypeError:
        owned_file_names = set()
    check_output_ownership(output_directory, lambda path: path.name in owned_file_names)
