"""Converts stored values to the Python values that a reader returns."""

import datetime
import decimal
import functools
import json
import operator
import uuid
import zoneinfo
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwright.schema.field import MEDIA, TICKS_PER_SECOND, Example, Field
from shardwright.schema.traversal import Converter, map_leaves

EPOCH = datetime.datetime(1970, 1, 1)

# Python's types hold every time in this range, which is from the year 68 to 9892.
_USUAL_SECONDS = -6e10, 2.5e11
_PARSERS: dict[str, Converter] = {"decimal": decimal.Decimal, "uuid": uuid.UUID, "json": json.loads}


def make_decoder(
    fields: Sequence[Field], decode: bool, arrays: bool = False
) -> Callable[[Example], Example] | None:
    """Returns a function that converts an example in place, or None if none is needed.

    With `decode`, media and tensors become arrays. With `arrays`, only tensors do.
    """

    def decoder(field: Field) -> Converter | None:
        return value_decoder(decode or (arrays and field.kind == "tensor"), field)

    return map_leaves(fields, decoder)


def time_zone(name: str) -> datetime.tzinfo:
    """Parses UTC, an offset such as +02:00, or a name such as Europe/Paris."""
    if name == "UTC":
        return datetime.UTC
    if name[:1] in ("+", "-"):
        return datetime.datetime.strptime(name, "%z").tzinfo or datetime.UTC
    return zoneinfo.ZoneInfo(name)


def times(field: Field, ticks: np.ndarray) -> list[Any]:
    """Does what `value_decoder` does, for many values of a date, time, timestamp or duration."""
    unit = "D" if field.kind == "date" else str(field.unit)
    seconds = ticks * 86_400.0 if unit == "D" else ticks / TICKS_PER_SECOND[unit]
    lowest, highest = (0, 86_400) if field.kind == "time" else _USUAL_SECONDS
    is_usual = ((seconds >= lowest) & (seconds < highest)).all()
    if not is_usual or (unit == "ns" and (ticks % 1000).any()):
        return list(map(value_decoder(False, field) or int, ticks.tolist()))
    elapsed = (ticks // 1000).view("m8[us]") if unit == "ns" else ticks.view(f"m8[{unit}]")
    if field.kind == "duration":
        return elapsed.tolist()
    if field.zone:
        in_utc = map(EPOCH.replace(tzinfo=datetime.UTC).__add__, elapsed.tolist())
        return list(map(operator.methodcaller("astimezone", time_zone(field.zone)), in_utc))
    moments = (np.datetime64(0, "D") + elapsed).tolist()
    return list(map(datetime.datetime.time, moments)) if field.kind == "time" else moments


def value_decoder(decode: bool, field: Field) -> Converter | None:
    """Returns the converter of one value that is neither nested nor null, if it needs one."""
    if field.kind in MEDIA and decode:
        return field.codec().decode
    if field.kind == "tensor" and not decode:
        return np.ndarray.tolist
    if field.kind == "date":
        return _date
    if field.kind == "timestamp":
        return functools.partial(_timestamp, field.unit, field.zone and time_zone(field.zone))
    if field.kind in ("time", "duration"):
        return functools.partial(_time if field.kind == "time" else _duration, field.unit)
    return _PARSERS.get(field.kind)


# Where Python's types cannot hold a value, NumPy's or pandas's give it exactly.


def _date(days: int) -> Any:
    try:
        return EPOCH.date() + datetime.timedelta(days)
    except OverflowError:
        return np.datetime64(days, "D")


def _duration(unit: Any, ticks: int) -> Any:
    microseconds, remainder = divmod(ticks * 10**6, TICKS_PER_SECOND[unit])
    if remainder or abs(microseconds) >= 86_400 * 10**6 * datetime.timedelta.max.days:
        return np.timedelta64(ticks, unit)
    return datetime.timedelta(microseconds=microseconds)


def _time(unit: Any, ticks: int) -> Any:
    elapsed = _duration(unit, ticks)
    is_within_a_day = isinstance(elapsed, datetime.timedelta) and elapsed.days == 0
    return (EPOCH + elapsed).time() if is_within_a_day else elapsed


def _timestamp(unit: Any, zone: Any, ticks: int) -> Any:
    if unit == "ns" and ticks % 1000:
        import pandas  # Its Timestamp is a datetime with nanoseconds.

        try:
            return pandas.Timestamp(ticks, tz=zone)
        except pandas.errors.OutOfBoundsDatetime:  # Its local time is out of range.
            return np.datetime64(ticks, unit)
    try:
        moment = EPOCH + datetime.timedelta(microseconds=ticks * 10**6 // TICKS_PER_SECOND[unit])
        return moment.replace(tzinfo=datetime.UTC).astimezone(zone) if zone else moment
    except OverflowError:
        return np.datetime64(ticks, unit)
