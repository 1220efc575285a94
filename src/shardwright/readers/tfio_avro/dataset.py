"""`make_avro_record_dataset`, with the arguments of TensorFlow I/O's."""

import itertools
import json
import operator
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa
import tensorflow as tf

from shardwright.errors import UsageError
from shardwright.formats.avro import types
from shardwright.readers.tfio_avro import files, ordering, reader, tensors
from shardwright.readers.tfio_avro.features import Feature, derive
from shardwright.util import concurrency

# A larger buffer is faster, but its size also decides the order that a seed gives.
_READER_BUFFER_BYTES, _SHUFFLED_READER_BUFFER_BYTES = 4 << 20, 1 << 20
_SHUFFLE_BUFFER_RECORDS = 10_000


@tf.autograph.experimental.do_not_convert
def make_avro_record_dataset(
    file_pattern: files.Patterns,
    features: Mapping[str, Feature] | None = None,
    batch_size: int | None = None,
    reader_schema: str | bytes | Mapping[str, Any] | None = None,
    reader_buffer_size: int | None = None,
    num_epochs: int | None = None,
    shuffle: bool = True,
    shuffle_buffer_size: int | None = None,
    shuffle_seed: int | None = None,
    prefetch_buffer_size: int | None = tf.data.AUTOTUNE,
    num_parallel_reads: int | None = None,
    drop_final_batch: bool = False,
) -> tf.data.Dataset:
    """Reads Avro files as batches, each a dict with a tensor for each feature.

    Args:
      file_pattern: a path, a glob, the version folder of an Avro dataset, or a list of them.
      features: keys to `tf.io.FixedLenFeature`, `VarLenFeatureWithRank` or `tf.io.SparseFeature`.
        By default one for each leaf of the schema.
      batch_size: records in a batch. Required.
      reader_schema: the schema to read every file as, in JSON. By default the first file's.
      reader_buffer_size: the bytes to decode at a time; by default 4 MB, or 1 MB with `shuffle`.
      num_epochs: by default the dataset repeats forever, in whole batches.
      shuffle: shuffles the files and the records, differently for each epoch and each iteration.
      shuffle_buffer_size: in records; by default 10,000.
      shuffle_seed: fixes the orders, as `tf.random.set_seed` also does.
      prefetch_buffer_size: in batches; 0 turns prefetching off.
      num_parallel_reads: how many files to read at once, and records to take of each in turn.
      drop_final_batch: drops a last batch that is short.
    """
    size = _count("batch_size", batch_size, 1)
    default_run_size = _SHUFFLED_READER_BUFFER_BYTES if shuffle else _READER_BUFFER_BYTES
    run_size = _count("reader_buffer_size", reader_buffer_size or default_run_size, 1)
    if shuffle_buffer_size is None:
        shuffle_buffer_size = _SHUFFLE_BUFFER_RECORDS
    pool_size = _count("shuffle_buffer_size", shuffle_buffer_size, 1) if shuffle else 0
    epochs = None if num_epochs in (None, -1) else _count("num_epochs", num_epochs, 0)
    if num_parallel_reads == tf.data.AUTOTUNE:
        num_parallel_reads = concurrency.core_count()
    width = 1 if num_parallel_reads is None else _count("num_parallel_reads", num_parallel_reads, 1)
    if prefetch_buffer_size not in (None, tf.data.AUTOTUNE):
        _count("prefetch_buffer_size", prefetch_buffer_size, 0)
    drop_remainder = drop_final_batch or num_epochs is None

    found = files.find(file_pattern)
    root = _parse(reader_schema) if reader_schema not in (None, "") else reader.schema_of(found[0])
    features = derive(root) if features is None else features
    if not (
        isinstance(features, Mapping) and features and all(isinstance(k, str) for k in features)
    ):
        raise UsageError(f"features must map at least one key to a feature; got {features!r}")
    source = reader.FeatureReader(root, features)
    source.check(found[0])
    seeds = _seeds(shuffle_seed) if shuffle else []
    iterations = itertools.count()

    def epoch(random: np.random.Generator) -> ordering.Tables:
        order = random.permutation(len(found)) if shuffle else range(len(found))
        tables = ordering.interleaved((source.tables(found[n], run_size) for n in order), width)
        return ordering.shuffled(tables, pool_size, random) if shuffle else tables

    def all_epochs() -> ordering.Tables:
        random = np.random.default_rng([*seeds, next(iterations)])
        for _ in itertools.count() if epochs is None else range(epochs):
            count = 0
            for table in epoch(random):
                count += len(table)
                yield table
            if not count:
                return

    def groups() -> Iterator[tuple[pa.Table, int]]:
        return ordering.batched(all_epochs(), size, drop_remainder)

    prefetch = prefetch_buffer_size != 0
    batches = tensors.dataset(groups, source.columns, size, drop_remainder, prefetch)
    return batches.prefetch(prefetch_buffer_size) if prefetch else batches


def _count(name: str, value: Any, minimum: int) -> int:
    try:
        number = operator.index(value)
    except TypeError as error:
        raise UsageError(f"{name} must be a whole number; got {value!r}") from error
    if number < minimum:
        raise UsageError(f"{name} must be at least {minimum}; got {number}")
    return number


def _parse(schema: Any) -> types.Type:
    try:
        return types.parse(json.loads(schema) if isinstance(schema, str | bytes) else schema)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"reader_schema must be an Avro schema in JSON: {error}") from error


def _seeds(seed: int | None) -> list[int]:
    """Combines the argument with TensorFlow's global seed. If neither is set, it is random."""
    if not isinstance(seed, SupportsIndex | None):
        raise UsageError(f"shuffle_seed must be a whole number; got {seed!r}")
    with tf.init_scope():
        pair = tf.compat.v1.random.get_seed(seed)
    if pair[0] is None:
        return np.random.SeedSequence().generate_state(2).tolist()
    return [int(each) for each in pair]
