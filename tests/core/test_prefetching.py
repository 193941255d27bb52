"""`prefetch_items`: order, the bound on reading ahead, errors and cleanup."""

import threading
from itertools import count

import pytest

from prefsmith.core.prefetching import prefetch_items


def test_error_is_raised_after_preceding_items():
    def generate_items():
        yield from (None, 0, [])
        raise KeyError("fourth")

    items = prefetch_items(generate_items(), max_queued_count=8)
    assert [next(items) for _ in range(3)] == [None, 0, []]
    with pytest.raises(KeyError, match="fourth"):
        next(items)


def test_reading_ahead_is_bounded_and_source_is_closed_in_its_thread():
    produced_items, source_threads = [], []
    queue_full = threading.Event()

    def generate_items():
        source_threads.append(threading.current_thread())
        try:
            for item in count():
                produced_items.append(item)
                if item == 3:
                    queue_full.set()
                yield item
        finally:
            source_threads.append(threading.current_thread())

    source = generate_items()
    items = prefetch_items(source, max_queued_count=3)
    assert next(items) == 0 and queue_full.wait(30)
    items.close()
    opening_thread, closing_thread = source_threads
    assert produced_items == [0, 1, 2, 3]
    assert opening_thread is closing_thread and not closing_thread.is_alive()
