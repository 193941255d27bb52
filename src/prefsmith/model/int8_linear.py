"""A linear layer that multiplies 8-bit integers with oneDNN, with a scale per token and per output channel.

A few input channels of a transformer are far larger than the rest, and would leave the rest little
resolution. So the input is centered, scaled per channel (SmoothQuant, arXiv:2211.10438) and rotated in blocks
(QuaRot, arXiv:2404.00456) before it is rounded. The weight and the bias absorb the inverse transform.
"""

import math
from collections.abc import Sequence

import torch
from scipy.linalg import hadamard
from torch import nn

_ROTATION_BLOCK_SIZE = 16
_MAX_INTEGER = 127
_ZERO_POINT = 128
# Adding this to a float32 rounds it to an integer, which the low byte of the sum then holds.
_ROUNDING_OFFSET = 2.0**23 + _ZERO_POINT
_MIN_SCALE = 1e-15

# The uint8 values [tokens, in_features] and their scales [tokens, 1].
QuantizedInput = tuple[torch.Tensor, torch.Tensor]


class InputQuantizer:
    """Quantizes the input that `layers` share, such as the query, key and value projections.

    Args:
        mean: The mean of each input channel.
        variance: The variance of each input channel.
    """

    def __init__(self, layers: Sequence[Int8Linear], mean: torch.Tensor, variance: torch.Tensor) -> None:
        self.mean = mean
        # Each weight row gets its own scale, so only the relative sizes within a row matter.
        weights = (nn.functional.normalize(layer.weight) for layer in layers)
        weight_variance = torch.stack([weight.square_().sum(0) for weight in weights]).sum(0)
        self._channel_scales = (_add_floor(weight_variance) / _add_floor(variance)) ** 0.25
        self._channel_offsets = -mean * self._channel_scales
        block_size = math.gcd(len(mean), _ROTATION_BLOCK_SIZE)
        self._rotation = torch.from_numpy(hadamard(block_size)).float() / block_size**0.5
        self._layer_count = len(layers)
        self._last_call: tuple[torch.Tensor, QuantizedInput, int] | None = None

    def transform_weight(self, weight: torch.Tensor) -> torch.Tensor:
        """Return the weight that multiplies the transformed input."""
        return self._rotate_blocks(weight / self._channel_scales)

    def quantize_input(self, states: torch.Tensor) -> QuantizedInput:
        """Quantize `states`, or return the result that another of the layers has just got for it."""
        last_call = self._last_call
        if last_call and last_call[0] is states:
            _, result, call_count = last_call
        else:
            result, call_count = self._compute_integers(states.reshape(-1, len(self.mean))), 0
        self._last_call = (states, result, call_count + 1) if call_count + 1 < self._layer_count else None
        return result

    def _compute_integers(self, states: torch.Tensor) -> QuantizedInput:
        states = self._rotate_blocks(torch.addcmul(self._channel_offsets, states, self._channel_scales))
        # This is faster than `abs().amax()` and `aminmax()`.
        limits = torch.maximum(states.amax(1, keepdim=True), -states.amin(1, keepdim=True))
        scales = limits.clamp_min(_MIN_SCALE) / _MAX_INTEGER
        # Converting from int32 is six times as fast as converting from float32.
        return states.mul_(1 / scales).add_(_ROUNDING_OFFSET).view(torch.int32).to(torch.uint8), scales

    def _rotate_blocks(self, matrix: torch.Tensor) -> torch.Tensor:
        blocks = matrix.reshape(-1, len(self._rotation))
        # oneDNN is a third faster than `matmul` for so narrow a matrix.
        return torch.ops.mkldnn._linear_pointwise(blocks, self._rotation, None, "none", [], "").view_as(
            matrix
        )


def _add_floor(variance: torch.Tensor) -> torch.Tensor:
    """Keep a channel that is nearly constant in a small sample from getting an extreme scale."""
    return variance + 0.1 * variance.median() + _MIN_SCALE


class Int8Linear(nn.Module):
    """Replaces `linear`, whose `in_features` must be even. Computes in float32 unless `use_int8` is set."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        # Not a parameter, so that it keeps the checkpoint's dtype and stays memory-mapped.
        self._saved_weight = linear.weight.detach()
        self.bias = None if linear.bias is None else linear.bias.detach().float()
        self.use_int8 = False

    @property
    def weight(self) -> torch.Tensor:
        return self._saved_weight.float()

    def cache_float32_weight(self) -> None:
        """Convert the weight once, for a layer that will not be quantized."""
        self._saved_weight = self.weight

    def quantize_weight(self, quantizer: InputQuantizer) -> None:
        """Prepare for inputs from `quantizer`, and set `use_int8`."""
        self._quantizer = quantizer
        weight = self.weight
        self._output_offsets = nn.functional.linear(quantizer.mean, weight, self.bias)
        weight = quantizer.transform_weight(weight)
        # Without VNNI, the CPU adds the products of two adjacent channels in a saturating int16. That is
        # exact if the two weights' sum is in range too, which costs half as many bits as 7-bit weights.
        pair_sums = weight[:, ::2] + weight[:, 1::2]
        limits = torch.maximum(weight.abs().amax(1), pair_sums.abs_().amax(1))
        self._weight_scales = limits.clamp_min(_MIN_SCALE) / _MAX_INTEGER
        integers = weight.div_(self._weight_scales[:, None]).round_().to(torch.int8)
        self._packed_weight = torch.ops.onednn.qlinear_prepack(integers, None)
        self._weight_zero_points = torch.zeros(self.out_features, dtype=torch.long)
        self.use_int8 = True

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        if not self.use_int8:
            return nn.functional.linear(states, self.weight, self.bias)
        integers, scales = self._quantizer.quantize_input(states)
        output = torch.ops.onednn.qlinear_pointwise(
            *(integers, 1.0, _ZERO_POINT),
            *(self._packed_weight, self._weight_scales, self._weight_zero_points),
            *(None, 1.0, 0, torch.float32, "none", [], ""),  # A float32 output, with no bias or activation.
        )
        torch.addcmul(self._output_offsets, output, scales, out=output)
        return output.view(*states.shape[:-1], self.out_features)
