"""Measures how well int8 rewards agree with float32, on a sample of the rows that a command scores."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np

from prefsmith.core.pair import Conversation
from prefsmith.core.progress import create_progress_bar, log

if TYPE_CHECKING:
    from prefsmith.inference.reward_model import RewardModel

_SAMPLE_FRACTION = 0.02
_MIN_SAMPLE_ROWS = 10
_MAX_SAMPLE_ROWS = 200
# At this correlation, about one decision in twenty changes.
_MIN_CORRELATION = 0.99


@dataclass(frozen=True)
class Float32Agreement:
    """Compares the rewards of a sample of rows with their float32 rewards."""

    rows: int
    decisions: int  # Comparisons of two responses to one prompt, or else of consecutive unpaired rows.
    changed_decisions: int
    correlation: float | None  # Of the decisions' reward differences. None if there are fewer than two.
    reward_error: float  # Root mean square.

    @classmethod
    def from_rewards(
        cls, rewards: Sequence[Sequence[float]], float32_rewards: Sequence[Sequence[float]]
    ) -> Float32Agreement:
        """Compare two sets of rewards. Each is [rows, responses], and rows may differ in length."""
        actual, expected = map(_compute_reward_differences, (rewards, float32_rewards))
        # The order of two responses is arbitrary, so the differences are not centered.
        norm_product = np.linalg.norm(actual) * np.linalg.norm(expected)
        errors = np.concatenate(rewards) - np.concatenate(float32_rewards)
        return cls(
            rows=len(rewards),
            decisions=len(actual),
            changed_decisions=int((np.sign(actual) != np.sign(expected)).sum()),
            correlation=float(actual @ expected / norm_product) if norm_product and len(actual) > 1 else None,
            reward_error=float(np.sqrt(np.mean(errors**2))),
        )


def _compute_reward_differences(rewards: Sequence[Sequence[float]]) -> np.ndarray:
    if all(len(row) == 1 for row in rewards):
        return np.diff(np.concatenate(rewards))
    return np.concatenate([np.subtract.outer(row, row)[np.triu_indices(len(row), 1)] for row in rewards])


class AgreementSample:
    """A uniform sample of the rows that a model scores in `dtype`. It stays empty unless that is int8."""

    def __init__(self, dtype: str) -> None:
        self._is_enabled = dtype == "int8"
        self._rng = random.Random(0)
        self._row_count = 0
        self._reservoir: list[tuple[int, list[float]]] = []

    def add_row(self, row_index: int, rewards: list[float]) -> None:
        if not self._is_enabled:
            return
        self._row_count += 1
        if len(self._reservoir) < _MAX_SAMPLE_ROWS:
            self._reservoir.append((row_index, rewards))
        elif (replaced_index := self._rng.randrange(self._row_count)) < _MAX_SAMPLE_ROWS:
            self._reservoir[replaced_index] = row_index, rewards

    def measure_agreement(
        self, reward_model: RewardModel, groups: Iterable[Sequence[Conversation]]
    ) -> Float32Agreement | None:
        """Score the sample again in float32, and warn if the agreement is low.

        Args:
            groups: The conversations of every row, in order. Not iterated if the sample is empty.
        """
        if not self._reservoir:
            return None
        sample_size = max(_MIN_SAMPLE_ROWS, int(_SAMPLE_FRACTION * self._row_count))
        sample_size = min(sample_size, len(self._reservoir))
        rewards_by_row = dict(sorted(self._rng.sample(self._reservoir, sample_size)))
        sampled_groups = [group for index, group in enumerate(groups) if index in rewards_by_row]
        with (
            reward_model.scorer.disable_quantization(),
            create_progress_bar("Comparing with float32", sample_size, "rows") as progress_bar,
        ):
            results = reward_model.score_groups(sampled_groups, progress_bar.update)
        agreement = Float32Agreement.from_rewards(
            list(rewards_by_row.values()), cast("list[list[float]]", results)
        )
        if agreement.correlation is not None and agreement.correlation < _MIN_CORRELATION:
            log.warning(
                "With --dtype int8, reward differences have a correlation of only %.3f with float32, on %d "
                "rows. Use --dtype auto for this model.",
                *(agreement.correlation, agreement.rows),
            )
        return agreement
