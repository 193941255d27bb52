"""What the packed and the padded backbone share: the interface, the precision and the activation memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from prefsmith.model.attention import supports_flash_attention
from prefsmith.model.hardware import get_free_memory
from prefsmith.model.model_parts import (
    find_expert_weights,
    find_layers,
    find_token_embeddings,
    get_text_model,
)
from prefsmith.model.packing import Pack, PackPlanner, Tokens
from prefsmith.model.patching import apply_patches, map_hidden_states, wrap_forward
from prefsmith.model.prefix_cache import PrefixCache

# The input of one forward pass: token sequences, or what `Backbone.prepare_batch` returned for them.
Batch = Sequence[Tokens] | Pack
# Takes a layer's index, its own `forward`, and the arguments of that method. Returns the layer's output.
LayerFunction = Callable[..., Any]

# Smaller passes leave a GPU waiting for Python, so activation checkpointing is the better way to save memory.
_MIN_GPU_TOKEN_BUDGET = 2048


@dataclass(frozen=True)
class PassSettings:
    dtype: torch.dtype  # Of the matrix multiplications.
    device: torch.device
    token_budget: int | None  # None selects the default for the backbone and the device.


def call_stock_layer(layer_index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _embed_in_float32(forward: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    return forward(*args, **kwargs).float()


class Backbone(ABC):
    """A model without its head. Only its matrix multiplications can have a lower precision than float32."""

    DEFAULT_TOKEN_BUDGETS: ClassVar[dict[str, int]]
    # The activations that a layer saves for the backward pass, relative to its linear layers' outputs.
    ACTIVATION_FACTOR: ClassVar[float] = 6

    def __init__(self, model: Any, settings: PassSettings) -> None:
        self._config = model.config.get_text_config()
        self._dtype = settings.dtype
        self._embeddings = find_token_embeddings(model)
        self._layers = find_layers(model)
        self._layer_devices = [next(layer.parameters()).device for layer in self._layers]
        # The first parameter is an embedding. Only the layers can be on other devices.
        self._device = next(get_text_model(model).parameters()).device
        self._expert_weights = list(map(find_expert_weights, self._layers))
        # The target token count of one forward pass.
        self.token_budget = settings.token_budget or self.DEFAULT_TOKEN_BUDGETS[settings.device.type]
        self._training_token_budget = self.token_budget
        self._max_activation_bytes: float | None = None
        self._layer_bytes_per_token = self._estimate_layer_bytes_per_token()
        self._layer_bytes_per_attention_score = self._estimate_layer_bytes_per_attention_score()

    @abstractmethod
    def plan_batches(
        self, groups: Sequence[Sequence[Tokens]], with_gradients: bool = False
    ) -> Iterator[list[int]]:
        """Yield the indices of the `groups` in each forward pass. A group is never split."""

    @abstractmethod
    def compute_pooled_states(self, batch: Batch) -> torch.Tensor:
        """Return the head's input in float32: [sequences, hidden]."""

    def prepare_batch(self, sequences: Sequence[Tokens]) -> Batch:
        """Do the CPU work that precedes a forward pass. This may run in another thread, during a pass."""
        return sequences

    def get_pack_planner(self) -> PackPlanner | None:
        """Return what does the work of `plan_batches` and `prepare_batch` in a worker process, if any can."""
        return None

    def get_exit_depths(self) -> list[int | None]:
        """Return the layer counts to which the classifier can be truncated. None means all layers."""
        return [None]

    def compute_features(self, sequences: Sequence[Tokens], response_starts: Sequence[int]) -> torch.Tensor:
        """Return [sequences, exits + 1, hidden]: the head's input at each exit, then the response's mean.

        A model with one exit repeats the head's input instead of the mean.
        """
        return self.compute_pooled_states(sequences)[:, None].repeat(1, 2, 1)

    def enable_prefix_cache(self, available_bytes: float) -> PrefixCache | None:
        """Use a key-value cache of `available_bytes` in later passes. Return it, or None if unsupported."""
        return None

    def limit_activation_memory(self, available_bytes: float) -> None:
        """Keep the activations that are saved for the backward pass within `available_bytes`."""
        self._max_activation_bytes = available_bytes
        # A quarter is reserved, because a pass may exceed its budget by one pair.
        bytes_per_layer = available_bytes * 3 / 4 / max(1, len(self._layers))
        self._training_token_budget = self._compute_token_budget(bytes_per_layer)

    def limit_inference_memory(self) -> None:
        """Lower `token_budget` until one layer's activations fit in the free memory of each device."""
        free_bytes = min(map(get_free_memory, {self._device, *self._layer_devices}))
        self.token_budget = self._compute_token_budget(free_bytes)

    @contextmanager
    def _configure_pass(
        self, run_layer: LayerFunction, token_count: int, attention_score_count: int
    ) -> Iterator[None]:
        """Within this context, the model's own forward pass computes each layer with `run_layer`."""
        use_checkpointing = torch.is_grad_enabled() and self._needs_activation_checkpointing(
            token_count, attention_score_count
        )
        run_layer = partial(self._run_layer, run_layer)
        if use_checkpointing:
            run_layer = partial(checkpoint, run_layer, use_reentrant=False, preserve_rng_state=False)
        patches = [
            (self._config, "use_cache", False),
            *(wrap_forward(module, _embed_in_float32) for module in self._embeddings),
            *(wrap_forward(layer, partial(run_layer, index)) for index, layer in enumerate(self._layers)),
        ]
        # Weights are float32 in training, and autocast converts them for the matrix multiplications.
        use_autocast = self._dtype != torch.float32
        with (
            apply_patches(patches),
            torch.autocast(self._device.type, torch.bfloat16, enabled=use_autocast, cache_enabled=False),
        ):
            yield

    def _run_layer(self, run_layer: LayerFunction, layer_index: int, *args: Any, **kwargs: Any) -> Any:
        if (device := self._layer_devices[layer_index]) != self._device:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        # Autocast does not cover the experts' grouped multiplication.
        with apply_patches(
            (module, name, getattr(module, name).to(self._dtype))
            for module, name, _ in self._expert_weights[layer_index]
        ):
            output = run_layer(layer_index, *args, **kwargs)
        if device != self._device and layer_index == len(self._layers) - 1:
            return map_hidden_states(lambda states: states.to(self._device), output)
        return output

    def _compute_token_budget(self, bytes_per_layer: float) -> int:
        token_count = bytes_per_layer / self._layer_bytes_per_token
        return int(min(self.token_budget, max(token_count, _MIN_GPU_TOKEN_BUDGET)))

    def _needs_activation_checkpointing(self, token_count: int, attention_score_count: int) -> bool:
        if self._max_activation_bytes is None:
            return token_count > 2 * self.token_budget
        layer_bytes = (
            token_count * self._layer_bytes_per_token
            + attention_score_count * self._layer_bytes_per_attention_score
        )
        return len(self._layers) * layer_bytes > self._max_activation_bytes

    def _estimate_layer_bytes_per_token(self) -> float:
        """Return the approximate size of the activations that one layer saves for a token, on average."""
        output_size = sum(
            # GPT-2's linear layers call their output size `nf`.
            vars(module).get("out_features") or vars(module).get("nf", 0)
            for name, module in nn.ModuleList(self._layers).named_modules()
            if "lora_" not in name and "base_layer" not in name
        )
        active_expert_count = getattr(self._config, "num_experts_per_tok", None) or 8
        for weights in self._expert_weights:
            output_size += active_expert_count * sum(max(weight.shape[1:]) for _, _, weight in weights)
        return self.ACTIVATION_FACTOR * self._dtype.itemsize * max(1, output_size) / max(1, len(self._layers))

    def _estimate_layer_bytes_per_attention_score(self) -> int:
        """Return the bytes that a layer saves per query and key. FlashAttention saves none."""
        head_dims = {vars(module).get("head_dim") or 64 for module in nn.ModuleList(self._layers).modules()}
        uses_flash = self._config._attn_implementation != "eager" and all(
            supports_flash_attention(self._device, self._dtype, head_dim, True) for head_dim in head_dims
        )
        return 0 if uses_flash else 10 * vars(self._config).get("num_attention_heads", 16)
