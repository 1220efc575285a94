"""Records which inputs a worker is reading, so that its death can be traced to them.

Only a local disk is fast enough for a write for each input, so a build into a bucket uses the
temporary folder. A live worker holds a lock on its log, and removes the log when its task ends.
"""

import contextlib
import fcntl
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.writer.workspace import Workspace

_LINE = 1024
_POLL_SECONDS = 0.05


def _folder(workspace: Workspace) -> str:
    if workspace.files.remote:
        return os.path.join(tempfile.gettempdir(), f"shardwright-crash-logs-{workspace.run}")
    return workspace.path("run", "crash-logs")


@contextlib.contextmanager
def enabled(workspace: Workspace) -> Iterator[None]:
    """Makes the workers that see this machine's disk keep logs while the block runs."""
    folder = _folder(workspace)
    os.makedirs(folder, 0o700 if workspace.files.remote else 0o777, exist_ok=True)
    try:
        yield
    finally:
        remove(workspace)


def remove(workspace: Workspace) -> None:
    storage.get_filesystem(folder := _folder(workspace)).remove_tree(folder)


@contextlib.contextmanager
def recording(workspace: Workspace) -> Iterator[Callable[[str], None] | None]:
    """Gives a function that records the input of the calling thread, if logs are on."""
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
            try:
                os.pwrite(file.fileno(), text, line * _LINE)
            except OSError as error:
                raise OSError(error.errno, error.strerror, folder) from error

        try:
            yield record
        finally:
            storage.get_filesystem(folder).remove(f"{folder}/{name}")


def inputs_in_flight(workspace: Workspace, seconds: float = 0) -> list[str]:
    """Returns the inputs that workers were reading when they died, once there are any."""
    deadline = time.monotonic() + seconds
    inputs = _in_unlocked_logs(workspace)
    while not inputs and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        inputs = _in_unlocked_logs(workspace)
    return inputs


def _in_unlocked_logs(workspace: Workspace) -> list[str]:
    folder = _folder(workspace)
    found: list[str] = []
    names = storage.get_filesystem(folder).names(folder)
    for path in (f"{folder}/{name}" for name in names if not name.startswith(".")):
        # The first means that its shard has just ended, and the second that it is being written.
        with contextlib.suppress(FileNotFoundError, BlockingIOError), open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if os.path.exists(path):
                found += filter(None, file.read().decode(errors="replace").split("\0"))
    return sorted(found)


def check_workers(workspace: Workspace) -> None:
    if inputs := inputs_in_flight(workspace):
        raise death_error(inputs)


def death_error(inputs: list[str]) -> BuildError:
    more = f" or one of {len(inputs) - 4} more" if len(inputs) > 4 else ""
    return BuildError(f"A worker died while it was reading {' or '.join(inputs[:4])}{more}")
