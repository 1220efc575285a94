"""Infers the type of a CSV column from its text.

Arrow's own inference would turn `00123` into 123. Here a column's cells are joined into lines,
which one regular expression checks at once.
"""

import datetime
import functools
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.schema import batches
from shardwright.schema.inference import EXACT_IN_A_DOUBLE, InferredType
from shardwright.schema.splits import WORD

# These mean null in a column of any type except text.
NULLS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N"})
_NULL_CELLS = pa.array(sorted(NULLS))
_LINES, _LINE_BREAK = pa.list_(pa.string()), pa.scalar("\n")
_MAX_NUMBER_LENGTH = 400
# Arrow compiles a pattern anew in each call, so Python is faster on fewer bytes than this.
_SHORT_TEXT = 4096
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_OFFSET = r"Z|[-+][0-9]{2}(?::?[0-9]{2})?"
TIMESTAMP = re.compile(
    rf"({_DATE}[T ][0-9]{{2}}:[0-9]{{2}}(?::[0-9]{{2}})?)(?:\.([0-9]{{1,9}}))?({_OFFSET})?"
)
_DAY = (
    r"\d{1,2}[-/.]\d{1,2}[-/.](\d\d){1,2}|\d{4}[-/.]\d{1,2}[-/.]\d{1,2}"
    r"|(\w{3,9},? )?(\d{1,2}[- ][A-Z][A-Za-z]{2,8}\.?[- ](\d\d){1,2}"
    r"|[A-Z][a-z]{2,8}\.? \d{1,2},? \d{4})"
)
_AMOUNT, _UNIT = r"\d[\d.,' ]*", r"\s?([$€£¥₹%]|USD|EUR|GBP|CHF)\s?"
# A number with spaces or apostrophes between its thousands. The spaces may be no-break or thin.
THOUSANDS_GAP = re.compile("[ '\u00a0\u2009\u2019\u202f]")
SPACED_NUMBER = re.compile(
    rf"[-+]?[1-9][0-9]{{0,2}}({THOUSANDS_GAP.pattern}[0-9]{{3}})+([.,][0-9]+)?"
)
_ODD_DATE = re.compile(rf"({_DAY})(,?[T ]\d{{1,2}}:\d\d[\w:.+/ -]*)?")
_WITH_UNIT = re.compile(rf"[-+(]?({_UNIT}-?{_AMOUNT}|{_AMOUNT}{_UNIT})\)?")
_DATE_WORDS = frozenset({"date", "datetime", "timestamp", "day", "dob", "birthday", "at", "on"})
_SERIAL_DAYS = r"[1-5][0-9]{4}(?:[.,][0-9]+)?"  # A spreadsheet's days from 1927 to 2064.


def _is_nested_json(cell: str) -> bool:
    if not cell.startswith(("[", "{")):
        return False
    try:
        json.loads(cell)
    except (ValueError, RecursionError):
        return False
    return True


class _Lookalike(NamedTuple):
    """Text that a person would read as another type."""

    matches: Callable[[str], object]
    what: str
    advice: str = ""


_LOOKALIKES = (
    _Lookalike(lambda cell: _ODD_DATE.fullmatch(cell[:64]), "dates that are not ISO 8601"),
    _Lookalike(lambda cell: _WITH_UNIT.fullmatch(cell[:64]), "numbers with a unit"),
    _Lookalike(
        SPACED_NUMBER.fullmatch,
        "numbers with gaps between their thousands",
        ". To read them as numbers, give its type in a --schema",
    ),
    _Lookalike(
        _is_nested_json,
        "JSON",
        '. To parse it, give its type in a --schema, such as {"list": "float64"} or "json"',
    ),
)


class _Lines:
    """Cells that are not empty as a whole, joined with a line break after each."""

    def __init__(self, cells: pa.Array) -> None:
        self.cells = cells
        lines = pa.concat_arrays([cells, _NULL_CELLS[:1]])
        bounds = batches.from_numpy(np.array([0, len(lines)], np.int32))
        whole = pa.Array.from_buffers(_LINES, 1, bounds.buffers(), children=[lines])
        self._joined = pc.binary_join(whole, _LINE_BREAK).view(pa.binary())
        self.data = self._joined[0].as_py()
        breaks = np.count_nonzero(np.frombuffer(self.data, np.uint8) == ord("\n"))
        self._are_lines = breaks == len(cells)

    def all_match(self, pattern: str) -> bool:
        if not self._are_lines:
            return False
        lines = _compiled(rf"(?>(?:{pattern})\n)+")
        if len(self.data) <= _SHORT_TEXT:
            return lines.fullmatch(self.data) is not None
        first = self.data[: self.data.find(b"\n", 0, _SHORT_TEXT) + 1]
        if first and not lines.fullmatch(first):  # Most patterns fail at once.
            return False
        return self.has(rf"^(?:(?:{pattern})\n)+$")

    def has(self, pattern: str) -> bool:
        if len(self.data) <= _SHORT_TEXT:
            return _compiled(pattern).search(self.data) is not None
        return bool(pc.match_substring_regex(self._joined, pattern)[0].as_py())


