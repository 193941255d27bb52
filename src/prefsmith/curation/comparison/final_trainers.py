"""Trains a final model on gold and on a training set of any size, as a linear head or by fine-tuning."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from time import perf_counter
from typing import Any, Protocol

import torch

from prefsmith.core.pair import Pair
from prefsmith.core.progress import log
from prefsmith.curation.comparison.pool_features import PoolFeatures
from prefsmith.curation.comparison.training_sets import TrainingSet
from prefsmith.curation.context import RunContext
from prefsmith.curation.examples import FoldExample
from prefsmith.curation.head_fitting import FittedHead, HeadLabels, fit_cross_validated_head
from prefsmith.curation.pool.row_metadata import to_hash_array
from prefsmith.curation.trainers import FineTuningTrainer, split_validation_fold
from prefsmith.data.dropped import Dropped
from prefsmith.model.hardware import release_freed_memory
from prefsmith.training.debiasing import get_penalty_prior_scale
from prefsmith.training.feature_store import StoredFeatures
from prefsmith.training.head_trainer import MAX_SELECTION_PAIRS, Head, build_classifier
from prefsmith.training.linear_head import list_rescaled_values
from prefsmith.training.trainer import TrainingOutput

OnDrop = Callable[[Dropped], None]


@dataclass(frozen=True)
class FinalTraining:
    output: TrainingOutput
    chosen_settings: dict[str, Any]
    validation: Sequence[FoldExample] = ()  # The gold pairs that selected the checkpoint.
    epochs: int | None = None  # For fine-tuning, which can add epochs to --epochs.


class FinalTrainer(Protocol):
    def train_model(self, pool: TrainingSet, gold: Sequence[FoldExample], on_drop: OnDrop) -> FinalTraining:
        """Train on `pool` and `gold`. `on_drop` receives the rows of `pool` that the model cannot read."""

    def predict_differences(
        self, pool: TrainingSet, gold: Sequence[FoldExample], targets: Sequence[FoldExample]
    ) -> torch.Tensor:
        """Return the reward differences of `targets` under the model of `train_model`."""

    def select_trained_pairs(
        self, pool: TrainingSet, gold: Sequence[FoldExample], chosen_settings: dict[str, Any]
    ) -> tuple[TrainingSet, list[Pair]]:
        """Return what `train_model` does not hold out: of `pool`, and of `gold` and the counterfactuals."""


def create_final_trainer(context: RunContext, counterfactuals: Sequence[FoldExample] = ()) -> FinalTrainer:
    """Return the trainer for --tune. It also trains on `counterfactuals`, and selects nothing on them."""
    if isinstance(context.trainers.final, FineTuningTrainer):
        return _FinalFineTuner(context.trainers.final, counterfactuals)
    return _FinalHeadTrainer(context, counterfactuals)


class _FinalHeadTrainer:
    def __init__(self, context: RunContext, counterfactuals: Sequence[FoldExample]) -> None:
        self._context, self._heads = context, context.trainers.heads
        self._counterfactuals = counterfactuals

    def train_model(self, pool: TrainingSet, gold: Sequence[FoldExample], on_drop: OnDrop) -> FinalTraining:
        start_time = perf_counter()
        head, chosen_settings = self._fit_head(pool, gold, on_drop)
        elapsed_seconds = perf_counter() - start_time
        classifier = build_classifier(head, self._context.model_loader)
        return FinalTraining(
            TrainingOutput(classifier, [], 0, torch.empty(0), elapsed_seconds), chosen_settings
        )

    def predict_differences(
        self, pool: TrainingSet, gold: Sequence[FoldExample], targets: Sequence[FoldExample]
    ) -> torch.Tensor:
        head, _ = self._fit_head(pool, gold, on_drop=lambda _: None)
        return self._heads.predict_with_head(head, targets)

    def select_trained_pairs(
        self, pool: TrainingSet, gold: Sequence[FoldExample], chosen_settings: dict[str, Any]
    ) -> tuple[TrainingSet, list[Pair]]:
        gold_weight, pairs = chosen_settings["gold weight"], (example.pair for example in gold)
        gold_pairs = [
            replace(pair, weight=gold_weight * (1 if pair.weight is None else pair.weight)) for pair in pairs
        ]
        return pool, gold_pairs + [example.pair for example in self._counterfactuals]

    def _fit_head(
        self, pool: TrainingSet, gold: Sequence[FoldExample], on_drop: OnDrop
    ) -> tuple[Head, dict[str, Any]]:
        """Fit a head to a sample in memory. If that omits pairs, refit it at its depth to all of `pool`."""
        settings = self._context.job.settings
        loaded_features = self._heads.get_exit_features([*self._counterfactuals, *gold])
        loaded_labels = HeadLabels.from_examples(self._counterfactuals, gold, settings)
        pool_features = PoolFeatures(self._context, pool)
        prior_scale = get_penalty_prior_scale(settings)

        def iter_features(
            subset: TrainingSet, exit_indices: list[int], labels: list[HeadLabels], on_drop: OnDrop
        ) -> Iterator[torch.Tensor]:
            """Yield the features of `subset`, the counterfactuals and gold. Append to `labels`."""
            batches = pool_features.iter_batches(subset, exit_indices, on_drop)
            for features, batch_labels in chain(batches, [(loaded_features[:, exit_indices], loaded_labels)]):
                labels.append(batch_labels)
                yield features

        def fit_to_sample(sample: TrainingSet, on_drop: OnDrop) -> FittedHead:
            labels: list[HeadLabels] = []
            exit_indices = list(range(loaded_features.shape[1]))
            features = torch.cat(list(iter_features(sample, exit_indices, labels, on_drop)))
            return self._heads.fit_to_exit_features(features, HeadLabels.from_parts(labels), prior_scale)

        if len(pool) <= MAX_SELECTION_PAIRS:
            return self._heads.describe_head(fit_to_sample(pool, on_drop))
        selected = fit_to_sample(pool.sample_rows(MAX_SELECTION_PAIRS, settings.seed), lambda _: None)
        release_freed_memory()
        label_parts: list[HeadLabels] = []
        batches = iter_features(pool, [selected.view_index], label_parts, on_drop)
        with StoredFeatures.from_batches(
            (batch[:, 0] for batch in batches), self._context.workspace.path
        ) as view:
            labels = HeadLabels.from_parts(label_parts)
            label_parts.clear()
            log.info("Fitting a head to %s pairs", f"{len(view):,}")
            # The penalty of a mean loss should fall with the pair count, unless noise is systematic. Gold's
            # weight must grow with it to keep correcting such noise. Cross-validation decides both.
            sample_fraction = MAX_SELECTION_PAIRS / len(pool)
            refitted = fit_cross_validated_head(
                [view],
                labels,
                list_rescaled_values(selected.gold_weight, 1 / sample_fraction),
                self._heads.features.prior_weights,
                penalties=list_rescaled_values(selected.penalty, sample_fraction),
            )
        return self._heads.describe_head(replace(refitted, view_index=selected.view_index))


class _FinalFineTuner:
    def __init__(self, trainer: FineTuningTrainer, counterfactuals: Sequence[FoldExample]) -> None:
        self._trainer, self._counterfactuals = trainer, counterfactuals

    def train_model(self, pool: TrainingSet, gold: Sequence[FoldExample], on_drop: OnDrop) -> FinalTraining:
        return self._run_fine_tuning(pool, gold, (), on_drop)

    def predict_differences(
        self, pool: TrainingSet, gold: Sequence[FoldExample], targets: Sequence[FoldExample]
    ) -> torch.Tensor:
        chosen, rejected = self._run_fine_tuning(pool, gold, targets, lambda _: None).output.target_rewards.T
        return chosen - rejected

    def select_trained_pairs(
        self, pool: TrainingSet, gold: Sequence[FoldExample], chosen_settings: dict[str, Any]
    ) -> tuple[TrainingSet, list[Pair]]:
        training_pool, training_gold, _ = _hold_out_validation_fold(pool, gold, self._counterfactuals)
        return training_pool, [example.pair for example in training_gold]

    def _run_fine_tuning(
        self, pool: TrainingSet, gold: Sequence[FoldExample], targets: Sequence[FoldExample], on_drop: OnDrop
    ) -> FinalTraining:
        training_pool, training_gold, validation = _hold_out_validation_fold(
            pool, gold, self._counterfactuals
        )
        examples = chain(training_gold, training_pool.iter_examples(on_drop))
        output, settings = self._trainer.run_fine_tuning(examples, validation, targets)
        chosen_settings = {"updates": len(output.metrics), "kept update": output.best_step}
        return FinalTraining(output, chosen_settings, validation, settings.epochs)


def _hold_out_validation_fold(
    pool: TrainingSet, gold: Sequence[FoldExample], counterfactuals: Sequence[FoldExample]
) -> tuple[TrainingSet, list[FoldExample], list[FoldExample]]:
    """Return the pool and the other examples to train on, and the gold fold that selects the checkpoint."""
    training_gold, validation = split_validation_fold(counterfactuals, gold)
    training_pool = pool.exclude_prompts(to_hash_array(example.prompt for example in validation))
    return training_pool, training_gold, validation
