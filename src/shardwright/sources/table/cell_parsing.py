"""Parses the cells of a CSV column as a given type: all at once by Arrow, or one at a time."""

import datetime
import decimal
import functools
import math
import re
import uuid
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import BadInputError, UsageError
from shardwright.schema.batches import UnfitError
from shardwright.schema.decoding import EPOCH
from shardwright.schema.encoding import make_value_encoder
from shardwright.schema.field import MEDIA, TICKS_PER_SECOND, Field
from shardwright.schema.inference import EXACT_IN_A_DOUBLE, InferredType, to_field
from shardwright.schema.traversal import Converter
from shardwright.sources.table import json_values
from shardwright.sources.table.cell_types import (
    NULLS,
    SPACED_NUMBER,
    THOUSANDS_GAP,
    TIMESTAMP,
    is_number,
    null_cells,
    other_mark,
)

_BOOLS = {"true": True, "false": False, "1": True, "0": False}
_MICROSECOND = datetime.timedelta(microseconds=1)
_NO_CELL = pa.scalar(None, pa.string())


def cast(cells: pa.Array, field: Field, found: InferredType, given_mark: str | None) -> pa.Array:
    """Returns stored values, or raises UnfitError unless the scan has checked that they fit."""
    if cells.null_count == len(cells):
        return cells
    if field.kind in ("text", "bytes"):
        return pc.if_else(pc.equal(cells, ""), _NO_CELL, cells) if field.nullable else cells
    of = _checked_type(field, found)
    if found.nullable:
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(null_cells(cells), _NO_CELL, cells)
    if found.kind in ("int", "double"):
        if given_mark:
            cells = pc.replace_substring(cells, other_mark(given_mark), "")
        if (given_mark or found.mark) == ",":
            cells = pc.replace_substring(cells, ",", ".")
    try:
        try:
            values = cells.cast(of)
        except pa.ArrowInvalid:  # Few columns have padding, so it is not looked for at first.
            values = pc.utf8_trim_whitespace(cells).cast(of)
    except pa.ArrowInvalid as error:
        raise UnfitError from error
    return values.view(f"int{of.bit_width}") if pa.types.is_temporal(of) else values


def _checked_type(field: Field, found: InferredType) -> pa.DataType:
    if field.kind in ("float", "double") and found.kind in ("int", "double") and not found.large:
        return pa.float64()
    if (field.kind, field.unit, bool(field.zone)) != (found.kind, found.unit, bool(found.zone)):
        raise UnfitError
    if field.kind == "timestamp":
        return pa.timestamp(field.unit, field.zone and "UTC")
    return {"int": pa.int64(), "double": pa.float64(), "bool": pa.bool_(), "date": pa.date32()}[
        field.kind
    ]


def as_found(found: InferredType, given_mark: str | None) -> Converter:
    """Returns a parser of cells as the scan typed them, whatever is stored."""
    if found.kind in ("text", "null"):
        return lambda cell: cell
    field = to_field(found).replace(nullable=True)
    return parser(field, given_mark or found.mark or ".", bool(given_mark), True)


def parser(field: Field, mark: str, grouped: bool, is_known_to_fit: bool = False) -> Converter:
    """Returns a parser from a cell to a stored value. `grouped` allows thousands separators."""
    if field.kind == "text" and not field.nullable and is_known_to_fit:
        return str
    if field.kind in ("text", "bytes", *MEDIA):
        convert = make_value_encoder(field.replace(kind="text") if field.kind in MEDIA else field)
        return (lambda cell: convert(cell or None)) if field.nullable else convert
    read = _reader(field, mark, grouped)
    if is_known_to_fit and read in (int, _float):  # The scan has checked every cell.
        read = int if read is int else float
        if not field.nullable:
            return read
    if not is_known_to_fit and field.kind in ("int", "float", "double", "decimal"):
        read = functools.partial(_parse_with_gaps, read)
    is_plain = is_known_to_fit or field.kind in ("date", "bool")
    check: Converter = (lambda value: value) if is_plain else make_value_encoder(field)
    nulls = NULLS if field.nullable else ()

    def parse(cell: str | None) -> Any:
        cell = (cell or "").strip()
        if cell in nulls:
            return None
        try:
            value = read(cell)
            return value if is_plain else check(value)
        except (ValueError, ArithmeticError, KeyError, TypeError, RecursionError) as error:
            raise BadInputError(
                f"its {field.name}, {cell!r}, is not a valid {field.kind}"
            ) from error

    # These repeat their values, and a look-up costs a fifth of a call.
    is_repetitive = field.kind in ("bool", "date") or (field.kind == "int" and field.nullable)
    return functools.lru_cache(maxsize=1024)(parse) if is_repetitive else parse


def _reader(field: Field, mark: str, grouped: bool) -> Callable[[str], Any]:
    number: dict[str, Converter] = {
        "int": int,
        "float": _float,
        "double": _float,
        "decimal": decimal.Decimal,
    }
    read = number.get(field.kind)
    if read:
        if mark == "." and not grouped:
            return read
        return functools.partial(_parse_with_marks, read, mark, grouped)
    if field.kind == "timestamp":
        return functools.partial(_timestamp, field)
    if field.kind == "time":
        return lambda cell: _timestamp(field, f"1970-01-01T{cell}")
    if field.kind == "date":
        return lambda cell: (datetime.date.fromisoformat(cell) - EPOCH.date()).days
    if field.kind == "bool":
        return lambda cell: _BOOLS[cell.lower()]
    if field.kind in ("uuid", "duration"):
        return uuid.UUID if field.kind == "uuid" else int
    if field.kind in ("json", "list", "record", "map"):
        return json_values.decode
    raise UsageError(f"The column {field.name!r} is text, which cannot be read as {field.kind}")


def _parse_with_marks(read: Converter, mark: str, grouped: bool, cell: str) -> Any:
    if other_mark(mark) in cell and not (grouped and is_number(cell, mark)):
        raise ValueError("a separator is out of place")
    return read(cell.replace(other_mark(mark), "").replace(mark, "."))


def _parse_with_gaps(read: Converter, cell: str) -> Any:
    try:
        return read(cell)
    except (ValueError, ArithmeticError):
        if not SPACED_NUMBER.fullmatch(cell):
            raise
    return read(THOUSANDS_GAP.sub("", cell))


def _float(cell: str) -> float:
    value = float(cell)
    if abs(value) >= EXACT_IN_A_DOUBLE:
        is_spelled_out = not re.search("[A-Za-z]", cell)
        if (is_spelled_out and value != decimal.Decimal(cell)) or (
            math.isinf(value) and "inf" not in cell.lower()
        ):
            raise ValueError("not exact")
    return value


def _timestamp(field: Field, cell: str) -> int:
    """Returns the ticks since 1970. It never uses the machine's own time zone."""
    match = TIMESTAMP.fullmatch(cell)
    if not match or bool(match[3]) != bool(field.zone):
        raise ValueError("not ISO 8601, or it has a zone where the column has none")
    moment = datetime.datetime.fromisoformat(match[1] + (match[3] or ""))
    since = moment - (EPOCH.replace(tzinfo=datetime.UTC) if field.zone else EPOCH)
    nanoseconds = since // _MICROSECOND * 1000 + int((match[2] or "").ljust(9, "0"))
    ticks, remainder = divmod(nanoseconds, 10**9 // TICKS_PER_SECOND[field.unit or "us"])
    if remainder or not -(2**63) <= ticks < 2**63:
        raise ValueError("it does not fit the column's unit")
    return ticks
