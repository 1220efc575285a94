"""ArrayRecord files of `tf.train.Example` records, written with the `array_record` library.

In our shards each record is an uncompressed Riegeli chunk, and in stock TFDS's a compressed one.
The library can neither write to a bucket nor read through our storage, so a shard is written to a
temporary file, and our readers use an index of the chunks.
"""

import array
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, TypeVar

import numpy as np

from shardwright.errors import BuildError
from shardwright.formats import index, riegeli
from shardwright.formats.base import Block, DamageError, Record, Run
from shardwright.formats.riegeli import BLOCK_HEADER_SIZE, BLOCK_SIZE, CHUNK_HEADER
from shardwright.formats.serialized import ColumnDecoder, Serialized
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.formats.tfrecord.shard import TFRecord
from shardwright.schema.field import Example, Field
from shardwright.storage import OpenFile
from shardwright.storage.base import WriteBytes
from shardwright.storage.checksums import crc32c

_OPTIONS = "group_size:1,uncompressed"
_DATA_SIZE_AT = 8
_VARINT_LIMITS = 128 ** np.arange(1, 9)
_COPY_SIZE = 1 << 20

_Offsets = TypeVar("_Offsets", int, np.ndarray)


class ArrayRecord:
    def __init__(self, fields: Sequence[Field], compression: str, wanted: Sequence[Field]) -> None:
        self.fields = fields
        self._codec = ExampleCodec(fields, wanted)

    def index_name(self, shard_name: str) -> str | None:
        return f"index/{shard_name}.blocks"

    def serialize(self, records: Iterable[Record]) -> Iterator[Run]:
        return TFRecord(self.fields, "none", self.fields).serialize(records)

    def write(self, records: Iterable[Record], out: WriteBytes) -> bytes | None:
        with tempfile.TemporaryFile() as file:  # It has no name, so a kill leaves nothing behind.
            writer = riegeli.library().ArrayRecordWriter(f"/dev/fd/{file.fileno()}", _OPTIONS)
            sizes = array.array("q")
            try:
                for run in self.serialize(records):
                    singles = _as_singles(run)
                    sizes.extend(map(len, singles))
                    for record in singles:
                        writer.write(record)
                    run, singles, record = b"", [], b""  # The next one may be large too.
            finally:
                writer.close()
            file.seek(0)
            return b"".join(_copy_chunks(file, np.asarray(sizes), out))

    def payload_size(self, index_bytes: bytes | None) -> int:
        """It inverts the sizes of `_copy_chunks`."""
        offsets, sizes = index.decode(index_bytes, columns=len(Block._fields))[:, :2].T
        chunks = _chunk_bytes_before(offsets + sizes) - _chunk_bytes_before(offsets)
        counted = chunks - CHUNK_HEADER.size - 3
        limits = _VARINT_LIMITS + np.arange(1, len(_VARINT_LIMITS) + 1)
        return int((counted - limits.searchsorted(counted, "right")).sum())

    def locate(self, shard: OpenFile, index_bytes: bytes | None) -> np.ndarray:
        return index.decode(index_bytes, columns=len(Block._fields))

    def parse(self, data: bytes, block: Block) -> list[Example]:
        return list(map(self._codec.decode, _records(data, block)))

    def column_decoder(self) -> ColumnDecoder | None:
        return self._codec.column_decoder()

    def split(self, data: bytes, blocks: np.ndarray) -> Serialized | None:
        from shardwright.formats import record_arrays  # Late: it needs pyarrow.

        offsets, sizes, counts, crcs = blocks.T
        bounds = np.append(0, np.cumsum(sizes))
        is_tiled = bounds[-1] == len(data) and np.array_equal(bounds[:-1], offsets - offsets[0])
        if not is_tiled or sizes.min() <= CHUNK_HEADER.size or (counts != 1).any():
            return None
        if (record_arrays.checksums(record_arrays.in_buffer(data, bounds)) != crcs).any():
            return None
        # A record ends its chunk, and its size ends the chunk's header.
        size_bytes = bounds[:-1, None] + np.arange(CHUNK_HEADER.size - 8, CHUNK_HEADER.size)
        record_sizes = np.frombuffer(data, np.uint8)[size_bytes].view(np.int64).ravel()
        spans = np.column_stack([np.zeros_like(sizes), bounds[1:] - record_sizes, bounds[1:]])
        buffers = [data]
        is_interrupted = -offsets % BLOCK_SIZE < sizes
        is_compressed = np.frombuffer(data, np.uint8)[bounds[:-1] + CHUNK_HEADER.size] != 0
        for number in np.flatnonzero(is_interrupted | is_compressed).tolist():
            chunk = data[bounds[number] : bounds[number + 1]]
            buffers += riegeli.records(chunk, int(offsets[number]))
            spans[number] = len(buffers) - 1, 0, len(buffers[-1])
        return Serialized(buffers, spans)


