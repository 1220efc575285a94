"""Our Avro shards, which are container files with a typed field for each feature.

Avro has no checksum of its own, so the index holds one for each block.
"""

import hashlib
import io
import json
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import fastavro
import numpy as np
from fastavro.write import Writer

from shardwright.formats import index
from shardwright.formats.avro import container
from shardwright.formats.avro.schema import example_type
from shardwright.formats.base import Block, DamageError, Record, group_by_size, serialize
from shardwright.schema.field import Example, Field
from shardwright.storage import OpenFile
from shardwright.storage.checksums import crc32c

# Reading one example costs one block, so blocks are small: a photo usually has its own.
_BLOCK_SIZE = 32 << 10


class Avro:
    def __init__(self, fields: Sequence[Field], compression: str, wanted: Sequence[Field]) -> None:
        self._fields = fields
        self._codec = "null" if compression == "none" else compression
        self._schema, self._to_datum, _ = example_type(fields)
        self._stored = fastavro.parse_schema(example_type(fields, for_reading=True).schema)
        part, _, self._from_datum = example_type(fields, wanted, for_reading=True)
        self._wanted = None if tuple(wanted) == tuple(fields) else fastavro.parse_schema(part)

    def index_name(self, shard_name: str) -> str | None:
        return f"index/{shard_name}.blocks"

    def write(self, records: Iterable[Record], out: Callable[[bytes], object]) -> bytes | None:
        # fastavro would pick a random marker.
        marker = hashlib.sha256(json.dumps(self._schema).encode()).digest()[:16]
        buffer = io.BytesIO()
        writer = Writer(buffer, self._schema, self._codec, sync_marker=marker)

        def drain() -> bytes:
            out(data := buffer.getvalue())
            buffer.seek(0)
            buffer.truncate()
            return data

        def write_block(parts: list[bytes]) -> tuple[int, int, int]:
            count, content = len(parts), io.BytesIO(b"".join(parts))
            parts.clear()  # A record may be large, and the next one is about to load.
            block: Any = types.SimpleNamespace(num_records=count, bytes_=content)
            writer.write_block(block)
            content.close()
            return len(data := drain()), count, crc32c(data)

        def write_and_locate() -> Iterator[Block]:
            offset = len(drain())
            serialized = serialize(records, self._fields, self._encode_all)
            for size, count, crc in map(write_block, group_by_size(serialized, _BLOCK_SIZE)):
                yield Block(offset, size, count, crc)
                offset += size

        return index.encode(write_and_locate())

    def _encode_all(self, examples: Iterable[Example]) -> Iterator[bytes]:
        schema = fastavro.parse_schema(self._schema)

        def encode(datum: Any) -> bytes:
            fastavro.schemaless_writer(buffer := io.BytesIO(), schema, datum)
            return buffer.getvalue()

        return map(encode, map(self._to_datum, examples) if self._to_datum else examples)

    def locate(self, shard: OpenFile, index_bytes: bytes | None) -> np.ndarray:
        return index.decode(index_bytes, columns=len(Block._fields))

    def parse(self, data: bytes, block: Block) -> list[Example]:
        if not data or crc32c(data) != block.crc32c:  # The checksum of no bytes is 0.
            raise DamageError("a block fails its checksum")
        encoded = container.decompress_block(data, self._codec, is_trusted=True)
        read = fastavro.schemaless_reader
        records = container.decode_records(*encoded, read, self._stored, self._wanted)
        return list(map(self._from_datum, records) if self._from_datum else records)
