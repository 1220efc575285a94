"""Keeps what was read from a bucket in a local folder, which any number of processes can share.

A file is cached in *segments* of 4 MB. Each is a local file: a table of checksums, and then blocks
of 32 KB. A block counts as cached only if it has the checksum in the table. So readers and writers
need no lock, and a kill, a power failure or a full disk can only cause another download.
"""

import contextlib
import fcntl
import os
import pathlib
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import xxhash

from shardwright.errors import UsageError
from shardwright.storage import checksums
from shardwright.util import terminal
from shardwright.util.options import check_int, parse_size

KEY_LENGTH = 32  # In hexadecimal digits.
_BLOCK_SIZE = 32 << 10
_SEGMENT_SIZE = 4 << 20
_CHECKSUM_SIZE = 8
# The user's folder may hold other files, so only these are ever counted or removed.
_SEGMENT_NAME = re.compile(rf"[0-9a-f]{{{KEY_LENGTH}}}-\w+\.segment")
_USAGE_FILE = "usage"
# A job's checkpoints may need the rest of the disk.
_SHARE_OF_FREE_SPACE = 0.9
_SECONDS_BETWEEN_SCANS = 60


class _Stored(NamedTuple):
    """A segment that a scan has found."""

    last_used: int
    name: str
    size: int


class Cache:
    """A folder of segments, whose sizes add up to at most a limit.

    The segments that were least recently used make room, unless they have a key in `wanted`. An
    epoch reads everything once, so a dataset that replaced its own segments would rarely find any.

    Attributes:
      root: the folder that the user named.
      wanted: the keys of the files that this cache's reader will read again.
    """

    def __init__(self, root: str, limit: int | None) -> None:
        self.root = root
        self.wanted: set[str] = set()
        self._folder = os.path.join(root, "segments")
        self._limit = limit
        self._removable: list[_Stored] = []  # The next to go is last.
        self._next_scan = 0.0
        self._has_warned = False

    def __reduce__(self) -> tuple[object, ...]:
        return Cache, (self.root, self._limit)

    def path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def get(self, key: str) -> bytes | None:
        """Returns what `put` has stored under any text, or None if it is not there intact."""
        name = self._name_of_value(key)
        try:
            with open(self.path(name), "rb") as file:
                checksum, data = file.read(_CHECKSUM_SIZE), file.read()
                _mark_as_used(file.fileno())
        except FileNotFoundError:
            return None
        except OSError as error:
            self.warn(error)
            return None
        return data if checksum == xxhash.xxh3_64_digest(data) else None

    def put(self, key: str, data: bytes) -> None:
        """Stores a value that is only ever read whole, as one segment, if there is room."""
        name = self._name_of_value(key)
        if self.admit(name, _CHECKSUM_SIZE + len(data)):
            self.write(name, {_CHECKSUM_SIZE: data, 0: xxhash.xxh3_64_digest(data)})

    def part_reader(self, key: str) -> Callable[[int, int], bytes | None]:
        """Returns a function of (offset, size) that reads part of what `put` has stored.

        It returns None if the value is not there. The caller must verify what it gets.
        """
        path = self.path(self._name_of_value(key))

        def read(offset: int, size: int) -> bytes | None:
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except OSError:  # `put` reports a folder that cannot be used.
                return None
            try:
                return os.pread(descriptor, size, _CHECKSUM_SIZE + offset)
            finally:
                os.close(descriptor)

        return read

    def admit(self, name: str, size: int) -> bool:
        """Returns whether there is a segment of this name and size, or room for a new one."""
        path = self.path(name)
        if _size_of(path) == size:
            return True
        try:
            with self._usage_file() as usage:
                if _size_of(path) == size:
                    return True
                recorded = os.pread(usage, 8, 0)
                used = int.from_bytes(recorded) if recorded else self._scan()
                used = self._make_room(used, size)
                fits = used + size <= self._room(used)
                # The count comes first. If a kill leaves it too high, the next scan corrects it.
                os.pwrite(usage, (used + size if fits else used).to_bytes(8), 0)
                if fits:
                    try:
                        _reserve(path, size)
                    except OSError:
                        os.pwrite(usage, used.to_bytes(8), 0)
                        pathlib.Path(path).unlink(missing_ok=True)
                        raise
                return fits
        except OSError as error:
            self.warn(error)
            return False

    def write(self, name: str, parts: Mapping[int, bytes | memoryview]) -> None:
        """Writes each part at its offset, in a segment that `admit` has made."""
        try:
            with open(self.path(name), "r+b") as file:
                for offset, data in parts.items():
                    file.seek(offset)
                    file.write(data)
        except FileNotFoundError:
            return  # Another process has just needed its room.
        except OSError as error:
            self.warn(error)

    def discard(self, key: str) -> None:
        """Removes every segment that has this key."""
        try:
            for each in self._list():
                if _key_of(each.name) == key:
                    self._remove(each)
        except OSError as error:
            self.warn(error)

    def warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            terminal.tell(f"Note: reading goes on without the cache in {self.root}: {error}")

    def _name_of_value(self, key: str) -> str:
        digest = checksums.digest(key)[:KEY_LENGTH]
        self.wanted.add(digest)
        return f"{digest}-value.segment"

    @contextlib.contextmanager
    def _usage_file(self) -> Iterator[int]:
        """Locks the file that counts the segments' bytes, and yields its descriptor."""
        os.makedirs(self._folder, exist_ok=True)
        descriptor = os.open(self.path(_USAGE_FILE), os.O_RDWR | os.O_CREAT, 0o666)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Closing would not release the lock if another thread has forked meanwhile.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            yield descriptor

    def _room(self, used: int) -> int:
        """Returns the most bytes that the segments may take, if they now take `used`."""
        on_disk = int(_SHARE_OF_FREE_SPACE * (used + shutil.disk_usage(self._folder).free))
        return on_disk if self._limit is None else min(on_disk, self._limit)

    def _make_room(self, used: int, size: int) -> int:
        """Removes segments until `size` more bytes fit, if it can. Returns the bytes in use."""
        room = self._room(used)
        while size <= room < used + size:
            if not self._removable:
                if time.monotonic() < self._next_scan:
                    break
                used = self._scan()
                if not self._removable:
                    self._next_scan = time.monotonic() + _SECONDS_BETWEEN_SCANS
            else:
                used -= self._remove(self._removable.pop())
        if self._limit is not None and used > self._limit:  # Another job had a higher limit.
            stored = self._list()
            used = sum(each.size for each in stored)
            while stored and used > self._limit:
                used -= self._remove(stored.pop())
        return max(0, used)

    def _scan(self) -> int:
        """Finds the segments that may go, and returns the bytes of all."""
        stored = self._list()
        self._removable = [each for each in stored if _key_of(each.name) not in self.wanted]
        return sum(each.size for each in stored)

    def _list(self) -> list[_Stored]:
        """Returns the segments, with the most recently used first."""
        stored = []
        for name in filter(_SEGMENT_NAME.fullmatch, os.listdir(self._folder)):
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self.path(name))
                stored.append(_Stored(status.st_mtime_ns, name, status.st_size))
        return sorted(stored, reverse=True)

    def _remove(self, stored: _Stored) -> int:
        """Returns the bytes that it freed, which are none if another process was faster."""
        try:
            os.remove(self.path(stored.name))
        except FileNotFoundError:
            return 0
        return stored.size


