"""`shardwright throughput --loaders`: from the options to the report."""

import argparse
import contextlib
import dataclasses
import pathlib
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import UsageError
from shardwright.options import check_int, worker_count
from shardwright.readers import rates

from ..diagnosis import diagnose_dataset
from ..rate_tables import figure, require_positive, too_slow
from ..report import Report
from ..throughput_arguments import COMPARISON_DEFAULTS
from . import catalog, contest, page_cache, reports, signals
from .inputs import Inputs
from .results import Entry


def run(given: argparse.Namespace, measure_stages: Callable[[], Report]) -> Report:
    options = argparse.Namespace(**vars(given))
    for name, default in COMPARISON_DEFAULTS.items():
        if getattr(options, name) is None:
            setattr(options, name, default)
    rules = _rules(options)
    output = _local("--output-dir", options.output_dir)
    with signals.unwinding(), contextlib.ExitStack() as stack:
        scratch = options.scratch_dir or stack.enter_context(
            tempfile.TemporaryDirectory(prefix="shardwright-loaders-")
        )
        inputs = Inputs(options.dataset, options.split, _local("--scratch-dir", scratch))
        for folder in (output, inputs.folder):
            if folder.resolve().is_relative_to(pathlib.Path(inputs.dataset.path).resolve()):
                raise UsageError(f"{folder} is inside the dataset; choose another folder")
        if given.transform and inputs.media != "image":
            raise UsageError(f"--transform is for images, and this is a {inputs.media} dataset")
        if options.cache != "warm" and inputs.reads_remotely:
            raise UsageError(f"--cache {options.cache} needs a copy of the dataset on this machine")
        entries = _entries(options, inputs)
        stages = measure_stages()
        if options.cache != "warm":
            stages = _with_cold_read(stages, inputs, options.seconds, rules.workers)
        contest.run(entries, rules, output / "logs")
    compared = reports.describe(entries, rules)
    report = Report(
        f"{stages.text}\n\n{reports.text(compared)}",
        {**stages.data, **compared, "output_dir": str(output)},
        _failure(compared["loaders"], options.min_rate),
    )
    names = reports.write(output, report.text, report.data)
    return dataclasses.replace(report, text=f"{report.text}\n\nIn {output}: {', '.join(names)}")


def _rules(options: argparse.Namespace) -> contest.Rules:
    for name in ("epochs", "batch_size", "size"):
        check_int(name, getattr(options, name))
    require_positive("--time-limit", options.time_limit)
    workers = worker_count(options.workers)
    return contest.Rules(options.batch_size, options.size, workers, options.time_limit)


def _local(option: str, path: str) -> pathlib.Path:
    if storage.get_filesystem(path).remote:
        raise UsageError(f"{option} must be on this machine; got {path}")
    return pathlib.Path(storage.absolute(path))


def _entries(options: argparse.Namespace, inputs: Inputs) -> list[Entry]:
    workloads: Sequence[str] = [inputs.media]
    if inputs.media == "image":
        workloads = catalog.IMAGE_WORKLOADS if options.transform == "both" else [options.transform]
    loaders = catalog.choose(options.loaders, workloads[0], options.peer_python)
    return [
        Entry(loader, inputs, workload, cache, options.epochs)
        for workload in workloads
        for cache in (("warm", "cold") if options.cache == "both" else (options.cache,))
        for loader in loaders
    ]


def _with_cold_read(report: Report, inputs: Inputs, seconds: float, workers: int) -> Report:
    """The three stages repeat a dataset, so they see the disk only if it is large."""
    dataset = inputs.dataset
    if (
        storage.get_filesystem(dataset.path).remote
        or page_cache.evict(rates.shard_paths(dataset)) > 0.1
    ):
        return report
    cold = rates.raw_read_once(dataset, seconds, workers)
    warm = {name: 1 / each["examples_per_second"] for name, each in report.data["stages"].items()}
    extra = max(0, 1 / cold.examples_per_second - warm["raw"])
    stages = {name: rates.Rate(1, 0, each + extra) for name, each in warm.items()}
    found = diagnose_dataset(stages, dataset)
    line = f"From a cold cache, a raw read gives {figure(cold.mb_per_second, 1)} MB/s. {found}"
    return Report(
        f"{report.text}\n{line}",
        {**report.data, "cold": {"raw": cold.to_dict(), "diagnosis": found._asdict()}},
    )


def _failure(rows: Sequence[dict[str, Any]], min_rate: float | None) -> str | None:
    """A peer's failure is only reported, unless no loader of ours was asked for."""
    judged = [row for row in rows if row["ours"]] or rows
    failed = [row for row in judged if row["status"] != "ok"]
    if failed and (failed[0]["ours"] or min_rate or len(failed) == len(judged)):
        return f"{failed[0]['label']}: {failed[0]['status']}: {failed[0]['cause']}"
    for row in judged:
        if min_rate and (rate := row["examples_per_second"]["median"]) < min_rate:
            return too_slow(row["label"], rate, min_rate)
    return None
