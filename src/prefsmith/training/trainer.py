"""The training loop for full fine-tuning and LoRA."""

import hashlib
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any

import numpy as np
import torch
from pydantic_core import to_json

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.prefetching import prefetch_items
from prefsmith.core.progress import create_progress_bar, log
from prefsmith.core.settings.training import RESULT_INDEPENDENT_SETTINGS, TrainSettings
from prefsmith.model.hardware import (
    release_freed_memory,
    start_copy_to_cpu,
)
from prefsmith.model.network import RewardNetwork
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training.checkpoints import CheckpointManager
from prefsmith.training.distributed import DistributedContext, gather_full_tensor, is_sharded_tensor
from prefsmith.training.examples import Example
from prefsmith.training.forward_backward import (
    accumulate_gradients,
    compute_pair_rewards,
    prepare_training_batch,
)
from prefsmith.training.lora import add_adapters, merge_adapters
from prefsmith.training.memory_estimate import (
    can_keep_saved_dtype,
    estimate_activation_capacity,
)
from prefsmith.training.metrics_logger import Metrics, open_metrics_logger
from prefsmith.training.optimizers import clip_gradients, create_optimizer
from prefsmith.training.pointwise import PointwiseTargets
from prefsmith.training.schedule import (
    build_shuffled_batches,
    compute_learning_rate_factor,
    compute_peak_learning_rate,
    compute_validation_interval,
)
from prefsmith.training.validation import ValidationLabels, find_best_step


@dataclass(frozen=True)
class TrainingOutput:
    """A trained model, restored to the step with the best validation score, and its metrics."""

    classifier: Any  # On the main process: unsharded, with adapters merged.
    metrics: list[Metrics]  # One entry per step.
    best_step: int
    validation_differences: torch.Tensor  # Chosen minus rejected reward, or an unpaired row's reward.
    seconds: float
    target_rewards: torch.Tensor = field(default_factory=lambda: torch.empty(0, 2))


def get_run_directory(
    root_directory: Path, model_loader: PretrainedModelLoader, data_fingerprint: str, settings: TrainSettings
) -> Path:
    """Return the run's checkpoint directory, whose name is a hash of the model, the data and `settings`."""
    # The fingerprint covers `reasoning`.
    relevant_settings = settings.model_dump(exclude=RESULT_INDEPENDENT_SETTINGS | {"reasoning"})
    run_key = to_json([model_loader.fingerprint, data_fingerprint, relevant_settings])
    return root_directory / hashlib.sha256(run_key).hexdigest()[:16]


