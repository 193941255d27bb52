"""The two trainers of `curate`: linear heads on frozen features, and fine-tuning.

Both select hyperparameters and checkpoints on held-out gold pairs. `comparison/final_trainers.py` applies
them to training sets that do not fit in memory.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from prefsmith.core.files import create_temporary_directory
from prefsmith.core.settings.training import CurateSettings, LearningSettings, TrainSettings, Tune
from prefsmith.curation.examples import FoldExample, fingerprint_examples
from prefsmith.curation.head_fitting import GOLD_WEIGHTS, FittedHead, HeadLabels, fit_cross_validated_head
from prefsmith.curation.job import Job
from prefsmith.model.export import export_classifier
from prefsmith.model.pretrained import PretrainedModelLoader
from prefsmith.training.checkpoints import remove_run_directory
from prefsmith.training.distributed import DistributedContext
from prefsmith.training.example_store import StoredExamples
from prefsmith.training.examples import Example
from prefsmith.training.feature_cache import FeatureCache, Features
from prefsmith.training.head_trainer import Head
from prefsmith.training.trainer import TrainingOutput, get_run_directory, train_backbone

HEAD_FILE = "head.npy"
# The chosen minus rejected rewards that a step predicted.
DIFFERENCES_FILE = "gaps.npy"

_FILTER_EXIT_FRACTION = 0.4  # A position in the list of exit depths, at 60% of the layers.
# One epoch over gold alone has few updates, and an undertrained baseline would inflate the gain.
MIN_UPDATE_COUNT = 100
_MAX_EXTRA_EPOCHS = 4


class Trainer(Protocol):
    def save_filter(
        self, pool: Sequence[FoldExample], gold: Sequence[FoldExample], learns_gold: bool, directory: Path
    ) -> None:
        """Train a filter model on `pool` and save it in `directory`.

        It also trains on `gold` if `learns_gold` is true or `pool` is empty.
        """

    def predict_for_round(
        self, silver: Sequence[FoldExample], gold: Sequence[FoldExample], targets: Sequence[FoldExample]
    ) -> torch.Tensor:
        """Train on `silver` and `gold`, and return the reward differences of `targets`."""

    def predict_with_final_model(
        self, pool: Sequence[FoldExample], gold: Sequence[FoldExample], targets: Sequence[FoldExample]
    ) -> torch.Tensor:
        """Train as for a final model, on examples in memory. Return the reward differences of `targets`."""


class Trainers:
    """The trainers for --tune (`final`) and --filter-tune (`filters`).

    Rounds always select pairs by the features of `heads`.
    """

    def __init__(
        self,
        workspace_directory: Path,
        job: Job,
        model_loader: PretrainedModelLoader,
        distributed: DistributedContext,
    ) -> None:
        settings = job.settings
        self.cache_key_parts = {"model": model_loader.fingerprint, "settings": job.get_learning_settings()}
        self.token_limit = model_loader.renderer.max_tokens
        self.heads = HeadTrainer(model_loader, settings, settings.cache or workspace_directory / "features")

        def create_trainer(tune: Tune | None) -> Trainer:
            if tune in (None, "head"):
                return self.heads
            return FineTuningTrainer(
                model_loader,
                settings.model_copy(update={"tune": tune}),
                workspace_directory / "checkpoints",
                distributed,
            )

        self.final, self.filters = create_trainer(settings.tune), create_trainer(job.filter_tune)


def select_filter_views(exits: Sequence[int | None]) -> list[int]:
    """Return one intermediate exit and the mean-pooled view, which only an unexported model can use."""
    return [int(_FILTER_EXIT_FRACTION * len(exits)), -1]


class HeadTrainer:
    """Fits linear heads on the frozen backbone's features, which it keeps in memory."""

    def __init__(
        self, model_loader: PretrainedModelLoader, settings: CurateSettings, cache_directory: Path
    ) -> None:
        self._model_loader = model_loader
        self._settings = settings
        self._cache_directory = cache_directory
        self._registered_examples: Sequence[FoldExample] = ()
        # By pair id: the winner, and the winner's features minus the loser's.
        self._differences_by_id: dict[str, tuple[str, torch.Tensor]] = {}
        self.features: Features  # The most recently computed ones, which describe the backbone's views.

    def register_examples(self, examples: Sequence[FoldExample]) -> None:
        """Compute the features of `examples` with the next request, so that shared prompts run once."""
        self._registered_examples = examples

    def get_known_ids(self) -> Iterable[str]:
        """Return the ids of the pairs whose features are in memory."""
        return self._differences_by_id.keys()

    def get_exit_features(self, examples: Sequence[FoldExample]) -> torch.Tensor:
        """Return the features at each exit on which a head can be exported: [examples, exits, width]."""
        return self._get_feature_differences(examples, lambda _: self.features.exportable_view_indices)

    def get_filter_features(self, examples: Sequence[FoldExample]) -> torch.Tensor:
        return self._get_feature_differences(examples, select_filter_views).flatten(1)

    def save_filter(
        self, pool: Sequence[FoldExample], gold: Sequence[FoldExample], learns_gold: bool, directory: Path
    ) -> None:
        features = self.get_filter_features([*pool, *gold])
        # The best model uses only the mean-pooled features, so that its errors are less correlated with the
        # gold model's and the two signals complement each other.
        unused_width = features.shape[1] // 2 if pool and learns_gold else 0
        gold_weight = float(learns_gold or not pool)
        labels = HeadLabels.from_examples(pool, gold, self._settings)
        head = fit_cross_validated_head([features[:, unused_width:]], labels, [gold_weight])
        np.save(directory / HEAD_FILE, np.pad(head.weights.numpy(), (unused_width, 0)))

    def predict_for_round(
        self, silver: Sequence[FoldExample], gold: Sequence[FoldExample], targets: Sequence[FoldExample]
    ) -> torch.Tensor:
        features = self.get_filter_features([*silver, *gold])
        gold_weights = GOLD_WEIGHTS[:2] if silver else [1.0]
        target_features = self.get_filter_features(targets)
        labels = HeadLabels.from_examples(silver, gold, self._settings)
        return target_features @ fit_cross_validated_head([features], labels, gold_weights).weights

    def predict_with_final_model(
        self, pool: Sequence[FoldExample], gold: Sequence[FoldExample], targets: Sequence[FoldExample]
    ) -> torch.Tensor:
        return self.predict_with_head(self.fit_final_head(pool, gold)[0], targets)

    def predict_with_head(self, head: Head, examples: Sequence[Example]) -> torch.Tensor:
        """Return the reward differences that the exported model with `head` would give."""
        differences = self._get_feature_differences(examples)
        return differences[:, self.features.exit_depths.index(head.depth)] @ head.weights

    def fit_final_head(
        self, pool: Sequence[FoldExample], gold: Sequence[FoldExample]
    ) -> tuple[Head, dict[str, Any]]:
        labels = HeadLabels.from_examples(pool, gold, self._settings)
        return self.describe_head(self.fit_to_exit_features(self.get_exit_features([*pool, *gold]), labels))

    def fit_to_exit_features(
        self, exit_features: torch.Tensor, labels: HeadLabels, penalty_prior_scale: float = 1.0
    ) -> FittedHead:
        """Fit a final head, whose depth, penalty and gold weight are all selected on gold."""
        return fit_cross_validated_head(
            exit_features.unbind(1),
            labels,
            (1.0,) if labels.is_gold.all() else GOLD_WEIGHTS,
            self.features.prior_weights,
            self.features.depth_fractions,
            penalty_prior_scale=penalty_prior_scale,
        )

    def describe_head(self, fitted: FittedHead) -> tuple[Head, dict[str, Any]]:
        """Return a head that was fitted to exit features with its depth, and its hyperparameters by name."""
        depth = self.features.exit_depths[self.features.exportable_view_indices[fitted.view_index]]
        hyperparameters = {
            "layers": depth or "all",
            "penalty": fitted.penalty,
            "gold weight": fitted.gold_weight,
        }
        return Head(fitted.weights, depth), hyperparameters

    def _get_feature_differences(
        self,
        examples: Sequence[Example],
        select_views: Callable[[list[int | None]], list[int]] | None = None,
    ) -> torch.Tensor:
        """Return chosen minus rejected features as [examples, views, width]. Missing ones are computed."""
        missing_by_id = {
            example.pair.id: example
            for example in (*self._registered_examples, *examples)
            if example.pair.id not in self._differences_by_id
        }
        if missing_examples := list(missing_by_id.values()):
            feature_cache = FeatureCache(self._model_loader, self._settings, self._cache_directory)
            self.features = feature_cache.get_features(missing_examples)
            for example, row in zip(missing_examples, self.features.differences, strict=True):
                self._differences_by_id[example.pair.id] = example.pair.winner, row
        self._registered_examples = ()
        winners, rows = zip(*(self._differences_by_id[example.pair.id] for example in examples), strict=True)
        view_indices = select_views(self.features.exit_depths) if select_views else None
        differences = torch.stack([row[view_indices] for row in rows] if view_indices else rows)
        is_flipped = [
            example.pair.winner != winner for example, winner in zip(examples, winners, strict=True)
        ]
        differences[torch.tensor(is_flipped)] *= -1
        return differences


