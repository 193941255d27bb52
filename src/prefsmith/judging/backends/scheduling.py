"""Interleaves the request loops of several servers in one thread, so the reply store needs no lock."""

from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

# Instead of blocking, it yields its requests in flight. It receives whether another task has any.
type RequestTask[Result] = Generator[list[Future[Any]], bool, Result]


def run_tasks[Result](tasks: Sequence[RequestTask[Result]]) -> list[Result]:
    """Run `tasks` concurrently, and return their results in order. If one raises, the others are closed."""
    results: dict[int, Result] = {}
    futures_by_index: dict[int, list[Future[Any]]] = {}

    def resume_task(index: int) -> None:
        task, is_started = tasks[index], futures_by_index.pop(index, None) is not None
        try:
            futures_by_index[index] = task.send(any(futures_by_index.values())) if is_started else next(task)
        except StopIteration as stop:
            results[index] = stop.value

    with ExitStack() as stack:
        for task in tasks:
            stack.callback(task.close)
        try:
            while len(results) < len(tasks):
                wait(chain.from_iterable(futures_by_index.values()), return_when=FIRST_COMPLETED)
                for index in range(len(tasks)):
                    if index not in results:
                        resume_task(index)
        except KeyboardInterrupt:
            # `close` would wait for the requests in flight.
            for task in tasks:
                with suppress(KeyboardInterrupt):
                    task.throw(KeyboardInterrupt())
            raise
    return [results[index] for index in range(len(tasks))]
