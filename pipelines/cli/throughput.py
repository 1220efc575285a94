"""`shardwright throughput`: measures how fast a dataset reads, alone or beside other loaders."""

import argparse
import dataclasses
import sys

from shardwright.errors import UsageError
from shardwright.util.options import check_positive

from .. import saved_throughput, throughput
from .arguments import LOADER_DEFAULTS, requested_runner
from .report import Report
from .summaries import below_min_rate, throughput_report


def run(options: argparse.Namespace) -> Report:
    if options.min_rate is not None:
        check_positive("--min-rate", options.min_rate)
    report = _measure_alone(options) if options.loaders is None else _compare_loaders(options)
    saved_throughput.save(report.data["path"], report.data)
    return report


def _measure(options: argparse.Namespace) -> throughput.ThroughputResult:
    return throughput.run(
        options.dataset,
        options.split,
        seconds=options.seconds,
        workers=options.workers,
        batch_size=options.batch_size,
        size=options.size,
        runner=requested_runner(options),
    )


def _measure_alone(options: argparse.Namespace) -> Report:
    for name in LOADER_DEFAULTS:
        if getattr(options, name) is not None:
            raise UsageError(f"--{name.replace('_', '-')} needs --loaders")
    report = throughput_report(_measure(options))
    last_stage, rates = list(report.data["stages"].items())[-1]
    rate = rates["examples_per_second"]
    if options.min_rate is None or rate >= options.min_rate:
        return report
    failure = below_min_rate(f"The {last_stage} stage", rate, options.min_rate)
    return dataclasses.replace(report, failure=failure)


def _compare_loaders(options: argparse.Namespace) -> Report:
    if options.beam or options.beam_flags:
        flag = (options.beam_flags or ["--beam"])[0]
        raise UsageError(f"--loaders runs on this machine alone, and takes no {flag}")
    if not sys.platform.startswith("linux"):
        raise UsageError("--loaders needs Linux, to pin loaders to cores and read their memory")
    from . import compare_loaders  # This imports psutil, and calls Linux's C library.

    return compare_loaders.run(options, lambda: _measure(options))
