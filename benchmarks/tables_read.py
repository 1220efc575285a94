"""Reads a table of 8 columns and one of embeddings, beside Hugging Face Datasets and TensorFlow."""

import argparse
import pathlib
import statistics
import sys
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import shardwright
from benchmarks import measure, workloads
from benchmarks.peers import table_readers

BATCH, WIDTH, PEER_SECONDS = 1024, 768, 3
FORMATS = {"TFRecord": "tfrecord", "Avro": "avro"}
COLUMNS, EMBEDDINGS = "8 columns", "Embeddings"
IN_ORDER, SHUFFLED = "Hugging Face Datasets, in order", "Hugging Face Datasets, shuffled"
PARSER, AVRO_READER = "Hand-written `parse_example`", "`make_avro_record_dataset`"

Measurement = Callable[[], float]


def make_table(workload: str, rows: int) -> pa.Table:
    random = np.random.default_rng(0)
    if workload == EMBEDDINGS:
        vectors = pa.FixedSizeListArray.from_arrays(random.random(rows * WIDTH, np.float32), WIDTH)
        return pa.table({"id": np.arange(rows), "embedding": vectors})
    cities = np.array(["Paris", "São Paulo", "Lagos", "Osaka", "Washington, D.C."])
    counts = random.integers(0, 100, rows)
    return pa.table(
        {
            "id": np.arange(rows),
            "user": random.integers(0, 2**40, rows),
            "price": random.random(rows) * 1000,
            "weight": random.normal(70, 10, rows).round(2),
            "count": pa.array(counts, mask=counts < 5),
            "city": cities[random.integers(0, len(cities), rows)],
            "paid": random.random(rows) < 0.5,
            "note": np.char.add("order ", random.integers(0, 10**9, rows).astype(str)),
        }
    )


def prepare(workload: str, rows: int, folder: pathlib.Path) -> None:
    """Writes the table as Parquet and builds it in each format, unless that has been done."""
    if (folder / "table/avro/1.0.0").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(make_table(workload, rows), folder / "rows.parquet", row_group_size=10_000)
    for name in FORMATS.values():
        flags = ["--data-dir", folder, "--format", name, "--no-throughput"]
        measure.run([*measure.BUILD[:2], "table", folder / "rows.parquet", *flags])


def hand_written(workload: str, dataset: pathlib.Path) -> tf.data.Dataset:
    number, text = tf.io.FixedLenFeature([], tf.int64), tf.io.FixedLenFeature([], tf.string)
    features = {"id": number, "embedding": tf.io.FixedLenFeature([WIDTH], tf.float32)}
    if workload == COLUMNS:
        features = dict.fromkeys(("id", "user", "count", "count_is_null", "paid"), number)
        features |= dict.fromkeys(("price", "weight", "city", "note"), text)

    def parse(records: tf.Tensor) -> dict[str, tf.Tensor]:
        batch = tf.io.parse_example(records, features)
        for name in features.keys() & {"price", "weight"}:
            batch[name] = tf.reshape(tf.io.decode_raw(batch[name], tf.float64), [-1])
        return batch

    paths = sorted(map(str, dataset.glob("*.tfrecord-*")))
    records = tf.data.TFRecordDataset(paths, buffer_size=1 << 20).batch(BATCH)
    return records.map(parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


def avro_reader(workload: str, dataset: pathlib.Path) -> tf.data.Dataset:
    number = tf.io.FixedLenFeature([], tf.int64)
    vector = {"id": number, "embedding[*]": tf.io.FixedLenFeature([WIDTH], tf.float32)}
    features = vector if workload == EMBEDDINGS else None
    return shardwright.make_avro_record_dataset(
        dataset, features, BATCH, num_epochs=1, shuffle=False
    )


def contenders(
    workload: str, rows: int, folder: pathlib.Path, peer_python: str
) -> dict[str, Measurement]:
    paths = {title: folder / f"table/{name}/1.0.0" for title, name in FORMATS.items()}

    def in_a_process(*command: object) -> Measurement:
        return lambda: float(measure.output_of(*command))

    def in_tensorflow(make: Callable[..., tf.data.Dataset], *arguments: object) -> Measurement:
        next(iter(make(*arguments)))  # The first use loads code.
        return lambda: table_readers.epoch_rate(make(*arguments), rows)

    def to_tf(path: pathlib.Path) -> tf.data.Dataset:
        return shardwright.open(path).to_tf(batch_size=BATCH)

    script, found = table_readers.__file__, {}
    hugging_face = ["env", "HF_HUB_OFFLINE=1", peer_python, "-P", script, "hugging-face"]
    for order, shuffle in {"in order": False, "shuffled": True}.items():
        for title, path in paths.items():
            command = [sys.executable, "-P", script, "batches", path, BATCH, shuffle]
            found[f"`batches()`, {title}, {order}"] = in_a_process(*command)
        arguments = [folder / "rows.parquet", folder / "cache", BATCH, shuffle, PEER_SECONDS]
        found[SHUFFLED if shuffle else IN_ORDER] = in_a_process(*hugging_face, *arguments)
    random_access = [script, "random-access", paths["Avro"], PEER_SECONDS]
    return {
        **found,
        **{f"`to_tf()`, {title}": in_tensorflow(to_tf, path) for title, path in paths.items()},
        AVRO_READER: in_tensorflow(avro_reader, workload, paths["Avro"]),
        PARSER: in_tensorflow(hand_written, workload, paths["TFRecord"]),
        "Random access, Avro": in_a_process(sys.executable, "-P", *random_access),
    }


def print_targets(workload: str, rates: dict[str, list[float]]) -> None:
    peer = IN_ORDER if workload == COLUMNS else SHUFFLED
    targets = [(f"`batches()`, {title}, shuffled", peer, 2.0) for title in FORMATS]
    targets += [(f"`to_tf()`, {title}", PARSER, 0.9) for title in FORMATS]
    targets.append((AVRO_READER, PARSER, 1.0))
    for ours, theirs, least in targets:
        ratio = statistics.median(rates[ours]) / statistics.median(rates[theirs])
        claim = f"{workload}: {ours} at least {least:g}x {theirs}"
        measure.print_target(claim, ratio, ratio >= least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="a Python that has `datasets`")
    parser.add_argument("--rows", type=int, default=1_000_000, help="embeddings are a tenth")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--work", type=pathlib.Path, default=pathlib.Path("benchmarks/work"))
    options = parser.parse_args()
    work = options.work.resolve() / "tables-read"
    results: dict[str, dict[str, list[float]]] = {}
    for workload, rows in {COLUMNS: options.rows, EMBEDDINGS: options.rows // 10}.items():
        folder = work / f"{workload.split()[-1].lower()}-{rows}"
        prepare(workload, rows, folder)
        workloads.warm(folder)
        measurements = contenders(workload, rows, folder, options.peer_python)
        measure.wait_until_idle()
        rates = results[workload] = {name: [] for name in measurements}
        for _ in range(options.runs):
            for name, measurement in measurements.items():
                rates[name].append(measurement())
    print(f"| Rows/s | {' | '.join(results)} |\n|---|---|---|")
    for name in results[COLUMNS]:
        cells = (measure.median_and_range(rates[name], 0) for rates in results.values())
        print(f"| {name} | {' | '.join(cells)} |")
    for workload, rates in results.items():
        print_targets(workload, rates)


if __name__ == "__main__":
    main()
