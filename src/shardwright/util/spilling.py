"""Keeps a very long list in a temporary file, so that a listing needs little memory.

A short list stays a plain `list`. Lists that are derived from a spilled one are spilled too.
"""

import array
import bisect
import copy
import io
import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from isal import isal_zlib

Entry = TypeVar("Entry")

# These count entries of a few hundred bytes, such as a file or an item.
MAX_IN_MEMORY = 1 << 20
_CHUNK_SIZE = 1024
_SORTED_AT_ONCE = 1 << 17


class _TuplePickler(pickle.Pickler):
    """Makes named tuples load without a call into Python, which would double the time."""

    def reducer_override(self, value: Any) -> Any:
        is_named = isinstance(value, tuple) and hasattr(value, "_fields")
        return (tuple.__new__, (type(value), tuple(value))) if is_named else NotImplemented


class _Chunks:
    """A nameless file of pickled lists, which any thread or forked process can read."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array.array("q", [0])
        self._last: tuple[int, list[Any]] = -1, []

    def add(self, entries: list[Any]) -> int:
        """Returns the number of the new chunk."""
        _TuplePickler(pickled := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(entries)
        data = memoryview(isal_zlib.compress(pickled.getbuffer(), 1))
        self._offsets.append(self._offsets[-1] + len(data))
        while data:
            data = data[self._file.write(data) :]
        return len(self._offsets) - 2

    def read(self, number: int) -> list[Any]:
        if (last := self._last)[0] != number:
            start, stop = self._offsets[number : number + 2]
            data = os.pread(self._file.fileno(), stop - start, start)
            self._last = last = number, pickle.loads(isal_zlib.decompress(data))
        return last[1]


class SpilledList(Sequence[Entry]):
    """Is fast to iterate and to slice, but not to index at random. It gives copies of its entries.

    Args:
      weight: how many ordinary entries an entry is worth in memory, if they differ.
    """

    __slots__ = ("_bounds", "_chunks", "_positions")

    def __init__(
        self, entries: Iterable[Entry], weight: Callable[[Entry], int] | None = None
    ) -> None:
        self._chunks, self._bounds = _Chunks(), array.array("q", [0])
        entries = iter(entries)
        while chunk := _take_weight(entries, _CHUNK_SIZE, weight)[0]:
            self._chunks.add(chunk)
            self._bounds.append(self._bounds[-1] + len(chunk))
        self._positions = range(self._bounds[-1])

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[Entry]:
        return itertools.chain.from_iterable(self._runs())

    def __getitem__(self, index: Any) -> Any:
        chosen = self._positions[index]
        if isinstance(chosen, int):
            number = bisect.bisect_right(self._bounds, chosen) - 1
            return self._chunks.read(number)[chosen - self._bounds[number]]
        if chosen.step != 1:
            return [self[position - self._positions.start] for position in chosen]
        part = copy.copy(self)
        part._positions = chosen  # noqa: SLF001
        return part

    def _runs(self) -> Iterator[list[Entry]]:
        start, stop = self._positions.start, self._positions.stop
        while start < stop:
            number = bisect.bisect_right(self._bounds, start) - 1
            first = self._bounds[number]
            yield self._chunks.read(number)[start - first : stop - first]
            start = self._bounds[number + 1]


def collect(
    entries: Iterable[Entry], weight: Callable[[Entry], int] | None = None
) -> Sequence[Entry]:
    """Returns a list of the entries, which is spilled if they are many."""
    entries = iter(entries)
    first, is_full = _take_weight(entries, MAX_IN_MEMORY, weight)
    if not is_full:
        return first
    first.reverse()  # Each entry is freed as soon as it is written.
    return SpilledList(itertools.chain((first.pop() for _ in range(len(first))), entries), weight)


def derive(origin: Sequence[Any], entries: Iterable[Entry]) -> Sequence[Entry]:
    """Returns a list of the entries, which is spilled if `origin` is."""
    return SpilledList(entries) if isinstance(origin, SpilledList) else list(entries)


def take(entries: Sequence[Entry], positions: np.ndarray) -> Sequence[Entry]:
    """Returns the entries at `positions`, which are distinct, in that order."""
    if not isinstance(entries, SpilledList):
        return [entries[position] for position in positions.tolist()]
    return SpilledList(_distribution_sort(entries, positions))


def _distribution_sort(entries: Sequence[Entry], positions: np.ndarray) -> Iterator[Entry]:
    """Deals the entries into buckets of consecutive places, and then orders each in memory."""
    count = -(-len(positions) // _SORTED_AT_ONCE)
    buckets = np.full(len(entries), count, np.min_scalar_type(count))  # The last is for the rest.
    for number in range(count):
        buckets[positions[number * _SORTED_AT_ONCE : (number + 1) * _SORTED_AT_ONCE]] = number
    chunks, size = _Chunks(), max(16, _SORTED_AT_ONCE // max(1, count))
    written: list[list[int]] = [[] for _ in range(count)]
    pending: list[list[Entry]] = [[] for _ in range(count)]
    for entry, number in zip(entries, buckets.data, strict=True):
        if number < count:
            pending[number].append(entry)
            if len(pending[number]) == size:
                written[number].append(chunks.add(pending[number]))
                pending[number] = []
    for number in range(count):
        bucket = [*itertools.chain.from_iterable(map(chunks.read, written[number]))]
        bucket += pending[number]
        wanted = positions[number * _SORTED_AT_ONCE : (number + 1) * _SORTED_AT_ONCE]
        yield from map(bucket.__getitem__, np.searchsorted(np.sort(wanted), wanted).tolist())


def _take_weight(
    entries: Iterator[Entry], limit: int, weight: Callable[[Entry], int] | None
) -> tuple[list[Entry], bool]:
    """Returns the next entries, and whether they reached the limit."""
    if weight is None:
        return (taken := list(itertools.islice(entries, limit))), len(taken) == limit
    taken, total = [], 0
    for entry in entries:
        taken.append(entry)
        if (total := total + weight(entry)) >= limit:
            return taken, True
    return taken, False
