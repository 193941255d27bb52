"""Ranks and collectives for training under torchrun or `accelerate launch`, or in a single process."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.progress import log
from prefsmith.model.hardware import choose_device, release_freed_memory

# Other ranks wait while rank 0 cleans a pool or exports a large model. torchrun detects dead processes.
_PROCESS_GROUP_TIMEOUT = timedelta(days=2)


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank in the process group. The default is a single process."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    @contextmanager
    def initialize_process_group(cls, device_name: str) -> Iterator[DistributedContext]:
        """Join the process group that the environment describes. Ranks other than 0 log only errors."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield cls()
            return
        if ":" in device_name:
            raise PrefsmithError(
                f"--device {device_name} would put every process on one GPU. Use --device cuda."
            )
        device = choose_device(device_name)
        if is_cuda := device.type == "cuda":
            torch.cuda.set_device(device)
        owns_process_group = not distributed.is_initialized()
        if owns_process_group:
            backend = "cpu:gloo,cuda:nccl" if is_cuda else "gloo"
            distributed.init_process_group(backend, timeout=_PROCESS_GROUP_TIMEOUT)
        context = cls(distributed.get_rank(), distributed.get_world_size())
        if is_cuda:
            context._check_gpus_distinct(str(torch.cuda.get_device_properties(device).uuid))
        previous_log_level = log.level
        log.setLevel(previous_log_level if context.is_main_process else logging.ERROR)
        try:
            yield context
        finally:
            log.setLevel(previous_log_level)
        if owns_process_group:
            distributed.destroy_process_group()

    def _check_gpus_distinct(self, gpu_uuid: str) -> None:
        """Raise on every rank if two ranks use one GPU. NCCL would fail only after a backward pass."""
        gpu_uuids = self.all_gather_objects(gpu_uuid)
        for rank, uuid in enumerate(gpu_uuids):
            if (first_rank := gpu_uuids.index(uuid)) != rank:
                raise PrefsmithError(
                    f"Ranks {first_rank} and {rank} use the same GPU. Start one process per GPU, each with "
                    "its own LOCAL_RANK as torchrun sets it, or use --device cpu."
                )

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_gather_objects(self, value: Any) -> list[Any]:
        """Return every rank's `value`, in rank order. This is also a barrier."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def run_on_main_process[Result](self, job: Callable[[], Result]) -> Result:
        """Run `job` on rank 0 and return its result on every rank.

        Other ranks wait, and execute the functions that `job` passes to `run_on_all_ranks`.
        """
        # Rank 0 broadcasts (function, arguments) for each call, and finally (None, result).
        if self.is_main_process:
            result = job()
            self._broadcast_object((None, result))
            return result
        while True:
            function, payload = self._broadcast_object(None)
            if function is None:
                return payload
            function(*payload, self)
            release_freed_memory()

    def run_on_all_ranks[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function(*arguments, context)` on every rank. Valid only inside `run_on_main_process`."""
        self._broadcast_object((function, arguments))
        return function(*arguments, self)

    def _broadcast_object(self, value: Any) -> Any:
        """Return the `value` of rank 0."""
        objects = [value]
        if self.world_size > 1:
            try:
                distributed.broadcast_object_list(objects, src=0)
            except RuntimeError as error:
                raise PrefsmithError("Another process has stopped. See its error message.") from error
        return objects[0]

    def get_local_indices(self, costs: Sequence[int]) -> range:
        """Return this rank's contiguous range of items, with about 1 / `world_size` of the total cost."""
        midpoints = np.cumsum(costs) - np.divide(costs, 2)
        cost_bounds = np.array([self.rank, self.rank + 1]) * sum(costs) / self.world_size
        start, stop = np.searchsorted(midpoints, cost_bounds)
        return range(start, stop)

    def shard_modules(self, modules: list[Any], dtype: torch.dtype, device: torch.device) -> None:
        """Shard each of `modules` across all ranks with FSDP2."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, share_comm_ctx

        mesh = init_device_mesh(device.type, (self.world_size,))
        # Autocast alone would save an unsharded `dtype` copy of every layer for the backward pass.
        precision_policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in modules:
            fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=precision_policy)
        # With separate buffers, each module would keep its unsharded gradient until the backward pass ends.
        share_comm_ctx(modules)

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """All-reduce the gradients of replicated `parameters`. FSDP reduces those of sharded ones."""
        if self.world_size == 1:
            return
        handles = []
        for parameter in parameters:
            if is_sharded_tensor(parameter):
                continue
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            handles.append(distributed.all_reduce(parameter.grad.div_(self.world_size), async_op=True))
        for handle in handles:
            handle.wait()


def is_sharded_tensor(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def gather_full_tensor(tensor: Any) -> torch.Tensor:
    """Return the unsharded `tensor`. If it is sharded, this is a collective that every rank must call."""
    return tensor.full_tensor() if is_sharded_tensor(tensor) else tensor
