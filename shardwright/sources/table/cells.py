"""Infers the type of a CSV column from its text, and parses a cell as a given type."""

import datetime
import decimal
import functools
import math
import re
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any

from shardwright.errors import BadInputError, UsageError
from shardwright.schema.decoding import EPOCH
from shardwright.schema.encoding import make_value_encoder
from shardwright.schema.field import MEDIA, TICKS_PER_SECOND, Field
from shardwright.schema.inference import EXACT_IN_A_DOUBLE, InferredType
from shardwright.schema.traversal import Converter
from shardwright.sources.table import json_lines

# These mean null in a column of any type except text.
NULLS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N"})
_BOOLS = {"true": True, "false": False, "1": True, "0": False}
_MAX_NUMBER_LENGTH = 400
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIMESTAMP = re.compile(
    rf"({_DATE}[T ][0-9]{{2}}:[0-9]{{2}}(?::[0-9]{{2}})?)(?:\.([0-9]{{1,9}}))?"
    r"(Z|[-+][0-9]{2}(?::?[0-9]{2})?)?"
)
_MICROSECOND = datetime.timedelta(microseconds=1)


def _integer_pattern(mark: str | None) -> str:
    """An integer has no leading zero and no plus sign, since `00123` and `+44` are codes.

    If the decimal mark is known, the other mark may separate thousands.
    """
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{_other_mark(mark)}][0-9]{{3}})+|" if mark else ""
    return rf"(?:{grouped}0|[1-9][0-9]*)"


def _real_pattern(mark: str, grouped: bool) -> str:
    integer, exponent = _integer_pattern(mark if grouped else None), "[eE][-+]?[0-9]+"
    fraction = rf"(?:{integer}\.[0-9]*|\.[0-9]+)" if mark == "." else rf"{integer},[0-9]+"
    return rf"[-+]?{fraction}(?:{exponent})?|-?{integer}(?:{exponent})?|[-+]?(?i:nan|inf|infinity)"


def _other_mark(mark: str | None) -> str:
    return "." if mark == "," else ","


@functools.cache
def _lines_of(pattern: str) -> Callable[[str], Any]:
    return re.compile(rf"(?>(?:{pattern})\n)+", re.ASCII).fullmatch


def is_number(cell: str) -> bool:
    return any(_lines_of(_real_pattern(mark, True))(f"{cell.strip()}\n") for mark in ".,")


