"""Reads any Avro container file: its header, its blocks, their codecs and their records.

A size that the file claims is checked before it is allocated.
"""

import bz2
import io
import itertools
import json
import lzma
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cramjam

from shardwright.formats.base import Block, DamageError, ReadAheadBuffer
from shardwright.storage import OpenFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAGIC = b"Obj\x01"
SYNC_SIZE = 16
# fastavro raises all of these for damaged data.
DECODING_ERRORS = (ValueError, LookupError, EOFError, ArithmeticError, struct.error, TypeError)

_MAX_NUMBER_SIZE = 10
_HEADER_READ = 64 << 10
_BLOCKS_READ = 4 << 20
# Skipping a larger block costs less than reading through it.
_LARGE_BLOCK = 256 << 10
# A block may expand to the larger of these limits. Writers end a block at some tens of kilobytes.
_MAX_BYTES = 512 << 20
_MAX_RATIO = 32


class Header(NamedTuple):
    schema: Any  # The parsed JSON.
    codec: str
    sync: bytes
    size: int


def read_header(file: OpenFile) -> Header:
    window = ReadAheadBuffer(file, _HEADER_READ)
    if window[0 : len(MAGIC)] != MAGIC:
        raise DamageError("it is not an Avro container file" if file.size else "it is empty")
    at = len(MAGIC)

    def number() -> int:
        nonlocal at
        value, size = decode_long(window[at : at + _MAX_NUMBER_SIZE], 0)
        at += size
        return value

    def take(size: int) -> bytes:
        nonlocal at
        if not 0 <= size <= file.size - at:
            raise DamageError(f"it claims {size} bytes at byte {at} of {file.size}")
        at += size
        return window[at - size : at]

    metadata = {}
    try:
        while count := number():
            if count < 0:
                number()  # The size of these entries, for a reader that skips them.
            for _ in range(abs(count)):
                key = take(number())
                metadata[key] = take(number())
        sync = take(SYNC_SIZE)
    except DamageError as error:
        raise DamageError(f"its header is truncated or damaged: {error}") from error
    try:
        schema = json.loads(metadata[b"avro.schema"])
    except (KeyError, ValueError, RecursionError) as error:
        raise DamageError("its header holds no schema in JSON") from error
    codec = metadata.get(b"avro.codec", b"null").decode(errors="replace")
    if codec not in _CODECS:
        raise DamageError(f"its codec is {codec!r}, which is none of {', '.join(_CODECS)}")
    return Header(schema, codec, sync, at)


def blocks(
    file: OpenFile, header: Header, skip: bool = False, read_size: int = _BLOCKS_READ
) -> Iterator[tuple[Block, bytes]]:
    """Yields each block, from its count to the end of its sync marker, with its stored bytes.

    With `skip`, it reads and yields only the sync marker of each block.
    """
    window = ReadAheadBuffer(file, read_size, _LARGE_BLOCK if skip else None)
    offset = header.size
    while offset < file.size:
        block = _block_at(window, offset)
        end = offset + block.size
        data = window.view(end - SYNC_SIZE if skip else offset, end)
        if data[-SYNC_SIZE:] != header.sync:
            raise DamageError(
                f"the block at byte {offset} does not end with the file's sync marker"
            )
        yield block, data
        offset = end


def decompress_block(data: bytes, codec: str, is_trusted: bool = False) -> tuple[int, bytes]:
    """Returns a block's number of records, and their encoding. A trusted one has no size limit."""
    count, at = decode_long(data, 0)
    size, at = decode_long(data, at)
    if count < 0 or size < 0 or at + size + SYNC_SIZE != len(data):
        raise DamageError(f"a block of {len(data)} bytes claims {count} records in {size} bytes")
    limit = sys.maxsize - 1 if is_trusted else max(_MAX_BYTES, _MAX_RATIO * size)
    try:
        return count, _CODECS[codec](data[at : at + size], limit)
    except _CODEC_ERRORS as error:
        raise DamageError(f"a block is not valid {codec} data ({error})") from error


