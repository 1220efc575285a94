"""Reads one shard or external file, by position or in order. Errors name the file and record."""

import bisect
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from shardwright import storage
from shardwright.errors import BadInputError, DatasetError
from shardwright.formats import Block, DamageError
from shardwright.formats.base import ShardParser, ViewParser
from shardwright.formats.manifest import Shard
from shardwright.formats.serialized import (
    BatchParser,
    ColumnDecoder,
    RangeParser,
    Serialized,
    Stored,
    examples_of,
)
from shardwright.readers.caching import CachedShard
from shardwright.schema.field import Example, Field, StoredExample
from shardwright.util import concurrency

if TYPE_CHECKING:
    import pyarrow as pa

# In a sequential read, a few large requests saturate the network.
_MAX_READS_AHEAD = 4
# Records within about a block of each other cost less in one read than in two.
MAX_GAP = 32 << 10
# Larger records gain nothing from being decoded together, which would copy them once more.
MAX_BATCHED_SIZE = 32 << 10
# How far compressed blocks expand is known only afterwards, so a batch starts small and grows.
_BATCH_SIZE, _GROWTH = 2 << 20, 16

_OFFSET, _SIZE, _EXAMPLES = map(Block._fields.index, ("offset", "size", "examples"))

Request = TypeVar("Request")
Result = TypeVar("Result")


class BlockTable(NamedTuple):
    blocks: np.ndarray  # Each row has the fields of a `Block`.
    ends: np.ndarray  # The position after each block's last example.


class _Fetched(NamedTuple):
    """Consecutive blocks that have been read."""

    data: bytes
    blocks: np.ndarray
    first: int  # The position of their first example.

    def divided(self, count: int) -> tuple["_Fetched", "_Fetched"]:
        """Returns the first `count` blocks, and the others."""
        head, tail = self.blocks[:count], self.blocks[count:]
        cut = int(tail[0, _OFFSET] - head[0, _OFFSET]) if len(tail) else len(self.data)
        later = self.first + int(head[:, _EXAMPLES].sum())
        return _Fetched(self.data[:cut], head, self.first), _Fetched(self.data[cut:], tail, later)


