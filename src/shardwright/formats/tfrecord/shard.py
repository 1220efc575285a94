"""Our TFRecord shards, uncompressed or gzipped."""

import functools
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from isal import isal_zlib

from shardwright.formats import index
from shardwright.formats.base import (
    Block,
    DamageError,
    Record,
    Run,
    group_into_blocks,
    serialize,
)
from shardwright.formats.serialized import ColumnDecoder, Serialized, fast_path
from shardwright.formats.tfrecord import framing
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Example, Field
from shardwright.storage import OpenFile
from shardwright.storage.base import WriteBytes

_SMALL_RECORD, _WRITE_SIZE = 16 << 10, 256 << 10
# The header has no name, time or system, so that the bytes are the same everywhere.
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
_RAW_DEFLATE = -zlib.MAX_WBITS
_GZIP = 16 + zlib.MAX_WBITS
_FLUSH_MARK = b"\x00\x00\xff\xff"  # Every flush ends with it, but it can also occur by chance.
_BLOCK_SIZE = 64 << 10
_SCAN_SIZE = 4 << 20
_MIN_VIEWED = 512 << 10  # Protobuf copies a smaller record in less time than Python walks it.


class TFRecord:
    """An uncompressed shard, with DALI's index. Each record is a block."""

    def __init__(self, fields: Sequence[Field], compression: str, wanted: Sequence[Field]) -> None:
        self.fields = fields
        self._codec = ExampleCodec(fields, wanted)

    def index_name(self, shard_name: str) -> str | None:
        return f"index/{shard_name}.idx"

    def serialize(self, records: Iterable[Record]) -> Iterator[Run]:
        return serialize(records, self.fields, self._codec.encode_all, self._encode_batch)

    def write(self, records: Iterable[Record], out: WriteBytes) -> bytes | None:
        pending, lines, offset = bytearray(), io.BytesIO(), 0

        def flush() -> None:
            out(bytes(pending))
            pending.clear()

        for found in self.serialize(records):
            if isinstance(found, bytes | memoryview):
                head, crc = framing.frame(found)[::2]  # Another name would keep `found` alive.
                size = len(found) + framing.FRAMING_SIZE
                lines.write(b"%d %d\n" % (offset, size))
                pending += head
                if len(found) > _SMALL_RECORD:  # It bypasses the buffer, which saves a copy.
                    flush()
                    out(found)
                else:
                    pending += found
                pending += crc
                if len(pending) > _WRITE_SIZE:
                    flush()
            else:
                flush()
                data, its_lines = _framed_with_index(found, offset)
                size = len(data)
                out(data)
                lines.write(its_lines)
            offset += size
            del found  # It may be large, and the next one is about to load.
        flush()
        return lines.getvalue()

    def _encode_batch(self, batch: Any) -> Any:
        return self._batch_encoder.encode(batch)

    @functools.cached_property
    def _batch_encoder(self) -> Any:
        from shardwright.formats.tfrecord import batch_encoding  # Late: it needs pyarrow.

        return batch_encoding.ExampleEncoder(self.fields)

    def locate(self, shard: OpenFile, index_bytes: bytes | None) -> np.ndarray:
        return index.record_blocks(*index.decode(index_bytes, columns=2).T)

    def parse(self, data: bytes, block: Block) -> list[Example]:
        return list(map(self._codec.decode, self._records(data)))

    def parse_with_views(self, data: bytes, name: str) -> list[Example]:
        if len(data) < _MIN_VIEWED:
            return list(map(self._codec.decode, self._records(data)))
        return [self._codec.decode_with_views(record, name) for record in self._records(data)]

    def _records(self, data: bytes) -> Iterator[memoryview]:
        return framing.unframe(data)

    def column_decoder(self) -> ColumnDecoder | None:
        return self._codec.column_decoder()

    def split(self, data: bytes, blocks: np.ndarray) -> Serialized | None:
        records = framing.split(data)
        if not records:
            return None
        # `parse` would also find an index that does not lead to each record.
        _, starts, stops = records.spans.T
        offsets, sizes, *_ = blocks.T
        is_placed = np.array_equal(starts - starts[:1], offsets - offsets[0])
        is_sized = np.array_equal(stops - starts + framing.FRAMING_SIZE, sizes)
        return records if is_placed and is_sized else None


