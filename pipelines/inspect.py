"""`shardwright inspect`: what is in a dataset."""

import argparse
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import UsageError

from .inspection import Inspection, throughput_groups, type_words
from .rate_tables import figure
from .report import Report, table

_MOST_SHOWN = 10
_QUANTILES = ("min", "p5", "median", "p95", "max")


def run(options: argparse.Namespace) -> Report:
    target = None if options.html is None else _page_path(options.html, options.dataset)
    inspection = Inspection(options.dataset)
    data = inspection.data()
    text = "\n\n".join(filter(None, _sections(data)))
    if target is None:
        return Report(text, data)
    from .page import document  # Late: the text needs no templates or codecs.

    storage.write(target, document.render(inspection, data, options.dataset).encode())
    return Report(f"{text}\n\nThe page is {target}", {**data, "html": target})


def _page_path(given: str, dataset: str) -> str:
    target, folder = storage.absolute(given), storage.absolute(dataset)
    if os.path.isdir(target):
        raise UsageError(f"--html takes the name of a file, and {target} is a folder")
    real, real_folder = (p if "://" in p else os.path.realpath(p) for p in (target, folder))
    is_inside = real.startswith(f"{real_folder}/") and not real.endswith((".html", ".htm"))
    if real == real_folder or is_inside:
        raise UsageError(f"--html {given} could replace a file of the dataset; choose another name")
    return target


def _sections(data: Mapping[str, Any]) -> Iterator[str]:
    splits = list(data["splits"])
    compressed = (
        "" if data["compression"] in ("none", None) else f", compression: {data['compression']}"
    )
    yield f"{data['name']}: {data['format']}, each record one {data['record']}{compressed}"
    yield table(
        [
            ("split", "examples", "shards", "MB", "examples in a shard", "MB in a shard"),
            *_split_rows(data["splits"]),
        ]
    )
    width = max(map(len, ["feature", *data["features"]]))
    types = {"feature": "type"} | {name: type_words(t) for name, t in data["features"].items()}
    yield "\n".join(f"{name:{width}}  {text}" for name, text in types.items())
    for feature, classes in data["classes"].items():
        yield _classes(feature, classes, splits)
    spreads = [
        (name, *(f"{each[q]:,}" for q in _QUANTILES)) for name, each in data["spreads"].items()
    ]
    yield table([("spread", *_QUANTILES), *spreads]) if spreads else ""
    nulls = [(name, *(f"{n:,}" for n in counts.values())) for name, counts in data["nulls"].items()]
    yield table([("nulls", *splits), *nulls]) if nulls else ""
    yield "\n".join(f"Images {how}: {count:,}" for how, count in data["converted"].items())
    skipped = [f"  {each['source']}: {each['reason']}" for each in data["skipped"][:_MOST_SHOWN]]
    yield "\n".join([f"Skipped sources: {len(data['skipped']):,}", *skipped])
    yield "\n".join(_duplicates(data["duplicates"]))
    yield "\n".join(_throughput(data["throughput"])).rstrip() if data["throughput"] else ""
    yield "\n".join(f"Note: {note}" for note in data["notes"])


def _split_rows(splits: Mapping[str, Any]) -> Iterator[Sequence[str]]:
    for name, split in splits.items():
        counts, sizes = split["shard_examples"], split["shard_bytes"]
        yield (
            name,
            f"{split['examples']:,}",
            f"{split['shards']:,}",
            f"{split['bytes'] / 1e6:,.1f}",
            f"{min(counts, default=0):,} to {max(counts, default=0):,}",
            f"{min(sizes, default=0) / 1e6:,.1f} to {max(sizes, default=0) / 1e6:,.1f}",
        )


def _classes(feature: str, classes: Sequence[Any], splits: Sequence[str]) -> str:
    """Of many, the largest and the smallest."""
    by_size = sorted(classes, key=lambda each: -sum(each["examples"].values()))
    rows = [(c["name"], *(f"{count:,}" for count in c["examples"].values())) for c in by_size]
    if len(rows) > 2 * _MOST_SHOWN:
        gap = (f"({len(rows) - 2 * _MOST_SHOWN:,} more)", *[""] * len(splits))
        rows = [*rows[:_MOST_SHOWN], gap, *rows[-_MOST_SHOWN:]]
    return table([(feature, *splits), *rows])


def _throughput(report: Mapping[str, Any]) -> Iterator[str]:
    yield f"Latest throughput, measured at {report['measured_at']}:"
    for title, rates in throughput_groups(report).items():
        rows = [
            (each.name, figure(each.examples_per_second), figure(each.mb_per_second, 1))
            if each.status == "ok"
            else (each.name, each.status, "")
            for each in rates
        ]
        yield table([(title, "examples/s", "MB/s"), *rows])
        yield ""


def _duplicates(found: Mapping[str, Any] | None) -> Iterator[str]:
    if found is None:
        yield "Exact duplicates: not looked for among so many examples"
        return
    yield "Exact duplicates:" if found["groups"] else "Exact duplicates: none"
    for each in found["across"]:
        first, second = each["splits"]
        yield f"  LEAK: examples of {second} that are in {first} too: {each['examples']:,}"
    for split, count in found["within"].items():
        if count:
            yield f"  examples that repeat another within {split}: {count:,}"
    for group in found["groups"][:_MOST_SHOWN]:
        names = (f"{m['split']}[{m['position']}] {m['name'] or ''}".rstrip() for m in group)
        yield "    " + " = ".join(names)
