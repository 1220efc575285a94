"""The geometry of bar charts, in percent of an axis. The HTML and SVG reports draw it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_MAX_COLUMNS = 100
_MIN_VISIBLE = 0.5


class Segment(NamedTuple):
    name: str
    value: float
    start: float
    width: float


class Bar(NamedTuple):
    """A horizontal bar of stacked segments."""

    name: str
    total: float
    segments: list[Segment]


class Column(NamedTuple):
    """A vertical bar for the values at the positions from `first` to `last`.

    `low` is the height of their minimum, and `high` is that of their maximum.
    """

    first: int
    last: int
    minimum: float
    maximum: float
    low: float
    high: float


def bars(rows: Sequence[tuple[str, Mapping[str, float]]], axis_max: float = 0) -> list[Bar]:
    """Each row is a name, with the value of each segment. The axis reaches at least `axis_max`."""
    axis_max = max([axis_max, *(sum(values.values()) for _, values in rows)])
    result = []
    for name, values in rows:
        segments, start = [], 0.0
        for segment, value in values.items():
            segments.append(Segment(segment, value, round(start, 2), percent(value, axis_max)))
            start += segments[-1].width
        result.append(Bar(name, sum(values.values()), segments))
    return result


def columns(values: Sequence[float]) -> list[Column]:
    """If there are many values, neighbours share a column, whose range still shows any outlier."""
    step, axis_max = math.ceil(len(values) / _MAX_COLUMNS) or 1, max(values, default=0)
    result = []
    for first in range(0, len(values), step):
        group = values[first : first + step]
        minimum, maximum = min(group), max(group)
        heights = percent(minimum, axis_max), percent(maximum, axis_max)
        result.append(Column(first, first + len(group) - 1, minimum, maximum, *heights))
    return result


def percent(value: float, axis_max: float) -> float:
    """Returns the length of a bar. Any value but zero stays visible."""
    return max(round(100 * value / axis_max, 2), _MIN_VISIBLE) if value else 0
