"""`shardwright build`: the build, then a short read-throughput stage."""

import argparse
import time

import shardwright
from shardwright.runners.runner import Runner
from shardwright.terminal import tell

from . import throughput, throughput_on_beam
from .find_builder import builder_for
from .report import Report, table

_MAX_SKIPPED_SHOWN = 10
_BRIEF_SECONDS = 0.5


def run(options: argparse.Namespace) -> Report:
    started = time.perf_counter()
    builder = builder_for(options)
    result = builder.build(
        options.source,
        overwrite=options.overwrite,
        repair=options.repair,
        workers=options.workers,
        beam_options=options.beam_flags,
        dry_run=options.dry_run,
    )
    report = summary(result, time.perf_counter() - started)
    text, data = report.text, report.data
    if options.no_throughput or not result.committed:
        return Report(f"{text}\n\n{result.path}", data)
    largest = max(result.splits, key=lambda split: result.splits[split]["examples"])
    runner = Runner(options.beam_flags, workers=options.workers, dry_run=options.dry_run)
    try:
        if runner.is_local or runner.makes_template or runner.dry_run:
            rates = throughput.measure(result.path, largest, _BRIEF_SECONDS, options.workers)
        else:
            rates = throughput_on_beam.measure(result.path, runner)
    except shardwright.ShardwrightError as error:
        failure = f"The dataset was built, but the read-throughput stage failed: {error}"
        return Report(f"{text}\n\n{result.path}", data, failure)
    return Report(f"{text}\n\n{rates.text}\n\n{result.path}", {**data, "throughput": rates.data})


def summary(result: shardwright.BuildResult, seconds: float) -> Report:
    for note in result.notes:
        tell(f"Note: {note}")
    rows = [
        (name, f"{split['examples']:,}", f"{split['shards']:,}", f"{split['bytes'] / 1e6:,.1f}")
        for name, split in result.splits.items()
    ]
    done = (
        f"Built in {seconds:.1f} s. Shards written: {result.shards_written}; "
        f"reused: {result.shards_reused}."
    )
    lines = [
        done if result.committed else "Planned, and not built:",
        table([("split", "examples", "shards", "MB"), *rows]),
        *(f"Images {how}: {count:,}" for how, count in result.converted.items()),
    ]
    if result.skipped:
        lines.append(f"Left out, and listed in manifest.json: {len(result.skipped):,}")
        lines += [f"  {path}: {why}" for path, why in result.skipped[:_MAX_SKIPPED_SHOWN]]
    return Report("\n".join(lines), {**result.to_dict(), "seconds": round(seconds, 3)})
