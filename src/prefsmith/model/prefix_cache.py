"""A key-value cache across forward passes, so that separately scored responses share their prompt."""

from bisect import bisect, insort
from collections.abc import Sequence

import numpy as np
import torch

from prefsmith.model.packing import EMPTY_PATH, Pack, TokenPath, Tokens, compute_shared_length

# Bounds the size of the index: each sequence stores its full path, however few slots it added.
_MAX_PATH_ENTRIES_PER_SLOT = 32


class PrefixCache:
    """Each computed token takes the next slot. The whole cache is cleared when it is full."""

    def __init__(self, slot_count: int) -> None:
        self.reused_token_count = 0
        self._slot_count = slot_count
        self._buffers: dict[int, list[torch.Tensor]] = {}  # By layer, keys and values: [slots, heads, size].
        self.clear_entries()

    def clear_entries(self) -> None:
        self._used_slot_count = 0
        self._path_entry_count = 0
        self._pack_start_slot = 0
        self._sorted_sequences: list[bytes] = []
        self._paths: dict[bytes, TokenPath] = {}

    def build_pack(self, sequences: Sequence[Tokens]) -> Pack | None:
        """Return a pack whose paths are slot indices, or None if it is larger than the cache."""
        pack = Pack.from_sequences(sequences, self._find_longest_prefix_path, self._used_slot_count)
        is_full = self._used_slot_count + len(pack.token_ids) > self._slot_count
        if is_full or self._path_entry_count > _MAX_PATH_ENTRIES_PER_SLOT * self._slot_count:
            self.clear_entries()
            pack = Pack.from_sequences(sequences)
        self._pack_start_slot = self._used_slot_count
        return pack if len(pack.token_ids) <= self._slot_count else None

    def update_layer(
        self, layer_index: int, key: torch.Tensor, value: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """Store `key` and `value` of the latest pack, and return the layer's keys and values in all slots."""
        if layer_index not in self._buffers:
            self._buffers[layer_index] = [
                states.new_empty(self._slot_count, *states.shape[1:]) for states in (key, value)
            ]
        keys, values = self._buffers[layer_index]
        pack_slots = slice(self._pack_start_slot, self._pack_start_slot + len(key))
        keys[pack_slots], values[pack_slots] = key, value
        return keys, values

    def commit_pack(self, pack: Pack, sequences: Sequence[Tokens]) -> None:
        """Make `sequences` available to later packs. Call this after `pack` has run through every layer."""
        paths = pack.split_paths()
        for sequence, branch in zip(sequences, pack.branch_indices.tolist(), strict=True):
            if (sequence_bytes := sequence.tobytes()) not in self._paths:
                insort(self._sorted_sequences, sequence_bytes)
                self._paths[sequence_bytes] = paths[branch].astype(np.int32)
                self._path_entry_count += len(sequence)
        self._used_slot_count += len(pack.token_ids)
        self.reused_token_count += sum(map(len, sequences)) - len(pack.token_ids)

    def _find_longest_prefix_path(self, sequence: Tokens) -> TokenPath:
        index = bisect(self._sorted_sequences, sequence.tobytes())
        paths = (
            self._paths[neighbour][: compute_shared_length(np.frombuffer(neighbour, np.int32), sequence)]
            for neighbour in self._sorted_sequences[max(0, index - 1) : index + 1]
        )
        return max(paths, key=len, default=EMPTY_PATH)
