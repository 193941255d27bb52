"""Recovers from an out-of-memory error in a forward or backward pass by halving its batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.progress import log
from prefsmith.model.backbone import Backbone, Batch
from prefsmith.model.hardware import release_freed_memory
from prefsmith.model.packing import Pack, Tokens

# Later batches are limited to this fraction of the one that failed. Halves are uneven, so it exceeds 1/2.
_TOKEN_LIMIT_FRACTION = 2 / 3


@dataclass(frozen=True)
class Microbatch:
    """The input of one pass: groups of equally many sequences, such as pairs. A group is never split."""

    group_indices: Sequence[int]  # The caller's index of each group.
    batch: Batch

    @property
    def token_count(self) -> int:
        return len(self.batch.token_ids) if isinstance(self.batch, Pack) else sum(map(len, self.batch))


class BatchSplitter:
    """Runs passes, and keeps the token limits that out-of-memory errors have revealed."""

    def __init__(self, backbone: Backbone, is_sharded: bool = False) -> None:
        self._backbone = backbone
        self._is_sharded = is_sharded
        self._token_limits = {False: math.inf, True: math.inf}  # By whether gradients are enabled.
        self._is_checkpointing_forced = False

    def run_passes[Result](
        self,
        microbatches: Sequence[Microbatch],
        run_pass: Callable[[Microbatch], Result],
        on_restart: Callable[[], object] = int,
    ) -> list[Result]:
        """Return the results of `run_pass` for `microbatches` in order, each split as far as memory requires.

        An out-of-memory error restarts all passes, because a failed backward pass has already accumulated
        some gradients. `on_restart` must undo the side effects of `run_pass`.

        Raises:
            PrefsmithError: One group does not fit in memory, or a pass of a sharded model does not.
        """
        while True:
            results = []
            for part in (part for microbatch in microbatches for part in self._split_microbatch(microbatch)):
                try:
                    results.append(run_pass(part))
                except RuntimeError as error:
                    # The CPU allocator raises a plain RuntimeError.
                    if not isinstance(error, torch.OutOfMemoryError) and "can't allocate" not in str(error):
                        raise
                    break
            else:
                return results
            # Inside the `except` block, the traceback would keep the activations alive.
            self._reduce_memory_use(part)
            on_restart()
            release_freed_memory()

    def compute_outputs(self, batch: Batch, compute: Callable[[Batch], torch.Tensor]) -> torch.Tensor:
        """Return `compute(batch)`, which has one row per sequence and no side effects."""
        sequence_count = len(batch.branch_indices if isinstance(batch, Pack) else batch)
        outputs = self.run_passes(
            [Microbatch(range(sequence_count), batch)], lambda part: compute(part.batch)
        )
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _split_microbatch(self, microbatch: Microbatch) -> Iterator[Microbatch]:
        group_indices, batch = microbatch.group_indices, microbatch.batch
        if len(group_indices) <= 1 or microbatch.token_count <= self._token_limits[torch.is_grad_enabled()]:
            yield microbatch
            return
        sequences = _list_sequences(batch)
        group_size = len(sequences) // len(group_indices)
        group_ends = np.cumsum(list(map(len, sequences)))[group_size - 1 :: group_size]
        middle = 1 + int(np.abs(group_ends[:-1] - group_ends[-1] / 2).argmin())
        for start, stop in ((0, middle), (middle, len(group_indices))):
            half = sequences[start * group_size : stop * group_size]
            half_batch = self._backbone.prepare_batch(half) if isinstance(batch, Pack) else half
            yield from self._split_microbatch(Microbatch(group_indices[start:stop], half_batch))

    def _reduce_memory_use(self, failed: Microbatch) -> None:
        cause = f"Out of memory in a pass of {failed.token_count:,} tokens"
        is_training = torch.is_grad_enabled()
        if self._is_sharded:
            raise PrefsmithError(
                f"{cause}. With --shard a pass cannot be repeated, because the other processes wait inside "
                f"it. Use more processes, a lower --max-tokens, or --pack-tokens {failed.token_count // 2}. "
                "A new --pack-tokens resumes from the last checkpoint."
            )
        if len(failed.group_indices) > 1:
            self._token_limits[is_training] = token_limit = int(_TOKEN_LIMIT_FRACTION * failed.token_count)
            log.warning("%s. From now on, packs of over %s tokens are halved.", cause, f"{token_limit:,}")
        elif is_training and not self._is_checkpointing_forced:
            self._is_checkpointing_forced = True
            self._backbone.limit_activation_memory(0)
            log.warning("%s. From now on, every pass uses activation checkpointing.", cause)
        else:
            # Halving did not help, so a server's later requests start without a limit.
            self._token_limits[is_training] = math.inf
            longest_length = max(map(len, _list_sequences(failed.batch)))
            remedy = f"Exclude it with a --max-tokens below {longest_length}, or free some memory"
            raise PrefsmithError(
                f"{cause}: one pair does not fit, even with activation checkpointing. {remedy}, for example "
                "with --tune lora or --optimizer adafactor."
                if is_training
                else f"{cause}: one input does not fit. {remedy}."
            )


def _list_sequences(batch: Batch) -> Sequence[Tokens]:
    """Return the sequences from which `batch` was prepared."""
    if not isinstance(batch, Pack):
        return batch
    branches = batch.token_ids[batch.paths].int().split(batch.branch_lengths)
    return [branches[index].numpy() for index in batch.branch_indices.tolist()]
