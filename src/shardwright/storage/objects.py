"""What GCS and S3 have in common: `Storage` in terms of a few requests to an object store."""

import abc
import collections
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from shardwright.errors import UsageError
from shardwright.storage import checksums, compression, lease
from shardwright.storage.base import Entry, OpenFile, WriteBytes, list_all, remove_files
from shardwright.util import concurrency, terminal

_DEFAULT_REQUESTS = 32
_LISTING_BATCH = 4000  # A smaller folder costs no extra request.
_REPORT_SECONDS = 30


class Metadata(NamedTuple):
    size: int
    version: int
    crc32c: int | None
    is_gzipped: bool = False  # The file is what the object decompresses to.


class RemoteFile:
    """Reads the version of the object that it opened, and fails if that is gone."""

    def __init__(self, files: "ObjectStorage", path: str, found: Metadata) -> None:
        self._files, self._path = files, path
        self.size, self.version, self.crc32c = found.size, found.version, found.crc32c

    def read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self.size)
        if stop <= offset:
            return b""
        try:
            return self._files.download(self._path, self.version, (offset, stop))
        except FileNotFoundError as error:
            why = "it was replaced or removed while it was being read"
            raise FileNotFoundError(f"{self._path}: {why}") from error


class ObjectStorage(abc.ABC):
    remote = True
    read_size = 4 << 20
    requests_variable: str  # The environment variable that sets `parallel_requests`.

    def __init__(self, fail_fast: bool = False) -> None:
        self._fail_fast = fail_fast

    @abc.abstractmethod
    def list_objects(
        self, folder: str, recursive: bool = True, page_size: int | None = None, after: str = ""
    ) -> Iterator[Entry]:
        """Yields the objects under `folder` or, unless `recursive`, its objects and subfolders.

        If the store `is_flat`, objects come in the order of their paths, starting with the first
        one above `after`. Otherwise they come in any order, and `after` must not be given.
        """

    def is_flat(self, folder: str) -> bool:
        """Whether the store promises to be one sorted list of names, with no real folders."""
        return True

    @abc.abstractmethod
    def metadata(self, path: str) -> Metadata: ...

    @abc.abstractmethod
    def download(
        self, path: str, version: int | None = None, span: tuple[int, int] | None = None
    ) -> bytes:
        """Returns an object, or its bytes in `span`. A `version` that is gone is a missing file."""

    @abc.abstractmethod
    def upload(self, path: str, data: bytes, if_version: int | None = None) -> None:
        """Raises FileExistsError unless the object has `if_version`. A missing one has 0."""

    @abc.abstractmethod
    def create(self, path: str) -> contextlib.AbstractContextManager[WriteBytes]: ...

    @abc.abstractmethod
    def copy(self, path: str, new_path: str) -> None: ...

    @abc.abstractmethod
    def remove(self, path: str, if_version: int | None = None) -> None:
        """Does nothing if the object is missing, or if it does not have `if_version`."""

    @property
    def parallel_requests(self) -> int:
        wanted = os.environ.get(self.requests_variable, str(_DEFAULT_REQUESTS))
        if not wanted.isdecimal() or int(wanted) < 1:
            raise UsageError(f"{self.requests_variable} must be at least 1; got {wanted!r}")
        return int(wanted)

    def walk(self, root: str, hidden: Callable[[str], bool]) -> Iterator[Entry]:
        # Other tools mark a folder with an empty object, whether or not the folder is empty.
        marked: set[str] = set()
        parents: set[str] = set()
        found = False
        for entry in _with_progress(self._list_everything(root)):
            found, path = True, entry.path
            names = path.split("/")
            if not path or any(map(hidden, names)):
                continue
            depth = len(names) - path.endswith("/")
            parents.update("/".join(names[:count]) + "/" for count in range(1, depth))
            if path.endswith("/"):
                marked.add(path)
            else:
                yield entry
        if not found:
            raise FileNotFoundError(f"{root}: no object has this prefix")
        yield from map(Entry, marked - parents)

    def names(self, folder: str) -> list[str]:
        def holds_an_object(below: str) -> bool:
            return any(self.list_objects(f"{folder.rstrip('/')}/{below}", page_size=1))

        paths = {entry.path for entry in self.list_objects(folder, recursive=False)}
        folders = [path for path in paths if path.endswith("/")]
        if folders and not self.is_flat(folder):  # A real folder can outlast its objects.
            found = concurrency.ordered_map(holds_an_object, folders, self.parallel_requests)
            paths -= {path for path, holds in zip(folders, found, strict=True) if not holds}
        return sorted({path.split("/")[0] for path in paths} - {""})

    def _list_everything(self, root: str) -> Iterator[Entry]:
        if not self.is_flat(root):
            return self.list_objects(root)
        return list_in_parallel(
            lambda after: self.list_objects(root, after=after), self.parallel_requests
        )

    def has_files(self, folder: str) -> bool:
        return any(entry.path for entry in self.list_objects(folder, page_size=2))

    def read(self, path: str) -> bytes:
        return self.download(path)

    def open(self, path: str) -> OpenFile:
        return self._open(path, self.metadata(path))

    def _open(self, path: str, found: Metadata) -> OpenFile:
        file = RemoteFile(self, path, found)
        return compression.open_gunzipped(path, file) if found.is_gzipped else file

    def version(self, path: str) -> int:
        return self.metadata(path).version

    def size_and_crc32c(self, path: str) -> tuple[int, int]:
        found = self.metadata(path)
        if found.crc32c is not None:
            return found.size, found.crc32c
        crc, file = 0, self._open(path, found)
        for offset in range(0, file.size, self.read_size):
            crc = checksums.extend_crc32c(crc, file.read(offset, self.read_size))
        return file.size, crc

    def move(self, path: str, new_path: str) -> None:
        self.copy(path, new_path)
        self.remove(path)

    def remove_tree(self, folder: str) -> None:
        remove_files(self, folder, [entry.path for entry in self.list_objects(folder)])

    def flush(self, path: str) -> None:  # noqa: B027
        """An object is durable once its upload has ended."""

    def flush_entry(self, path: str) -> None:  # noqa: B027
        """So is its name."""

    def publish(
        self,
        staged: str,
        target: str,
        markers: Sequence[str],
        on_replace: Callable[[], None],
        stays: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """An object store cannot rename a folder, so each file is copied on the server.

        A runner may make two attempts at once, and the slower must not undo the other's work.
        """

        def copy(name: str) -> None:
            self.copy(f"{staged}/{name}", f"{target}/{name}")

        def is_copied(name: str) -> bool:
            wanted = self.size_and_crc32c(f"{staged}/{name}")
            return name in present and wanted == self.size_and_crc32c(f"{target}/{name}")

        names = list_all(self, staged).keys() - set(markers)
        present = list_all(self, target) if self.has_files(target) else {}
        kept = list(filter(is_copied, markers))
        if kept and not all(concurrency.ordered_map(is_copied, names, self.parallel_requests)):
            kept = []
        if markers and kept == list(markers):
            return
        on_replace()
        for name in reversed(markers):
            if name in present and name not in kept:
                self.remove(f"{target}/{name}", present[name].version)
        list(concurrency.ordered_map(copy, names, self.parallel_requests))
        outdated = present.keys() - names - set(markers)
        remove_files(self, target, (name for name in outdated if not stays(name)))
        for name in markers:
            copy(name)

    def lock(self, path: str) -> contextlib.AbstractContextManager[Callable[[], bool]]:
        return lease.hold(self, type(self)(fail_fast=True), path)


def split(path: str) -> tuple[str, str]:
    """Returns the bucket and the object's name."""
    scheme, _, rest = path.partition("://")
    bucket, _, name = rest.partition("/")
    if not (bucket[:1].isalnum() and bucket[-1:].isalnum()):
        raise UsageError(f"{path} does not name a bucket; write {scheme}://BUCKET/PATH")
    return bucket, name


def split_folder(folder: str) -> tuple[str, str]:
    """Returns the bucket and the prefix of the names in a folder."""
    bucket, name = split(folder)
    return bucket, f"{name.rstrip('/')}/" if name else ""


def _with_progress(entries: Iterator[Entry]) -> Iterator[Entry]:
    reported = time.monotonic()
    for count, entry in enumerate(entries, 1):
        if time.monotonic() > reported + _REPORT_SECONDS:
            terminal.tell(f"Listed {count:,} files so far.")
            reported = time.monotonic()
        yield entry


def list_in_parallel(list_after: Callable[[str], Iterator[Entry]], threads: int) -> Iterator[Entry]:
    """Lists a large folder by cutting its names into ranges, and yields each entry once.

    The store must list names in order, and be able to start after any name. Nothing is known
    of the names beforehand, so a range is cut only once it has proved to be long.

    Args:
      list_after: yields the entries after a name, or all of them for "".
      threads: how many ranges to list at once.
    """

    def read_batch(after: str, last: str | None) -> list[Entry]:
        entries = itertools.takewhile(lambda e: last is None or e.path <= last, list_after(after))
        return list(itertools.islice(entries, _LISTING_BATCH))

    pending: collections.deque[tuple[Future[list[Entry]], str | None]] = collections.deque()
    batch, last = read_batch("", None), None
    with contextlib.closing(concurrency.Pool(threads)) as pool:
        while True:
            if len(batch) == _LISTING_BATCH:
                cuts = _cuts(batch[0].path, batch[-1].path, last) if len(pending) < threads else []
                for after, end in zip([batch[-1].path, *cuts], [*cuts, last], strict=True):
                    pending.append((pool.submit(read_batch, after, end), end))
            yield from batch
            if not pending:
                return
            future, last = pending.popleft()
            batch = future.result()


def _cuts(first: str, reached: str, last: str | None) -> list[str]:
    """Returns names between `reached` and `last`, in order: the end of each prefix of a batch.

    After `a/120` to `a/129`, they end the ranges `a/12*`, `a/1*`, `a/*` and so on.
    """
    shared = os.path.commonprefix([first, reached])  # noqa: RUF071  It need not end at a slash.
    ends = {f"{shared[:size]}~" for size in range(len(shared) + 1)}
    return sorted(end for end in ends if reached < end and (last is None or end < last))
