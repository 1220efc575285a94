"""Runs one reader of `benchmarks.tables_read` in another environment, and prints its rows a second.

table_readers.py hugging-face PARQUET CACHE BATCH SHUFFLE SECONDS
table_readers.py random-access DATASET SECONDS
"""

import random
import sys
import time
from collections.abc import Iterable


def rate(counts: Iterable[int], seconds: str) -> float:
    """A slow reader is stopped after `seconds`, since its rate is steady."""
    rows, started = 0, time.perf_counter()
    for count in counts:
        rows += count
        if time.perf_counter() - started > float(seconds):
            break
    return rows / (time.perf_counter() - started)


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
    name, *arguments = sys.argv[1:]
    print(hugging_face(*arguments) if name == "hugging-face" else random_access(*arguments))
