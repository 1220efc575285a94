"""Encodes a stored batch as the Avro records that fastavro makes of its rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardwright.formats import row_writers
from shardwright.formats.row_writers import Kind, Node
from shardwright.schema import batches
from shardwright.schema.field import Field


def encode(fields: Sequence[Field], batch: pa.RecordBatch) -> pa.LargeBinaryArray:
    node = row_writers.record(fields, batch.columns, _leaves)
    return row_writers.write("avro", node, len(batch))


def _leaves(field: Field, values: pa.Array) -> pa.Array | Node:
    if field.kind != "tensor":
        return row_writers.narrowed(field, values)
    flat = values.flatten()
    node, count = row_writers.leaf(row_writers.widened(flat)), len(flat)
    for size in filter(None, (field.shape or ())[:0:-1]):  # A tensor is nested arrays.
        node = Node(Kind.LIST, offsets=np.arange(0, count + 1, size), children=(node,))
        count //= size
    offsets = np.append(0, np.cumsum(batches.first_sizes(field, values)))
    return Node(Kind.LIST, offsets=offsets, children=(node,))
