"""Downloads records from a bucket in large requests, before a loader reads them one by one.

The loader reads a view like any other, with every check. Only the files under it differ: they serve
the downloaded bytes, and pass any other read on to the bucket.
"""

import bisect
import functools
import json
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from shardwright import storage
from shardwright.formats import Block
from shardwright.formats.manifest import Shard
from shardwright.formats.serialized import ColumnDecoder
from shardwright.readers.shard import BlockTable, ShardReader
from shardwright.readers.view import DatasetView, Selection
from shardwright.storage.objects import Metadata, ObjectStorage, RemoteFile
from shardwright.storage.sharing import SharedBytes, Team
from shardwright.util import concurrency

_MAX_REQUEST_BYTES = 6_000_000
_MAX_GAP_BYTES = 64 << 10  # So few unwanted bytes cost less than another request.


class Stretches(NamedTuple):
    """Ranges of a view's indexes, which may overlap. They are downloaded in their order."""

    starts: np.ndarray
    stops: np.ndarray
    untils: np.ndarray  # When each is no longer needed, by the clock of `ReadAhead.hold`.


class Download:
    """The bytes of consecutive records. They are served for as long as anything refers to this."""

    def __init__(self, records: range, content: Future[bytes | SharedBytes]) -> None:
        self.records, self.content = records, content


class _Entry(NamedTuple):
    records: range
    download: weakref.ref[Download]


class ReadAhead:
    """One thread calls `hold`, and any may read `view`. A `team` must make the same calls."""

    def __init__(self, view: DatasetView, team: Team | None) -> None:
        self._team = team
        self._selection = _HeldSelection(view.selection, team)
        self.view = DatasetView(self._selection, view.positions, view.decodes_media)
        self._pool = concurrency.Pool(storage.get_filesystem(view.path).parallel_requests)
        self._max_gap = _MAX_GAP_BYTES // view.mean_example_size()
        self._kept: dict[Download, int] = {}

    def hold(self, stretches: Stretches, now: int) -> frozenset[Download]:
        """Starts to download what is not here yet, and returns all that the stretches need.

        Args:
          stretches: the records.
          now: the time, in any unit that grows. Downloads that are due by then are let go.
        """
        needed = set()
        for start, stop, until in self._merged(stretches):
            for shard, first, last in self._selection.spans(start, stop):
                file = self._selection.file(shard)
                if file:
                    for download in file.cover(range(first, last), self._kept, self._pool):
                        self._kept[download] = max(until, self._kept.get(download, until))
                        needed.add(download)
        self._kept = {download: until for download, until in self._kept.items() if until > now}
        return frozenset(needed)

    def close(self) -> None:
        self._pool.close()
        self._kept = {}
        if self._team:
            self._team.leave()

    def _merged(self, stretches: Stretches) -> Iterator[list[int]]:
        """Joins neighbors, and yields the start, the stop and the time of each, in positions."""
        if not len(stretches.starts):
            return iter(())
        positions = self.view.positions
        ends = positions.start + positions.step * np.array([stretches.starts, stretches.stops - 1])
        order = np.argsort(ends.min(axis=0), kind="stable")
        starts, stops = ends.min(axis=0)[order], np.maximum.accumulate(ends.max(axis=0)[order] + 1)
        firsts = np.flatnonzero(np.append(True, starts[1:] - stops[:-1] > self._max_gap))
        stops = np.maximum.reduceat(stops, firsts)
        untils = np.maximum.reduceat(stretches.untils[order], firsts)
        by_need = np.argsort(np.minimum.reduceat(order, firsts))
        return iter(np.column_stack([starts[firsts], stops, untils])[by_need].tolist())


