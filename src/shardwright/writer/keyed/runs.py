"""An external sort of serialized records by key, for examples that have no address to plan from.

A run is an index file of entries in key order, and the block files that they point into. Each block
holds the records of one full buffer, also in key order, so a range of keys is one read in each
block. Memory holds one buffer and one index, however many records there are.
"""

import bisect
import dataclasses
import functools
import itertools
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from shardwright import storage
from shardwright.formats import record_arrays, row_writers
from shardwright.formats.statistics.summary import FeatureStatistics
from shardwright.formats.tfrecord.framing import FRAMING_SIZE
from shardwright.storage.local import LocalFile
from shardwright.util import concurrency
from shardwright.writer.keyed.key_ranges import (
    KEY,
    KEY_BITS,
    Groups,
    Histogram,
    as_number,
    record_hashes,
    sort_order,
)

BLOCK_SIZE = 32 << 20
_MAX_ENTRIES, _ENTRIES_AT_ONCE = 1 << 19, 1 << 15
_READ_SIZE = 32 << 20
# On a disk, reads of this size are cheap enough, and a few of them stay in the CPU's cache.
_LOCAL_READ, _MIN_READS = 256 << 10, 16
_LARGE_RECORD = 32 << 10  # On a disk, a read of its own costs less than a copy of it.
_OPEN_BLOCKS = 96
_RECORD_OVERHEAD = 100  # Sorting takes about this many bytes for each record, beside its own.
ENTRY = np.dtype(
    [
        ("key", KEY),
        ("content", "<u8"),  # The hash of the record.
        ("fingerprint", "<u8"),
        ("block", "<u4"),
        ("offset", "<u4"),  # In the block, where the name is followed by the record.
        ("name_size", "<u4"),
        ("size", "<u4"),
    ]
)


class Tally(NamedTuple):
    """Identifies some records, in whatever order and batches they come."""

    examples: int = 0
    checksum: int = 0

    @classmethod
    def of(cls, hashes: np.ndarray) -> "Tally":
        return cls(len(hashes), int(hashes.sum()))

    @classmethod
    def merge(cls, parts: Sequence["Tally"]) -> "Tally":
        return cls(sum(p.examples for p in parts), sum(p.checksum for p in parts) % 2**64)


class KeyedRecords(NamedTuple):
    """A batch of records. Each field has an element for each of them."""

    keys: np.ndarray  # The sort keys.
    names: pa.LargeBinaryArray  # The user's keys, as `key_names` writes them. They may be empty.
    records: pa.LargeBinaryArray
    contents: np.ndarray  # The hash of each record.
    fingerprints: np.ndarray

    @classmethod
    def of(
        cls,
        keys: Sequence[bytes] | np.ndarray,
        names: Sequence[bytes] | pa.LargeBinaryArray | None,
        records: Sequence[bytes] | pa.LargeBinaryArray,
        fingerprints: Sequence[int] | np.ndarray | None,
    ) -> "KeyedRecords":
        """Takes lists or arrays. Bare examples have no `names`, and a hash can be a fingerprint."""
        if names is None:
            names = record_arrays.in_buffer(b"", np.zeros(len(keys) + 1, np.int64))
        names, records = (
            each if isinstance(each, pa.Array) else record_arrays.of(each)
            for each in (names, records)
        )
        contents = record_arrays.hashes(records)
        fingerprints = contents if fingerprints is None else np.asarray(fingerprints, np.uint64)
        return cls(np.asarray(keys, KEY), names, records, contents, fingerprints)

    def histogram(self) -> Histogram:
        return Histogram.of(self.keys, record_arrays.sizes(self.records) + FRAMING_SIZE)

    def hashes(self) -> np.ndarray:
        return record_hashes(self.keys, self.contents)

    def by_group(self, groups: Groups) -> dict[tuple[int, int], "KeyedRecords"]:
        assigned = groups.assign(self.keys, self.hashes())
        return {group: self.take(positions) for group, positions in assigned.items()}

    def take(self, positions: Sequence[int] | np.ndarray) -> "KeyedRecords":
        return KeyedRecords._make(column.take(np.asarray(positions)) for column in self)


