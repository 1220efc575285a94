"""Turns a column into a label feature."""

from collections.abc import Iterable
from typing import Any

from shardwright.errors import UsageError
from shardwright.schema import classes
from shardwright.schema.encoding import make_value_encoder
from shardwright.schema.field import NO_LABEL, Field
from shardwright.schema.traversal import Converter


def as_label(column: Field, values: Iterable[Any], notes: list[str]) -> Field:
    if column.kind not in ("text", "int", "bool"):
        raise UsageError(f"The column {column.name!r} is of {column.kind}, and cannot hold classes")
    values = set(values)
    present = {str(value) for value in values if value not in (None, "")}
    names = classes.numbered(present - {str(NO_LABEL)}) if column.kind == "int" else None
    if names is None and column.kind == "int":
        names = sorted(present, key=int)
        notes.append(f"The values of {column.name!r} are the names of classes, numbered from 0.")
    elif names is not None and str(NO_LABEL) in present:
        notes.append(
            f"Took -1 in {column.name!r} for no label. If it is a class, name the classes in a "
            "--schema."
        )
    nullable = any(value in (None, "") for value in values)
    return Field(
        column.name, "label", nullable=nullable, class_names=tuple(names or sorted(present))
    )


def label_converter(field: Field, read: Converter) -> Converter:
    """A value is a class's name. A whole number is the label itself, unless names are numbers."""
    convert, names = make_value_encoder(field), set(field.class_names)
    has_numbers = any(name.removeprefix("-").isdecimal() for name in names)

    def to_label(given: Any) -> Any:
        if isinstance(given, str) and given in names:
            return convert(given)
        value = read(given)
        if value in (None, ""):
            return convert(None)
        is_label = type(value) is int and (not has_numbers or value == NO_LABEL)
        return convert(value if is_label and str(value) not in names else str(value))

    return to_label
