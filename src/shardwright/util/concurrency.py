"""Thread-based mapping that keeps order and bounds the work in flight."""

import atexit
import collections
import os
import pathlib
import queue
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from shardwright.errors import UsageError

Task = TypeVar("Task")
Result = TypeVar("Result")

_MAX_BYTES = 64 << 20
_CGROUPS, _OWN_CGROUPS = pathlib.Path("/sys/fs/cgroup"), pathlib.Path("/proc/self/cgroup")


def core_count() -> int:
    """Counts the cores that this process may use. An affinity or a CPU quota can limit them."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([cores, *_cpu_quotas()])


def _cpu_quotas() -> Iterator[int]:
    """Yields the quota, in whole cores, of this process's cgroup and of each one above it."""
    for line in _read_text(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, names = _CGROUPS, ["cpu.max"]
        elif "cpu" in controllers.split(","):  # Version 1 has a tree for each controller.
            mount, names = _CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = pathlib.Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            words = " ".join(_read_text(mount / folder / name) for name in names).split()
            if len(words) == 2 and words[0].isdecimal():  # No quota is "max" or -1.
                yield -(-int(words[0]) // int(words[1]))


def _read_text(path: pathlib.Path) -> str:
    """A system without cgroups, or one that hides them, sets no limit that we can know."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def ordered_map(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    threads: int,
    ahead: Callable[[], int] | None = None,
    size: Callable[[Task], int] | None = None,
) -> Generator[Result, None, None]:
    """Yields `function(task)` for each task, in order.

    `ahead()` limits the tasks in flight, by default to two per thread. It is called before each
    task, and at 1 the task runs on the caller's thread. Given each result's `size` in bytes, it
    buffers at most 64 MB, or one result. Closing the generator stops the threads.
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
            while pending and (len(pending) >= limit or held >= _MAX_BYTES):
                held -= pending[0][1]
                yield pool.result(pending.popleft()[0])
        while pending:
            yield pool.result(pending.popleft()[0])
    finally:
        # The garbage collector can close us from a pool thread, which cannot wait for itself.
        pool.close()


def prefetched(
    fetch: Callable[[Task], Result],
    tasks: Iterable[Task],
    requests: int,
    size: Callable[[Task], int] | None = None,
) -> Generator[Result, None, None]:
    """Runs `ordered_map` with `requests` in flight. With 1, it uses no thread."""
    return ordered_map(fetch, tasks, requests, lambda: 2 * requests - 1, size)


# A thread in native code can crash an exiting interpreter, so exit waits this long for tasks.
_EXIT_SECONDS = 2
_POLL_SECONDS = 0.25
_MAX_GAP_SECONDS = 5


class ProcessLock:
    """Has a lock for each process, since a fork could copy one while a thread holds it."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def get(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())


class Steps:
    """Counts the steps of slow work that many tasks wait for, so that none is taken for stuck."""

    count = 0


SHARED_STEPS = Steps()


class Stopwatch:
    """Excludes long gaps, in which the process was suspended. It must be read often."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds, self._last = 0.0, time.monotonic()

    def seconds(self) -> float:
        before, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - before, _MAX_GAP_SECONDS)
        return self._seconds


class Pool:
    def __init__(self, size: int) -> None:
        self._size = size
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._process = os.getpid()
        _POOLS.add(self)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        self._tasks.put((future, function, arguments))
        if len(self._threads) < self._size:
            self._threads.append(
                threading.Thread(target=self._work, name="shardwright", daemon=True)
            )
            self._threads[-1].start()
        return future

    def result(self, future: Future[Result]) -> Result:
        """Waits for a task, unless a fork has left its thread behind."""
        if os.getpid() != self._process:
            raise UsageError("A forked process cannot continue its parent's loop; start a new one")
        return future.result()

    def close(self, finish: bool = False) -> None:
        """Returns at once. It cancels the queued tasks unless `finish` is set."""
        self._closed = not finish
        for _ in self._threads:
            self._tasks.put(None)

    def _work(self) -> None:
        while task := self._tasks.get():
            if self._closed:
                task[0].cancel()
            else:
                _run(*task)
            del task  # Its result may be large.


def in_background(function: Callable[[], Result]) -> Future[Result]:
    pool = Pool(1)
    future = pool.submit(function)
    pool.close(finish=True)
    return future


def interruptibly(function: Callable[[], Result], *checks: Callable[[], None]) -> Result:
    """Calls a blocking function so that Ctrl-C can still interrupt the wait.

    The kernel may signal any thread, but Python acts only when the main one wakes.
    Each of `checks` is polled, and ends the wait if it raises.
    """
    future = in_background(function)
    while not wait([future], _POLL_SECONDS).done:
        for check in checks:
            check()
    return future.result()


def _run(future: Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        future.set_result(function(*arguments))
    except BaseException as error:
        future.set_exception(error)


_POOLS: weakref.WeakSet[Pool] = weakref.WeakSet()


@atexit.register
def _close_pools() -> None:
    pools, deadline = list(_POOLS), time.monotonic() + _EXIT_SECONDS
    for pool in pools:
        pool.close()
    for thread in [thread for pool in pools for thread in pool._threads]:  # noqa: SLF001
        thread.join(max(0, deadline - time.monotonic()))
