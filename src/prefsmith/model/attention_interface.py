"""Connects `PackAttention` to the attention interface of transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from prefsmith.model.attention import AttentionOptions, PackAttention
from prefsmith.model.packing import Pack
from prefsmith.model.patching import apply_patches
from prefsmith.model.prefix_cache import PrefixCache

_IMPLEMENTATION_NAME = "prefsmith"
_active_router: ContextVar[AttentionRouter] = ContextVar("active_router")


class AttentionRouter:
    """Computes the attention of every layer in one forward pass on `pack`."""

    def __init__(
        self,
        pack: Pack,
        dtype: torch.dtype,
        configs: list[PreTrainedConfig],
        is_causal: bool,
        prefix_cache: PrefixCache | None = None,
    ) -> None:
        self.get_pack_on_device = cache(pack.to_device)
        self.is_causal = is_causal
        self.kv_bytes_per_token = 0  # Summed over the calls so far.
        self._dtype = dtype
        self._configs = configs
        self._prefix_cache = prefix_cache
        self._call_count = 0
        self._attentions: dict[tuple[torch.device, int | None], PackAttention] = {}

    @contextmanager
    def activate_routing(self) -> Iterator[None]:
        """Within this context, the modules that hold one of `configs` call this router."""
        token = _active_router.set(self)
        patches = (
            (config, "_attn_implementation_internal", _IMPLEMENTATION_NAME) for config in self._configs
        )
        try:
            with apply_patches(patches):
                yield
        finally:
            _active_router.reset(token)

    def check_called(self) -> None:
        if not self._call_count:
            raise NotImplementedError("it does not use the attention interface")

    def compute_attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        options: AttentionOptions,
    ) -> torch.Tensor:
        """Return the attention output for a `mask` from `_create_mask`: [tokens, heads, head_dim]."""
        if mask is not None and mask.numel():
            raise NotImplementedError("it computes its own attention mask")
        device, window_size = query.device, None if mask is None else mask.shape[-1]
        if (device, window_size) not in self._attentions:
            pack = self.get_pack_on_device(device)
            self._attentions[device, window_size] = PackAttention(
                pack, self._dtype, window_size, self.is_causal
            )
        self.kv_bytes_per_token += (key.nbytes + value.nbytes) // len(key)
        if self._prefix_cache:
            key, value = self._prefix_cache.update_layer(self._call_count, key, value)
        self._call_count += 1
        return self._attentions[device, window_size](query, key, value, options)

    def compute_stock_attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, None]:
        """Like `compute_attention`, with the arguments and the layout that transformers uses."""
        for name, argument in kwargs.items():
            if isinstance(argument, torch.Tensor) and name != "position_ids":
                raise NotImplementedError(f"its attention takes the argument `{name}`")
        query, key, value = (
            states.squeeze(0).transpose(0, 1).to(query.device, self._dtype) for states in (query, key, value)
        )
        options = AttentionOptions(scaling or query.shape[-1] ** -0.5, softcap, sink_logits=s_aux)
        return self.compute_attention(query, key, value, attention_mask, options)[None], None


def collect_configs(model: Any) -> list[PreTrainedConfig]:
    """Return the distinct config objects from which the modules of `model` read their implementation."""
    configs = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values())


def _create_mask(
    mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: Any
) -> torch.Tensor | None:
    """Return None for full attention, and for a sliding window an empty mask that is as wide as the window.

    The model passes each layer its mask, so no code here has to know which layers have a window.
    """
    if local_size == 0:  # Qwen2-MoE creates this mask, and does not use it.
        return None
    is_causal = _active_router.get().is_causal
    # A bidirectional `local_size` excludes the query's own position.
    window_size = local_size and (local_size if is_causal else local_size + 1)
    max_distance = window_size or 2
    distances = torch.tensor([-max_distance, 1 - max_distance, -1, 0, 1, max_distance - 1, max_distance])
    expected = (distances.abs() < (window_size or torch.inf)) & ((distances >= 0) | (not is_causal))
    zero, query_index = torch.tensor(0), torch.tensor(max_distance)
    if (mask_function(zero, zero, query_index, query_index - distances).cpu() != expected).any():
        raise NotImplementedError("its attention is neither full nor a sliding window")
    return torch.empty(1, 1, 0, window_size) if window_size else None


def _call_active_router(module: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, None]:
    return _active_router.get().compute_stock_attention(*args, **kwargs)


AttentionInterface.register(_IMPLEMENTATION_NAME, _call_active_router)
AttentionMaskInterface.register(_IMPLEMENTATION_NAME, _create_mask)
