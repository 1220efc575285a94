"""Converts stored batches to *typed batches*, which have the Arrow types that other tools expect.

Times have Arrow's types for them, numbers their own widths, and a tensor is nested lists. A tensor
with several free sizes stays a struct of `shape` and `value`, since empty lists would lose a size.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.schema import batch_rows, batches
from shardwright.schema.field import MEDIA, Field
from shardwright.schema.traversal import make_sizer

_MAX_ROWS = 65_536


def schema(fields: Sequence[Field]) -> pa.Schema:
    return pa.schema(arrow_type(batches.row_field(fields)))


def arrow_type(field: Field) -> pa.DataType:
    if field.kind == "record":
        return pa.struct({child.name: arrow_type(child) for child in field.children})
    if field.kind == "list":
        return pa.list_(arrow_type(field.element))
    if field.kind == "map":
        return pa.map_(pa.string(), arrow_type(field.element))
    if field.kind == "tensor":
        return _tensor_type(field)
    if field.kind == "timestamp":
        return pa.timestamp(field.unit, field.zone)
    if field.kind == "time":
        return (pa.time32 if field.range_dtype == "int32" else pa.time64)(field.unit)
    if field.kind in ("date", "duration"):
        return pa.date32() if field.kind == "date" else pa.duration(field.unit)
    if field.numpy_dtype:
        return pa.from_numpy_dtype(field.numpy_dtype)
    return pa.string() if field.held_as == "text" else pa.binary()


def grouped(
    stored: Iterable[Any],
    fields: Sequence[Field],
    target: pa.Schema,
    size: int,
) -> Iterator[pa.RecordBatch]:
    """Gathers stored batches and stored examples into typed batches of about `size` bytes.

    `target` is `schema(fields)`, but it may also have a list of entries for a map, nested lists for
    any tensor, and a struct of `bytes` and `path` for media.
    """
    size_of = make_sizer(fields)
    pending: list[Any] = []
    rows = held = 0
    for found in stored:
        is_example = isinstance(found, dict)
        count = 1 if is_example else len(found)
        row_size = size_of(found) + 8 * len(found) if is_example else 1 + found.nbytes // count
        start = 0
        while start < count:
            taken = min(count - start, _MAX_ROWS - rows, 1 + (size - held) // row_size)
            pending.append(found if is_example else found.slice(start, taken))
            start, rows, held = start + taken, rows + taken, held + taken * row_size
            if held >= size or rows == _MAX_ROWS:
                yield _combined(pending, fields, target)
                pending, rows, held = [], 0, 0
    if pending:
        yield _combined(pending, fields, target)


def _combined(stored: Sequence[Any], fields: Sequence[Field], target: pa.Schema) -> pa.RecordBatch:
    parts = []
    for is_example, run in itertools.groupby(stored, lambda each: isinstance(each, dict)):
        for batch in [batch_rows.from_examples(list(run), fields)] if is_example else run:
            columns = [_typed(f, batch[f.name], target.field(f.name).type) for f in fields]
            parts.append(pa.RecordBatch.from_arrays(columns, schema=target))
    return pa.concat_batches(parts) if len(parts) > 1 else parts[0]


def _tensor_type(field: Field) -> pa.DataType:
    of = pa.from_numpy_dtype(field.dtype)
    if isinstance(batches.stored_type(field), pa.StructType):
        return pa.struct({"shape": pa.list_(pa.int64()), "value": pa.list_(of)})
    for _ in field.shape or ():
        of = pa.list_(of)
    return of


def _typed(field: Field, values: pa.Array, of: Any) -> pa.Array:
    mask = values.is_null() if values.null_count else None
    if field.kind == "record":
        parts = [
            _typed(child, values.field(child.name), of.field(child.name).type)
            for child in field.children
        ]
        return pa.StructArray.from_arrays(parts, fields=list(of), mask=mask)
    if field.children:
        item = batches.entry_field(field) if field.kind == "map" else field.element
        items = _typed(item, values.flatten(), of.field(0).type)
        return _lists(items, batches.numbers(values.value_lengths()), of, mask)
    if field.kind == "tensor" and not isinstance(of, pa.StructType):
        if mask is None:
            return _nested(field, values, of)
        places = np.cumsum(values.is_valid().to_numpy(zero_copy_only=False)) - 1
        return _nested(field, values.drop_null(), of).take(pa.array(places, mask=np.array(mask)))
    if field.kind in MEDIA and isinstance(of, pa.StructType):
        parts = [values.cast(pa.binary()), pa.nulls(len(values), pa.string())]
        return pa.StructArray.from_arrays(parts, fields=list(of), mask=mask)
    if pa.types.is_temporal(of) and of.bit_width == 32:  # Arrow has no cast from int64 to these.
        values = values.cast(pa.int32())
    return values.cast(of)


def _nested(field: Field, tensors: pa.Array, of: Any) -> pa.Array:
    """Turns flattened tensors, of which none is null, into nested lists."""
    declared = field.shape or ()
    if isinstance(tensors, pa.StructArray):
        shapes = batches.numbers(tensors.field("shape").flatten()).reshape(-1, len(declared))
        tensors = tensors.field("value")
    else:
        free = np.diff(batches.offsets(tensors))[:, None] // math.prod(filter(None, declared))
        fixed = np.array([size or 0 for size in declared], np.int64)
        shapes = np.where(fixed, fixed, free)

    def level(axis: int, of: Any) -> pa.Array:
        if axis == len(declared):
            return tensors.flatten().cast(of)
        lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
        return _lists(level(axis + 1, of.value_type), lengths, of)

    return level(0, of)


def _lists(items: Any, lengths: np.ndarray, of: pa.DataType, mask: Any = None) -> pa.Array:
    """Returns lists or maps."""
    bounds = batches.from_numpy(np.append(0, np.cumsum(lengths))).cast(pa.int32())
    if isinstance(of, pa.MapType):
        return pa.MapArray.from_arrays(bounds, *items.flatten(), type=of, mask=mask)
    return pa.ListArray.from_arrays(bounds, items, type=of, mask=mask)
