"""Presents the benchmark's results as data, as a table, and as files."""

import csv
import io
import json
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from shardwright import storage
from shardwright.util.terminal import printable

from ..formatting import format_count, format_rate, format_table
from . import chart
from .loaders.job import AUDIO_SAMPLES, VIDEO_FRAMES
from .results import BenchmarkConfig, LoaderResult

Row = Mapping[str, Any]

_WORKLOADS = {
    "crop": "Random crop, resize to {size} x {size}, and flip",
    "resize": "Resize to {size} x {size}",
    "audio": f"Decode, and take {AUDIO_SAMPLES:,} samples at random",
    "video": f"Decode, take {VIDEO_FRAMES} frames at random, and resize to {{size}} x {{size}}",
    "table": "Parse every column",
}
_HEADER = (
    *("loader", "examples/s", "min", "max", "MB/s", "first batch ms", "CPU ms each"),
    *("peak MB", "output", "antialias"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
# The report warns if a cold input is cached, or a warm one is not, by more than this fraction.
_CACHE_TOLERANCE = 0.1
_MIN_BATCHES_PER_WORKER = 4


def to_dict(results: Sequence[LoaderResult], config: BenchmarkConfig) -> dict[str, Any]:
    return {
        "examples": len(results[0].inputs.dataset),
        "batch_size": config.batch_size,
        "size": config.size,
        "workers": config.workers,
        "cores": len(config.cores),
        "loaders": [result.to_dict() for result in results],
    }


def to_text(data: Row) -> str:
    sections = [f"{_conditions(data)} Figures are medians over the timed epochs."]
    if data["examples"] < (
        enough := _MIN_BATCHES_PER_WORKER * data["batch_size"] * data["workers"]
    ):
        sections[0] += (
            f"\nWith under {enough:,} examples, they mostly show what it costs to start an epoch."
        )
    for title, rows in groups(data).items():
        measured = [row for row in rows if row["status"] == "ok"]
        lines = [title, *([format_table([_HEADER, *map(_cells, measured)])] if measured else [])]
        lines += filter(None, map(_note, rows))
        sections.append("\n".join(lines))
    return "\n\n".join(sections)


def groups(data: Row) -> dict[str, list[Row]]:
    """Groups the rows that are comparable under a title, with the fastest first."""
    found: dict[str, list[Row]] = {}
    for row in data["loaders"]:
        cache = "remote storage" if row.get("cached_share", 1) is None else f"{row['cache']} cache"
        title = _WORKLOADS[row["workload"]].format(size=data["size"])
        words = filter(None, (title, row.get("variant"), cache))
        found.setdefault("; ".join(words), []).append(row)
    return {title: sorted(rows, key=lambda row: -_rate(row)) for title, rows in found.items()}


def write(folder: pathlib.Path, table_text: str, data: Row) -> list[str]:
    contents = {
        "report.txt": printable(table_text) + "\n",
        "report.json": json.dumps(data, indent=1) + "\n",
        "output.csv": _csv(data["loaders"]),
        "chart.svg": chart.svg(groups(data), f"Examples per second. {_conditions(data)}"),
    }
    for name, content in contents.items():
        storage.write(str(folder / name), content.encode())
    return list(contents)


def _conditions(data: Row) -> str:
    return (
        f"{format_count(data['examples'], 'example')} in batches of {data['batch_size']}, "
        f"with {format_count(data['workers'], 'worker')} on {format_count(data['cores'], 'core')}."
    )


def _rate(row: Row) -> float:
    return row["examples_per_second"]["median"] if row["status"] == "ok" else 0


def _cells(row: Row) -> tuple[str, ...]:
    return (
        row["loader"],
        *map(format_rate, row["examples_per_second"].values()),
        format_rate(row["mb_per_second"]["median"], 1),
        f"{row['first_batch_ms']['median']:,.0f}",
        f"{row['cpu_ms_per_example']['median']:,.3f}",
        f"{row['peak_memory_mb']['median']:,.0f}",
        row["output"]["dtype"] or "-",
        {True: "yes", False: "no", None: "-"}[row["antialias"]],
    )


def _note(row: Row) -> str | None:
    if row["status"] != "ok":
        return f"{row['loader']}: {row['status']}: {row['cause']}"
    share = row["cached_share"] and row["cached_share"]["median"]
    if share is not None and abs(share - (row["cache"] == "warm")) > _CACHE_TOLERANCE:
        return f"{row['loader']}: not truly {row['cache']}: {share:.0%} of its input was cached"
    return None


def _csv(rows: Sequence[Row]) -> str:
    """A loader that failed has an empty cell, never a zero."""
    out = io.StringIO()
    for row in rows:
        label = f"'{row['label']}" if row["label"].startswith(_FORMULA_STARTS) else row["label"]
        csv.writer(out, lineterminator="\n").writerow([label, _rate(row) or ""])
    return out.getvalue()
