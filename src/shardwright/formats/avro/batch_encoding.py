"""Encodes a stored batch as the Avro records that fastavro makes of its rows."""

import bisect
from collections.abc import Iterator, Sequence

import pyarrow as pa

from shardwright.formats import row_writers
from shardwright.schema import batches
from shardwright.schema.field import Field


def encode(fields: Sequence[Field], batch: pa.RecordBatch) -> pa.LargeBinaryArray:
    node = row_writers.record(fields, batch.columns, row_writers.narrowed)
    return row_writers.write("avro", node, len(batch))


def cut(records: pa.LargeBinaryArray, first: int, size: int) -> Iterator[tuple[int, memoryview]]:
    """Yields the count and the bytes of runs that just reach `size` bytes, or at first `first`."""
    offsets, data = batches.offsets(records).data, row_writers.content(records)
    start, wanted = 0, first
    while start < len(records):
        stop = bisect.bisect_left(offsets, offsets[start] + wanted, start, len(records))
        yield stop - start, data[offsets[start] : offsets[stop]]
        start, wanted = stop, size
