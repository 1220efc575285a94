"""Compares our gzip seeking and our GCS downloads with the libraries that could replace them.

Each contender does what a build does, and must return the right bytes. The table gives CPU time
beside wall time, since a build has other work for its cores. A build must also reject a damaged
gzip file. A library that accepts one is timed again with a check by the standard library, and only
that run counts.
"""

import argparse
import contextlib
import functools
import gzip
import os
import pathlib
import random
import statistics
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import google.cloud.storage
import indexed_gzip
import rapidgzip
import requests

from benchmarks import measure, workloads
from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.storage import archives
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.util import concurrency

PHOTOS = 1000
TEXT_BLOCKS = 100
GZIP_THREADS = 2
GCS_THREADS = 32
UNSAFE = "accepts"

# A reader takes a task, such as a byte range or an object's name, and returns its bytes.
Reader = Callable[[Any], bytes]
Contender = Callable[[], contextlib.AbstractContextManager[Reader]]


@contextlib.contextmanager
def our_gzip(path: pathlib.Path) -> Iterator[Reader]:
    whole = archives.uncompressed(str(path), FileRange("", path.stat().st_size))
    yield lambda span: InputFile(str(path), whole.part(*span)).read()


@contextlib.contextmanager
def with_indexed_gzip(path: pathlib.Path, spacing: int) -> Iterator[Reader]:
    """The buffers are small, since the defaults read far beyond a short range."""
    sizes = {"spacing": spacing, "readbuf_size": 64 << 10, "buffer_size": 4096}
    with indexed_gzip.IndexedGzipFile(str(path), drop_handles=False, **sizes) as file:
        file.build_full_index()
        yield lambda span: file.pread(span[1], span[0])


@contextlib.contextmanager
def with_rapidgzip(path: pathlib.Path, chunk_size: int, threads: int) -> Iterator[Reader]:
    lock = threading.Lock()  # A file has one position.
    with rapidgzip.RapidgzipFile(str(path), threads, chunk_size=chunk_size) as file:
        file.seek(0, os.SEEK_END)

        def read(span: tuple[int, int]) -> bytes:
            with lock:
                file.seek(span[0])
                return file.read(span[1])

        yield read


def checked(path: pathlib.Path, contender: Contender) -> contextlib.AbstractContextManager[Reader]:
    with gzip.open(path) as file:
        while file.read(1 << 20):
            continue
    return contender()


