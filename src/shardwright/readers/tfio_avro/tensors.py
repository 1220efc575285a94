"""Passes Arrow columns to tf.data.

A call from TensorFlow into Python is slow, and so is a Python object for each string. So one call
passes a group of equal batches as a few flat arrays, and TensorFlow slices them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from shardwright.errors import DatasetError
from shardwright.formats.avro import arrays
from shardwright.readers.tfio_avro.columns import Column, Dense, Padded

Parts = dict[str, Any]

# Such a batch is worth a call of its own, which saves the copy that slicing it out would make.
_LARGE_BATCH_BYTES = 1 << 20


def dataset(
    groups: Callable[[], Iterator[tuple[pa.Table, int]]],
    columns: Sequence[Column],
    batch_size: int,
    is_size_fixed: bool,
    prefetch: bool,
) -> tf.data.Dataset:
    """`groups` yields rows with their batch size, which is less only for a last, short batch."""
    static_size = batch_size if is_size_fixed else None
    row_bytes = sum(each.size * each.dtype.size for each in columns if isinstance(each, Dense))
    is_one_by_one = batch_size * row_bytes >= _LARGE_BATCH_BYTES

    def flat_groups() -> Iterator[tuple[int, tuple[Parts, ...]]]:
        for table, size in groups():
            step = size if is_one_by_one else len(table)
            for start in range(0, len(table), step):
                pairs = zip(columns, table.slice(start, step).columns, strict=True)
                yield size, tuple(_parts(column, _whole(each), size) for column, each in pairs)

    @tf.autograph.experimental.do_not_convert
    def batches(size: tf.Tensor, group: tuple[Parts, ...]) -> Any:
        cut, finishers = {}, {}
        for column, parts in zip(columns, group, strict=True):
            values = _values(parts)
            if isinstance(column, Dense):
                cut[column.key] = tf.reshape(values, [-1, static_size or size, *column.shape])
            else:
                cut[column.key] = parts["cuts"][:-1], parts["cuts"][1:], parts["shapes"]
                finishers[column.key] = _finisher(column, parts["places"], values, static_size)

        @tf.autograph.experimental.do_not_convert
        def finish(batch: Parts) -> Parts:
            return batch | {key: finisher(*batch[key]) for key, finisher in finishers.items()}

        if is_one_by_one:
            return finish(tf.nest.map_structure(lambda each: tf.squeeze(each, 0), cut))
        sliced = tf.data.Dataset.from_tensor_slices(cut)
        return sliced.map(finish) if finishers else sliced

    signature = tf.TensorSpec([], tf.int32), tuple(map(_signature, columns))
    source = tf.data.Dataset.from_generator(flat_groups, output_signature=signature)
    if is_one_by_one:
        return source.map(batches)
    return (source.prefetch(1) if prefetch else source).flat_map(batches)


def _whole(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _signature(column: Column) -> Parts:
    if column.dtype == tf.string:
        parts = {"text": tf.TensorSpec([], tf.string), "offsets": tf.TensorSpec([None], tf.int64)}
    else:
        parts = {"values": tf.TensorSpec([None], column.dtype)}
    if not isinstance(column, Dense):
        parts["cuts"] = tf.TensorSpec([None], tf.int64)
        parts["places"] = parts["shapes"] = tf.TensorSpec([None, 1 + len(column.shape)], tf.int64)
    return parts


def _parts(column: Column, rows: pa.Array, batch_size: int) -> Parts:
    if isinstance(column, Dense):
        return _flat(rows if column.size == 1 else rows.flatten())
    values, indexes, extents = rows.flatten()
    rank, sizes = len(column.shape), arrays.lengths(values)
    places = np.empty((sizes.sum(), 1 + rank), np.int64)
    places[:, 0] = np.repeat(np.arange(len(rows)) % batch_size, sizes)
    places[:, 1:] = arrays.as_numpy(indexes.flatten()).reshape(-1, rank)
    longest = arrays.as_numpy(extents.flatten()).reshape(-1, batch_size, rank).max(axis=1)
    shapes = np.insert(longest, 0, batch_size, axis=1)
    cuts = arrays.offsets(sizes)[::batch_size]
    unpadded = isinstance(column, Padded) and column.default is None
    if unpadded and (np.diff(cuts) != shapes.prod(axis=1)).any():
        raise DatasetError(
            f"Feature {column.key!r}: the lists in a batch differ in length, and the feature has "
            "no default_value to pad them with"
        )
    return {**_flat(values.flatten()), "places": places, "shapes": shapes, "cuts": cuts}


def _flat(values: pa.Array) -> Parts:
    if values.type != arrays.TEXT:
        return {"values": arrays.as_numpy(values)}
    if not len(values):
        return {"text": b"", "offsets": np.zeros(1, np.int64)}
    _, offset_bytes, text = values.buffers()
    offsets = np.frombuffer(offset_bytes, np.int64, len(values) + 1, 8 * values.offset)
    return {"text": text[offsets[0] : offsets[-1]].to_pybytes(), "offsets": offsets - offsets[0]}


def _values(parts: Parts) -> tf.Tensor:
    if "values" in parts:
        return parts["values"]
    starts, stops = parts["offsets"][:-1], parts["offsets"][1:]
    return tf.strings.substr(parts["text"], starts, stops - starts)


def _finisher(
    column: Column, places: tf.Tensor, values: tf.Tensor, batch_size: int | None
) -> Callable[..., Any]:
    def finish(start: tf.Tensor, stop: tf.Tensor, shape: tf.Tensor) -> Any:
        batch = tf.SparseTensor(places[start:stop], values[start:stop], shape)
        if isinstance(column, Padded):
            default = None if column.default is None else column.default[0]
            batch = tf.sparse.to_dense(batch, default, validate_indices=False)
        batch.set_shape([batch_size, *column.shape])
        return batch

    return finish
