"""Reads one shard, by position or in order, and names the shard and record in every error."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from shardwright import concurrency, storage
from shardwright.errors import DatasetError
from shardwright.formats import Block, DamageError, Format
from shardwright.formats.manifest import Shard
from shardwright.schema.field import Example
from shardwright.storage import checksums

# In order, a few large requests fill the link.
_MAX_READS_AHEAD = 4


class ShardReader:
    """Safe to share between threads. Holds a file open until `close`, and reopens it on demand.

    `on_new_file` is called, and may raise, when it has opened a file that it has not seen before.
    """

    def __init__(
        self,
        folder: str,
        shard: Shard,
        shard_format: Format,
        on_new_file: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_new_file = on_new_file
        self._folder = folder
        self._shard = shard
        self._format = shard_format
        self.path = storage.join(folder, shard.name)
        self._files = storage.get_filesystem(folder)
        self._file: storage.OpenFile | None = None
        self._version: object = None
        # The blocks, and the position after each one's last example.
        self._table: tuple[np.ndarray, np.ndarray] | None = None

    def close(self) -> None:
        self._file = None  # A thread in the middle of a read keeps it open until it is done.

    def read(self, position: int) -> Example:
        file, blocks, ends = self._open()
        number = int(ends.searchsorted(position, "right"))
        block = Block(*blocks[number].tolist())
        first = int(ends[number]) - block.examples
        return self._parse(file.read(block.offset, block.size), block, first)[position - first]

    def read_range(self, start: int, stop: int) -> Iterator[Example]:
        file, blocks, ends = self._open()
        first_block, last_block = ends.searchsorted([start, stop - 1], "right")
        wanted = blocks[first_block : last_block + 1]
        # A run is the blocks that start within one stretch of the size to read.
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted[:, 0] // self._files.read_size)) + 1)

        def fetch(run: np.ndarray) -> tuple[list[Block], bytes]:
            found = [Block(*row) for row in run.tolist()]
            size = found[-1].offset + found[-1].size - found[0].offset
            return found, file.read(found[0].offset, size)

        first = int(ends[first_block - 1]) if first_block else 0
        for run, data in self._ahead(fetch, runs):
            for block in run:
                at = block.offset - run[0].offset
                examples = self._parse(data[at : at + block.size], block, first)
                yield from examples[max(start - first, 0) : stop - first]
                first += block.examples

    def read_bytes(self, start: int, stop: int) -> Iterator[float]:
        """Reads the stored bytes of a range and drops them; yields how many examples' worth."""
        file, begin, end = self._extent(start, stop)
        step = self._files.read_size
        offsets = range(begin, end, step)
        for size in self._ahead(lambda at: len(file.read(at, min(step, end - at))), offsets):
            yield (stop - start) * size / (end - begin)

    def _ahead(self, fetch: Callable[[Any], Any], parts: Iterable[Any]) -> Iterator[Any]:
        requests = min(self._files.parallel_requests, _MAX_READS_AHEAD)
        return concurrency.prefetched(fetch, parts, requests)

    def _extent(self, start: int, stop: int) -> tuple[storage.OpenFile, int, int]:
        """The file, and the offsets between which a range of examples lies."""
        if (start, stop) == (0, self._shard.examples):
            return self.open_file(), 0, self._shard.size
        file, blocks, ends = self._open()
        first, last = (
            Block(*blocks[n].tolist()) for n in ends.searchsorted([start, stop - 1], "right")
        )
        return file, first.offset, last.offset + last.size

    def open_file(self) -> storage.OpenFile:
        file = self._file
        if file is None:
            try:
                file = self._files.open(self.path)
            except FileNotFoundError as error:
                raise DatasetError(f"{self.path} is missing") from error
            if file.size != self._shard.size:
                raise DatasetError(f"{self.path} has {file.size} bytes, not {self._shard.size}")
            tail = file.read(max(0, file.size - checksums.TAIL_SIZE), checksums.TAIL_SIZE)
            if tail.hex() != self._shard.tail:
                raise DatasetError(f"{self.path} is damaged at its end, or is another shard")
            version = file.version
            if version != self._version:
                self._on_new_file()
                if self._table:  # It was replaced while it was closed.
                    self._read_index()
            self._version = version
            self._file = file
        return file

    def _open(self) -> tuple[storage.OpenFile, np.ndarray, np.ndarray]:
        file = self.open_file()
        if self._table is None:
            try:
                blocks = self._format.locate(file, self._read_index())
            except DamageError as error:
                raise DatasetError(f"{self.path}: {error}") from error
            ends = np.cumsum(blocks[:, Block._fields.index("examples")])
            if (blocks < 0).any() or ends[-1:].sum() != self._shard.examples:
                raise DatasetError(f"{self.path} does not hold {self._shard.examples} records")
            self._table = blocks, ends
        return file, *self._table

    def _read_index(self) -> bytes | None:
        if not self._shard.index:
            return None
        path = storage.join(self._folder, self._shard.index.name)
        try:
            index = storage.read(path)
        except FileNotFoundError as error:
            raise DatasetError(f"{path} is missing") from error
        if checksums.as_hex(checksums.crc32c(index)) != self._shard.index.crc32c:
            raise DatasetError(f"{path} fails its checksum: it is damaged, or another shard's")
        return index

    def _parse(self, data: bytes, block: Block, first: int) -> list[Example]:
        try:
            examples = self._format.parse(data, block)
            if len(examples) != block.examples:
                raise DamageError(f"found {len(examples)} records, not {block.examples}")
        except DamageError as error:
            last = first + block.examples - 1
            records = f"record {first}" if last == first else f"records {first} to {last}"
            raise DatasetError(f"{self.path}, {records}: {error}") from error
        return examples
