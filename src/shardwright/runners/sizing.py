"""Chooses the number of a Dataflow job's workers, and their share of a bucket's request rate.

A job's elements are a few bytes for each shard, so autoscaling cannot tell how much work it has.
"""

import math
import os
import re
from typing import Any

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    WorkerOptions,
)

from shardwright.storage import read_rate
from shardwright.util import terminal

_MAX_CORES = 100  # A larger job may need more quota, so that is the user's choice.
_CORES_OF_MACHINE = re.compile(r"(?:standard|highmem|highcpu|custom)-(\d+)")
# Dataflow sizes these jobs by its own rules, or their workers cost too much to guess at.
_OTHER_KINDS_OF_JOB = ("enable_prime", "worker_accelerator")
_STORAGE_VARIABLES = (
    *("SHARDWRIGHT_GCS_BILLING_PROJECT", "SHARDWRIGHT_GCS_REQUESTS"),
    *("SHARDWRIGHT_S3_REQUESTER_PAYS", "SHARDWRIGHT_S3_REQUESTS"),
)


def set_default_workers(options: PipelineOptions, tasks: int) -> None:
    """Gives a Dataflow job a fixed size, unless the user chose a size or an algorithm."""
    workers, cores = options.view_as(WorkerOptions), _cores_of_each_worker(options)
    if workers.num_workers or workers.autoscaling_algorithm or not cores:
        return
    # A worker takes minutes to start, so a larger job gets both more cores and more tasks for each.
    wanted = max(1, min(tasks, math.ceil(2 * math.sqrt(tasks)), _MAX_CORES))
    workers.num_workers = math.ceil(wanted / cores)
    if workers.max_num_workers:  # The user expects autoscaling, so this is only its start.
        workers.num_workers = min(workers.num_workers, workers.max_num_workers)
    else:
        workers.autoscaling_algorithm = "NONE"
    terminal.tell(f"Workers: {workers.num_workers}. To choose another number, pass --num_workers.")


def worker_variables(options: PipelineOptions) -> dict[str, str]:
    """Returns the environment variables by which a cluster's workers reach the buckets.

    If the number of workers is known, they share the rate at which the job starts to read.
    """
    variables = {name: os.environ[name] for name in _STORAGE_VARIABLES if name in os.environ}
    if (rate := read_rate.chosen()) is not None:
        variables[read_rate.VARIABLE] = str(rate)
    workers = options.view_as(WorkerOptions)
    if count := workers.max_num_workers or workers.num_workers:  # Each core has a process.
        variables[read_rate.SHARES] = str(count * (_cores_of_each_worker(options) or 1))
    return variables


def _cores_of_each_worker(options: PipelineOptions) -> int | None:
    cloud: Any = options.view_as(GoogleCloudOptions)
    flags = [
        *(cloud.dataflow_service_options or ()),
        *(options.view_as(DebugOptions).experiments or ()),
    ]
    if cloud.flexrs_goal or any(flag.startswith(_OTHER_KINDS_OF_JOB) for flag in flags):
        return None
    if not (machine := options.view_as(WorkerOptions).machine_type):
        return 1  # That of Dataflow's default machine for a batch job.
    found = _CORES_OF_MACHINE.search(machine)
    has_gpu = machine.startswith("g")
    return int(found[1]) if found and not has_gpu else None
