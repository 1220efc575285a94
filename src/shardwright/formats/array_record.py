"""ArrayRecord files of `tf.train.Example` records, written with the `array_record` library.

Each record is an uncompressed Riegeli chunk. The library can neither write to a bucket nor read
through our storage, so a shard is written to a temporary file, and our readers use an index of the
chunks.
"""

import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from shardwright.errors import UsageError
from shardwright.formats import index
from shardwright.formats.base import Block, DamageError, Record
from shardwright.formats.serialized import ColumnDecoder, Serialized
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.formats.tfrecord.shard import TFRecord
from shardwright.schema.field import Example, Field
from shardwright.storage import OpenFile
from shardwright.storage.checksums import crc32c

_OPTIONS = "group_size:1,uncompressed"
# Riegeli interrupts the chunks with a header at each multiple of the block size.
_BLOCK_SIZE, _BLOCK_HEADER_SIZE = 1 << 16, 24
# Of a chunk's header, only the size of its data and the size of its records are needed.
_CHUNK_HEADER = struct.Struct("<8xQ16xQ")
_FIRST_CHUNK = _BLOCK_HEADER_SIZE + _CHUNK_HEADER.size  # It follows the file's signature.
_COPY_SIZE = 1 << 20


class ArrayRecord:
    def __init__(self, fields: Sequence[Field], compression: str, wanted: Sequence[Field]) -> None:
        self._fields = fields
        self._codec = ExampleCodec(fields, wanted)

    def index_name(self, shard_name: str) -> str | None:
        return f"index/{shard_name}.blocks"

    def serialize(self, records: Iterable[Record]) -> Iterator[bytes]:
        return TFRecord(self._fields, "none", self._fields).serialize(records)

    def write(self, records: Iterable[Record], out: Callable[[bytes], object]) -> bytes | None:
        try:
            from array_record.python.array_record_module import ArrayRecordWriter
        except ModuleNotFoundError as error:  # TFDS installs it on Linux only.
            raise UsageError("This format needs a library: pip install array-record") from error
        with tempfile.TemporaryFile() as file:  # It has no name, so a kill leaves nothing behind.
            writer = ArrayRecordWriter(f"/dev/fd/{file.fileno()}", _OPTIONS)
            try:
                count = sum(1 for _ in map(writer.write, self.serialize(records)))
            finally:
                writer.close()
            file.seek(0)
            return index.encode(_copy_chunks(file, count, out))

    def locate(self, shard: OpenFile, index_bytes: bytes | None) -> np.ndarray:
        return index.decode(index_bytes, columns=len(Block._fields))

    def parse(self, data: bytes, block: Block) -> list[Example]:
        return [self._codec.decode(_payload(data, block.offset, block.crc32c))]

    def column_decoder(self) -> ColumnDecoder | None:
        return self._codec.column_decoder()

    def split(self, data: bytes, blocks: np.ndarray) -> Serialized | None:
        first = int(blocks[0, 0])
        return Serialized.joined(
            [
                _payload(data[offset - first : offset - first + size], offset, crc)
                for offset, size, _, crc in blocks.tolist()
            ]
        )


def _payload(data: bytes, offset: int, crc: int) -> bytes:
    """Checks the chunk at `offset`, and returns its record."""
    if crc32c(data) != crc:
        raise DamageError("a record fails its checksum")
    is_interrupted = -offset % _BLOCK_SIZE < len(data)
    chunk = _without_block_headers(data, offset) if is_interrupted else data
    if len(chunk) < _CHUNK_HEADER.size:
        raise DamageError("a record is truncated")
    _, size = _CHUNK_HEADER.unpack_from(chunk)
    return chunk[len(chunk) - size :]


def _copy_chunks(file: BinaryIO, count: int, out: Callable[[bytes], object]) -> Iterator[Block]:
    """Copies the file to `out`, and yields the place of each of its first `count` chunks."""
    out(file.read(_FIRST_CHUNK))
    offset = _FIRST_CHUNK
    for _ in range(count):
        head = file.read(_stored_size(offset, _CHUNK_HEADER.size))
        size, _ = _CHUNK_HEADER.unpack(_without_block_headers(head, offset))
        data = head + file.read(_stored_size(offset + len(head), size))
        out(data)
        yield Block(offset, len(data), 1, crc32c(data))
        offset += len(data)
    while data := file.read(_COPY_SIZE):
        out(data)


def _stored_size(offset: int, size: int) -> int:
    """Returns how many bytes of the file hold `size` bytes of a chunk that start at `offset`."""
    beyond_this_block = size - (-offset % _BLOCK_SIZE)
    headers = max(0, -(-beyond_this_block // (_BLOCK_SIZE - _BLOCK_HEADER_SIZE)))
    return size + headers * _BLOCK_HEADER_SIZE


def _without_block_headers(data: bytes, offset: int) -> bytes:
    first, view = -offset % _BLOCK_SIZE, memoryview(data)
    starts = range(first, len(data), _BLOCK_SIZE)
    return b"".join(
        [view[:first], *(view[at + _BLOCK_HEADER_SIZE : at + _BLOCK_SIZE] for at in starts)]
    )
