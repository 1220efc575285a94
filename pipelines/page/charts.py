"""The geometry of the charts, in percent. The templates draw it."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..inspection import Measured

_MAX_COLUMNS = 100
_MAX_BINS = 40
_STEPS_IN_A_DOUBLING = 16  # As in a Spread. A bin of part of a bucket would look like a dip.
_MAX_BARS = 24


class Column(NamedTuple):
    """Stands for the values from `first` to `last`, whose heights run from `low` to `high`."""

    first: int
    last: int
    least: float
    most: float
    low: float
    high: float


class Bar(NamedTuple):
    name: str
    total: float
    parts: list[tuple[str, float, float, float]]  # Each one's name, value, start and width.


def columns(values: Sequence[float]) -> list[Column]:
    """Neighbours share a column when there are many, in a way that hides no outlier."""
    step, top = math.ceil(len(values) / _MAX_COLUMNS) or 1, max(values, default=0)
    found = []
    for first in range(0, len(values), step):
        part = values[first : first + step]
        least, most = min(part), max(part)
        heights = _percent(least, top), _percent(most, top)
        found.append(Column(first, first + len(part) - 1, least, most, *heights))
    return found


def histogram(spread: Mapping[str, Any]) -> list[Column]:
    """On a logarithmic axis. Zeros have the first column to themselves."""
    buckets: collections.Counter[int] = collections.Counter()
    for middle, count in spread["histogram"]:
        if middle:
            buckets[round(math.log2(middle) * _STEPS_IN_A_DOUBLING)] += count
    steps = range(min(buckets, default=0), max(buckets, default=-1) + 1)
    width = math.ceil(len(steps) / _MAX_BINS) or 1
    bins = [sum(buckets[first + n] for n in range(width)) for first in steps[::width]]
    zeros = spread["count"] - buckets.total()
    return columns([zeros, *bins] if zeros else bins)


def bars(rows: Sequence[tuple[str, Mapping[str, float]]], whole: float = 0) -> list[Bar]:
    """Each row is a name, and the parts that its bar stacks. The axis reaches `whole` at least."""
    top = max([whole, *(sum(parts.values()) for _, parts in rows)])
    found = []
    for name, values in rows:
        parts, start = [], 0.0
        for part, value in values.items():
            parts.append((part, value, round(start, 2), _percent(value, top)))
            start += parts[-1][-1]
        found.append(Bar(name, sum(values.values()), parts))
    return found


def class_balance(classes: Sequence[Mapping[str, Any]], splits: Sequence[str]) -> dict[str, Any]:
    """Largest first. Of many classes, only the two ends get bars."""
    rows = [
        (each["name"], {split: each["examples"][split] for split in splits}) for each in classes
    ]
    ranked = bars(sorted(rows, key=lambda row: -sum(row[1].values())))
    is_many, end = len(ranked) > _MAX_BARS, _MAX_BARS // 3
    return {
        "all": ranked,
        "ends": [ranked[:end], ranked[-end:]] if is_many else [ranked],
        "curve": columns([bar.total for bar in ranked]) if is_many else None,
    }


def count_bars(counts: Mapping[str, int], what: str) -> list[Bar]:
    return bars([(name, {what: count}) for name, count in counts.items()])


def reason_bars(skipped: Sequence[Mapping[str, str]]) -> list[Bar]:
    """The commonest reasons, without the details that follow a colon."""
    counts = collections.Counter(each["reason"].partition(": ")[0] for each in skipped)
    return count_bars(dict(counts.most_common(_MAX_BARS // 2)), "sources")


def rate_bars(rates: Sequence[Measured]) -> list[Bar]:
    return bars(
        [(r.name, {"examples/s": r.examples_per_second}) for r in rates if r.status == "ok"]
    )


def _percent(value: float, top: float) -> float:
    """What is not nothing stays visible."""
    return max(round(100 * value / top, 2), 0.5) if value else 0
