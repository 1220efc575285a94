"""Maps fields to Arrow types, and Arrow types back to fields.

An exported schema carries the metadata from which Hugging Face Datasets learns each feature.
"""

import collections
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import BuildError
from shardwright.schema.decoding import time_zone
from shardwright.schema.encoding import make_encoder
from shardwright.schema.field import MAX_DEPTH, MEDIA, Example, Field
from shardwright.schema.inference import EXACT_IN_A_DOUBLE, InferredType

_ENCODED = pa.struct({"bytes": pa.binary(), "path": pa.string()})
# The Arrow type of each kind that needs no further detail.
_TYPES = {
    **{"text": "string", "bytes": "binary", "bool": "bool", "date": "date32"},
    **{"float": "float32", "double": "float64", "null": "null"},
}
_KINDS = {
    **{pa.type_for_alias(name): kind for kind, name in _TYPES.items()},
    **{pa.large_string(): "text", pa.large_binary(): "bytes", pa.uuid(): "uuid"},
}
LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Column(NamedTuple):
    type: pa.DataType
    feature: dict[str, Any]  # Its description for Hugging Face.


def to_examples(batch: pa.RecordBatch, fields: Sequence[Field]) -> Iterator[Example]:
    """Checks the rows of a batch whose columns hold stored values, and yields them as dicts."""
    return map(make_encoder(list(map(_as_stored, fields))), batch.to_pylist())


def _as_stored(field: Field) -> Field:
    kind = field.kind if field.kind == "label" else field.held_as
    return field.replace(kind=kind, children=tuple(map(_as_stored, field.children)))


def export_schema(fields: Sequence[Field]) -> pa.Schema:
    row = _struct(fields)
    return pa.schema(row.type, {"huggingface": json.dumps({"info": {"features": row.feature}})})


def _column(field: Field) -> Column:
    if field.kind in MEDIA:
        return Column(_ENCODED, {"_type": field.kind.title()})
    if field.kind == "label" and field.class_names:
        return Column(pa.int64(), {"_type": "ClassLabel", "names": field.class_names})
    if field.kind == "record":
        return _struct(field.children)
    if field.kind == "list":
        return _list(_column(field.element))
    if field.kind == "map":  # Hugging Face has no type for Arrow's map.
        return _list(_struct([Field("key", "text"), field.element.replace(name="value")]))
    if field.kind == "tensor":
        column = _scalar("float32" if field.dtype == "float16" else str(field.dtype))
        for _ in field.shape or ():
            column = _list(column)
        return column
    if field.kind == "timestamp":
        stamp = pa.timestamp(field.unit, field.zone)
        return Column(stamp, {"_type": "Value", "dtype": str(stamp)})
    if field.kind == "time":
        return _scalar(f"time{32 if field.unit in ('s', 'ms') else 64}[{field.unit}]")
    if field.kind == "duration":
        return _scalar(f"duration[{field.unit}]")
    if field.kind in ("int", "label"):
        return _scalar(str(field.numpy_dtype))
    return _scalar(_TYPES.get(field.kind) or _TYPES[field.held_as])


def _scalar(name: str) -> Column:
    return Column(pa.type_for_alias(name), {"_type": "Value", "dtype": name})


def _list(element: Column) -> Column:
    return Column(pa.list_(element.type), {"_type": "List", "feature": element.feature})


def _struct(fields: Sequence[Field]) -> Column:
    members = {field.name: _column(field) for field in fields}
    return Column(
        pa.struct({name: column.type for name, column in members.items()}),
        {name: column.feature for name, column in members.items()},
    )


def check_distinct(names: Sequence[str], what: str) -> None:
    duplicates = [name for name, count in collections.Counter(names).items() if count > 1]
    if duplicates:
        raise BuildError(f"{what} named {duplicates[0]!r}")


def infer_type(name: str, values: Any, depth: int = 0) -> InferredType:
    """Infers a field from an Arrow array. It is nullable only if the array has a null."""
    if depth >= MAX_DEPTH:
        raise BuildError(f"the column {name!r} is nested over {MAX_DEPTH} deep")
    if not values.null_count:
        return _infer_non_null(name, values, depth)
    return _infer_non_null(name, values.drop_null(), depth).replace(nullable=True)


def _infer_non_null(name: str, values: Any, depth: int) -> InferredType:
    of = values.type
    if isinstance(of, pa.MapType):
        bounds = values.offsets.to_numpy() if len(values) else [0]
        pairs = values.values[bounds[0] : bounds[-1]]  # A map has no `flatten`.
        if _KINDS.get(of.key_type) == "text":
            return InferredType(
                name, "map", children=(infer_type(name, pairs.field(1), depth + 1),)
            )
        raise BuildError(f"the column {name!r} is a map whose keys are {of.key_type}, not text")
    if isinstance(of, LIST_TYPES):
        return InferredType(name, "list", children=(infer_type(name, values.flatten(), depth + 1),))
    if isinstance(of, pa.StructType):
        check_distinct(of.names, f"the column {name!r} has two fields")
        children = zip(of.names, values.flatten(), strict=True)
        return InferredType(
            name, "record", children=tuple(infer_type(*each, depth + 1) for each in children)
        )
    if pa.types.is_integer(of):
        extremes = [each or 0 for each in pc.min_max(values).as_py().values()]
        large = max(map(abs, extremes)) > EXACT_IN_A_DOUBLE
        return InferredType(name, "int", dtype=None if of == pa.int64() else str(of), large=large)
    if isinstance(of, pa.TimestampType):
        return InferredType(name, "timestamp", unit=of.unit, zone=of.tz and _zone(name, of.tz))
    if pa.types.is_time(of) or pa.types.is_duration(of):
        return InferredType(name, "time" if pa.types.is_time(of) else "duration", unit=of.unit)
    if of == pa.float16():
        return InferredType(name, "float", dtype="float16")
    if pa.types.is_decimal(of) or pa.types.is_fixed_size_binary(of):
        return InferredType(name, "decimal" if pa.types.is_decimal(of) else "bytes")
    if of not in _KINDS:
        raise BuildError(f"the column {name!r} has the type {of}, which cannot be stored")
    return InferredType(name, _KINDS[of])


def _zone(name: str, stated: str) -> str:
    zone = "UTC" if stated in ("+00:00", "Z") else stated
    try:
        time_zone(zone)
    except (KeyError, ValueError) as error:  # No reader could decode its values.
        raise BuildError(f"the column {name!r} has the unknown time zone {zone!r}") from error
    return zone
