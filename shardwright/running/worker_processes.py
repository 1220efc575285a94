"""Notices the death of a local worker process, for which Beam's engine would wait for ever."""

import contextlib
from collections.abc import Callable, Iterator

import psutil

from shardwright import threads
from shardwright.errors import BuildError

_ENDING_SECONDS = 15  # At the end of a job, workers exit a little before it does.


def watcher() -> Callable[[], None]:
    """Call what it gives now and then. That raises once a worker started since has gone."""
    earlier = set(_living())  # Those of a failed job may end at any time.
    seen: set[psutil.Process] = set()
    missing = threads.Stopwatch()

    def look() -> None:
        seen.update(living := set(_living()) - earlier)
        if living == seen:
            missing.reset()
        elif missing.seconds() > _ENDING_SECONDS:
            raise BuildError("A worker died")

    return look


def _living() -> Iterator[psutil.Process]:
    for child in psutil.Process().children(recursive=True):
        # It has just ended, or is another user's and so no worker.
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            if any("sdk_worker_main" in word for word in child.cmdline()):
                yield child
