"""Defines the Arrow columns in which readers hold a batch of examples, whatever the format.

They are TFDS's columns: a list of records is a record of lists, and a null is a filler with an
`_is_null` column. So no column has nulls. A column has a level of `large_list` for each list that
encloses it. A tensor is the list of its flattened values or, if their number does not determine
its shape, a struct of `shape` and `value`.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.formats.tfrecord.columns import Column, Columns, filler
from shardwright.formats.tfrecord.values import has_free_shape
from shardwright.schema import batches
from shardwright.schema.field import Example, Field


class BatchLayout:
    """The columns of the `wanted` fields."""

    def __init__(self, fields: Sequence[Field], wanted: Sequence[Field]) -> None:
        self._columns = Columns(with_null_marks(fields), with_null_marks(wanted))
        self.columns = self._columns.all
        self._keys = [column.key for column in self.columns]

    def batch(self, arrays: list[pa.Array]) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays(arrays, self._keys)

    def from_examples(self, examples: Sequence[Example]) -> list[pa.Array]:
        """Converts at least one stored example."""
        values = zip(*map(self._columns.split, examples), strict=True)
        return list(itertools.starmap(_from_values, zip(self.columns, values, strict=True)))


def to_stored(columns: Sequence[pa.Array], fields: Sequence[Field]) -> pa.RecordBatch | None:
    """Returns the columns as a stored batch, or None if they contradict each other."""
    try:
        rows = _joined(batches.row_field(fields), iter(columns))
    except ValueError:  # The general decoder names the record and the fault.
        return None
    return pa.RecordBatch.from_struct_array(rows)


def _joined(field: Field, columns: Iterator[pa.Array]) -> pa.Array:
    """Consumes the columns of a field, and returns its one column in a stored batch."""
    if field.kind == "record":
        parts = [_joined(child, columns) for child in field.children]
        values = pa.StructArray.from_arrays(parts, [child.name for child in field.children])
    elif field.packing == "keyed":
        length = (field.shape or (0,))[0] or 0
        items = pa.concat_arrays([_joined(field.element, columns) for _ in range(length)])
        by_row = numbers(np.arange(len(items)).reshape(length, -1).T.ravel())
        values = lists(items.take(by_row), np.arange(0, len(items) + 1, length))
    elif field.children:
        item = batches.entry_field(field) if field.kind == "map" else field.element
        values = _joined_lists(item, columns)
    elif field.kind == "tensor":
        values = _checked_tensors(field, next(columns))
    else:
        values = next(columns)
        values = values.cast(pa.float32() if field.kind == "float" else batches.stored_type(field))
    return _with_nulls(values, next(columns)) if field.nullable else values


def _joined_lists(item: Field, columns: Iterator[pa.Array]) -> pa.Array:
    """Turns a record of lists into a list of records."""
    offsets: list[np.ndarray] = []

    def flattened(column: pa.Array) -> pa.Array:
        offsets.append(offsets_of(column))
        if not np.array_equal(offsets[-1], offsets[0]):
            raise ValueError("the lists of one feature have different lengths")
        return column.flatten()

    items = _joined(item, map(flattened, columns))
    return lists(items, offsets[0])


def _checked_tensors(field: Field, tensors: pa.Array) -> pa.Array:
    if tensors.type != batches.stored_type(field):
        raise ValueError("a tensor has no shape")
    shape = field.shape or ()
    if has_free_shape(field):
        shapes, values = tensors.flatten()
        sizes = batches.numbers(shapes.flatten()).reshape(len(tensors), len(shape)).prod(axis=1)
        fits = np.diff(offsets_of(values)) == sizes
    else:
        sizes, size = np.diff(offsets_of(tensors)), math.prod(filter(None, shape))
        fits = sizes % size == 0 if None in shape else sizes == size
    if not fits.all():
        raise ValueError("a tensor does not have its shape")
    return tensors


def _with_nulls(values: pa.Array, is_null: pa.BooleanArray) -> pa.Array:
    """Puts nulls in place of the fillers."""
    if not is_null.true_count:
        return values
    validity = pc.invert(is_null).buffers()[1]
    if not (pa.types.is_nested(values.type) or values.offset):
        return pa.Array.from_buffers(values.type, len(values), [validity, *values.buffers()[1:]])
    places = pa.py_buffer(np.arange(len(values)))
    return values.take(pa.Array.from_buffers(pa.int64(), len(values), [validity, places]))


def with_null_marks(fields: Sequence[Field]) -> list[Field]:
    """An array cannot omit a null, as a record of an external file can."""
    return [field.replace(omits_null=False) for field in fields]


def leaf_type(field: Field) -> pa.DataType:
    """Returns the type of a field that is neither nested nor a tensor."""
    if field.numpy_dtype:
        return pa.from_numpy_dtype(field.numpy_dtype)
    return pa.large_string() if field.held_as == "text" else pa.large_binary()


def numbers(values: np.ndarray) -> pa.Array:
    """Wraps a contiguous vector. Unlike `pa.array`, it does not import pandas."""
    bits = np.packbits(values, bitorder="little") if values.dtype == bool else values
    of = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(of, len(values), [None, pa.py_buffer(bits)])


def lists(items: pa.Array, offsets: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(numbers(offsets), items)


def offsets_of(array: pa.Array) -> np.ndarray:
    """Returns the offsets of lists or byte strings, from the first one's start."""
    offsets = batches.offsets(array)
    return offsets - offsets[0]


def bytes_of(strings: pa.Array) -> pa.Buffer:
    """Returns the concatenated bytes that `offsets_of` divides."""
    bounds, data = batches.offsets(strings), strings.buffers()[2]
    return data[bounds[0] : bounds[-1]] if data else pa.py_buffer(b"")


def raw_tensors(field: Field, raw: pa.Array) -> pa.Array:
    """Views byte strings as flattened tensors. Raises ValueError if their sizes do not allow it."""
    offsets, remainders = np.divmod(offsets_of(raw), np.dtype(field.dtype).itemsize)
    if remainders.any():
        raise ValueError("a tensor has part of a value")
    return lists(numbers(np.frombuffer(bytes_of(raw), field.dtype)), offsets)


def shaped_tensors(shapes: pa.Array, values: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays([shapes, values], ["shape", "value"])


def filled(field: Field, values: pa.Array) -> pa.Array:
    """Replaces the nulls of a leaf with its filler."""
    return values.fill_null(pa.scalar(filler(field), values.type)) if values.null_count else values


def _from_values(column: Column, values: Sequence[Any]) -> pa.Array:
    levels = []
    for _ in column.lists:
        levels.append(_offsets(values))
        values = list(itertools.chain.from_iterable(values))
    field = column.field
    if field.kind == "tensor":
        array = _vectors([tensor.ravel() for tensor in values], field.dtype)
        if has_free_shape(field):
            array = shaped_tensors(_vectors([tensor.shape for tensor in values], "int64"), array)
    elif field.numpy_dtype:
        array = numbers(np.array(values, field.numpy_dtype))
    else:
        array = pa.array(values, leaf_type(field))
    for offsets in reversed(levels):
        array = lists(array, offsets)
    return array


def _vectors(vectors: list[Any], dtype: Any) -> pa.Array:
    return lists(numbers(np.concatenate([np.empty(0, dtype), *vectors])), _offsets(vectors))


def _offsets(sequences: Sequence[Any]) -> np.ndarray:
    return np.cumsum([0, *map(len, sequences)], dtype=np.int64)
