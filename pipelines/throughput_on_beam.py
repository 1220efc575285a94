"""The read-throughput stage as a Beam pipeline over every shard, on any runner."""

import collections
import functools
import operator
import os
import socket
import threading
from collections.abc import Sequence
from typing import NamedTuple

import shardwright
from shardwright import launcher, transforms
from shardwright.errors import UsageError
from shardwright.options import check_int
from shardwright.readers import rates
from shardwright.readers.rates import Rate
from shardwright.runners.runner import Runner

from .rate_tables import figure, rate_table, stage_data, stage_rows, with_diagnosis
from .report import Report, table

_MAX_SHOWN = 5


class _Reading(NamedTuple):
    shard: str
    worker: str
    stages: dict[str, Rate]


def measure(
    path: str, runner: Runner, split: str | None = None, batch_size: int = 32, size: int = 224
) -> Report:
    check_int("batch_size", batch_size)
    check_int("size", size)
    dataset = shardwright.open(path, split or "all")
    parts = rates.shard_parts(dataset)
    if not parts:
        raise UsageError(f"The split {split} of {path} has no examples")
    decoded = shardwright.open(path, split or "all", decode=True)
    read = functools.partial(_read, batch_size, size, runner.in_process)
    calls = [functools.partial(read, dataset[a:b], decoded[a:b]) for _, a, b in parts]
    results = launcher.collect(
        lambda shards, count, path: (
            transforms.MapShards(operator.call, shards, count) | transforms.CollectResults(path)
        ),
        calls,
        dataset.path,
        launcher.Launch(name="throughput", runner=runner),
    )
    readings = [
        _Reading(shard, worker, {name: Rate(*rate) for name, rate in stages.items()})
        for (shard, _, _), (worker, stages) in zip(parts, results, strict=True)
    ]
    return _report(dataset, readings)


def _read(
    batch_size: int,
    size: int,
    workers_are_threads: bool,
    part: shardwright.Dataset,
    decoded: shardwright.Dataset,
) -> tuple[str, dict[str, Rate]]:
    # A remote worker takes each bundle on any of its threads, and must not count as several.
    worker = f"{socket.gethostname()}:{os.getpid()}"
    worker += f":{threading.get_native_id()}" if workers_are_threads else ""
    return worker, rates.measure_once(part, decoded, batch_size, size)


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
    slowest = sorted(readings, key=lambda each: each.stages["raw"].mb_per_second)[:_MAX_SHOWN]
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
        (worker, *(figure(workers[worker][name].examples_per_second) for name in stages))
        for worker in slow_workers[: 4 * _MAX_SHOWN]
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