def infer_column(name: str, cells: Sequence[str], mark: str | None) -> InferredType:
    """Infers a type from some cells. `mark` is the decimal mark, if the user gave it."""
    lines = "\n".join(cells) + "\n"
    if lines.count("\n") == len(cells) and (numbers := _infer_number(name, cells, lines, mark)):
        return numbers  # It has no nulls and no padding, like most numeric columns.
    # `int` and `float` accept the same padding as `strip`, except for the four separator codes.
    has_separators = any(code in lines for code in "\x1c\x1d\x1e\x1f")
    distinct = set(cells) if has_separators else set(map(str.strip, set(cells)))
    values = distinct - NULLS
    lines = "\n".join(values) + "\n"
    found = InferredType(name, "null") if not values else None
    if not found and lines.count("\n") == len(values):
        found = _infer_number(name, values, lines, mark) or _infer_other(name, values, lines)
    if found:
        return found.replace(nullable=len(values) < len(distinct))
    sampled = map(str.strip, cells[:: len(cells) // 64 + 1])
    sample = [cell for cell in sampled if cell not in NULLS]
    has_numbers = 2 * sum(map(is_number, sample)) > len(sample)
    non_numbers = [value for value in (values if has_numbers else sample) if not is_number(value)]
    non_number, nullable = min(non_numbers, default=None), "" in distinct
    return InferredType(
        name, "text", non_number=non_number, has_numbers=has_numbers, nullable=nullable
    )


def _infer_number(
    name: str, values: Collection[str], lines: str, given: str | None
) -> InferredType | None:
    is_integer = _lines_of(f"-?{_integer_pattern(given)}")(lines)
    marks = () if is_integer else given or ".,"
    mark = next((m for m in marks if _lines_of(_real_pattern(m, bool(given)))(lines)), "")
    if not (is_integer or mark) or max(map(len, values)) > _MAX_NUMBER_LENGTH:
        return None
    digits = "\n" + (lines.replace(_other_mark(given), "") if given else lines)
    integers = list(map(int, re.findall(r"\n([-+]?[0-9]{16,})(?=[.,\n])", digits)))
    large = any(abs(each) > EXACT_IN_A_DOUBLE for each in integers)
    if is_integer:
        fits = all(-(2**63) <= each < 2**63 for each in integers)
        return InferredType(name, "int", large=large) if fits else None
    has_exponents = "e" in lines or "E" in lines
    extreme = re.findall(r"(?m)^.*[eE][-+]?[0-9]{3,}$", digits) if has_exponents else []
    if large or any(abs(float(each.replace(",", "."))) in (0, math.inf) for each in extreme):
        return None
    if mark not in lines:
        return InferredType(name, "double")
    could_be_grouped = _lines_of(rf"-?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}|-?[0-9]{{1,3}}")
    is_ambiguous = not given and could_be_grouped(lines)
    return InferredType(
        name,
        "double",
        mark=mark,
        ambiguous_value=min(v for v in values if mark in v) if is_ambiguous else None,
    )


def _infer_other(name: str, values: Collection[str], lines: str) -> InferredType | None:
    if _lines_of("(?i:true|false)")(lines):
        return InferredType(name, "bool")
    try:
        if _lines_of(_DATE)(lines):
            list(map(datetime.date.fromisoformat, values))
            return InferredType(name, "date")
        if not all(map(_TIMESTAMP.fullmatch, values)):
            return None
        zones = {each.tzinfo for each in map(datetime.datetime.fromisoformat, values)}
    except ValueError:  # It has a 13th month, for example.
        return None
    if None in zones and len(zones) > 1:
        return None
    zone = datetime.UTC if len(zones) > 1 else next(iter(zones))
    unit = "ns" if re.search(r"\.[0-9]{7}", lines) else "us"
    large = not "1678" < min(values) <= max(values) < "2262"
    if unit == "ns" and large:
        return None
    offset = (str(zone).removeprefix("UTC") or "UTC") if zone else None
    return InferredType(
        name, "timestamp", unit=unit, zone=offset, large=large, has_several_zones=len(zones) > 1
    )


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
    is_plain = is_known_to_fit or field.kind in ("date", "bool")
    check: Converter = (lambda value: value) if is_plain else make_value_encoder(field)
    nulls = NULLS if field.nullable else ()

    def parse(cell: str | None) -> Any:
        if (cell := (cell or "").strip()) in nulls:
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
    if read := number.get(field.kind):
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
        return json_lines.decode
    raise UsageError(f"The column {field.name!r} is text, which cannot be read as {field.kind}")


def _parse_with_marks(read: Converter, mark: str, grouped: bool, cell: str) -> Any:
    if _other_mark(mark) in cell and not (
        grouped and _lines_of(_real_pattern(mark, True))(f"{cell}\n")
    ):
        raise ValueError("a separator is out of place")
    return read(cell.replace(_other_mark(mark), "").replace(mark, "."))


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
    match = _TIMESTAMP.fullmatch(cell)
    if not match or bool(match[3]) != bool(field.zone):
        raise ValueError("not ISO 8601, or it has a zone where the column has none")
    moment = datetime.datetime.fromisoformat(match[1] + (match[3] or ""))
    since = moment - (EPOCH.replace(tzinfo=datetime.UTC) if field.zone else EPOCH)
    nanoseconds = since // _MICROSECOND * 1000 + int((match[2] or "").ljust(9, "0"))
    ticks, remainder = divmod(nanoseconds, 10**9 // TICKS_PER_SECOND[field.unit or "us"])
    if remainder or not -(2**63) <= ticks < 2**63:
        raise ValueError("it does not fit the column's unit")
    return ticks
