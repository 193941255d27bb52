"""The optimizers that --optimizer selects, their state, and gradient clipping."""

from typing import Any

import torch

from prefsmith.core.settings.training import TrainSettings
from prefsmith.training.distributed import gather_full_tensor, is_sharded_tensor

_MAX_GRADIENT_NORM = 1.0


def create_optimizer(parameter_groups: list[list[Any]], settings: TrainSettings) -> torch.optim.Optimizer:
    groups = [{"params": group} for group in parameter_groups if group]
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, weight_decay=settings.weight_decay, fused=True)
    # torch's Adafactor waits for the GPU twice per parameter, and scales the learning rate by the weights.
    from transformers.optimization import Adafactor

    optimizer = Adafactor(
        groups, lr=0.0, weight_decay=settings.weight_decay, scale_parameter=False, relative_step=False
    )
    # Adafactor would create plain tensors, which cannot be combined with a sharded gradient.
    for group in parameter_groups:
        for parameter in group:
            get_parameter_state(optimizer, parameter)
    return optimizer


def get_parameter_state(optimizer: torch.optim.Optimizer, parameter: Any) -> dict[str, torch.Tensor]:
    """Return the state tensors of `parameter`. Before its first update, they are created as zeros."""
    state, weight = optimizer.state[parameter], parameter.detach()
    if not state and isinstance(optimizer, torch.optim.AdamW):
        state["step"] = torch.zeros((), device=weight.device)
        state |= {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
    elif not state:
        state["step"] = torch.zeros(())
        if weight.ndim < 2:
            state["exp_avg_sq"] = torch.zeros_like(weight)
        else:
            # `new_zeros` of a sharded tensor is replicated, so each rank computes the unsharded update.
            state["exp_avg_sq_row"] = weight.new_zeros(weight.shape[:-1])
            state["exp_avg_sq_col"] = weight.new_zeros(weight.shape[:-2] + weight.shape[-1:])
    # Adafactor recomputes "RMS" from the weights in every step.
    return {key: tensor for key, tensor in state.items() if key != "RMS"}


@torch.no_grad()
def clip_gradients(parameter_groups: list[list[Any]]) -> torch.Tensor:
    """Clip the global gradient norm without waiting for a GPU, and return its value before clipping.

    Sharded and replicated tensors cannot be mixed in one torch call, so each group is processed separately.
    """
    gradient_groups = [
        [parameter.grad for parameter in group if parameter.grad is not None] for group in parameter_groups
    ]
    group_norms = [
        gather_full_tensor(torch.nn.utils.get_total_norm(group)) for group in gradient_groups if group
    ]
    total_norm = torch.stack(group_norms).double().norm()
    scale = torch.where(total_norm > _MAX_GRADIENT_NORM, _MAX_GRADIENT_NORM / (total_norm + 1e-6), 1)
    local_gradients = [
        gradient.to_local() if is_sharded_tensor(gradient) else gradient
        for group in gradient_groups
        for gradient in group
    ]
    torch._foreach_mul_(local_gradients, scale.float())
    return total_norm
