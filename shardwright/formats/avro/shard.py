"""Avro container files with a typed field for each feature.

Avro has no checksum of its own, so the index holds one for each block.
"""

import hashlib
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import fastavro
import numpy as np
from fastavro.read import BLOCK_READERS
from fastavro.write import Writer

from shardwright.formats import index
from shardwright.formats.avro.schema import example_type
from shardwright.formats.base import Block, DamageError
from shardwright.schema.field import Example, Field
from shardwright.storage import OpenFile
from shardwright.storage.checksums import crc32c

# Reading one example costs one block, so blocks are small: a photo usually has its own.
_BLOCK_SIZE = 32 << 10


class Avro:
    def __init__(self, fields: Sequence[Field], compression: str, wanted: Sequence[Field]) -> None:
        self._codec = "null" if compression == "none" else compression
        self._schema, self._to_datum, _ = example_type(fields)
        self._stored = fastavro.parse_schema(example_type(fields, for_reading=True).schema)
        part, _, self._from_datum = example_type(fields, wanted, for_reading=True)
        self._wanted = None if tuple(wanted) == tuple(fields) else fastavro.parse_schema(part)

    def index_name(self, shard_name: str) -> str | None:
        return f"index/{shard_name}.blocks"

    def write(self, examples: Iterable[Example], out: Callable[[bytes], object]) -> bytes | None:
        # fastavro would pick a random marker.
        marker = hashlib.sha256(json.dumps(self._schema).encode()).digest()[:16]
        buffer = io.BytesIO()
        writer = Writer(buffer, self._schema, self._codec, _BLOCK_SIZE, sync_marker=marker)

        def drain() -> bytes:
            data = buffer.getvalue()
            buffer.seek(0)
            buffer.truncate()
            out(data)
            return data

        def block_counts() -> Iterator[int]:
            count = 0
            for example in examples:
                writer.write(self._to_datum(example) if self._to_datum else example)
                del example  # It may be large, and the next one is about to load.
                count += 1
                if buffer.tell():
                    yield count
                    count = 0
            if count:
                writer.flush()
                yield count

        def write_and_locate() -> Iterator[Block]:
            offset = len(drain())
            for count in block_counts():
                data = drain()
                block = Block(offset, len(data), count, crc32c(data))
                del data
                yield block
                offset += block.size

        return index.encode(write_and_locate())

    def locate(self, shard: OpenFile, index_bytes: bytes | None) -> np.ndarray:
        return index.decode(index_bytes, columns=len(Block._fields))

    def parse(self, data: bytes, block: Block) -> list[Example]:
        if not data or crc32c(data) != block.crc32c:  # That of nothing is 0.
            raise DamageError("a block fails its checksum")
        stream = io.BytesIO(data)
        count: Any = fastavro.schemaless_reader(stream, "long")
        records = BLOCK_READERS[self._codec](stream)
        return [self._read_example(records) for _ in range(count)]

    def _read_example(self, records: io.BytesIO) -> Example:
        record: Any = fastavro.schemaless_reader(records, self._stored, self._wanted)
        return self._from_datum(record) if self._from_datum else record
