"""Implements `Storage` for the local file system."""

import contextlib
import ctypes
import errno
import fcntl
import os
import pathlib
import shutil
import stat
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence

from shardwright.storage import checksums
from shardwright.storage.base import Entry, WriteBytes
from shardwright.util import concurrency

DRAFT = ".draft-"
# A buffer this small stays in the CPU cache between the copy and the checksum.
_BUFFER_SIZE = 1 << 20
_REMOVAL_TRIES = 100
_FLUSHES = 8  # A disk can commit several files at once.
_CANNOT_LINK = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.EOPNOTSUPP, errno.ENOSYS)
_CANNOT_FLUSH = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS)  # As on some network mounts.
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class LocalFile:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        status = os.fstat(self._descriptor)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        self.size = status.st_size
        self.version = _version(status)

    def read(self, offset: int, size: int) -> bytes:
        size = max(0, min(size, self.size - offset))
        data = os.pread(self._descriptor, size, offset)
        # One call returns at most 2 GB.
        while len(data) < size and (
            more := os.pread(self._descriptor, size - len(data), offset + len(data))
        ):
            data += more
        return data

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fills a buffer of bytes, up to the file's end. Returns how many it has read."""
        size = 0
        while size < len(buffer) and (
            more := os.preadv(self._descriptor, [buffer[size:]], offset + size)
        ):
            size += more
        return size


class LocalStorage:
    remote = False
    read_size = _BUFFER_SIZE
    parallel_requests = 1

    def walk(self, root: str, hidden: Callable[[str], bool]) -> Iterator[Entry]:
        # Each folder is queued with its ancestors, so that a link to one is not followed.
        top = pathlib.Path(root).resolve()
        outside = frozenset((each.st_dev, each.st_ino) for each in map(os.stat, top.parents))
        folders = [("", outside)]
        while folders:
            prefix, ancestors = folders.pop()
            folder = os.path.join(root, prefix)
            status = os.stat(folder)
            identity = (status.st_dev, status.st_ino)
            if identity in ancestors:
                continue
            if prefix and os.path.islink(folder.rstrip("/")):
                target = pathlib.Path(folder).resolve()
                if target.is_relative_to(top) and not any(
                    map(hidden, target.parts[len(top.parts) :])
                ):
                    yield Entry(prefix, same_as=f"{target.relative_to(top)}/")
            with os.scandir(folder) as scan:
                children = [child for child in scan if not hidden(child.name)]
            if prefix and not children:
                yield Entry(prefix)
            for child in children:
                path = prefix + child.name
                try:
                    status = child.stat()
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ELOOP):
                        raise
                    yield Entry(path, problem="a broken link")
                    continue
                if stat.S_ISREG(status.st_mode):
                    yield Entry(path, status.st_size, version=_version(status))
                elif stat.S_ISDIR(status.st_mode):
                    folders.append((path + "/", ancestors | {identity}))
                else:
                    yield Entry(path, problem="not a regular file")

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(folder)
        except FileNotFoundError:
            return []

    def has_files(self, folder: str) -> bool:
        return bool(self.names(folder))

    def read(self, path: str) -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    def open(self, path: str) -> LocalFile:
        return LocalFile(path)

    def version(self, path: str) -> int:
        return _version(os.stat(path))

    def size_and_crc32c(self, path: str) -> tuple[int, int]:
        size = crc = 0
        with _with_filename(path), open(path, "rb", buffering=0) as file:
            while data := file.read(_BUFFER_SIZE):
                size += len(data)
                crc = checksums.extend_crc32c(crc, data)
        return size, crc

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[WriteBytes]:
        folder = os.path.dirname(path)
        os.makedirs(folder, exist_ok=True)
        # The name is unique, since Beam may run two attempts of a bundle at once.
        draft = os.path.join(folder, f"{DRAFT}{uuid.uuid4().hex}")
        try:
            with open(draft, "wb", buffering=_BUFFER_SIZE) as file:
                yield file.write
            os.replace(draft, path)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # A write has no path.
                error.filename = error.filename or folder
            raise
        finally:
            self.remove(draft)

    def copy(self, path: str, new_path: str) -> None:
        with open(path, "rb") as file, self.create(new_path) as write:
            while data := file.read(_BUFFER_SIZE):
                write(data)

    def move(self, path: str, new_path: str) -> None:
        os.replace(path, new_path)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)

    def remove_tree(self, folder: str) -> None:
        if os.path.islink(folder) or os.path.isfile(folder):
            os.unlink(folder)
        elif os.path.exists(folder):
            _remove_folder(folder)

    def flush(self, path: str) -> None:
        if not os.path.isdir(path):
            _fsync(path)
        for parent, _, names in os.walk(path, topdown=False):
            paths = (os.path.join(parent, name) for name in names)
            files = [each for each in paths if os.path.isfile(each) and not os.path.islink(each)]
            list(concurrency.ordered_map(_fsync, files, _FLUSHES))
            _fsync(parent)

    def flush_entry(self, path: str) -> None:
        device = os.stat(path).st_dev
        for parent in pathlib.Path(path).parents:
            # A folder that we cannot write in, or on another disk, was not made by this build.
            if parent.stat().st_dev != device or not os.access(parent, os.R_OK | os.W_OK):
                break
            _fsync(str(parent))

    def publish(
        self,
        staged: str,
        target: str,
        markers: Sequence[str],
        on_replace: Callable[[], None],
        stays: Callable[[str], bool] = lambda name: False,
    ) -> None:
        if self.has_files(target):
            _link_staying(target, staged, stays)
            if _exchange(staged, target):
                return
            self.remove_tree(f"{staged}.replaced")
            on_replace()
            os.rename(target, f"{staged}.replaced")
        os.rename(staged, target)

    @contextlib.contextmanager
    def lock(self, path: str) -> Iterator[Callable[[], bool]]:
        """The kernel releases the lock if its holder dies. An empty lock folder is removed."""
        folder = os.path.dirname(path)
        os.makedirs(folder, exist_ok=True)
        with open(path, "wb") as file:
            with _with_filename(path):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

            def still_held() -> bool:
                found = os.path.exists(path)
                return found and os.path.samestat(os.fstat(file.fileno()), os.stat(path))

            if not still_held():  # Its last holder has just removed the file that we opened.
                raise BlockingIOError(path)
            try:
                yield still_held
            finally:
                if still_held():
                    self.remove(path)
                with contextlib.suppress(OSError):  # The folder is not empty.
                    os.rmdir(folder)


