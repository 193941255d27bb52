"""Batch order, learning rate schedule and validation interval."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from prefsmith.core.settings.training import TrainSettings
from prefsmith.model.network import RewardNetwork

# The best learning rate falls with the hidden size. This gives 3.5e-5 at 135M parameters and 4.9e-6 at 8B.
_LEARNING_RATE_TIMES_HIDDEN_SIZE = 0.02
_LORA_LEARNING_RATE_FACTOR = 10
# For each preset: a parameter count, the learning rate of smaller models, and that of all other models.
_PRESET_LEARNING_RATES = {
    "skywork-v1": (15e9, 2e-6, 1e-6),
    "v2-dev": (6e9, 4e-6, 1e-6),
    "v2-final": (0, 3e-6, 3e-6),
}
# Its multiples modulo 1 are a low-discrepancy sequence.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_VALIDATIONS_PER_EPOCH = 4
# Validating a pair costs about a third of training on it, so validation takes under a tenth of the time.
_MIN_TRAINING_PAIRS_PER_VALIDATION_PAIR = 3


def build_shuffled_batches(
    list_ids: Sequence[str | None], settings: TrainSettings, advantages: np.ndarray | None = None
) -> list[np.ndarray]:
    """Return the example indices of each batch, for all epochs.

    The pairs of a ranked list stay adjacent, so that each of its responses is computed once. Unpaired rows
    are stratified by their `advantages`, which are NaN for pairs.
    """
    is_group_start = [
        previous_id is None or list_id != previous_id for previous_id, list_id in pairwise([None, *list_ids])
    ]
    group_indices = np.cumsum(is_group_start) - 1
    rng = np.random.default_rng(settings.seed)
    batch_boundaries = range(settings.batch_size, len(list_ids), settings.batch_size)
    batches: list[np.ndarray] = []
    for _ in range(settings.epochs):
        group_ranks = rng.permutation(group_indices[-1] + 1)
        order = np.argsort(group_ranks[group_indices], kind="stable")
        if advantages is not None:
            is_unpaired = ~np.isnan(advantages[order])
            order[is_unpaired] = _build_stratified_order(order[is_unpaired], advantages, rng)
        batches += np.split(order, batch_boundaries)
    return batches


def _build_stratified_order(indices: np.ndarray, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Reorder `indices` so that every window has about the same distribution of `values`.

    Otherwise most of a batch's gradient would only shift all rewards towards that batch's mean rating.
    """
    quantiles = (rng.random() + _GOLDEN_RATIO * np.arange(len(indices))) % 1
    return indices[np.argsort(values[indices], kind="stable")][quantiles.argsort().argsort()]


def compute_peak_learning_rate(settings: TrainSettings, network: RewardNetwork) -> float:
    """Return `settings.learning_rate`, or else the default for the preset and the model size."""
    if settings.learning_rate:
        return settings.learning_rate
    if settings.preset:
        size_threshold, small_model_rate, large_model_rate = _PRESET_LEARNING_RATES[settings.preset]
        is_small = network.classifier.num_parameters() < size_threshold
        learning_rate = small_model_rate if is_small else large_model_rate
    else:
        learning_rate = _LEARNING_RATE_TIMES_HIDDEN_SIZE / network.head.in_features
    return learning_rate * _LORA_LEARNING_RATE_FACTOR if settings.tune == "lora" else learning_rate


def compute_learning_rate_factor(step: int, step_count: int, settings: TrainSettings) -> float:
    """Return the fraction of the peak rate at the 1-based `step`. After warm-up it matches transformers."""
    warmup_step_count = int(settings.warmup_share * step_count)
    if step <= warmup_step_count:
        return step / (warmup_step_count + 1)
    progress = (step - 1 - warmup_step_count) / (step_count - warmup_step_count)
    factors = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
    return factors[settings.schedule]


def compute_validation_interval(step_count: int, validation_pair_count: int, settings: TrainSettings) -> int:
    """Return the number of steps between two validations, which is at most one epoch."""
    steps_per_epoch = step_count // settings.epochs
    min_training_pair_count = _MIN_TRAINING_PAIRS_PER_VALIDATION_PAIR * validation_pair_count
    min_interval = math.ceil(min_training_pair_count / settings.batch_size)
    return min(steps_per_epoch, max(math.ceil(steps_per_epoch / _VALIDATIONS_PER_EPOCH), min_interval))