@functools.cache
def _compiled(pattern: str) -> re.Pattern[bytes]:
    return re.compile(pattern.encode())


def _integer_pattern(mark: str | None) -> str:
    """An integer has no leading zero and no plus sign, since `00123` and `+44` are codes.

    If the decimal mark is known, the other mark may separate thousands.
    """
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{other_mark(mark)}][0-9]{{3}})+|" if mark else ""
    return rf"(?:{grouped}0|[1-9][0-9]*)"


def _real_pattern(mark: str, grouped: bool) -> str:
    integer, exponent = _integer_pattern(mark if grouped else None), "[eE][-+]?[0-9]+"
    fraction = rf"(?:{integer}\.[0-9]*|\.[0-9]+)" if mark == "." else rf"{integer},[0-9]+"
    return rf"[-+]?{fraction}(?:{exponent})?|-?{integer}(?:{exponent})?|[-+]?(?i:nan|inf|infinity)"


def other_mark(mark: str | None) -> str:
    return "." if mark == "," else ","


@functools.cache
def _number(marks: str) -> re.Pattern[str]:
    one = "|".join(_real_pattern(mark, True) for mark in marks)
    return re.compile(one, re.ASCII)


def is_number(cell: str, marks: str = ".,") -> bool:
    """Returns whether it is a number with one of these decimal marks, however it is grouped."""
    return _number(marks).fullmatch(cell.strip()) is not None


def null_cells(trimmed: pa.Array) -> pa.Array:
    return pc.is_in(trimmed, _NULL_CELLS)


def has_empty(cells: pa.Array) -> bool:
    return pc.min(pc.binary_length(cells)).as_py() == 0