class Run(NamedTuple):
    path: str  # Of the index. Block N is at `<path>.N`.
    first: int  # Its smallest key.
    last: int
    content: int  # The sum of its records' hashes, which does not depend on their order.
    tally: Tally
    subset: str = ""  # Another index of the same blocks, which has only some of their records.

    @classmethod
    def of(cls, path: str, entries: np.ndarray, subset: str = "") -> "Run":
        first, last = map(as_number, entries["key"][[0, -1]].tolist())
        tally = Tally.of(record_hashes(entries["key"], entries["content"]))
        return cls(path, first, last, int(entries["content"].sum()), tally, subset)


@dataclasses.dataclass(frozen=True)
class SplitSummary:
    """What is known of some records of a split. Summaries merge in any order.

    Attributes:
      encoded: the records that the rest describes. The runs must hold exactly those.
    """

    runs: Sequence[Run] = ()
    histogram: Histogram = dataclasses.field(default_factory=Histogram)
    statistics: FeatureStatistics = dataclasses.field(default_factory=FeatureStatistics)
    not_utf8: Collection[str] = ()  # The keys of the text features that hold other bytes.
    encoded: Tally = dataclasses.field(default_factory=Tally)

    @property
    def in_runs(self) -> Tally:
        return Tally.merge([run.tally for run in self.runs])

    @staticmethod
    def merge(summaries: Iterable["SplitSummary"]) -> "SplitSummary":
        parts = [SplitSummary(), *summaries]
        return SplitSummary(
            [run for part in parts for run in part.runs],
            Histogram.merge([part.histogram for part in parts]),
            FeatureStatistics.merge(part.statistics for part in parts),
            {key for part in parts for key in part.not_utf8},
            Tally.merge([part.encoded for part in parts]),
        )


class RunWriter:
    """Sorts batches into runs in `folder`. The runs of one writer keep the order of equal keys."""

    def __init__(self, folder: str) -> None:
        self._stem = storage.join(folder, uuid.uuid4().hex)
        self._buffer: list[KeyedRecords] = []
        self._buffered = 0
        self._entries, self._blocks = bytearray(), 0  # Of the run that is not finished.
        self._runs: list[Run] = []

    def add(self, batch: KeyedRecords) -> None:
        if not len(batch.keys):
            return
        self._buffer.append(batch)
        self._buffered += batch.records.nbytes + batch.names.nbytes
        self._buffered += _RECORD_OVERHEAD * len(batch.keys)
        if self._buffered >= BLOCK_SIZE:
            self._write_block()
            if len(self._entries) >= _MAX_ENTRIES * ENTRY.itemsize:
                self._write_index()

    def finish(self) -> list[Run]:
        if self._buffer:
            self._write_block()
        if self._blocks:
            self._write_index()
        for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
            pool.release_unused()  # The threads of the merge cannot reuse what this one has freed.
        return self._runs

    @property
    def _path(self) -> str:
        return f"{self._stem}-{len(self._runs):06}"

    def _write_block(self) -> None:
        keys, names, records, contents, fingerprints = zip(*self._buffer, strict=True)
        self._buffer, self._buffered = [], 0
        order = sort_order(np.concatenate(keys))
        entries = np.zeros(len(order), ENTRY)
        columns = {
            "key": keys,
            "content": contents,
            "fingerprint": fingerprints,
            "name_size": list(map(record_arrays.sizes, names)),
            "size": list(map(record_arrays.sizes, records)),
        }
        for name, parts in columns.items():
            entries[name] = np.concatenate(parts).take(order)
        entries["block"] = self._blocks
        entries["offset"][1:] = np.cumsum(entries["name_size"] + entries["size"])[:-1]
        if entries["name_size"].any():
            pieces = np.column_stack([order, len(order) + order]).ravel()
            in_order = record_arrays.gather([*names, *records], pieces)
        else:
            in_order = record_arrays.gather(records, order)
        path = f"{self._path}.{self._blocks}"
        with storage.get_filesystem(path).create(path) as write:
            for some in in_order:
                write(cast(bytes, row_writers.content(some)))
        self._entries += entries.view(np.uint8).data
        self._blocks += 1

    def _write_index(self) -> None:
        entries = np.frombuffer(self._entries, ENTRY)
        self._entries, self._blocks = bytearray(), 0
        order, tallies = sort_order(entries["key"]), []
        with storage.get_filesystem(self._path).create(self._path) as write:
            for start in range(0, len(order), _ENTRIES_AT_ONCE):
                some = entries.take(order[start : start + _ENTRIES_AT_ONCE])
                write(some.tobytes())
                tallies.append(Tally.of(record_hashes(some["key"], some["content"])))
        first, last = map(as_number, entries["key"][order[[0, -1]]].tolist())
        content = int(entries["content"].sum())
        self._runs.append(Run(self._path, first, last, content, Tally.merge(tallies)))


