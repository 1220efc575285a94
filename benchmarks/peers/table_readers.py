"""Reads a table once, and prints the seconds. Usage: table_readers READER PATH ROWS [ARGUMENT...]

Every reader must give each row once. A way of reading that takes one row at a time reads only
`SAMPLE` rows, and its time is scaled to the whole table.
"""

import glob
import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

BATCH, SAMPLE, WIDTH = 1024, 50_000, 768


def time_batches(make: Callable[[], Iterable[Any]], rows: int) -> float:
    next(iter(make()))  # The first use loads code.
    ids = []
    started = ended = time.perf_counter()
    for batch in make():
        ids.append(np.asarray(batch["id"]))
        ended = time.perf_counter()  # Closing an iterator takes a moment that is not reading.
    if not np.array_equal(np.sort(np.concatenate(ids)), np.arange(rows)):
        raise SystemExit("The reader did not give each row once")
    return ended - started


def time_rows(make: Callable[[], Iterable[Any]], rows: int) -> float:
    next(iter(make()))
    count, started = min(rows, SAMPLE), time.perf_counter()
    ids = {int(row["id"]) for row in itertools.islice(make(), count)}
    seconds = time.perf_counter() - started
    if len(ids) != count:
        raise SystemExit("The reader did not give each row once")
    return seconds * rows / count


def time_random_access(table: Any, rows: int) -> float:
    numbers = random.Random(0).sample(range(rows), min(rows, SAMPLE))
    return time_rows(lambda: map(table.__getitem__, numbers), rows)


def ours(path: str, rows: int, way: str) -> float:
    import shardwright

    if way == "random":
        return time_random_access(shardwright.open(path), rows)
    if way == "loop":
        return time_rows(lambda: shardwright.open(path), rows)
    if way == "to_torch":
        return time_rows(lambda: shardwright.open(path).to_torch(), rows)
    if way == "to_tf":
        return time_batches(lambda: shardwright.open(path).to_tf(batch_size=BATCH), rows)
    shuffle = way == "shuffled"
    return time_batches(lambda: shardwright.open(path).batches(BATCH, shuffle=shuffle), rows)


def hugging_face(parquet: str, rows: int, way: str, cache: str) -> float:
    """It reads its memory-mapped cache, which is made first, and checks no checksum."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    table = datasets.Dataset.from_parquet(parquet, cache_dir=cache)
    if way == "random":
        return time_random_access(table, rows)
    if way == "loop":
        streamed = table.to_iterable_dataset()  # It is faster than a loop over the table.
        return time_rows(lambda: streamed, rows)
    if way == "shuffled":
        rows = min(rows, SAMPLE * 4)
        sample = table.select(range(rows)).shuffle(seed=0, keep_in_memory=True)
        seconds = time_batches(lambda: sample.with_format("numpy").iter(BATCH), rows)
        return seconds * len(table) / rows
    return time_batches(lambda: table.with_format("numpy").iter(BATCH), rows)


def parse_example(dataset: str, rows: int) -> float:
    """This is the tf.data pipeline that one would write by hand."""
    import tensorflow as tf

    number, text = tf.io.FixedLenFeature([], tf.int64), tf.io.FixedLenFeature([], tf.string)
    features = {"id": number, "embedding": tf.io.FixedLenFeature([WIDTH], tf.float32)}
    if "embeddings" not in dataset:
        features = dict.fromkeys(("id", "user", "count", "count_is_null", "paid"), number)
        features |= dict.fromkeys(("price", "weight", "city", "note"), text)

    def parse(records: Any) -> dict[str, Any]:
        batch = tf.io.parse_example(records, features)
        for name in features.keys() & {"price", "weight"}:
            batch[name] = tf.reshape(tf.io.decode_raw(batch[name], tf.float64), [-1])
        return batch

    paths = sorted(glob.glob(f"{dataset}/*.tfrecord-*"))
    records = tf.data.TFRecordDataset(paths, buffer_size=1 << 20).batch(BATCH)
    batches = records.map(parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    return time_batches(lambda: batches, rows)


def avro_into_tf(dataset: str, rows: int) -> float:
    import tensorflow as tf

    import shardwright

    features = None
    if "embeddings" in dataset:
        features = {
            "id": tf.io.FixedLenFeature([], tf.int64),
            "embedding[*]": tf.io.FixedLenFeature([WIDTH], tf.float32),
        }
    batches = shardwright.make_avro_record_dataset(
        dataset, features, BATCH, num_epochs=1, shuffle=False
    )
    return time_batches(lambda: batches, rows)


if __name__ == "__main__":
    reader, where, count, *arguments = sys.argv[1:]
    print(globals()[reader](where, int(count), *arguments))
