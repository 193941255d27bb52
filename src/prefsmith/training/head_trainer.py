"""Trains a linear head on frozen features, and builds a sequence classifier from it."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from prefsmith.core.settings.training import TrainSettings
from prefsmith.model.export import truncate_layers
from prefsmith.model.pretrained import PretrainedModelLoader, get_head
from prefsmith.training.debiasing import get_penalty_prior_scale
from prefsmith.training.example_store import StoredExamples
from prefsmith.training.examples import get_pair_targets, get_pair_weights
from prefsmith.training.feature_cache import BACKBONE_SEED, FeatureCache
from prefsmith.training.feature_store import FeatureMatrix, StoredFeatures
from prefsmith.training.linear_head import (
    HeadHyperparameters,
    ValidationSplit,
    fit_head,
    list_rescaled_values,
    select_hyperparameters,
)
from prefsmith.training.pointwise import PointwiseTargets
from prefsmith.training.trainer import TrainingOutput
from prefsmith.training.validation import ValidationLabels

# Selecting a head's depth needs every view of this many training pairs in memory.
MAX_SELECTION_PAIRS = 20_000
_PENALTY_WITHOUT_VALIDATION = 1.0
_MEAN_SAMPLE_SIZE = 4096


@dataclass(frozen=True)
class Head:
    weights: torch.Tensor  # [hidden]
    depth: int | None  # The number of layers below the head. None means all layers.

    @classmethod
    def from_exported_model(
        cls, model_loader: PretrainedModelLoader, chosen_settings: dict[str, Any]
    ) -> Head:
        """The inverse of `build_classifier`, given the `chosen_settings` of the model's training."""
        weights = get_head(model_loader.load_classifier(torch.float32, BACKBONE_SEED)).weight.detach()[0]
        return cls(weights.clone(), None if chosen_settings["layers"] == "all" else chosen_settings["layers"])


def build_classifier(head: Head, model_loader: PretrainedModelLoader) -> Any:
    """Return the base model in float32, truncated to `head.depth`, with `head` as its output layer."""
    classifier = model_loader.load_classifier(torch.float32, BACKBONE_SEED)
    if head.depth is not None:
        truncate_layers(classifier, head.depth)
    output_layer = get_head(classifier)
    output_layer.weight.data.copy_(head.weights)
    if output_layer.bias is not None:
        output_layer.bias.data.zero_()
    return classifier


def train_head(
    model_loader: PretrainedModelLoader,
    examples: StoredExamples,
    validation_mask: np.ndarray,
    settings: TrainSettings,
    scratch_directory: Path,
    pointwise: PointwiseTargets | None = None,
) -> tuple[TrainingOutput, dict[str, Any]]:
    """Return the trained classifier, and the hyperparameters selected on the pairs in `validation_mask`.

    The depth is selected on a sample. If that omits pairs, the penalty is selected again on all of them.
    The features of unpaired rows, whose targets are in `pointwise`, are centred, since the head has no bias.
    """
    feature_cache = FeatureCache(model_loader, settings, settings.cache or scratch_directory)
    start_time = perf_counter()
    is_validation = torch.from_numpy(validation_mask)
    is_sampled = _sample_for_selection(validation_mask, settings.seed)
    features = feature_cache.get_features([examples[index] for index in np.flatnonzero(is_sampled).tolist()])
    prior = features.prior_weights
    is_unpaired = torch.from_numpy(examples.unpaired_mask)
    feature_means = torch.zeros(features.differences.shape[1:])
    if pointwise:
        sample = examples.sample_unpaired(_MEAN_SAMPLE_SIZE, settings.seed)
        sample_features = feature_cache.get_features(sample).differences
        feature_means = sample_features.mean(0)
        features.differences[is_unpaired[is_sampled]] -= feature_means
        if prior is not None:
            prior_rewards = (sample_features - feature_means)[:, features.exportable_view_indices[0]] @ prior
            pointwise = pointwise.fit_intercept((example.pair for example in sample), prior_rewards)
    views = [features.differences[:, view_index] for view_index in features.exportable_view_indices]
    targets = get_pair_targets((example.pair for example in examples), settings, pointwise)
    validation_pairs = (
        example.pair for example in examples.select_rows((is_validation & is_sampled).numpy())
    )
    labels = ValidationLabels.from_pairs(validation_pairs, pointwise)
    select_on_validation = partial(
        select_hyperparameters,
        validation_targets=(labels.margins, labels.soft_labels),
        penalty_prior_scale=get_penalty_prior_scale(settings),
    )
    weights = get_pair_weights(example.pair for example in examples) * ~is_validation
    selected = HeadHyperparameters(len(views) // 2, 0, _PENALTY_WITHOUT_VALIDATION, scale=1.0, loss=math.nan)
    if is_validation.any():
        split = ValidationSplit(weights[is_sampled], is_validation[is_sampled])
        selected = select_on_validation(
            views, targets[is_sampled], [[split]], prior, features.depth_fractions
        )
    view_index = features.exportable_view_indices[selected.view_index]
    with ExitStack() as stack:
        view: FeatureMatrix = views[selected.view_index]
        if not is_sampled.all():
            batches = _iter_centred_batches(
                feature_cache.iter_view_batches(examples, view_index), is_unpaired, feature_means[view_index]
            )
            view = stack.enter_context(StoredFeatures.from_batches(batches, scratch_directory))
            if is_validation.any():
                sample_fraction = float(is_sampled[~is_validation].float().mean())
                penalties = list_rescaled_values(selected.penalty, sample_fraction)
                split = ValidationSplit(weights, is_validation & is_sampled)
                selected = select_on_validation([view], targets, [[split]], prior, penalties=penalties)
        head_weights = selected.scale * fit_head(view, targets, weights, selected.penalty, prior)
        validation_differences = (view @ head_weights)[is_validation]
    head = Head(head_weights, features.exit_depths[view_index])
    elapsed_seconds = perf_counter() - start_time
    training_output = TrainingOutput(
        classifier=build_classifier(head, model_loader),
        metrics=[],
        best_step=0,
        validation_differences=validation_differences,
        seconds=elapsed_seconds,
    )
    return training_output, {"layers": head.depth or "all", "penalty": selected.penalty}


def _iter_centred_batches(
    batches: Iterator[torch.Tensor], is_unpaired: torch.Tensor, mean: torch.Tensor
) -> Iterator[torch.Tensor]:
    """Subtract `mean` in place from the rows of `batches` for which `is_unpaired` is true."""
    start = 0
    for batch in batches:
        batch[is_unpaired[start : start + len(batch)]] -= mean
        start += len(batch)
        yield batch


def _sample_for_selection(validation_mask: np.ndarray, seed: int) -> torch.Tensor:
    """Return a mask of up to `MAX_SELECTION_PAIRS` training pairs and a quarter as many validation pairs."""
    rng = np.random.default_rng(seed)
    is_sampled = np.zeros(len(validation_mask), bool)
    for mask, count in ((~validation_mask, MAX_SELECTION_PAIRS), (validation_mask, MAX_SELECTION_PAIRS // 4)):
        is_sampled[rng.permutation(np.flatnonzero(mask))[:count]] = True
    return torch.from_numpy(is_sampled)
