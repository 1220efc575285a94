"""Flattens nested and nullable fields into the columns of a tf.train.Example, as TFDS does.

A list of records becomes a record of lists. A null becomes a filler value and an `_is_null` column,
unless its field omits nulls.
"""

import functools
import io
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.errors import BuildError
from shardwright.formats.tfrecord.values import has_free_shape, value_codec
from shardwright.schema.field import Example, Field, free_name, is_utf8, list_of

# TFDS's keys for lists of lists.
FLAT_VALUES, ROW_LENGTHS = "ragged_flat_values", "ragged_row_lengths_"
_FILLERS = {"bytes": b"", "text": "", "int": 0, "bool": False, "float": np.nan, "double": np.nan}


class Column(NamedTuple):
    path: tuple[str, ...]
    field: Field  # The field of one value.
    lists: tuple[Field, ...]  # The lists that enclose it, outermost first.
    is_null_mark: bool = False

    @property
    def key(self) -> str:
        return "/".join(self.path)

    @property
    def in_steps(self) -> bool:
        """Whether it is a feature list of a SequenceExample."""
        return bool(self.lists) and self.lists[0].packing == "steps"

    @property
    def omits_null(self) -> bool:
        return (*self.lists, self.field)[0].omits_null


class _Part(NamedTuple):
    columns: list[Column]
    split: Callable[[Any], list[Any]]  # It turns a value into one value for each column.
    join: Callable[[Sequence[Any]], Any]
    is_leaf: bool = False


class Columns:
    """The columns of the `wanted` fields. The other fields still affect the columns' names."""

    def __init__(self, fields: Sequence[Field], wanted: Sequence[Field] | None = None) -> None:
        whole = _record(fields, (), ())
        pairs = zip(whole.columns, _with_distinct_keys(whole.columns), strict=True)
        paths = {(column.path, column.is_null_mark): named.path for column, named in pairs}
        part = whole if wanted is None else _record(wanted, (), ())
        self.all = [
            each._replace(path=paths[each.path, each.is_null_mark]) for each in part.columns
        ]
        self.split: Callable[[Example], list[Any]] = part.split
        self.join: Callable[[Sequence[Any]], Example] = part.join


def stored_keys(column: Column) -> list[tuple[str, str]]:
    """Returns the keys of a column, each with its kind of list. The key of its values is last."""
    key, depth = column.key, len(column.lists)
    name = value_codec(column.field, depth > 0).list_name
    if depth > 1 and not column.in_steps:
        lengths = [(f"{key}/{ROW_LENGTHS}{level}", "int64_list") for level in range(depth - 1)]
        return [*lengths, (f"{key}/{FLAT_VALUES}", name)]
    if has_free_shape(column.field):
        return [(f"{key}/shape", "int64_list"), (f"{key}/value", name)]
    return [(key, name)]


def nest(leaves: Iterable[tuple[tuple[str, ...], Any]]) -> dict[str, Any]:
    """Returns nested dicts that hold each value at its path."""
    tree: dict[str, Any] = {}
    for path, value in leaves:
        functools.reduce(lambda at, key: at.setdefault(key, {}), path[:-1], tree)[path[-1]] = value
    return tree


def scalar_columns(fields: Sequence[Field], examples: Sequence[Example]) -> Iterator[list[Any]]:
    """Does what `Columns.split` does, for many examples at once, if no field is nested."""
    for field in fields:
        values = list(map(operator.itemgetter(field.name), examples))
        if field.nullable:
            stand_in = filler(field)
            yield [stand_in if value is None else value for value in values]
            values = list(map(operator.is_, values, itertools.repeat(None)))
        yield values


def _part(field: Field, path: tuple[str, ...], lists: tuple[Field, ...], mark: str) -> _Part:
    if field.kind == "record":
        part = _record(field.children, path, lists)
    elif field.kind == "map":
        part = _map(field, path, lists)
    elif field.packing == "keyed":
        part = _keyed(field, path, lists)
    elif field.kind == "list":
        part = _list(_part(field.element, path, (*lists, field), f"{mark}_item"))
    else:
        part = _Part([Column(path, field, lists)], lambda v: [v], lambda v: v[0], is_leaf=True)
    if not field.nullable or field.omits_null:
        return part
    name = f"{mark}_is_null"
    null = [*part.split(filler(field)), True]
    return _Part(
        [*part.columns, Column((*path[:-1], name), Field(name, "bool"), lists, is_null_mark=True)],
        lambda value: null if value is None else [*part.split(value), False],
        lambda values: None if values[-1] else part.join(values[:-1]),
    )


