"""Gzipped TFRecord: one ordinary gzip stream, with no index.

The compressor is reset every few records, so a reader can start at any reset. It finds them by
scanning the shard once.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from shardwright.formats.base import Block, DamageError, Record, serialize
from shardwright.formats.tfrecord import shard as tfrecord
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Example, Field
from shardwright.storage import OpenFile

# No name, time or system, so that the bytes are the same everywhere.
_GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
_RAW_DEFLATE = -zlib.MAX_WBITS
_GZIP = 16 + zlib.MAX_WBITS
_RESET_MARK = b"\x00\x00\xff\xff"  # Ends every reset, and can also occur by chance.
_BLOCK_SIZE = 64 << 10
_SCAN_SIZE = 4 << 20


class GzipTFRecord:
    def __init__(self, fields: Sequence[Field], compression: str, wanted: Sequence[Field]) -> None:
        self._fields = fields
        self._codec = ExampleCodec(fields, wanted)

    def index_name(self, shard_name: str) -> str | None:
        return None

    def write(self, records: Iterable[Record], out: Callable[[bytes], object]) -> bytes | None:
        deflater = zlib.compressobj(wbits=_RAW_DEFLATE)
        size = last_reset = crc = 0
        out(_GZIP_HEADER)
        for parts in map(tfrecord.frame, serialize(records, self._fields, self._codec.encode_all)):
            for part in parts:
                out(deflater.compress(part))
                size += len(part)
                crc = zlib.crc32(part, crc)
            if size - last_reset >= _BLOCK_SIZE:
                out(deflater.flush(zlib.Z_FULL_FLUSH))
                last_reset = size
        if size > last_reset:
            out(deflater.flush(zlib.Z_FULL_FLUSH))
        out(deflater.flush() + crc.to_bytes(4, "little") + (size % 2**32).to_bytes(4, "little"))
        return None

    def locate(self, shard: OpenFile, index_bytes: bytes | None) -> np.ndarray:
        inflater = zlib.decompressobj(wbits=_GZIP)
        blocks = []
        start, end, records = len(_GZIP_HEADER), 0, bytearray()
        try:
            for piece in _pieces(shard):
                records += inflater.decompress(piece)
                end += len(piece)
                count = _count_whole_records(records)
                if count and _is_reset(inflater):
                    blocks.append(Block(start, end - start, count, 0))
                    start, records = end, bytearray()
        except zlib.error as error:
            raise DamageError(f"its gzip stream is damaged ({error})") from error
        if records or not inflater.eof:
            raise DamageError("its gzip stream is cut short")
        return np.array(blocks, dtype=np.int64).reshape(-1, len(Block._fields))

    def parse(self, data: bytes, block: Block) -> list[Example]:
        try:
            records = zlib.decompressobj(wbits=_RAW_DEFLATE).decompress(data)
        except zlib.error as error:
            raise DamageError(f"its gzip stream is damaged ({error})") from error
        return list(map(self._codec.decode, tfrecord.unframe(records)))


def _pieces(shard: OpenFile) -> Iterator[bytes]:
    """The shard, cut after each place that looks like a reset."""
    rest = b""
    for offset in range(0, shard.size, _SCAN_SIZE):
        *pieces, rest = (rest + shard.read(offset, _SCAN_SIZE)).split(_RESET_MARK)
        for piece in pieces:
            yield piece + _RESET_MARK
    yield rest


def _count_whole_records(data: bytearray) -> int:
    """How many records make up `data`; 0 if it ends inside one."""
    offset = count = 0
    while offset + tfrecord.HEADER_SIZE <= len(data):
        offset += tfrecord.record_size(data, offset)
        count += 1
    return count if offset == len(data) else 0


def _is_reset(inflater: "zlib._Decompress") -> bool:
    """Tells a reset from chance bytes: only there can a fresh deflate block follow."""
    probe = b"\x00\x05\x00\xfa\xffprobe"  # A stored block of five bytes.
    try:
        return inflater.copy().decompress(probe) == b"probe"
    except zlib.error:
        return False
