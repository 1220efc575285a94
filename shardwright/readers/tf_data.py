"""A Dataset as a tf.data pipeline."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from shardwright import storage
from shardwright.formats.manifest import Manifest
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.readers.tf_parsing import parser
from shardwright.readers.view import DatasetView, Span
from shardwright.schema.field import Field

_READ_BUFFER = 1 << 20
# Each call from TensorFlow into Python is slow, so it fetches several records.
_BYTES_IN_A_CALL = 1 << 20

_plain = tf.autograph.experimental.do_not_convert


def to_tf(dataset: DatasetView) -> tf.data.Dataset:
    spans = dataset.spans()
    manifest = dataset.manifest
    is_tfrecord = manifest.settings["format"] == "tfrecord" and type(manifest) is Manifest
    fields, wanted = _with_marks(manifest.fields), _with_marks(dataset.fields)
    is_as_stored = is_tfrecord and wanted == list(dataset.fields)
    # TensorFlow has a GCS client of its own, with other credentials and no emulator.
    if spans and is_as_stored and not storage.get_filesystem(dataset.path).remote:
        records = _read_natively(dataset, spans)
    else:
        records = _read_through_python(dataset, ExampleCodec(fields, wanted))
    parse = parser(fields, wanted, dataset.decodes_media)
    # A record that TensorFlow read comes after its number.
    return records.apply(tf.data.experimental.assert_cardinality(len(dataset))).map(
        _plain(lambda *row: parse(row[-1])), num_parallel_calls=tf.data.AUTOTUNE
    )


def _with_marks(fields: Sequence[Field]) -> list[Field]:
    """A tensor cannot be absent, so here each null is a filler and a mark."""
    return [field.replace(omits_null=False) for field in fields]


def _read_natively(dataset: DatasetView, spans: Sequence[Span]) -> tf.data.Dataset:
    selection = dataset.selection
    paths = []
    for span in spans:
        reader = selection.reader(span.shard)
        reader.open_file()  # TensorFlow would not notice a shard cut at a record's end.
        paths.append(reader.path)
    compression = "GZIP" if selection.manifest.settings["compression"] == "gzip" else ""

    @_plain
    def read(path: tf.Tensor, skip: tf.Tensor, take: tf.Tensor) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(path, compression, _READ_BUFFER)
        # TensorFlow's error names no file and cannot be caught, so a short read leads on to ours.
        failure = _failure(path, _until_error(records, skip + take), skip + take)
        return _until_error(records.skip(skip), take).concatenate(failure).take(take)

    skips = tf.constant([span.start for span in spans], tf.int64)
    takes = tf.constant([span.stop - span.start for span in spans], tf.int64)
    return tf.data.Dataset.from_tensor_slices((paths, skips, takes)).flat_map(read)


def _until_error(records: tf.data.Dataset, most: tf.Tensor) -> tf.data.Dataset:
    """Numbered, since an error then uses up a number: a missing file would be retried for ever."""
    return tf.data.Dataset.zip(tf.data.Dataset.range(most), records).ignore_errors()


def _failure(path: tf.Tensor, readable: tf.data.Dataset, most: tf.Tensor) -> tf.data.Dataset:
    """Raises when it is read, and names the record that follows the `readable` ones."""

    @_plain
    def fail(counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        number = tf.strings.as_string(counts[-1])
        message = tf.strings.join([path, ", record ", number, ": it is damaged or cannot be read"])
        with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
            return tf.identity(most), tf.identity(message)

    counts = readable.map(_plain(lambda number, _: number + 1))
    return tf.data.Dataset.range(1).concatenate(counts).batch(most + 1).map(fail)


def _read_through_python(dataset: DatasetView, codec: ExampleCodec) -> tf.data.Dataset:
    def batches() -> Iterator[list[bytes]]:
        batch, size = [], 0
        for record in codec.encode_all(dataset.read_all()):
            batch.append(record)
            size += len(record)
            if size >= _BYTES_IN_A_CALL:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    signature = tf.TensorSpec([None], tf.string)
    return tf.data.Dataset.from_generator(batches, output_signature=signature).unbatch()
