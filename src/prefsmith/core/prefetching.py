"""Runs an iterator ahead of its consumer, in a background thread."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice


def prefetch_items[Item](items: Generator[Item], max_queued_count: int) -> Generator[Item]:
    """Yield `items`, which a background thread computes up to `max_queued_count` items ahead.

    An exception of `items` is raised after the items that precede it. Only the background thread runs and
    closes `items`, so it may hold resources that belong to one thread, such as an SQLite connection.
    """
    with ThreadPoolExecutor(1, "prefsmith-prefetch") as executor:
        # Each future holds a list of one item, or an empty list once `items` is exhausted.
        futures = deque(executor.submit(list, islice(items, 1)) for _ in range(max_queued_count))
        try:
            while next_items := futures.popleft().result():
                futures.append(executor.submit(list, islice(items, 1)))
                yield next_items[0]
        finally:
            for future in futures:
                future.cancel()
            # At interpreter shutdown the thread has ended, and the executor accepts no work.
            with suppress(RuntimeError):
                executor.submit(items.close)