def compute_epoch_count(pair_count: float, settings: CurateSettings) -> int:
    """Return --epochs, plus extra epochs for a set that would get under `MIN_UPDATE_COUNT` updates."""
    min_epochs = math.ceil(MIN_UPDATE_COUNT / math.ceil(pair_count / settings.batch_size))
    return min(max(min_epochs, settings.epochs), settings.epochs + _MAX_EXTRA_EPOCHS)


class FineTuningTrainer:
    """Fine-tunes the backbone, fully or with LoRA, on every rank."""

    def __init__(
        self,
        model_loader: PretrainedModelLoader,
        settings: CurateSettings,
        checkpoint_directory: Path,
        distributed: DistributedContext,
    ) -> None:
        self._model_loader = model_loader
        self._checkpoint_directory = checkpoint_directory
        self._settings = settings
        self._distributed = distributed

    def save_filter(
        self, pool: Sequence[FoldExample], gold: Sequence[FoldExample], learns_gold: bool, directory: Path
    ) -> None:
        if learns_gold or not pool:
            training, validation = split_validation_fold(pool, gold)
        else:
            training, validation = list(pool), list(gold)
        classifier = self.run_fine_tuning(training, validation)[0].classifier
        export_classifier(classifier, self._model_loader, directory, [example.pair for example in gold])

    def predict_for_round(
        self, silver: Sequence[FoldExample], gold: Sequence[FoldExample], targets: Sequence[FoldExample]
    ) -> torch.Tensor:
        training, validation = split_validation_fold(silver, gold)
        chosen, rejected = self.run_fine_tuning(training, validation, targets)[0].target_rewards.T
        return chosen - rejected

    def predict_with_final_model(
        self, pool: Sequence[FoldExample], gold: Sequence[FoldExample], targets: Sequence[FoldExample]
    ) -> torch.Tensor:
        return self.predict_for_round(pool, gold, targets)

    def run_fine_tuning(
        self,
        examples: Iterable[FoldExample],
        validation: Sequence[FoldExample],
        targets: Sequence[FoldExample] = (),
    ) -> tuple[TrainingOutput, TrainSettings]:
        """Train every rank on a temporary file of `examples`. Return the output and the settings used."""
        with create_temporary_directory(self._checkpoint_directory) as scratch_directory:
            path = scratch_directory / "examples"
            with path.open("wb") as file:
                stored = StoredExamples.from_examples(examples, file)
            settings = self._build_train_settings(len(stored))
            data_fingerprint = stored.fingerprint + fingerprint_examples(validation)
            directory = get_run_directory(
                self._checkpoint_directory, self._model_loader, data_fingerprint, settings
            )
            output = self._distributed.run_on_all_ranks(
                _train_on_rank,
                self._model_loader.name,
                path,
                stored.byte_ranges,
                validation,
                targets,
                settings,
                directory,
            )
        remove_run_directory(directory)
        return output, settings

    def _build_train_settings(self, example_count: int) -> TrainSettings:
        settings = self._settings
        overrides: dict[str, Any] = {
            "epochs": compute_epoch_count(example_count, settings),
            "tune": settings.tune,
        }
        if settings.preset == "paper":
            overrides["preset"] = None
        return TrainSettings(**settings.select_fields(LearningSettings) | overrides)


def _train_on_rank(
    model: str,
    examples_path: Path,
    byte_ranges: NDArray[np.int64],
    validation: Sequence[FoldExample],
    targets: Sequence[FoldExample],
    settings: TrainSettings,
    directory: Path,
    distributed: DistributedContext,
) -> TrainingOutput:
    """Load `model` by name and train it. A model with remote code cannot be sent to another process."""
    with examples_path.open("rb") as file:
        return train_backbone(
            PretrainedModelLoader(model, settings),
            StoredExamples(file, byte_ranges),
            validation,
            settings,
            directory,
            distributed,
            target_examples=targets,
        )


def split_validation_fold(
    pool: Sequence[FoldExample], gold: Sequence[FoldExample]
) -> tuple[list[FoldExample], list[FoldExample]]:
    """Return the training examples, and the gold fold that selects the checkpoint."""
    fold = min(example.fold for example in gold)
    validation = [example for example in gold if example.fold == fold]
    validation_prompts = {example.prompt for example in validation}
    return [example for example in (*gold, *pool) if example.prompt not in validation_prompts], validation
