"""Counts the bytes and the requests of a build, a rerun and an epoch, on an emulated GCS.

The launcher takes the runner for a cluster, and so leaves the payload to its worker processes.
"""

import argparse
import functools
import gzip
import json
import logging
import multiprocessing
import os
import pathlib
import random
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

import shardwright
from benchmarks import measure
from shardwright.builders.image_folder import ImageFolder
from shardwright.builders.table import Table
from shardwright.engine import from_source  # noqa: F401  Each phase would otherwise import Beam again.
from tests.support import samples
from tests.support.cloud.cluster import FLAGS, Cluster
from tests.support.cloud.gcs import Gcs

TABLES = ("parquet", "large.parquet", "hashed.parquet", "jsonl", "jsonl.gz")
KINDS = ("loose", "tar", "tar.gz", "zip", *TABLES)
PHASES = ("Build", "Rerun", "Rerun elsewhere", "Epoch")
SOURCE, OUT = "gs://bucket/in", "gs://bucket/out"
FILES = 4  # For every kind but the loose files and the one tar.gz.
SHARDS = 8
ROWS_PER_IMAGE = 50


class Traffic(NamedTuple):
    downloaded: int
    requests: int
    by_launcher: int


class Share(NamedTuple):
    """The bytes are multiples of what the phase reads: the source or, for an epoch, the dataset."""

    downloaded: float
    requests: int
    by_launcher: float


class CountingGcs(Gcs):
    """Its count of bytes can be read in a forked process."""

    count = multiprocessing.Value("q")
    downloaded = property(
        lambda self: self.count.value, lambda self, n: setattr(self.count, "value", n)
    )


@functools.cache
def images(count: int) -> list[dict[str, bytes]]:
    """Returns the files of each example."""
    photos = [samples.encoded(samples.picture(n, (500, 375), 20), quality=90) for n in range(8)]
    return [{f"{n:06}.jpg": photos[n % 8], f"{n:06}.json": b'{"n": %d}' % n} for n in range(count)]


def write_source(kind: str, count: int, folder: pathlib.Path) -> None:
    parts = 1 if kind in ("loose", "tar.gz") else FILES
    for part in range(parts):
        path = folder / f"part-{part}.{kind}"
        if kind in TABLES:
            numbers = range(part, count * ROWS_PER_IMAGE, parts)
            rows = [{"n": n, "text": random.Random(n).randbytes(1000).hex()} for n in numbers]
            if kind.endswith("parquet"):
                group = None if kind == "large.parquet" else 500
                pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=group)
            else:
                text = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
                path.write_bytes(text if kind == "jsonl" else gzip.compress(text, 1))
            continue
        files = {name: data for each in images(count)[part::parts] for name, data in each.items()}
        if kind == "loose":
            samples.write_files(folder, files)
        else:
            samples.archive(path, files)


def count_traffic(gcs: Any, phase: Callable[[], int]) -> Traffic:
    """Runs `phase` in a new process, so that it has no cache in memory from an earlier one.

    `phase` returns the bytes that were downloaded while its jobs ran.
    """
    gcs.log.clear()
    gcs.downloaded, in_jobs = 0, multiprocessing.Value("q")
    context = multiprocessing.get_context("fork")
    process = context.Process(target=lambda: setattr(in_jobs, "value", phase()))
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"A phase ended with {process.exitcode}")
    return Traffic(gcs.downloaded, len(gcs.log), gcs.downloaded - in_jobs.value)


def run(kind: str, count: int, workers: int, phases: Sequence[str]) -> dict[str, Share]:
    builder = Table if kind in TABLES else ImageFolder
    flags = ["--direct_running_mode=multi_processing", f"--direct_num_workers={workers}", *FLAGS]

    def build() -> int:
        cluster = Cluster(gcs)
        fractions = "train=0.8,validation=0.1,test=0.1" if kind == "hashed.parquet" else None
        built = builder(data_dir=OUT, num_shards=SHARDS, split_fractions=fractions)
        built.build(SOURCE, beam_runner=cluster, beam_options=flags, progress=False)
        return cluster.downloaded

    def rerun_elsewhere() -> int:
        os.environ["XDG_CACHE_HOME"] += "-other"
        return build()

    def epoch() -> int:
        dataset = shardwright.open(f"{OUT}/{builder.name}/tfrecord/1.0.0", "all")
        is_table = builder is Table
        batches = dataset.batches(256) if is_table else shardwright.ImageLoader(dataset, size=32)
        for _ in batches:
            pass
        return 0

    with CountingGcs() as gcs, tempfile.TemporaryDirectory() as folder:
        gcs.block_on_close = False
        threading.Thread(target=gcs.serve_forever, daemon=True).start()
        os.environ.update(
            STORAGE_EMULATOR_HOST=gcs.url, NO_GCE_CHECK="true", XDG_CACHE_HOME=f"{folder}/cache"
        )
        write_source(kind, count, pathlib.Path(folder))
        gcs.put_folder(folder, "in")
        # The emulator would copy a whole object for each range of it.
        held, read = (
            {f"in/{n}": data for n, data in gcs.contents("in").items()},
            gcs.storage.get_file,
        )
        gcs.storage.get_file = lambda *at, **how: held.get(at[1]) or read(*at, **how)
        functions = dict(zip(PHASES, (build, build, rerun_elsewhere, epoch), strict=True))
        found = {}
        for name in phases:
            downloaded, requests, by_launcher = count_traffic(gcs, functions[name])
            size = sum(map(len, gcs.contents("out" if name == "Epoch" else "in").values()))
            found[name] = Share(downloaded / size, requests, by_launcher / size)
        gcs.shutdown()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=500, help="a table has 50 rows for each")
    parser.add_argument("--workers", type=int, default=4, help="the processes of a second build")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    logging.disable(logging.ERROR)  # The emulator and Beam's workers log what is routine.
    targets = []
    columns = ["Source", *PHASES, f"Build on {options.workers}", "Launcher"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for kind in options.kinds:
        found = run(kind, options.images, 2, PHASES)
        wider = run(kind, options.images, options.workers, ["Build"])["Build"]
        own = max(found[phase].by_launcher for phase in PHASES[:-1])
        cells = (f"{each.downloaded:.2f}, {each.requests:,}" for each in (*found.values(), wider))
        print(f"| {kind} | {' | '.join(cells)} | {own:.2%} |", flush=True)
        build, is_one_file = found["Build"].downloaded, kind == "tar.gz"
        targets += [
            (f"{kind}: the launcher's share, in percent", 100 * own, 1),
            (f"{kind}: a build's multiple of its source", build, 4 if is_one_file else 2.5),
            (f"{kind}: an epoch's multiple of the dataset", found["Epoch"].downloaded, 1.1),
            *[(f"{kind}: growth with the workers", wider.downloaded / build, 1.05)]
            * (not is_one_file),
        ]
    for claim, value, limit in targets:
        measure.print_target(f"{claim}, at most {limit:g}", value, value <= limit)


if __name__ == "__main__":
    main()
