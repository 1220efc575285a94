"""Implements tf.data's interleave, shuffle and batch on tables instead of single records."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from shardwright.util.concurrency import Pool

Tables = Iterator[pa.Table]


def interleaved(files: Iterable[Tables], width: int) -> Tables:
    """Reads `width` files at once, and takes `width` records from each in turn."""
    if width == 1:
        yield from itertools.chain.from_iterable(files)
        return
    pool = Pool(width)
    try:
        waiting = (_Slot(tables, pool) for tables in files)
        slots = list(itertools.islice(waiting, width))
        while slots:
            # Whole rounds that exhaust no file go in one step.
            size = min(slot.fill(width) for slot in slots) // width * width
            if size:
                order = np.arange(len(slots) * size).reshape(len(slots), -1, width).swapaxes(0, 1)
                rows = pa.concat_tables(part for slot in slots for part in slot.take(size))
                yield rows.take(order.ravel())
                continue
            ended = [slot.fill(width) < width for slot in slots]
            yield from (part for slot in slots for part in slot.take(width))
            pairs = zip(slots, ended, strict=True)
            slots = list(
                filter(None, (next(waiting, None) if end else slot for slot, end in pairs))
            )
    finally:
        pool.close()


def shuffled(tables: Tables, buffer_size: int, random: np.random.Generator) -> Tables:
    """Each record is drawn from a pool of at least `buffer_size`, or from all that are left."""
    pool: list[pa.Table] = []
    count = 0
    for table in tables:
        pool.append(table)
        count += len(table)
        # A draw copies the whole pool, so it waits until it can give a fair part of it.
        if count > buffer_size + buffer_size // 4:
            rows, order = pa.concat_tables(pool), random.permutation(count)
            pool, count = [rows.take(order[:buffer_size])], buffer_size
            rows = rows.take(order[buffer_size:])
            yield rows
    if count:
        yield pa.concat_tables(pool).take(random.permutation(count))


def batched(tables: Tables, size: int, drop_remainder: bool) -> Iterator[tuple[pa.Table, int]]:
    """Yields a whole number of batches at a time, with their size."""
    held: list[pa.Table] = []
    count = 0
    for table in tables:
        held.append(table)
        count += len(table)
        if count >= size:
            rows, whole = pa.concat_tables(held), count - count % size
            count -= whole
            held = [rows.slice(whole)] if count else []
            yield rows.slice(0, whole), size
    if count and not drop_remainder:
        yield pa.concat_tables(held), count


class _Slot:
    """A file that is being read, one table ahead, on a thread of the pool."""

    def __init__(self, tables: Tables, pool: Pool) -> None:
        self._tables, self._pool = tables, pool
        self._coming = pool.submit(next, tables, None)
        self._held: list[pa.Table] = []

    def fill(self, count: int) -> int:
        """Returns the number of buffered records, which is below `count` only at the file's end."""
        while sum(map(len, self._held)) < count:
            table = self._coming.result()
            if table is None:
                break
            self._held.append(table)
            self._coming = self._pool.submit(next, self._tables, None)
        return sum(map(len, self._held))

    def take(self, count: int) -> list[pa.Table]:
        if not self._held:
            return []
        rows = pa.concat_tables(self._held)
        self._held = [rows.slice(count)] if count < len(rows) else []
        return [rows.slice(0, count)]