def train_backbone(
    model_loader: PretrainedModelLoader,
    examples: Sequence[Example],
    validation_examples: Sequence[Example],
    settings: TrainSettings,
    run_directory: Path,
    distributed: DistributedContext,
    log_directory: Path | None = None,
    target_examples: Sequence[Example] = (),
    pointwise: PointwiseTargets | None = None,
    intercept_examples: Sequence[Example] = (),
) -> TrainingOutput:
    """Train on `examples`, and keep the weights that are most accurate on `validation_examples`.

    Args:
        run_directory: Holds the checkpoints. Training resumes from the latest one.
        log_directory: Holds the TensorBoard or W&B logs. The default is `run_directory`.
        target_examples: Examples to score with the kept weights, as `target_rewards`.
        pointwise: The targets of the unpaired rows in `examples` and `validation_examples`.
        intercept_examples: A sample of the unpaired rows, on which the intercept of `pointwise` is fitted.

    Raises:
        PrefsmithError: Memory runs out, the loss is not finite, or a checkpoint cannot be saved or loaded.
    """
    release_freed_memory()
    shard_modules = distributed.shard_modules if settings.shard and distributed.world_size > 1 else None
    network = RewardNetwork(_load_trainable_classifier(model_loader, settings), settings, shard_modules)
    start_time = perf_counter()
    parameters = {
        name: parameter
        for name, parameter in network.classifier.named_parameters()
        if parameter.requires_grad
    }
    sharded_parameters = [parameter for parameter in parameters.values() if is_sharded_tensor(parameter)]
    replicated_parameters = [
        parameter for parameter in parameters.values() if not is_sharded_tensor(parameter)
    ]
    parameter_groups = [sharded_parameters, replicated_parameters]
    optimizer = create_optimizer(parameter_groups, settings)
    if network.device.type == "cuda":
        network.backbone.limit_activation_memory(
            estimate_activation_capacity(network, settings, distributed.world_size)
        )

    # Interning keeps one string per list instead of one per pair.
    list_ids = [(list_id := example.pair.list_id) and sys.intern(list_id) for example in examples]
    list_sizes = Counter[str | None](filter(None, list_ids))
    advantages = None
    if pointwise:
        advantages = np.fromiter((pointwise.get_advantage(example.pair) for example in examples), float)
    batches = build_shuffled_batches(list_ids, settings, advantages)
    step_count = len(batches)
    peak_learning_rate = compute_peak_learning_rate(settings, network)
    validation_interval = compute_validation_interval(step_count, len(validation_examples), settings)

    if pointwise and intercept_examples:
        # The intercept depends only on the initial weights, so a resumed run computes the same value.
        rewards = _compute_reward_differences(network, intercept_examples, distributed)
        pointwise = pointwise.fit_intercept((example.pair for example in intercept_examples), rewards)
    validation_labels = ValidationLabels.from_pairs(
        (example.pair for example in validation_examples), pointwise
    )

    checkpoint_manager = CheckpointManager(run_directory, distributed, parameters, optimizer)
    metrics = checkpoint_manager.load_latest()
    resumed_step = len(metrics)
    if resumed_step:
        log.info("Resuming after update %d of %d, from %s", resumed_step, step_count, run_directory)
    validation_differences_by_step: dict[int, torch.Tensor] = {}
    last_checkpoint_time = monotonic()

    metrics_logger = open_metrics_logger(
        run_directory / "metrics.jsonl",
        metrics,
        settings.report_to,
        log_directory,
        settings.model_dump(mode="json"),
    )
    batch_sizes = [len(batch) for batch in batches]
    training_batches = (
        prepare_training_batch(
            network, [examples[index] for index in batch], settings, distributed, list_sizes, pointwise
        )
        for batch in batches[resumed_step:]
    )
    with (
        closing(prefetch_items(training_batches, 1)) as prefetched_batches,
        metrics_logger if distributed.is_main_process else nullcontext(lambda _: None) as log_metrics,
        create_progress_bar(
            "Training", sum(batch_sizes), initial_count=sum(batch_sizes[:resumed_step])
        ) as progress_bar,
    ):

        def record_step(step_metrics: Metrics) -> None:
            metrics.append(step_metrics)
            log_metrics(step_metrics)
            recent_loss = np.mean([entry["loss"] for entry in metrics[-20:]])
            progress_bar.set_postfix_str(f"loss {recent_loss:.3f}", refresh=False)
            progress_bar.update(batch_sizes[step_metrics["step"] - 1])

        wait_for_previous_metrics: Callable[[], Metrics] | None = None
        for step, batch in enumerate(prefetched_batches, resumed_step + 1):
            local_totals = accumulate_gradients(network, batch, settings, distributed)
            distributed.average_gradients(replicated_parameters)
            gradient_norm = clip_gradients(parameter_groups)
            learning_rate = peak_learning_rate * compute_learning_rate_factor(step, step_count, settings)
            wait_for_metrics = _request_metrics(step, local_totals, gradient_norm, learning_rate, distributed)
            # Metrics are read one step late, while a GPU has this step's passes in its queue.
            if wait_for_previous_metrics:
                record_step(wait_for_previous_metrics())
            wait_for_previous_metrics = wait_for_metrics

            is_checkpoint_due = monotonic() - last_checkpoint_time >= 60 * settings.checkpoint_minutes
            if metrics and distributed.all_gather_objects(is_checkpoint_due)[0]:
                # The previous step's weights are saved only after they have produced a finite loss.
                wait_for_metrics()
                checkpoint_manager.save_latest(metrics, find_best_step(metrics))
                last_checkpoint_time = monotonic()

            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()

            if validation_examples and (step % validation_interval == 0 or step == step_count):
                step_metrics = wait_for_metrics()
                differences = _compute_reward_differences(network, validation_examples, distributed)
                step_metrics |= validation_labels.compute_metrics(differences)
                if find_best_step([*metrics, step_metrics]) == step:
                    validation_differences_by_step[step] = differences
                    if step < step_count:
                        checkpoint_manager.save_best(step, find_best_step(metrics))
                record_step(step_metrics)
                wait_for_previous_metrics = None
        if wait_for_previous_metrics:
            record_step(wait_for_previous_metrics())

    best_step = find_best_step(metrics) or step_count
    if best_step < step_count:
        checkpoint_manager.load_best(best_step)
    validation_differences = validation_differences_by_step.get(best_step)
    if validation_differences is None:
        validation_differences = _compute_reward_differences(network, validation_examples, distributed)
    elapsed_seconds = perf_counter() - start_time
    # Score before gathering the shards, because the full model may not fit on one device.
    target_rewards = compute_pair_rewards(network, target_examples, distributed)
    return TrainingOutput(
        classifier=_finalize_classifier(network, parameters, model_loader, settings, distributed),
        metrics=metrics,
        best_step=best_step,
        validation_differences=validation_differences,
        seconds=elapsed_seconds,
        target_rewards=target_rewards,
    )


