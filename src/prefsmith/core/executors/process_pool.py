"""An executor that yields results in task order and keeps few tasks in memory."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.extras import import_extra
from prefsmith.core.settings.cluster import ClusterSettings

Tasks = Iterable[tuple[Any, ...]]

# Up to this many tasks run in the calling process, which is faster than starting workers.
_MAX_IN_PROCESS_TASKS = 4
MAX_DEFAULT_WORKERS = 16
_IDLE_TIMEOUT_SECONDS = 20
_PARENT_POLL_SECONDS = 0.5


class Executor(ExitStack):
    """Maps a function over tasks in a local process pool.

    A task is the argument tuple of one call. The function is pickled once and can keep state between tasks.
    """

    def __init__(self, worker_count: int | None = None) -> None:
        super().__init__()
        self._worker_count = worker_count

    @classmethod
    def open(cls, settings: ClusterSettings, shared_directory: Path) -> Executor:
        """Return a Ray executor with --ray, else a local one. Tasks read and write in `shared_directory`."""
        if not settings.ray:
            return cls(settings.workers)
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import_extra("ray.data", "--ray")
        from prefsmith.core.executors.ray_data import RayExecutor

        return RayExecutor(settings.ray, settings.workers, shared_directory)

    def map_tasks[Result](self, function: Callable[..., Result], tasks: Tasks) -> Iterator[Result]:
        """Yield `function(*task)` for each of `tasks`, in order."""
        tasks = iter(tasks)
        first_tasks = list(islice(tasks, _MAX_IN_PROCESS_TASKS + 1))
        is_small_job = len(first_tasks) <= _MAX_IN_PROCESS_TASKS
        tasks = chain(iter(first_tasks), tasks)
        del first_tasks
        if is_small_job or self._worker_count == 1 or not can_start_workers():
            yield from (function(*task) for task in tasks)
            return
        pool, worker_count = self._pool_and_size
        with tempfile.NamedTemporaryFile() as pickle_file, translate_worker_errors(BrokenExecutor):
            pickle.dump(function, pickle_file)
            pickle_file.flush()
            futures: deque[Any] = deque()
            for task in tasks:
                futures.append(pool.submit(_run_task, pickle_file.name, *task))
                if len(futures) > worker_count + 1:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()

    def map_with_model[Result](self, function: Callable[..., Result], tasks: Tasks) -> Iterator[Result]:
        """Like `map_tasks`, for a `function` that loads a model, which uses all cores or GPUs by itself."""
        return (function(*task) for task in tasks)

    @cached_property
    def _pool_and_size(self) -> tuple[Any, int]:
        # Unlike the standard library's workers, loky's neither fork threads nor run the user's script again.
        import loky

        worker_count = self._worker_count or min(loky.cpu_count(), MAX_DEFAULT_WORKERS)
        environment = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), "1")
        pool = loky.ProcessPoolExecutor(
            worker_count,
            timeout=_IDLE_TIMEOUT_SECONDS,
            initializer=exit_with_parent,
            initargs=(os.getpid(),),
            env=environment,
        )
        return self.enter_context(pool), worker_count


@contextmanager
def translate_worker_errors(*error_types: type[Exception]) -> Iterator[None]:
    """Convert `error_types`, which indicate a killed worker, into `PrefsmithError`."""
    try:
        yield
    except error_types as error:
        raise PrefsmithError(
            "A worker was killed, most likely for lack of memory. Run the command again with fewer --workers."
        ) from error


def can_start_workers() -> bool:
    """A daemon process, such as a worker of `multiprocessing.Pool`, must not have children."""
    return not multiprocessing.current_process().daemon


def exit_with_parent(parent_pid: int) -> None:
    """End this worker soon after its parent is killed. Otherwise it could block forever on a full pipe."""

    def watch_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


def _run_task(pickle_path: str, *task: Any) -> Any:
    return _load_function(pickle_path)(*task)


@lru_cache(maxsize=1)
def _load_function(pickle_path: str) -> Any:
    # Tasks allocate many objects but no reference cycles, so workers rarely need garbage collection.
    gc.set_threshold(100_000)
    return pickle.loads(Path(pickle_path).read_bytes())
