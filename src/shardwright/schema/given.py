"""Converts the rows and the Arrow batches that a user's code gives to stored batches.

It works a column at a time, and takes only values of the usual types that fit their fields. For any
others it returns None. The caller then encodes them one by one, which names a fault.
"""

import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.errors import BadInputError
from shardwright.schema import batches, decoding, typed_batches
from shardwright.schema.batches import UnfitError
from shardwright.schema.encoding import make_value_encoder, named_values
from shardwright.schema.field import INTEGERS, TEMPORAL, Example, Field, walk
from shardwright.schema.traversal import Converter, map_leaves

_NULL = type(None)
_INTEGERS = {int, *(np.dtype(name).type for name in INTEGERS)}
_FLOATS = {int, float, np.float32, np.float64}
# The types that Arrow converts to each kind as `encoding` would.
_USUAL: dict[str, set[type]] = {
    **dict.fromkeys(("int", "label"), _INTEGERS),
    **dict.fromkeys(("float", "double"), _FLOATS),
    **{"text": {str}, "bytes": {bytes}, "bool": {bool, np.bool_}},
}
_IMMUTABLE = frozenset({_NULL}.union(*_USUAL.values()))
_PARSED = ("json", "decimal", "uuid")  # A typed batch holds these as text.
_VALUE_BYTES = 8
_Builder = Callable[[list[Any]], pa.Array]


class RowCopier:
    """Copies rows as they come, since the code that gave one may go on to change its parts.

    Attributes:
      copy: returns a row as a dict, or raises UnfitError if a value has an unusual type.
      size: about how many bytes the copies hold. The caller resets it.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        self.size = 0
        self.copy: Callable[[object], Example] = self._record(fields)

    def _value(self, field: Field) -> Converter | None:
        """Returns None for a field whose usual values are all `_IMMUTABLE`."""
        if field.kind == "record":
            return self._record(field.children)
        if field.kind == "list":
            return self._list(field.element)
        if field.kind == "json":
            return self._json
        return None if field.kind in _USUAL else _same

    def _record(self, fields: Sequence[Field]) -> Converter:
        copiers = {field.name: self._value(field) for field in fields}
        others = [(name, copier) for name, copier in copiers.items() if copier]
        least = _VALUE_BYTES * len(fields)

        def copy_record(given: Any) -> Example:
            values = given if type(given) is dict else named_values(given)
            if values is None:
                raise UnfitError
            row = dict(values)
            copied = {}
            for name, copier in others:
                if row.get(name) is not None:
                    copied[name] = copier(row.pop(name))
            if not _IMMUTABLE.issuperset(map(type, row.values())):
                raise UnfitError
            self.size += sum(map(operator.length_hint, row.values()), least)
            return row | copied if copied else row

        return copy_record

    def _list(self, element: Field) -> Converter:
        copier = self._value(element)

        def copy_list(values: Any) -> Any:
            if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "biuf":
                self.size += values.nbytes
                return values.copy()
            if type(values) not in (list, tuple):
                raise UnfitError
            self.size += _VALUE_BYTES * len(values)
            if copier:
                return [None if value is None else copier(value) for value in values]
            if not _IMMUTABLE.issuperset(map(type, values)):
                raise UnfitError
            if element.kind in ("text", "bytes"):
                self.size += sum(map(operator.length_hint, values))
            return list(values)

        return copy_list

    def _json(self, value: Any) -> Any:
        self.size += len(repr(value))
        return copy.deepcopy(value)


def _same(value: Any) -> Any:
    return value


class Converters:
    """Makes stored batches of fields that `batches.can_hold`, and that have no media."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._build = _record_builder(fields)
        self._has_parsed_text = any(field.kind in _PARSED for field in walk(fields))

    def from_rows(self, rows: list[Example]) -> pa.RecordBatch | None:
        """Takes the copies that a `RowCopier` has made."""
        try:
            columns = self._build(rows)
        except (UnfitError, BadInputError, TypeError, ValueError, OverflowError, pa.ArrowException):
            return None
        return batches.as_stored(pa.RecordBatch.from_struct_array(columns), self._fields)

    def from_arrow(self, batch: pa.RecordBatch) -> pa.RecordBatch | None:
        """Takes what `with_columns` has returned."""
        return None if self._has_parsed_text else batches.as_stored(batch, self._fields)


