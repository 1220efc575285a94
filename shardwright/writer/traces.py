"""Leaves word of the input at hand, so that a worker which dies can be traced to it.

Only a local disk is quick enough for that, so a build into GCS uses the temporary folder. A living
worker holds a lock on its trace, and removes it when its shard ends in any way.
"""

import contextlib
import fcntl
import os
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.writer.workspace import Workspace

_LINE = 1024


def _folder(workspace: Workspace) -> str:
    if workspace.files.remote:
        return os.path.join(tempfile.gettempdir(), f"shardwright-traces-{workspace.run}")
    return workspace.path("run", "traces")


@contextlib.contextmanager
def wanted(workspace: Workspace) -> Iterator[None]:
    """Has the workers that see this machine's disk keep traces."""
    folder = _folder(workspace)
    os.makedirs(folder, 0o700 if workspace.files.remote else 0o777, exist_ok=True)
    try:
        yield
    finally:
        forget(workspace)


def forget(workspace: Workspace) -> None:
    storage.get_filesystem(folder := _folder(workspace)).remove_tree(folder)


@contextlib.contextmanager
def kept(workspace: Workspace) -> Iterator[Callable[[str], None] | None]:
    """Gives a function that records what the calling thread has turned to."""
    folder, name = _folder(workspace), uuid.uuid4().hex
    if not os.path.isdir(folder):
        yield None
        return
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
            storage.get_filesystem(folder).remove(f"{folder}/{name}")


def inputs_in_flight(workspace: Workspace) -> list[str]:
    """The inputs at hand when workers ended abruptly."""
    folder = _folder(workspace)
    found: list[str] = []
    for path in (
        f"{folder}/{name}"
        for name in storage.get_filesystem(folder).names(folder)
        if name[0] != "."
    ):
        # The first means that its shard has just ended, and the second that it is being written.
        with contextlib.suppress(FileNotFoundError, BlockingIOError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if os.path.exists(path):
                found += filter(None, file.read().decode(errors="replace").split("\0"))
    return sorted(found)


def require_no_death(workspace: Workspace) -> None:
    if at_hand := inputs_in_flight(workspace):
        raise death(at_hand)


def death(at_hand: list[str]) -> BuildError:
    more = f" or one of {len(at_hand) - 4} more" if len(at_hand) > 4 else ""
    return BuildError(f"A worker died while it was reading {' or '.join(at_hand[:4])}{more}")
