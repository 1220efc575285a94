"""Gives random access to bzip2, xz and Zstandard files, which cannot be decompressed in part.

Each process decompresses such a file once, into a temporary file called the spool. The spool has no
name, so even a killed process leaves nothing behind. A tar.gz whose members are read in a random
order goes there too, and so does an object of a bucket that would be downloaded several times.
"""

import bz2
import collections
import contextlib
import functools
import io
import logging
import lzma
import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from shardwright.errors import BadInputError, BuildError
from shardwright.storage.base import OpenFile, Stream
from shardwright.util import concurrency

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_LOG = logging.getLogger(__name__)

# `zstd --long=31` needs a window of 2 GB, which takes memory only as the content fills it.
_ZSTD_WINDOW_LOG = 31
_OPENERS: dict[str, Callable[[Any], Any]] = {
    "bzip2": bz2.open,
    "xz": lzma.open,
    "zstd": functools.partial(
        zstd.open, options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
    ),
    "gzip": lambda inflated: inflated,  # The caller passes an InflatedFile.
}
_CHUNK_SIZE, _DOWNLOAD_SIZE = 1 << 20, 4 << 20


class _Spool:
    """One file holds every stream, since archives can outnumber the file descriptors."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self.process: int | None = os.getpid()  # Only this one may append.
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> int:
        with self._lock:
            offset = self._file.tell()
            while data:
                data = data[self._file.write(data) :]
            return offset

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)


class SpooledFile:
    """An OpenFile of decompressed data. Decompression stops once it exceeds `max_size`."""

    def __init__(self, compressed: OpenFile, codec: str, max_size: int, spool: _Spool) -> None:
        self._spool = spool
        self.version = None  # The decompressed copy never changes.
        self._chunk_offsets: list[int] = []
        self.size = 0
        for chunk in _decompress(compressed, codec):
            try:
                self._chunk_offsets.append(spool.append(chunk))
            except OSError as error:
                raise BuildError(
                    f"Cannot decompress a {codec} archive in {tempfile.gettempdir()}: {error}. "
                    "Set TMPDIR to a folder with enough free space"
                ) from error
            self.size += len(chunk)
            concurrency.SHARED_STEPS.count += 1
            if self.size > max_size:
                break

    def read(self, offset: int, size: int) -> bytes:
        parts, stop = [], min(offset + size, self.size)
        while offset < stop:
            chunk, within = divmod(offset, _CHUNK_SIZE)
            wanted = min(_CHUNK_SIZE - within, stop - offset)
            parts.append(self._spool.read(self._chunk_offsets[chunk] + within, wanted))
            offset += wanted
        return b"".join(parts)


class _Downloaded:
    """An OpenFile that keeps each block that it reads of another."""

    def __init__(self, file: OpenFile, spool: _Spool) -> None:
        self._file, self._spool = file, spool
        self.size, self.version = file.size, file.version
        self._places: dict[int, int] = {}  # Those in the spool, by those in the file.
        self._locks: dict[int, threading.Lock] = {}

    def read(self, offset: int, size: int) -> bytes:
        parts, stop = list[bytes](), min(offset + size, self.size)
        while offset < stop:
            start = offset - offset % _DOWNLOAD_SIZE
            wanted = min(start + _DOWNLOAD_SIZE, stop) - offset
            place = self._keep(start)
            if place is None:
                return b"".join([*parts, self._file.read(offset, stop - offset)])
            parts.append(self._spool.read(place + offset - start, wanted))
            offset += wanted
        return b"".join(parts)

    def _keep(self, start: int) -> int | None:
        """Returns where the spool has a block, or None if it can take no more."""
        with self._locks.setdefault(start, threading.Lock()):  # Threads share one request.
            if start not in self._places and self._spool.process == os.getpid():
                data = self._file.read(start, _DOWNLOAD_SIZE)
                if len(data) < min(_DOWNLOAD_SIZE, self.size - start):
                    return None
                try:
                    self._places[start] = self._spool.append(data)
                except OSError as error:
                    _LOG.warning("Cannot keep a download in %s: %s", tempfile.gettempdir(), error)
                    self._spool.process = None
            return self._places.get(start)


class _Cache:
    def __init__(self) -> None:
        self.spool: _Spool | None = None
        self.streams: dict[Hashable, SpooledFile] = {}
        self.downloads: dict[Hashable, _Downloaded | _Spool] = {}  # A spool until it is opened.
        self.locks: dict[Hashable, threading.Lock] = collections.defaultdict(threading.Lock)


_LOCK = threading.Lock()
_cache = _Cache()


def open_spooled(
    key: Hashable, compressed: OpenFile, codec: str, max_size: int, refresh: bool = False
) -> SpooledFile:
    """Decompresses a file, unless this process has a copy under `key` and `refresh` is unset."""
    with _LOCK:
        cache = _cache
        spool = cache.spool = cache.spool or _Spool()
        lock = cache.locks[key]
    with lock:
        if refresh or key not in cache.streams:
            cache.streams[key] = SpooledFile(compressed, codec, max_size, spool)
        return cache.streams[key]


def keep_downloads(keys: Iterable[Hashable]) -> None:
    """Until `release`, `open_download` keeps what is read of these objects."""
    _cache.downloads.update(dict.fromkeys(keys, _Spool()))


@contextlib.contextmanager
def keeping_download(key: Hashable) -> Iterator[None]:
    """Does that for one object, and frees the disk space at the end of the block."""
    downloads = _cache.downloads
    if key in downloads:
        yield
        return
    downloads[key] = _Spool()
    try:
        yield
    finally:
        downloads.pop(key, None)


def keeps_download(key: Hashable) -> bool:
    return key in _cache.downloads


def open_download(key: Hashable, open_object: Callable[[], OpenFile]) -> OpenFile:
    """Returns the object, or what stands in for it if it is kept."""
    cache = _cache
    if key not in cache.downloads:
        return open_object()
    with _LOCK:
        lock = cache.locks[key]
    with lock:
        found = cache.downloads.get(key)
        if isinstance(found, _Spool):
            found = cache.downloads[key] = _Downloaded(open_object(), found)
    return found or open_object()


def free_space() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


@functools.cache
def has_room(size: int) -> bool:
    """Returns whether a process on each core could spool `size` bytes, with as much left over."""
    return 2 * size * concurrency.core_count() <= free_space()


def release() -> None:
    """Frees the disk space as soon as the last reader has finished."""
    global _cache
    _cache = _Cache()


def _after_fork() -> None:
    """The child reads what its parent has spooled, but must not append to the same file."""
    inherited = _cache
    release()
    _cache.streams.update(inherited.streams)
    _cache.downloads.update(inherited.downloads)


os.register_at_fork(after_in_child=_after_fork)


def _decompress(compressed: OpenFile, codec: str) -> Iterator[bytes]:
    try:
        with _OPENERS[codec](io.BufferedReader(Stream(compressed), 4 << 20)) as stream:
            while chunk := stream.read(_CHUNK_SIZE):
                yield chunk
    except EOFError as error:
        raise BadInputError("its compressed data is truncated") from error
    except (lzma.LZMAError, zstd.ZstdError, OSError) as error:
        # Damaged bzip2 raises a bare OSError, which a failure to read the file never is.
        if isinstance(error, OSError) and str(error) != "Invalid data stream":
            raise
        if "requires too much memory" in str(error):
            raise BadInputError(
                "it states a Zstandard window of over 2 GB, which is not supported"
            ) from error
        raise BadInputError(f"its compressed data is damaged ({error})") from error
