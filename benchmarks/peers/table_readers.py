"""Runs one reader of `benchmarks.tables_read` without TensorFlow, and prints its rows a second.

table_readers.py batches DATASET BATCH SHUFFLE
table_readers.py hugging-face PARQUET CACHE BATCH SHUFFLE SECONDS
table_readers.py random-access DATASET SECONDS
"""

import random
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np


def rate(counts: Iterable[int], seconds: str) -> float:
    """A slow reader is stopped after `seconds`, since its rate is steady."""
    rows, started = 0, time.perf_counter()
    for count in counts:
        rows += count
        if time.perf_counter() - started > float(seconds):
            break
    return rows / (time.perf_counter() - started)


def epoch_rate(batches: Iterable[Any], rows: int) -> float:
    """Times one epoch from its first request, and checks that it has each row once."""
    ids = []
    started = ended = time.perf_counter()
    for batch in batches:
        ids.append(np.asarray(batch["id"]))
        ended = time.perf_counter()  # Closing an iterator takes a moment that is not reading.
    if not np.array_equal(np.sort(np.concatenate(ids)), np.arange(rows)):
        raise SystemExit(f"{batches} did not give each row once")
    return rows / (ended - started)


def our_batches(path: str, batch: str, shuffle: str) -> float:
    import shardwright

    def epoch() -> float:
        with shardwright.open(path) as dataset:
            return epoch_rate(dataset.batches(int(batch), shuffle=shuffle == "True"), len(dataset))

    epoch()  # This loads the code.
    return epoch()


def hugging_face(parquet: str, cache: str, batch: str, shuffle: str, seconds: str) -> float:
    import datasets

    table = datasets.Dataset.from_parquet(parquet, cache_dir=cache).with_format("numpy")
    rate((len(each["id"]) for each in table.iter(int(batch))), seconds)  # This maps its pages.
    if shuffle == "True":
        table = table.shuffle(seed=0, keep_in_memory=True)
    return rate((len(each["id"]) for each in table.iter(int(batch))), seconds)


def random_access(path: str, seconds: str) -> float:
    import shardwright

    dataset = shardwright.open(path)
    numbers = random.Random(0).choices(range(len(dataset)), k=100_000)

    def read(number: int) -> int:
        if dataset[number]["id"] != number:
            raise SystemExit(f"Row {number} of {path} is wrong")
        return 1

    rate(map(read, numbers[-100:]), seconds)  # This opens the shards.
    return rate(map(read, numbers), seconds)


if __name__ == "__main__":
    readers: Any = {
        "batches": our_batches,
        "hugging-face": hugging_face,
        "random-access": random_access,
    }
    print(readers[sys.argv[1]](*sys.argv[2:]))
