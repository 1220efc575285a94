"""Riegeli's chunks, in which an ArrayRecord file holds its records.

Only the `array_record` library can check Riegeli's own hashes. So it checks a file once, when that
is indexed, and the index then has a CRC-32C for each chunk.
"""

import itertools
import struct
from collections.abc import Iterator
from types import ModuleType
from typing import BinaryIO

from shardwright.errors import UsageError
from shardwright.formats.base import Block, DamageError
from shardwright.storage.checksums import crc32c

# Riegeli interrupts the chunks with a header at each multiple of the block size.
BLOCK_SIZE, BLOCK_HEADER_SIZE = 1 << 16, 24
# Between its hashes, a chunk's header has the size of its data, and its type with its count of
# records. It ends with the size of the records.
CHUNK_HEADER = struct.Struct("<8xQ8xQQ")

_SIMPLE_CHUNK = ord("r")
_CODECS = {ord("b"): "brotli", ord("z"): "zstd", ord("s"): "snappy"}
_CHECK_SIZE = 8 << 20
_MAX_RECORDS_SIZE = 1 << 31


def library() -> ModuleType:
    try:
        from array_record.python import array_record_module
    except ModuleNotFoundError as error:  # TFDS installs it on Linux only.
        raise UsageError("ArrayRecord needs a library: pip install array-record") from error
    return array_record_module


def records(data: bytes, offset: int) -> list[bytes]:
    """Returns the records of the chunk that starts at `offset` of its file."""
    chunk = without_block_headers(data, offset)
    if len(chunk) <= CHUNK_HEADER.size:
        raise DamageError("a record is truncated")
    _, kind_and_count, total = CHUNK_HEADER.unpack_from(chunk)
    count, codec = kind_and_count >> 8, chunk[CHUNK_HEADER.size]
    if count == 1 and not codec:
        return [chunk[len(chunk) - total :]]
    rest = memoryview(chunk)[CHUNK_HEADER.size + 1 :]
    length, start = _varint(rest, 0)
    values = _decompressed(rest[start + length :], codec)
    if count == 1:
        return [values]
    sizes, at, bounds = _decompressed(rest[start : start + length], codec), 0, [0]
    for _ in range(count):
        size, at = _varint(sizes, at)
        bounds.append(bounds[-1] + size)
    return [values[low:high] for low, high in itertools.pairwise(bounds)]


def checked_blocks(file: BinaryIO) -> list[Block]:
    """Checks a local file, and returns a block for each chunk of its records."""
    reader = library().ArrayRecordReader(f"/dev/fd/{file.fileno()}", "readahead_buffer_size:0")
    blocks, checked, counted, unchecked_size = [], 0, 0, 0
    try:
        if not reader.ok():
            reader.close()  # It raises the reason.
        count = reader.num_records()
        for block in _blocks(file, count):
            blocks.append(block)
            counted += block.examples
            unchecked_size += block.size
            if unchecked_size >= _CHECK_SIZE or counted >= count:
                reader.read(list(range(checked, min(counted, count))))
                checked, unchecked_size = counted, 0
        reader.close()
    except RuntimeError as error:
        raise DamageError(f"it is damaged, or is not an ArrayRecord file ({error})") from error
    return blocks


def _blocks(file: BinaryIO, count: int) -> Iterator[Block]:
    """Yields the chunks of the first `count` records. The file's own index follows them."""
    offset = 0
    while count > 0:
        file.seek(offset)
        head_size = _stored_size(offset, CHUNK_HEADER.size)
        head = file.read(head_size)
        if len(head) < head_size:
            raise DamageError("a record is truncated")
        size, kind_and_count, _ = CHUNK_HEADER.unpack(without_block_headers(head, offset))
        if size > _MAX_RECORDS_SIZE:
            raise DamageError(f"the chunk at byte {offset} has a damaged header")
        data = head + file.read(_stored_size(offset + head_size, size))
        kind, examples = kind_and_count & 0xFF, kind_and_count >> 8
        if examples and kind != _SIMPLE_CHUNK:
            raise DamageError("its records are transposed, or a chunk has a damaged header")
        if examples:
            yield Block(offset, len(data), examples, crc32c(data))
        count -= examples
        # A chunk is padded to a byte for each record, and never ends inside a block's header.
        padded = offset + examples
        if 0 < padded % BLOCK_SIZE <= BLOCK_HEADER_SIZE:
            padded += BLOCK_HEADER_SIZE + 1 - padded % BLOCK_SIZE
        offset = max(offset + len(data), padded)


def _stored_size(offset: int, size: int) -> int:
    """Returns how many bytes of the file hold `size` bytes of a chunk that start at `offset`."""
    beyond_this_block = size - (-offset % BLOCK_SIZE)
    headers = max(0, -(-beyond_this_block // (BLOCK_SIZE - BLOCK_HEADER_SIZE)))
    return size + headers * BLOCK_HEADER_SIZE


def without_block_headers(data: bytes, offset: int) -> bytes:
    """`data` starts at `offset` of its file."""
    first, view = -offset % BLOCK_SIZE, memoryview(data)
    if first >= len(data):
        return data
    starts = range(first, len(data), BLOCK_SIZE)
    return b"".join(
        [view[:first], *(view[at + BLOCK_HEADER_SIZE : at + BLOCK_SIZE] for at in starts)]
    )


def _decompressed(data: memoryview, codec: int) -> bytes:
    if not codec:
        return bytes(data)
    import pyarrow as pa  # Late: our own files are not compressed.

    size, start = _varint(data, 0)
    if codec not in _CODECS or size > _MAX_RECORDS_SIZE:
        raise DamageError("a chunk has an unknown compression, or is too large")
    try:
        return pa.decompress(data[start:], size, _CODECS[codec], asbytes=True)
    except (OSError, pa.ArrowException) as error:
        raise DamageError(f"a chunk cannot be decompressed ({error})") from error


def _varint(data: bytes | memoryview, start: int) -> tuple[int, int]:
    """Returns a number, and the offset after it."""
    number = 0
    for place, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise DamageError("a record is truncated")
