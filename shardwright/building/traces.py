"""Leaves word of the input at hand, so that a worker which dies can be traced to it.

Only a local workspace is quick enough for that. A living worker holds a lock on its trace, and
removes it when its shard ends in any way.
"""

import contextlib
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import wait

import psutil

from shardwright import threads
from shardwright.building.workspace import Workspace
from shardwright.errors import BuildError

_LINE = 1024
_LOOK_SECONDS = 0.25
_ENDING_SECONDS = 15  # At the end of a job, workers exit a little before it does.


@contextlib.contextmanager
def kept(workspace: Workspace) -> Iterator[Callable[[str], None] | None]:
    """Gives a function that records what the calling thread has turned to."""
    if workspace.files.remote:
        yield None
        return
    folder, name = workspace.path("run", "traces"), uuid.uuid4().hex
    os.makedirs(folder, exist_ok=True)
    lines: dict[int, int] = {}
    with open(f"{folder}/.{name}", "wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        os.rename(file.name, f"{folder}/{name}")

        def record(source: str) -> None:
            line = lines.setdefault(threading.get_ident(), len(lines))
            text = source.encode(errors="replace")[-_LINE:].ljust(_LINE, b"\0")
            os.pwrite(file.fileno(), text, line * _LINE)

        try:
            yield record
        finally:
            workspace.files.remove(f"{folder}/{name}")


def of_the_dead(workspace: Workspace) -> list[str]:
    """The inputs at hand when workers ended abruptly."""
    found: list[str] = []
    for name in () if workspace.files.remote else workspace.names("run", "traces"):
        path = workspace.path("run", "traces", name)
        # The first means that its shard has just ended, and the second that it is being written.
        with contextlib.suppress(FileNotFoundError, BlockingIOError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if os.path.exists(path):
                found += filter(None, file.read().decode(errors="replace").split("\0"))
    return sorted(found)


def watch(workspace: Workspace, run: Callable[[], None]) -> None:
    """Beam's local engine waits for ever for a worker process that has died."""
    future = threads.in_background(run)
    seen: set[psutil.Process] = set()
    all_well = time.monotonic()
    while not wait([future], _LOOK_SECONDS).done:
        seen |= (living := set(_worker_processes()))
        if living == seen:
            all_well = time.monotonic()
        if (at_hand := of_the_dead(workspace)) or time.monotonic() - all_well > _ENDING_SECONDS:
            raise death(at_hand)
    future.result()


def _worker_processes() -> Iterator[psutil.Process]:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # It has just ended.
            if any("sdk_worker_main" in word for word in child.cmdline()):
                yield child


def death(at_hand: list[str]) -> BuildError:
    reading = f" while it was reading {' or '.join(at_hand[:4])}" if at_hand else ""
    return BuildError(f"A worker died{reading}")
