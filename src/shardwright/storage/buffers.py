"""Serves many small reads of an object from few requests."""

import collections
import os
import threading
from collections.abc import Hashable

from shardwright.storage.base import OpenFile

_BLOCK_SIZE = 2 << 20
_MAX_BLOCKS = 16


class Preloaded:
    """An OpenFile that holds one range of another in memory."""

    def __init__(self, file: OpenFile, start: int, stop: int) -> None:
        self._file, self._start = file, start
        self._data = file.read(start, stop - start)
        self.size, self.version = file.size, file.version

    def read(self, offset: int, size: int) -> bytes:
        at = offset - self._start
        if at >= 0 and at + size <= len(self._data):
            return self._data[at : at + size]
        return self._file.read(offset, size)


class _Block:
    def __init__(self) -> None:
        self.lock = threading.Lock()  # Threads that want the same block share one request.
        self.data: bytes | None = None


class _RecentBlocks:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._blocks: collections.OrderedDict[Hashable, _Block] = collections.OrderedDict()

    def get(self, key: Hashable) -> _Block:
        with self._lock:
            block = self._blocks.setdefault(key, _Block())
            self._blocks.move_to_end(key)
            if len(self._blocks) > _MAX_BLOCKS:
                self._blocks.popitem(last=False)
            return block


_RECENT = _RecentBlocks()
os.register_at_fork(after_in_child=_RECENT.clear)


class InBlocks:
    """An OpenFile that reads whole blocks, of which the process keeps the most recent.

    It suits a file that is read from start to end, by readers that each take a small piece.
    """

    def __init__(self, file: OpenFile, path: str) -> None:
        self._file, self._path = file, path
        self.size, self.version = file.size, file.version

    def read(self, offset: int, size: int) -> bytes:
        parts, stop = [], min(offset + size, self.size)
        while offset < stop:
            start = offset - offset % _BLOCK_SIZE
            block = _RECENT.get((self._path, self.version, start))
            with block.lock:
                if block.data is None:
                    block.data = self._file.read(start, _BLOCK_SIZE)
                parts.append(block.data[offset - start : stop - start])
            offset = start + _BLOCK_SIZE
        return b"".join(parts)
