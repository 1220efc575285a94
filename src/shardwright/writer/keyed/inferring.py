"""Infers the fields of the examples of a PCollection that has no schema, or only part of one."""

import collections
import dataclasses
import datetime
import decimal
import functools
import operator
import reprlib
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.errors import BuildError
from shardwright.schema import arrow
from shardwright.schema.encoding import named_values
from shardwright.schema.field import Example, Field
from shardwright.schema.inference import InferredType, merge_columns, to_field, widen
from shardwright.sources.table import json_values
from shardwright.sources.table.arrow_columns import Layout
from shardwright.writer.keyed import elements

_BATCH_ROWS, _BATCH_BYTES = 1024, 4 << 20
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_CLASSES = {
    bool: InferredType("", "bool"),
    int: InferredType("", "int"),
    float: InferredType("", "double"),
    str: InferredType("", "text"),
    bytes: InferredType("", "bytes"),
    decimal.Decimal: InferredType("", "decimal"),
    uuid.UUID: InferredType("", "uuid"),
    datetime.date: InferredType("", "date"),
    datetime.time: InferredType("", "time", unit="us"),
    datetime.timedelta: InferredType("", "duration", unit="us"),
}


@dataclasses.dataclass(frozen=True)
class Types:
    """The columns of some examples. They merge in any order.

    Attributes:
      is_arrow: whether an Arrow batch gave any. Its columns cannot widen to JSON, as values can.
    """

    columns: Mapping[str, InferredType] | None = None  # It is None if there is no example.
    is_arrow: bool = False

    @staticmethod
    def merge(parts: Iterable["Types"]) -> "Types":
        parts = list(parts)
        tables = [part.columns for part in parts if part.columns is not None]
        if not tables:
            return Types()
        is_arrow = any(part.is_arrow for part in parts)
        columns = merge_columns(tables, None if is_arrow else "json", are_files=False)
        return Types(_in_order(columns, tables), is_arrow)

    def fields(self, declared: Mapping[str, Field]) -> tuple[Field, ...]:
        """`declared` has the fields whose types the PCollection's schema gives."""
        if not self.columns:
            raise BuildError("WriteDataset got no value from which to infer the features")
        return tuple(declared.get(name) or to_field(known) for name, known in self.columns.items())


class Inferrer:
    """Notes the types of the elements of one bundle, other than the columns that are `declared`.

    Attributes:
      types: those of the elements that it has returned.
    """

    def __init__(self, declared: Mapping[str, Field]) -> None:
        self._declared = declared
        self.types = Types()
        self._rows: list[Example] = []
        self._keys: list[Any] = []
        self._size = 0

    def add(self, element: Any) -> Sequence[Any]:
        """Returns the elements that are ready, as plain data that any runner can keep meanwhile."""
        if elements.is_arrow(element):
            found = list(elements.batches_of(element))
            for batch in found:
                pairs = zip(batch.schema.names, batch.columns, strict=True)
                columns = {name: arrow.infer_type(name, values) for name, values in pairs}
                self.types = Types.merge([self.types, Types(columns, is_arrow=True)])
            # The pickle of a slice would hold all that it was cut from.
            return [pa.concat_batches([batch]) for batch in found]
        key, example = elements.unpack(element, names=None) or (None, None)
        row = _plain(example)
        if type(row) is not dict:
            raise BuildError(
                "WriteDataset takes rows, (key, row) pairs or Arrow batches, and not "
                f"{reprlib.repr(element)}"
            )
        self._keys.append(key)
        self._rows.append(row)
        self._size += _size_of(row)
        is_full = len(self._rows) >= _BATCH_ROWS or self._size >= _BATCH_BYTES
        return self.flush() if is_full else ()

    def flush(self) -> Sequence[Any]:
        """Returns the elements that it still holds, and adds theirs to `types`."""
        keys, rows = self._keys, self._rows
        if not rows:
            return ()
        self._keys, self._rows, self._size = [], [], 0
        unknown = rows
        if self._declared:
            unknown = [row | dict.fromkeys(row.keys() & self._declared.keys()) for row in rows]
        columns = _in_order(json_values.infer_columns(unknown, _infer_others), rows)
        self.types = Types.merge([self.types, Types(columns)])
        pairs = zip(keys, rows, strict=True)
        given = [row if key is elements.NO_KEY else (key, row) for key, row in pairs]
        return [elements.Gathered(given)]


