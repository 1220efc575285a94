"""Reads and writes a schema as JSON that people can edit. docs/tables.md describes it."""

import json
import re
from collections.abc import Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import UsageError
from shardwright.schema.decoding import time_zone
from shardwright.schema.field import INTEGERS, MAX_DEPTH, MEDIA, Field, mask_field

_SIMPLE = {
    **{kind: Field("", kind) for kind in ("text", "bytes", "bool", *MEDIA)},
    **{kind: Field("", kind) for kind in ("date", "decimal", "uuid", "json")},
    **{name: Field("", "int", dtype=None if name == "int64" else name) for name in INTEGERS},
    "image[uint16]": Field("", "image", shape=(None, None, 3), dtype="uint16"),
    "mask": mask_field(""),
    "mask[uint16]": mask_field("", dtype="uint16"),
    "float16": Field("", "float", dtype="float16"),
    "float32": Field("", "float"),
    "float64": Field("", "double"),
}
_TEMPORAL = re.compile(r"(timestamp|time|duration)(?:\[(s|ms|us|ns)(?:, *([^\]]+))?\])?")


def to_text(fields: Sequence[Field]) -> str:
    """Returns the JSON, with one line for each feature."""
    lines = [f"  {_dumps(field.name)}: {_dumps(written(field))}" for field in fields]
    return "{\n" + ",\n".join(lines) + "\n}"


def written(field: Field) -> Any:
    mark = "?" * field.nullable
    if field.kind == "record":
        return {f"record{mark}": {child.name: written(child) for child in field.children}}
    if field.children:
        return {f"{field.kind}{mark}": written(field.element)}
    if field.kind == "label":
        return {f"label{mark}": list(field.class_names)}
    if field.kind == "tensor":
        return f"{field.dtype}{list(field.shape or ())}{mark}"
    if field.kind == "image":
        word = "mask" if field.is_mask else "image"
        return f"{word}[{field.dtype}]{mark}" if field.dtype else f"{word}{mark}"
    if field.unit:
        return f"{field.kind}[{', '.join(filter(None, (field.unit, field.zone)))}]{mark}"
    return f"{field.numpy_dtype if field.kind in ('int', 'float', 'double') else field.kind}{mark}"


def read(path: str) -> tuple[Field, ...]:
    try:
        described = json.loads(storage.read(storage.absolute(path)))
        return _fields(described, depth=0)
    except (FileNotFoundError, IsADirectoryError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot use the schema {path}: {error}") from error


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _fields(described: Any, depth: int) -> tuple[Field, ...]:
    if not isinstance(described, dict) or not described:
        raise ValueError(f"expected an object of names and their types, not {_dumps(described)}")
    return tuple(_field(name, each, depth) for name, each in described.items())


def _field(name: str, described: Any, depth: int) -> Field:
    if depth > MAX_DEPTH:
        raise ValueError(f"{name!r} is nested over {MAX_DEPTH} deep")
    is_nested = isinstance(described, dict) and len(described) == 1
    word, inner = next(iter(described.items())) if is_nested else (str(described), None)
    kind: Any = word.removesuffix("?")
    field = Field(name, kind, nullable=word.endswith("?"))
    if is_nested and kind == "record":
        return field.replace(children=_fields(inner, depth + 1))
    if is_nested and kind in ("list", "map"):
        return field.replace(children=(_field(name, inner, depth + 1),))
    if kind == "label" and isinstance(inner, list) and all(isinstance(c, str) for c in inner):
        return field.replace(class_names=tuple(inner))
    if not is_nested and kind in _SIMPLE:
        return _SIMPLE[kind].replace(name=name, nullable=field.nullable)
    if not is_nested and (match := _TEMPORAL.fullmatch(kind)):
        try:
            if match[3]:
                time_zone(match[3])
        except (KeyError, ValueError) as error:
            raise ValueError(f"{name!r} has the unknown time zone {match[3]!r}") from error
        return field.replace(kind=match[1], unit=match[2] or "us", zone=match[3])
    raise ValueError(
        f"{name!r} has the unknown type {_dumps(described)}. Use {', '.join(_SIMPLE)}, "
        'timestamp, time, duration, {"list": TYPE}, {"map": TYPE}, {"record": {NAME: TYPE}} or '
        '{"label": [NAME]}, with a ? after the word if it can be null'
    )
