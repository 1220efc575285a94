"""Fields as Arrow columns, with the notes by which Hugging Face Datasets knows their meaning."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from shardwright.schema.decoding import pixels
from shardwright.schema.encoding import make_encoder
from shardwright.schema.field import Example, Field

_ENCODED = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_SCALARS = {
    **dict.fromkeys(("text", "decimal", "uuid", "json"), "string"),
    **{"bytes": "binary", "bool": "bool", "float": "float32", "double": "float64"},
    "date": "date32",
}


class Column(NamedTuple):
    type: pa.DataType
    feature: dict[str, Any]  # Hugging Face's description.
    convert: Callable[[Any], Any] | None = None  # From a plain value to what Arrow takes.

    def value(self, plain: Any) -> Any:
        return self.convert(plain) if self.convert and plain is not None else plain


def to_examples(batch: pa.RecordBatch, fields: Sequence[Field]) -> Iterator[Example]:
    """Checks the rows of a batch whose columns hold stored values, and yields them as dicts."""
    return map(make_encoder(list(map(_as_stored, fields))), batch.to_pylist())


def _as_stored(field: Field) -> Field:
    kind = field.kind if field.kind == "label" else field.held_as
    return field.replace(kind=kind, children=tuple(map(_as_stored, field.children)))


def row_column(fields: Sequence[Field], decoded: bool) -> Column:
    """A whole example, as a struct."""
    return _struct({field.name: _column(field, decoded) for field in fields})


def schema(row: Column) -> pa.Schema:
    return pa.schema(row.type, {"huggingface": json.dumps({"info": {"features": row.feature}})})


def _column(field: Field, decoded: bool) -> Column:
    if field.kind == "image" and decoded:
        return _pixels(field)
    if field.kind in ("image", "audio"):
        feature = {"_type": field.kind.title()}
        return Column(_ENCODED, feature, lambda data: {"bytes": data, "path": None})
    if field.kind == "label" and field.class_names:
        return Column(pa.int64(), {"_type": "ClassLabel", "names": field.class_names})
    if field.kind == "record":
        return _struct({child.name: _column(child, decoded) for child in field.children})
    if field.kind == "list":
        return _list(_column(field.element, decoded))
    if field.kind == "map":  # Hugging Face has no type for Arrow's map.
        pairs = _list(_struct({"key": _scalar("string"), "value": _column(field.element, decoded)}))
        return pairs._replace(
            convert=lambda held: pairs.value([{"key": k, "value": v} for k, v in held.items()])
        )
    if field.kind == "tensor":
        column = _scalar("float32" if field.dtype == "float16" else str(field.dtype))
        for _ in field.shape or ():
            column = _list(column)
        return column._replace(convert=lambda array: array.tolist())
    if field.kind == "timestamp":
        stamp = pa.timestamp(field.unit, field.zone)
        return Column(stamp, {"_type": "Value", "dtype": str(stamp)})
    if field.kind == "time":
        return _scalar(f"time{32 if field.unit in ('s', 'ms') else 64}[{field.unit}]")
    if field.kind == "duration":
        return _scalar(f"duration[{field.unit}]")
    if field.kind in ("int", "label"):
        return _scalar(field.dtype or "int64")
    return _scalar(_SCALARS[field.kind])


def _scalar(name: str) -> Column:
    return Column(pa.type_for_alias(name), {"_type": "Value", "dtype": name})


def _list(element: Column) -> Column:
    convert = (lambda values: list(map(element.value, values))) if element.convert else None
    return Column(pa.list_(element.type), {"_type": "List", "feature": element.feature}, convert)


def _struct(members: dict[str, Column]) -> Column:
    def convert(record: dict[str, Any]) -> dict[str, Any]:
        return {name: column.value(record[name]) for name, column in members.items()}

    return Column(
        pa.struct({name: column.type for name, column in members.items()}),
        {name: column.feature for name, column in members.items()},
        convert if any(column.convert for column in members.values()) else None,
    )


def _pixels(field: Field) -> Column:
    def convert(data: bytes) -> dict[str, Any]:
        array = pixels(field, data)
        return {"data": array.tobytes(), "shape": array.shape}

    described = _struct({"data": _scalar("binary"), "shape": _list(_scalar("int32"))})
    return described._replace(convert=convert)