def place_record(data: bytes, block: Block) -> tuple[bytes, int]:
    """Checks a chunk. Returns its record, and where that starts without the blocks' headers."""
    (record,) = _records(data, block)
    size = _chunk_bytes_before(block.offset + block.size) - _chunk_bytes_before(block.offset)
    return record, size - len(record)


def read_part_of_chunk(file: OpenFile, offset: int, start: int, stop: int) -> bytes:
    """Reads a range of the chunk at `offset`, which does not count the blocks' headers."""
    begin, end = _offset_after(_chunk_bytes_before(offset) + np.array([start, stop])).tolist()
    return riegeli.without_block_headers(file.read(begin, end - begin), begin)


def _records(data: bytes, block: Block) -> list[bytes]:
    if crc32c(data) != block.crc32c:
        raise DamageError("a record fails its checksum")
    return riegeli.records(data, block.offset)


def _as_singles(run: Run) -> Sequence[bytes]:
    if isinstance(run, bytes | memoryview):
        return [bytes(run)]
    return run.to_numpy(zero_copy_only=False).tolist()


def _copy_chunks(file: BinaryIO, record_sizes: np.ndarray, out: WriteBytes) -> Iterator[bytes]:
    """Copies the file to `out`, and yields the index of the chunks of records with these sizes."""
    from shardwright.formats import record_arrays  # Late: it needs pyarrow.

    # A chunk's data starts with a byte for the codec, and the record's size as a counted varint.
    data_sizes = 3 + _VARINT_LIMITS.searchsorted(record_sizes, "right") + record_sizes
    # The first chunk, which is only a header, is the file's signature.
    places = CHUNK_HEADER.size + np.append(0, np.cumsum(CHUNK_HEADER.size + data_sizes))
    bounds = _offset_after(places)
    cuts = np.flatnonzero(np.diff(bounds[:-1] // _COPY_SIZE, prepend=-1, append=-1))
    out(file.read(bounds[0]))
    for start, stop in itertools.pairwise(cuts.tolist()):
        offsets = bounds[start : stop + 1]
        data = file.read(offsets[-1] - offsets[0])
        low_bytes = _offset_after(places[start:stop] + _DATA_SIZE_AT + 1) - 1 - offsets[0]
        if len(data) < offsets[-1] - offsets[0] or not np.array_equal(
            np.frombuffer(data, np.uint8)[low_bytes], data_sizes[start:stop] % 256
        ):
            raise BuildError("The array-record library has written chunks of an unknown layout")
        out(data)
        crcs = record_arrays.checksums(record_arrays.in_buffer(data, offsets - offsets[0]))
        ones = np.ones(stop - start, np.int64)
        yield index.encode_columns([offsets[:-1], np.diff(offsets), ones, crcs])
    while data := file.read(_COPY_SIZE):
        out(data)


def _offset_after(chunk_bytes: np.ndarray) -> np.ndarray:
    """Returns the size of a file that holds this many bytes of chunks."""
    headers = -(-chunk_bytes // (BLOCK_SIZE - BLOCK_HEADER_SIZE))
    return chunk_bytes + headers * BLOCK_HEADER_SIZE


def _chunk_bytes_before(offset: _Offsets) -> _Offsets:
    return offset - -(-offset // BLOCK_SIZE) * BLOCK_HEADER_SIZE
