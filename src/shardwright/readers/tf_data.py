"""Reads a dataset as a tf.data pipeline, whose examples have the structure that TFDS gives.

Records are always parsed many at a time. A pipeline of single examples divides the result.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from shardwright import storage
from shardwright.formats.manifest import ExternalShard
from shardwright.formats.tfds import features_json
from shardwright.formats.tfds.declaration import FeaturePath
from shardwright.formats.tfrecord.batch_layout import BatchLayout
from shardwright.formats.tfrecord.columns import Column, nest
from shardwright.formats.tfrecord.values import has_free_shape
from shardwright.readers import tf_columns, tf_records
from shardwright.readers.record_batches import group_size
from shardwright.readers.tf_columns import Flat
from shardwright.readers.view import DatasetView
from shardwright.schema.field import MEDIA, Field
from shardwright.util.options import check_int

_MAX_PARALLEL_READS = 8
_AUTOTUNE = tf.data.AUTOTUNE

# One column's values in an example or a batch. Tensors of a free shape come with their shapes.
Value: TypeAlias = "tf.Tensor | tf.RaggedTensor | tuple[tf.RaggedTensor, tf.Tensor]"

_no_autograph = tf.autograph.experimental.do_not_convert


def to_tf(dataset: DatasetView, batch_size: int | None = None) -> tf.data.Dataset:
    columns = BatchLayout(dataset.manifest.fields, dataset.fields).columns
    decode = dataset.decodes_media
    if batch_size is None:
        datasets = features_json.dataset_paths(dataset.path)
        return _with_length(_examples(dataset, columns, datasets), len(dataset))
    check_int("batch_size", batch_size)
    if any(_needs_each_example(column.field, decode) for column in columns):
        sized = _no_autograph(functools.partial(_with_static_shapes, columns, decode))
        batches = _examples(dataset, columns, ()).map(sized).ragged_batch(batch_size)
    else:
        batches = _column_batches(dataset, columns, batch_size)
    return _with_length(batches, math.ceil(len(dataset) / batch_size)).prefetch(_AUTOTUNE)


def _with_length(elements: tf.data.Dataset, count: int) -> tf.data.Dataset:
    return elements.apply(tf.data.experimental.assert_cardinality(count))


def _needs_each_example(field: Field, decode: bool) -> bool:
    is_irregular = field.kind == "tensor" and None in (field.shape or ())[1:]
    return is_irregular or (decode and field.kind in MEDIA)


def _column_batches(
    dataset: DatasetView, columns: Sequence[Column], batch_size: int | None
) -> tf.data.Dataset:
    """Returns batches of undecoded values. Without `batch_size` they have any size."""

    def assemble(flats: Sequence[Flat]) -> dict[str, Any]:
        pairs = zip(columns, flats, strict=True)
        return nest((c.path, _batch(c, flat, batch_size is not None)) for c, flat in pairs)

    size = group_size(dataset, batch_size or 1)
    spans = dataset.spans()
    if spans and _is_for_tensorflows_reader(dataset, batch_size):
        records = tf_records.read_chunks(dataset, spans, size)
        parse = tf_columns.make_parser(columns)
        return (records.rebatch(batch_size) if batch_size else records).map(
            _no_autograph(lambda batch: assemble(parse(batch))), num_parallel_calls=_AUTOTUNE
        )
    read = tf_columns.make_reader(dataset, size)
    # Requests to remote storage mostly wait, so several are made at once whatever the cores.
    calls = min(storage.get_filesystem(dataset.path).parallel_requests + 1, _MAX_PARALLEL_READS)
    starts = tf.data.Dataset.range(0, len(dataset), size)
    groups = starts.map(_no_autograph(lambda at: assemble(read(at))), num_parallel_calls=calls)
    if batch_size in (None, size):
        return groups

    @_no_autograph
    def divide(first: tf.Tensor, group: dict[str, Any]) -> tf.data.Dataset:
        @_no_autograph
        def batch(start: tf.Tensor) -> dict[str, Any]:
            return tf.nest.map_structure(lambda value: value[start : start + batch_size], group)

        count = tf.minimum(len(dataset) - first, size)
        return tf.data.Dataset.range(0, count, batch_size).map(batch)

    return tf.data.Dataset.zip(starts, groups).flat_map(divide)


def _is_for_tensorflows_reader(dataset: DatasetView, batch_size: int | None) -> bool:
    manifest = dataset.manifest
    is_ours = not isinstance(next(manifest.shards, None), ExternalShard)
    is_tfrecord = is_ours and manifest.settings["format"] == "tfrecord"
    is_as_stored = is_tfrecord and not any(field.omits_null for field in dataset.fields)
    # TensorFlow has a GCS client of its own, with other credentials and no emulator.
    if not is_as_stored or storage.get_filesystem(dataset.path).remote:
        return False
    # Our decoder is faster than its parser. But single examples are slow either way, and without
    # Python their pipeline can run on other machines.
    return batch_size is None or dataset.selection.column_decoder() is None


def _batch(column: Column, flat: Flat, has_static_lengths: bool) -> Value:
    """A tensor whose size varies after its first dimension stays flat until `_finished`."""
    field = column.field
    values, splits, shapes = flat
    shape = field.shape or ()
    if field.kind == "tensor" and None not in shape[1:]:
        inner = [size for size in shape if size]
        values = tf.reshape(values, [-1, *inner])
        if None in shape:
            splits = (*splits[:-1], splits[-1] // math.prod(inner))
    if has_static_lengths and len(splits) == len(column.lists) == 1 and column.lists[0].shape:
        return tf.reshape(values, [-1, *column.lists[0].shape, *values.shape[1:]])
    values = tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)
    return (values, tf.reshape(shapes, [-1, len(shape)])) if has_free_shape(field) else values


def _examples(
    dataset: DatasetView, columns: Sequence[Column], datasets: Sequence[FeaturePath]
) -> tf.data.Dataset:
    """`datasets` has the path of each list that becomes a nested dataset."""
    groups, decode = _column_batches(dataset, columns, None), dataset.decodes_media
    is_heavy = any(_needs_each_example(column.field, decode) for column in columns)

    # The map also gives a row of a ragged tensor the spec of a plain tensor.
    @_no_autograph
    def finish(stored: dict[str, Any]) -> dict[str, Any]:
        values = {column: _at(stored, column) for column in columns}
        leaves = []
        for path in datasets:
            inside = {c: values.pop(c) for c in columns if c.path[: len(path)] == path and c.lists}
            if inside:
                leaves.append((path, _nested_dataset(inside, len(path), decode)))
        for column, value in values.items():
            leaves.append((column.path, _finished(column.field, len(column.lists), value, decode)))
        return nest(leaves)

    ranks = {getattr(spec, "ragged_rank", 0) for spec in tf.nest.flatten(groups.element_spec)}
    if is_heavy or datasets or max(ranks) > 1:
        return groups.unbatch().map(finish, num_parallel_calls=_AUTOTUNE if is_heavy else None)
    if ranks == {0}:
        return groups.unbatch()

    @_no_autograph
    def divide(group: dict[str, Any]) -> tf.data.Dataset:
        """Ragged tensors are slow to divide, so lists of equal length are made dense first."""
        lengths = [
            v.row_lengths() for v in tf.nest.flatten(group) if isinstance(v, tf.RaggedTensor)
        ]
        return tf.cond(
            tf.reduce_all([tf.reduce_all(each == each[0]) for each in lengths]),
            lambda: tf.data.Dataset.from_tensor_slices(tf.nest.map_structure(_dense, group)),
            lambda: tf.data.Dataset.from_tensor_slices(group).map(finish),
        )

    return groups.flat_map(divide)


def _dense(value: tf.Tensor | tf.RaggedTensor) -> tf.Tensor:
    return value.to_tensor() if isinstance(value, tf.RaggedTensor) else value


def _at(example: dict[str, Any], column: Column) -> Any:
    return functools.reduce(dict.__getitem__, column.path, example)


def _finished(field: Field, depth: int, value: Value, decode: bool) -> Value:
    """Decodes one example's media, or shapes its flat tensors, in `depth` levels of lists."""
    if has_free_shape(field):
        return tf.reshape(*value)
    if not _needs_each_example(field, decode=False):
        return _decoded(field, depth, value, decode)
    return _ragged_tensors(field, value) if depth else tf.reshape(value, _sizes(field))


