"""Turns the results of jobs into reports, where more than one command prints such a result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from shardwright.formats import manifest
from shardwright.util.terminal import one_line

from ..formatting import format_count, format_rate, format_size, format_table
from .report import Report

if TYPE_CHECKING:
    from shardwright.writer.result import BuildResult

    from ..rates import Rate
    from ..throughput import ThroughputResult
    from ..verify import VerifyResult

_MAX_SKIPPED_SHOWN = 10
_MAX_WORKERS_SHOWN = 20
_STOCK_ADVICE = "Restore these files. If TFDS has rebuilt or changed it, run `adopt --overwrite`."
_REPAIR_ADVICE = "Run its build again with --repair, which rebuilds only what is damaged."


def build_report(result: BuildResult, seconds: float) -> Report:
    done = (
        f"Built in {seconds:.1f} s. Shards written: {result.shards_written}; "
        f"reused: {result.shards_reused}."
    )
    lines = [
        done if result.committed else "Planned, and not built:",
        splits_table(result.splits, "shards"),
        *(f"Images {how}: {count:,}" for how, count in result.converted.items()),
    ]
    if result.changes:
        counts = (f"{kind}: {count:,}" for kind, count in result.changes.items())
        lines.append(f"Inputs {'; '.join(counts)}")
    if result.skipped:
        where = manifest.skipped_list_name(len(result.skipped))
        lines.append(f"Skipped, and listed in {where}: {len(result.skipped):,}")
        lines += [one_line(f"  {path}: {why}") for path, why in result.skipped[:_MAX_SKIPPED_SHOWN]]
    return Report("\n".join(lines), {**result.to_dict(), "seconds": round(seconds, 3)})


def splits_table(splits: Mapping[str, Mapping[str, int]], shards_heading: str) -> str:
    rows = [
        (name, f"{split['examples']:,}", f"{split['shards']:,}", f"{split['bytes'] / 1e6:,.1f}")
        for name, split in splits.items()
    ]
    return format_table([("split", "examples", shards_heading, "MB"), *rows])


def verify_report(result: VerifyResult) -> Report:
    if result.ok:
        shards = format_count(result.shards, "shard")
        text = f"Verified {shards} with {format_count(result.examples, 'example')}."
        return Report(text, result.to_dict())
    advice = _STOCK_ADVICE if result.is_stock else _REPAIR_ADVICE
    failure = "\n  ".join([f"{result.path} is damaged. {advice}", *result.problems])
    return Report(f"Problems found: {len(result.problems)}", result.to_dict(), failure)


def throughput_report(result: ThroughputResult) -> Report:
    decode = "decode + augment" if result.media == "image" else "decode"
    titles = {"raw": "raw read", "parse": "parse", "decode": decode}
    stages = {titles[name]: rate for name, rate in result.stages.items()}
    examples = format_count(result.examples, "example")
    if not result.per_shard:
        title = (
            f"Read throughput: {examples}, {format_count(result.workers, 'thread')}, "
            f"{result.seconds:g} s a stage"
        )
        return Report(
            f"{title}\n{rate_table('stage', stages)}\n{result.diagnosis}", result.to_dict()
        )
    title = (
        f"Read throughput on Beam: {examples}, {format_count(len(result.per_shard), 'shard')}, "
        f"{format_count(result.workers, 'worker')}"
    )
    slowest_first = sorted(result.per_worker, key=lambda each: each.stages["raw"].mb_per_second)
    worker_rows = [
        (each.worker, *(format_rate(rate.examples_per_second) for rate in each.stages.values()))
        for each in slowest_first[:_MAX_WORKERS_SHOWN]
    ]
    shards = {each.shard: each.stages["raw"] for each in result.slowest_shards}
    sections = [
        f"{title}\n{rate_table('all workers', stages)}\n{result.diagnosis}",
        format_table([("examples/s, slowest worker first", *stages), *worker_rows]),
        rate_table("slowest shards, raw read", shards),
    ]
    return Report("\n\n".join(sections), result.to_dict())


def rate_table(heading: str, rates: Mapping[str, Rate]) -> str:
    rows = [[heading, "examples/s", "MB/s", "requests", "downloaded"]]
    for name, rate in rates.items():
        speeds = format_rate(rate.examples_per_second), format_rate(rate.mb_per_second, 1)
        rows.append([name, *speeds, f"{rate.requests:,}", format_size(rate.downloaded_bytes)])
    in_bucket = any(rate.requests for rate in rates.values())
    return format_table([row if in_bucket else row[:3] for row in rows])


def below_min_rate(what: str, rate: float, min_rate: float) -> str:
    return f"{what} gave {format_rate(rate, 1)} examples/s, under --min-rate {min_rate:,.10g}"
