"""The fast path: runs a decoder on packs, through the attention interface of transformers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
import torch

from prefsmith.model.attention_interface import AttentionRouter, collect_configs
from prefsmith.model.backbone import Backbone, Batch, LayerFunction, PassSettings
from prefsmith.model.fused_layer import FUSED_MODEL_TYPES, FusedLayer
from prefsmith.model.hardware import copy_to_device
from prefsmith.model.long_rope import get_long_rope_threshold, patch_rotary_module
from prefsmith.model.model_parts import get_text_model
from prefsmith.model.ops import convert_rotary_tables
from prefsmith.model.packing import Pack, PackPlanner, Tokens, plan_packs
from prefsmith.model.patching import apply_patches, wrap_forward
from prefsmith.model.prefix_cache import PrefixCache
from prefsmith.model.recurrence import PackRecurrence, find_recurrent_modules

# Families whose first layers form a valid model. In others, weights or scales depend on the layer count.
_TRUNCATABLE_MODEL_TYPES = (*FUSED_MODEL_TYPES, "granite", "qwen3_5_text", "qwen3_5_moe_text")
# Middle layers separate responses better than the last layer, which is specialized for next-token prediction.
_EXIT_DEPTH_FRACTIONS = (0.4, 0.5, 0.6, 0.7, 0.85, 1.0)
_MEAN_POOLING_DEPTH_FRACTION = 0.6


class PackedBackbone(Backbone):
    """Runs the stock layers of any decoder without padding, and computes each shared prefix once."""

    DEFAULT_TOKEN_BUDGETS: ClassVar = {"cpu": 2048, "cuda": 16384}

    def __init__(self, model: Any, settings: PassSettings) -> None:
        super().__init__(model, settings)
        self._decoder = get_text_model(model)
        self._configs = collect_configs(self._decoder)
        self._recurrent_modules = list(map(find_recurrent_modules, self._layers))
        self._planner = PackPlanner(
            self.token_budget,
            getattr(self._config, "pad_token_id", None),
            get_long_rope_threshold(self._config),
        )
        self._prefix_cache: PrefixCache | None = None
        self._kv_bytes_per_token = 0  # Set by each forward pass, the first of which is the load-time check.
        # Smaller packs save fewer activations, and train no slower on a CPU in float32.
        if settings.device.type == "cpu" and settings.dtype == torch.float32:
            self._training_token_budget = self.token_budget * 3 // 8

    def enable_prefix_cache(self, available_bytes: float) -> PrefixCache | None:
        # A recurrent module needs all tokens of a sequence in one pass.
        if not any(self._recurrent_modules):
            self._prefix_cache = PrefixCache(int(available_bytes // self._kv_bytes_per_token))
        return self._prefix_cache

    def get_exit_depths(self) -> list[int | None]:
        if self._config.model_type not in _TRUNCATABLE_MODEL_TYPES:
            return super().get_exit_depths()
        depths = sorted({self._compute_depth(fraction) for fraction in _EXIT_DEPTH_FRACTIONS})
        return [None if depth == len(self._layers) else depth for depth in depths]

    def plan_batches(
        self, groups: Sequence[Sequence[Tokens]], with_gradients: bool = False
    ) -> Iterator[list[int]]:
        return plan_packs(groups, self._training_token_budget if with_gradients else self.token_budget)

    def prepare_batch(self, sequences: Sequence[Tokens]) -> Batch:
        # With a prefix cache, a pack depends on the passes before it.
        if self._prefix_cache:
            return sequences
        return Pack.from_arrays(self._planner.prepare_batch(sequences))

    def get_pack_planner(self) -> PackPlanner | None:
        return None if self._prefix_cache else replace(self._planner, token_budget=self.token_budget)

    def compute_pooled_states(self, batch: Batch) -> torch.Tensor:
        if isinstance(batch, Pack):
            return self._run_decoder(batch)
        sequences = list(map(self._planner.prepare_sequence, batch))
        if self._prefix_cache and (pack := self._prefix_cache.build_pack(sequences)):
            pooled_states = self._run_decoder(pack, self._prefix_cache)
            self._prefix_cache.commit_pack(pack, sequences)
            return pooled_states
        return self._run_decoder(Pack.from_sequences(sequences))

    def compute_features(self, sequences: Sequence[Tokens], response_starts: Sequence[int]) -> torch.Tensor:
        if self._config.model_type not in _TRUNCATABLE_MODEL_TYPES:
            return super().compute_features(sequences, response_starts)
        pack = Pack.from_arrays(self._planner.prepare_batch(sequences))
        last_token_indices, response_indices, response_offsets = (
            copy_to_device(indices, self._device)
            for indices in (
                pack.last_token_indices[pack.branch_indices],
                *_compute_response_indices(pack, response_starts),
            )
        )
        exit_depths = self.get_exit_depths()
        mean_depth = min(self._compute_depth(_MEAN_POOLING_DEPTH_FRACTION), len(self._layers) - 1)
        exit_states, response_means = [], []

        def collect_features(depth: int, hidden_states: torch.Tensor) -> None:
            if depth in exit_depths:
                exit_states.append(self._decoder.norm(hidden_states.to(self._device)[last_token_indices]))
            if depth == mean_depth:
                normalized = self._decoder.norm(hidden_states.to(self._device))
                response_means.append(
                    torch.nn.functional.embedding_bag(response_indices, normalized, response_offsets)
                )

        pooled_states = self._run_decoder(pack, on_layer_input=collect_features)
        return torch.stack([*exit_states, pooled_states, *response_means], dim=1)

    def _compute_depth(self, fraction: float) -> int:
        # transformers cannot run a hybrid that is truncated before its first attention layer.
        min_depth = 1 + self._recurrent_modules.index([])
        return max(min_depth, round(fraction * len(self._layers)))

    def _run_decoder(
        self,
        pack: Pack,
        prefix_cache: PrefixCache | None = None,
        on_layer_input: Callable[[int, torch.Tensor], None] = lambda *_: None,
    ) -> torch.Tensor:
        """Return the final state of each sequence's last token: [sequences, hidden]."""
        router = AttentionRouter(pack, self._dtype, self._configs, is_causal=True, prefix_cache=prefix_cache)
        compute_layer = self._create_layer_function(pack, router)

        def run_layer(index: int, forward: Any, states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            on_layer_input(index, states[0])
            return compute_layer(index, forward, states, *args, **kwargs)

        device_pack = router.get_pack_on_device(self._device)
        token_ids, patches = device_pack.token_ids[None], []
        if max(pack.branch_lengths) > self._planner.long_rope_threshold:
            patches.append(patch_rotary_module(self._decoder.rotary_emb, is_long=token_ids < 0))
            token_ids = torch.maximum(token_ids, ~token_ids)
        attention_score_count = int(np.dot(pack.new_token_counts, pack.branch_lengths))
        with (
            router.activate_routing(),
            apply_patches(patches),
            self._configure_pass(run_layer, len(pack.token_ids), attention_score_count),
        ):
            states = self._decoder(
                input_ids=token_ids,
                position_ids=device_pack.positions[None],
                # Without a mask, transformers would wait for the GPU to search the positions for packing.
                attention_mask=torch.ones_like(token_ids, dtype=torch.bool),
            )[0][0]
        router.check_called()
        self._kv_bytes_per_token = router.kv_bytes_per_token
        return self._select_last_tokens(states, device_pack).float()[device_pack.branch_indices]

    def _create_layer_function(self, pack: Pack, router: AttentionRouter) -> LayerFunction:
        get_recurrence = cache(partial(PackRecurrence, pack, self.token_budget))

        def run_layer(index: int, forward: Any, states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            patches = (
                wrap_forward(module, partial(get_recurrence(states.device).run_module, module))
                for module in self._recurrent_modules[index]
            )
            # Activation checkpointing calls this function again, after the forward pass has ended.
            with router.activate_routing(), apply_patches(patches):
                return forward(states, *args, **kwargs)

        return run_layer

    def _select_last_tokens(self, states: torch.Tensor, pack: Pack) -> torch.Tensor:
        return states[pack.last_token_indices]


class FusedBackbone(PackedBackbone):
    """Replaces the stock layers of `FUSED_MODEL_TYPES` with `FusedLayer`."""

    ACTIVATION_FACTOR = 3.2

    def __init__(self, model: Any, settings: PassSettings) -> None:
        super().__init__(model, settings)
        self._fused_layers = [FusedLayer(layer, settings.dtype) for layer in self._layers]

    def _create_layer_function(self, pack: Pack, router: AttentionRouter) -> LayerFunction:
        get_rotary_embedding = cache(convert_rotary_tables)

        def run_layer(index: int, _: Any, states: torch.Tensor, **kwargs: Any) -> torch.Tensor:
            is_last_layer = index == len(self._layers) - 1
            return self._fused_layers[index].compute_output(
                states[0],
                get_rotary_embedding(*kwargs["position_embeddings"]),
                router,
                kwargs["attention_mask"],
                router.get_pack_on_device(states.device).last_token_indices if is_last_layer else None,
            )

        return run_layer

    def _select_last_tokens(self, states: torch.Tensor, pack: Pack) -> torch.Tensor:
        """The last layer has selected them."""
        return states


def _compute_response_indices(
    pack: Pack, response_starts: Sequence[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the pack indices of all sequences' response tokens, and where each sequence's indices start."""
    paths = pack.split_paths()
    responses = [
        paths[branch][min(start, len(paths[branch]) - 1) :]
        for branch, start in zip(pack.branch_indices.tolist(), response_starts, strict=True)
    ]
    offsets = np.cumsum([0, *map(len, responses[:-1])])
    return torch.from_numpy(np.concatenate(responses)), torch.from_numpy(offsets)
