"""The operations between a layer's matrix multiplications. Each computes in float32 and rounds once."""

from functools import cache
from typing import Any

import torch
from torch.nn import functional

from prefsmith.core.progress import log

# Cosines and sines, each [tokens, 1, head_dim]. The first half of the sines is negated.
RotaryEmbedding = tuple[torch.Tensor, torch.Tensor]

# Class names of activations in transformers.
_SILU = "SiLUActivation"
_TANH_GELU = "GELUTanh"


def apply_rms_norm(norm: Any, states: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Normalize `states` with the parameters of the transformers RMSNorm module `norm`."""
    weight, epsilon = _get_weight_and_epsilon(norm)
    if kernels := _load_kernels(states.device):
        return kernels.FusedNormRotary.apply(states, weight, None, None, epsilon, dtype)
    states = states.float()
    mean_square = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square() / states.shape[-1]
    return (states * torch.rsqrt(mean_square + epsilon) * weight).to(dtype)


def apply_rotary_embedding(norm: Any | None, states: torch.Tensor, rotary: RotaryEmbedding) -> torch.Tensor:
    """Apply `norm`, if any, and then `rotary` to queries or keys: [tokens, heads, head_dim]."""
    cos, sin = rotary
    if kernels := _load_kernels(states.device):
        weight, epsilon = _get_weight_and_epsilon(norm) if norm else (None, 0.0)
        return kernels.FusedNormRotary.apply(states, weight, cos, sin, epsilon, states.dtype)
    normalized = apply_rms_norm(norm, states) if norm else states.float()
    return torch.addcmul(normalized * cos, normalized.roll(normalized.shape[-1] // 2, -1), sin).to(
        states.dtype
    )


def convert_rotary_tables(cos: torch.Tensor, sin: torch.Tensor) -> RotaryEmbedding:
    """Convert the output of a transformers rotary module, which is [1, tokens, head_dim] twice."""
    # With the sign folded into the sines, `rotate_half` is a roll.
    first_sines, second_sines = sin[0, :, None].chunk(2, -1)
    return cos[0, :, None].contiguous(), torch.cat([-first_sines, second_sines], -1)


def apply_gate(activation_module: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Return `activation_module(gate) * up`. May overwrite `gate` if gradients are disabled."""
    activation = type(activation_module).__name__
    if activation in (_SILU, _TANH_GELU) and (kernels := _load_kernels(gate.device)):
        return kernels.FusedGatedActivation.apply(
            gate.contiguous(), up.contiguous(), activation == _TANH_GELU
        )
    if torch.is_grad_enabled() or activation != _SILU:
        return activation_module(gate) * up
    # These are a layer's largest tensors, and allocating new ones costs more than the arithmetic.
    return functional.silu(gate, inplace=True).mul_(up)


def _get_weight_and_epsilon(norm: Any) -> tuple[torch.Tensor, float]:
    if hasattr(norm, "eps"):  # Gemma, which stores the weight minus one.
        return 1 + norm.weight.float(), norm.eps
    return norm.weight, norm.variance_epsilon


@cache
def _load_kernels(device: torch.device) -> Any:
    """Return the `kernels` module if Triton works on `device`, else None."""
    if device.type != "cuda":
        return None
    try:
        from prefsmith.model import kernels

        kernels.FusedGatedActivation.apply(*torch.ones(2, 1, 16, device=device), False)
    except Exception as error:  # Triton, a C compiler or Python headers are missing, or the GPU is too old.
        log.warning("Triton failed, so slower unfused operations are used: %s", error)
        return None
    return kernels
