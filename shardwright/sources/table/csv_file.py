"""Reads CSV and TSV files. The scan parses the whole file, so no block starts inside quotes."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardwright.errors import BadInputError, BuildError
from shardwright.formats.table import BLOCK_SIZE, MAX_ROW, FileScan, NumberedRow, RowBlock
from shardwright.schema.inference import InferredType, widen
from shardwright.sources.table import cells
from shardwright.sources.table.csv_header import Dialect, Header, notes_on_header, read_header
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.text_file import TextFile, block_lines
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

UNIT = "line"
_BOM = "\ufeff"  # Concatenated files keep theirs, before each header.


class _Parsed(NamedTuple):
    numbers: Sequence[int]
    rows: list[list[str]]
    problems: list[str]
    blanks: int  # The number of empty rows that could have been meant as nulls.
    lines: int  # The number of lines that were consumed.


def scan(root: str, file: FileRange, options: TableOptions) -> FileScan:
    head = InputFile(root, file).head(256)
    if not re.match(rb"<(?!!doctype|html|\?xml)", head, re.IGNORECASE):  # As in <TICKER>,<DATE>.
        reject_placeholder_file(head, "a table")
    text = TextFile(root, file, options.encoding)
    header = read_header(text, file.name, options)
    delimiter = header.dialect.delimiter
    beside: Any = {"beside_commas": delimiter == ",", "beside_semicolons": delimiter == ";"}
    found = FileScan("csv", "text", {n: InferredType(n, "null", **beside) for n in header.names})
    blanks, size = 0, BLOCK_SIZE
    while lines := text.peek(size):
        first = text.line_number
        parsed = _parse(header, lines, first, text.is_at_end)
        if not parsed.lines:  # One row is larger than a block.
            if (size := size * 2) > 2 * MAX_ROW:
                raise BadInputError(f"line {first} opens a quote that is not closed")
            continue
        if delimiter == "\t" and options.quote is None and parsed.lines > len(parsed.rows):
            _reject_merged_rows(parsed, lines, first)
        part, size = text.take(parsed.lines), BLOCK_SIZE
        found.bad_rows += parsed.problems
        blanks += parsed.blanks
        if options.header is None and parsed.rows and not found.blocks:
            found.notes += notes_on_header(header, parsed.rows)
        for name, column in zip(header.names, zip(*parsed.rows, strict=True), strict=False):
            known = found.columns[name]
            if known.kind == "text" and (known.non_number or not known.has_numbers):
                seen = InferredType(name, "text", nullable="" in column)  # It cannot widen further.
            else:
                seen = cells.infer_column(name, column, options.decimal)
            found.columns[name] = widen(known, seen, "text")
        if parsed.rows:
            meta = [text.encoding, header, first]
            found.blocks.append(RowBlock((part,), meta, len(parsed.rows), part.size))
    _note_oddities(found, header, blanks)
    return found


def rows(files: Sequence[InputFile], meta: Any, skip: int) -> Iterator[NumberedRow]:
    encoding, (dialect, names, written), first = meta
    header = Header(Dialect(*dialect), names, written)
    parsed = _parse(header, block_lines(files, encoding), first, is_at_end=True)
    records = map(dict, map(zip, itertools.repeat(names), parsed.rows[skip:]))
    return zip(parsed.numbers[skip:], records, strict=True)


def _parse(header: Header, lines: Sequence[str], first: int, is_at_end: bool) -> _Parsed:
    if found := _parse_if_regular(header, lines):
        return _Parsed(range(first, first + len(lines)), found, [], 0, len(lines))
    return _parse_row_by_row(header, lines, first, is_at_end)


def _parse_if_regular(header: Header, lines: Sequence[str]) -> list[list[str]] | None:
    """Returns the rows if each line is a valid one, which needs no loop in Python."""
    if _BOM in "".join(lines):
        return None
    try:
        found = list(header.dialect.reader(lines))
    except csv.Error:
        return None
    is_even = len(found) == len(lines) and set(map(len, found)) == {len(header.names)}
    is_filled = is_even and all(map(str.strip, map("".join, found)))
    return found if is_filled and header.written not in found else None


def _parse_row_by_row(header: Header, lines: Sequence[str], first: int, is_at_end: bool) -> _Parsed:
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
            problems.append(
                f"{location()}: a quote is out of place ({error}); if quotes are plain text in "
                "this file, pass --quote none, and if a backslash escapes them, --escape '\\'"
            )
            used = reader.line_num
    return _Parsed(numbers, found, problems, blanks, used)


def _reject_merged_rows(parsed: _Parsed, lines: Sequence[str], first: int) -> None:
    """Many TSV files use no quoting, and a sentence that opens a quote would join rows."""
    for number, row in zip(parsed.numbers, parsed.rows, strict=True):
        breaks = sum(cell.count("\n") for cell in row)
        its_lines = lines[number - first : number - first + breaks + 1]
        if breaks and len(row) > 1 and all(line.count("\t") == len(row) - 1 for line in its_lines):
            raise BuildError(
                f"lines {number} to {number + breaks} are one row if quotes enclose cells, and "
                "several if they are plain text. Pass --quote none, or --quote '\"'"
            )


def _note_oddities(found: FileScan, header: Header, blanks: int) -> None:
    if blanks:
        found.notes.append(f"skipped {blanks:,} rows with no value in any cell")
    for name, written in zip(header.names, header.written or (), strict=False):
        if name != written and found.columns[name].kind == "null":
            del found.columns[name]  # A delimiter at the end of each line creates it.
        elif name != written:
            found.notes.append(f"a column with no name is now {name}")