class ShardReader:
    """Threads can share it. It keeps its file open until `close`, and reopens it on demand.

    It calls `on_new_file`, which may raise, whenever it opens a version of the file that is new to
    it, unless a bucket's checksum proves the content. With `cached`, it opens the file only to read
    what the cache lacks.
    """

    def __init__(
        self,
        folder: str,
        shard: Shard,
        parser: ShardParser,
        on_new_file: Callable[[], None] = lambda: None,
        cached: CachedShard | None = None,
    ) -> None:
        self._cached = cached
        self._on_new_file = on_new_file
        self._folder = folder
        self._shard = shard
        self._parser = parser
        self._batch_parser = parser if isinstance(parser, BatchParser) else None
        self._range_parser = parser if isinstance(parser, RangeParser) else None
        self._view_parser = parser if isinstance(parser, ViewParser) else None
        self.path = shard.path(folder)
        self._files = storage.get_filesystem(folder)
        self._file: storage.OpenFile | None = None
        self._version: object = None
        self._decoder: ColumnDecoder | None = None
        self._opening = concurrency.ProcessLock()  # Threads share the requests that opening takes.
        self._table: BlockTable | None = None

    def close(self) -> None:
        self._file = None  # A thread that is reading keeps the file open until it is done.

    def read(self, position: int, viewed: str | None = None) -> Example:
        file, blocks, ends = self._open()
        number = int(ends.searchsorted(position, "right"))
        block = Block(*blocks[number].tolist())
        first = int(ends[number]) - block.examples
        data = file.read(block.offset, block.size)
        return self._parse(data, block, first, position, position + 1, viewed)[0]

    def block_at(self, position: int) -> tuple[storage.OpenFile, Block]:
        """Returns the file, and the block that holds an example."""
        file, blocks, ends = self._open()
        return file, Block(*blocks[ends.searchsorted(position, "right")].tolist())

    def plan_reads(self, positions: np.ndarray) -> list[np.ndarray]:
        """Divides sorted positions into runs, each of which is worth one read."""
        _, blocks, ends = self._open()
        wanted = blocks.take(ends.searchsorted(positions, "right"), axis=0)
        offsets, sizes = wanted[:, _OFFSET], wanted[:, _SIZE]
        is_far = offsets[1:] - offsets[:-1] - sizes[:-1] > MAX_GAP
        is_full = np.diff(offsets // self._files.read_size) > 0
        return np.split(positions, np.flatnonzero(is_far | is_full) + 1)

    def read_run(self, positions: np.ndarray) -> list[Example]:
        """Returns the examples of a run from `plan_reads`, whose positions must be distinct."""
        if len(positions) == 1:
            return [self.read(int(positions[0]))]
        data, blocks, first = self._fetch(positions)
        wanted, examples = positions.tolist(), []
        origin, at = int(blocks[0, _OFFSET]), 0
        for block in map(Block._make, blocks.tolist()):
            until = bisect.bisect_left(wanted, first + block.examples, at)
            if until > at:
                part = data[block.offset - origin : block.offset - origin + block.size]
                parsed = self._parse(part, block, first, wanted[at], wanted[until - 1] + 1)
                examples += [parsed[position - wanted[at]] for position in wanted[at:until]]
            at, first = until, first + block.examples
        return examples

    def column_decoder(self) -> ColumnDecoder | None:
        if self._batch_parser and not self._decoder:
            self._decoder = self._batch_parser.column_decoder()
        return self._decoder

    def read_serialized(self, positions: np.ndarray) -> Serialized | None:
        """Returns a run's records for `column_decoder`, or None if `read_run` must read them."""
        fetched = self._fetch(positions)
        records = self._split(fetched)
        return records.take(positions - fetched.first).compacted() if records else None

    def read_range(self, start: int, stop: int) -> Iterator[Example]:
        """Yields stored examples."""
        for found in self.read_stored(start, stop):
            yield from examples_of([found], self._decoder.wanted if self._decoder else ())

    def read_stored(self, start: int, stop: int) -> Iterator[Stored]:
        """Yields stored batches, and single examples where records are large or unusual."""
        most = _GROWTH  # The number of blocks in the next batch.
        for run in self._fetch_range(start, stop):
            is_small = len(run.data) <= MAX_BATCHED_SIZE * run.blocks[:, _EXAMPLES].sum()
            decoder = self.column_decoder() if is_small else None
            if not decoder:
                yield from self._parse_all(run, start, stop)
                continue
            while len(run.blocks):
                part, run = run.divided(most)
                records, batch = self._split(part), None
                if records:
                    fitting = len(part.blocks) * _BATCH_SIZE // (1 + sum(map(len, records.buffers)))
                    most = max(1, min(most * _GROWTH, fitting))
                    spans = records.spans[max(start - part.first, 0) : stop - part.first]
                    batch = stored_batch(decoder, records._replace(spans=spans))
                yield from self._parse_all(part, start, stop) if batch is None else [batch]

    def read_bytes(self, start: int, stop: int) -> Iterator[float]:
        """Reads and discards the bytes of a range. Yields each read's size in examples."""
        file, begin, end = self._extent(start, stop)
        step = self._files.read_size
        offsets = range(begin, end, step)
        for size in self._ahead(lambda at: len(file.read(at, min(step, end - at))), offsets):
            yield (stop - start) * size / (end - begin)

    def _fetch_range(self, start: int, stop: int) -> Iterator[_Fetched]:
        """Reads the blocks that hold a range of examples, in runs."""
        if start >= stop:
            return iter(())
        file, blocks, ends = self._open()
        low, high = ends.searchsorted([start, stop - 1], "right").tolist()
        # A run is the blocks that start within the same multiple of the read size.
        multiples = blocks[low : high + 1, _OFFSET] // self._files.read_size
        cuts = [low, *(low + 1 + np.flatnonzero(np.diff(multiples))).tolist(), high + 1]
        runs = itertools.starmap(slice, itertools.pairwise(cuts))
        return self._ahead(functools.partial(_read_blocks, file, blocks, ends), runs)

    def _fetch(self, positions: np.ndarray) -> _Fetched:
        """Reads the blocks that a run spans."""
        file, blocks, ends = self._open()
        low, high = ends.searchsorted([positions[0], positions[-1]], "right").tolist()
        return _read_blocks(file, blocks, ends, slice(low, high + 1))

    def _split(self, fetched: _Fetched) -> Serialized | None:
        """Returns None for damaged blocks, whose record `_parse` then names."""
        data, blocks, _ = fetched
        try:
            records = self._batch_parser.split(data, blocks) if self._batch_parser else None
        except DamageError:
            return None
        return records if records and len(records.spans) == blocks[:, _EXAMPLES].sum() else None

    def _parse_all(self, fetched: _Fetched, start: int, stop: int) -> Iterator[Example]:
        data, blocks, first = fetched
        origin = int(blocks[0, _OFFSET])
        for block in map(Block._make, blocks.tolist()):
            at = block.offset - origin
            yield from self._parse(data[at : at + block.size], block, first, start, stop)
            first += block.examples

    def _ahead(
        self, fetch: Callable[[Request], Result], parts: Iterable[Request]
    ) -> Iterator[Result]:
        requests = min(self._files.parallel_requests, _MAX_READS_AHEAD)
        return concurrency.prefetched(fetch, parts, requests)

    def _extent(self, start: int, stop: int) -> tuple[storage.OpenFile, int, int]:
        """Returns the file, and the start and stop offsets of a range of examples."""
        if (start, stop) == (0, self._shard.examples):
            file = self.open_file()
            return file, 0, file.size
        extent = self.extent(start, stop)
        return self.open_file(), extent.start, extent.stop

    def extent(self, start: int, stop: int) -> range:
        """Returns the offsets of the blocks that hold a range of examples."""
        _, blocks, ends = self._open()
        first, last = (
            Block(*blocks[n].tolist()) for n in ends.searchsorted([start, stop - 1], "right")
        )
        return range(first.offset, last.offset + last.size)

    def table(self) -> BlockTable:
        _, blocks, ends = self._open()
        return BlockTable(blocks, ends)

    def through(self, file: storage.OpenFile, table: BlockTable) -> "ShardReader":
        """Returns a reader of the same shard that takes its bytes from `file`."""
        reader = copy.copy(self)
        reader._file, reader._table = file, table  # noqa: SLF001
        return reader

    def open_file(self) -> storage.OpenFile:
        file = self._file  # Another thread may close it at any time.
        if file is None:
            with self._opening.get():
                file = self._file = self._file or self._open_cached()
        return file

    def _open_cached(self) -> storage.OpenFile:
        return self._cached.open(self._open_checked) if self._cached else self._open_checked()

    def _open_checked(self) -> storage.OpenFile:
        try:
            file = self._shard.open(self._folder)
        except DatasetError:
            if type(self._shard) is Shard:  # Only our own have a manifest.
                self._on_new_file()  # A replaced dataset is not a damaged one.
            raise
        if file.version != self._version and not self._shard.is_proven_by(file):
            self._on_new_file()
            if self._table and self._version is not None:  # It was replaced while it was closed.
                self._shard.read_index(self._folder)
        self._version = file.version
        return file

    def _open(self) -> tuple[storage.OpenFile, np.ndarray, np.ndarray]:
        file = self.open_file()
        if self._table is None:
            with self._opening.get():
                self._table = self._table or self._locate_blocks(file)
        return file, self._table.blocks, self._table.ends

    def _locate_blocks(self, file: storage.OpenFile) -> BlockTable:
        index = self._cached.read_index() if self._cached else self._shard.read_index(self._folder)
        try:
            blocks = self._parser.locate(file, index)
        except DamageError as error:
            raise self.damaged(f"{self.path}: {error}") from error
        ends = np.cumsum(blocks[:, _EXAMPLES])
        if (blocks < 0).any() or ends[-1:].sum() != self._shard.examples:
            raise self.damaged(f"{self.path} does not hold {self._shard.examples} records")
        return BlockTable(blocks, ends)

    def _parse(
        self,
        data: bytes,
        block: Block,
        first: int,
        start: int,
        stop: int,
        viewed: str | None = None,
    ) -> list[Example]:
        """Returns a block's examples from `start` to `stop`. Its first is at `first`."""
        start, stop = max(start - first, 0), min(stop - first, block.examples)
        try:
            if self._range_parser:
                examples = self._range_parser.parse_range(data, block, start, stop)
                if examples:
                    return examples
            if viewed and self._view_parser:
                examples = self._view_parser.parse_with_views(data, viewed)
            else:
                examples = self._parser.parse(data, block)
            if len(examples) != block.examples:
                raise DamageError(f"found {len(examples)} records, not {block.examples}")
        except BadInputError as error:
            last = first + block.examples - 1
            records = f"record {first}" if last == first else f"records {first} to {last}"
            raise self.damaged(f"{self.path}, {records}: {error}") from error
        return examples[start:stop]

    def damaged(self, message: str) -> DatasetError:
        """Returns the error to raise for bad bytes, which a cache must not keep."""
        if self._cached:
            self._cached.discard()
        return DatasetError(message)


def stored_batch(decoder: ColumnDecoder, records: Serialized) -> "pa.RecordBatch | None":
    """Returns None if only `ShardParser.parse` can read the records, or name their fault."""
    from shardwright.formats.tfrecord import batch_layout  # Late: only a batch needs pyarrow.

    columns = decoder.decode(records)
    return None if columns is None else batch_layout.to_stored(columns, decoder.wanted)


def as_written(stored: Iterable[Stored], fields: Sequence[Field]) -> Iterator[Stored]:
    """Yields the batches that the shard writers take at once, and all else as stored examples."""
    from shardwright.schema import batches  # Late: only a batch needs pyarrow.

    can_hold = batches.can_hold(fields)
    for found in stored:
        is_batch = can_hold and not isinstance(found, dict)
        batch = batches.as_stored(found, fields) if is_batch else None
        yield from map(StoredExample, examples_of([found], fields)) if batch is None else [batch]


def _read_blocks(
    file: storage.OpenFile, blocks: np.ndarray, ends: np.ndarray, run: slice
) -> _Fetched:
    first, last = Block(*blocks[run.start].tolist()), Block(*blocks[run.stop - 1].tolist())
    data = file.read(first.offset, last.offset + last.size - first.offset)
    return _Fetched(data, blocks[run], int(ends[run.start]) - first.examples)
