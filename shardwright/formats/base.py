"""The protocol of a shard format.

To a reader, a shard is a run of blocks that can each be read, checked and parsed alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np

    from shardwright.schema.field import Example
    from shardwright.storage import OpenFile


class DamageError(Exception):
    """Bytes are not what the format wrote. The reader adds the shard and the record."""


class Block(NamedTuple):
    offset: int
    size: int
    examples: int
    crc32c: int  # 0 where the records carry checksums of their own.


class Format(Protocol):
    """Made as `cls(fields, compression, wanted)`. Holds no state, so threads can share it."""

    def index_name(self, shard_name: str) -> str | None:
        """Where the shard's index goes, relative to the dataset; None if it has none."""

    def write(self, examples: Iterable[Example], out: Callable[[bytes], object]) -> bytes | None:
        """Streams one shard to `out`, and returns its index. Equal examples give equal bytes."""

    def locate(self, shard: OpenFile, index: bytes | None) -> np.ndarray:
        """The shard's blocks, as an int64 array with a row in `Block`'s order for each."""

    def parse(self, data: bytes, block: Block) -> list[Example]:
        """Checks and parses one block."""
