"""The eight pairwise losses that the Skywork-Reward paper compares, and the pointwise loss."""

from typing import assert_never

import torch
from torch.nn.functional import softplus

from prefsmith.core.settings.training import LossSettings


def compute_bradley_terry_loss(
    reward_differences: torch.Tensor,
    margins: torch.Tensor | float = 0.0,
    soft_labels: torch.Tensor | float = 1.0,
) -> torch.Tensor:
    """Return the binary cross-entropy between sigmoid(`reward_differences` - `margins`) and `soft_labels`."""
    logits = reward_differences - margins
    return softplus(-logits) + (1 - soft_labels) * logits


def compute_pair_losses(
    rewards: torch.Tensor, margins: torch.Tensor, soft_labels: torch.Tensor, settings: LossSettings
) -> torch.Tensor:
    """Return each pair's loss from `rewards` [pairs, 2]. In every loss, `margins` reduce the difference.

    For unpaired rows, `rewards` is [rows, 1], and the loss is the binary cross-entropy with their ratings.
    """
    if rewards.shape[1] == 1:
        return compute_bradley_terry_loss(rewards[:, 0], margins, soft_labels)
    chosen = rewards[:, 0] - margins / 2
    rejected = rewards[:, 1] + margins / 2
    label_losses = _compute_hard_label_loss(chosen, rejected, settings)
    flipped_label_losses = _compute_hard_label_loss(rejected, chosen, settings)
    losses = soft_labels * label_losses + (1 - soft_labels) * flipped_label_losses
    return losses + settings.centring * rewards.sum(1).square() if settings.centring else losses


def _compute_hard_label_loss(
    chosen: torch.Tensor, rejected: torch.Tensor, settings: LossSettings
) -> torch.Tensor:
    difference = chosen - rejected
    log_loss = softplus(-difference)
    # Powers are computed in log space, so gradients stay finite when a probability rounds to zero.
    match settings.loss:
        case "temperature":
            return softplus(-difference / settings.temperature)
        case "focal":
            return torch.exp(-settings.gamma * softplus(difference)) * log_loss
        case "focal-penalty":
            log_focal_base = (torch.tensor(2.0).log() - softplus(difference)).clamp_max(0)
            return torch.exp(settings.gamma * log_focal_base) * log_loss
        case "hinge":
            return (settings.margin - difference).relu()
        case "tempered-log" if settings.tempering != 1:
            return -torch.expm1(-(1 - settings.tempering) * log_loss) / (1 - settings.tempering)
        case "margin-mse":
            return (difference - settings.margin).square()
        case "cross-entropy":
            return softplus(-chosen) + softplus(rejected)
        case "bradley-terry" | "tempered-log":
            return log_loss
        case _:
            assert_never(settings.loss)
