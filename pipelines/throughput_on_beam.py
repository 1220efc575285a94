"""The read-throughput stage as a Beam pipeline over every shard, on any runner."""

import collections
import dataclasses
import json
import os
import socket
import tempfile
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.metrics import Metrics

import shardwright
from shardwright import parallel, storage
from shardwright.errors import BuildError, DatasetError, ShardwrightError, UsageError
from shardwright.readers import rates
from shardwright.readers.rates import Rate
from shardwright.running import preflight
from shardwright.running.runner import Runner
from shardwright.running.shipping import Parcel
from shardwright.running.user_code import UserCode
from shardwright.settings import require_whole

from .rate_tables import rate_table, stage_data, stage_rows, with_diagnosis
from .report import Report, table

_MOST_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class _Job:
    dataset: shardwright.Dataset
    decoded: shardwright.Dataset
    parts: Sequence[tuple[str, int, int]]  # Each shard's name, and its positions in the dataset.
    batch_size: int
    size: int
    workers_are_threads: bool
    results: str  # A folder that both the workers and the launcher reach.


class _Reading(NamedTuple):
    shard: str
    worker: str
    stages: dict[str, Rate]


def measure(
    path: str, runner: Runner, split: str | None = None, batch_size: int = 32, size: int = 224
) -> Report:
    require_whole("batch_size", batch_size)
    require_whole("size", size)
    if runner.makes_template or runner.dry_run:
        raise UsageError("The read-throughput stage has no template and no dry run")
    dataset = shardwright.open(path, split or "all")
    parts = rates.shard_parts(dataset)
    if not parts:
        raise UsageError(f"The split {split} of {path} has no examples")
    if not runner.is_local:
        preflight.require_none(preflight.problems(runner, None, UserCode(), dataset.path, None))
    # Remote workers may share nothing with us but the dataset's own storage.
    home = tempfile.gettempdir() if runner.is_local else runner.option("temp_location")
    home = home or dataset.path.rpartition("/")[0]
    scratch = storage.join(home, f".shardwright-throughput-{uuid.uuid4().hex}")
    decoded = shardwright.open(path, split or "all", decode=True)
    results = storage.join(scratch, "results")
    job = _Job(dataset, decoded, parts, batch_size, size, runner.in_process, results)
    try:
        parcel = runner.ship(job, UserCode(), scratch)
        transform = (
            "Start" >> beam.Impulse()
            | "ListShards" >> beam.FlatMap(_numbers, len(parts))
            | "Spread" >> beam.GroupByKey()
            | "Read" >> beam.Map(_read, parcel)
        )
        try:
            runner.run(transform, len(parts), "throughput")
        except ShardwrightError:
            raise
        except Exception as error:
            raise BuildError(f"The Beam job failed: {error}") from error
        return _report(dataset, _collect(job))
    finally:
        storage.of(scratch).remove_tree(scratch)


def _numbers(_: bytes, count: int) -> Iterator[tuple[int, None]]:
    return ((number, None) for number in range(count))


def _read(numbered: tuple[int, Iterable[None]], parcel: Parcel) -> None:
    job = parcel.open()
    shard, start, stop = job.parts[numbered[0]]
    # A remote worker takes each bundle on any of its threads, and must not count as several.
    worker = f"{socket.gethostname()}:{os.getpid()}"
    worker += f":{threading.get_native_id()}" if job.workers_are_threads else ""
    result: dict[str, Any]
    try:
        stages = rates.measure_once(
            job.dataset[start:stop], job.decoded[start:stop], job.batch_size, job.size
        )
        result = _Reading(shard, worker, stages)._asdict()
    except DatasetError as error:  # A retry would find the same, and blur the message.
        result = {"error": str(error)}
    storage.write(storage.join(job.results, str(numbered[0])), json.dumps(result).encode())
    Metrics.counter("shardwright", "shards").inc()
    Metrics.counter("shardwright", "examples").inc(stop - start)


def _collect(job: _Job) -> list[_Reading]:
    paths = [storage.join(job.results, str(number)) for number in range(len(job.parts))]
    readings = []
    for text in parallel.prefetched(storage.read, paths, storage.of(paths[0]).parallel_requests):
        result = json.loads(text)
        if "error" in result:
            raise DatasetError(result["error"])
        stages = {name: Rate(*rate) for name, rate in result["stages"].items()}
        readings.append(_Reading(result["shard"], result["worker"], stages))
    return readings


def _report(dataset: shardwright.Dataset, readings: Sequence[_Reading]) -> Report:
    stages = list(readings[0].stages)
    by_worker = collections.defaultdict(list)
    for reading in readings:
        by_worker[reading.worker].append(reading.stages)
    workers = {
        worker: {name: rates.one_after_another([each[name] for each in done]) for name in stages}
        for worker, done in sorted(by_worker.items())
    }
    total = {name: rates.side_by_side([each[name] for each in workers.values()]) for name in stages}
    slowest = sorted(readings, key=lambda each: each.stages["raw"].mb_per_second)[:_MOST_SHOWN]
    data = {
        "path": dataset.path,
        "examples": len(dataset),
        "shards": len(readings),
        "workers": len(workers),
        "stages": stage_data(total),
        "per_worker": [
            {"worker": worker, "shards": len(by_worker[worker]), "stages": stage_data(measured)}
            for worker, measured in workers.items()
        ],
        "slowest_shards": [
            {"shard": each.shard, "worker": each.worker, "stages": stage_data(each.stages)}
            for each in slowest
        ],
    }
    slow_workers = sorted(workers, key=lambda name: workers[name]["raw"].mb_per_second)
    worker_rows = [
        (worker, *(f"{workers[worker][name].examples_per_second:,.0f}" for name in stages))
        for worker in slow_workers[: 4 * _MOST_SHOWN]
    ]
    rows = stage_rows(total, dataset)
    summary = (
        f"Read throughput on Beam: {len(dataset):,} examples, {len(readings):,} shards, "
        f"{len(workers):,} workers\n{rate_table('all workers', rows)}"
    )
    diagnosed = with_diagnosis(Report(summary, data), total, dataset)
    sections = [
        diagnosed.text,
        table([("examples/s, slowest worker first", *rows), *worker_rows]),
        rate_table(
            "slowest shards, raw read", {each.shard: each.stages["raw"] for each in slowest}
        ),
    ]
    return Report("\n\n".join(sections), diagnosed.data)
