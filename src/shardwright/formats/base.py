"""The protocols of a shard format, and the helpers that the formats share.

To a reader, a shard is a sequence of blocks. Each block can be read, checked and parsed alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from shardwright.errors import BadInputError

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from shardwright.schema.field import Example, Field
    from shardwright.storage import OpenFile

# A format writes stored examples, Arrow batches of them, or examples that are already serialized.
Record: TypeAlias = "Example | pa.RecordBatch | bytes"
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

    def write(self, records: Iterable[Record], out: Callable[[bytes], object]) -> bytes | None:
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

    def serialize(self, records: Iterable[Record]) -> Iterator[bytes]:
        """Yields the bytes of each record. `write` stores them as it would store the records."""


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


def group_by_size(records: Iterable[bytes], min_size: int) -> Iterator[list[bytes]]:
    """Yields lists of records. Each list but the last has at least `min_size` bytes."""
    group: list[bytes] = []
    size = 0
    for record in records:
        group.append(record)
        size += len(record)
        del record  # It may be large, and the next one is about to load.
        if size >= min_size:
            yield group
            group, size = [], 0
    if group:
        yield group


def serialize(
    records: Iterable[Record],
    fields: Sequence[Field],
    encode: Callable[[Iterable[Example]], Iterable[bytes]],
    encode_batch: BatchEncoder | None = None,
) -> Iterator[bytes]:
    """Yields the bytes of each record. `encode` serializes a run of stored examples."""
    for found in serialize_runs(records, fields, encode, encode_batch):
        yield from (found,) if isinstance(found, bytes) else found.to_numpy(zero_copy_only=False)
        del found  # It may be large, and the next one is about to load.


def serialize_runs(
    records: Iterable[Record],
    fields: Sequence[Field],
    encode: Callable[[Iterable[Example]], Iterable[bytes]],
    encode_batch: BatchEncoder | None,
) -> Iterator[bytes | pa.LargeBinaryArray]:
    """Does what `serialize` does, but keeps the records of a batch together in one array."""
    for kind, run in itertools.groupby(records, type):
        same: Any = run
        if issubclass(kind, bytes):
            yield from same
        elif issubclass(kind, dict):
            yield from encode(same)
        else:
            # Late: only a batch needs pyarrow.
            from shardwright.formats import row_writers
            from shardwright.schema import arrow, batches

            at_once = encode_batch if row_writers.can_write(fields) else None
            for batch in same:
                if at_once and (stored := batches.as_stored(batch, fields)) is not None:
                    yield at_once(stored)
                else:
                    yield from encode(arrow.to_examples(batch, fields))
