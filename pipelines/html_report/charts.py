"""Chooses the bars of each chart on the page. The templates call these functions."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..bar_geometry import Bar, Column, bars, columns
from ..saved_throughput import RateRow

_MAX_BINS = 40
# This matches LogHistogram. A bin that held only part of a bucket would look like a dip.
_BUCKETS_PER_DOUBLING = 16
_MAX_BARS = 24


def histogram(distribution: Mapping[str, Any]) -> list[Column]:
    """The axis is logarithmic, and zeros have the first column to themselves."""
    buckets: collections.Counter[int] = collections.Counter()
    for middle, count in distribution["histogram"]:
        if middle:
            buckets[round(math.log2(middle) * _BUCKETS_PER_DOUBLING)] += count
    steps = range(min(buckets, default=0), max(buckets, default=-1) + 1)
    width = math.ceil(len(steps) / _MAX_BINS) or 1
    bins = [sum(buckets[first + n] for n in range(width)) for first in steps[::width]]
    zeros = distribution["count"] - buckets.total()
    return columns([zeros, *bins] if zeros else bins)


def class_balance(classes: Sequence[Mapping[str, Any]], splits: Sequence[str]) -> dict[str, Any]:
    """Ranks the classes by size. If there are many, only the largest and smallest get bars."""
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


def count_bars(counts: Mapping[str, int], unit: str) -> list[Bar]:
    return bars([(name, {unit: count}) for name, count in counts.items()])


def reason_bars(skipped: Sequence[Mapping[str, str]]) -> list[Bar]:
    """Counts the most common reasons for skipping, without the details that follow a colon."""
    counts = collections.Counter(each["reason"].partition(": ")[0] for each in skipped)
    return count_bars(dict(counts.most_common(_MAX_BARS // 2)), "sources")


def rate_bars(rows: Sequence[RateRow]) -> list[Bar]:
    return bars([(r.name, {"examples/s": r.examples_per_second}) for r in rows if r.status == "ok"])
