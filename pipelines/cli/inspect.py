"""`shardwright inspect`: shows what is in a dataset."""

import argparse
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import UsageError
from shardwright.formats.statistics.duplicates import train_first

from .. import episodes, saved_throughput, statistics
from ..formatting import format_count, format_rate, format_size, format_table
from .report import Report

_MAX_SHOWN = 10
_QUANTILES = {"min": "min", "p5": "~p5", "median": "~median", "p95": "~p95", "max": "max"}
_PAGE_START = b"<!doctype html>"


def run(options: argparse.Namespace) -> Report:
    target = None if options.html is None else _page_path(options.html, options.dataset)
    result = statistics.run(options.dataset)
    throughput = saved_throughput.load(result.path)
    data = {**result.to_dict(), "throughput": throughput}
    text = "\n\n".join(filter(None, _sections(_on_one_line(data), result.dataset.is_external)))
    if target is None:
        return Report(text, data)
    from ..html_report import page  # The text report needs neither its templates nor its codecs.

    storage.write(target, page.render(result, throughput, options.dataset).encode())
    return Report(f"{text}\n\nThe page is {target}", {**data, "html": target})


def _page_path(given: str, dataset: str) -> str:
    target, folder = storage.absolute(given), storage.absolute(dataset)
    if os.path.isdir(target):
        raise UsageError(f"--html takes the name of a file, and {target} is a folder")
    real, real_folder = (p if "://" in p else os.path.realpath(p) for p in (target, folder))
    is_named_as_page = real.lower().endswith((".html", ".htm"))
    if real == real_folder or (real.startswith(f"{real_folder}/") and not is_named_as_page):
        raise UsageError(f"--html {given} could replace a file of the dataset; choose another name")
    if not is_named_as_page and _holds_something_else(target):
        raise UsageError(
            f"--html {given} would replace a file that is not an HTML page; choose another name"
        )
    return target


def _holds_something_else(path: str) -> bool:
    if os.path.exists(path) and not os.path.isfile(path):  # Opening a pipe would block.
        return True
    try:
        start = storage.get_filesystem(path).open(path).read(0, len(_PAGE_START))
    except FileNotFoundError:
        return False
    return start not in (b"", _PAGE_START)


def _on_one_line(value: Any) -> Any:
    """Escapes line breaks, so that part of a name cannot look like a line of the report."""
    if isinstance(value, dict):
        return {_on_one_line(key): _on_one_line(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_on_one_line, value))
    return value.replace("\n", "\\n") if isinstance(value, str) else value


def _sections(data: Mapping[str, Any], is_external: bool) -> Iterator[str]:
    splits = train_first(data["splits"])
    compressed = (
        "" if data["compression"] in ("none", None) else f", compression: {data['compression']}"
    )
    yield f"{data['name']}: {data['format']}, each record one {data['record']}{compressed}"
    yield format_table(
        [
            ("split", "examples", "shards", "size", "examples in a shard", "size of a shard"),
            *(_split_row(name, data["splits"][name]) for name in splits),
        ]
    )
    width = max(map(len, ["feature", *data["features"]]))
    types = {"feature": "type"} | {
        name: statistics.short_type(t) for name, t in data["features"].items()
    }
    yield "\n".join(f"{name:{width}}  {text}" for name, text in types.items())
    for split in train_first(data["episodes"] or {}):
        yield _episodes(split, data["episodes"][split])
    for feature, classes in data["classes"].items():
        yield _classes(feature, classes, splits)
    distributions = [
        (name, *(f"{each[q]:,}" for q in _QUANTILES)) for name, each in data["spreads"].items()
    ]
    yield (
        format_table([("distribution", *_QUANTILES.values()), *distributions])
        if distributions
        else ""
    )
    for feature, counts in data["sounds"].items():
        rows = [(encoding, f"{count:,}") for encoding, count in counts.items()]
        yield format_table([(feature, "sounds"), *rows]) if rows else ""
    nulls = [(name, *(f"{each[s]:,}" for s in splits)) for name, each in data["nulls"].items()]
    yield format_table([("nulls", *splits), *nulls]) if nulls else ""
    yield "\n".join(f"Images {how}: {count:,}" for how, count in data["converted"].items())
    yield "" if is_external else "\n".join(_skipped(data["skipped"]))
    columns = ("version", "parent", "added", "removed", "changed")
    updates = [tuple(str(update[name]) for name in columns) for update in data["history"]]
    yield format_table([("update to version", *columns[1:]), *updates]) if updates else ""
    yield "\n".join(_duplicates(data["duplicates"]))
    yield "\n".join(_throughput(data["throughput"])).rstrip() if data["throughput"] else ""
    yield "\n".join(f"Note: {note}" for note in data["notes"])


