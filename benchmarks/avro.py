"""Avro into tf.data: rows of 6 small fields in batches of 1,024, against fastavro and TFRecord."""

import argparse
import itertools
import operator
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import fastavro
import numpy as np
import tensorflow as tf

from benchmarks import measure
from shardwright.readers.tfio_avro.dataset import make_avro_record_dataset

BATCH = 1024
FILES = 4
TYPES = {
    "id": ("long", tf.int64),
    "label": ("long", tf.int64),
    "age": ("long", tf.int64),
    "score": ("float", tf.float32),
    "weight": ("float", tf.float32),
    "name": ("string", tf.string),
}
SCHEMA = {
    "type": "record",
    "name": "Row",
    "fields": [{"name": name, "type": kind} for name, (kind, _) in TYPES.items()],
}
FEATURES = {name: tf.io.FixedLenFeature([], dtype) for name, (_, dtype) in TYPES.items()}
OURS, FASTAVRO, PARSE_EXAMPLE = "Shardwright", "fastavro in batches", "Batched parse_example"

Columns = dict[str, np.ndarray]


def make_columns(rows: int) -> Columns:
    random = np.random.default_rng(0)
    return {
        "id": np.arange(rows),
        "label": random.integers(0, 1000, rows),
        "age": random.integers(0, 100, rows),
        "score": random.random(rows, np.float32),
        "weight": random.random(rows, np.float32),
        "name": np.array([f"user-{n}" for n in random.integers(0, 10**7, rows).tolist()], object),
    }


def write(columns: Columns, folder: pathlib.Path) -> None:
    """Writes the same rows as Avro and as TFRecord, both uncompressed."""
    example = tf.train.Example()
    feature = example.features.feature
    lists = {"long": "int64_list", "float": "float_list", "string": "bytes_list"}
    slots = {name: getattr(feature[name], lists[kind]).value for name, (kind, _) in TYPES.items()}
    for number, part in enumerate(np.array_split(columns["id"], FILES)):
        values = zip(*(column[part].tolist() for column in columns.values()), strict=True)
        rows = [dict(zip(columns, row, strict=True)) for row in values]
        with open(folder / f"{number}.avro", "wb") as file:
            fastavro.writer(file, SCHEMA, rows)
        with tf.io.TFRecordWriter(str(folder / f"{number}.tfrecord")) as writer:
            for row in rows:
                for name, value in row.items():
                    slots[name][:] = [value.encode() if name == "name" else value]
                writer.write(example.SerializeToString())


def ours(folder: pathlib.Path, shuffle: bool = False) -> tf.data.Dataset:
    return make_avro_record_dataset(
        folder / "*.avro", FEATURES, BATCH, SCHEMA, num_epochs=1, shuffle=shuffle
    )


def with_fastavro(folder: pathlib.Path) -> tf.data.Dataset:
    def rows() -> Iterator[Any]:
        for path in sorted(folder.glob("*.avro")):
            with open(path, "rb") as file:
                yield from fastavro.reader(file)

    def batches() -> Iterator[dict[str, Any]]:
        tuples = map(operator.itemgetter(*TYPES), rows())
        while batch := list(itertools.islice(tuples, BATCH)):
            pairs = zip(TYPES.items(), zip(*batch, strict=True), strict=True)
            yield {name: np.array(each, dtype.as_numpy_dtype) for (name, (_, dtype)), each in pairs}

    signature = {name: tf.TensorSpec([None], dtype) for name, (_, dtype) in TYPES.items()}
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    return dataset.prefetch(tf.data.AUTOTUNE)


def with_parse_example(folder: pathlib.Path, interleave: bool) -> tf.data.Dataset:
    def batches(paths: Any) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(paths, buffer_size=1 << 20).batch(BATCH)

    paths = sorted(map(str, folder.glob("*.tfrecord")))
    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    files = tf.data.Dataset.from_tensor_slices(paths)
    records = files.interleave(batches, **parallel) if interleave else batches(paths)
    parsed = records.map(lambda batch: tf.io.parse_example(batch, FEATURES), **parallel)
    return parsed.prefetch(tf.data.AUTOTUNE)


def checksum(columns: Columns) -> list[int]:
    """The checksum ignores the order of rows, but changes if a value moves to another row."""
    weights = columns["id"].astype(np.uint64) + 1
    sums = [len(weights)]
    for name, (_, dtype) in TYPES.items():
        values = columns[name]
        if dtype == tf.string:
            values = tf.strings.to_hash_bucket_fast(values, 1 << 62).numpy()
        sums.append(int((values.view(f"u{values.itemsize}") * weights).sum()))
    return sums


def timed(make: Callable[[], tf.data.Dataset], expected: list[int]) -> tuple[float, float]:
    """Returns the rows per second of wall time, up to the last batch, and of CPU time."""
    batches = []
    cpu_started = time.process_time()
    started = ended = time.perf_counter()
    for batch in make():
        batches.append(batch)
        ended = time.perf_counter()  # Closing an iterator takes a moment that is not reading.
    cpu_seconds = time.process_time() - cpu_started
    found = checksum({name: np.concatenate([b[name].numpy() for b in batches]) for name in TYPES})
    if found != expected:
        raise SystemExit(f"The rows are wrong: their checksum is {found}, not {expected}")
    return expected[0] / (ended - started), expected[0] / cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    columns = make_columns(options.rows)
    expected = checksum(columns)
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        write(columns, folder)
        variants = {
            OURS: lambda: ours(folder),
            f"{OURS}, shuffled": lambda: ours(folder, shuffle=True),
            FASTAVRO: lambda: with_fastavro(folder),
            PARSE_EXAMPLE: lambda: with_parse_example(folder, interleave=False),
            f"{PARSE_EXAMPLE}, files in parallel": lambda: with_parse_example(folder, True),
        }
        for make in variants.values():  # The first use of each loads code.
            next(iter(make()))
        runs: dict[str, list[tuple[float, float]]] = {name: [] for name in variants}
        for _ in range(options.rounds):
            for name, make in variants.items():
                runs[name].append(timed(make, expected))
    print("| Variant | Rows/s | Rows a CPU second |\n|---|---|---|")
    medians = {}
    for name, each in runs.items():
        rates, cpu_rates = zip(*each, strict=True)
        medians[name] = statistics.median(rates)
        cells = (measure.median_and_range(values, 0) for values in (rates, cpu_rates))
        print(f"| {name} | {' | '.join(cells)} |")
    for peer, target in ((FASTAVRO, 5), (PARSE_EXAMPLE, 2)):
        ratio = medians[OURS] / max(rate for name, rate in medians.items() if name.startswith(peer))
        measure.print_target(f"at least {target}x {peer}", ratio, ratio >= target)


if __name__ == "__main__":
    main()
