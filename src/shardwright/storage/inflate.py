"""Gives random access to a deflate stream, by resuming from checkpoints of the decompressor.

The whole process shares the checkpoints, since each read of an archive member reopens the archive.
benchmarks/plumbing.py compares this module with indexed_gzip and rapidgzip, which accept a
truncated file.
"""

import bisect
import collections
import contextlib
import operator
import os
import sys
import threading
import zlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.util import concurrency

GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

_CHUNK_SIZE = 16 << 10  # Deflate expands at most 1,032 times, so a chunk gives at most 16 MB.
_MAX_READ = 4 << 20
_FIRST_SPACING = 256 << 10
_MAX_CHECKPOINTS = 2048  # Each takes about 40 KB.
_MAX_RECENT = 32
_LONG_SEEK = 8 << 20


class _Checkpoint(NamedTuple):
    out_offset: int
    in_offset: int
    inflater: Any


class _Checkpoints:
    """Holds evenly spaced checkpoints, and one for each place where a recent read ended.

    When there are too many, it drops every second one and doubles the spacing.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spaced: dict[Hashable, list[_Checkpoint]] = {}
        self._recent: collections.deque[tuple[Hashable, _Checkpoint]]
        self._recent = collections.deque(maxlen=_MAX_RECENT)
        self._spacing = _FIRST_SPACING
        self._count = 0

    def nearest(self, stream: Hashable, offset: int) -> _Checkpoint | None:
        with self._lock:
            spaced = self._spaced.get(stream, [])
            position = bisect.bisect_right(spaced, offset, key=operator.itemgetter(0))
            found = [s for key, s in self._recent if key == stream and s.out_offset <= offset]
            found += spaced[max(0, position - 1) : position]
            return max(found, key=operator.itemgetter(0), default=None)

    def add(self, stream: Hashable, checkpoint: _Checkpoint) -> None:
        with self._lock:
            spaced = self._spaced.get(stream)
            if checkpoint.out_offset < (spaced[-1].out_offset if spaced else 0) + self._spacing:
                return
            self._spaced.setdefault(stream, []).append(_copy(checkpoint))
            self._count += 1
            if self._count > _MAX_CHECKPOINTS:
                self._spaced = {k: each[1::2] for k, each in self._spaced.items() if len(each) > 1}
                self._count = sum(map(len, self._spaced.values()))
                self._spacing *= 2

    def add_recent(self, stream: Hashable, checkpoint: _Checkpoint) -> None:
        with self._lock:
            self._recent.append((stream, checkpoint))

    def forget(self, stream: Hashable) -> None:
        with self._lock:
            self._count -= len(self._spaced.pop(stream, ()))
            self._recent.clear()


_CHECKPOINTS = _Checkpoints()
forget = _CHECKPOINTS.forget
# One thread at a time makes a long seek in a stream, and the others start from its checkpoints.
_SEEKS: dict[Hashable, threading.Lock] = {}
os.register_at_fork(after_in_child=_SEEKS.clear)


class InflatedFile:
    """An OpenFile of unknown size. A read past the end of a zip member raises BadInputError."""

    size = sys.maxsize

    def __init__(self, file: storage.OpenFile, stream: Hashable, gzip: bool) -> None:
        self._file, self._stream, self._gzip = file, stream, gzip
        self.version = file.version

    def measure(self, max_size: int) -> int:
        """Returns the decompressed size, or stops at about `max_size`."""
        saved = _CHECKPOINTS.nearest(self._stream, max_size)
        size = saved.out_offset if saved else 0
        return size + sum(len(data) for _, data in self._chunks(size, max_size))

    def read(self, offset: int, size: int) -> bytes:
        if not size:
            return b""
        stop = offset + size
        with self._turn_to_seek(offset):
            data = b"".join(
                data[max(0, offset - start) : stop - start]
                for start, data in self._chunks(offset, stop)
            )
        if len(data) < size and not self._gzip:
            raise BadInputError("its compressed data is truncated")
        return data

    def _turn_to_seek(self, offset: int) -> contextlib.AbstractContextManager[Any]:
        saved = _CHECKPOINTS.nearest(self._stream, offset)
        if offset - (saved.out_offset if saved else 0) < _LONG_SEEK:
            return contextlib.nullcontext()
        return _SEEKS.setdefault(self._stream, threading.Lock())

    def _chunks(self, offset: int, stop: int) -> Iterator[tuple[int, bytes]]:
        """Yields the offset and the data of each decompressed chunk that overlaps the range."""
        saved = _CHECKPOINTS.nearest(self._stream, offset)
        out_offset, in_offset, inflater = _copy(saved) if saved else (0, 0, self._inflater())
        fetched = memoryview(b"")
        while out_offset < stop and in_offset < self._file.size:
            if not fetched:
                wanted = min(stop - out_offset + _CHUNK_SIZE, _MAX_READ)
                fetched = memoryview(self._file.read(in_offset, wanted))
            chunk, fetched = bytes(fetched[:_CHUNK_SIZE]), fetched[_CHUNK_SIZE:]
            # A copy costs as much as a chunk, so one is made only near the end of the range.
            is_near = out_offset and out_offset + 32 * _CHUNK_SIZE >= stop
            before = _Checkpoint(out_offset, in_offset, inflater.copy()) if is_near else None
            data, inflater = self._inflate(inflater, chunk)
            if out_offset + len(data) > offset:
                yield out_offset, data
            elif offset - out_offset > _LONG_SEEK:
                concurrency.SHARED_STEPS.count += 1
            out_offset, in_offset = out_offset + len(data), in_offset + len(chunk)
            _CHECKPOINTS.add(self._stream, _Checkpoint(out_offset, in_offset, inflater))
            if before and out_offset >= stop:
                _CHECKPOINTS.add_recent(self._stream, before)
        if out_offset < stop and not inflater.eof:
            raise BadInputError("its compressed data is truncated")

    def _inflate(self, inflater: Any, chunk: bytes) -> tuple[bytes, Any]:
        """Decompresses a chunk. A gzip file may hold several streams, followed by padding."""
        data = b""
        try:
            while chunk:
                if inflater.eof:
                    if not self._gzip or not (chunk := chunk.lstrip(b"\0")):
                        break
                    inflater = self._inflater()
                data += inflater.decompress(chunk)
                chunk = inflater.unused_data
        except zlib.error as error:
            raise BadInputError(f"its compressed data is damaged ({error})") from error
        return data, inflater

    def _inflater(self) -> Any:
        return zlib.decompressobj(GZIP_OR_ZLIB if self._gzip else -zlib.MAX_WBITS)


def _copy(checkpoint: _Checkpoint) -> _Checkpoint:
    return checkpoint._replace(inflater=checkpoint.inflater.copy())
