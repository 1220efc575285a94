"""`shardwright inspect`: what is in a dataset."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .inspection import Inspection
from .report import Report, table

_MOST_SHOWN = 10
_LONGEST_TYPE = 70
_QUANTILES = ("min", "p5", "median", "p95", "max")


def run(options: argparse.Namespace) -> Report:
    data = Inspection(options.dataset).data()
    return Report("\n\n".join(filter(None, _sections(data))), data)


def _sections(data: Mapping[str, Any]) -> Iterator[str]:
    splits = list(data["splits"])
    compressed = "" if data["compression"] == "none" else f", compression: {data['compression']}"
    yield f"{data['name']}: {data['format']}, each record one {data['record']}{compressed}"
    yield table(
        [
            ("split", "examples", "shards", "MB", "examples in a shard", "MB in a shard"),
            *_split_rows(data["splits"]),
        ]
    )
    width = max(map(len, ["feature", *data["features"]]))
    types = {"feature": "type"} | {name: _type(each) for name, each in data["features"].items()}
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
    yield "\n".join(f"Note: {note}" for note in data["notes"])


def _split_rows(splits: Mapping[str, Any]) -> Iterator[Sequence[str]]:
    for name, split in splits.items():
        counts, sizes = split["shard_examples"], split["shard_bytes"]
        yield (
            name,
            f"{split['examples']:,}",
            f"{split['shards']:,}",
            f"{split['bytes'] / 1e6:,.1f}",
            f"{min(counts):,} to {max(counts):,}",
            f"{min(sizes) / 1e6:,.1f} to {max(sizes) / 1e6:,.1f}",
        )


def _type(written: Any) -> str:
    if isinstance(written, dict) and (word := next(iter(written))).startswith("label"):
        return f"{word}, {len(written[word]):,} classes"
    text = written if isinstance(written, str) else json.dumps(written, ensure_ascii=False)
    return text if len(text) <= _LONGEST_TYPE else text[: _LONGEST_TYPE - 3] + "..."


def _classes(feature: str, classes: Sequence[Any], splits: Sequence[str]) -> str:
    """Of many, the largest and the smallest."""
    by_size = sorted(classes, key=lambda each: -sum(each["examples"].values()))
    rows = [(c["name"], *(f"{count:,}" for count in c["examples"].values())) for c in by_size]
    if len(rows) > 2 * _MOST_SHOWN:
        gap = (f"({len(rows) - 2 * _MOST_SHOWN:,} more)", *[""] * len(splits))
        rows = [*rows[:_MOST_SHOWN], gap, *rows[-_MOST_SHOWN:]]
    return table([(feature, *splits), *rows])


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