def fields_of_schema(schema: pa.Schema) -> tuple[Field, ...]:
    """A value may be null wherever the schema allows that."""
    empty = Layout(schema).expand(pa.RecordBatch.from_pylist([], schema))

    def with_nulls(known: Field, declared: pa.Field) -> Field:
        of = declared.type
        parts = [of.item_field] if known.kind == "map" else map(of.field, range(of.num_fields))
        children = tuple(map(with_nulls, known.children, parts))
        return known.replace(nullable=declared.nullable, children=children)

    return tuple(
        with_nulls(to_field(arrow.infer_type(each.name, empty[each.name])), each)
        for each in empty.schema
    )


def type_of_class(name: str, kind: Any) -> InferredType | None:
    """Returns the type of a scalar, or None if its class alone does not say."""
    if kind in _CLASSES:
        return _CLASSES[kind].replace(name=name)
    if hasattr(kind, "to_utc_datetime"):  # It is Beam's Timestamp.
        return InferredType(name, "timestamp", unit="us", zone="UTC")
    if kind in np.sctypeDict.values() and np.dtype(kind).kind in "biufUS":
        return arrow.infer_type(name, pa.array([], pa.from_numpy_dtype(kind)))
    return None


def _in_order(
    columns: dict[str, InferredType], sources: Iterable[Iterable[str]]
) -> dict[str, InferredType]:
    """If the examples disagree, the order must not depend on which of them came first."""
    return columns if len(set(map(tuple, sources))) == 1 else dict(sorted(columns.items()))


def _plain(value: Any) -> Any:
    """Returns a copy with a dict for each row, and a list for each tuple."""
    if type(value) in _SCALARS:
        return value
    named = value if type(value) is dict else named_values(value)
    if named is not None:
        if not {str}.issuperset(map(type, named)):
            raise BuildError(f"The keys of {reprlib.repr(value)} must be str")
        if _SCALARS.issuperset(map(type, named.values())):
            return dict(named)
        return {name: _plain(each) for name, each in named.items()}
    if isinstance(value, np.ndarray):
        return _plain(value.tolist()) if value.dtype.hasobject else value.copy()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _size_of(value: Any) -> int:
    """Returns about how many bytes the text, the arrays and the lists of a plain value hold."""
    if type(value) not in (dict, list):
        return getattr(value, "nbytes", 0) or operator.length_hint(value)
    parts = value.values() if type(value) is dict else value
    is_flat = _SCALARS.issuperset(map(type, parts))
    return sum(map(operator.length_hint if is_flat else _size_of, parts), 8 * len(parts))


def _infer_others(name: str, values: Sequence[Any]) -> InferredType:
    alike = collections.defaultdict(list)
    for value in values:
        details = (getattr(value, each, None) for each in ("tzinfo", "dtype", "ndim"))
        alike[type(value), *map(str, details)].append(value)
    types = (_infer_alike(name, group) for group in alike.values())
    return functools.reduce(lambda first, second: widen(first, second, "json"), types)


def _infer_alike(name: str, values: Sequence[Any]) -> InferredType:
    first = values[0]
    if type(first) in (int, list, dict):
        return json_values.infer_columns([{name: value} for value in values], _infer_others)[name]
    if isinstance(first, np.ndarray) and first.ndim:
        element = _infer_alike(name, [np.zeros((), first.dtype)[()]])
        for _ in range(first.ndim):
            element = InferredType(name, "list", children=(element,))
        return element
    unit = "ns" if hasattr(first, "to_numpy") else "us"  # pandas's times have nanoseconds.
    if isinstance(first, datetime.datetime):
        zone = getattr(first.tzinfo, "key", None) or "UTC" if first.tzinfo else None
        return InferredType(name, "timestamp", unit=unit, zone=zone)
    if isinstance(first, datetime.timedelta):
        return InferredType(name, "duration", unit=unit)
    if isinstance(first, np.datetime64 | np.timedelta64):
        return arrow.infer_type(name, pa.array(np.empty(0, first.dtype)))
    known = type_of_class(name, type(first))
    if not known:
        raise BuildError(
            f"No feature can be inferred for {name!r}, which holds {reprlib.repr(first)}. Convert "
            "it, or give WriteDataset the features."
        )
    return known
