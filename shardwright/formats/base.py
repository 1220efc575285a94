"""The protocol of a shard format.

To a reader, a shard is a run of blocks that can each be read, checked and parsed alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

    from shardwright.schema.field import Example, Field
    from shardwright.storage import OpenFile

# What a format writes: one stored example, a batch of them, or one that is already serialized.
Record: TypeAlias = "Example | pa.RecordBatch | bytes"


class DamageError(Exception):
    """Bytes are not what the format wrote. The reader adds the shard and the record."""


class Block(NamedTuple):
    offset: int
    size: int
    examples: int
    crc32c: int  # 0 where the records carry checksums of their own.


class ShardEncoder(Protocol):
    """What `write_shard` needs from a format."""

    def index_name(self, shard_name: str) -> str | None:
        """Where the shard's index goes, relative to the dataset; None if it has none."""

    def write(self, records: Iterable[Record], out: Callable[[bytes], object]) -> bytes | None:
        """Streams one shard to `out`, and returns its index. Equal records give equal bytes."""


class Format(ShardEncoder, Protocol):
    """A format that is also read. It holds no state, so threads can share it."""

    def locate(self, shard: OpenFile, index: bytes | None) -> np.ndarray:
        """The shard's blocks, as an int64 array with a row in `Block`'s order for each."""

    def parse(self, data: bytes, block: Block) -> list[Example]:
        """Checks and parses one block."""


def serialize(
    records: Iterable[Record],
    fields: Sequence[Field],
    encode: Callable[[Iterable[Example]], Iterable[bytes]],
) -> Iterator[bytes]:
    """Yields the bytes of each record. `encode` serializes a run of stored examples."""
    for kind, run in itertools.groupby(records, type):
        same: Any = run
        if issubclass(kind, bytes):
            yield from same
        elif issubclass(kind, dict):
            yield from encode(same)
        else:
            from shardwright.schema import arrow  # Late: only a batch needs pyarrow.

            for batch in same:
                yield from encode(arrow.to_examples(batch, fields))
