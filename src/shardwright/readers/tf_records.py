"""Reads local TFRecord shards with TensorFlow's own reader, so that no step needs Python."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from shardwright.formats.manifest import FILE_NAME
from shardwright.readers.view import DatasetView, Span

_READ_BUFFER = 1 << 20

_no_autograph = tf.autograph.experimental.do_not_convert


class _Opened(NamedTuple):
    """The dataset that holds a shard, as it was opened."""

    folder: tf.Tensor
    manifest_hash: tf.Tensor


def read_chunks(dataset: DatasetView, spans: Sequence[Span], size: int) -> tf.data.Dataset:
    """Returns vectors of up to `size` serialized records.

    TensorFlow's errors name no file and cannot be caught. So they are ignored, and a chunk that
    comes short is read again, record by record, to raise ours.

    TensorFlow opens each shard by its name, which an update may since have given to another file.
    So the manifest is compared once the shard is open, before any of its records is given.
    """
    selection = dataset.selection
    paths = []
    for span in spans:
        reader = selection.reader(span.shard)
        reader.open_file()  # This checks its size and its last bytes.
        paths.append(reader.path)
    compression = "GZIP" if selection.manifest.settings["compression"] == "gzip" else ""
    # Each step of a pipeline takes time for each record, so whole shards do without two.
    are_whole = all(span.stop - span.start == span.shard.examples for span in spans)

    @_no_autograph
    def read(
        path: tf.Tensor, start: tf.Tensor, stop: tf.Tensor, opened: _Opened
    ) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(path, compression, _READ_BUFFER)
        wanted = records if are_whole else records.take(stop).skip(start)
        firsts = tf.data.Dataset.range(start, stop, size)
        nothing = tf.data.Dataset.from_tensors(tf.constant([], tf.string)).repeat()
        chunks = _until_error(firsts, wanted.batch(size)).concatenate(nothing)

        @_no_autograph
        def checked(first: tf.Tensor, chunk: tf.Tensor) -> tf.data.Dataset:
            end = tf.minimum(first + size, stop)
            is_whole = tf.size(chunk, tf.int64) == end - first
            is_same = tf.cond(
                is_whole & (first > start), lambda: tf.constant(True), lambda: _require_same(opened)
            )
            return tf.cond(
                is_whole & is_same,
                lambda: tf.data.Dataset.from_tensors(chunk),
                lambda: _up_to_failure(path, records, first, end),
            )

        return tf.data.Dataset.zip(firsts, chunks).flat_map(checked)

    starts = tf.constant([span.start for span in spans], tf.int64)
    stops = tf.constant([span.stop for span in spans], tf.int64)
    owners = [selection.owner(span.shard) for span in spans]
    hashes = {owner: _hash(owner.manifest_bytes()) for owner in set(owners)}
    opened = _Opened(tf.constant([o.folder for o in owners]), tf.stack([hashes[o] for o in owners]))
    return tf.data.Dataset.from_tensor_slices((paths, starts, stops, opened)).flat_map(read)


def _require_same(opened: _Opened) -> tf.Tensor:
    """Returns True, or raises."""
    manifest = tf.io.read_file(tf.strings.join([opened.folder, FILE_NAME], "/"))
    is_same = _hash(manifest) == opened.manifest_hash
    message = tf.strings.join([opened.folder, " was replaced or removed; open it again"])
    with tf.control_dependencies([tf.debugging.Assert(is_same, [message])]):
        return tf.identity(is_same)


def _hash(data: bytes | tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(data, tf.int64.max)


def _until_error(tries: tf.data.Dataset, elements: tf.data.Dataset) -> tf.data.Dataset:
    """An error uses up one of the `tries`, so a missing file is not retried forever."""
    pairs = tf.data.Dataset.zip(tries, elements).ignore_errors()
    return pairs.map(_no_autograph(lambda _, element: element))


def _up_to_failure(
    path: tf.Tensor, records: tf.data.Dataset, first: tf.Tensor, end: tf.Tensor
) -> tf.data.Dataset:
    """Yields the readable records from `first`, and then raises an error that names the next."""
    readable = _until_error(tf.data.Dataset.range(end), records)

    @_no_autograph
    def fail(counts: tf.Tensor) -> tf.Tensor:
        number = tf.strings.as_string(counts[-1])
        message = tf.strings.join([path, ", record ", number, ": it is damaged or cannot be read"])
        with tf.control_dependencies([tf.debugging.Assert(False, [message])]):
            return tf.reshape(message, [-1])

    counts = readable.enumerate(1).map(_no_autograph(lambda count, _: count))
    failure = tf.data.Dataset.range(1).concatenate(counts).batch(end + 1).map(fail)
    return readable.skip(first).batch(end - first).concatenate(failure)
