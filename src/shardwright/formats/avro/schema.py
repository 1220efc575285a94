"""Makes the Avro schema of a dataset's fields, and converts stored values to and from its data."""

import decimal
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.formats.tfrecord.values import has_free_shape
from shardwright.schema.field import Field, free_name
from shardwright.schema.traversal import Converter, each_element, each_value, or_null

_TYPES = {"text": "string", "int": "long", "bool": "boolean"}
_UNITS = {"ms": "millis", "us": "micros", "ns": "nanos"}
_UINT64 = {"type": "bytes", "logicalType": "decimal", "precision": 20, "scale": 0}


class AvroType(NamedTuple):
    schema: Any
    # They are None if the stored value needs no conversion.
    to_datum: Converter | None = None
    from_datum: Converter | None = None


def example_type(
    fields: Sequence[Field], wanted: Sequence[Field] | None = None, for_reading: bool = False
) -> AvroType:
    """`for_reading` omits the logical types, with which fastavro would convert stored values."""
    numbered = (f"Record{number}" for number in itertools.count(1))
    builder = _TypeBuilder(itertools.chain(["Example"], numbered), for_reading)
    whole = builder.record(fields, wanted or fields)
    return whole._replace(schema={**whole.schema, "namespace": "shardwright"})


class _TypeBuilder(NamedTuple):
    record_names: Iterator[str]
    for_reading: bool

    def record(self, fields: Sequence[Field], wanted: Sequence[Field]) -> AvroType:
        """Every field is visited, so that a record has the same name whatever is `wanted`."""
        record_name = next(self.record_names)
        namesakes = {field.name: field for field in wanted}
        parts = [
            (field.name, stored, self.of(field, namesakes.get(field.name, field)))
            for field, stored in zip(fields, _avro_names(fields), strict=True)
        ]
        parts = [part for part in parts if part[0] in namesakes]
        described = [
            {"name": stored, "type": part.schema, **({"doc": name} if name != stored else {})}
            for name, stored, part in parts
        ]
        return AvroType(
            {"type": "record", "name": record_name, "fields": described},
            _renaming([(name, stored, part.to_datum) for name, stored, part in parts]),
            _renaming([(stored, name, part.from_datum) for name, stored, part in parts]),
        )

    def of(self, field: Field, wanted: Field) -> AvroType:
        schema, *changes = self._not_null(field, wanted)
        if field.nullable:
            return AvroType(["null", schema], *(change and or_null(change) for change in changes))
        return AvroType(schema, *changes)

    def _not_null(self, field: Field, wanted: Field) -> AvroType:
        if field.kind == "record":
            return self.record(field.children, wanted.children)
        if field.kind == "list":
            items, *changes = self.of(field.element, wanted.element)
            changes = [change and each_element(change) for change in changes]
            return AvroType({"type": "array", "items": items}, *changes)
        if field.kind == "map":
            values, *changes = self.of(field.element, wanted.element)
            changes = [change and each_value(change) for change in changes]
            return AvroType({"type": "map", "values": values}, *changes)
        if field.kind == "tensor":
            return self._tensor(field)
        if field.dtype == "uint64":
            schema = "bytes" if self.for_reading else _UINT64
            return AvroType(schema, decimal.Decimal, lambda data: int.from_bytes(data, "big"))
        held_as = "int" if field.kind == "date" else _TYPES.get(field.held_as, field.held_as)
        logical = None if self.for_reading else _logical_type(field)
        return AvroType({"type": held_as, "logicalType": logical} if logical else held_as)

    def _tensor(self, field: Field) -> AvroType:
        shape, dtype = field.shape or (), np.dtype(field.dtype)
        if has_free_shape(field) or dtype == np.uint64:
            sizes = Field("shape", "list", children=(Field("shape", "int"),))
            parts = [sizes, Field("value", "bytes")]
            return AvroType(
                self.record(parts, parts).schema,
                lambda array: {"shape": list(array.shape), "value": array.tobytes()},
                lambda got: np.frombuffer(bytearray(got["value"]), dtype).reshape(got["shape"]),
            )
        real = "double" if dtype == np.float64 else "float"
        schema: Any = {"f": real, "b": "boolean"}.get(dtype.kind, "long")
        for _ in shape:
            schema = {"type": "array", "items": schema}
        return AvroType(
            schema,
            np.ndarray.tolist,
            lambda rows: np.array(rows, dtype).reshape([size or -1 for size in shape]),
        )


def _logical_type(field: Field) -> str | None:
    if field.kind == "timestamp" and field.unit in _UNITS:
        return f"{'' if field.zone else 'local-'}timestamp-{_UNITS[field.unit]}"
    if field.kind == "time" and field.unit == "us":
        return "time-micros"
    return field.kind if field.kind in ("date", "uuid") else None


def _avro_names(fields: Sequence[Field]) -> Iterator[str]:
    """Yields a name for each field, since Avro allows only letters, digits and underscores."""
    taken = {field.name for field in fields}
    for field in fields:
        name = re.sub(r"[^A-Za-z0-9_]|^(?=\d)|^$", "_", field.name)
        if name != field.name:
            name = free_name(name, taken)
            taken.add(name)
        yield name


def _renaming(moves: Sequence[tuple[str, str, Converter | None]]) -> Converter | None:
    if all(old == new and not change for old, new, change in moves):
        return None
    return lambda record: {
        new: change(record[old]) if change else record[old] for old, new, change in moves
    }
