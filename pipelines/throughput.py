"""The throughput job: measures how fast a dataset reads, and says what limits the rate.

`rates` defines the stages that are timed, and `diagnosis` interprets them.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import socket
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwright.errors import UsageError
from shardwright.readers.opening import open_view
from shardwright.readers.view import DatasetView
from shardwright.util.options import check_int, check_positive, worker_count

from . import rates
from .datasets import main_media, split_by_shard
from .diagnosis import Diagnosis, diagnose_dataset
from .rates import Rate

if TYPE_CHECKING:
    from shardwright.runners.runner import Runner

_SLOWEST_SHARDS = 5


class ShardTask(NamedTuple):
    examples: DatasetView
    batch_size: int
    size: int
    workers_are_threads: bool


class ShardRates(NamedTuple):
    shard: str
    worker: str
    stages: dict[str, Rate]


class WorkerRates(NamedTuple):
    worker: str
    shards: int
    stages: dict[str, Rate]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ThroughputResult:
    """The rate of each stage, summed over the workers.

    Only a local run has `seconds`, which is the time for each stage. Only a run on Beam has
    `per_shard` and `per_worker`.
    """

    path: str
    examples: int
    workers: int
    media: str  # The kind that `datasets.main_media` gives.
    stages: dict[str, Rate]
    diagnosis: Diagnosis
    seconds: float = 0
    per_shard: Sequence[ShardRates] = ()
    per_worker: Sequence[WorkerRates] = ()

    @property
    def slowest_shards(self) -> list[ShardRates]:
        by_rate = sorted(self.per_shard, key=lambda each: each.stages["raw"].mb_per_second)
        return by_rate[:_SLOWEST_SHARDS]

    def to_dict(self) -> dict[str, Any]:
        def rows(measured: Sequence[ShardRates | WorkerRates]) -> list[dict[str, Any]]:
            return [{**each._asdict(), "stages": _to_dicts(each.stages)} for each in measured]

        details = {"per_worker": rows(self.per_worker), "slowest_shards": rows(self.slowest_shards)}
        return {
            "path": self.path,
            "examples": self.examples,
            **({"shards": len(self.per_shard)} if self.per_shard else {}),
            "workers": self.workers,
            "stages": _to_dicts(self.stages),
            **(details if self.per_shard else {}),
            "diagnosis": self.diagnosis._asdict(),
        }


@dataclasses.dataclass(frozen=True)
class ColdReadResult:
    raw: Rate
    diagnosis: Diagnosis

    def to_dict(self) -> dict[str, Any]:
        return {"raw": self.raw.to_dict(), "diagnosis": self.diagnosis._asdict()}


def run(
    path: str,
    split: str | None = None,
    *,
    seconds: float = 3,
    workers: int | None = None,
    batch_size: int = 32,
    size: int = 224,
    runner: Runner | None = None,
    max_shards: int | None = None,
) -> ThroughputResult:
    """Times each stage for `seconds` on `workers` threads or, given a runner, once on Beam.

    Args:
      split: by default "train" or the only split; on Beam, all of them.
      batch_size, size: the shape of the batches into which images are decoded.
      max_shards: on Beam, read only an evenly spaced sample of the shards.
    """
    if runner is not None:
        return _run_on_beam(path, split, batch_size, size, runner, max_shards)
    workers = worker_count(workers)
    check_positive("seconds", seconds)
    with contextlib.closing(open_view(path, split)) as view:
        if not len(view):
            raise UsageError(f"The split {split} of {path} has no examples")
        stages = rates.measure_stages(view, seconds, workers, batch_size, size)
    return dataclasses.replace(_result(view, stages, workers), seconds=seconds)


def measure_shard(task: ShardTask) -> tuple[str, dict[str, Rate]]:
    """Returns the name of this worker, and its rate in each stage."""
    # A remote worker runs each bundle on any of its threads, and must not count as several.
    worker = f"{socket.gethostname()}:{os.getpid()}"
    worker += f":{threading.get_native_id()}" if task.workers_are_threads else ""
    return worker, rates.measure_once(task.examples, task.batch_size, task.size)


def measure_cold_read(view: DatasetView, warm: ThroughputResult) -> ColdReadResult:
    """Times a raw read of shards that the caller has evicted from the page cache.

    The diagnosis adds the extra time that storage took to each stage of the `warm` result.
    """
    raw = rates.read_raw_once(view, warm.seconds, warm.workers)
    costs = {name: 1 / rate.examples_per_second for name, rate in warm.stages.items()}
    extra = max(0, 1 / raw.examples_per_second - costs["raw"])
    stages = {name: Rate(1, 0, cost + extra) for name, cost in costs.items()}
    return ColdReadResult(raw, diagnose_dataset(stages, view))


def _run_on_beam(
    path: str, split: str | None, batch_size: int, size: int, runner: Runner, max_shards: int | None
) -> ThroughputResult:
    from shardwright.engine import jobs  # This imports Beam.

    check_int("batch_size", batch_size)
    check_int("size", size)
    view = open_view(path, split or "all")
    parts = split_by_shard(view)
    if not parts:
        raise UsageError(f"The split {split} of {path} has no examples")
    if max_shards:
        parts = parts[:: -(-len(parts) // max_shards)]
    tasks = [ShardTask(examples, batch_size, size, runner.in_process) for _, examples in parts]
    launch = jobs.Launch(name="throughput", runner=runner)
    jobs.check_side_job(launch, view.path)
    measured = jobs.map_on_workers(measure_shard, tasks, view.path, launch)
    per_shard = [
        ShardRates(shard, worker, stages)
        for (shard, _), (worker, stages) in zip(parts, measured, strict=True)
    ]
    by_worker = collections.defaultdict(list)
    for each in per_shard:
        by_worker[each.worker].append(each.stages)
    per_worker = [
        WorkerRates(worker, len(shards), rates.in_sequence(shards))
        for worker, shards in sorted(by_worker.items())
    ]
    total = rates.in_parallel([each.stages for each in per_worker])
    result = _result(view, total, len(per_worker))
    return dataclasses.replace(result, per_shard=per_shard, per_worker=per_worker)


def _result(view: DatasetView, stages: dict[str, Rate], workers: int) -> ThroughputResult:
    return ThroughputResult(
        path=view.path,
        examples=len(view),
        workers=workers,
        media=main_media(view).kind,
        stages=stages,
        diagnosis=diagnose_dataset(stages, view),
    )


def _to_dicts(stages: Mapping[str, Rate]) -> dict[str, dict[str, float]]:
    return {name: rate.to_dict() for name, rate in stages.items()}
