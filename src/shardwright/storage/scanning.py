"""Scans: the reads of payload that a plan needs, such as the headers of a tar file.

Code that lists a source states its scans here, and so need not know where they run. By default they
run on threads. A launcher installs a delegate, which sends them to its workers.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.storage import compression
from shardwright.storage.input_file import FileRange, locate
from shardwright.util import concurrency

# A job takes minutes to start, so a scan that reads this little of its source runs in place.
_SMALL_SHARE, _SMALL_SIZE = 0.002, 256 << 10
_BATCH_SIZE, _BATCH_SCANS = 64 << 20, 512


class Threads(int):
    """A number of threads. No result depends on it, so a kept result serves any other number."""


class Scan(NamedTuple):
    """A call of `function(root, *arguments)` that reads nothing but `files`.

    It may run in another process. So the function must be Shardwright's own, and its arguments and
    result must be plain data.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    files: Sequence[FileRange]


class Batch(NamedTuple):
    """The scans that one worker makes at a time."""

    root: str
    scans: Sequence[Scan]
    threads: int

    def run(self) -> Iterator[Any]:
        """Yields each result. A bad input is a result too, since a build may skip it."""
        return concurrency.ordered_map(self._try, self.scans, self.threads)

    def is_repeatable(self) -> bool:
        """Whether it names the versions of objects. A local time stamp proves nothing."""
        files = [file for scan in self.scans for file in scan.files]
        folders = {locate(self.root, file.path).rpartition("/")[0] for file in files}
        is_remote = all(storage.get_filesystem(folder).remote for folder in folders)
        return is_remote and all(file.version is not None for file in files)

    def _try(self, scan: Scan) -> Any:
        token = _delegate.set(None)  # A scan may itself list or scan files.
        try:
            return scan.function(self.root, *scan.arguments)
        except BadInputError as error:
            return error
        finally:
            _delegate.reset(token)


# It takes the batches and the bytes that they read, and yields the result of each scan in order.
Delegate = Callable[[Iterable[Batch], int], Iterator[Any]]

_delegate: contextvars.ContextVar[Delegate | None] = contextvars.ContextVar("scans", default=None)
_source = contextvars.ContextVar("source", default="")


@contextlib.contextmanager
def delegated(delegate: Delegate | None, source: str = "") -> Iterator[None]:
    """Sends the large scans of this thread to `delegate`, unless a caller has already set one.

    Local files outside `source`, such as a temporary copy, stay here, since no worker sees them.
    """
    delegate_token = _delegate.set(_delegate.get() or delegate)
    source_token = _source.set(source)
    try:
        yield
    finally:
        _delegate.reset(delegate_token)
        _source.reset(source_token)


def is_delegated() -> bool:
    return _delegate.get() is not None


def run(
    root: str, scans: Iterable[Scan], threads: int, size: int, source_size: int
) -> Iterator[Any]:
    """Yields the result, or the BadInputError, of each scan. In all, they read `size` bytes."""
    delegate = _delegate.get()
    is_shared = storage.get_filesystem(root).remote or f"{root}/".startswith(f"{_source.get()}/")
    if delegate and is_shared and size > max(_SMALL_SIZE, _SMALL_SHARE * source_size):
        return delegate(_batches(root, scans, Threads(threads)), size)
    return Batch(root, scans, threads).run()  # type: ignore[arg-type]


def bytes_to_read(files: Iterable[FileRange], head: int | None = None) -> int:
    """Estimates the cost of reading the files, or only the first `head` bytes of each."""
    streams, size = {}, 0
    for file in files:
        if file.packing and is_in_stream(file):
            streams[file.path] = compression.stored_size(file.packing)
        else:
            size += file.size if head is None else min(file.size, head)
    return size + sum(streams.values())


def _batches(root: str, scans: Iterable[Scan], threads: int) -> Iterator[Batch]:
    """Keeps the members of a compressed archive together, since it is read from its start."""
    batch: list[Scan] = []
    size, stream = 0, None
    for scan in scans:
        own = next((file.path for file in scan.files[:1] if is_in_stream(file)), None)
        is_full = size >= _BATCH_SIZE or len(batch) >= _BATCH_SCANS or _starts_a_batch(scan)
        if batch and (own != stream or (is_full and own is None)):
            yield Batch(root, batch, threads)
            batch, size = [], 0
        batch.append(scan)
        size, stream = size + sum(file.size for file in scan.files), own
    if batch:
        yield Batch(root, batch, threads)


def _starts_a_batch(scan: Scan) -> bool:
    """Results are kept by batch. With bounds that follow from names, a new file moves few."""
    share = max(sum(file.size for file in scan.files) / _BATCH_SIZE, 1 / _BATCH_SCANS)
    names = ascii([file.name for file in scan.files[:1]])
    return xxhash.xxh3_64_intdigest(names.encode()) < share * 2**64


def is_in_stream(file: FileRange) -> bool:
    """Whether it lies in a compressed file, which can be read only from its start."""
    return file.codec not in (None, "zip")
