"""Linear layers whose weight layout suits the CPU's fastest matrix multiplication."""

import torch
from torch import nn

from prefsmith.model.hardware import has_cpu_feature, release_tensor


def optimize_for_inference(linear: nn.Linear, dtype: torch.dtype) -> nn.Module:
    """Return the fastest equivalent of `linear` in `dtype`. `linear` must not be used afterwards."""
    original_weight = linear.weight.data
    optimized: nn.Module = linear.to(dtype)
    if original_weight.is_cpu and torch.backends.mkldnn.is_available() and _is_onednn_faster(dtype):
        optimized = _PrepackedLinear(linear)
    elif original_weight.is_cpu and dtype == torch.float32:
        # Column-major layout. Emulated bfloat16 is faster in row-major layout.
        linear.weight.data = linear.weight.data.T.clone(memory_format=torch.contiguous_format).T
    if optimized is not linear or linear.weight.data_ptr() != original_weight.data_ptr():
        release_tensor(original_weight)
    return optimized


def _is_onednn_faster(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        # oneDNN is twice as fast as MKL on AMD CPUs with AVX-512, and 10% slower without AVX-512.
        return has_cpu_feature("avx512_f")
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


class _PrepackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), 1024)
        self.bias = None if linear.bias is None else linear.bias.detach()

    @property
    def weight(self) -> torch.Tensor:
        """A copy in the usual layout, for the few architectures that read a layer's weight."""
        return self._weight.to_dense()

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        states = states.to(self._weight.dtype)
        return torch.ops.mkldnn._linear_pointwise(states, self._weight, self.bias, "none", [], "")
