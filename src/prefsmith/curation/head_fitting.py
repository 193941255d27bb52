"""Fits a linear head to pool and gold pairs, with hyperparameters cross-validated on gold's folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike

from prefsmith.core.pair import Pair
from prefsmith.core.settings.training import LossSettings
from prefsmith.curation.examples import FoldExample
from prefsmith.training.examples import get_pair_targets, get_pair_weights
from prefsmith.training.feature_store import FeatureMatrix
from prefsmith.training.linear_head import (
    PENALTIES,
    GroupedWeights,
    ValidationSplit,
    fit_head,
    select_hyperparameters,
)

# Candidate weights of a gold pair, relative to a pool pair.
GOLD_WEIGHTS = (1.0, 3.0, 10.0, 30.0)


@dataclass(frozen=True)
class HeadLabels:
    """Everything but the features that a fit needs. Each tensor has one row per pair."""

    targets: torch.Tensor  # The margin and the soft label.
    weights: torch.Tensor
    folds: torch.Tensor
    is_gold: torch.Tensor

    @classmethod
    def from_pairs(
        cls, pairs: Sequence[Pair], folds: ArrayLike, is_gold: bool, settings: LossSettings
    ) -> HeadLabels:
        return cls(
            get_pair_targets(pairs, settings),
            get_pair_weights(pairs),
            torch.tensor(folds, dtype=torch.int8),
            torch.full([len(pairs)], is_gold),
        )

    @classmethod
    def from_parts(cls, parts: Sequence[HeadLabels]) -> HeadLabels:
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    @classmethod
    def from_examples(
        cls, pool: Sequence[FoldExample], gold: Sequence[FoldExample], settings: LossSettings
    ) -> HeadLabels:
        return cls.from_parts(
            [
                cls.from_pairs(
                    [example.pair for example in part], [example.fold for example in part], is_gold, settings
                )
                for part, is_gold in ((pool, False), (gold, True))
            ]
        )


@dataclass(frozen=True)
class FittedHead:
    weights: torch.Tensor  # [hidden], scaled so that reward differences are log-odds on held-out gold.
    view_index: int
    penalty: float
    gold_weight: float


def fit_cross_validated_head(
    views: Sequence[FeatureMatrix],
    labels: HeadLabels,
    gold_weights: Sequence[float],
    prior: torch.Tensor | None = None,
    depth_fractions: Sequence[float] = (),
    penalties: Sequence[float] = PENALTIES,
    penalty_prior_scale: float = 1.0,
) -> FittedHead:
    """Select one of `views`, `gold_weights` and `penalties` on gold's folds, then fit a head to all pairs."""
    # Pool pairs and gold pairs of each fold form a group, so that no weighting needs memory per pair.
    first_fold, last_fold = map(int, labels.folds.aminmax())
    groups = 2 * (labels.folds - first_fold) + labels.is_gold
    group_folds = torch.arange(first_fold, last_fold + 1).repeat_interleave(2)
    group_factors = [torch.tensor([1.0, weight]).repeat(len(group_folds) // 2) for weight in gold_weights]
    validation_masks = {
        fold: labels.is_gold & (labels.folds == fold)
        for fold in labels.folds[labels.is_gold].unique().tolist()
    }
    plans = [
        [
            ValidationSplit(GroupedWeights(labels.weights, groups, factors * (group_folds != fold)), mask)
            for fold, mask in validation_masks.items()
        ]
        for factors in group_factors
    ]
    selected = select_hyperparameters(
        views,
        labels.targets,
        plans,
        prior,
        depth_fractions,
        penalties,
        penalty_prior_scale=penalty_prior_scale,
    )
    pair_weights = GroupedWeights(labels.weights, groups, group_factors[selected.plan_index])[:]
    weights = fit_head(views[selected.view_index], labels.targets, pair_weights, selected.penalty, prior)
    return FittedHead(
        selected.scale * weights, selected.view_index, selected.penalty, gold_weights[selected.plan_index]
    )
