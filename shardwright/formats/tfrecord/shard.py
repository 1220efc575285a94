"""Uncompressed TFRecord, with DALI's index. Each record is a block."""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from shardwright.formats import index
from shardwright.formats.base import Block, DamageError, Record, serialize
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Example, Field
from shardwright.storage import OpenFile
from shardwright.storage.checksums import crc32c

_LENGTH = struct.Struct("<Q")
_CRC = struct.Struct("<I")
HEADER_SIZE = _LENGTH.size + _CRC.size
FRAMING_SIZE = HEADER_SIZE + _CRC.size
_SMALL_RECORD, _WRITE_SIZE = 16 << 10, 256 << 10


class TFRecord:
    def __init__(self, fields: Sequence[Field], compression: str, wanted: Sequence[Field]) -> None:
        self._fields = fields
        self._codec = ExampleCodec(fields, wanted)

    def index_name(self, shard_name: str) -> str | None:
        return f"index/{shard_name}.idx"

    def write(self, records: Iterable[Record], out: Callable[[bytes], object]) -> bytes | None:
        pending = bytearray()

        def write_record(payload: bytes) -> int:
            head, crc = _header(len(payload)), _masked_crc(payload)
            is_large = len(payload) > _SMALL_RECORD
            pending.extend(head if is_large else head + payload + crc)
            if is_large or len(pending) > _WRITE_SIZE:
                out(bytes(pending))
                pending.clear()
            if is_large:  # Spares it a copy.
                out(payload)
                pending.extend(crc)
            return len(payload) + FRAMING_SIZE

        def write_and_locate() -> Iterator[tuple[int, int]]:
            offset = 0
            # Through `map`, so that neither an example nor its bytes outlive their turn.
            for size in map(write_record, serialize(records, self._fields, self._codec.encode_all)):
                yield offset, size
                offset += size
            out(bytes(pending))

        return index.encode(write_and_locate())

    def locate(self, shard: OpenFile, index_bytes: bytes | None) -> np.ndarray:
        records = index.decode(index_bytes, columns=2)
        return np.hstack([records, np.tile([1, 0], (len(records), 1))])

    def parse(self, data: bytes, block: Block) -> list[Example]:
        return list(map(self._codec.decode, unframe(data)))


def frame(payload: bytes) -> Sequence[bytes]:
    return _header(len(payload)), payload, _masked_crc(payload)


@functools.lru_cache(maxsize=4096)
def _header(size: int) -> bytes:
    length = _LENGTH.pack(size)
    return length + _masked_crc(length)


def record_size(data: bytes | bytearray, offset: int) -> int:
    """The size, framing included, of the record whose header is at `offset`."""
    length = bytes(data[offset : offset + _LENGTH.size])
    if data[offset + _LENGTH.size : offset + HEADER_SIZE] != _masked_crc(length):
        raise DamageError("a record's length fails its checksum")
    return HEADER_SIZE + _LENGTH.unpack(length)[0] + _CRC.size


def unframe(data: bytes) -> Iterator[memoryview]:
    """The checked payloads of the whole records that make up `data`."""
    offset = 0
    while offset < len(data):
        end = offset + record_size(data, offset)
        if end > len(data):
            raise DamageError("a record is cut short")
        payload = memoryview(data)[offset + HEADER_SIZE : end - _CRC.size]
        if data[end - _CRC.size : end] != _masked_crc(payload):
            raise DamageError("a record fails its checksum")
        yield payload
        offset = end


def _masked_crc(data: bytes | memoryview) -> bytes:
    crc = crc32c(data)
    return _CRC.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
