"""The tokens that a fine-tuning job has left for a fine-tuned filter, after its mandatory passes.

A token counts once per pass through the backbone, with or without gradients.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from prefsmith.core.settings.training import CurateSettings, TrainSettings
from prefsmith.curation.labelling.types import DataSplits
from prefsmith.curation.trainers import compute_epoch_count
from prefsmith.training.examples import Example
from prefsmith.training.schedule import compute_validation_interval

# The limit on the job's tokens, as a multiple of those of one `train` on the pool.
MAX_COST_RATIO = 3
# The fraction of the limit that is allocated. The pool's token count is estimated from a sample.
_ALLOCATED_FRACTION = 0.99
# The three final models and the untouched model score the test split.
_TESTED_MODEL_COUNT = 4


@dataclass(frozen=True)
class ExampleSize:
    """The size of a set of examples."""

    pair_count: float = 0
    token_count: float = 0

    @classmethod
    def from_examples(cls, examples: Sequence[Example]) -> ExampleSize:
        return cls(len(examples), sum(len(side) for example in examples for side in example.sides))

    def __add__(self, other: ExampleSize) -> ExampleSize:
        return ExampleSize(self.pair_count + other.pair_count, self.token_count + other.token_count)

    def __mul__(self, factor: float) -> ExampleSize:
        return ExampleSize(factor * self.pair_count, factor * self.token_count)

    def with_pair_count(self, pair_count: float) -> ExampleSize:
        """Return the size of `pair_count` pairs of the same mean length."""
        return self * (pair_count / self.pair_count)


def estimate_spare_tokens(pool: ExampleSize, splits: DataSplits, settings: CurateSettings) -> float:
    """Return the token limit minus the tokens of the final models, their tests and the feature pass."""
    validation_fraction = TrainSettings.model_fields["validation_share"].default
    reference_tokens = _estimate_run_tokens(
        pool * (1 - validation_fraction), pool * validation_fraction, settings.epochs, settings.batch_size
    )
    gold = ExampleSize.from_examples(splits.gold)
    gold_training, gold_validation = gold * (1 - 1 / settings.folds), gold * (1 / settings.folds)
    final_pool = pool.with_pair_count(min(pool.pair_count, settings.train_pairs or math.inf))
    mandatory_tokens = (
        2 * estimate_fine_tuning_tokens(final_pool + gold_training, gold_validation, settings)
        + estimate_fine_tuning_tokens(gold_training, gold_validation, settings)
        + _TESTED_MODEL_COUNT * ExampleSize.from_examples(splits.test).token_count
        + (pool + gold).token_count
    )
    return _ALLOCATED_FRACTION * MAX_COST_RATIO * reference_tokens - mandatory_tokens


def estimate_fine_tuning_tokens(
    training: ExampleSize, validation: ExampleSize, settings: CurateSettings
) -> float:
    """Return the tokens of one of `curate`'s fine-tuning runs, which gives a small set extra epochs."""
    epochs = compute_epoch_count(training.pair_count, settings)
    return _estimate_run_tokens(training, validation, epochs, settings.batch_size)


def _estimate_run_tokens(
    training: ExampleSize, validation: ExampleSize, epochs: int, batch_size: int
) -> float:
    step_count = epochs * math.ceil(training.pair_count / batch_size)
    interval = compute_validation_interval(
        step_count, math.ceil(validation.pair_count), TrainSettings(epochs=epochs, batch_size=batch_size)
    )
    return epochs * training.token_count + math.ceil(step_count / interval) * validation.token_count
