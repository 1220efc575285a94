"""What the rest of the library needs from a file system."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from shardwright import concurrency


class Entry(NamedTuple):
    """A file, or an empty folder if `path` ends in a slash. `path` is relative to the root."""

    path: str
    size: int = 0
    crc32c: int | None = None  # Where the listing gives it for free.
    problem: str | None = None  # Why it cannot be read, such as a broken link.
    same_as: str | None = None  # For a link to another folder of the tree, which is walked too.


class OpenFile(Protocol):
    """Safe to share between threads, and across a fork. Closes when it is dropped."""

    @property
    def size(self) -> int: ...

    @property
    def version(self) -> Hashable:
        """Identifies the content that was opened. A replaced file has a different version."""

    def read(self, offset: int, size: int) -> bytes:
        """Returns fewer than `size` bytes only at the end of the file."""


class Storage(Protocol):
    """A missing file is a FileNotFoundError, and any other failure an OSError."""

    remote: bool
    read_size: int  # How much to ask for at a time when reading in order.

    @property
    def parallel_requests(self) -> int:
        """How many requests to keep in flight, to hide their latency."""

    def walk(self, root: str, hidden: Callable[[str], bool]) -> Iterator[Entry]:
        """Everything under `root`, in any order, less the files and folders with hidden names."""

    def names(self, folder: str) -> list[str]:
        """What lies directly in `folder`; nothing if it is missing."""

    def has_files(self, folder: str) -> bool: ...

    def read(self, path: str) -> bytes: ...

    def open(self, path: str) -> OpenFile: ...

    def size_and_crc32c(self, path: str) -> tuple[int, int]: ...

    def create(self, path: str) -> AbstractContextManager[Callable[[bytes], object]]:
        """Gives a `write` function. The file appears, whole, when the block ends with no error."""

    def copy(self, path: str, new_path: str) -> None: ...

    def move(self, path: str, new_path: str) -> None: ...

    def remove(self, path: str) -> None:
        """Removes a file, if it is there."""

    def remove_tree(self, folder: str) -> None:
        """Removes a folder and all in it, if it is there."""

    def publish(
        self, staged: str, target: str, markers: Sequence[str], on_replace: Callable[[], None]
    ) -> None:
        """Puts the files of `staged` in the place of `target`. A second call finishes a first.

        Args:
          markers: the files by which readers know that a folder is complete. They appear last,
            in this order.
          on_replace: is called before the old content goes, unless the swap is one atomic step.
        """

    def lock(self, path: str) -> AbstractContextManager[Callable[[], bool]]:
        """Raises BlockingIOError if a live process holds it. Gives a test that it is still held."""


def list_all(files: Storage, folder: str) -> dict[str, Entry]:
    """Returns every file and empty folder under `folder`, hidden ones included."""
    return {entry.path: entry for entry in files.walk(folder, hidden=lambda name: False)}


def remove_files(files: Storage, folder: str, names: Iterable[str]) -> None:
    """Removes files, or empty folders, by the paths that `list_all` gave."""

    def remove(name: str) -> None:
        is_folder = name.endswith("/") and not files.remote
        (files.remove_tree if is_folder else files.remove)(f"{folder}/{name}")

    list(concurrency.ordered_map(remove, names, files.parallel_requests))


def publish_by_copy(files: Storage, staged: str, target: str, markers: Sequence[str]) -> None:
    """Implements `Storage.publish` for an object store, which cannot rename a folder."""

    def copy(name: str) -> None:
        files.copy(f"{staged}/{name}", f"{target}/{name}")

    for name in reversed(markers):
        files.remove(f"{target}/{name}")
    names = list_all(files, staged).keys() - set(markers)
    list(concurrency.ordered_map(copy, names, files.parallel_requests))
    remove_files(files, target, list_all(files, target).keys() - names)
    for name in markers:
        copy(name)