def _builder(field: Field) -> _Builder:
    if field.kind == "record":
        return _record_builder(field.children)
    if field.kind == "list":
        return _list_builder(field.element)
    usual, stored = {_NULL, *_USUAL.get(field.kind, ())}, batches.stored_type(field)
    encode = make_value_encoder(field.replace(nullable=True))

    def build(values: list[Any]) -> pa.Array:
        is_usual = usual.issuperset(map(type, values))
        return pa.array(values if is_usual else list(map(encode, values)), stored)

    return build


def _record_builder(fields: Sequence[Field]) -> _Builder:
    builders = {field.name: _builder(field) for field in fields}

    def build(rows: list[Any]) -> pa.Array:
        rows, mask = _filled(rows, {})
        if not set().union(*rows) <= builders.keys():
            raise UnfitError
        columns = [
            build_column(list(map(dict.get, rows, itertools.repeat(name))))
            for name, build_column in builders.items()
        ]
        return pa.StructArray.from_arrays(columns, list(builders), mask=mask)

    return build


def _list_builder(element: Field) -> _Builder:
    build_elements = _builder(element)

    def build(lists: list[Any]) -> pa.Array:
        lists, mask = _filled(lists, [])
        dtypes = {getattr(each, "dtype", None) for each in lists}
        if len(dtypes) == 1 and isinstance(lists[0], np.ndarray) and element.kind in _USUAL:
            elements = pa.array(np.concatenate(lists))
        else:
            elements = build_elements(list(itertools.chain.from_iterable(lists)))
        return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, lists)]), elements, mask=mask)

    return build


def _filled(values: list[Any], filler: object) -> tuple[list[Any], pa.Array | None]:
    """Replaces each null, and says where they were."""
    if _NULL not in set(map(type, values)):
        return values, None
    mask = pa.array([value is None for value in values])
    return [filler if value is None else value for value in values], mask


def with_columns(batch: pa.RecordBatch, fields: Sequence[Field]) -> pa.RecordBatch:
    """Returns the batch with a column for each field. Times in the field's unit become its ticks.

    Raises:
      TypeError: the batch has another column, or lacks one that may not be null.
    """
    given, names = batch.schema.names, [field.name for field in fields]
    if not {field.name for field in fields if not field.nullable} <= set(given) <= set(names):
        raise TypeError(f"the batch has the columns {sorted(given)}, not {sorted(names)}")
    columns = []
    for field in fields:
        values = batch[field.name] if field.name in given else pa.nulls(len(batch))
        has_times = any(part.kind in TEMPORAL for part in walk([field]))
        if has_times and values.type == typed_batches.arrow_type(field):
            values = values.cast(typed_batches.arrow_type(_in_ticks(field)))
        columns.append(values)
    return pa.RecordBatch.from_arrays(columns, names)


def _in_ticks(field: Field) -> Field:
    if field.kind in TEMPORAL:
        return Field(field.name, "int", dtype=field.range_dtype)
    return field.replace(children=tuple(map(_in_ticks, field.children)))


def rows_of(batch: pa.RecordBatch, fields: Sequence[Field]) -> Iterator[Example]:
    """Yields the rows of what `with_columns` has returned, as a user's code would give them."""
    rows = batch.to_pylist(maps_as_pydicts="strict")
    return map(map_leaves(fields, _untyped) or _same, rows)


def _untyped(field: Field) -> Converter | None:
    """Undoes what `typed_batches` does to the values that Arrow has no type for."""
    if field.kind == "tensor":
        return lambda value: (
            np.array(value["value"], field.dtype).reshape(value["shape"])
            if isinstance(value, dict)
            else value
        )
    parse = decoding.value_decoder(False, field) if field.kind in _PARSED else None
    return parse and (lambda value: parse(value) if isinstance(value, str) else value)
