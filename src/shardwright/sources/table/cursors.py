"""Lets a read of a block resume where an earlier one stopped."""

import collections
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from shardwright.sources.table.reader import Batches
from shardwright.sources.table.row_batch import RowBatch
from shardwright.util import concurrency


class _Cursor(NamedTuple):
    key: Hashable
    position: int  # That of the first row of `batch`.
    batch: RowBatch
    rest: Iterator[RowBatch]


class Cursors:
    """A block can be parsed only from its start, and may be cut into many items and shards."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parked: collections.deque[_Cursor]
        self._parked = collections.deque(maxlen=concurrency.core_count() + 1)

    def read(self, key: Hashable, skip: int, start: Callable[[], Iterator[RowBatch]]) -> Batches:
        """Yields the block `key` from the row `skip` on. `start` reads it from its first row."""
        with self._lock:
            earlier = [each for each in self._parked if each.key == key and each.position <= skip]
            cursor = max(earlier, key=lambda each: each.position, default=None)
            others = [each for each in self._parked if each is not cursor]
            self._parked = collections.deque(others, self._parked.maxlen)
        rest = cursor.rest if cursor else start()
        position, batch = (cursor.position, cursor.batch) if cursor else (0, next(rest, None))
        try:
            while batch is not None:
                if position + batch.size > skip:
                    yield batch.select(range(max(0, skip - position), batch.size))
                position, batch = position + batch.size, next(rest, None)
        except GeneratorExit:
            assert batch is not None
            with self._lock:
                self._parked.append(_Cursor(key, position, batch, rest))
            raise