def _ragged_tensors(field: Field, flat: tf.RaggedTensor) -> tf.RaggedTensor:
    """Shapes the innermost rows of `flat`, each of which is a tensor with one open dimension."""
    if flat.ragged_rank > 1:
        return flat.with_values(_ragged_tensors(field, flat.values))
    sizes = _sizes(field)
    outer, inner = sizes[: sizes.index(-1)], sizes[sizes.index(-1) + 1 :]
    lengths = tf.repeat(flat.row_lengths() // math.prod([*outer, *inner]), math.prod(outer))
    tensors = tf.RaggedTensor.from_row_lengths(tf.reshape(flat.values, [-1, *inner]), lengths)
    for size in reversed(outer):
        tensors = tf.RaggedTensor.from_uniform_row_length(tensors, size)
    return tensors


def _sizes(field: Field) -> list[int]:
    return [size or -1 for size in field.shape or ()]


def _with_static_shapes(
    columns: Sequence[Column], decode: bool, example: dict[str, Any]
) -> dict[str, Any]:
    """Declares the sizes that the fields fix, so that `ragged_batch` leaves those dense."""

    def declared(column: Column) -> Value:
        field, value = column.field, _at(example, column)
        if isinstance(value, tf.RaggedTensor):
            return value
        is_known = field.kind == "tensor" or (decode and not field.nullable)
        outer = [(each.shape or [None])[0] for each in column.lists]
        inner = field.shape if field.shape and is_known else value.shape[len(outer) :]
        return tf.ensure_shape(value, [*outer, *inner])

    return nest((column.path, declared(column)) for column in columns)


def _nested_dataset(values: dict[Column, Value], depth: int, decode: bool) -> tf.data.Dataset:
    """Media is decoded as each element is read, so the elements' images may differ in size."""

    @_no_autograph
    def element(*parts: Value) -> Any:
        # A first key is added to each path, since the element need not be a dict.
        return nest(
            (("element", *c.path[depth:]), _finished(c.field, len(c.lists) - 1, part, decode))
            for c, part in zip(values, parts, strict=True)
        )["element"]

    slices = tf.data.Dataset.from_tensor_slices(tuple(values.values()))
    return slices.map(element, num_parallel_calls=_AUTOTUNE)


def _decoded(field: Field, depth: int, stored: Value, decode: bool) -> Value:
    """Decodes the media in `depth` levels of lists."""
    if not decode or field.kind not in MEDIA:
        return stored
    if depth > 1:
        return tf.ragged.map_flat_values(lambda flat: _decoded(field, 1, flat, decode), stored)
    if field.kind == "image":
        return (_decode_images if depth else _decode_image)(field, stored)
    if field.kind == "video":
        shape, dtype = [None, None, None, 1 if field.dtype else 3], field.dtype or "uint8"
        decode_one: Any = functools.partial(_decode_video, shape, dtype)
        ragged = tf.RaggedTensorSpec(shape, dtype, ragged_rank=0)
    else:
        decode_one = _decode_audio
        ragged = tf.RaggedTensorSpec([None, None], tf.float32, ragged_rank=0)
    return (
        tf.map_fn(decode_one, stored, fn_output_signature=ragged) if depth else decode_one(stored)
    )


def _decode_images(field: Field, stored: tf.Tensor) -> tf.Tensor:
    dtype = tf.as_dtype(field.dtype or "uint8")
    decode_one = functools.partial(_decode_image, field)
    # map_fn cannot tell the shape of no images.
    return tf.cond(
        tf.size(stored) > 0,
        lambda: tf.map_fn(decode_one, stored, fn_output_signature=dtype),
        lambda: tf.zeros([0, *(size or 0 for size in field.shape or (0, 0, 3))], dtype),
    )


def _decode_image(field: Field, data: tf.Tensor) -> tf.Tensor:
    channels = (field.shape[-1] or 0) if field.shape else 3
    if field.dtype == "float32":  # TFDS stores the bytes of each float as an RGBA pixel.
        return tf.bitcast(tf.io.decode_png(data, 4), tf.float32)[..., None]
    if field.dtype:
        return tf.io.decode_png(data, channels, tf.as_dtype(field.dtype))
    if channels == 4:  # No JPEG has an alpha channel.
        return tf.io.decode_png(data, channels)
    # TensorFlow's default transform is faster but less accurate than our other readers'.
    return tf.cond(
        tf.io.is_jpeg(data),
        lambda: tf.io.decode_jpeg(data, channels, dct_method="INTEGER_ACCURATE"),
        lambda: tf.io.decode_png(data, channels),
    )


def _decode_video(shape: list[int | None], dtype: str, data: tf.Tensor) -> tf.Tensor:
    decode = Field("", "video").codec().decode

    def frames(video: bytes) -> np.ndarray:
        return decode(video) if video else np.empty([n or 0 for n in shape], dtype)  # A null.

    pixels = tf.numpy_function(frames, [data], tf.as_dtype(dtype), False)
    return tf.ensure_shape(pixels, shape)


def _decode_audio(data: tf.Tensor) -> tf.Tensor:
    """Always returns [samples, channels], since a graph needs a fixed rank."""
    from shardwright.media.audio import codec

    def samples(audio: bytes) -> np.ndarray:
        decoded = codec.decode(audio) if audio else np.empty((0, 1), np.float32)  # A null.
        return decoded if decoded.ndim == 2 else decoded[:, None]

    return tf.ensure_shape(tf.numpy_function(samples, [data], tf.float32, False), [None, None])
