"""Runs the recurrent modules of a hybrid model, such as linear attention and Mamba, on a pack.

transformers has no differentiable way to continue one recurrent state in several branches. The recurrence
therefore runs on whole branches, and only its linear layers compute a shared prefix once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from prefsmith.model.hardware import copy_to_device
from prefsmith.model.packing import Pack
from prefsmith.model.patching import apply_patches, map_hidden_states

# Bounds the padding in a batch: its longest branch, relative to its shortest.
_MAX_LENGTH_RATIO = 1.5


def find_recurrent_modules(layer: nn.Module) -> list[nn.Module]:
    """Return the children of `layer` that hold a convolution over tokens, as the recurrent modules do."""
    return [
        child for child in layer.children() if any(isinstance(part, nn.Conv1d) for part in child.modules())
    ]


@dataclass(frozen=True)
class _BranchBatch:
    """Branches as the rows of a right-padded batch. A *cell* is an index into the flattened batch."""

    paths: torch.Tensor  # [branches, length], pack indices. Padding repeats a row's last one.
    distinct_cells: torch.Tensor  # [distinct tokens], the first cell that holds each token.
    distinct_indices: torch.Tensor  # [branches, length], into `distinct_cells`.

    def run_linear_layer(self, forward: Callable[..., torch.Tensor], states: torch.Tensor) -> torch.Tensor:
        """Compute each distinct token once. The module is causal, so equal tokens have equal states."""
        if states.shape[:-1] != self.paths.shape:
            return forward(states)
        return forward(states.flatten(0, 1)[self.distinct_cells])[self.distinct_indices]


class PackRecurrence:
    """Runs recurrent modules on the branches of one pack, in batches of about `token_budget` cells."""

    def __init__(self, pack: Pack, token_budget: int, device: torch.device) -> None:
        def to_device(array: NDArray[np.integer]) -> torch.Tensor:
            return copy_to_device(torch.from_numpy(array), device)

        batch_paths = list(_iter_padded_paths(pack, token_budget))
        self._batches = []
        for paths in batch_paths:
            _, distinct_cells, distinct_indices = np.unique(paths, return_index=True, return_inverse=True)
            self._batches.append(_BranchBatch(*map(to_device, (paths, distinct_cells, distinct_indices))))
        self._output_cells = to_device(
            np.unique(np.concatenate(batch_paths, axis=None), return_index=True)[1]
        )

    def run_module(
        self, module: nn.Module, forward: Callable[..., Any], states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Return the output of `forward`, which belongs to `module`, for `states`: [1, tokens, hidden]."""
        linear_layers = [child for child in module.children() if "in_features" in vars(child)]
        batch_outputs = []
        for batch in self._batches:
            with apply_patches(
                (layer, "forward", partial(batch.run_linear_layer, layer.forward)) for layer in linear_layers
            ):
                output = forward(states[0][batch.paths], *args, **kwargs)
            batch_outputs.append((output[0] if isinstance(output, tuple) else output).flatten(0, 1))
        return map_hidden_states(lambda _: torch.cat(batch_outputs)[self._output_cells][None], output)


def _iter_padded_paths(pack: Pack, token_budget: int) -> Iterator[NDArray[np.integer]]:
    """Yield the paths of branches that have similar lengths: [branches, length]."""
    paths = sorted(pack.split_paths(), key=len)
    while paths:
        length = len(paths[-1])
        rows = [paths.pop()]
        while paths and _MAX_LENGTH_RATIO * len(paths[-1]) >= length and len(rows) * length < token_budget:
            rows.append(paths.pop())
        yield np.stack([row[np.minimum(np.arange(length), len(row) - 1)] for row in rows])