def _request_metrics(
    step: int,
    local_totals: torch.Tensor,
    gradient_norm: torch.Tensor,
    learning_rate: float,
    distributed: DistributedContext,
) -> Callable[[], Metrics]:
    """Return a function that waits for the metrics of `step`, and raises if they are not finite.

    Every rank must call that function at the same point.
    """
    wait_for_totals, wait_for_norm = start_copy_to_cpu(local_totals), start_copy_to_cpu(gradient_norm)

    @cache
    def wait_for_metrics() -> Metrics:
        rank_totals = distributed.all_gather_objects(wait_for_totals().tolist())
        loss, accuracy = torch.tensor(rank_totals).sum(0).tolist()
        norm = float(wait_for_norm())
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise PrefsmithError(f"The loss is not finite at step {step}. Lower --learning-rate.")
        return {
            "step": step,
            "loss": loss,
            **({} if math.isnan(accuracy) else {"accuracy": accuracy}),
            "learning_rate": learning_rate,
            "gradient_norm": norm,
        }

    return wait_for_metrics


def _load_trainable_classifier(model_loader: PretrainedModelLoader, settings: TrainSettings) -> Any:
    load_dtype = "auto" if can_keep_saved_dtype(settings.tune, settings) else torch.float32
    classifier = model_loader.load_classifier(load_dtype, settings.seed)
    if settings.tune == "lora":
        add_adapters(classifier, settings.lora_rank, settings.seed)
    return classifier


def _finalize_classifier(
    network: RewardNetwork,
    parameters: dict[str, Any],
    model_loader: PretrainedModelLoader,
    settings: TrainSettings,
    distributed: DistributedContext,
) -> Any:
    """Gather shards and merge adapters on the main process. Every rank must call this."""
    classifier = network.classifier
    if network.is_sharded:
        classifier = (
            _load_trainable_classifier(model_loader, settings) if distributed.is_main_process else None
        )
        for name, parameter in parameters.items():
            full_tensor = gather_full_tensor(parameter.detach())
            if classifier is not None:
                classifier.get_parameter(name).data.copy_(full_tensor)
    if distributed.is_main_process:
        if settings.tune == "lora":
            merge_adapters(classifier.cpu())
        classifier.config.tuned_in = str(network.dtype).removeprefix("torch.")
    return classifier


def _compute_reward_differences(
    network: RewardNetwork, examples: Sequence[Example], distributed: DistributedContext
) -> torch.Tensor:
    chosen, rejected = compute_pair_rewards(network, examples, distributed).T
    return chosen - rejected