def _record(fields: Sequence[Field], path: tuple[str, ...], lists: tuple[Field, ...]) -> _Part:
    names = [field.name for field in fields]
    parts = [_part(field, (*path, field.name), lists, field.name) for field in fields]
    columns = [column for part in parts for column in part.columns]
    if all(part.is_leaf for part in parts):
        return _Part(
            columns,
            lambda record: list(map(record.__getitem__, names)),
            lambda values: dict(zip(names, values, strict=True)),
        )
    bounds = itertools.pairwise([0, *itertools.accumulate(len(part.columns) for part in parts)])
    placed = list(zip(names, parts, bounds, strict=True))

    others = [(n, part.split) for n, part in enumerate(parts) if not part.is_leaf][::-1]

    def split(record: Example) -> list[Any]:
        values = list(map(record.__getitem__, names))
        for position, split_value in others:
            values[position : position + 1] = split_value(values[position])
        return values

    def join(values: Sequence[Any]) -> Example:
        return {
            name: values[start] if part.is_leaf else part.join(values[start:stop])
            for name, part, (start, stop) in placed
        }

    return _Part(columns, split, join)


def _list(element: _Part) -> _Part:
    if element.is_leaf:
        return element

    def split(values: list[Any]) -> list[Any]:
        return list(zip(*map(element.split, values), strict=True)) or [()] * len(element.columns)

    return _Part(
        element.columns, split, lambda each: list(map(element.join, zip(*each, strict=True)))
    )


def _map(field: Field, path: tuple[str, ...], lists: tuple[Field, ...]) -> _Part:
    entry = Field(
        "", "record", children=(Field("key", "text"), field.element.replace(name="value"))
    )
    part = _part(list_of(field.name, entry), path, lists, field.name)
    return _Part(
        part.columns,
        lambda entries: part.split([{"key": k, "value": v} for k, v in entries.items()]),
        lambda values: {entry["key"]: entry["value"] for entry in part.join(values)},
    )


def _keyed(field: Field, path: tuple[str, ...], lists: tuple[Field, ...]) -> _Part:
    names = [str(number) for number in range(_length(field))]
    part = _record([field.element.replace(name=name) for name in names], path, lists)
    return _Part(
        part.columns,
        lambda values: part.split(dict(zip(names, values, strict=True))),
        lambda values: list(part.join(values).values()),
    )


def _length(field: Field) -> int:
    return (field.shape[0] or 0) if field.shape else 0


def filler(field: Field) -> Any:
    """Returns the value that is stored in place of a null. TFDS must be able to decode it."""
    if field.kind == "record":
        return {child.name: None if child.nullable else filler(child) for child in field.children}
    if field.kind == "list":
        return [filler(field.element)] * _length(field)
    if field.kind == "tensor":
        return np.zeros([size or 0 for size in field.shape or ()], field.dtype)
    if field.kind == "image":
        return _blank_image()
    return {} if field.kind == "map" else -1 if field.kind == "label" else _FILLERS[field.held_as]


@functools.cache
def _blank_image() -> bytes:
    from PIL import Image

    out = io.BytesIO()
    Image.new("RGB", (1, 1)).save(out, "PNG", compress_level=0)
    return out.getvalue()


def _with_distinct_keys(columns: Sequence[Column]) -> list[Column]:
    """Renames an `_is_null` column if a feature has the same name."""
    paths: dict[str, tuple[str, ...]] = {}
    for column in columns:
        if not column.is_null_mark and paths.setdefault(column.key, column.path) != column.path:
            raise BuildError(f"Two features would be stored as {column.key!r}; rename one")
    for column in columns:
        # TFDS gives the keys of a list of lists these endings.
        ragged = re.fullmatch(r"(.*)/ragged_(flat_values|row_lengths_\d+)", column.key)
        if (ragged and ragged[1] in paths) or not is_utf8(column.key):
            raise BuildError(f"{column.key!r} cannot name a feature of a TFDS dataset; rename it")
    taken = {"/".join(path[:end]) for path in paths.values() for end in range(1, len(path) + 1)}
    named = []
    for column in columns:
        if column.is_null_mark:
            key = free_name(column.key, taken)
            taken.add(key)
            name = column.path[-1] + key[len(column.key) :]
            column = column._replace(path=(*column.path[:-1], name))
        named.append(column)
    return named
