"""Spreads work over threads. Pillow and ONNX Runtime both release Python's lock."""

import collections
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# Python's own share of the work on a photo would leave further threads waiting.
_MOST_THREADS = 16
_AHEAD_PER_THREAD = 4
_this_thread = threading.local()


def thread_count() -> int:
    """How many threads the caller may keep busy. TensorFlow's variable limits these too."""
    if getattr(_this_thread, "is_worker", False):
        return 1
    return int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or min(_cores(), _MOST_THREADS)


@functools.cache
def _cores() -> int:
    """joblib knows a container's CPU quota. It is slow to import, so it is imported only here."""
    import joblib

    return int(joblib.cpu_count())


def become_worker() -> None:
    """Says that this thread has one core, and that others like it have the rest."""
    _this_thread.is_worker = True


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, with threads that work a few items ahead. The caller's thread reads `items`."""
    threads, waiting = thread_count(), iter(items)
    first = list(itertools.islice(waiting, 2))
    if threads == 1 or len(first) < 2:
        yield from map(work, itertools.chain(first, waiting))
        return
    pending: collections.deque[Future[Result]] = collections.deque()
    pool = ThreadPoolExecutor(threads, initializer=become_worker)
    try:
        for item in itertools.chain(first, waiting):
            pending.append(pool.submit(work, item))
            if len(pending) > threads * _AHEAD_PER_THREAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
