"""Applies functions to selected values of an example, at any depth."""

from collections.abc import Callable, Sequence
from typing import Any

from shardwright.errors import BadInputError
from shardwright.schema.field import Example, Field

Converter = Callable[[Any], Any]


class BadElementError(BadInputError):
    def __init__(self, name: str, index: int, reason: BadInputError) -> None:
        super().__init__(f"{name}[{index}]: {reason}")
        self.index = index


def map_leaves(
    fields: Sequence[Field], change_for: Callable[[Field], Converter | None]
) -> Callable[[Example], Example] | None:
    """Returns a function that changes an example in place, or None if no field has a change."""
    changes = [(f.name, change) for f in fields if (change := _change(f, change_for))]

    def change_record(record: Example) -> Example:
        for name, change in changes:
            record[name] = change(record[name])
        return record

    return change_record if changes else None


def or_null(change: Converter) -> Converter:
    return lambda value: None if value is None else change(value)


def each_element(change: Converter) -> Converter:
    return lambda values: list(map(change, values))


def each_value(change: Converter) -> Converter:
    return lambda entries: {key: change(value) for key, value in entries.items()}


def _change(field: Field, change_for: Callable[[Field], Converter | None]) -> Converter | None:
    change: Converter | None
    if field.kind == "record":
        change = map_leaves(field.children, change_for)
    elif field.children:
        inner = _change(field.element, change_for)
        change = inner and (
            _each_numbered_element(field, inner) if field.kind == "list" else each_value(inner)
        )
    else:
        change = change_for(field)
    return or_null(change) if change and field.nullable else change


def _each_numbered_element(field: Field, change: Converter) -> Converter:
    def change_list(values: list[Any]) -> list[Any]:
        changed: list[Any] = []
        try:
            for value in values:
                changed.append(change(value))
        except BadInputError as error:
            raise BadElementError(field.name, len(changed), error) from error
        return changed

    return change_list