def content_size(block_size: int, count: int) -> int:
    """Returns the bytes of a block's content, given those of the whole block and its records."""

    def size_of(number: int) -> int:
        return number.bit_length() // 7 + 1

    rest = block_size - SYNC_SIZE - size_of(count)
    return rest - size_of(rest - size_of(rest))


def decode_records(
    count: int, encoded: bytes, read: Callable[..., Any], *schemas: Any
) -> Iterator[Any]:
    """Yields the records of a decompressed block. `read` is a schemaless reader of fastavro."""
    stream = io.BytesIO(encoded)
    try:
        yield from map(read, itertools.repeat(stream, count), *map(itertools.repeat, schemas))
    except DECODING_ERRORS as error:
        # fastavro's message may hold a memory address, and this one may be stored in a manifest.
        raise DamageError("a record does not decode, so its block is damaged") from error
    if left := len(encoded) - stream.tell():
        raise DamageError(f"a block is damaged: {left} bytes are left over after its records")


def decode_long(data: bytes, at: int) -> tuple[int, int]:
    """Returns the zigzag number at the offset `at`, and the offset after it."""
    value = shift = 0
    for byte in data[at : at + _MAX_NUMBER_SIZE]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return (value >> 1) ^ -(value & 1), at + shift // 7
    raise DamageError("a number is truncated or too long")


def encode_long(number: int) -> bytes:
    value = (number << 1) ^ (number >> 63)
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _block_at(window: ReadAheadBuffer, offset: int) -> Block:
    start = window.view(offset, offset + 2 * _MAX_NUMBER_SIZE)
    try:
        count, at = decode_long(start, 0)
        size, at = decode_long(start, at)
    except DamageError as error:
        raise DamageError(f"the block at byte {offset} is truncated or damaged") from error
    if count < 0 or size < 0:
        raise DamageError(f"the block at byte {offset} claims {count} records in {size} bytes")
    size += at + SYNC_SIZE
    if offset + size > len(window):
        raise DamageError(
            f"the block at byte {offset} is truncated: it claims {size} bytes, "
            f"and {len(window) - offset} are left"
        )
    return Block(offset, size, count, 0)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise DamageError(f"a block expands to more than {limit >> 20} MB")


def _streams(decompressor: Callable[[], Any]) -> Callable[[bytes, int], bytes]:
    """Returns the decompressor for a codec whose data may be several concatenated streams."""

    def decompress(data: bytes, limit: int) -> bytes:
        parts, size = [], 0
        while data:
            stream = decompressor()
            parts.append(stream.decompress(data, limit - size + 1))
            size += len(parts[-1])
            _check_size(size, limit)
            if not stream.eof:
                raise EOFError("it is truncated")
            data = stream.unused_data
        return b"".join(parts)

    return decompress


def _inflate(data: bytes, limit: int) -> bytes:
    # Python's writers leave part of zlib's trailer after the stream, so extra bytes are allowed.
    stream = zlib.decompressobj(-zlib.MAX_WBITS)
    records = stream.decompress(data, limit + 1)
    _check_size(len(records), limit)
    if not stream.eof:
        raise EOFError("it is truncated")
    return records


def _unsnappy(data: bytes, limit: int) -> bytes:
    compressed, checksum = data[:-4], data[-4:]
    # Snappy cannot expand 22 times, so a larger claim is false.
    if cramjam.snappy.decompress_raw_len(compressed) > min(limit, _MAX_RATIO * len(compressed)):
        raise DamageError("a snappy block claims more bytes than it can hold")
    records = bytes(cramjam.snappy.decompress_raw(compressed))
    if zlib.crc32(records).to_bytes(4, "big") != checksum:
        raise DamageError("a snappy block fails its checksum")
    return records


_CODECS: dict[str, Callable[[bytes, int], bytes]] = {
    "null": lambda data, limit: data,
    "deflate": _inflate,
    "snappy": _unsnappy,
    "zstandard": _streams(zstd.ZstdDecompressor),
    "bzip2": _streams(bz2.BZ2Decompressor),
    "xz": _streams(lzma.LZMADecompressor),
}
# bz2 reports bad data as an OSError.
_CODEC_ERRORS = (
    EOFError,
    OSError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    cramjam.DecompressionError,
)