class GzipTFRecord(TFRecord):
    """A shard that is one ordinary gzip stream, and has no index.

    The compressor is fully flushed every few records, so a reader can start after any flush. The
    reader finds the flushes by scanning the shard once.
    """

    # Level 6 takes 2.5 times as long, to save a tenth. ISA-L is faster still, but its bytes for one
    # input vary from run to run.
    level = 1

    def index_name(self, shard_name: str) -> str | None:
        return None

    def write(self, records: Iterable[Record], out: WriteBytes) -> bytes | None:
        deflater = zlib.compressobj(self.level, wbits=_RAW_DEFLATE)
        size = crc = 0
        out(_GZIP_HEADER)
        for _, parts in group_into_blocks(map(_framed, self.serialize(records)), _BLOCK_SIZE):
            block = b"".join(parts)
            parts.clear()
            size, crc = size + len(block), isal_zlib.crc32(block, crc)
            out(deflater.compress(block))
            out(deflater.flush(zlib.Z_FULL_FLUSH))
            del block  # It may be large, and the next one is about to load.
        out(deflater.flush() + crc.to_bytes(4, "little") + (size % 2**32).to_bytes(4, "little"))
        return None

    def locate(self, shard: OpenFile, index_bytes: bytes | None) -> np.ndarray:
        inflater = zlib.decompressobj(wbits=_GZIP)
        blocks = []
        start, end, records = len(_GZIP_HEADER), 0, bytearray()
        for piece in _split_at_flush_marks(shard):
            records += _inflate(inflater, piece)
            end += len(piece)
            try:
                count = framing.count(records)
            except framing.TruncatedError:  # The mark occurred by chance, inside a record.
                continue
            if count and _is_flushed(inflater):
                blocks.append(Block(start, end - start, count, 0))
                start, records = end, bytearray()
        if records or not inflater.eof:
            raise DamageError("its gzip stream is truncated")
        return np.array(blocks, dtype=np.int64).reshape(-1, len(Block._fields))

    def _records(self, data: bytes) -> Iterator[memoryview]:
        return framing.unframe(_inflate(zlib.decompressobj(wbits=_RAW_DEFLATE), data))

    def split(self, data: bytes, blocks: np.ndarray) -> Serialized | None:
        try:
            return framing.split(isal_zlib.decompressobj(wbits=_RAW_DEFLATE).decompress(data))
        except isal_zlib.error:  # type: ignore[misc]  # `parse` names the fault.
            return None

    def parse_range(self, data: bytes, block: Block, start: int, stop: int) -> list[Example] | None:
        records = self.split(data, np.array([block])) if fast_path and block.examples > 1 else None
        if not records or len(records.spans) != block.examples:
            return None
        content = memoryview(records.buffers[0])
        bounds = records.spans[start:stop, 1:].tolist()
        return [self._codec.decode(content[begin:end]) for begin, end in bounds]


def _framed(run: Any) -> Run:
    if isinstance(run, bytes | memoryview):
        return b"".join(framing.frame(run))
    from shardwright.formats import row_writers  # Late: it needs pyarrow.

    return row_writers.write("frame", row_writers.leaf(run), len(run))


def _framed_with_index(records: Any, offset: int) -> tuple[memoryview, memoryview]:
    """Returns an array of records as the part of a shard from `offset` on, and its index."""
    # Late: they need pyarrow.
    from shardwright.formats import row_writers
    from shardwright.schema import batches

    framed = _framed(records)
    bounds = batches.offsets(framed)
    return row_writers.content(framed), row_writers.lines([offset + bounds[:-1], np.diff(bounds)])


def _inflate(inflater: "zlib._Decompress", data: bytes) -> bytes:
    try:
        return inflater.decompress(data)
    except zlib.error as error:
        raise DamageError(f"its gzip stream is damaged ({error})") from error


def _split_at_flush_marks(shard: OpenFile) -> Iterator[bytes]:
    rest = b""
    for offset in range(0, shard.size, _SCAN_SIZE):
        *pieces, rest = (rest + shard.read(offset, _SCAN_SIZE)).split(_FLUSH_MARK)
        for piece in pieces:
            yield piece + _FLUSH_MARK
    yield rest


def _is_flushed(inflater: "zlib._Decompress") -> bool:
    """Tells a flush from chance bytes. A new deflate block can start only after a real flush."""
    probe = b"\x00\x05\x00\xfa\xffprobe"  # This is a stored block of five bytes.
    try:
        return inflater.copy().decompress(probe) == b"probe"
    except zlib.error:
        return False