def open_cache(folder: str | os.PathLike[str] | None, size: str | int | None) -> Cache | None:
    """Checks the `cache_dir` and `cache_size` of `shardwright.open`, and creates the folder."""
    if folder is None:
        if size is not None:
            raise UsageError("cache_size needs cache_dir, the local folder of the cache")
        return None
    limit = parse_size(size) if isinstance(size, str) else size
    if limit is not None:
        check_int("cache_size", limit)
    if not isinstance(folder, str | os.PathLike) or "://" in str(folder) or not str(folder):
        raise UsageError(f"cache_dir must be a local folder; got {folder!r}")
    root = os.path.abspath(os.path.expanduser(folder))
    cache = Cache(root, limit)
    try:
        os.makedirs(root, exist_ok=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UsageError(f"cache_dir {root} cannot be made a folder: {error.strerror}") from error
    except OSError as error:  # The disk may be full.
        cache.warn(error)
    return cache


class _Piece(NamedTuple):
    """Consecutive blocks of one segment. The offsets count from the start of the cached file."""

    name: str
    origin: int  # The offset of the segment's first block.
    length: int  # The bytes in all of the segment's blocks.
    start: int
    stop: int

    @property
    def offsets(self) -> range:
        return range(self.start, self.stop, _BLOCK_SIZE)

    @property
    def file_size(self) -> int:
        return _table_size(self.length) + self.length

    @property
    def checksums_at(self) -> int:
        return _table_size(self.start - self.origin)

    @property
    def blocks_at(self) -> int:
        return _table_size(self.length) + self.start - self.origin


class CachedFile:
    """An `OpenFile` that calls `fetch(offset, size)` for what the cache lacks, once for a read.

    Args:
      cache: where to keep the blocks.
      name: a key of `KEY_LENGTH` digits, a hyphen and a word. Another content needs another.
      size: that of the file.
      fetch: reads the original.
    """

    def __init__(
        self, cache: Cache, name: str, size: int, fetch: Callable[[int, int], bytes]
    ) -> None:
        self._cache, self._name, self._fetch = cache, name, fetch
        self.size = size
        self.version = xxhash.xxh3_64_intdigest(name.encode())

    def read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self.size)
        if stop <= offset:
            return b""
        first = offset - offset % _BLOCK_SIZE
        end = min(stop + -stop % _BLOCK_SIZE, self.size)
        blocks: dict[int, memoryview] = {}
        for piece in self._pieces(first, end):
            blocks.update(self._load(piece))
        offsets = range(first, end, _BLOCK_SIZE)
        missing = [at for at in offsets if at not in blocks]
        if missing:
            start, until = missing[0], min(missing[-1] + _BLOCK_SIZE, end)
            pieces = self._pieces(start, until)
            kept = [each for each in pieces if self._cache.admit(each.name, each.file_size)]
            if not kept:  # Then whole blocks would be a waste.
                return self._fetch(offset, stop - offset)
            fetched = memoryview(self._fetch(start, until - start))
            if len(fetched) != until - start:
                raise OSError(f"A read of {until - start} bytes at {start} gave {len(fetched)}")
            for piece in kept:
                self._store(piece, fetched[piece.start - start : piece.stop - start])
            blocks.update(_blocks(range(start, until, _BLOCK_SIZE), fetched))
        return b"".join(blocks[at][max(0, offset - at) : stop - at] for at in offsets)

    def _pieces(self, start: int, stop: int) -> Iterator[_Piece]:
        for origin in range(start - start % _SEGMENT_SIZE, stop, _SEGMENT_SIZE):
            length = min(_SEGMENT_SIZE, self.size - origin)
            name = f"{self._name}{origin // _SEGMENT_SIZE}.segment"
            yield _Piece(name, origin, length, max(start, origin), min(stop, origin + length))

    def _load(self, piece: _Piece) -> dict[int, memoryview]:
        """Returns the blocks that are cached and intact, by their offsets."""
        try:
            with open(self._cache.path(piece.name), "rb", buffering=0) as file:
                table_size = _table_size(piece.stop - piece.start)
                table = os.pread(file.fileno(), table_size, piece.checksums_at)
                if not any(table):
                    return {}
                data = os.pread(file.fileno(), piece.stop - piece.start, piece.blocks_at)
                _mark_as_used(file.fileno())
        except FileNotFoundError:
            return {}
        except OSError as error:
            self._cache.warn(error)
            return {}
        blocks = _blocks(piece.offsets, memoryview(data))
        return {
            at: block
            for number, (at, block) in enumerate(blocks.items())
            if table.startswith(self._checksum(at, block), number * _CHECKSUM_SIZE)
        }

    def _store(self, piece: _Piece, data: memoryview) -> None:
        blocks = _blocks(piece.offsets, data)
        table = b"".join(self._checksum(at, block) for at, block in blocks.items())
        self._cache.write(piece.name, {piece.blocks_at: data, piece.checksums_at: table})

    def _checksum(self, offset: int, block: memoryview) -> bytes:
        """It also covers the block's file and place."""
        return xxhash.xxh3_64_digest(block, seed=self.version ^ offset)


def _blocks(offsets: range, data: memoryview) -> dict[int, memoryview]:
    return {at: data[at - offsets.start :][:_BLOCK_SIZE] for at in offsets}


def _table_size(length: int) -> int:
    return -(-length // _BLOCK_SIZE) * _CHECKSUM_SIZE


def _reserve(path: str, size: int) -> None:
    """Takes a segment's space at once, since that of a sparse file would still count as free."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:  # macOS lacks it.
            file.write(bytes(max(0, size - file.seek(0, os.SEEK_END))))
        file.truncate(size)


def _mark_as_used(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # Another user's segment may only be read.
        os.utime(descriptor)


def _key_of(name: str) -> str:
    return name.partition("-")[0]


def _size_of(path: str) -> int | None:
    try:
        return os.path.getsize(path)
    except OSError:  # It is missing, or `admit` is about to meet the same error and report it.
        return None
