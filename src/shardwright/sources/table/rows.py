"""Loads the rows of a table's items, as stored batches wherever their fields allow it."""

import base64
import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.errors import BadInputError
from shardwright.formats import row_writers
from shardwright.formats.table import RowBlock
from shardwright.schema.field import MEDIA, Example, walk
from shardwright.sources.base import Item, input_files
from shardwright.sources.table import discovery
from shardwright.sources.table.conversion import Conversion
from shardwright.sources.table.converter import BatchConverter
from shardwright.sources.table.reader import Batches, Reader
from shardwright.sources.table.row_batch import Positions, RowBatch
from shardwright.storage.input_file import InputFile
from shardwright.util import concurrency

MIN_RANGE = 20_000  # A block with fewer rows has one item for each split.


class RowRange(NamedTuple):
    """The `meta` of an item, which holds these fields as a list."""

    block_meta: Any  # What the format's reader needs in order to read the block.
    file_split: str
    constants: dict[str, str | None]
    first_row: int  # Where the item's `hint` starts in the block.


@dataclasses.dataclass(frozen=True)
class RowLoader:
    """If a block has several splits, an item's `hint` has a bit for each row from its first on."""

    format: str
    conversion: Conversion
    has_a_row_on_each_line: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Each process has its own caches.
        return RowLoader, (self.format, self.conversion, self.has_a_row_on_each_line)

    @functools.cached_property
    def reader(self) -> Reader:
        return discovery.reader_class(self.format)(self.conversion.found)

    @functools.cached_property
    def converter(self) -> BatchConverter:
        return BatchConverter(self.conversion, self.reader.UNIT)

    @functools.cached_property
    def _cursors(self) -> "_Cursors":
        return _Cursors()

    @functools.cached_property
    def has_batches(self) -> bool:
        fields = self.conversion.fields
        # Rows may name the files of media, and each tensor must be checked for its shape.
        by_row = any(field.kind in ("tensor", *MEDIA) for field in walk(fields))
        return row_writers.can_write(fields) and not by_row

    def prefetch(self, item: Item, files: Sequence[InputFile]) -> None:
        start, _ = item.span or (0, 0)
        is_first_range = start == 0 and RowRange(*item.meta).first_row == 0
        self.reader.prefetch(files, is_first_range)

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example | BadInputError]:
        for batch in self._read_item(item, files):
            yield from self.converter.examples(batch)

    def load_batches(
        self, item: Item, files: Sequence[InputFile]
    ) -> Iterator[pa.RecordBatch | Example | BadInputError]:
        for batch in self._read_item(item, files):
            stored = self.converter.stored_batch(batch)
            if stored is not None:
                yield stored
            else:
                yield from self.converter.examples(batch)

    def reading(self) -> dict[str, Any]:
        return self.conversion.reading()

    def named_labels(self) -> Sequence[str]:
        return self.conversion.named_labels()

    def as_input(self, item: Item) -> Item:
        return item

    def read_block(self, root: str, name: str, block: RowBlock) -> Iterator[RowBatch]:
        """Yields the rows of a block of the table `name`, without the table's constants."""
        try:
            yield from self.reader.read(input_files(root, Item("", "", block.files)), block.meta)
        except BadInputError as error:
            raise BadInputError(f"{name}: {error}") from error

    def _read_item(self, item: Item, files: Sequence[InputFile]) -> Iterator[RowBatch]:
        start, stop = item.span or (0, 0)
        meta, _, constants, first_row = item.meta
        wanted: Positions = range(start, stop)
        if item.hint:
            bits = np.unpackbits(np.frombuffer(base64.b64decode(item.hint), np.uint8))
            wanted = first_row + np.flatnonzero(bits)[start:stop]
            # A block of several ranges is parsed whole, since each range would download it again.
            if self.has_a_row_on_each_line and first_row == 0 and len(bits) < MIN_RANGE:
                yield self.reader.read_lines(files, meta, wanted).with_constants(constants)
                return
        at = int(wanted[0])
        block = files[0].path, files[0].name, item.files[0].offset
        batches = self.reader.read_from(files, meta, at)
        batches = batches or self._cursors.read(block, at, lambda: self.reader.read(files, meta))
        with contextlib.closing(batches):
            for batch in batches:
                if isinstance(wanted, range):
                    here: Positions = range(min(len(wanted), batch.size))
                else:
                    here = wanted[: np.searchsorted(wanted, at + batch.size)] - at
                if len(here):
                    yield batch.select(here).with_constants(constants)
                wanted, at = wanted[len(here) :], at + batch.size
                if not len(wanted):
                    break
        files[0].check_unchanged()  # A reader may have streamed it, past its listed checksum.


def as_hint(is_in_split: np.ndarray) -> str:
    return base64.b64encode(np.packbits(is_in_split).tobytes()).decode()


class _Cursor(NamedTuple):
    key: Hashable
    position: int  # That of the first row of `batch`.
    batch: RowBatch
    rest: Iterator[RowBatch]


class _Cursors:
    """Lets a read of a block resume where an earlier one stopped.

    A block can be parsed only from its start, and may be cut into many items and shards.
    """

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