class _HeldFile:
    """An `OpenFile` of one shard, which serves its downloads."""

    def __init__(self, name: str, shard: Shard, stored: ShardReader, team: Team | None) -> None:
        self._name, self._shard, self._stored, self._team = name, shard, stored, team
        self._entries: list[_Entry] = []  # It is sorted, and replaced rather than changed.
        self._opened_by_team: storage.OpenFile | None = None
        self._locating = threading.Lock()
        self._reader: ShardReader | None = None
        self._extent = functools.lru_cache(4096)(self._find_extent)

    @property
    def size(self) -> int:
        return self._original().size

    @property
    def version(self) -> int | None:
        return self._original().version

    def reader(self) -> ShardReader:
        with self._locating:
            if self._reader is None:
                self._reader = self._stored.through(self, self._table())
            return self._reader

    def cover(
        self, records: range, kept: dict[Download, int], pool: concurrency.Pool
    ) -> list[Download]:
        """Returns downloads that hold the records: those that are kept, and new ones."""
        alive = [each for entry in self._entries if (each := entry.download())]
        # The workers of a team free downloads at different times, but must cut them alike.
        usable = [each for each in alive if each in kept or not self._team]
        found, start = [], records.start
        for download in usable:
            if download.records.stop > start and download.records.start < records.stop:
                found += [*self._start(range(start, download.records.start), pool), download]
                start = download.records.stop
        found += self._start(range(start, records.stop), pool)
        entries = [_Entry(each.records, weakref.ref(each)) for each in {*alive, *found}]
        self._entries = sorted(entries, key=lambda entry: entry.records.start)
        return found

    def read(self, offset: int, size: int) -> bytes:
        entries, pieces, stop = self._entries, [], offset + size
        while offset < stop:
            after = bisect.bisect(entries, offset, key=lambda e: self._extent(e.records).start)
            held = self._holder(entries, after, offset)
            if held:
                extent = self._extent(held.records)
                end = min(stop, extent.stop)
                piece = held.content.result()[offset - extent.start : end - extent.start]
            else:
                later = [self._extent(entry.records).start for entry in entries[after : after + 1]]
                end = min([stop, *later])
                piece = self._original().read(offset, end - offset)
            pieces.append(piece)
            if len(piece) < end - offset:
                break
            offset = end
        return b"".join(pieces)

    def _holder(self, entries: list[_Entry], after: int, offset: int) -> Download | None:
        """Downloads can overlap, so the nearest one need not be the one that holds the offset."""
        for number in reversed(range(after)):
            download = entries[number].download()
            if download and offset in self._extent(download.records):
                return download
        return None

    def _start(self, records: range, pool: concurrency.Pool) -> list[Download]:
        size = len(records) * self._shard.size // self._shard.examples
        count = min(len(records), size // _MAX_REQUEST_BYTES + 1)
        downloads = []
        for number in range(count):
            part = records[number * len(records) // count : (number + 1) * len(records) // count]
            downloads.append(Download(part, pool.submit(self._download, part)))
        return downloads

    def _download(self, records: range) -> bytes | SharedBytes:
        extent = self._extent(records)
        name = f"{extent.start}-{extent.stop}"
        return self._shared(name, lambda: self._original().read(extent.start, len(extent)))

    def _original(self) -> storage.OpenFile:
        return self._opened_by_team or self._stored.open_file()

    def _find_extent(self, records: range) -> range:
        return self.reader().extent(records.start, records.stop)

    def _table(self) -> BlockTable:
        """One worker of a team opens and checks the shard. The others read the same version."""
        if not self._team:
            return self._stored.table()
        header, _, packed = self._shared("table", self._packed_table)[:].partition(b"\n")
        metadata, path = json.loads(header), self._stored.path
        files = storage.get_filesystem(path) if metadata else None
        if isinstance(files, ObjectStorage):
            self._opened_by_team = RemoteFile(files, path, Metadata(*metadata))
        columns = np.frombuffer(packed, np.int64).reshape(len(Block._fields) + 1, -1)
        return BlockTable(np.ascontiguousarray(columns[:-1].T), columns[-1].copy())

    def _packed_table(self) -> bytes:
        table, file = self._stored.table(), self._stored.open_file()
        is_plain = isinstance(file, RemoteFile)  # A cache, for one, must see each read.
        header = json.dumps([file.size, file.version, None] if is_plain else None).encode()
        return header + b"\n" + np.vstack([table.blocks.T, table.ends], dtype=np.int64).tobytes()

    def _shared(self, name: str, fetch: Callable[[], bytes]) -> bytes | SharedBytes:
        return self._team.get(f"{self._name}-{name}", fetch) if self._team else fetch()


class _HeldSelection(Selection):
    """The examples of another selection, whose shards in a bucket it reads through `_HeldFile`."""

    def __init__(self, stored: Selection, team: Team | None) -> None:
        spans = list(stored.spans(0, len(stored)))
        super().__init__(stored.folder, stored.manifest, spans, stored.fields)
        self.cache = stored.cache
        self._stored, self._team = stored, team
        # Two datasets may have equal shards, so a shard is known by its identity.
        self._numbers = {id(span.shard): number for number, span in enumerate(spans)}
        self._files: dict[int, _HeldFile] = {}

    @property
    def requests(self) -> int:
        return 1

    def file(self, shard: Shard) -> _HeldFile | None:
        """Returns None for a local shard, which a mixture may have."""
        number = self._numbers[id(shard)]
        if number not in self._files:
            if not storage.get_filesystem(self.owner(shard).folder).remote:
                return None
            file = _HeldFile(str(number), shard, self._stored.reader(shard), self._team)
            self._files.setdefault(number, file)
        return self._files[number]

    def reader(self, shard: Shard) -> ShardReader:
        file = self.file(shard)
        return file.reader() if file else self._stored.reader(shard)

    def owner(self, shard: Shard) -> Selection:
        return self._stored.owner(shard)

    def column_decoder(self) -> ColumnDecoder | None:
        return self._stored.column_decoder()
