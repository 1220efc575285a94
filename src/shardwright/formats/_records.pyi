"""The C decoders in native/. Each returns None if the data is damaged or unusual.

`buffers` and `spans` are those of a `Serialized`. Bounds are pairs of int64: the start and stop
offsets of each record. What is annotated as bytes in a result is a writable buffer with no length.
"""

from typing import Any

import numpy as np

def tfrecord_bounds(data: bytes, /) -> list[bytes] | None:
    """Checks framed records. Returns a list of one item, which is the bounds of their payloads."""

def tfrecord_ends(data: memoryview, offset: int, /) -> list[bytes] | None:
    """Returns a list of one item: `offset` plus the end of each leading whole record, as int64."""

def index_numbers(text: bytes, /) -> list[bytes] | None:
    """Returns a list of one item, which is the numbers of an index file as int64."""

def example_columns(
    keys: tuple[tuple[bytes, int], ...], buffers: list[bytes], spans: np.ndarray, /
) -> list[bytes] | None:
    """Takes each key with its kind of list, and returns four outputs for each. See example.h."""

def example_features(
    record: bytes | memoryview, wanted: frozenset[str], /
) -> dict[str, list[Any]] | None:
    """Returns the values of each key of one Example. It skips those of a key that is not wanted."""

def avro_bounds(nodes: bytes, data: bytes, count: int, /) -> list[bytes] | None:
    """Returns a list of one item, which is the bounds of a decompressed block's records."""

def avro_block_bounds(nodes: bytes, data: bytes, blocks: np.ndarray, /) -> list[bytes] | None:
    """Does the same for consecutive uncompressed blocks, which it checks against their index."""

def avro_columns(nodes: bytes, buffers: list[bytes], spans: np.ndarray, /) -> list[bytes] | None:
    """Returns two outputs for each node. See avro.h."""

def avro_objects(
    nodes: bytes, names: tuple[str, ...], data: bytes, count: int, start: int, stop: int, /
) -> list[object] | None:
    """Returns the records from `start` to `stop` of a decompressed block, as fastavro would."""
