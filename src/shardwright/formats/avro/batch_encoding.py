"""Encodes a stored batch as the Avro records that fastavro makes of its rows."""

from collections.abc import Sequence

import pyarrow as pa

from shardwright.formats import row_writers
from shardwright.schema.field import Field


def encode(fields: Sequence[Field], batch: pa.RecordBatch) -> pa.LargeBinaryArray:
    node = row_writers.record(fields, batch.columns, row_writers.narrowed)
    return row_writers.write("avro", node, len(batch))
