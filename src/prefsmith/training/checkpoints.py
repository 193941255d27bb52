"""Saves and restores training state. Each checkpoint is a directory that is written atomically."""

import json
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_json

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.files import write_path_atomically
from prefsmith.training.distributed import DistributedContext
from prefsmith.training.optimizers import get_parameter_state

_PROGRESS_FILE = "progress.json"


class CheckpointManager:
    """`step-N` holds the weights, optimizer state and metrics. `best-N` holds only the weights."""

    def __init__(
        self,
        run_directory: Path,
        distributed: DistributedContext,
        parameters: dict[str, Any],
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self._run_directory = run_directory
        self._distributed = distributed
        self._parameters = parameters
        self._optimizer = optimizer

    def load_latest(self) -> list[dict[str, Any]]:
        """Load the latest checkpoint, if there is one, and return the metrics of its completed steps."""
        latest_path = max(self._run_directory.glob("step-*"), default=None)
        if latest_path is None:
            return []
        metrics = json.loads((latest_path / _PROGRESS_FILE).read_bytes())
        self._load_checkpoint(latest_path, with_optimizer=True)
        return metrics

    def save_latest(self, metrics: list[dict[str, Any]], best_step: int | None) -> None:
        """Save a resumable checkpoint, and remove all others except the weights of `best_step`."""
        name = f"step-{len(metrics):09}"
        self._save_checkpoint(name, metrics)
        if not self._distributed.is_main_process:
            return
        for path in [*self._run_directory.glob("step-*"), *self._run_directory.glob("best-*")]:
            if path.name not in (name, f"best-{best_step}"):
                shutil.rmtree(path)

    def save_best(self, step: int, previous_best_step: int | None) -> None:
        """Save the weights. Remove those of `previous_best_step` unless a resumed run could need them."""
        self._save_checkpoint(f"best-{step}", metrics=None)
        saved_steps = [int(path.name.removeprefix("step-")) for path in self._run_directory.glob("step-*")]
        latest_step = max(saved_steps, default=0)
        if self._distributed.is_main_process and previous_best_step and previous_best_step > latest_step:
            shutil.rmtree(self._run_directory / f"best-{previous_best_step}")

    def load_best(self, step: int) -> None:
        self._load_checkpoint(self._run_directory / f"best-{step}", with_optimizer=False)

    def _get_state_dict(self, with_optimizer: bool) -> dict[str, Any]:
        state_dict = {f"weights/{name}": parameter.detach() for name, parameter in self._parameters.items()}
        if not with_optimizer:
            return state_dict
        for name, parameter in self._parameters.items():
            optimizer_state = get_parameter_state(self._optimizer, parameter)
            state_dict |= {f"{key}/{name}": tensor for key, tensor in optimizer_state.items()}
        return state_dict

    def _save_checkpoint(self, name: str, metrics: list[dict[str, Any]] | None) -> None:
        is_main_process = self._distributed.is_main_process
        writer = write_path_atomically(self._run_directory / name) if is_main_process else nullcontext()
        with writer as local_path:
            # Every rank writes its shards into the main process's temporary directory.
            path = self._distributed.all_gather_objects(local_path)[0]
            with self._open_checkpoint_api(path) as checkpoint_api:
                state_dict = self._get_state_dict(with_optimizer=metrics is not None)
                checkpoint_api.save(state_dict, checkpoint_id=path, no_dist=self._distributed.world_size == 1)
            if is_main_process and metrics is not None:
                (path / _PROGRESS_FILE).write_bytes(to_json(metrics))
        # A barrier: no rank continues before the directory has been renamed.
        self._distributed.all_gather_objects(None)

    def _load_checkpoint(self, path: Path, with_optimizer: bool) -> None:
        with self._open_checkpoint_api(path) as checkpoint_api:
            state_dict = self._get_state_dict(with_optimizer)
            checkpoint_api.load(state_dict, checkpoint_id=path, no_dist=self._distributed.world_size == 1)

    @contextmanager
    def _open_checkpoint_api(self, path: Path) -> Iterator[Any]:
        """Yield `torch.distributed.checkpoint`, and translate its errors about `path`."""
        from torch.distributed import checkpoint  # Slow to import, and a short run saves no checkpoint.

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                yield checkpoint
            except checkpoint.api.CheckpointException as error:
                cause = next(iter(error.failures.values()))[0]
                raise PrefsmithError(
                    f"Cannot save or load the checkpoint {path}: {cause}. "
                    f"Free some disk space, or remove {self._run_directory}."
                ) from None


def remove_run_directory(run_directory: Path) -> None:
    """Remove a finished run's directory, and its parent if that holds no other run."""
    shutil.rmtree(run_directory, ignore_errors=True)
    with suppress(OSError):
        run_directory.parent.rmdir()
