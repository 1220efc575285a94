"""Checks, without parsing it, that a block of a CSV file adds nothing to the known types.

The types become one regular expression for a row. It accepts only the usual spellings of each
type, and any other block is parsed.
"""

import re
from collections.abc import Sequence

import pyarrow.compute as pc

from shardwright.schema.inference import InferredType
from shardwright.sources.table import text_file
from shardwright.sources.table.cell_types import NULLS
from shardwright.sources.table.csv_header import Dialect, Header

# Each call builds an automaton, whose states for a wider row would cost more than a parse.
_MAX_COLUMNS = 64
_NULL = "|".join(map(re.escape, sorted(NULLS)))
_INTEGER = "-?(?:0|[1-9][0-9]{0,14})"  # It is exact in a double.
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:19|20)(?:[0-9][0-9]-(?:{_DAY})|(?:0[48]|[2468][048]|[13579][26])-02-29)"
_TIME = r"[T ](?:[01][0-9]|2[0-3]):[0-5][0-9](?::[0-5][0-9](?:\.[0-9]{1,6})?)?"


def is_settled(known: InferredType) -> bool:
    """Returns whether it is text, and later cells could not change the reason."""
    return known.kind == "text" and bool(known.non_number or not known.has_numbers)


def row_pattern(header: Header, columns: Sequence[InferredType]) -> str | None:
    """Returns a pattern for a valid row on one line, or None if the types allow none."""
    dialect = header.dialect
    is_plain = dialect.delimiter in tuple(",;\t|") and not (dialect.escape or dialect.is_padded)
    if not is_plain or len(columns) > _MAX_COLUMNS:
        return None
    cells, excludes_odd_rows = [], False
    for known, name in zip(columns, header.written or header.names, strict=True):
        if is_settled(known):
            cells.append(_text(dialect, "*" if known.nullable else "+"))
            continue
        value = _value(known, dialect)
        if value is None:
            return None
        value += f"|{_NULL}" if known.nullable else ""
        quoted = "" if dialect.quote == "none" else f"|{dialect.quote}(?:{value}){dialect.quote}"
        cells.append(f"(?:{value}{quoted})")
        # With such a column, no row is blank and none repeats the header.
        excludes_odd_rows |= not (known.nullable or re.fullmatch(value, name))
    return re.escape(dialect.delimiter).join(cells) if excludes_odd_rows else None


def count_rows(data: bytes, row: str) -> int:
    """Returns 0 unless each line matches the pattern `row`."""
    fits = pc.match_substring_regex(text_file.as_array(data), rf"^(?:{row}\r?\n)+$").true_count
    return text_file.count_lines(data) if fits else 0


def _text(dialect: Dialect, repeat: str) -> str:
    delimiter, quote = dialect.delimiter, dialect.quote
    if quote == "none":
        return rf"[^{delimiter}\r\n]{repeat}"
    inner = rf"(?:[^{quote}\r\n]|{quote}{quote}){repeat}"
    return rf"(?:[^{delimiter}{quote}\r\n]{repeat}|{quote}{inner}{quote})"


def _value(known: InferredType, dialect: Dialect) -> str | None:
    if known.kind == "double":
        # Until a value has shown that the mark is no separator, each block must look for one.
        if known.mark in (None, dialect.delimiter) or known.ambiguous_value:
            return _INTEGER
        return f"{_INTEGER}(?:[{known.mark}][0-9]{{1,24}})?(?:[eE][-+]?[0-9][0-9]?)?"
    if known.kind == "timestamp":
        offset = {None: "", "UTC": r"(?:Z|\+00:00)"}.get(known.zone)
        return None if offset is None else _DATE + _TIME + offset
    integer = "-?(?:0|[1-9][0-9]{0,17})" if known.large else _INTEGER
    usual = {"null": _NULL, "int": integer, "bool": "[Tt]rue|TRUE|[Ff]alse|FALSE", "date": _DATE}
    return usual.get(known.kind)
