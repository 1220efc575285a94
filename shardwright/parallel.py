"""Thread-based mapping that keeps order and bounds the work in flight."""

import collections
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import TypeVar

from shardwright.threads import Pool

Task = TypeVar("Task")
Result = TypeVar("Result")

_MOST_BYTES = 64 << 20


def core_count() -> int:
    """The cores that this process may use, which can be fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def ordered_map(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    threads: int,
    ahead: Callable[[], int] | None = None,
    size: Callable[[Task], int] | None = None,
) -> Generator[Result, None, None]:
    """Yields `function(task)` for each task, in order.

    `ahead()` is how many tasks may be in flight; by default two a thread. It is asked before each
    task, and at 1 the task runs on the caller's thread. Given each result's `size` in bytes, it
    also holds no more than 64 MB, or one result. Closing the generator ends the threads.
    """
    pending: collections.deque[tuple[Future[Result], int]] = collections.deque()
    held = 0
    pool = Pool(threads)
    try:
        for task in tasks:
            limit = ahead() if ahead else 2 * threads
            if limit <= 1 and not pending:
                yield function(task)
                continue
            pending.append((pool.submit(function, task), size(task) if size else 0))
            held += pending[-1][1]
            while pending and (len(pending) >= limit or held >= _MOST_BYTES):
                held -= pending[0][1]
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        # The garbage collector can close us from a pool thread, which cannot wait for itself.
        pool.close()


def prefetched(
    fetch: Callable[[Task], Result],
    tasks: Iterable[Task],
    requests: int,
    size: Callable[[Task], int] | None = None,
) -> Generator[Result, None, None]:
    """`ordered_map` with so many `requests` in flight; with 1, it uses no thread."""
    return ordered_map(fetch, tasks, requests, lambda: 2 * requests - 1, size)
