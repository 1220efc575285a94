"""Finds each step's values in the record of an RLDS episode, so that a few can be read alone.

TFDS stores a column for each feature of the steps, with the values of one step after another. A
*mark* is the place where a step begins in a column, with the column's running CRC32C up to there.
So the marks at its two ends locate and verify any range of steps.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.formats.base import Record
from shardwright.formats.tfrecord import views
from shardwright.formats.tfrecord.columns import Column, Columns
from shardwright.formats.tfrecord.values import has_free_shape, value_codec
from shardwright.schema.field import Field
from shardwright.storage.checksums import extend_crc32c

STEPS = "steps"
MARK = np.dtype([("offset", "<u4"), ("crc32c", "<u4")])

_LIST_TAGS = {"bytes_list": 0x0A, "float_list": 0x12, "int64_list": 0x1A}
_FLOAT = np.dtype("<f4")
_MORE_BYTES = 0x80  # It is set in every byte of a varint but the last.


class StepColumn(NamedTuple):
    """A feature of the steps that has the same number of entries in each step."""

    key: str
    field: Field
    list_name: str
    entries: int  # For each step.

    @classmethod
    def of(cls, column: Column) -> "StepColumn":
        field, list_name = column.field, value_codec(column.field, True).list_name
        is_flat = field.kind == "tensor" and not field.packing
        sizes = [size or 0 for size in field.shape or ()] if is_flat else []
        return cls(column.key, field, list_name, math.prod(sizes))

    def decode(self, pieces: Sequence[bytes]) -> Sequence[Any] | np.ndarray:
        """Returns the stored value of each step in `pieces`. An image is a memoryview."""
        if self.list_name == "bytes_list":
            entries = [each for piece in pieces for each in views.repeated(memoryview(piece))]
            if self.field.kind == "image":
                return entries
            return value_codec(self.field, True).unpack(list(map(bytes, entries)))
        data = b"".join(pieces)
        numbers = np.frombuffer(data, _FLOAT) if self.list_name == "float_list" else _varints(data)
        shape = [size or 0 for size in self.field.shape or ()]
        return numbers.astype(self.field.numpy_dtype).reshape(-1, *shape)

    def bounds(self, record: memoryview, feature: slice) -> Sequence[int]:
        """Returns the offset of each step in the record, and that of the end of the last."""
        lists = list(views.places(record, feature, (_LIST_TAGS[self.list_name],)))
        parts = [part for _, values in lists for _, part in views.places(record, values)]
        if not parts:
            return [feature.stop]
        ((_, values),) = lists
        if self.list_name == "bytes_list":
            return [values.start, *(part.stop for part in parts)]
        (packed,) = parts
        if self.list_name == "float_list":
            ends = np.arange(packed.start, packed.stop + 1, _FLOAT.itemsize)
        else:
            is_last = np.frombuffer(record[packed], np.uint8) < _MORE_BYTES
            ends = np.append(packed.start, packed.start + 1 + np.flatnonzero(is_last))
        bounds = ends[:: self.entries].tolist()
        if bounds[-1] != packed.stop:
            raise ValueError("its last step is incomplete")
        return bounds


def steps_field(fields: Sequence[Field]) -> Field | None:
    """Returns the list of an episode's steps, or None if the examples are not RLDS episodes."""
    for field in fields:
        if field.name == STEPS and field.kind == "list" and field.element.kind == "record":
            return field
    return None


def step_columns(fields: Sequence[Field]) -> list[StepColumn]:
    """Returns the features of the steps that can be read a step at a time."""
    steps = steps_field(fields)
    if not steps or steps.packing:
        return []
    columns = Columns(fields, [steps]).all
    if any(column.is_null_mark for column in columns):
        return []
    return [
        StepColumn.of(column)
        for column in columns
        if len(column.lists) == 1 and not has_free_shape(column.field)
    ]


class StepCounter:
    """Finds the length of each episode of a shard. It does nothing for other examples."""

    def __init__(self, fields: Sequence[Field]) -> None:
        # Counting floats takes no look at them.
        columns = sorted(step_columns(fields), key=lambda each: each.list_name != "float_list")
        self._columns = columns[:1]
        self._lengths: list[int | None] = []

    def add(self, record: Record) -> None:
        if not self._columns:
            return
        if isinstance(record, dict):
            self._lengths.append(len(record[STEPS]))
        elif isinstance(record, bytes | memoryview):
            bounds = _bounds(memoryview(record), self._columns)
            self._lengths.append(len(bounds[0]) - 1 if bounds else None)
        else:
            self._add_arrow(record)

    def lengths(self) -> str:
        """Returns them as `Shard.steps` has them, which is empty if a record was unusual."""
        return "" if None in self._lengths else " ".join(map(str, self._lengths))

    def _add_arrow(self, records: Any) -> None:
        import pyarrow as pa  # Late: only a batch needs pyarrow.

        from shardwright.formats import record_arrays

        if isinstance(records, pa.RecordBatch):
            self._lengths += records[STEPS].value_lengths().to_pylist()
        else:
            for record in record_arrays.views(records):
                self.add(record)


def mark_steps(record: bytes | memoryview, columns: Sequence[StepColumn]) -> np.ndarray | None:
    """Returns the marks of [steps + 1, columns], or None if the record is unusual."""
    view = memoryview(record)
    all_bounds = _bounds(view, columns)
    if not all_bounds or len(set(map(len, all_bounds))) > 1:
        return None
    marks = np.empty((len(all_bounds[0]), len(columns)), MARK)
    for number, bounds in enumerate(all_bounds):
        pieces = (view[start:stop] for start, stop in itertools.pairwise(bounds))
        marks["offset"][:, number] = bounds
        marks["crc32c"][:, number] = list(itertools.accumulate(pieces, extend_crc32c, initial=0))
    return marks


def _bounds(record: memoryview, columns: Sequence[StepColumn]) -> list[Sequence[int]] | None:
    try:
        ((_, entries),) = views.places(record, slice(0, len(record)))
        features = {}
        for _, entry in views.places(record, entries):
            (_, key), (_, feature) = views.places(record, entry, views.BOTH_FIELDS)
            features[bytes(record[key])] = feature
        return [column.bounds(record, features[column.key.encode()]) for column in columns]
    except (ValueError, LookupError):  # The ordinary decoder reads it, or names its fault.
        return None


def _varints(data: bytes) -> np.ndarray:
    digits = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(digits < _MORE_BYTES) + 1
    sizes = np.diff(ends, prepend=0)
    shifts = 7 * (np.arange(len(digits)) - np.repeat(ends - sizes, sizes))
    parts = (digits & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
    return np.bitwise_or.reduceat(parts, ends - sizes).view(np.int64)
