"""Packs token sequences into a prefix tree, so that shared prefixes are computed once.

Worker processes import this module, and have no torch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Tokens = NDArray[np.int32]
TokenPath = NDArray[np.integer]
EMPTY_PATH: TokenPath = np.empty(0, np.int64)
# The fields of a `Pack` by name, with NumPy arrays in place of tensors.
PackArrays = dict[str, Any]

# Attention gathers a copy of each sequence's keys. This bounds the copies, as a multiple of the token budget.
_MAX_KEYS_PER_TOKEN = 8


def compute_shared_length(first: Tokens, second: Tokens) -> int:
    """Return the length of the longest common prefix."""
    length = min(len(first), len(second))
    mismatch_indices = np.flatnonzero(first[:length] != second[:length])
    return int(mismatch_indices[0]) if len(mismatch_indices) else length


@dataclass(frozen=True)
class Pack:
    """Sequences as a prefix tree, flattened depth first without padding.

    Each distinct sequence is a *branch*. It adds the tokens that follow its common prefix with the previous
    branch. A branch's *path* lists the pack indices of all its tokens, including the shared ones.
    """

    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens], within the token's sequence
    paths: torch.Tensor  # [sum(branch_lengths)], concatenated in branch order
    last_token_indices: torch.Tensor  # [branches]
    branch_indices: torch.Tensor  # [sequences]
    new_token_counts: list[int]  # [branches]
    branch_lengths: list[int]  # [branches]

    @classmethod
    def from_sequences(
        cls,
        sequences: Sequence[Tokens],
        find_cached_path: Callable[[Tokens], TokenPath] | None = None,
        start_index: int = 0,
    ) -> Pack:
        """Build the pack of `sequences`. See `build_pack_arrays` for the arguments."""
        return cls.from_arrays(build_pack_arrays(sequences, find_cached_path, start_index))

    @classmethod
    def from_arrays(cls, arrays: PackArrays) -> Pack:
        import torch

        tensors: dict[str, Any] = {
            name: torch.from_numpy(value) for name, value in arrays.items() if isinstance(value, np.ndarray)
        }
        return cls(**arrays | tensors)

    @property
    def branch_count(self) -> int:
        return len(self.branch_lengths)

    def split_paths(self) -> list[TokenPath]:
        """Return each branch's path. The pack must be on the CPU."""
        return np.split(self.paths.numpy(), np.cumsum(self.branch_lengths)[:-1])

    def to_device(self, device: torch.device) -> Pack:
        from prefsmith.model.hardware import copy_to_device

        tensors: dict[str, Any] = {
            name: copy_to_device(value, device)
            for name, value in vars(self).items()
            if not isinstance(value, list)
        }
        return replace(self, **tensors)


@dataclass(frozen=True)
class PackPlanner:
    """The batching of a packed backbone in inference, in a form that can be sent to a worker process."""

    token_budget: int
    pad_token_id: int | None
    long_rope_threshold: float  # See `long_rope.py`.

    def plan_batches(self, groups: Sequence[Sequence[Tokens]]) -> Iterator[list[int]]:
        return plan_packs(groups, self.token_budget)

    def prepare_batch(self, sequences: Sequence[Tokens]) -> PackArrays:
        return build_pack_arrays(list(map(self.prepare_sequence, sequences)))

    def prepare_sequence(self, sequence: Tokens) -> Tokens:
        """Return the tokens that enter a pack."""
        # transformers pools at the last token that is not `pad_token_id`. Later tokens cannot affect it.
        length = len(sequence)
        while length > 1 and sequence[length - 1] == self.pad_token_id:
            length -= 1
        sequence = sequence[:length]
        # Negative ids mark a sequence with the long rotary frequencies, so it shares no prefix with others.
        return np.minimum(sequence, ~sequence) if length > self.long_rope_threshold else sequence


def build_pack_arrays(
    sequences: Sequence[Tokens],
    find_cached_path: Callable[[Tokens], TokenPath] | None = None,
    start_index: int = 0,
) -> PackArrays:
    """Lay out `sequences` as a prefix tree.

    Args:
        find_cached_path: Returns the path of a sequence's longest prefix that earlier packs computed.
        start_index: The index that paths use for this pack's first token.
    """
    keys = [sequence.tobytes() for sequence in sequences]
    branch_by_key = {key: branch for branch, key in enumerate(sorted(set(keys)))}
    token_ids, positions, paths = [], [], []
    previous_sequence = np.empty(0, np.int32)
    path = EMPTY_PATH
    next_index = start_index
    for key in branch_by_key:
        sequence = np.frombuffer(key, np.int32)
        shared_length = compute_shared_length(previous_sequence, sequence)
        # The last token is always computed, because the reward is pooled there.
        if find_cached_path and len(cached_path := find_cached_path(sequence[:-1])) > shared_length:
            path = cached_path
            shared_length = len(cached_path)
        new_token_count = len(sequence) - shared_length
        token_ids.append(sequence[shared_length:])
        positions.append(np.arange(shared_length, len(sequence)))
        path = np.concatenate([path[:shared_length], np.arange(next_index, next_index + new_token_count)])
        paths.append(path)
        previous_sequence = sequence
        next_index += new_token_count
    return {
        "token_ids": np.concatenate(token_ids, dtype=np.int64),
        "positions": np.concatenate(positions, dtype=np.int64),
        "paths": np.concatenate(paths, dtype=np.int64),
        "last_token_indices": np.array([path[-1] for path in paths], np.int64) - start_index,
        "branch_indices": np.array([branch_by_key[key] for key in keys], np.int64),
        "new_token_counts": [len(tokens) for tokens in token_ids],
        "branch_lengths": [len(path) for path in paths],
    }


def plan_packs(groups: Sequence[Sequence[Tokens]], token_budget: int) -> Iterator[list[int]]:
    """Yield the indices of the `groups` in each pack of about `token_budget` tokens.

    A group is never split. Sorting makes groups with a common prefix adjacent, and a pack exceeds its budget
    rather than recompute a long shared prompt.
    """
    pack_indices: list[int] = []
    token_count = key_count = 0
    previous_sequence = np.empty(0, np.int32)
    for index in sorted(range(len(groups)), key=lambda index: min(map(np.ndarray.tobytes, groups[index]))):
        first, *others = groups[index]
        total_length = sum(map(len, groups[index]))
        packed_length = total_length - sum(compute_shared_length(first, other) for other in others)
        shared_length = compute_shared_length(previous_sequence, first)
        capacity = token_budget + packed_length if shared_length > token_budget // 8 else token_budget
        exceeds_token_limit = token_count + packed_length - shared_length > capacity
        exceeds_key_limit = key_count + total_length > _MAX_KEYS_PER_TOKEN * capacity
        if pack_indices and (exceeds_token_limit or exceeds_key_limit):
            yield pack_indices
            pack_indices = []
            token_count = key_count = shared_length = 0
        pack_indices.append(index)
        token_count += packed_length - shared_length
        key_count += total_length
        previous_sequence = first
    if pack_indices:
        yield pack_indices
