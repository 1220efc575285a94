"""Chooses a Dataflow job's workers, and their share of a bucket's request rate.

A job's elements are a few bytes for each shard, so autoscaling cannot tell how much work it has.
"""

import math
import os
import re

from apache_beam.options.pipeline_options import (
    DebugOptions,
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    WorkerOptions,
)

from shardwright.storage import read_rate
from shardwright.util import terminal

# A new project may have a quota of only 24 vCPUs and 4 public addresses in a region.
_MAX_CORES = 24
# Every region has these. Their 4 GB for each vCPU is no less than Dataflow's default machine has.
_MACHINES = {2: "e2-standard-2", 4: "e2-standard-4", 8: "e2-standard-8"}
_DISK_GB_FOR_EACH_CORE = 25  # Dataflow's default for a whole machine, whatever its size.
_CORES_OF_MACHINE = re.compile(r"(?:standard|highmem|highcpu|custom)-(\d+)")
# Dataflow sizes these jobs by its own rules, or their workers cost too much to guess at.
_OTHER_KINDS_OF_JOB = ("enable_prime", "worker_accelerator")
# These need another family of machines, or would leave the cores of a large one idle.
_BEARS_ON_THE_MACHINE = (
    "automatically_use_created_reservation",
    "enable_confidential_compute",
    "min_cpu_platform",
    "no_use_multiple_sdk_containers",
)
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
    if wanted > 1 and not _user_chose_the_machine(options):
        cores = min((size for size in _MACHINES if size >= wanted), default=max(_MACHINES))
        workers.machine_type = _MACHINES[cores]
        workers.disk_size_gb = workers.disk_size_gb or cores * _DISK_GB_FOR_EACH_CORE
    workers.num_workers = max(1, min(math.ceil(wanted / cores), _MAX_CORES // cores))
    if workers.max_num_workers:  # The user expects autoscaling, so this is only its start.
        workers.num_workers = min(workers.num_workers, workers.max_num_workers)
    else:
        workers.autoscaling_algorithm = "NONE"
    machine = workers.machine_type or "Dataflow's default machine"
    terminal.tell(
        f"Workers: {workers.num_workers} of {machine}. For another size, pass both --num_workers "
        "and --machine_type."
    )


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


def _service_flags(options: PipelineOptions) -> list[str]:
    return [
        *(options.view_as(GoogleCloudOptions).dataflow_service_options or ()),
        *(options.view_as(DebugOptions).experiments or ()),
    ]


def _user_chose_the_machine(options: PipelineOptions) -> bool:
    """A limit on the number of workers counts, since larger ones would cost more than it allows."""
    workers = options.view_as(WorkerOptions)
    return bool(
        workers.machine_type
        or workers.max_num_workers
        or workers.min_cpu_platform
        or workers.disk_type
        or options.view_as(StandardOptions).resource_hints
        or any(flag.startswith(_BEARS_ON_THE_MACHINE) for flag in _service_flags(options))
    )


def _cores_of_each_worker(options: PipelineOptions) -> int | None:
    is_other_kind = any(flag.startswith(_OTHER_KINDS_OF_JOB) for flag in _service_flags(options))
    if is_other_kind or options.view_as(GoogleCloudOptions).flexrs_goal:
        return None
    if not (machine := options.view_as(WorkerOptions).machine_type):
        return 1  # That of Dataflow's default machine for a batch job.
    found = _CORES_OF_MACHINE.search(machine)
    has_gpu = machine.startswith("g")
    return int(found[1]) if found and not has_gpu else None