def _split_row(name: str, split: Mapping[str, Any]) -> Sequence[str]:
    def span(values: Sequence[int], to_text: Callable[[int], str]) -> str:
        ends = min(values, default=0), max(values, default=0)
        return " to ".join(dict.fromkeys(map(to_text, ends)))

    return (
        name,
        f"{split['examples']:,}",
        f"{split['shards']:,}",
        format_size(split["bytes"]),
        span(split["shard_examples"], "{:,}".format),
        span(split["shard_bytes"], format_size),
    )


def _episodes(split: str, found: Mapping[str, Any]) -> str:
    lengths = found["lengths"]
    heading = (
        f"{split}: {format_count(found['episodes'], 'episode')} and "
        f"{format_count(found['steps'], 'step')}. An episode has {lengths['min']:,} to "
        f"{format_count(lengths['max'], 'step')}, and {lengths['mean']:,.1f} on average."
    )
    rows = list(episodes.rows(found["features"]))
    table = format_table([("steps", *episodes.COLUMNS, "not finite"), *rows])
    return f"{heading}\n{table}" if rows else heading


def _skipped(skipped: Sequence[Mapping[str, str]]) -> Iterator[str]:
    yield f"Skipped sources: {len(skipped):,}"
    yield from (f"  {each['source']}: {each['reason']}" for each in skipped[:_MAX_SHOWN])
    if len(skipped) > _MAX_SHOWN:
        yield f"  and {len(skipped) - _MAX_SHOWN:,} more; --json has them all"


def _classes(feature: str, classes: Sequence[Any], splits: Sequence[str]) -> str:
    """If there are many classes, the table has only the largest and the smallest."""
    by_size = sorted(classes, key=lambda each: -sum(each["examples"].values()))
    rows = [(c["name"], *(f"{c['examples'][split]:,}" for split in splits)) for c in by_size]
    if len(rows) > 2 * _MAX_SHOWN:
        gap = (f"({len(rows) - 2 * _MAX_SHOWN:,} more)", *[""] * len(splits))
        rows = [*rows[:_MAX_SHOWN], gap, *rows[-_MAX_SHOWN:]]
    return format_table([(feature, *splits), *rows])


def _throughput(report: Mapping[str, Any]) -> Iterator[str]:
    yield f"Latest throughput, measured at {report['measured_at']}:"
    for title, rates in saved_throughput.rate_groups(report).items():
        rows = [
            (each.name, format_rate(each.examples_per_second), format_rate(each.mb_per_second, 1))
            if each.status == "ok"
            else (each.name, each.status, "")
            for each in rates
        ]
        yield format_table([(title, "examples/s", "MB/s"), *rows])
        yield ""


def _duplicates(found: Mapping[str, Any] | None) -> Iterator[str]:
    if found is None:
        yield "Exact duplicates: not searched for, since there are too many examples"
        return
    yield "Exact duplicates:" if found["groups"] else "Exact duplicates: none"
    compared = found["compared"]
    if found["groups"] and compared != "examples":
        yield f"  Only the {compared} are compared, so the other features may differ."
    for each in found["across"]:
        first, second = each["splits"]
        yield f"  LEAK: {compared} of {second} that are in {first} too: {each['examples']:,}"
    for split, count in found["within"].items():
        if count:
            yield f"  {compared} that repeat another within {split}: {count:,}"
    if found["groups"]:
        yield f"  Some sets of equal {compared}, leaks first:"
    for group in found["groups"][:_MAX_SHOWN]:
        names = (f"{m['split']}[{m['position']}] {m['name'] or ''}".rstrip() for m in group)
        yield "    " + " = ".join(names)
