"""Gets a batch into TensorFlow, as a flat tensor for each column: by its parser, or from Arrow."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf

from shardwright.formats.tfrecord.batch_layout import bytes_of, offsets_of
from shardwright.formats.tfrecord.columns import Column, stored_keys
from shardwright.formats.tfrecord.values import has_free_shape
from shardwright.readers.record_batches import RecordBatchReader
from shardwright.readers.view import DatasetView
from shardwright.schema.field import Field

_STORED_TYPES = {"bytes_list": tf.string, "int64_list": tf.int64, "float_list": tf.float32}
_INTEGERS = tf.TensorSpec([None], tf.int64)


class Flat(NamedTuple):
    """One column of a batch."""

    values: Any  # A vector of all its values.
    # The row splits of each list that encloses it, outermost first. If it is a tensor whose size
    # varies, those of the tensors' values come last.
    splits: tuple[Any, ...]
    shapes: Any = ()  # The tensors' concatenated shapes, if their sizes do not determine them.


def varies_in_size(field: Field) -> bool:
    return field.kind == "tensor" and None in (field.shape or ())


def make_parser(columns: Sequence[Column]) -> Callable[[tf.Tensor], tuple[Flat, ...]]:
    """Returns a function that parses a vector of `Example` or `SequenceExample` records."""
    context = {key: spec for c in columns if not c.in_steps for key, spec in _specs(c).items()}
    steps = {key: spec for c in columns if c.in_steps for key, spec in _specs(c).items()}

    def parse(records: tf.Tensor) -> tuple[Flat, ...]:
        # They are parsed separately, since the sequence parser accepts fewer kinds of context.
        found = tf.io.parse_example(records, context) if context else {}
        if steps:
            found.update(tf.io.parse_sequence_example(records, None, steps)[1])
        return tuple(_parsed(c, [found[key] for key, _ in stored_keys(c)]) for c in columns)

    return parse


def _specs(column: Column) -> dict[str, tf.io.FixedLenFeature | tf.io.RaggedFeature]:
    field = column.field
    *others, (key, name) = stored_keys(column)
    specs = {other: _ragged(tf.int64) for other, _ in others}
    if column.lists or (varies_in_size(field) and not field.packing):
        return {**specs, key: _ragged(_STORED_TYPES[name])}
    shape = field.shape if field.kind == "tensor" and not field.packing else ()
    return {**specs, key: tf.io.FixedLenFeature(shape, _STORED_TYPES[name])}


def _ragged(dtype: tf.DType) -> tf.io.RaggedFeature:
    return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)


def _parsed(column: Column, features: list[tf.Tensor | tf.RaggedTensor]) -> Flat:
    field, depth = column.field, len(column.lists)
    *outer, stored = features
    if column.in_steps and depth == 1:
        stored = stored.merge_dims(1, 2)
    is_ragged = isinstance(stored, tf.RaggedTensor)
    values = stored.flat_values if is_ragged else tf.reshape(stored, [-1])
    splits = list(stored.nested_row_splits) if is_ragged else []
    if depth and outer:
        splits = [outer[0].row_splits, *(_splits(lengths.values) for lengths in outer)]
    elif depth and field.kind == "tensor" and not field.packing:
        splits[-1] //= math.prod(filter(None, field.shape or ()))
    if field.packing == "zlib":
        values = tf.io.decode_compressed(values, "ZLIB")
    if field.packing or field.kind == "double":
        dtype = tf.as_dtype(field.numpy_dtype)
        if varies_in_size(field):
            splits.append(_splits(tf.cast(tf.strings.length(values), tf.int64)) // dtype.size)
            values = tf.strings.reduce_join(values)
        values = tf.reshape(_decode_raw(values, dtype), [-1])
    elif field.numpy_dtype:
        values = tf.cast(values, field.numpy_dtype)
    return Flat(values, tuple(splits), outer[0].values if has_free_shape(field) else ())


def _splits(lengths: tf.Tensor) -> tf.Tensor:
    return tf.concat([[0], tf.cumsum(lengths)], 0)


def _decode_raw(raw: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    if dtype in (tf.uint32, tf.uint64):  # decode_raw has neither.
        return tf.bitcast(tf.io.decode_raw(raw, dtype.name.removeprefix("u")), dtype)
    return tf.io.decode_raw(raw, dtype)


def make_reader(dataset: DatasetView, size: int) -> Callable[[tf.Tensor], list[Flat]]:
    """Returns a function that reads up to `size` examples from a given index, through Python.

    It has no state, so calls can run in parallel and a pipeline can be checkpointed.
    """
    reader = RecordBatchReader(dataset)
    columns = reader.layout.columns
    signatures = list(map(_signature, columns))
    specs = tf.nest.flatten(signatures)

    def arrays(start: int) -> list[Any]:
        rows = reader.read(np.arange(start, min(start + size, len(dataset))))
        return tf.nest.flatten(list(map(_from_arrow, columns, rows.columns)))

    def read(start: tf.Tensor) -> list[Flat]:
        types = [spec.dtype for spec in specs]
        tensors = tf.numpy_function(arrays, [start], types, stateful=False)
        for tensor, spec in zip(tensors, specs, strict=True):
            tensor.set_shape(spec.shape)
        return list(map(_with_strings, tf.nest.pack_sequence_as(signatures, tensors)))

    return read


def _signature(column: Column) -> Flat:
    """Describes what `_from_arrow` returns."""
    field = column.field
    values: Any = tf.TensorSpec([], tf.string), _INTEGERS
    if field.numpy_dtype:
        values = tf.TensorSpec([None], field.numpy_dtype)
    levels = len(column.lists) + varies_in_size(field)
    return Flat(values, (_INTEGERS,) * levels, _INTEGERS if has_free_shape(field) else ())


def _from_arrow(column: Column, array: pa.Array) -> Flat:
    """Returns NumPy arrays. Strings are one string with offsets, until `_with_strings`."""
    field, splits = column.field, []
    shapes: Any = ()
    for _ in column.lists:
        splits.append(offsets_of(array))
        array = array.flatten()
    if has_free_shape(field):
        shape_lists, array = array.flatten()
        shapes = _as_numpy(shape_lists.flatten())
    if field.kind == "tensor":
        if varies_in_size(field):
            splits.append(offsets_of(array))
        array = array.flatten()
    if field.numpy_dtype:
        return Flat(_as_numpy(array), tuple(splits), shapes)
    return Flat((bytes_of(array).to_pybytes(), offsets_of(array)), tuple(splits))


def _with_strings(flat: Flat) -> Flat:
    if not isinstance(flat.values, tuple):
        return flat
    text, offsets = flat.values
    return flat._replace(values=tf.strings.substr(text, offsets[:-1], offsets[1:] - offsets[:-1]))


def _as_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)
