"""Runs the layers of an encoder, such as BERT or ModernBERT, without padding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from prefsmith.model.attention_interface import AttentionRouter, collect_configs
from prefsmith.model.hardware import copy_to_device
from prefsmith.model.packing import Pack, Tokens
from prefsmith.model.padded_backbone import PaddedBackbone
from prefsmith.model.patching import map_hidden_states


class EncoderBackbone(PaddedBackbone):
    """The first layer removes the padding, and the last restores it for the model's own pooling.

    Every token attends to the whole sequence, so no prefix is shared.
    """

    @cached_property
    def _configs(self) -> list[PreTrainedConfig]:
        return collect_configs(self._classifier)

    @contextmanager
    def _configure_batch(self, sequences: Sequence[Tokens]) -> Iterator[None]:
        pack = _concatenate_sequences(sequences)
        router = AttentionRouter(pack, self._dtype, self._configs, is_causal=False)
        padded_shape = len(sequences), max(pack.branch_lengths)
        is_token = np.arange(padded_shape[1]) < np.array(pack.branch_lengths)[:, None]
        rows, positions = copy_to_device(torch.from_numpy(np.array(is_token.nonzero())), self._device)

        def remove_padding(states: torch.Tensor) -> torch.Tensor:
            """`states` is [sequences or 1, length, size]."""
            return states.expand(*padded_shape, -1)[rows.to(states.device), positions.to(states.device)][None]

        def restore_padding(states: torch.Tensor) -> torch.Tensor:
            padded_states = states.new_zeros(*padded_shape, states.shape[-1], device=self._device)
            return padded_states.index_put((rows, positions), states[0].to(self._device))

        def run_layer(index: int, forward: Any, states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if rotary_tables := kwargs.get("position_embeddings"):
                kwargs["position_embeddings"] = tuple(map(remove_padding, rotary_tables))
            # Activation checkpointing calls this function again, after the forward pass has ended.
            with router.activate_routing():
                output = forward(remove_padding(states) if index == 0 else states, *args, **kwargs)
            return map_hidden_states(restore_padding, output) if index == len(self._layers) - 1 else output

        attention_score_count = int(np.square(pack.branch_lengths).sum())
        with (
            router.activate_routing(),
            self._configure_pass(run_layer, len(pack.token_ids), attention_score_count),
        ):
            yield
        router.check_called()


def _concatenate_sequences(sequences: Sequence[Tokens]) -> Pack:
    """Return a pack in which `sequences` keep their order and share no tokens."""
    lengths = list(map(len, sequences))
    return Pack(
        token_ids=torch.from_numpy(np.concatenate(sequences, dtype=np.int64)),
        positions=torch.cat(list(map(torch.arange, lengths))),
        paths=torch.arange(sum(lengths)),
        last_token_indices=torch.tensor(lengths).cumsum(0) - 1,
        branch_indices=torch.arange(len(lengths)),
        new_token_counts=lengths,
        branch_lengths=lengths,
    )
