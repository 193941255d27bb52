"""A faster equivalent of the layers of the most common decoders, built from the same modules.

It fuses the operations between matrix multiplications, and can skip the tokens that are not pooled.
"""

from typing import Any

import torch

from prefsmith.model import ops
from prefsmith.model.attention import AttentionOptions
from prefsmith.model.attention_interface import AttentionRouter
from prefsmith.model.ops import RotaryEmbedding

# A short input cannot show that another family has the same layers: some differ only in long sequences.
FUSED_MODEL_TYPES = (
    *("gemma2", "gemma3_text", "llama", "mistral", "mixtral", "olmo2", "olmo3", "phi3"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
)


class FusedLayer:
    """Only matrix multiplications run in `dtype`. The residual stream and the norms are float32."""

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._attention = attention = layer.self_attn
        self._mlp = layer.mlp
        # OLMo normalizes the output of each block, Gemma its input and output, and the others its input.
        self._attention_input_norm = getattr(layer, "input_layernorm", None)
        self._mlp_output_norm = getattr(layer, "post_feedforward_layernorm", None)
        if self._mlp_output_norm:
            self._attention_output_norm = layer.post_attention_layernorm
            self._mlp_input_norm = getattr(layer, "pre_feedforward_layernorm", None)
        else:
            self._attention_output_norm = None
            self._mlp_input_norm = layer.post_attention_layernorm
        self._query_norm = getattr(attention, "q_norm", None)
        self._key_norm = getattr(attention, "k_norm", None)
        self._uses_rotary = getattr(attention, "use_rope", True)
        self._has_merged_projections = hasattr(attention, "qkv_proj")
        self._has_experts = not hasattr(layer.mlp, "down_proj")
        config = attention.config
        self._softcap = attention.attn_logit_softcapping if config.model_type == "gemma2" else None
        self._qkv_sizes = [
            attention.head_dim * head_count
            for head_count in (config.num_attention_heads, *[config.num_key_value_heads] * 2)
        ]

    def compute_output(
        self,
        hidden_states: torch.Tensor,
        rotary: RotaryEmbedding,
        router: AttentionRouter,
        mask: torch.Tensor | None,
        output_indices: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return the layer's output for `hidden_states`, which is [tokens, hidden], as a batch of one.

        With `output_indices`, return only those rows. Other tokens get only their keys and values.
        """
        attention = self._attention
        normalized = self._normalize_input(self._attention_input_norm, hidden_states)
        output_rows = slice(None) if output_indices is None else output_indices
        if self._has_merged_projections:
            query, key, value = attention.qkv_proj(normalized).split(self._qkv_sizes, -1)
            query = query[output_rows]
        else:
            query = attention.q_proj(normalized[output_rows])
            key, value = attention.k_proj(normalized), attention.v_proj(normalized)
        query_rotary = (rotary[0][output_rows], rotary[1][output_rows])
        attention_output = router.compute_attention(
            self._encode_heads(self._query_norm, query, query_rotary),
            self._encode_heads(self._key_norm, key, rotary),
            value.unflatten(-1, (-1, attention.head_dim)),
            mask,
            AttentionOptions(attention.scaling, self._softcap, last_token_only=output_indices is not None),
        )
        attention_output = attention.o_proj(attention_output.flatten(1))
        hidden_states = _add_output(hidden_states[output_rows], self._attention_output_norm, attention_output)
        mlp_output = self._run_mlp(self._normalize_input(self._mlp_input_norm, hidden_states))
        # FSDP warns about an output that is a view, so the batch dimension is added first.
        return _add_output(hidden_states[None], self._mlp_output_norm, mlp_output)

    def _normalize_input(self, norm: Any | None, states: torch.Tensor) -> torch.Tensor:
        return ops.apply_rms_norm(norm, states, self._dtype) if norm else states.to(self._dtype)

    def _encode_heads(self, norm: Any | None, states: torch.Tensor, rotary: RotaryEmbedding) -> torch.Tensor:
        """Split queries or keys into heads, and apply their norm and rotary embedding."""
        head_dim = self._attention.head_dim
        # OLMo normalizes all heads together.
        if norm and len(norm.weight) != head_dim:
            states, norm = ops.apply_rms_norm(norm, states, self._dtype), None
        heads = states.unflatten(-1, (-1, head_dim))
        if not self._uses_rotary:
            return heads
        if (rotary_dim := rotary[0].shape[-1]) == head_dim:
            return ops.apply_rotary_embedding(norm, heads, rotary)
        rotated = ops.apply_rotary_embedding(norm, heads[..., :rotary_dim], rotary)
        return torch.cat([rotated, heads[..., rotary_dim:]], -1)

    def _run_mlp(self, states: torch.Tensor) -> torch.Tensor:
        mlp = self._mlp
        if self._has_experts:
            return mlp(states[None])[0]
        if self._has_merged_projections:
            return mlp.down_proj(ops.apply_gate(mlp.activation_fn, *mlp.gate_up_proj(states).chunk(2, -1)))
        return mlp.down_proj(ops.apply_gate(mlp.act_fn, mlp.gate_proj(states), mlp.up_proj(states)))


def _add_output(residual: torch.Tensor, norm: Any | None, output: torch.Tensor) -> torch.Tensor:
    return residual + (ops.apply_rms_norm(norm, output) if norm else output)
