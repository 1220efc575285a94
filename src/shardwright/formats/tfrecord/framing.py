"""TFRecord's framing: a record is its length, its payload, and a checksum after each of them."""

import functools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwright.formats.base import DamageError, ReadAheadBuffer
from shardwright.formats.serialized import Serialized, fast_path
from shardwright.storage.checksums import crc32c

_LENGTH = struct.Struct("<Q")
_CRC = struct.Struct("<I")
HEADER_SIZE = _LENGTH.size + _CRC.size
FRAMING_SIZE = HEADER_SIZE + _CRC.size


class TruncatedError(DamageError):
    def __init__(self) -> None:
        super().__init__("a record is truncated")


def frame(payload: bytes | memoryview) -> tuple[bytes, Any, bytes]:
    return _header(len(payload)), payload, _masked_crc(payload)


def is_header(data: bytes) -> bool:
    """Returns whether `data` starts with a length that matches its checksum."""
    return data[_LENGTH.size : HEADER_SIZE] == _masked_crc(data[: _LENGTH.size])


def record_ends(data: bytes | bytearray | ReadAheadBuffer) -> Iterator[int]:
    """Yields the offset after each record. It reads and checks only the headers."""
    offset, size = 0, len(data)
    while offset < size:
        if offset + HEADER_SIZE > size:
            raise TruncatedError
        header = data[offset : offset + HEADER_SIZE]
        (length,) = _LENGTH.unpack_from(header)
        if header != _header(length):
            raise DamageError("a record's length fails its checksum")
        offset += length + FRAMING_SIZE
        if offset > size:
            raise TruncatedError
        yield offset
        if fast_path and offset < size:
            ends = _ends_at_hand(data, offset)
            yield from ends
            offset = ends[-1] if ends else offset


def _ends_at_hand(data: bytes | bytearray | ReadAheadBuffer, start: int) -> list[int]:
    """Finds in C the whole records from `start` on that need no further read."""
    rest = data.held_from(start) if isinstance(data, ReadAheadBuffer) else memoryview(data)[start:]
    found = fast_path.tfrecord_ends(rest, start)
    return np.frombuffer(found[0], np.int64).tolist() if found else []


def count(data: bytes | bytearray) -> int:
    """Returns the number of records, or raises as `record_ends` does."""
    return len(list(record_ends(data)))


def unframe(data: bytes) -> Iterator[memoryview]:
    """Checks the records that make up `data`, and yields their payloads."""
    start = 0
    for end in record_ends(data):
        payload = memoryview(data)[start + HEADER_SIZE : end - _CRC.size]
        if data[end - _CRC.size : end] != _masked_crc(payload):
            raise DamageError("a record fails its checksum")
        yield payload
        start = end


def split(data: bytes) -> Serialized | None:
    """Does what `unframe` does in C. Returns None without it, or if the records are damaged."""
    bounds = fast_path.tfrecord_bounds(data) if fast_path else None
    return Serialized.of([data], bounds) if bounds else None


def payload_of(record: bytes) -> memoryview:
    (payload,) = unframe(record)
    return payload


@functools.lru_cache(maxsize=4096)
def _header(size: int) -> bytes:
    length = _LENGTH.pack(size)
    return length + _masked_crc(length)


def _masked_crc(data: bytes | memoryview) -> bytes:
    crc = crc32c(data)
    return _CRC.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
