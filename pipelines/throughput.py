"""`shardwright throughput`: how fast a dataset reads, at three depths and beside other loaders."""

import argparse
import dataclasses
import sys
from typing import Any

import shardwright
from shardwright.errors import UsageError
from shardwright.options import worker_count
from shardwright.readers import rates

from . import last_throughput
from .rate_tables import (
    rate_table,
    require_positive,
    stage_data,
    stage_rows,
    too_slow,
    with_diagnosis,
)
from .report import Report
from .throughput_arguments import COMPARISON_DEFAULTS


def run(options: argparse.Namespace) -> Report:
    if options.min_rate is not None:
        require_positive("--min-rate", options.min_rate)
    on_beam = options.beam or options.beam_flags
    if options.loaders is not None:
        if on_beam:
            flag = (options.beam_flags or ["--beam"])[0]
            raise UsageError(f"--loaders runs on this machine alone, and takes no {flag}")
        if not sys.platform.startswith("linux"):
            raise UsageError("--loaders needs Linux, to pin loaders to cores and read their memory")
        from .comparison import command  # Late: the other ways do without psutil.

        report = command.run(options, lambda: _measure_here(options))
    else:
        for name in COMPARISON_DEFAULTS:
            if getattr(options, name) is not None:
                raise UsageError(f"--{name.replace('_', '-')} needs --loaders")
        report = _measure_on_beam(options) if on_beam else _measure_here(options)
        report = _held_to(options.min_rate, report)
    last_throughput.keep(report.data["path"], report.data)
    return report


def measure(
    path: str,
    split: str | None,
    seconds: float,
    workers: int | None = None,
    batch_size: int = 32,
    size: int = 224,
) -> Report:
    workers = worker_count(workers)
    require_positive("seconds", seconds)
    with shardwright.open(path, split) as dataset:
        if not len(dataset):
            raise UsageError(f"The split {split} of {path} has no examples")
        with shardwright.open(path, split, decode=True) as decoded:
            stages = rates.measure_stages(dataset, decoded, seconds, workers, batch_size, size)
    data: dict[str, Any] = {
        "path": dataset.path,
        "examples": len(dataset),
        "workers": workers,
        "stages": stage_data(stages),
    }
    title = f"Read throughput: {len(dataset):,} examples, {workers} threads, {seconds:g} s a stage"
    report = Report(f"{title}\n{rate_table('stage', stage_rows(stages, dataset))}", data)
    return with_diagnosis(report, stages, dataset)


def _measure_here(options: argparse.Namespace) -> Report:
    shape = options.workers, options.batch_size, options.size
    return measure(options.dataset, options.split, options.seconds, *shape)


def _measure_on_beam(options: argparse.Namespace) -> Report:
    # Late, since they import Beam.
    from shardwright.runners.runner import Runner

    from . import throughput_on_beam

    runner = Runner(options.beam_flags, workers=options.workers)
    return throughput_on_beam.measure(
        options.dataset, runner, options.split, options.batch_size, options.size
    )


def _held_to(min_rate: float | None, report: Report) -> Report:
    stage, rate = list(report.data["stages"].items())[-1]
    if min_rate is None or rate["examples_per_second"] >= min_rate:
        return report
    failure = too_slow(f"The {stage} stage", rate["examples_per_second"], min_rate)
    return dataclasses.replace(report, failure=failure)
