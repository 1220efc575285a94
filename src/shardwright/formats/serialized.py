"""Serialized records, and the optional protocols by which a format decodes them in C.

A reader uses these protocols where a parser has them. If they return None, it falls back to
`ShardParser.parse`, which gives the same values or names the fault.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from shardwright.util import extensions

if TYPE_CHECKING:
    import pyarrow as pa

    import shardwright.formats._records as fast_path
    from shardwright.formats.base import Block
    from shardwright.schema.field import Example, Field
else:
    fast_path = extensions.load("shardwright.formats._records")

# What a reader gives: a stored batch, which `schema.batches` defines, or one stored example.
Stored: TypeAlias = "pa.RecordBatch | Example"

# Records are copied out of buffers that are more than this many times their size.
_MAX_WASTE = 4


class Serialized(NamedTuple):
    """Records that are checked but not decoded. Shuffling them moves no payload."""

    buffers: list[bytes]
    spans: np.ndarray  # An int64 row for each record: its buffer's number, its start and its stop.

    @classmethod
    def of(cls, buffers: list[bytes], bounds: Sequence[bytes]) -> Serialized:
        """Takes each buffer with the bounds that the C extension found in it."""
        pairs = [np.frombuffer(each, np.int64) for each in bounds]
        spans = np.empty((sum(map(len, pairs)) // 2, 3), np.int64)
        spans[:, 0] = np.arange(len(pairs)).repeat([len(each) // 2 for each in pairs])
        spans[:, 1:] = np.concatenate(pairs).reshape(-1, 2)
        return cls(buffers, spans)

    @classmethod
    def joined(cls, records: Sequence[bytes]) -> Serialized:
        offsets = np.cumsum([0, *map(len, records)])
        spans = np.column_stack([np.zeros(len(records), np.int64), offsets[:-1], offsets[1:]])
        return cls([b"".join(records)], spans)

    @classmethod
    def concatenate(cls, parts: Sequence[Serialized]) -> Serialized:
        spans = np.concatenate([part.spans for part in parts])
        firsts = np.cumsum([0, *(len(part.buffers) for part in parts[:-1])])
        spans[:, 0] += np.repeat(firsts, [len(part.spans) for part in parts])
        return cls(list(itertools.chain.from_iterable(part.buffers for part in parts)), spans)

    def take(self, numbers: np.ndarray) -> Serialized:
        return Serialized(self.buffers, self.spans.take(numbers, axis=0))

    def compacted(self) -> Serialized:
        """Returns the same records, without holding on to much more than their bytes."""
        if sum(map(len, self.buffers)) <= _MAX_WASTE * (self.spans[:, 2] - self.spans[:, 1]).sum():
            return self
        return self.joined([self.buffers[n][start:stop] for n, start, stop in self.spans.tolist()])


def examples_of(stored: Iterable[Stored], fields: Sequence[Field]) -> Iterator[Example]:
    """Yields each row of the batches as a stored example, and the single examples as they are."""
    for found in stored:
        if isinstance(found, dict):
            yield found
        else:
            from shardwright.schema import batch_rows  # Late: only a batch needs pyarrow.

            for part in batch_rows.slices(found):
                yield from batch_rows.to_examples(part, fields)


class ColumnDecoder(Protocol):
    wanted: Sequence[Field]

    def decode(self, records: Serialized) -> list[pa.Array] | None:
        """Returns the columns of the wanted fields, as `BatchLayout` defines them."""


@runtime_checkable
class BatchParser(Protocol):
    """A `ShardParser` that can decode many records into columns at once."""

    def column_decoder(self) -> ColumnDecoder | None:
        """Returns None if the C extension is missing, or does not support the fields."""

    def split(self, data: bytes, blocks: np.ndarray) -> Serialized | None:
        """Checks consecutive blocks, whose bytes are `data`, and locates their records."""


@runtime_checkable
class RangeParser(Protocol):
    """A `ShardParser` that can skip the records of a block that are not wanted."""

    def parse_range(self, data: bytes, block: Block, start: int, stop: int) -> list[Example] | None:
        """Returns `parse(data, block)[start:stop]`."""
