"""Counts the bytes and the requests of a build, a rerun and an epoch, on an emulated GCS."""

import argparse
import functools
import json
import multiprocessing
import os
import pathlib
import random
import tempfile
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

import shardwright
from benchmarks import measure
from shardwright import launcher  # noqa: F401  Each phase would otherwise import Beam again.
from shardwright.builders.image_folder import ImageFolder
from shardwright.builders.table import Table
from tests.support import samples
from tests.support.cloud.gcs import Gcs

KINDS = ("loose", "tar", "tar.gz", "zip", "parquet", "jsonl")
SOURCE, OUT = "gs://bucket/in", "gs://bucket/out"
FILES = 4  # For every kind but the loose files and the one tar.gz.
SHARDS = 8
ROWS_PER_IMAGE = 50


class Traffic(NamedTuple):
    downloaded: int
    requests: int


@functools.cache
def images(count: int) -> list[dict[str, bytes]]:
    """Returns the files of each example."""
    photos = [samples.encoded(samples.picture(n, (500, 375), 20), quality=90) for n in range(8)]
    return [{f"{n:06}.jpg": photos[n % 8], f"{n:06}.json": b'{"n": %d}' % n} for n in range(count)]


def write_source(kind: str, count: int, folder: pathlib.Path) -> None:
    parts = 1 if kind in ("loose", "tar.gz") else FILES
    for part in range(parts):
        path = folder / f"part-{part}.{kind}"
        if kind in ("parquet", "jsonl"):
            numbers = range(part, count * ROWS_PER_IMAGE, parts)
            rows = [{"n": n, "text": random.Random(n).randbytes(1000).hex()} for n in numbers]
            if kind == "parquet":
                pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=500)
            else:
                path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            continue
        files = {name: data for each in images(count)[part::parts] for name, data in each.items()}
        if kind == "loose":
            samples.write_files(folder, files)
        else:
            samples.archive(path, files)


def count_traffic(gcs: Any, phase: Callable[[], object]) -> Traffic:
    """Runs `phase` in a new process, so that it has no cache from an earlier one."""
    gcs.log.clear()
    gcs.downloaded = 0
    process = multiprocessing.get_context("fork").Process(target=phase)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"A phase ended with {process.exitcode}")
    return Traffic(gcs.downloaded, len(gcs.log))


def run(kind: str, count: int, workers: int) -> dict[str, tuple[float, int]]:
    """Returns the bytes of each phase, as a multiple of what it reads, and its requests."""
    builder = Table if kind in ("parquet", "jsonl") else ImageFolder
    flags = ["--direct_running_mode=multi_processing", f"--direct_num_workers={workers}"]

    def build(**options: Any) -> None:
        builder(data_dir=OUT, num_shards=SHARDS).build(SOURCE, beam_options=flags, **options)

    def epoch() -> None:
        dataset = shardwright.open(f"{OUT}/{builder.name}/tfrecord/1.0.0")
        is_table = builder is Table
        batches = dataset.batches(256) if is_table else shardwright.ImageLoader(dataset, size=32)
        for _ in batches:
            pass

    with Gcs() as gcs, tempfile.TemporaryDirectory() as folder:
        gcs.block_on_close = False
        threading.Thread(target=gcs.serve_forever, daemon=True).start()
        os.environ.update(STORAGE_EMULATOR_HOST=gcs.url, NO_GCE_CHECK="true")
        write_source(kind, count, pathlib.Path(folder))
        gcs.put_folder(folder, "in")
        # The emulator would copy a whole object for each range of it.
        held, read = (
            {f"in/{n}": data for n, data in gcs.contents("in").items()},
            gcs.storage.get_file,
        )
        gcs.storage.get_file = lambda *at, **how: held.get(at[1]) or read(*at, **how)
        phases = {"plan": lambda: build(dry_run=True), "build": build, "rerun": build}
        found = {}
        for name, phase in {**phases, "epoch": epoch}.items():
            downloaded, requests = count_traffic(gcs, phase)
            size = sum(map(len, gcs.contents("out" if name == "epoch" else "in").values()))
            found[name] = downloaded / size, requests
        gcs.shutdown()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=500, help="a table has 50 rows for each")
    parser.add_argument("--workers", type=int, default=2, help="the number of worker processes")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--runs", type=int, default=1, help="the largest counts are reported")
    options = parser.parse_args()
    worst = {}
    print("| Source | Plan | Build | Rerun | Epoch |\n|---|---|---|---|---|", flush=True)
    for kind in options.kinds:
        runs = [run(kind, options.images, options.workers) for _ in range(options.runs)]
        worst[kind] = {phase: max(each[phase] for each in runs) for phase in runs[0]}
        cells = (f"{share:.2f}, {requests:,}" for share, requests in worst[kind].values())
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)
    for kind, found in worst.items():
        limits = {"plan": 0.01, "build": 4 if kind == "tar.gz" else 2.5, "epoch": 1.1}
        for phase, limit in limits.items():
            share = found[phase][0]
            claim = f"{kind}: the {phase} downloads at most {limit:g} times its input"
            measure.print_target(claim, share, share <= limit)


if __name__ == "__main__":
    main()
