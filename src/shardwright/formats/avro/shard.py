"""Our Avro shards, which are container files with a typed field for each feature.

Avro has no checksum of its own, so the index holds one for each block.
"""

import hashlib
import io
import json
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import fastavro
import numpy as np
from fastavro.write import Writer

from shardwright.formats import index
from shardwright.formats.avro import container, native
from shardwright.formats.avro.schema import example_type
from shardwright.formats.avro.types import parse_type
from shardwright.formats.base import Block, DamageError, Record, Run, group_into_blocks, serialize
from shardwright.formats.serialized import ColumnDecoder, Serialized
from shardwright.schema.field import Example, Field
from shardwright.storage import OpenFile
from shardwright.storage.base import WriteBytes
from shardwright.storage.checksums import crc32c

# Reading one example costs one block, so blocks are small: a photo usually has its own.
_BLOCK_SIZE = 32 << 10
_WRITE_SIZE = 512 << 10


class Avro:
    def __init__(self, fields: Sequence[Field], compression: str, wanted: Sequence[Field]) -> None:
        self._fields = fields
        self._codec = "null" if compression == "none" else compression
        self._schema, self._to_datum, _ = example_type(fields)
        whole = example_type(fields, for_reading=True).schema
        self._stored = fastavro.parse_schema(whole)
        part, _, self._from_datum = example_type(fields, wanted, for_reading=True)
        self._wanted = None if tuple(wanted) == tuple(fields) else fastavro.parse_schema(part)
        self._wanted_fields = wanted
        self._program = native.compile_program(parse_type(whole), parse_type(part))

    def index_name(self, shard_name: str) -> str | None:
        return f"index/{shard_name}.blocks"

    def serialize(self, records: Iterable[Record]) -> Iterator[Run]:
        return serialize(records, self._fields, self._encode_all, self._encode_batch)

    def write(self, records: Iterable[Record], out: WriteBytes) -> bytes | None:
        # fastavro would pick a random marker.
        marker = hashlib.sha256(json.dumps(self._schema).encode()).digest()[:16]
        buffer = io.BytesIO()
        writer = Writer(buffer, self._schema, self._codec, sync_marker=marker)

        def drain() -> bytes:
            data = buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
            return data

        def make_block(count: int, parts: list[Any]) -> bytes:
            if self._codec == "null":  # fastavro would copy the records three times.
                size = sum(map(len, parts))
                return b"".join([*map(container.encode_long, (count, size)), *parts, marker])
            with io.BytesIO(b"".join(parts)) as content:
                parts.clear()
                block: Any = types.SimpleNamespace(num_records=count, bytes_=content)
                writer.write_block(block)
            return drain()

        def write_and_locate() -> Iterator[Block]:
            pending = [drain()]
            offset, flushed = len(pending[0]), 0
            for count, parts in group_into_blocks(self.serialize(records), _BLOCK_SIZE):
                pending.append(make_block(count, parts))
                parts.clear()  # A record may be large, and the next one is about to load.
                yield Block(offset, len(pending[-1]), count, crc32c(pending[-1]))
                offset += len(pending[-1])
                if offset - flushed > _WRITE_SIZE:
                    out(b"".join(pending))
                    pending, flushed = [], offset
            out(b"".join(pending))

        return index.encode(write_and_locate())

    def _encode_batch(self, batch: Any) -> Any:
        from shardwright.formats.avro import batch_encoding  # Late: it needs pyarrow.

        return batch_encoding.encode(self._fields, batch)

    def _encode_all(self, examples: Iterable[Example]) -> Iterator[bytes]:
        schema = fastavro.parse_schema(self._schema)

        def encode(datum: Any) -> bytes:
            fastavro.schemaless_writer(buffer := io.BytesIO(), schema, datum)
            return buffer.getvalue()

        return map(encode, map(self._to_datum, examples) if self._to_datum else examples)

    def locate(self, shard: OpenFile, index_bytes: bytes | None) -> np.ndarray:
        return index.decode(index_bytes, columns=len(Block._fields))

    def parse(self, data: bytes, block: Block) -> list[Example]:
        encoded = self._checked(data, block.crc32c)
        read = fastavro.schemaless_reader
        return self._examples(container.decode_records(*encoded, read, self._stored, self._wanted))

    def parse_range(self, data: bytes, block: Block, start: int, stop: int) -> list[Example] | None:
        if not self._program:
            return None
        count, encoded = self._checked(data, block.crc32c)
        records = self._program.objects(count, encoded, start, stop)
        return self._examples(records) if records and count == block.examples else None

    def column_decoder(self) -> ColumnDecoder | None:
        # Late: only batches need pyarrow.
        from shardwright.formats.avro.column_decoder import AvroColumnDecoder

        return AvroColumnDecoder(self._program, self._wanted_fields) if self._program else None

    def split(self, data: bytes, blocks: np.ndarray) -> Serialized | None:
        if self._program and self._codec == "null":
            return self._program.split_blocks(data, blocks)
        view: Any = memoryview(data)
        first = int(blocks[0, 0])
        encoded = [
            self._checked(view[offset - first : offset - first + size], crc)
            for offset, size, _, crc in blocks.tolist()
        ]
        is_counted = [count for count, _ in encoded] == blocks[:, 2].tolist()
        return self._program.split(encoded) if self._program and is_counted else None

    def _checked(self, data: bytes, crc: int) -> tuple[int, bytes]:
        """Returns a block's number of records, and their encoding."""
        if not data or crc32c(data) != crc:  # The checksum of no bytes is 0.
            raise DamageError("a block fails its checksum")
        return container.decompress_block(data, self._codec, is_trusted=True)

    def _examples(self, records: Iterable[Any]) -> list[Example]:
        return list(map(self._from_datum, records) if self._from_datum else records)
