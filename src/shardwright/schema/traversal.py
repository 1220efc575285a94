"""Applies functions to selected values of an example, at any depth, and adds up their sizes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwright.errors import BadInputError, UnsupportedInputError
from shardwright.schema.field import Example, Field
from shardwright.storage.input_file import MAX_READ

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


def make_sizer(fields: Sequence[Field]) -> Callable[[Example], int]:
    """Returns a function for the least size that a stored example can have in any format."""
    sizers = [(field.name, sizer) for field in fields if (sizer := _sizer(field))]

    def size(record: Example) -> int:
        total = 0
        for name, sizer in sizers:
            value = record[name]
            if value is not None:
                total += sizer(value)
        return total

    return size


def _sizer(field: Field) -> Callable[[Any], int] | None:
    if field.kind == "record":
        return make_sizer(field.children)
    if field.kind == "tensor":
        return functools.partial(tensor_size, field)
    if not field.children:
        return len if field.held_as in ("bytes", "text") else None
    inner = _sizer(field.element)
    if not inner:
        return len
    parts = dict.values if field.kind == "map" else iter
    return lambda values: sum(inner(each) for each in parts(values) if each is not None)


def tensor_size(field: Field, array: np.ndarray) -> int:
    """A list of integers may take only a byte for each."""
    dtype = np.dtype(field.dtype)
    is_full_width = dtype.kind == "f" or field.packing == "bytes"
    return 0 if field.packing == "zlib" else array.size * (dtype.itemsize if is_full_width else 1)


def check_size(size: int) -> None:
    """Refuses an example before it is serialized, which would copy it several times."""
    if size > MAX_READ:
        raise UnsupportedInputError(f"it has {size:,} bytes, and an example must stay under 2 GB")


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
