"""Parses a block of a CSV file.

The C extension or else Arrow parses every ordinary block. Neither can name a bad row's line, and
Arrow accepts misplaced quotes, so anything unusual goes to Python's strict `csv` module.
"""

import csv
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardwright.sources.table import text_file
from shardwright.sources.table.csv_header import Dialect, Header
from shardwright.sources.table.row_batch import RowBatch
from shardwright.sources.table.text_file import count_lines, line_ends, lines_of

_BOM = "\ufeff"  # Concatenated files keep theirs, before each header.


class Parsed(NamedTuple):
    batch: RowBatch
    lines: int  # The number of lines that were consumed.
    problems: Sequence[str] = ()
    blanks: int = 0  # The number of empty rows that could have been meant as nulls.


def size_of_whole_rows(data: bytes, dialect: Dialect) -> int | None:
    """Returns where the last complete row ends, or None if only `parse_strictly` can tell."""
    delimiter, quote = dialect.delimiter.encode(), dialect.quote.encode()
    if dialect.escape and b"\\" in data:
        return None
    if dialect.quote == "none" or quote not in data:
        return len(data)
    if dialect.is_padded or len(delimiter) > 1:
        return None
    if text_file.native and text_file.native.has_paired_quotes(data, delimiter, quote):
        return len(data)
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == quote[0])
    opening, closing = quotes[::2], quotes[1::2]
    may_adjoin = np.zeros(256, bool)
    may_adjoin[list(delimiter + quote + b"\r\n")] = True
    # At either end of the data, the index is clipped to the quote itself.
    if not may_adjoin[codes.take(np.append(opening - 1, closing + 1), mode="clip")].all():
        return None
    if len(opening) == len(closing):
        return len(data)
    ends = np.flatnonzero(line_ends(data[: opening[-1]]))
    outside_quotes = ends[np.searchsorted(quotes, ends) % 2 == 0]
    return int(outside_quotes[-1]) + 1 if len(outside_quotes) else 0


def parse(header: Header, data: bytes, first: int) -> Parsed:
    """Parses whole rows of valid UTF-8."""
    strictly = functools.cache(lambda: parse_strictly(header, lines_of(data.decode()), first, True))
    lines = count_lines(data)
    columns = _read_columns(header, data, lines)
    if columns is None or _has_odd_rows(header, columns):
        return strictly()
    if len(columns) == lines:
        return Parsed(RowBatch.of_columns(columns, first), lines)
    if len(header.names) == 1:  # Its empty lines are counted.
        return strictly()
    return Parsed(RowBatch(len(columns), lambda: strictly().batch.numbers(), columns), lines)


def _read_columns(header: Header, data: bytes, lines: int) -> pa.RecordBatch | None:
    dialect = header.dialect
    if dialect.is_padded or len(dialect.separator.encode()) > 1 or data.startswith(_BOM.encode()):
        return None
    columns = _split(header, data, lines)
    if columns is None and size_of_whole_rows(data, dialect) == len(data):
        return _parse_with_arrow(header, data)
    return columns


