"""The framing of any Avro container file: its header, its blocks and their codecs.

Nothing here decodes a record. A size that the file claims is checked before it is allocated.
"""

import bz2
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cramjam

from shardwright.formats.base import Block, DamageError
from shardwright.storage import OpenFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAGIC = b"Obj\x01"
SYNC_SIZE = 16

_LONGEST_NUMBER = 10
_HEADER_READ = 64 << 10
_BLOCKS_READ = 4 << 20
# Past this size, skipping a block costs less than reading through it.
_LARGE_BLOCK = 256 << 10
# A block may expand to the larger of these. Writers end a block at some tens of kilobytes.
_MAX_BYTES = 512 << 20
_MAX_RATIO = 32


class Header(NamedTuple):
    schema: Any  # Parsed JSON.
    codec: str
    sync: bytes
    size: int


def read_header(file: OpenFile) -> Header:
    window = _Window(file, _HEADER_READ)
    if window.read(0, len(MAGIC)) != MAGIC:
        raise DamageError("it is not an Avro container file" if file.size else "it is empty")
    at = len(MAGIC)

    def number() -> int:
        nonlocal at
        value, size = decode_long(window.read(at, _LONGEST_NUMBER), 0)
        at += size
        return value

    def take(size: int) -> bytes:
        nonlocal at
        if not 0 <= size <= file.size - at:
            raise DamageError(f"it claims {size} bytes at byte {at} of {file.size}")
        at += size
        return window.read(at - size, size)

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
        raise DamageError(f"its header is cut short or damaged: {error}") from error
    try:
        schema = json.loads(metadata[b"avro.schema"])
    except (KeyError, ValueError, RecursionError) as error:
        raise DamageError("its header holds no schema in JSON") from error
    codec = metadata.get(b"avro.codec", b"null").decode(errors="replace")
    if codec not in _CODECS:
        raise DamageError(f"its codec is {codec!r}, which is none of {', '.join(_CODECS)}")
    return Header(schema, codec, sync, at)


def blocks(file: OpenFile, header: Header) -> Iterator[Block]:
    """Each block, from its count to the end of its sync marker. Decompresses nothing."""
    return _walk(_Window(file, _HEADER_READ), header)


def blocks_with_data(file: OpenFile, header: Header) -> Iterator[tuple[Block, bytes]]:
    """Each block with its stored bytes, in one pass over the file."""
    window = _Window(file, _BLOCKS_READ)
    offset = header.size
    while offset < file.size:
        block = _block_at(window, offset)
        data = window.read(offset, block.size)
        _check_marker(data[-SYNC_SIZE:], header, offset)
        yield block, data
        offset += block.size


def records_of(data: bytes, header: Header) -> tuple[int, bytes]:
    """The number of records in one stored block, and their encoded bytes."""
    count, at = decode_long(data, 0)
    size, at = decode_long(data, at)
    if count < 0 or size < 0 or at + size + SYNC_SIZE != len(data):
        raise DamageError(f"a block of {len(data)} bytes claims {count} records in {size} bytes")
    if not data.endswith(header.sync):
        raise DamageError("a block does not end with the file's sync marker")
    limit = max(_MAX_BYTES, _MAX_RATIO * size)
    try:
        return count, _CODECS[header.codec](data[at : at + size], limit)
    except _CODEC_ERRORS as error:
        raise DamageError(f"a block is not sound {header.codec} data ({error})") from error


def decode_long(data: bytes, at: int) -> tuple[int, int]:
    """The zigzag number at `at`, and the offset after it."""
    value = shift = 0
    for byte in data[at : at + _LONGEST_NUMBER]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return (value >> 1) ^ -(value & 1), at + shift // 7
    raise DamageError("a number is cut short or too long")


def encode_long(number: int) -> bytes:
    value = (number << 1) ^ (number >> 63)
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


class _Window:
    """Serves small reads that move forward from few large ones, since a file may be remote."""

    def __init__(self, file: OpenFile, ahead: int) -> None:
        self._file = file
        self.size = file.size
        self.ahead = ahead
        self._start = 0
        self._data = b""

    def read(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        at = offset - self._start
        if at < 0 or at + size > len(self._data):
            self._start, at = offset, 0
            self._data = self._file.read(offset, max(size, self.ahead))
            if len(self._data) < size:
                raise DamageError("it shrank while it was being read")
        return self._data[at : at + size]


def _walk(window: _Window, header: Header) -> Iterator[Block]:
    offset = header.size
    while offset < window.size:
        block = _block_at(window, offset)
        window.ahead = _BLOCKS_READ if block.size < _LARGE_BLOCK else 4 * SYNC_SIZE
        _check_marker(window.read(offset + block.size - SYNC_SIZE, SYNC_SIZE), header, offset)
        yield block
        offset += block.size


def _block_at(window: _Window, offset: int) -> Block:
    start = window.read(offset, 2 * _LONGEST_NUMBER)
    try:
        count, at = decode_long(start, 0)
        size, at = decode_long(start, at)
    except DamageError as error:
        raise DamageError(f"the block at byte {offset} is cut short or damaged") from error
    if count < 0 or size < 0:
        raise DamageError(f"the block at byte {offset} claims {count} records in {size} bytes")
    size += at + SYNC_SIZE
    if offset + size > window.size:
        raise DamageError(
            f"the block at byte {offset} is cut short: it claims {size} bytes, "
            f"and {window.size - offset} are left"
        )
    return Block(offset, size, count, 0)


def _check_marker(marker: bytes, header: Header, offset: int) -> None:
    if marker != header.sync:
        raise DamageError(f"the block at byte {offset} does not end with the file's sync marker")


def _require_within(size: int, limit: int) -> None:
    if size > limit:
        raise DamageError(f"a block expands to more than {limit >> 20} MB")


def _streams(decompressor: Callable[[], Any]) -> Callable[[bytes, int], bytes]:
    """For the codecs whose data may be several whole streams in a row."""

    def expand(data: bytes, limit: int) -> bytes:
        parts, size = [], 0
        while data:
            stream = decompressor()
            parts.append(stream.decompress(data, limit - size + 1))
            size += len(parts[-1])
            _require_within(size, limit)
            if not stream.eof:
                raise EOFError("it ends early")
            data = stream.unused_data
        return b"".join(parts)

    return expand


def _inflate(data: bytes, limit: int) -> bytes:
    # Python's writers leave part of zlib's trailer after the stream, so extra bytes are no damage.
    stream = zlib.decompressobj(-zlib.MAX_WBITS)
    records = stream.decompress(data, limit + 1)
    _require_within(len(records), limit)
    if not stream.eof:
        raise EOFError("it ends early")
    return records


def _unsnappy(data: bytes, limit: int) -> bytes:
    packed, checksum = data[:-4], data[-4:]
    # Snappy cannot expand 22 times, so a larger claim is false.
    if cramjam.snappy.decompress_raw_len(packed) > min(limit, _MAX_RATIO * len(packed)):
        raise DamageError("a snappy block claims more bytes than it can hold")
    records = bytes(cramjam.snappy.decompress_raw(packed))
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
