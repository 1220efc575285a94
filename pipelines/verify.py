"""`shardwright verify`: checks every shard and index against the manifest."""

import argparse
import functools
import operator

from shardwright import storage
from shardwright.formats import manifest
from shardwright.options import worker_count
from shardwright.readers import integrity

from .report import Report

_ADVICE = "Run its build again with --repair, which rebuilds only what is damaged."


def run(options: argparse.Namespace) -> Report:
    if not (options.beam or options.beam_flags):
        return check(options.dataset, options.workers)
    # Late, since they import Beam.
    from shardwright import launcher, transforms
    from shardwright.runners.runner import Runner

    folder, dataset = _load(options.dataset)
    checks = [
        functools.partial(integrity.shard_problems, folder, dataset, s) for s in dataset.shards
    ]
    found = launcher.collect(
        lambda shards, count, path: (
            transforms.MapShards(operator.call, shards, count) | transforms.CollectResults(path)
        ),
        checks,
        folder,
        launcher.Launch(name="verify", runner=Runner(options.beam_flags, workers=options.workers)),
    )
    problems = [*integrity.metadata_problems(folder, dataset), *(p for each in found for p in each)]
    return _report(folder, dataset, problems)


def check(path: str, workers: int | None = None) -> Report:
    folder, dataset = _load(path)
    return _report(folder, dataset, integrity.verify(folder, dataset, worker_count(workers)))


def _load(path: str) -> tuple[str, manifest.Manifest]:
    folder = manifest.locate(storage.absolute(path))
    return folder, manifest.load(folder)


def _report(folder: str, dataset: manifest.Manifest, problems: list[str]) -> Report:
    shards = list(dataset.shards)
    examples = sum(shard.examples for shard in shards)
    data = {
        "path": folder,
        "ok": not problems,
        "shards": len(shards),
        "examples": examples,
        "problems": problems,
    }
    if problems:
        failure = "\n  ".join([f"{folder} is damaged. {_ADVICE}", *problems])
        return Report(f"Problems found: {len(problems)}", data, failure)
    return Report(f"Verified {len(shards)} shards with {examples:,} examples.", data)
