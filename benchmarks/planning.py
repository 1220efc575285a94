"""Measures the launcher's memory as it plans and stages a huge build, on a simulated store.

The store makes up its listing and its objects. All archives of a source are alike, so one is really
scanned, and its result stands in for the others. The job that would write the shards is not run.
"""

import argparse
import bisect
import contextlib
import functools
import gc
import io
import itertools
import pickle
import resource
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks import measure
from shardwright.storage import Entry, gcs, scanning
from shardwright.storage.objects import Metadata
from shardwright.util import forking

SOURCE = "gs://simulated/in"
EXAMPLE_SIZE, PER_FILE = 100_000, 10_000
FIRST = "part-0000000"
VERSION = 1_700_000_000_000_000


class Workload(NamedTuple):
    examples: int
    limit_mb: int
    options: dict[str, Any]


WORKLOADS = {
    "loose": Workload(10**7, 1500, {}),
    "tar": Workload(10**9, 2000, {"shard_size": "1GB"}),
    "parquet": Workload(10**9, 2000, {"shard_size": "1GB", "label_column": "label"}),
}


class Names(Sequence[str]):
    def __init__(self, count: int, name: Callable[[int], str]) -> None:
        self._count, self._name = count, name

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        return self._name(number)


def simulate(names: Names, size: int, read: Callable[[int, int], bytes]) -> None:
    """Replaces GCS with a store whose objects all have the bytes that `read(start, stop)` gives.

    With no `size`, they are photos of different sizes, which are never read.
    """

    class Simulated(gcs.GcsStorage):
        def list_objects(
            self, folder: str, recursive: bool = True, page_size: Any = None, after: str = ""
        ) -> Iterator[Entry]:
            for number in range(bisect.bisect_right(names, after), len(names)):
                noise = number * 2_654_435_761 % 2**32
                if size:
                    yield Entry(names[number], size, version=VERSION)
                else:
                    varied = EXAMPLE_SIZE + noise % 50_000
                    yield Entry(names[number], varied, crc32c=noise, version=VERSION + noise)

        def metadata(self, path: str) -> Metadata:
            return Metadata(size, VERSION, None)

        def download(self, path: str, version: Any = None, span: Any = None) -> bytes:
            return read(*span or (0, size))

    gcs.GcsStorage = Simulated  # type: ignore[misc]


def tar_file() -> tuple[int, Callable[[int, int], bytes]]:
    """Returns the size of a WebDataset shard with 1,000 classes, and a function that reads it."""

    @functools.lru_cache(1)
    def example(number: int) -> bytes:
        files = (
            {"cls": b"%d" % (number % 1000), "jpg": bytes(EXAMPLE_SIZE)}
            if number < PER_FILE
            else {}
        )
        out = b""
        for extension, data in files.items():
            info = tarfile.TarInfo(f"{number:09}.{extension}")
            info.size = len(data)
            out += info.tobuf() + data + bytes(-len(data) % 512)
        return out or bytes(1024)

    def read(start: int, stop: int) -> bytes:
        whole = b"".join(map(example, range(start // stride, -(-stop // stride))))
        return whole[start % stride :][: stop - start]

    stride = len(example(0))
    return PER_FILE * stride + 1024, read


def parquet_file() -> tuple[int, Callable[[int, int], bytes]]:
    data = elsewhere(_write_parquet)
    return len(data), lambda start, stop: data[start:stop]


def _write_parquet() -> bytes:
    """Its row groups hold 100 MB each, of zeros, so that the file itself is small."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = 1000
    group = pa.table(
        {"label": [f"c{n}" for n in range(rows)], "data": [bytes(EXAMPLE_SIZE)] * rows}
    )
    with pq.ParquetWriter(out := io.BytesIO(), group.schema, compression="zstd") as writer:
        for _ in range(PER_FILE // rows):
            writer.write_table(group)
    return out.getvalue()


def elsewhere(function: Callable[[], bytes]) -> bytes:
    """Calls it in another process, whose memory is not the launcher's."""
    with contextlib.closing(forking.ForkPool(1, lambda _: function())) as pool:
        return pool.call(None)


def scan_the_first(batches: Iterable[scanning.Batch], size: int) -> Iterator[Any]:
    """Gives what the workers would."""
    first = next(batches := iter(batches))
    result = elsewhere(lambda: pickle.dumps(next(first._replace(scans=first.scans[:1]).run())))
    for batch in itertools.chain([first], batches):
        for scan in batch.scans:
            name = scan.files[0].path.partition(".")[0]
            yield pickle.loads(result.replace(FIRST.encode(), name.encode()))


def plan(kind: str, examples: int) -> None:
    import apache_beam as beam

    from shardwright import BuildError
    from shardwright.builders.image_folder import ImageFolder
    from shardwright.builders.table import Table
    from shardwright.runners import preflight

    class Cluster(beam.runners.PipelineRunner):
        def run_pipeline(self, pipeline: Any, options: Any) -> Any:
            raise BuildError("Submitted")

    if kind == "loose":
        per_class = -(-examples // 1000)
        names = Names(
            examples, lambda n: f"train/n{n // per_class:08}/n{n // per_class:08}_{n:09}.JPEG"
        )
        simulate(names, 0, lambda *_: b"")
    else:
        names = Names(examples // PER_FILE, lambda n: f"part-{n:07}.{kind}")
        simulate(names, *(tar_file if kind == "tar" else parquet_file)())
    gc.set_threshold(200_000)  # As the command does.
    preflight.problems = lambda *_: []
    options = WORKLOADS[kind].options | (
        {"tar_order": True} if kind == "tar" and examples < 2 * 10**8 else {}
    )
    with tempfile.TemporaryDirectory() as folder, scanning.delegated(scan_the_first):
        builder = (Table if kind == "parquet" else ImageFolder)(data_dir=folder, **options)
        try:
            builder.build(
                SOURCE,
                beam_runner=Cluster(),
                beam_options=["--environment_type=LOOPBACK"],
                progress=False,
            )
        except BuildError as error:
            if "Submitted" not in str(error):
                raise
    usage = resource.getrusage(resource.RUSAGE_SELF)
    print(usage.ru_maxrss * 1024 // 10**6, round(usage.ru_utime + usage.ru_stime))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1, help="the share of the examples")
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        plan(options.kinds[0], options.child)
        return
    for kind in options.kinds:
        count, limit = round(WORKLOADS[kind].examples * options.scale), WORKLOADS[kind].limit_mb
        command = [sys.executable, "-m", "benchmarks.planning", "--kinds", kind, f"--child={count}"]
        peak, seconds = map(int, subprocess.check_output(command).split()[-2:])
        print(f"{kind}: {count:,} examples take {seconds:,} s of CPU time")
        measure.print_target(f"{kind}: under {limit:,} MB", peak, peak < limit)


if __name__ == "__main__":
    main()