def _split(header: Header, data: bytes, lines: int) -> pa.RecordBatch | None:
    """Returns None unless every row has all its cells, and every quote is in its place."""
    dialect, width = header.dialect, len(header.names)
    if not text_file.native or len(dialect.delimiter) > 1 or (dialect.escape and b"\\" in data):
        return None
    quote = b"" if dialect.quote == "none" else dialect.quote.encode()
    max_rows = min(lines, len(data) // width + 1)
    rows, offsets, texts = text_file.native.split_cells(
        data, dialect.delimiter.encode(), quote, width, max_rows, pa.allocate_buffer
    )
    if not rows:
        return None
    columns, start, step = [], 0, 4 * (rows + 1)
    sizes = np.frombuffer(offsets, np.int32, width * (rows + 1))[rows :: rows + 1]
    for number, size in enumerate(sizes.tolist()):
        buffers = [None, offsets.slice(number * step, step), texts.slice(start, size)]
        columns.append(pa.Array.from_buffers(pa.string(), rows, buffers, 0))
        start += size
    return pa.record_batch(columns, header.names)


def _parse_with_arrow(header: Header, data: bytes) -> pa.RecordBatch | None:
    dialect = header.dialect
    if dialect.separator != dialect.delimiter:
        data = data.replace(dialect.delimiter.encode(), dialect.separator.encode())
    is_quoted = dialect.quote != "none"
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(
                column_names=header.names, block_size=len(data) + 1, use_threads=False
            ),
            pa.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char=is_quoted and dialect.quote,
                newlines_in_values=is_quoted,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(header.names, pa.string()), check_utf8=False
            ),
        )
    except ValueError:
        return None
    return table.combine_chunks().to_batches()[0] if len(table) else None


def _has_odd_rows(header: Header, columns: pa.RecordBatch) -> bool:
    """Returns whether a row may be blank, or may repeat the header."""

    def any_row(test: Any) -> bool:
        rows = columns
        for position in range(columns.num_columns):
            passes = test(position, rows.column(position))
            if not passes.true_count:
                return False
            rows = rows.filter(passes)
        return True

    def is_blank(_: int, cells: pa.Array) -> pa.Array:
        return pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells))

    written = header.written
    if _all_start_plainly(columns.column(0), written[0].encode()[:1] if written else b""):
        return False
    return (
        any_row(is_blank)
        or bool(written and any_row(lambda position, cells: pc.equal(cells, written[position])))
        or pc.starts_with(columns.column(0), _BOM).true_count > 0
    )


def _all_start_plainly(cells: pa.Array, excluded: bytes) -> bool:
    """Whether each cell starts with a visible character of ASCII, other than `excluded`."""
    offsets = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)
    if not np.diff(offsets).all():
        return False
    firsts = np.frombuffer(cells.buffers()[2], np.int8).take(offsets[:-1])
    return firsts.min() > ord(" ") and not (excluded and excluded in firsts.tobytes())


def misplaced_quote(location: str, error: object) -> str:
    return (
        f"{location}: a quote is out of place ({error}); if quotes are plain text in "
        "this file, pass --quote none, and if a backslash escapes them, --escape '\\'"
    )


def parse_strictly(header: Header, lines: Sequence[str], first: int, is_at_end: bool) -> Parsed:
    """Unless the lines are at the file's end, it stops before a row that is not complete."""
    reader, width = header.dialect.reader(lines), len(header.names)
    numbers: list[int] = []
    found, problems = [], []
    used = blanks = 0
    headers = []
    if header.written:
        name, *others = header.written
        headers = [[_BOM + name, *others], [f'{_BOM}"{name}"', *others]]
        headers += [header.written] if others else []

    def location() -> str:
        start, end = first + used, first + reader.line_num - 1
        return f"line {start}" if start == end else f"lines {start} to {end}"

    while used < len(lines):
        try:
            for row in reader:
                if len(row) == width and (row[0].strip() or width == 1 or "".join(row).strip()):
                    if row in headers:
                        problems.append(f"{location()}: it repeats the header")
                    else:
                        numbers.append(first + used)
                        found.append(row)
                elif "".join(row).strip():
                    problems.append(
                        f"{location()}: it has {len(row)} cells, and the header has {width}"
                    )
                else:
                    blanks += len(row) > 1 or width == 1
                used = reader.line_num
        except csv.Error as error:
            if "end of data" in str(error) and not is_at_end:
                break
            problems.append(misplaced_quote(location(), error))
            used = reader.line_num
    cells = zip(*found, strict=True) if found else [()] * width
    columns = pa.record_batch([pa.array(each, pa.string()) for each in cells], header.names)
    return Parsed(RowBatch(len(found), lambda: numbers, columns), used, problems, blanks)
