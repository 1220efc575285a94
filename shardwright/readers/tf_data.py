"""Reads a dataset as a tf.data pipeline, whose examples have the structure that TFDS gives."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shardwright import storage
from shardwright.formats.base import group_by_size
from shardwright.formats.manifest import ExternalShard
from shardwright.formats.tfds import nested
from shardwright.formats.tfrecord.columns import Column, Columns
from shardwright.formats.tfrecord.example import FLAT_VALUES, ROW_LENGTHS, ExampleCodec
from shardwright.formats.tfrecord.values import has_free_shape, value_codec
from shardwright.readers.view import DatasetView, Span
from shardwright.schema.field import MEDIA, Field

_READ_BUFFER = 1 << 20
# Each call from TensorFlow into Python is slow, so it fetches several records.
_BYTES_PER_CALL = 1 << 20

_no_autograph = tf.autograph.experimental.do_not_convert


def to_tf(dataset: DatasetView) -> tf.data.Dataset:
    spans = dataset.spans()
    manifest = dataset.manifest
    is_tfrecord = manifest.settings["format"] == "tfrecord"
    is_tfrecord &= not isinstance(next(manifest.shards, None), ExternalShard)
    fields, wanted = _with_marks(manifest.fields), _with_marks(dataset.fields)
    is_as_stored = is_tfrecord and wanted == list(dataset.fields)
    # TensorFlow has a GCS client of its own, with other credentials and no emulator.
    if spans and is_as_stored and not storage.get_filesystem(dataset.path).remote:
        records = _read_natively(dataset, spans)
    else:
        records = _read_through_python(dataset, ExampleCodec(fields, wanted))
    parse = make_parser(fields, wanted, dataset.decodes_media, nested.dataset_paths(dataset.path))
    # A record that TensorFlow read comes after its number.
    return records.apply(tf.data.experimental.assert_cardinality(len(dataset))).map(
        _no_autograph(lambda *row: parse(row[-1])), num_parallel_calls=tf.data.AUTOTUNE
    )


def _with_marks(fields: Sequence[Field]) -> list[Field]:
    """A tensor cannot be absent, so here each null is a filler and an `_is_null` flag."""
    return [field.replace(omits_null=False) for field in fields]


def _read_natively(dataset: DatasetView, spans: Sequence[Span]) -> tf.data.Dataset:
    selection = dataset.selection
    paths = []
    for span in spans:
        reader = selection.reader(span.shard)
        reader.open_file()  # TensorFlow would not notice a shard truncated between records.
        paths.append(reader.path)
    compression = "GZIP" if selection.manifest.settings["compression"] == "gzip" else ""

    @_no_autograph
    def read(path: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(path, compression, _READ_BUFFER)
        # TensorFlow's error names no file and cannot be caught, so a short read raises ours.
        failure = _failure(path, _until_error(records, skip + take), skip + take)
        return _until_error(records.skip(skip), take).concatenate(failure).take(take)

    skips = tf.constant([span.start for span in spans], tf.int64)
    takes = tf.constant([span.stop - span.start for span in spans], tf.int64)
    return tf.data.Dataset.from_tensor_slices((paths, skips, takes)).flat_map(read)


def _until_error(records: tf.data.Dataset, count: tf.Tensor) -> tf.data.Dataset:
    """Numbers the records. An error uses up a number, so a missing file is not retried forever."""
    return tf.data.Dataset.zip(tf.data.Dataset.range(count), records).ignore_errors()


def _failure(path: tf.Tensor, readable: tf.data.Dataset, count: tf.Tensor) -> tf.data.Dataset:
    """Returns a dataset that raises an error naming the record after the `readable` ones."""

    @_no_autograph
    def fail(counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        number = tf.strings.as_string(counts[-1])
        message = tf.strings.join([path, ", record ", number, ": it is damaged or cannot be read"])
        with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
            return tf.identity(count), tf.identity(message)

    counts = readable.map(_no_autograph(lambda number, _: number + 1))
    return tf.data.Dataset.range(1).concatenate(counts).batch(count + 1).map(fail)


def _read_through_python(dataset: DatasetView, codec: ExampleCodec) -> tf.data.Dataset:
    def batches() -> Iterator[list[bytes]]:
        yield from group_by_size(codec.encode_all(dataset.read_all()), _BYTES_PER_CALL)

    signature = tf.TensorSpec([None], tf.string)
    return tf.data.Dataset.from_generator(batches, output_signature=signature).unbatch()


_STORED_TYPES = {"bytes_list": tf.string, "int64_list": tf.int64, "float_list": tf.float32}


def make_parser(
    fields: Sequence[Field],
    wanted: Sequence[Field],
    decode: bool,
    datasets: Sequence[nested.Path] = (),
) -> Callable[[tf.Tensor], dict[str, Any]]:
    columns = Columns(fields, wanted).all
    context = {key: spec for c in columns if not c.in_steps for key, spec in _specs(c).items()}
    steps = {key: spec for c in columns if c.in_steps for key, spec in _specs(c).items()}

    def parse(record: tf.Tensor) -> dict[str, Any]:
        # They are parsed separately, since the sequence parser accepts fewer kinds of context.
        found = tf.io.parse_single_example(record, context) if context else {}
        if steps:
            found.update(tf.io.parse_single_sequence_example(record, None, steps)[1])
        values = {column: _value(column, found) for column in columns}
        example = {}
        for path in datasets:
            inside = {c: values.pop(c) for c in columns if c.path[: len(path)] == path and c.lists}
            if inside:
                example[path] = _nested_dataset(inside, len(path), decode)
        for column, value in values.items():
            example[column.path] = _decoded(column.field, len(column.lists), value, decode)
        return _tree(example)

    return parse


def _nested_dataset(values: dict[Column, Any], depth: int, decode: bool) -> tf.data.Dataset:
    """Media is decoded as each element is read, so the elements' images may differ in size."""

    @_no_autograph
    def element(*parts: Any) -> Any:
        pairs = zip(values, parts, strict=True)
        return _tree(
            {c.path[depth:]: _decoded(c.field, len(c.lists) - 1, part, decode) for c, part in pairs}
        )

    slices = tf.data.Dataset.from_tensor_slices(tuple(values.values()))
    return slices.map(element, num_parallel_calls=tf.data.AUTOTUNE)


