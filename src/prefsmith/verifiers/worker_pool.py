"""Worker processes that are killed at a timeout.

Signals and threads cannot interrupt C code, and `concurrent.futures` cannot kill a single task.
"""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait
from typing import Any

from prefsmith.core.errors import PrefsmithError
from prefsmith.core.executors.process_pool import MAX_DEFAULT_WORKERS
from prefsmith.verifiers.outcomes import ERROR, TIMEOUT, Abstention, CheckInfo, Outcome, VerifierInput

_LOAD_TIMEOUT_SECONDS = 600
# Starting a worker takes about this long, so a shorter batch gets no further workers.
_SCALE_UP_SECONDS = 1


class _Worker:
    def __init__(self, source: str | bytes, timeout: float) -> None:
        self.connection, child_connection = Pipe()
        descriptor = child_connection.fileno()
        environment = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "prefsmith.verifiers.worker", str(descriptor)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output is reserved for --json.
                pass_fds=[descriptor],
                env=environment,
                start_new_session=True,
            )
        self.is_loaded = False
        self.task_index: int | None = None
        self.deadline = 0.0
        self.send_message((source, timeout), _LOAD_TIMEOUT_SECONDS)

    def send_message(self, message: object, timeout: float) -> None:
        with suppress(ConnectionError):  # `receive_reply` reports a dead worker.
            self.connection.send(message)
        self.deadline = time.monotonic() + timeout

    def receive_reply(self) -> Any:
        """Return the reply, which is due. If there is none, kill the worker and return an `Abstention`."""
        with suppress(EOFError, ConnectionError):
            if not self.connection.poll():
                self.kill_process()
                return Abstention(TIMEOUT, "it exceeded --verifier-timeout")
            return self.connection.recv()
        return Abstention(ERROR, f"its process ended with status {self.kill_process()}")

    def kill_process(self) -> int:
        """Kill the worker and any process that the verifier started. Return the exit status."""
        if not self.connection.closed:
            self.connection.close()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()


class WorkerPool:
    """Runs the verifier `source`, a --verifier value or a pickled callable. It is not thread-safe."""

    def __init__(self, source: str | bytes, name: str, timeout: float, max_workers: int | None) -> None:
        self._source, self._name, self._timeout = source, name, timeout
        self._max_workers = max_workers or min(os.process_cpu_count() or 1, MAX_DEFAULT_WORKERS)
        self._workers = [_Worker(source, timeout)]
        try:
            wait([self._workers[0].connection], _LOAD_TIMEOUT_SECONDS)
            self.info = self._finish_loading(self._workers[0])
        except BaseException:
            self.close()
            raise

    def iter_outcomes(self, items: Sequence[VerifierInput]) -> Generator[tuple[int, Outcome]]:
        """Yield the index and the outcome of each of `items`, in order of completion."""
        pending_indices = deque(range(len(items)))
        remaining_count, start_time = len(items), time.monotonic()
        try:
            while remaining_count:
                self._workers = [worker for worker in self._workers if not worker.connection.closed]
                is_slow = time.monotonic() - start_time > _SCALE_UP_SECONDS
                worker_count = min(self._max_workers, remaining_count) if is_slow else 1
                while len(self._workers) < worker_count:
                    self._workers.append(_Worker(self._source, self._timeout))
                for worker in self._workers:
                    if pending_indices and worker.is_loaded and worker.task_index is None:
                        worker.task_index = pending_indices.popleft()
                        worker.send_message(items[worker.task_index], self._timeout)
                for worker in self._wait_for_workers():
                    if worker.task_index is None:
                        self._finish_loading(worker)
                    else:
                        index, worker.task_index = worker.task_index, None
                        remaining_count -= 1
                        yield index, worker.receive_reply()
        finally:
            if remaining_count:  # A late reply must not be taken for one in the next batch.
                self.close()

    def close(self) -> None:
        for worker in self._workers:
            worker.kill_process()

    def _wait_for_workers(self) -> list[_Worker]:
        """Return the busy workers that have replied, died or passed their deadline."""
        busy = [worker for worker in self._workers if not worker.is_loaded or worker.task_index is not None]
        timeout = min(worker.deadline for worker in busy) - time.monotonic()
        ready = wait([worker.connection for worker in busy], min(timeout, _SCALE_UP_SECONDS))
        return [
            worker for worker in busy if worker.connection in ready or worker.deadline <= time.monotonic()
        ]

    def _finish_loading(self, worker: _Worker) -> CheckInfo:
        if isinstance(reply := worker.receive_reply(), Abstention):
            raise PrefsmithError(
                f"--verifier {self._name} cannot be loaded: {reply.detail}. It must name a function such as "
                "`def verify(response, reference)`."
            )
        worker.is_loaded = True
        return reply
