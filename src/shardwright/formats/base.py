"""The protocols of a shard format, and the helpers that the formats share.

To a reader, a shard is a sequence of blocks. Each block can be read, checked and parsed alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from shardwright.errors import BadInputError
from shardwright.storage.base import WriteBytes

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from shardwright.schema.field import Example, Field
    from shardwright.storage import OpenFile

# A record that is already serialized, or an array of them.
Run: TypeAlias = "bytes | memoryview | pa.LargeBinaryArray"
# A format writes stored examples, Arrow batches of them, or serialized records.
Record: TypeAlias = "Example | pa.RecordBatch | Run"
# It serializes each row of a stored batch, which `schema.batches` defines.
BatchEncoder: TypeAlias = "Callable[[pa.RecordBatch], pa.LargeBinaryArray]"


class DamageError(BadInputError):
    """Bytes are not valid in their format. The caller adds the file and the record."""


class Block(NamedTuple):
    offset: int
    size: int
    examples: int
    crc32c: int  # It is 0 if the records have checksums of their own.


class ShardEncoder(Protocol):
    """What `write_shard` needs from a format."""

    def index_name(self, shard_name: str) -> str | None:
        """Returns the path of the shard's index from the dataset, or None if it has none."""

    def write(self, records: Iterable[Record], out: WriteBytes) -> bytes | None:
        """Streams one shard to `out`, and returns its index. Equal records give equal bytes."""


class ShardParser(Protocol):
    """What `ShardReader` needs from a format. It holds no state, so threads can share it."""

    def locate(self, shard: OpenFile, index: bytes | None) -> np.ndarray:
        """Returns the shard's blocks as an int64 array, in which each row is a `Block`."""

    def parse(self, data: bytes, block: Block) -> list[Example]:
        """Checks and parses one block."""


@runtime_checkable
class ViewParser(Protocol):
    """A `ShardParser` that need not copy large values, of which a loader may use only a part."""

    def parse_with_views(self, data: bytes, name: str) -> list[Example]:
        """Does what `parse` does, but may give memoryviews for the bytes of the field `name`."""


class Format(ShardEncoder, ShardParser, Protocol):
    """A format that is both written and read."""

    def serialize(self, records: Iterable[Record]) -> Iterator[Run]:
        """Yields the records' bytes. `write` stores them as it would store the records."""


class ReadAheadBuffer:
    """A file that is sliced like bytes. It serves many small forward reads from a few large ones.

    After a jump of `max_gap` bytes or more it reads little ahead, since another jump is likely.
    """

    def __init__(self, file: OpenFile, read_size: int, max_gap: int | None = None) -> None:
        self._file, self._read_size, self._max_gap = file, read_size, max_gap or file.size
        self._data, self._start, self._last_stop = b"", 0, -(max_gap or 0)

    def __len__(self) -> int:
        return self._file.size

    def __getitem__(self, span: slice) -> bytes:
        view = self.view(span.start, span.stop)
        return self._data if len(view) == len(self._data) else bytes(view)  # It may be large.

    def view(self, start: int, stop: int) -> Any:
        """Returns a range as a memoryview, which copies nothing and holds on to the whole read."""
        stop = min(stop, self._file.size)
        if start < self._start or stop > self._start + len(self._data):
            ahead = self._read_size if start - self._last_stop < self._max_gap else 64
            self._start, self._data = start, self._file.read(start, max(stop - start, ahead))
            if len(self._data) < stop - start:
                raise DamageError("it shrank while it was being read")
        self._last_stop = stop
        return memoryview(self._data)[start - self._start : stop - self._start]

    def held_from(self, start: int) -> memoryview:
        """Returns what it has already read from `start` on, which is after the last range."""
        held = memoryview(self._data)[start - self._start :]
        self._last_stop = self._start + len(self._data) if held else self._last_stop
        return held


def count_of(record: Record) -> int:
    """Returns how many examples it holds."""
    return 1 if isinstance(record, dict | bytes | memoryview) else len(record)


def serialize(
    records: Iterable[Record],
    fields: Sequence[Field],
    encode: Callable[[Iterable[Example]], Iterable[bytes]],
    encode_batch: BatchEncoder,
) -> Iterator[Run]:
    """Yields single records, and arrays of them only where the C extension is to take those.

    `encode` serializes a run of stored examples.
    """
    for kind, run in itertools.groupby(records, type):
        same: Any = run
        if issubclass(kind, bytes | memoryview):
            yield from same
        elif issubclass(kind, dict):
            yield from encode(same)
        else:
            # Late: only a batch needs pyarrow.
            import pyarrow as pa

            from shardwright.formats import record_arrays, row_writers
            from shardwright.schema import arrow, batch_rows, batches

            can_hold = batches.can_hold(fields)
            for batch in same:
                if kind is pa.LargeBinaryArray:
                    is_whole = record_arrays.suits_extension(batch)
                    yield from [batch] if is_whole else record_arrays.views(batch)
                elif not can_hold or (stored := batches.as_stored(batch, fields)) is None:
                    yield from encode(arrow.to_examples(batch, fields))
                elif row_writers.native:
                    yield encode_batch(stored)
                else:
                    yield from encode(batch_rows.to_examples(stored, fields))
                batch = stored = None  # It may be large, and the next one is about to load.


def group_into_blocks(runs: Iterable[Run], block_size: int) -> Iterator[tuple[int, list[Any]]]:
    """Yields each block's count and content. It ends with the record that fills it."""
    parts: list[Any] = []
    count = size = 0
    for run in runs:
        if isinstance(run, bytes | memoryview):
            pieces: Iterable[tuple[int, Any]] = [(1, run)]
        else:
            from shardwright.formats import record_arrays  # Late: it needs pyarrow.

            pieces = record_arrays.cut(run, block_size - size, block_size)
        for records, data in pieces:
            parts.append(data)
            count, size = count + records, size + len(data)
            if size >= block_size:
                yield count, parts
                parts, count, size = [], 0, 0
        run = data = pieces = ()  # A record may be large, and the next one is about to load.
    if parts:
        yield count, parts