def infer_column(name: str, cells: Any, mark: str | None) -> InferredType:
    """Infers a type from an array of cells. `mark` is the decimal mark, if the user gave it."""
    if cells.null_count == len(cells):
        return InferredType(name, "null", nullable=True)
    if _are_small_integers(cells):
        return InferredType(name, "int")
    lines = _Lines(cells)
    found = _infer_number(name, lines, mark) or _infer_other(name, lines)
    if found:
        return found  # It has no nulls and no padding, like most columns.
    # `int` and `float` accept the same padding as `strip`, except for the four separator codes.
    has_separators = any(code in lines.data for code in b"\x1c\x1d\x1e\x1f")
    trimmed = cells if has_separators else pc.utf8_trim_whitespace(cells)
    values = trimmed.filter(pc.invert(null_cells(trimmed)))
    if not len(values):
        return InferredType(name, "null", nullable=True)
    lines = _Lines(values)
    found = _infer_number(name, lines, mark) or _infer_other(name, lines)
    if found:
        return found.replace(nullable=len(values) < len(cells))
    sampled = map(str.strip, cells[:: len(cells) // 64 + 1].to_pylist())
    return _infer_text(name, [cell for cell in sampled if cell not in NULLS], values).replace(
        nullable=has_empty(trimmed)
    )


def _are_small_integers(cells: pa.Array) -> bool:
    """Recognizes the most common column sooner than a pattern would."""
    if not cells[0].as_py().isdecimal() or pc.ascii_is_decimal(cells).false_count:
        return False
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    lengths, firsts = np.diff(bounds), np.frombuffer(data, np.uint8).take(bounds[:-1])
    return bool(lengths.max() < 16 and not ((firsts == ord("0")) & (lengths > 1)).any())


def _infer_text(name: str, sample: Sequence[str], values: pa.Array) -> InferredType:
    words = [cell for cell in sample if not is_number(cell)]
    has_numbers = 2 * len(words) < len(sample)
    if has_numbers:
        values = pc.utf8_trim_whitespace(values)
        numbers = pc.match_substring_regex(
            values.view(pa.binary()), f"^(?:{_number('.,').pattern})$"
        )
        non_number = pc.min(values.filter(pc.invert(numbers))).as_py()
    else:
        non_number = min(words, default=None)
    lookalike = _describe_lookalike(words)
    return InferredType(
        name, "text", non_number=non_number, has_numbers=has_numbers, lookalike=lookalike
    )


def _describe_lookalike(cells: Sequence[str]) -> str | None:
    for lookalike in _LOOKALIKES:
        if not any(map(lookalike.matches, cells[: len(cells) // 2 + 1])):
            continue
        examples = list(filter(lookalike.matches, cells))
        if 2 * len(examples) > len(cells):
            return f"{lookalike.what}, such as {examples[0][:64]!r}{lookalike.advice}"
    return None


def may_be_serial_dates(name: str, cells: pa.Array) -> bool:
    """Returns whether a column that is named like a date holds a spreadsheet's counts of days."""
    words = [word.lower() for word in WORD.findall(name)]
    if not words or not (words[0] == "date" or words[-1] in _DATE_WORDS):
        return False
    trimmed = pc.utf8_trim_whitespace(cells)
    values = trimmed.filter(pc.invert(null_cells(trimmed)))
    return len(values) > 0 and _Lines(values).all_match(_SERIAL_DAYS)


def _infer_number(name: str, lines: _Lines, given: str | None) -> InferredType | None:
    is_integer = lines.all_match(f"-?{_integer_pattern(given)}")
    marks = () if is_integer else given or ".,"
    mark = next((m for m in marks if lines.all_match(_real_pattern(m, bool(given)))), "")
    if not (is_integer or mark):
        return None
    longest = pc.max(pc.binary_length(lines.cells)).as_py()
    if longest > _MAX_NUMBER_LENGTH:
        return None
    digits = lines.data.replace(other_mark(given).encode(), b"") if given else lines.data
    integers = []
    if longest >= 16 and (given or lines.has(r"(?:^|\n)[-+]?[0-9]{16}")):
        integers = list(map(int, re.findall(rb"\n([-+]?[0-9]{16,})(?=[.,\n])", b"\n" + digits)))
    large = max(map(abs, integers), default=0) > EXACT_IN_A_DOUBLE
    if is_integer:
        fits = not large or (min(integers) >= -(2**63) and max(integers) < 2**63)
        return InferredType(name, "int", large=large) if fits else None
    extreme = []
    if (b"e" in digits or b"E" in digits) and lines.has("[eE][-+]?[0-9]{3}"):
        extreme = re.findall(rb"(?m)^.*[eE][-+]?[0-9]{3,}$", digits)
    if large or any(abs(float(each.replace(b",", b"."))) in (0, math.inf) for each in extreme):
        return None
    if mark.encode() not in lines.data:
        return InferredType(name, "double")
    example = None
    if not given and lines.all_match(rf"-?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}|-?[0-9]{{1,3}}"):
        example = pc.min(lines.cells.filter(pc.match_substring(lines.cells, mark))).as_py()
    return InferredType(name, "double", mark=mark, ambiguous_value=example)


def _infer_other(name: str, lines: _Lines) -> InferredType | None:
    if lines.all_match("(?i:true|false)"):
        return InferredType(name, "bool")
    try:
        if lines.all_match(_DATE):
            lines.cells.cast(pa.date32())
            datetime.date.fromisoformat(pc.min(lines.cells).as_py())  # Arrow has a year 0.
            return InferredType(name, "date")
        if not lines.all_match(re.sub(r"\((?!\?)", "(?:", TIMESTAMP.pattern)):
            return None
        unit = "ns" if lines.has(r"\.[0-9]{7}") else "us"
        extremes = list(pc.min_max(lines.cells).as_py().values())
        examples = [*extremes, *_one_for_each_offset(lines.cells, unit)]
        zones = {each.tzinfo for each in map(datetime.datetime.fromisoformat, examples)}
    except ValueError:  # It has a 13th month, for example.
        return None
    if None in zones and len(zones) > 1:
        return None
    zone = datetime.UTC if len(zones) > 1 else next(iter(zones))
    large = not "1678" < extremes[0] <= extremes[1] < "2262"
    if unit == "ns" and large:
        return None
    offset = (str(zone).removeprefix("UTC") or "UTC") if zone else None
    return InferredType(
        name, "timestamp", unit=unit, zone=offset, large=large, has_several_zones=len(zones) > 1
    )


def _one_for_each_offset(cells: pa.Array, unit: str) -> list[str]:
    """Returns the timestamps that Python must look at. That is all, if Arrow refuses any."""
    first = TIMESTAMP.fullmatch(cells[0].as_py())
    is_zoned = bool(first and first[3])
    try:
        cells.cast(pa.timestamp(unit, "UTC" if is_zoned else None))
    except pa.ArrowInvalid:
        return cells.to_pylist()
    if not is_zoned:
        return []
    offsets = pc.ascii_ltrim(pc.utf8_slice_codeunits(cells, len("2000-01-01")), "T 0123456789:.")
    return [f"2000-01-01T00:00{offset}" for offset in offsets.unique().to_pylist()]
