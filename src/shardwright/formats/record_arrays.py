"""Holds many serialized records in one Arrow array, so that Python touches none of them.

Records are copied and hashed in bulk, which also lets other threads run. A copy of a very large one
would only cost memory, so those are handled one at a time, as views.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import xxhash

from shardwright.formats import row_writers
from shardwright.schema import batches
from shardwright.storage.checksums import crc32c

_SMALL_RECORD, _LARGE_RECORD = 16 << 10, 1 << 20
# An array of this many bytes stays in the CPU's cache from one step to the next.
_ARRAY_SIZE = 1 << 20
_GATHERED_SIZE = 2 << 20  # A local file does not buffer a write of over a megabyte.


def of(records: Sequence[bytes]) -> pa.LargeBinaryArray:
    """Joins the records. A single one is not copied."""
    offsets = np.zeros(len(records) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, records), np.int64, len(records)), out=offsets[1:])
    return in_buffer(b"".join(records), offsets)


def of_parts(parts: Iterable[bytes], offsets: np.ndarray) -> pa.LargeBinaryArray:
    """Joins the parts of the records that lie between the int64 `offsets`."""
    if _are_small(np.diff(offsets)):
        return in_buffer(b"".join(parts), offsets)
    # Arrow's pool reuses its memory, where Python would have the kernel clear new pages each time.
    data = pa.allocate_buffer(int(offsets[-1]))
    view, start = memoryview(data).cast("B"), 0
    for part in parts:
        view[start : start + len(part)] = part
        start += len(part)
    return in_buffer(data, offsets)


def in_buffer(data: bytes | memoryview, offsets: np.ndarray) -> pa.LargeBinaryArray:
    """Returns the records that lie between the increasing int64 `offsets` of `data`."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers, 0)


def grouped(runs: Iterable[bytes | pa.LargeBinaryArray]) -> Iterator[pa.LargeBinaryArray]:
    """Passes arrays on, and joins single records into arrays of about a megabyte."""
    singles: list[bytes] = []
    size = 0
    for run in runs:
        is_single = isinstance(run, bytes | memoryview)
        if singles and (not is_single or len(run) >= _ARRAY_SIZE):
            yield of(singles)
            singles, size = [], 0
        if is_single:
            singles.append(run)
            size += len(run)
        elif len(run):
            yield run
        del run  # It may be large, and the next one is about to load.
        if size >= _ARRAY_SIZE:
            yield of(singles)
            singles, size = [], 0
    if singles:
        yield of(singles)


def sizes(records: pa.LargeBinaryArray) -> np.ndarray:
    return np.diff(batches.offsets(records))


def views(records: pa.LargeBinaryArray) -> Iterator[memoryview]:
    """Yields each record, without a copy."""
    data, offsets = row_writers.content(records), batches.offsets(records)
    return (data[start:stop] for start, stop in itertools.pairwise((offsets - offsets[0]).tolist()))


def suits_extension(records: pa.LargeBinaryArray) -> bool:
    """Whether the C extension is there, and is the faster way through these records."""
    is_large = len(row_writers.content(records)) > _LARGE_RECORD * len(records)
    return row_writers.native is not None and not is_large


def hashes(records: pa.LargeBinaryArray) -> np.ndarray:
    """Returns the 64-bit XXH3 hash of each record."""
    if row_writers.native and _are_small(sizes(records)):  # The library's is faster for long ones.
        return row_writers.numbers("hash", row_writers.leaf(records), len(records))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, views(records)), np.uint64, len(records))


def checksums(records: pa.LargeBinaryArray) -> np.ndarray:
    """Returns the CRC32C of each record."""
    if suits_extension(records):
        return row_writers.numbers("checksum", row_writers.leaf(records), len(records))
    return np.fromiter(map(crc32c, views(records)), np.uint64, len(records))


def gather(
    arrays: Sequence[pa.LargeBinaryArray], positions: np.ndarray
) -> Iterator[pa.LargeBinaryArray]:
    """Yields the records at `positions`, which count through all the arrays, a few at a time."""
    wanted = np.concatenate(list(map(sizes, arrays)))[positions]
    if _are_small(wanted):
        joined = pa.concat_arrays(arrays)
        bounds = np.flatnonzero(np.diff(np.cumsum(wanted) // _ARRAY_SIZE)) + 1
        yield from map(joined.take, np.split(positions, bounds))
        return
    firsts = np.cumsum([0, *map(len, arrays)])
    numbers = firsts.searchsorted(positions, "right") - 1
    places = positions - firsts[numbers]
    pairs = zip(numbers.tolist(), places.tolist(), strict=True)
    singles = [arrays[number].slice(place, 1) for number, place in pairs]
    for some in map(singles.__getitem__, cuts(wanted)):
        yield some[0] if len(some) == 1 else pa.concat_arrays(some)


def cuts(record_sizes: np.ndarray) -> Iterator[slice]:
    """Divides records among arrays of a few megabytes. A very large one is alone in its array."""
    is_large = record_sizes > _LARGE_RECORD
    begins_array = np.diff(np.cumsum(record_sizes) // _GATHERED_SIZE).astype(bool)
    bounds = np.flatnonzero(begins_array | is_large[1:] | is_large[:-1]) + 1
    return itertools.starmap(slice, itertools.pairwise([0, *bounds.tolist(), len(record_sizes)]))


def cut(records: pa.LargeBinaryArray, first: int, size: int) -> Iterator[tuple[int, memoryview]]:
    """Yields the count and the bytes of runs that just reach `size` bytes, or at first `first`."""
    offsets, data = batches.offsets(records).data, row_writers.content(records)
    start, wanted = 0, first
    while start < len(records):
        stop = bisect.bisect_left(offsets, offsets[start] + wanted, start, len(records))
        yield stop - start, data[offsets[start] - offsets[0] : offsets[stop] - offsets[0]]
        start, wanted = stop, size


def _are_small(record_sizes: np.ndarray) -> bool:
    return bool(record_sizes.sum() <= _SMALL_RECORD * len(record_sizes))
