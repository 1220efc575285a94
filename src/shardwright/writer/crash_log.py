"""Records which inputs a worker is reading, so that its death can be traced to them.

Only a local disk is fast enough for a write for each input, so a build into a bucket uses the
temporary folder. A live worker holds a lock on its log, and removes the log when its task ends.
"""

import contextlib
import fcntl
import functools
import mmap
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.util.terminal import one_line
from shardwright.writer.workspace import Workspace

_LINE = 1024  # Each thread has one, whose text ends at the first zero.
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
def recording(workspace: Workspace, threads: int) -> Iterator[Callable[[str], None] | None]:
    """Gives a function that records the input of the calling thread, if logs are on."""
    folder, name = _folder(workspace), uuid.uuid4().hex
    if not os.path.isdir(folder):
        yield None
        return
    lines: dict[int, int] = {}
    with open(f"{folder}/.{name}", "w+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        os.rename(file.name, f"{folder}/{name}")

        def write(start: int, text: bytes) -> None:
            try:
                while text:
                    size = os.pwrite(file.fileno(), text, start)
                    start, text = start + size, text[size:]
            except OSError as error:
                raise OSError(error.errno, error.strerror, folder) from error

        def record(source: str) -> None:
            start = lines.setdefault(threading.get_ident(), len(lines)) % threads * _LINE
            text = source.encode(errors="backslashreplace")[1 - _LINE :] + b"\0"
            if memory is None:
                write(start, text)
            else:
                memory[start : start + len(text)] = text

        try:
            write(0, bytes(threads * _LINE))  # A full disk must show now, as an error.
            with _mapped(file.fileno()) as memory:
                yield record
        finally:
            storage.get_filesystem(folder).remove(f"{folder}/{name}")


def _mapped(descriptor: int) -> contextlib.AbstractContextManager[mmap.mmap | None]:
    """What is written to a map outlives the process too, and takes no system call."""
    try:
        return mmap.mmap(descriptor, 0)
    except OSError:  # Some network mounts have no shared maps.
        return contextlib.nullcontext()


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
                lines = iter(functools.partial(file.read, _LINE), b"")
                found += (line.partition(b"\0")[0].decode(errors="replace") for line in lines)
    return sorted(map(one_line, set(found) - {""}))


def check_workers(workspace: Workspace) -> None:
    if inputs := inputs_in_flight(workspace):
        raise death_error(inputs)


def death_error(inputs: list[str]) -> BuildError:
    more = f" or one of {len(inputs) - 4} more" if len(inputs) > 4 else ""
    return BuildError(f"A worker died while it was reading {' or '.join(inputs[:4])}{more}")
