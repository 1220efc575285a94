"""`shardwright throughput --loaders`: runs the loader benchmark, and writes its reports."""

import argparse
import contextlib
import pathlib
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import UsageError
from shardwright.util.options import check_int, check_positive, worker_count

from .. import datasets, throughput
from ..formatting import format_rate
from ..loader_benchmark import benchmark, catalog, page_cache, reports
from ..loader_benchmark.inputs import BucketInputs, Inputs
from ..loader_benchmark.results import BenchmarkConfig, LoaderResult
from .arguments import LOADER_DEFAULTS
from .report import Report
from .summaries import below_min_rate, throughput_report

# If more than this fraction of the shards cannot be evicted, a cold read is not reported.
_MAX_CACHED_WHEN_COLD = 0.1


def run(
    given: argparse.Namespace, measure_stages: Callable[[], throughput.ThroughputResult]
) -> Report:
    options = argparse.Namespace(**vars(given))
    for name, default in LOADER_DEFAULTS.items():
        if getattr(options, name) is None:
            setattr(options, name, default)
    config = _config(options)
    output = _local_path("--output-dir", options.output_dir)
    with benchmark.clean_up_on_signals(), contextlib.ExitStack() as stack:
        scratch = options.scratch_dir or stack.enter_context(
            tempfile.TemporaryDirectory(prefix="shardwright-loaders-")
        )
        inputs = _inputs(options, _local_path("--scratch-dir", scratch), stack)
        for folder in (output, inputs.folder):
            if folder.resolve().is_relative_to(pathlib.Path(inputs.dataset.path).resolve()):
                raise UsageError(f"{folder} is inside the dataset; choose another folder")
        if given.transform and inputs.media != "image":
            raise UsageError(f"--transform is for images, and this is a {inputs.media} dataset")
        if options.cache != "warm" and inputs.reads_remotely:
            raise UsageError(f"--cache {options.cache} needs a copy of the dataset on this machine")
        results = _empty_results(options, inputs)
        stages = _stages_report(measure_stages(), inputs, options)
        benchmark.run(results, config, output / "logs")
    compared = reports.to_dict(results, config)
    text = f"{stages.text}\n\n{reports.to_text(compared)}"
    data = {**stages.data, **compared, "output_dir": str(output)}
    names = reports.write(output, text, data)
    failure = _failure(compared["loaders"], options.min_rate)
    return Report(f"{text}\n\nIn {output}: {', '.join(names)}", data, failure)


def _config(options: argparse.Namespace) -> BenchmarkConfig:
    for name in ("epochs", "batch_size", "size"):
        check_int(name, getattr(options, name))
    check_positive("--time-limit", options.time_limit)
    workers = worker_count(options.workers)
    return BenchmarkConfig(options.batch_size, options.size, workers, options.time_limit)


def _inputs(
    options: argparse.Namespace, scratch: pathlib.Path, stack: contextlib.ExitStack
) -> Inputs:
    if not (bucket := options.stream_from):
        return Inputs(options.dataset, options.split, scratch)
    if not storage.get_filesystem(bucket).remote:
        raise UsageError(f"--stream-from must be a gs:// or s3:// folder; got {bucket}")
    if options.cache != "warm":
        raise UsageError("--cache does not go with --stream-from, where nothing is cached")
    inputs = BucketInputs(options.dataset, options.split, scratch, bucket)
    if f"{storage.absolute(bucket)}/".startswith(f"{inputs.dataset.path}/"):
        raise UsageError(f"{bucket} is inside the dataset; choose another folder")
    return stack.enter_context(contextlib.closing(inputs))


def _local_path(flag: str, path: str) -> pathlib.Path:
    if storage.get_filesystem(path).remote:
        raise UsageError(f"{flag} must be on this machine; got {path}")
    return pathlib.Path(storage.absolute(path))


def _empty_results(options: argparse.Namespace, inputs: Inputs) -> list[LoaderResult]:
    workloads: Sequence[str] = [inputs.media]
    if inputs.media == "image":
        workloads = catalog.IMAGE_WORKLOADS if options.transform == "both" else [options.transform]
    loaders = catalog.choose(
        options.loaders, workloads[0], options.peer_python, options.stream_from
    )
    return [
        LoaderResult(loader, inputs, workload, cache, options.epochs)
        for workload in workloads
        for cache in (("warm", "cold") if options.cache == "both" else (options.cache,))
        for loader in loaders
    ]


def _stages_report(
    warm: throughput.ThroughputResult, inputs: Inputs, options: argparse.Namespace
) -> Report:
    """The stages read a small dataset from the page cache, so `--cache cold` adds a cold read."""
    report, view = throughput_report(warm), inputs.dataset
    if options.cache == "warm" or datasets.is_remote(view):
        return report
    if page_cache.evict(datasets.shard_paths(view)) > _MAX_CACHED_WHEN_COLD:
        return report
    cold = throughput.measure_cold_read(view, warm)
    rate = format_rate(cold.raw.mb_per_second, 1)
    line = f"From a cold cache, a raw read gives {rate} MB/s. {cold.diagnosis}"
    return Report(f"{report.text}\n{line}", {**report.data, "cold": cold.to_dict()})


def _failure(rows: Sequence[dict[str, Any]], min_rate: float | None) -> str | None:
    """Another library's loader fails the command only if none of Shardwright's was requested."""
    decisive = [row for row in rows if row["ours"]] or rows
    failed = [row for row in decisive if row["status"] != "ok"]
    if failed and (failed[0]["ours"] or min_rate or len(failed) == len(decisive)):
        return f"{failed[0]['label']}: {failed[0]['status']}: {failed[0]['cause']}"
    for row in decisive:
        if min_rate and (rate := row["examples_per_second"]["median"]) < min_rate:
            return below_min_rate(row["label"], rate, min_rate)
    return None