class Merge:
    """The records of some runs whose keys are from `start` up to `stop`, in key order.

    Attributes:
      entries: an ENTRY for each record.
    """

    def __init__(self, runs: Sequence[Run], start: int, stop: int, by_content: bool) -> None:
        """Equal keys keep the order of `runs` or, with `by_content`, that of their records."""
        self._runs = runs
        found, counts = bytearray(), []
        for run in runs:
            part = _read_entries(run, start, stop)
            found += part
            counts.append(len(part) // ENTRY.itemsize)
        self.entries = np.frombuffer(found, ENTRY)
        self._run_numbers = np.repeat(np.arange(len(runs), dtype=np.int32), counts)
        if by_content:
            self.keep(np.argsort(self.entries["content"]))
        self.keep(sort_order(self.entries["key"]))

    def keep(self, positions: np.ndarray | slice) -> None:
        if isinstance(positions, slice):
            self.entries = self.entries[positions]
        else:
            self.entries = self.entries.take(positions)  # It is faster than an index.
        self._run_numbers = self._run_numbers[positions]

    def subset(self, positions: np.ndarray) -> list[Run]:
        """Writes indexes of only these records, and returns their runs. No record is moved."""
        runs = []
        for number, run in enumerate(self._runs):
            entries = self.entries[positions[self._run_numbers[positions] == number]]
            if len(entries):
                runs.append(Run.of(run.path, entries, f"{run.path}.new"))
                storage.write(runs[-1].subset, entries.tobytes())
        return runs

    def repeats(self) -> np.ndarray:
        """Returns, for each record, whether the one before it has the same key."""
        keys = self.entries["key"]
        return np.r_[False, keys[1:] == keys[:-1]][: len(keys)]

    def name(self, position: int) -> bytes:
        entry = self.entries[position]
        run = self._run_numbers[position]
        return self._read(run, entry["block"], entry["offset"], entry["name_size"])

    def names(self) -> list[bytes]:
        """Returns the name of each record. It reads as much as `batches` does."""
        return [name for batch in self._windows(of_names=True) for name in batch.to_pylist()]

    def batches(self) -> Iterator[pa.LargeBinaryArray]:
        """Yields the records. It reads up to 32 MB at a time."""
        sizes = self.entries["size"].astype(np.int64)
        is_local = self._runs and not storage.get_filesystem(self._runs[0].path).remote
        if is_local and sizes.sum() > _LARGE_RECORD * len(sizes):
            return self._one_by_one(sizes)
        return self._windows(of_names=False)

    def _one_by_one(self, sizes: np.ndarray) -> Iterator[pa.LargeBinaryArray]:
        """Reads each record straight into its place, which spares a copy and stays in the cache."""
        open_block = functools.lru_cache(_OPEN_BLOCKS)(LocalFile)
        paths = list(map(self._path, self._run_numbers.tolist(), self.entries["block"].tolist()))
        starts = (self.entries["offset"].astype(np.int64) + self.entries["name_size"]).tolist()
        for cut in record_arrays.cuts(sizes):
            bounds = np.append(0, np.cumsum(sizes[cut]))
            data = memoryview(pa.allocate_buffer(bounds[-1])).cast("B")
            places = itertools.starmap(slice, itertools.pairwise(bounds.tolist()))
            for path, start, place in zip(paths[cut], starts[cut], places, strict=True):
                if open_block(path).read_into(start, data[place]) != len(data[place]):
                    raise _truncated(path)
            yield record_arrays.in_buffer(data, bounds)
            del data  # It may be large, and the next one is about to load.

    def _windows(self, of_names: bool) -> Iterator[pa.LargeBinaryArray]:
        windows = self.entries["size"] + np.int64(_RECORD_OVERHEAD)
        np.cumsum(windows, out=windows)
        windows //= self._window_size()
        bounds = np.flatnonzero(np.diff(windows, prepend=-1, append=-1)).tolist()
        del windows
        for start, stop in itertools.pairwise(bounds):
            entries = self.entries[start:stop]
            offsets = entries["offset"].astype(np.int64)
            middles = offsets + entries["name_size"]
            spans = (offsets, middles) if of_names else (middles, middles + entries["size"])
            yield from self._read_window(entries, self._run_numbers[start:stop], *spans)

    def _window_size(self) -> int:
        """A window takes one read from each block."""
        if not len(self.entries) or storage.get_filesystem(self._runs[0].path).remote:
            return _READ_SIZE
        blocks = len(self._runs) * (int(self.entries["block"].max()) + 1)
        return min(_READ_SIZE, _LOCAL_READ * max(_MIN_READS, blocks))

    def _read_window(
        self, entries: np.ndarray, run_numbers: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> Iterator[pa.LargeBinaryArray]:
        blocks_in_a_run = int(entries["block"].max()) + 1
        blocks = run_numbers * np.int64(blocks_in_a_run) + entries["block"]
        # The sum puts an empty value before another that starts in the same place.
        as_stored = np.argsort(blocks << 34 | (starts + stops))

        def read(positions: np.ndarray) -> pa.LargeBinaryArray:
            """Each wanted value is followed by one that holds the gap up to the next."""
            bounds = np.column_stack([starts[positions], stops[positions]]).ravel()
            run, block = divmod(blocks[positions[0]], blocks_in_a_run)
            data = self._read(run, block, bounds[0], bounds[-1] - bounds[0])
            return record_arrays.in_buffer(data, np.append(bounds, bounds[-1]) - bounds[0])

        groups = np.split(as_stored, np.flatnonzero(np.diff(blocks[as_stored])) + 1)
        requests = storage.get_filesystem(self._runs[0].path).parallel_requests
        places = np.empty_like(as_stored)
        places[as_stored] = np.arange(0, 2 * len(places), 2)
        return record_arrays.gather(list(concurrency.prefetched(read, groups, requests)), places)

    def _read(self, run: int, block: int, offset: int, size: int) -> bytes:
        path = self._path(run, block)
        data = storage.get_filesystem(path).open(path).read(int(offset), int(size))
        if len(data) != size:
            raise _truncated(path)
        return data

    def _path(self, run: int, block: int) -> str:
        return f"{self._runs[run].path}.{block}"


def _truncated(path: str) -> OSError:
    return OSError(f"{path}, a temporary file of the build, is truncated")


def _read_entries(run: Run, start: int, stop: int) -> bytes:
    file = storage.get_filesystem(run.path).open(run.subset or run.path)
    count = file.size // ENTRY.itemsize

    def position_of(bound: int) -> int:
        if not run.first < bound <= run.last:
            return 0 if bound <= run.first else count
        wanted = bound.to_bytes(KEY_BITS // 8)
        return bisect.bisect_left(
            range(count), wanted, key=lambda n: file.read(n * ENTRY.itemsize, len(wanted))
        )

    first, last = position_of(start), position_of(stop)
    return file.read(first * ENTRY.itemsize, (last - first) * ENTRY.itemsize)