def accepted_damage(path: pathlib.Path, contender: Contender) -> list[str]:
    """Returns the kinds of damage that the contender does not notice when it lists a file."""
    valid, accepted = gzip.compress(csv_block(0)), []
    damaged = {
        "truncation": valid[: len(valid) // 2],
        "a wrong CRC": valid[:-6] + b"??" + valid[-4:],
    }
    for kind, data in damaged.items():
        path.write_bytes(data)
        with contextlib.suppress(BadInputError, OSError, ValueError, RuntimeError), contender():
            accepted.append(kind)
    return accepted


@contextlib.contextmanager
def our_gcs() -> Iterator[Reader]:
    yield lambda name: storage.read(f"gs://bucket/in/{name}")


@contextlib.contextmanager
def with_google_client(**options: Any) -> Iterator[Reader]:
    """It gets a connection for each thread, and verifies the same checksum as we do."""
    client = google.cloud.storage.Client(project=None)
    adapter = requests.adapters.HTTPAdapter(pool_maxsize=GCS_THREADS)
    client._http.mount("http://", adapter)  # noqa: SLF001
    bucket = client.bucket("bucket")
    yield lambda name: bucket.blob(f"in/{name}").download_as_bytes(
        raw_download=True, checksum="crc32c", **options
    )


def compare(
    title: str,
    contenders: Mapping[str, Contender],
    expected: Mapping[Any, int],
    threads: int,
    rounds: int,
) -> None:
    """Times the tasks in `expected`, which maps each to the CRC-32 of its bytes."""
    walls: dict[str, list[float]] = {name: [] for name in contenders}
    cpus: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            wall, cpu = time.perf_counter(), time.process_time()
            with contender() as read:
                found = list(map(zlib.crc32, concurrency.ordered_map(read, expected, threads)))
            walls[name].append(time.perf_counter() - wall)
            cpus[name].append(time.process_time() - cpu)
            if found != list(expected.values()):
                raise SystemExit(f"{name} returned the wrong bytes")
    print(f"\n| {title} | Seconds | CPU seconds |\n|---|---|---|")
    for name in contenders:
        cells = [measure.median_and_range(times[name], 2) for times in (walls, cpus)]
        print(f"| {name} | {cells[0]} | {cells[1]} |")
    for clock, seconds in {"wall": walls, "CPU": cpus}.items():
        ours, *others = (statistics.median(s) for name, s in seconds.items() if UNSAFE not in name)
        ratio = min(others) / ours
        measure.print_target(f"the best library's {clock} time is more than ours", ratio, ratio > 1)


def compare_gzip(
    title: str, path: pathlib.Path, parts: Sequence[bytes], shuffle: bool, rounds: int
) -> None:
    """A build reads the file once to list it, and then reads each part by its offset."""
    candidates: dict[str, Contender] = {"Shardwright": functools.partial(our_gzip, path)}
    for kb in (64, 256):
        name = f"indexed_gzip, a seek point every {kb} KB"
        candidates[name] = functools.partial(with_indexed_gzip, path, kb << 10)
    # rapidgzip's default chunk of 4 MB suits only reads in order.
    for kb, threads in [(256, 1)] if shuffle else [(256, 1), (4096, GZIP_THREADS)]:
        name = f"rapidgzip, chunks of {kb} KB, parallelization {threads}"
        candidates[name] = functools.partial(with_rapidgzip, path, kb << 10, threads)
    contenders: dict[str, Contender] = {}
    for name, contender in candidates.items():
        if accepted := accepted_damage(path, contender):
            contenders[f"{name}; {UNSAFE} {' and '.join(accepted)}"] = contender
            contenders[f"{name}; checked"] = functools.partial(checked, path, contender)
        else:
            contenders[name] = contender
    spans, offset = [], 0
    with gzip.open(path, "wb", compresslevel=6) as file:
        for part in parts:
            spans.append(((offset, len(part)), zlib.crc32(part)))
            offset += file.write(part)
    if shuffle:
        random.Random(0).shuffle(spans)
    compare(title, contenders, dict(spans), GZIP_THREADS, rounds)


def compare_gcs(folder: pathlib.Path, rounds: int) -> None:
    """The emulator is another process, so its CPU time is not counted."""
    expected = {str(p.relative_to(folder)): zlib.crc32(p.read_bytes()) for p in folder.glob("*/*")}
    contenders: dict[str, Contender] = {
        "Shardwright": our_gcs,
        "google-cloud-storage": with_google_client,
        "google-cloud-storage, single shot": functools.partial(
            with_google_client, single_shot_download=True
        ),
    }
    emulator = [sys.executable, "-m", "tests.support.cloud.gcs", str(folder), "0.02"]
    with subprocess.Popen(emulator, stdout=subprocess.PIPE, text=True) as server:
        try:
            os.environ["STORAGE_EMULATOR_HOST"] = next(iter(server.stdout or ())).strip()
            compare("Photos from an emulated GCS", contenders, expected, GCS_THREADS, rounds)
        finally:
            server.kill()


def csv_block(seed: int) -> bytes:
    """Returns about 1 MB of rows."""
    draw = random.Random(seed)
    rows = (f"{n},{draw.random():.6f},user{draw.randrange(10**5)},ok\n" for n in range(37_000))
    return "".join(rows).encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_arguments(parser, rounds=5)
    options = parser.parse_args()
    folder = workloads.image_folder(options.photos, options.work, PHOTOS)
    path = folder.with_name("plumbing.gz")
    photos = [each.read_bytes() for each in workloads.photos(folder)]
    compare_gzip("Photos from one gzip file, shuffled", path, photos, True, options.rounds)
    blocks = list(map(csv_block, range(TEXT_BLOCKS)))
    compare_gzip("Blocks of a gzipped CSV, in order", path, blocks, False, options.rounds)
    path.unlink()
    compare_gcs(folder, options.rounds)


if __name__ == "__main__":
    main()
