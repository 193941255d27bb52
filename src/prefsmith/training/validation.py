"""Validation metrics of a checkpoint, and the selection of the best one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from prefsmith.core.auc import compute_auc
from prefsmith.core.pair import Pair
from prefsmith.training.losses import compute_bradley_terry_loss
from prefsmith.training.metrics_logger import Metrics
from prefsmith.training.pointwise import PointwiseTargets


@dataclass(frozen=True)
class ValidationLabels:
    """Each field has one element per validation row. A pair has no margin here, and a hard label."""

    margins: torch.Tensor
    soft_labels: torch.Tensor
    ratings: torch.Tensor  # NaN for a pair.
    advantages: torch.Tensor  # NaN for a pair.

    @classmethod
    def from_pairs(cls, pairs: Iterable[Pair], pointwise: PointwiseTargets | None) -> ValidationLabels:
        rows = (
            (*pointwise.get_target(pair), pair.soft_label, pointwise.get_advantage(pair))
            if pointwise and pair.status == "unpaired"
            else (0.0, 1.0, math.nan, math.nan)
            for pair in pairs
        )
        return cls(*torch.from_numpy(np.fromiter(rows, np.dtype((np.float32, 4)))).T.contiguous())

    def compute_metrics(self, differences: torch.Tensor) -> Metrics:
        """Return the accuracy on the pairs, the AUC on the unpaired rows, and the mean loss of both.

        `differences` has the chosen minus the rejected reward of a pair, or the reward of an unpaired row.
        """
        is_pair = self.ratings.isnan()
        metrics = {}
        if is_pair.any():
            metrics["validation_accuracy"] = 100 * float((differences[is_pair] > 0).double().mean())
        rewards = differences[~is_pair].numpy()
        if (auc := compute_auc(rewards, self.ratings[~is_pair].numpy())) is not None:
            metrics["validation_auc"] = auc
            # Unlike `auc`, this gives no credit for recognizing a prompt whose ratings are all high.
            advantage_auc = compute_auc(rewards, self.advantages[~is_pair].numpy())
            # An accuracy and an AUC are both the probability that two responses are ordered correctly.
            pair_fraction = float(is_pair.double().mean())
            pair_score = pair_fraction * metrics.get("validation_accuracy", 0.0)
            metrics["validation_score"] = pair_score + (1 - pair_fraction) * (advantage_auc or 0.0)
        losses = compute_bradley_terry_loss(differences, self.margins, self.soft_labels)
        return metrics | {"validation_loss": float(losses.mean())}


def find_best_step(metrics: list[Metrics]) -> int | None:
    """Return the step with the highest validation score or accuracy. The lower loss breaks ties."""

    def get_sort_key(entry: Metrics) -> tuple[float, float]:
        score_name = "validation_score" if "validation_score" in entry else "validation_accuracy"
        return entry.get(score_name, 0.0), -entry["validation_loss"]

    validations = [entry for entry in metrics if "validation_loss" in entry]
    return max(validations, key=get_sort_key)["step"] if validations else None