def _tree(leaves: dict[nested.Path, Any]) -> Any:
    if () in leaves:
        return leaves[()]
    tree: dict[str, Any] = {}
    for path, value in leaves.items():
        functools.reduce(lambda at, key: at.setdefault(key, {}), path[:-1], tree)[path[-1]] = value
    return tree


def _specs(column: Column) -> dict[str, Any]:
    key, depth, field = column.key, len(column.lists), column.field
    dtype = _STORED_TYPES[value_codec(field, depth > 0).list_name]
    if column.in_steps:
        one_each = tf.io.FixedLenSequenceFeature([], dtype)
        return {
            key: one_each if depth == 1 else tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
        }
    if depth > 1:
        lengths = {
            f"{key}/{ROW_LENGTHS}{level}": _any_length(tf.int64) for level in range(depth - 1)
        }
        return {f"{key}/{FLAT_VALUES}": _any_length(dtype), **lengths}
    if has_free_shape(field):
        shape = tf.io.FixedLenFeature([len(field.shape or ())], tf.int64)
        return {f"{key}/value": tf.io.FixedLenFeature([], dtype), f"{key}/shape": shape}
    is_many = depth or (field.kind == "tensor" and not field.packing)
    return {key: _any_length(dtype) if is_many else tf.io.FixedLenFeature([], dtype)}


def _any_length(dtype: tf.DType) -> Any:
    return tf.io.FixedLenSequenceFeature([], dtype, allow_missing=True)


def _value(column: Column, found: dict[str, Any]) -> Any:
    key, depth, field = column.key, len(column.lists), column.field
    convert = functools.partial(_converted, field, depth > 0)
    if has_free_shape(field):
        return tf.reshape(_raw(field, found[f"{key}/value"]), found[f"{key}/shape"])
    if depth < 2:
        return convert(found[key])
    if column.in_steps:
        return tf.ragged.map_flat_values(convert, found[key])
    lengths = [found[f"{key}/{ROW_LENGTHS}{level}"] for level in range(depth - 1)]
    return tf.RaggedTensor.from_nested_row_lengths(convert(found[f"{key}/{FLAT_VALUES}"]), lengths)


def _converted(field: Field, is_many: bool, stored: tf.Tensor) -> Any:
    outer = [-1] if is_many else []
    if field.kind == "tensor":
        values = _raw(field, stored) if field.packing else tf.cast(stored, field.dtype)
        return tf.reshape(values, [*outer, *(size or -1 for size in field.shape or ())])
    if field.kind == "double":
        return tf.reshape(tf.io.decode_raw(stored, tf.float64), outer)
    if field.kind in ("int", "float", "bool"):
        return tf.cast(stored, "bool" if field.kind == "bool" else field.dtype or stored.dtype)
    return stored


def _decoded(field: Field, depth: int, stored: Any, decode: bool) -> Any:
    """Decodes the media in `depth` levels of lists."""
    if not decode or field.kind not in MEDIA:
        return stored
    if depth > 1:
        return tf.ragged.map_flat_values(lambda flat: _decoded(field, 1, flat, decode), stored)
    if field.kind == "image":
        return (_decode_images if depth else _decode_image)(field, stored)
    if not depth:
        return _decode_audio(stored)
    ragged = tf.RaggedTensorSpec([None, None], tf.float32, ragged_rank=0)
    return tf.map_fn(_decode_audio, stored, fn_output_signature=ragged)


def _raw(field: Field, stored: tf.Tensor) -> tf.Tensor:
    if field.packing == "zlib":
        stored = tf.io.decode_compressed(stored, "ZLIB")
    if field.dtype in ("uint32", "uint64"):  # decode_raw has neither.
        return tf.bitcast(tf.io.decode_raw(stored, field.dtype.removeprefix("u")), field.dtype)
    return tf.io.decode_raw(stored, field.dtype)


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
    channels = field.shape[-1] if field.shape else 3
    if field.dtype:
        return tf.io.decode_png(data, channels, tf.as_dtype(field.dtype))
    # TensorFlow's default transform is faster but less accurate than our other readers'.
    return tf.cond(
        tf.io.is_jpeg(data),
        lambda: tf.io.decode_jpeg(data, channels, dct_method="INTEGER_ACCURATE"),
        lambda: tf.io.decode_png(data, channels),
    )


def _decode_audio(data: tf.Tensor) -> tf.Tensor:
    """Always returns [samples, channels], since a graph needs a fixed rank."""
    from shardwright.media.audio import codec

    def samples(audio: bytes) -> np.ndarray:
        decoded = codec.decode(audio) if audio else np.empty((0, 1), np.float32)  # A null.
        return decoded if decoded.ndim == 2 else decoded[:, None]

    return tf.ensure_shape(tf.numpy_function(samples, [data], tf.float32, False), [None, None])
