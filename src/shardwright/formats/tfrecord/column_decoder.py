"""Decodes many `tf.train.Example` records into the columns of a `BatchLayout`, in C."""

import math
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.formats.serialized import Serialized
from shardwright.formats.tfrecord import batch_layout
from shardwright.formats.tfrecord.batch_layout import lists, numbers
from shardwright.formats.tfrecord.columns import Column, Columns, stored_keys
from shardwright.formats.tfrecord.key_columns import KeyColumn, KeyReader
from shardwright.formats.tfrecord.values import has_free_shape
from shardwright.schema.field import Field


class _Feature(NamedTuple):
    """One key of many records."""

    present: np.ndarray  # Whether each record has the key.
    offsets: np.ndarray  # Each record's part of the values.
    values: np.ndarray | pa.Array  # Numbers are in NumPy, and byte strings in Arrow.


class ExampleColumnDecoder:
    """`known` lists any keys that a record may have beside those of `fields`."""

    def __init__(
        self, fields: Sequence[Field], wanted: Sequence[Field], known: Collection[str] = ()
    ) -> None:
        self.wanted = wanted
        self._columns = Columns(fields, wanted).all
        self._wanted = [pair for column in self._columns for pair in stored_keys(column)]
        keys = [key for column in Columns(fields).all for key, _ in stored_keys(column)]
        self._reader = KeyReader(self._wanted, [*keys, *known])

    def decode(self, records: Serialized) -> list[pa.Array] | None:
        found = self._reader.read(records)
        if found is None:
            return None
        features = map(_feature, (name for _, name in self._wanted), found)
        try:
            return [array for column in self._columns for array in _arrays(column, features)]
        except (ValueError, zlib.error):  # The general decoder names the record and the fault.
            return None


def _feature(name: str, column: KeyColumn) -> _Feature:
    if name == "bytes_list":
        buffers = [None, pa.py_buffer(column.ends), pa.py_buffer(column.data)]
        values = pa.Array.from_buffers(pa.large_binary(), len(column.ends) - 1, buffers)
    else:
        values = np.frombuffer(column.data, np.float32 if name == "float_list" else np.int64)
    return _Feature(column.present, column.offsets, values)


def _arrays(column: Column, features: Iterator[_Feature]) -> list[pa.Array]:
    """Returns the column and, if it omits nulls, their marks. It consumes the column's features."""
    field, depth = column.field, len(column.lists)
    outer = [next(features) for _ in range(max(depth - 1, has_free_shape(field)))]
    present, offsets, values = next(features)
    is_whole = present.all()
    _require((is_whole or column.omits_null) and all(each.present.all() for each in outer))
    array, offsets = _leaves(field, depth, values, offsets)
    if depth:
        _require(is_whole or not column.lists[0].shape)  # Its filler would not be an empty list.
        for lengths in reversed(outer):
            inner = np.concatenate([[0], np.cumsum(lengths.values)])
            _require((lengths.values >= 0).all() and (inner[lengths.offsets] == offsets).all())
            array, offsets = lists(array, inner), lengths.offsets
        array = lists(array, offsets)
    else:
        _require((offsets[1:] - offsets[:-1] == present).all())
        if outer:
            array = _with_shapes(field, outer[0], array)
        if not is_whole:
            array = batch_layout.filled(field, array.take(pa.array(offsets[:-1], mask=~present)))
    return [array, numbers(~present)] if column.omits_null else [array]


def _leaves(
    field: Field, depth: int, values: np.ndarray | pa.Array, offsets: np.ndarray
) -> tuple[pa.Array, np.ndarray]:
    """Returns the field's values in all of the records, and each record's part of them."""
    if field.kind == "tensor":
        return _tensors(field, depth, values, offsets)
    if isinstance(values, np.ndarray):
        converted = values.astype(field.numpy_dtype, copy=False)
        # A number that a narrow type cannot hold must not wrap around.
        _require(field.kind != "int" or converted.itemsize == 8 or (converted == values).all())
        return numbers(converted), offsets
    if field.kind == "double":
        _require((np.diff(batch_layout.offsets_of(values)) == 8).all())
        return numbers(np.frombuffer(batch_layout.bytes_of(values), np.float64)), offsets
    if field.held_as == "text":
        values = values.view(pa.large_string())
        values.validate(full=True)
    return values, offsets


def _tensors(
    field: Field, depth: int, values: np.ndarray | pa.Array, offsets: np.ndarray
) -> tuple[pa.Array, np.ndarray]:
    shape = field.shape or ()
    size = math.prod(filter(None, shape))
    if not isinstance(values, np.ndarray):
        if field.packing == "zlib":
            values = pa.array(map(zlib.decompress, values.to_pylist()), pa.large_binary())
        tensors = batch_layout.raw_tensors(field, values)
    elif depth:
        offsets, remainders = np.divmod(offsets, size)
        _require(None not in shape and not remainders.any())
        tensors = lists(numbers(values.astype(field.dtype)), np.arange(0, len(values) + 1, size))
    else:
        tensors = lists(numbers(values.astype(field.dtype, copy=False)), offsets)
        offsets = np.arange(len(offsets))
    sizes = np.diff(batch_layout.offsets_of(tensors))
    _require((sizes % size == 0 if None in shape else sizes == size).all())
    return tensors, offsets


def _with_shapes(field: Field, shapes: _Feature, tensors: pa.Array) -> pa.Array:
    rank = len(field.shape or ())
    _require((np.diff(shapes.offsets) == rank).all() and (shapes.values >= 0).all())
    sizes = np.diff(batch_layout.offsets_of(tensors))
    _require((shapes.values.reshape(-1, rank).prod(axis=1) == sizes).all())
    return batch_layout.shaped_tensors(lists(numbers(shapes.values), shapes.offsets), tensors)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("a record does not fit the fields")
