"""The protocol of a file system, and helpers that work on any implementation of it."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from shardwright.util import concurrency

# A large record is passed as a view, which saves a copy.
WriteBytes = Callable[[bytes | memoryview], object]


class Entry(NamedTuple):
    """A file, or an empty folder if `path` ends in a slash. `path` is relative to the root."""

    path: str
    size: int = 0
    crc32c: int | None = None  # It is set if the listing provides it.
    problem: str | None = None  # The reason that it cannot be read, such as a broken link.
    same_as: str | None = None  # The target of a link to another folder of the same tree.
    version: int | None = None  # The same as `OpenFile.version`.
    is_gzipped: bool = False  # `size` counts the gzip encoding of an object. `walk` never sets it.


class OpenFile(Protocol):
    """A file that threads and forked processes can share. It closes when it is dropped."""

    @property
    def size(self) -> int: ...

    @property
    def version(self) -> int | None:
        """Identifies the content that was opened. A replaced file has a different version."""

    def read(self, offset: int, size: int) -> bytes:
        """Returns fewer than `size` bytes only at the end of the file."""


class Storage(Protocol):
    """A file system. A missing file raises FileNotFoundError, and any other failure OSError."""

    remote: bool
    read_size: int  # The number of bytes to request at a time in a sequential read.

    @property
    def parallel_requests(self) -> int:
        """The number of requests to keep in flight, to hide their latency."""

    def walk(self, root: str, hidden: Callable[[str], bool]) -> Iterator[Entry]:
        """Yields every entry under `root` that has no hidden name, in any order."""

    def names(self, folder: str) -> list[str]:
        """Returns the names directly in `folder`, or an empty list if it is missing."""

    def has_files(self, folder: str) -> bool: ...

    def read(self, path: str) -> bytes: ...

    def open(self, path: str) -> OpenFile: ...

    def version(self, path: str) -> int:
        """Returns a number that changes whenever the file is written or replaced."""

    def size_and_crc32c(self, path: str) -> tuple[int, int]: ...

    def create(self, path: str) -> AbstractContextManager[WriteBytes]:
        """Yields a `write` function. The file appears atomically if the block succeeds."""

    def copy(self, path: str, new_path: str) -> None: ...

    def move(self, path: str, new_path: str) -> None: ...

    def remove(self, path: str) -> None:
        """Removes a file if it exists."""

    def remove_tree(self, folder: str) -> None:
        """Removes a folder and its contents if it exists."""

    def flush(self, path: str) -> None:
        """Waits until a file, or all that is under a folder, would survive a power failure."""

    def flush_entry(self, path: str) -> None:
        """Does the same for the name of a new or renamed file or folder, and of those above it."""

    def publish(
        self,
        staged: str,
        target: str,
        markers: Sequence[str],
        on_replace: Callable[[], None],
        stays: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """Replaces `target` with the files of `staged`. A rerun finishes an interrupted call.

        Args:
          markers: the files by which readers know that a folder is complete. They appear last,
            in this order.
          on_replace: is called before the old content goes, unless the swap is one atomic step.
          stays: says of each path within `target` whether it outlives the old content. If a folder
            stays, so must all that it holds.
        """

    def lock(self, path: str) -> AbstractContextManager[Callable[[], bool]]:
        """Yields a test that the lock is still held. Raises BlockingIOError if it is taken."""


def list_all(files: Storage, folder: str) -> dict[str, Entry]:
    """Returns every file and empty folder under `folder`, hidden ones included."""
    return {entry.path: entry for entry in files.walk(folder, hidden=lambda name: False)}


def remove_files(files: Storage, folder: str, names: Iterable[str]) -> None:
    """Removes files, or empty folders, by the paths that `list_all` gave."""

    def remove(name: str) -> None:
        is_folder = name.endswith("/") and not files.remote
        (files.remove_tree if is_folder else files.remove)(f"{folder}/{name}")

    list(concurrency.ordered_map(remove, names, files.parallel_requests))


class Window:
    """An OpenFile whose offset 0 is the offset `start` of another one."""

    def __init__(self, file: OpenFile, start: int, size: int) -> None:
        self._file, self._start, self.size = file, start, size
        self.version = file.version

    def read(self, offset: int, size: int) -> bytes:
        return self._file.read(self._start + offset, max(0, min(size, self.size - offset)))


class Stream(io.RawIOBase):
    """Adapts an OpenFile to Python's stream interface."""

    def __init__(self, file: OpenFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        data = self._file.read(self._position, self._file.size if size < 0 else size)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()  # Python's own would make a request for every 8 KB.

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
