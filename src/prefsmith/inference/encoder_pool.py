"""Worker processes that read, render, tokenize and pack, so that the thread that drives a GPU need not.

Threads would share the interpreter lock, which that thread has to reacquire after each kernel launch.
"""

import gc
import os
import pickle
import signal
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import loky

from prefsmith.core.executors.process_pool import (
    MAX_DEFAULT_WORKERS,
    Tasks,
    can_start_workers,
    exit_with_parent,
)
from prefsmith.core.gc_control import pause_garbage_collection
from prefsmith.core.progress import log

# A worker imports this module before it has hidden torch.
if TYPE_CHECKING:
    from prefsmith.inference.conversations import ConversationEncoder

# Enough for a 0.6B model on an H100.
_WORKERS_PER_GPU = 8
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_VERBOSITY": "error",
}
_PRELOADED_MODULES = ("transformers.tokenization_utils_tokenizers", "prefsmith.inference.row_tasks")

_worker_encoder: ConversationEncoder


def choose_worker_count(gpu_count: int) -> int:
    """Return the number of workers for `gpu_count` GPUs. A model on a CPU needs all the cores itself."""
    if not can_start_workers() or sys.platform == "win32":  # Windows has no signal masks.
        return 0
    core_count = loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(0, min(core_count - 1, _WORKERS_PER_GPU * gpu_count, MAX_DEFAULT_WORKERS))


class EncoderPool:
    """Runs `function(encoder, *task)` in workers, and in the calling process while none is ready.

    Call `start_workers` and `set_encoder` in either order. Workers import transformers in between.
    """

    def __init__(self) -> None:
        self.worker_count = 0
        self._encoder: ConversationEncoder | None = None
        self._resources = ExitStack()
        weakref.finalize(self, self._resources.close)

    def start_workers(self, worker_count: int) -> None:
        """Start `worker_count` processes without waiting for them, unless some were started before."""
        if self.worker_count or not worker_count:
            return
        self._encoder_file = self._resources.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        self._encoder_semaphore = loky.backend.get_context().Semaphore(0)
        self._executor = loky.ProcessPoolExecutor(
            worker_count,
            initializer=_initialize_worker,
            initargs=(os.getpid(), self._encoder_file.name, self._encoder_semaphore),
            env=_WORKER_ENVIRONMENT,
        )
        self._resources.callback(self._executor.shutdown, kill_workers=True)
        self.worker_count = worker_count
        # Workers inherit the mask, so that a signal to the process group reaches only this process.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            self.first_response: Future[Any] = self._executor.submit(int)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        if self._encoder:
            self.set_encoder(self._encoder)

    def set_encoder(self, encoder: ConversationEncoder) -> None:
        self._encoder = encoder
        if self.worker_count and encoder.has_custom_code:  # Workers cannot import it.
            self.stop_workers()
        if self.worker_count:
            pickle.dump(encoder, self._encoder_file)
            self._encoder_file.flush()
            self._encoder_semaphore.release()

    def stop_workers(self) -> None:
        self.worker_count = 0
        self._resources.close()

    def map_tasks[Result](
        self, function: Callable[..., Result], tasks: Tasks, tasks_per_worker: float = 2
    ) -> Iterator[Result]:
        """Yield the result of each of `tasks` in order. Workers run up to `tasks_per_worker` tasks ahead."""
        pending: deque[tuple[Future[Any] | None, tuple[Any, ...]]] = deque()
        for task in tasks:
            future = self._submit_task(function, task)
            pending.append((future, task))
            if not future or len(pending) > max(1, tasks_per_worker * self.worker_count):
                yield self._get_result(function, *pending.popleft())
        while pending:
            yield self._get_result(function, *pending.popleft())

    def run_task[Result](self, function: Callable[..., Result], *task: Any) -> Result:
        """Return the result of one task. Several threads may call this at once."""
        return self._get_result(function, self._submit_task(function, task), task)

    def _submit_task(self, function: Callable[..., Any], task: tuple[Any, ...]) -> Future[Any] | None:
        """Return the future to pass to `_get_result`, or None if no worker is ready."""
        if not (self.worker_count and self.first_response.done()):
            return None
        try:
            return self._executor.submit(_call_with_encoder, function, *task)
        except BrokenExecutor:
            self._stop_broken_workers()
            return None

    def _get_result[Result](
        self, function: Callable[..., Result], future: Future[Any] | None, task: tuple[Any, ...]
    ) -> Result:
        """Wait for `future`. If there is none, or no worker can run `task`, run it in this process."""
        assert self._encoder
        if future and not isinstance(error := future.exception(), pickle.PicklingError):
            if not isinstance(error, BrokenExecutor):
                result, omitted_fields = future.result()
                self._encoder.renderer.record_omitted_fields(omitted_fields)
                return result
            self._stop_broken_workers()
        return function(self._encoder, *task)

    def _stop_broken_workers(self) -> None:
        if self.worker_count:
            self.stop_workers()
            log.warning("A worker process ended unexpectedly. Continuing without workers, which is slower.")


def _initialize_worker(parent_pid: int, encoder_path: str, encoder_semaphore: Any) -> None:
    global _worker_encoder
    exit_with_parent(parent_pid)
    # Marks torch as not installed. Some versions of transformers would import it, which takes seconds.
    sys.modules["torch"] = None  # type: ignore[assignment]
    log.disabled = True
    with pause_garbage_collection():
        for name in _PRELOADED_MODULES:
            import_module(name)
        with encoder_semaphore:
            pickled_encoder = Path(encoder_path).read_bytes()
        _worker_encoder = pickle.loads(pickled_encoder)
        gc.freeze()


def _call_with_encoder(function: Callable[..., Any], *task: Any) -> tuple[Any, set[str]]:
    return function(_worker_encoder, *task), _worker_encoder.renderer.omitted_fields
