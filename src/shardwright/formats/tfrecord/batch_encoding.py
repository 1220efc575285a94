"""Encodes a stored batch as the `tf.train.Example`s that `ExampleCodec` makes of its rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.formats import row_writers
from shardwright.formats.row_writers import Kind, Node
from shardwright.formats.tfrecord import wire
from shardwright.formats.tfrecord.columns import Columns, filler
from shardwright.formats.tfrecord.example import FLAT_VALUES, ROW_LENGTHS
from shardwright.schema import batches
from shardwright.schema.field import Field

# A column's values, and the offsets of the lists around them, outermost first.
_Flat = tuple[pa.Array, tuple[np.ndarray, ...]]


class ExampleEncoder:
    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._keys = [column.key for column in Columns(fields).all]

    def encode(self, batch: pa.RecordBatch) -> pa.LargeBinaryArray:
        columns = _flatten_record(self._fields, batch.columns, ())
        features = (
            feature
            for key, (values, levels) in zip(self._keys, columns, strict=True)
            for feature in _features(key, values, levels)
        )
        node = Node(Kind.RECORD, children=tuple(features))
        records = row_writers.write("example", node, len(batch))
        wire.check_size(int(np.diff(batches.offsets(records)).max(initial=0)))
        return records


def _flatten_record(
    fields: Sequence[Field], columns: Sequence[pa.Array], levels: tuple[np.ndarray, ...]
) -> Iterator[_Flat]:
    """Yields the columns in the order of `Columns.all`."""
    for field, values in zip(fields, columns, strict=True):
        if field.kind == "record":
            # The fields of a null record are null too, and so get their fillers.
            yield from _flatten_record(field.children, values.flatten(), levels)
        elif field.kind == "list":
            bounds = np.append(0, np.cumsum(batches.numbers(pc.list_value_length(values))))
            yield from _flatten_record(field.children, [values.flatten()], (*levels, bounds))
        elif field.kind == "tensor":
            yield batches.tensor_bytes(values) if field.packing else values, levels
        else:
            filled = values.fill_null(filler(field)) if values.null_count else values
            yield row_writers.narrowed(field, filled), levels
        if field.nullable:
            yield values.is_null(), levels


def _features(key: str, values: pa.Array, levels: Sequence[np.ndarray]) -> Iterator[Node]:
    if not levels:
        is_tensor = isinstance(values, pa.LargeListArray)
        rows = np.arange(len(values) + 1)
        yield _list(key, rows, values) if is_tensor else row_writers.leaf(values)._replace(name=key)
        return
    rows, *inner = levels
    for level, bounds in enumerate(inner):
        yield _list(f"{key}/{ROW_LENGTHS}{level}", rows, batches.from_numpy(np.diff(bounds)))
        rows = bounds[rows]
    yield _list(f"{key}/{FLAT_VALUES}" if inner else key, rows, values)


def _list(key: str, rows: np.ndarray, values: pa.Array) -> Node:
    if isinstance(values, pa.LargeListArray):  # The numbers of a row's tensors follow each other.
        bounds = batches.offsets(values)
        rows, values = bounds[rows] - bounds[0], row_writers.widened(values.flatten())
    return Node(Kind.LIST, key, offsets=rows, children=(row_writers.leaf(values),))
