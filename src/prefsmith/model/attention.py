"""Attention within a pack: each token attends only to tokens of its own sequence."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention

from prefsmith.model.hardware import copy_to_device, has_cpu_feature
from prefsmith.model.packing import Pack

# With queries in blocks, the mask is linear in the sequence length and most masked keys are never multiplied.
_QUERY_BLOCK_SIZES = {"cpu": 64, "cuda": 1024}


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    softcap: float | None = None  # Gemma 2 limits the logits with tanh.
    sink_logits: torch.Tensor | None = None  # [heads]. gpt-oss adds a term to the softmax's denominator.
    last_token_only: bool = False  # Whether the queries are only each branch's last token.

    @property
    def is_standard(self) -> bool:
        """Whether fused kernels can compute this attention."""
        return not self.softcap and self.sink_logits is None


class PackAttention:
    """Attention over one pack. Layers with the same sliding `window_size` share an instance.

    A token attends to those at a distance below `window_size`. Unless `is_causal`, branches share no tokens.
    """

    def __init__(self, pack: Pack, dtype: torch.dtype, window_size: int | None, is_causal: bool) -> None:
        self._pack = pack
        self._dtype = dtype
        self._max_length = max(pack.branch_lengths)
        self._window_size = min(window_size or self._max_length, self._max_length)
        self._following_key_count = 0 if is_causal else self._window_size - 1
        self._offsets: torch.Tensor | None = None
        self._mask: torch.Tensor | None = None

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        """Return the attention output. All tensors are [tokens, heads, head_dim]."""
        key = key.index_select(0, self._pack.paths)
        value = value.index_select(0, self._pack.paths)
        head_dim = query.shape[-1]
        can_fuse = options.is_standard and value.shape[-1] == head_dim
        if can_fuse and supports_flash_attention(query.device, query.dtype, head_dim, query.requires_grad):
            return self._compute_with_flash(query, key, value, options)
        with torch.autocast(query.device.type, enabled=False):
            return self._compute_blockwise(query, key, value, options)

    def _compute_with_flash(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        """FlashAttention aligns the queries with the last keys, as a shared prefix requires."""
        pack = self._pack
        if self._offsets is None:
            count_lists = ([1] * pack.branch_count, pack.new_token_counts, pack.branch_lengths)
            offsets = [list(accumulate(counts, initial=0)) for counts in count_lists]
            self._offsets = copy_to_device(torch.tensor(offsets, dtype=torch.int32), query.device)
        last_token_offsets, new_token_offsets, key_offsets = self._offsets
        left_window_size = self._window_size - 1 if self._window_size < self._max_length else -1
        return _run_flash_attention(
            query,
            key,
            value,
            query_offsets=last_token_offsets if options.last_token_only else new_token_offsets,
            key_offsets=key_offsets,
            max_query_length=1 if options.last_token_only else max(pack.new_token_counts),
            max_key_length=self._max_length,
            scale=options.scale,
            window_sizes=(left_window_size, left_window_size if self._following_key_count else 0),
        )

    def _compute_blockwise(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        pack = self._pack
        # Without AMX, the CPU kernel is no faster in bfloat16, and its backward pass is slower.
        dtype = self._dtype if query.is_cuda or has_cpu_feature("amx_bf16") else torch.float32
        if self._mask is None:
            self._mask = self._build_mask(dtype, query.device)

        def split_by_branch(states: torch.Tensor, token_counts: list[int]) -> list[torch.Tensor]:
            return [branch.transpose(0, 1)[None] for branch in states.to(dtype).split(token_counts)]

        outputs = []
        query_counts = [1] * pack.branch_count if options.last_token_only else pack.new_token_counts
        for queries, keys, values in zip(
            split_by_branch(query, query_counts),
            split_by_branch(key, pack.branch_lengths),
            split_by_branch(value, pack.branch_lengths),
            strict=True,
        ):
            query_stop = keys.shape[2] - queries.shape[2]
            for query_block in queries.split(len(self._mask), dim=2):
                key_start = max(0, query_stop + 1 - self._window_size)
                query_stop += query_block.shape[2]
                key_stop = min(keys.shape[2], query_stop + self._following_key_count)
                inputs = query_block, keys[:, :, key_start:key_stop], values[:, :, key_start:key_stop]
                shift = self._max_length - query_stop
                mask = self._mask[-query_block.shape[2] :, key_start + shift : key_stop + shift]
                # CUDA kernels require the mask to start at an aligned address.
                if mask.is_cuda:
                    mask = mask.clone()
                if options.is_standard:
                    output = scaled_dot_product_attention(*inputs, mask, scale=options.scale, enable_gqa=True)
                else:
                    output = _compute_unfused_attention(*inputs, mask, options)
                outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs).to(value.dtype)

    def _build_mask(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Return the additive mask of the last queries, which has every block's mask as a submatrix."""
        key_positions = torch.arange(self._max_length + self._following_key_count, device=device)
        query_positions = key_positions[: self._max_length][-_QUERY_BLOCK_SIZES[device.type] :]
        distances = query_positions[:, None] - key_positions
        is_masked = (distances < -self._following_key_count) | (distances >= self._window_size)
        return torch.zeros_like(distances, dtype=dtype).masked_fill_(is_masked, -torch.inf)


@cache
def supports_flash_attention(
    device: torch.device, dtype: torch.dtype, head_dim: int, requires_grad: bool
) -> bool:
    probe = torch.empty(1, 1, 2, head_dim, device=device, dtype=dtype, requires_grad=requires_grad)
    # The kernel accepts a head_dim that is not a multiple of 8 only if it is padded.
    if not probe.is_cuda or head_dim % 8:
        return False
    return can_use_flash_attention(SDPAParams(probe, probe, probe, None, 0.0, True, False))


def _run_flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_offsets: torch.Tensor,
    key_offsets: torch.Tensor,
    max_query_length: int,
    max_key_length: int,
    scale: float,
    window_sizes: tuple[int, int],
) -> torch.Tensor:
    """Call the operator behind torch's `varlen_attn`, whose own signature changes between releases."""
    return torch.ops.aten._flash_attention_forward(
        *(query, key, value, query_offsets, key_offsets, max_query_length, max_key_length),
        dropout_p=0.0,
        is_causal=window_sizes == (-1, 0),
        return_debug_mask=False,
        scale=scale,
        window_size_left=window_sizes[0],
        window_size_right=window_sizes[1],
    )[0]


def _compute_unfused_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, options: AttentionOptions
) -> torch.Tensor:
    grouped_query = query.unflatten(1, (key.shape[1], -1))
    logits = (grouped_query @ key[:, :, None].mT).float() * options.scale
    if options.softcap:
        logits = (logits / options.softcap).tanh() * options.softcap
    logits = logits + mask
    weights = logits.softmax(-1)
    if options.sink_logits is not None:
        sink_logits = options.sink_logits.view(key.shape[1], -1, 1, 1)
        weights = weights * (logits.logsumexp(-1, keepdim=True) - sink_logits).sigmoid()
    return (weights.to(value.dtype) @ value[:, :, None]).flatten(1, 2)