def _version(status: os.stat_result) -> int:
    """A program can restore a file's mtime, but not its ctime, which some file systems lack.

    The inode is left out, since a FUSE mount gives one file different inodes over time.
    """
    return status.st_mtime_ns + status.st_ctime_ns


def _remove_folder(folder: str) -> None:
    """Retries, since workers that are still stopping may add or remove files meanwhile."""
    for tries_left in reversed(range(_REMOVAL_TRIES)):
        try:
            shutil.rmtree(folder)
        except OSError as error:
            if not os.path.lexists(folder):
                return
            if not tries_left or error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                raise
        else:
            return


@contextlib.contextmanager
def _with_filename(path: str) -> Iterator[None]:
    """Adds the path to an error from an open file, which has none."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise


def link(path: str, new_path: str) -> None:
    """Gives a file a second name or, where the file system cannot, copies it."""
    try:
        os.link(path, new_path, follow_symlinks=False)
    except OSError as error:
        if error.errno not in _CANNOT_LINK:
            raise
        shutil.copy2(path, new_path, follow_symlinks=False)
        if not os.path.islink(new_path):
            _fsync(new_path)


def evict(path: str) -> None:
    """Drops a flushed file from the page cache, on the systems that allow it."""
    if hasattr(os, "posix_fadvise"):
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _link_staying(target: str, staged: str, stays: Callable[[str], bool], folder: str = "") -> None:
    """Gives `staged` what stays of a folder within `target`, unless it has its own of that name."""
    for name in os.listdir(os.path.join(target, folder)):
        path = os.path.join(folder, name)
        old, new = os.path.join(target, path), os.path.join(staged, path)
        if stays(path) and not os.path.lexists(new):
            os.makedirs(os.path.dirname(new), exist_ok=True)
            _link_tree(old, new)
        elif os.path.isdir(old) and not os.path.islink(old) and not os.path.isfile(new):
            _link_staying(target, staged, stays, path)


def _link_tree(path: str, new_path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.copytree(path, new_path, symlinks=True, copy_function=link)
    else:
        link(path, new_path)


def _fsync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with _with_filename(path):
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_FLUSH:
            raise
    finally:
        os.close(descriptor)


def _exchange(first: str, second: str) -> bool:
    """Swaps two folders atomically. Returns False if the system cannot do that."""
    swap = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if swap is None:
        return False
    if swap(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code), second)
