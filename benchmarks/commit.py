"""Times what a build does on one machine, for 20,000 shards in a bucket with 20 ms for a request.

Workers would write the shards in parallel, so here they are written with no delay, and not timed.
The bucket is in memory, so the times leave out the work of a real client.
"""

import argparse
import contextlib
import io
import os
import pathlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from PIL import Image

from benchmarks import measure
from shardwright.builders.image_folder import ImageFolder
from shardwright.engine import jobs
from shardwright.writer import progress
from shardwright.writer.job import Committer, Job, Task, write_receipt
from shardwright.writer.monitor import Activity
from shardwright.writer.workspace import Workspace
from tests.support.cloud import memory

STEPS = ("Plan", "One poll", "Commit", "Clear")
MAX_MINUTES = 10


class InterruptedBuildError(Exception):
    pass


class TimedBuild:
    """Stands in for a build's Beam job, and times each step around it."""

    def __init__(self, bucket: memory.Bucket, latency: float, commits: bool = True) -> None:
        self.seconds: dict[str, float] = {}
        self._bucket, self._latency, self._commits = bucket, latency, commits
        self._since = time.monotonic()

    def run(self, source: pathlib.Path, out: str, **options: Any) -> None:
        builder = ImageFolder(data_dir=out, shard_size=1, on_error="skip")
        self._bucket.latency = self._latency
        with mock.patch.object(jobs, "write_and_commit", self._write_and_commit):
            builder.build(source, progress=False, **options)
        self._end("Clear")

    def _write_and_commit(
        self,
        job: Job,
        tasks: Sequence[Task[Any]],
        committer: Committer,
        workspace: Workspace,
        _: Any,
    ) -> None:
        self._end("Plan")
        self._bucket.latency = 0
        for task in tasks:
            receipt = job.write(task, workspace, Activity(workspace, task.name))
            write_receipt(workspace, task.name, receipt)
        if not self._commits:
            raise InterruptedBuildError
        self._bucket.latency, self._since = self._latency, time.monotonic()
        progress.count_done(workspace, {task.name: task.size for task in tasks})
        self._end("One poll")
        committer.commit(workspace)
        self._end("Commit")

    def _end(self, step: str) -> None:
        now = time.monotonic()
        self.seconds[step], self._since = now - self._since, now


def add_image(source: pathlib.Path, number: int, is_cut: bool = False) -> pathlib.Path:
    out, path = io.BytesIO(), source / "class" / f"{number}.png"
    Image.frombytes("RGB", (1, 1), number.to_bytes(3)).save(out, "PNG")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(out.getvalue()[: -20 if is_cut else None])
    return path


def cases(source: pathlib.Path, shards: int, latency: float) -> Iterator[tuple[str, TimedBuild]]:
    """Each image gets a shard of its own."""
    for number in range(shards):
        add_image(source, number)
    with memory.in_place_of_gcs() as bucket:

        def timed(out: str, **options: Any) -> TimedBuild:
            build = TimedBuild(bucket, latency)
            build.run(source, f"gs://bucket/{out}", **options)
            return build

        with contextlib.suppress(InterruptedBuildError):
            TimedBuild(bucket, 0, commits=False).run(source, "gs://bucket/out")
        yield "A new dataset, in a rerun that finds every receipt", timed("out")
        bad = add_image(source, shards, is_cut=True)
        yield "A new dataset with an empty shard", timed("other")
        bad.unlink()
        add_image(source, shards + 1)
        yield "An overwrite", timed("out", overwrite=True)
        add_image(source, shards + 2)
        yield "An update in place", timed("out", update=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=20_000)
    parser.add_argument("--latency", type=float, default=0.02, help="in seconds")
    options = parser.parse_args()
    print(f"| Build | {', s | '.join(STEPS)}, s |\n{'|---' * (len(STEPS) + 1)}|")
    totals = []
    with tempfile.TemporaryDirectory() as work:
        os.environ["XDG_CACHE_HOME"] = f"{work}/cache"
        for name, build in cases(pathlib.Path(work, "in"), options.shards, options.latency):
            cells = " | ".join(f"{build.seconds[step]:.1f}" for step in STEPS)
            print(f"| {name} | {cells} |", flush=True)
            totals.append(sum(build.seconds.values()) / 60)
    claim = f"the slowest of them takes under {MAX_MINUTES} minutes"
    measure.print_target(claim, max(totals), max(totals) < MAX_MINUTES)


if __name__ == "__main__":
    main()
