"""Converts the rows that a reader yields to their stored form.

A column is cast by Arrow if that is exact, and otherwise converted in Python. Only a batch with a
bad value is converted row by row, which names the row.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardwright.errors import BadInputError
from shardwright.schema import batches
from shardwright.schema.encoding import make_value_encoder
from shardwright.schema.field import MEDIA, NO_LABEL, Field, StoredExample, walk
from shardwright.schema.traversal import Converter
from shardwright.sources.table import cell_parsing
from shardwright.sources.table.conversion import Conversion, default_field, innermost
from shardwright.sources.table.row_batch import RowBatch, can_hash, has_exact_values


class BatchConverter:
    """`unit` is what the reader's row numbers count."""

    def __init__(self, conversion: Conversion, unit: str) -> None:
        self._conversion, self._unit = conversion, unit
        self._names = [field.name for field in conversion.fields]
        self._converters = list(map(self._value_converter, conversion.fields))

    def stored_batch(self, batch: RowBatch) -> pa.RecordBatch | None:
        """Returns None if a row is bad."""
        pairs = zip(self._conversion.fields, self._converters, strict=True)
        try:
            columns = [self._stored_column(batch, *pair) for pair in pairs]
        except (BadInputError, TypeError):
            return None
        return pa.RecordBatch.from_arrays(columns, self._names)

    def examples(self, batch: RowBatch) -> Iterator[StoredExample | BadInputError]:
        given = list(map(batch.values, self._names))
        try:
            columns = [list(map(*pair)) for pair in zip(self._converters, given, strict=True)]
        except (BadInputError, TypeError):
            return map(self._example, batch.numbers(), zip(*given, strict=True))
        return map(
            StoredExample, map(zip, itertools.repeat(self._names), zip(*columns, strict=True))
        )

    def _example(self, number: int, values: Any) -> StoredExample | BadInputError:
        try:
            converted = map(operator.call, self._converters, values)
            return StoredExample(zip(self._names, converted, strict=True))
        except (BadInputError, TypeError) as error:  # Here the data is at fault, and not any code.
            return BadInputError(f"{self._unit} {number}: {error}")

    def _stored_column(self, batch: RowBatch, field: Field, convert: Converter) -> pa.Array:
        column = batch.column(field.name)
        if column is not None:
            with contextlib.suppress(batches.UnfitError):
                return self._cast(column, field, convert)
        return pa.array(list(map(convert, batch.values(field.name))), batches.stored_type(field))

    def _cast(self, column: pa.Array, field: Field, convert: Converter) -> pa.Array:
        conversion, found = self._conversion, self._conversion.found[field.name]
        if field.kind == "label" and has_exact_values(column) and can_hash(column):
            distinct = column.dictionary_encode(null_encoding="encode")
            labels = pa.array(list(map(convert, distinct.dictionary.to_pylist())), pa.int64())
            return labels.take(distinct.indices)
        if conversion.is_csv:
            column = cell_parsing.cast(column, field, found, conversion.decimal)
        elif any(part.kind == "json" for part in walk([found])):
            if field != default_field(found, is_csv=False):
                raise batches.UnfitError  # The reader has given these values as JSON text.
        elif any(part.kind in ("json", "decimal", "uuid") for part in walk([field])):
            raise batches.UnfitError  # Their stored text is not the value that the file holds.
        elif field.kind == "label":
            raise batches.UnfitError
        return batches.conform(column, field)

    def _value_converter(self, field: Field) -> Converter:
        conversion, found = self._conversion, self._conversion.found[field.name]
        if field.kind == "label" and field != conversion.declared.get(field.name):
            return _label_converter(field, conversion.reader(field.name))
        if innermost(field).kind in MEDIA and not conversion.is_csv:
            encode = make_value_encoder(conversion.before_loading(field))
            is_path = field in conversion.path_columns
            return lambda value: encode(_unwrapped(value, is_path))
        is_text = conversion.is_csv or found.kind in ("text", "null")
        if not is_text or (not conversion.is_csv and field.kind in ("text", "bytes", "json")):
            return make_value_encoder(field)
        mark, is_default = (
            conversion.decimal or found.mark or ".",
            default_field(found, conversion.is_csv),
        )
        return cell_parsing.parser(field, mark, bool(conversion.decimal), field == is_default)


def _unwrapped(value: Any, is_path: bool) -> Any:
    """Takes the media out of Hugging Face's {"bytes": ..., "path": ...}, and makes an id text."""
    if isinstance(value, list):
        return [_unwrapped(each, is_path) for each in value]
    if isinstance(value, dict):
        given = {"bytes": value.get("bytes"), "path": value.get("path")}
        if given["bytes"] is None and (not is_path or given["path"] is None):
            return None
        return given if is_path else given["bytes"]
    return str(value) if is_path and type(value) is int else value


def _label_converter(field: Field, read: Converter) -> Converter:
    """A value is a class name. An integer is the label itself, unless the names are numbers."""
    convert, names = make_value_encoder(field), set(field.class_names)
    has_numbers = any(name.removeprefix("-").isdecimal() for name in names)

    def to_label(given: Any) -> Any:
        if isinstance(given, str) and given in names:
            return convert(given)
        value = read(given)
        if isinstance(value, float) and str(value) not in names:
            value = None if math.isnan(value) else int(value) if value.is_integer() else value
        if value in (None, ""):
            return convert(None)
        is_label = type(value) is int and (not has_numbers or value == NO_LABEL)
        return convert(value if is_label and str(value) not in names else str(value))

    return to_label
