"""Reads CSV and TSV files. The scan follows every quote, so no block starts inside one."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.errors import BadInputError, BuildError
from shardwright.formats.table import BLOCK_SIZE, MAX_ROW, FileScan, RowBlock
from shardwright.schema.inference import InferredType, widen
from shardwright.sources.table import cell_types, csv_fit, csv_parsing, text_file
from shardwright.sources.table.csv_header import (
    Dialect,
    Header,
    read_header,
    reject_doubtful_header,
)
from shardwright.sources.table.csv_parsing import Parsed
from shardwright.sources.table.reader import Batches, Reader, ScanRequest
from shardwright.sources.table.row_batch import RowBatch
from shardwright.sources.table.text_file import TextFile, count_lines, lines_of
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

_LONE_RETURN = re.compile(rb"\r[^\r\n]")  # Python's csv module on Windows can write CR CR LF.


class _Block(NamedTuple):
    part: FileRange
    data: bytes
    first: int  # The number of its first line.
    parsed: Parsed | None = None  # It is set if finding the block's end took a parse.


class CsvReader(Reader):
    UNIT = "line"

    @staticmethod
    def scan(root: str, file: FileRange, request: ScanRequest) -> FileScan:
        options, head = request.options, InputFile(root, file).head(256)
        if not re.match(rb"<(?!!doctype|html|\?xml)", head, re.IGNORECASE):  # As in <TICKER>.
            reject_placeholder_file(head, "a table")
        text = TextFile(root, file, options.encoding)
        has_line_feed = text.peek(1).endswith(b"\n")
        header = read_header(text, file.name, options)
        blocks = _blocks(text, header)
        if len(header.names) == 1:
            blocks = _without_lone_returns(blocks, header.dialect, has_line_feed)
        delimiter = header.dialect.delimiter
        beside: Any = {"beside_commas": delimiter == ",", "beside_semicolons": delimiter == ";"}
        columns = {name: InferredType(name, "null", **beside) for name in header.names}

        row_pattern: str | None = None  # It accepts the types of some earlier blocks.

        def scan_block(block: _Block) -> tuple[Parsed | None, RowBlock, dict[str, InferredType]]:
            text_file.check_text(block.data, text.encoding, block.first)
            summary, meta = request.new_summary(), [text.encoding, header, block.first]
            placed = RowBlock((block.part,), meta, 0, block.part.size, summary)
            pattern = None if block.parsed else row_pattern
            if pattern and (rows := csv_fit.count_rows(block.data, pattern)):
                if summary.needs_rows:
                    summary.add(csv_parsing.parse(header, block.data, block.first).batch)
                return None, placed._replace(rows=rows, lines=rows), {}
            parsed = block.parsed or csv_parsing.parse(header, block.data, block.first)
            batch = parsed.batch
            if delimiter == "\t" and options.quote is None and parsed.lines > batch.size:
                _reject_merged_rows(parsed, block)
            if batch.size:
                summary.add(batch)
            types = {
                name: cell_types.infer_column(name, batch.column(name), options.decimal)
                for name, known in columns.items()
                if batch.size and not csv_fit.is_settled(known)
            }
            return parsed, placed._replace(rows=batch.size, lines=count_lines(block.data)), types

        found, blanks = FileScan("csv", "text", columns), 0
        for parsed, block, types in request.map(scan_block, blocks):
            if parsed:
                found.bad_rows += parsed.problems
                blanks += parsed.blanks
            if parsed and block.rows:
                if not (found.blocks or options.schema):
                    found.notes += _notes_on_serial_dates(header, parsed.batch)
                if options.header is None and not found.blocks:
                    reject_doubtful_header(header, parsed.batch.columns, options.decimal)
                _widen(columns, types, parsed.batch)
                if not text.is_at_end:
                    row_pattern = csv_fit.row_pattern(header, list(columns.values()))
            found.blocks += [block] if block.rows else []
        _note_oddities(found, header, blanks)
        return found

    def read(self, files: Sequence[InputFile], meta: Any) -> Batches:
        yield _parse(text_file.read_block(files[0], meta[0]), meta)

    def read_lines(self, files: Sequence[InputFile], meta: Any, positions: np.ndarray) -> RowBatch:
        encoding, _, first = meta
        data = text_file.select_lines(text_file.read_block(files[0], encoding), positions)
        return dataclasses.replace(_parse(data, meta), numbers=(first + positions).tolist)


def _parse(data: bytes, meta: Any) -> RowBatch:
    _, (dialect, names, written), first = meta
    return csv_parsing.parse(Header(Dialect(*dialect), names, written), data, first).batch


def _widen(
    columns: dict[str, InferredType], types: dict[str, InferredType], batch: RowBatch
) -> None:
    for name, known in columns.items():
        if csv_fit.is_settled(known):
            has_empty = known.nullable or cell_types.has_empty(batch.column(name))
            types[name] = InferredType(name, "text", nullable=has_empty)
        columns[name] = widen(known, types[name], "text")


def _blocks(text: TextFile, header: Header) -> Iterator[_Block]:
    size, open_until = BLOCK_SIZE, 0
    while data := text.peek(size):
        first, dialect = text.line_number, header.dialect
        # Only a quote can end a quoted cell, so a stray one costs no parse of all that follows.
        is_still_open = open_until and data.find(dialect.quote.encode(), open_until) < 0
        whole = 0 if is_still_open else csv_parsing.size_of_whole_rows(data, dialect)
        parsed = None
        if is_still_open and text.is_at_end:
            lines = f"lines {first} to {first + count_lines(data) - 1}"
            problem = csv_parsing.misplaced_quote(lines, "unexpected end of data")
            parsed = csv_parsing.parse_strictly(header, [], first, True)._replace(
                problems=[problem]
            )
            whole = len(data)
        elif whole is None or (whole < len(data) and text.is_at_end):
            text_file.check_text(data, text.encoding, first)
            held = lines_of(data.decode())
            parsed = csv_parsing.parse_strictly(header, held, first, text.is_at_end)
            whole = len("".join(held[: parsed.lines]).encode())
        if whole:
            data, size, open_until = data[:whole], BLOCK_SIZE, 0
            yield _Block(text.take(data), data, first, parsed)
        elif size >= MAX_ROW:
            raise BadInputError(f"line {first} opens a quote that is not closed")
        else:  # One row is larger than a block.
            is_escaped = dialect.escape and data[-3:].rstrip(b"\r\n").endswith(b"\\")
            size, open_until = 2 * size, 0 if is_escaped else len(data)
            del data


def _without_lone_returns(
    blocks: Iterator[_Block], dialect: Dialect, has_line_feed: bool
) -> Iterator[_Block]:
    """With one column, no count of cells shows that a CR has cut a row in two.

    `has_line_feed` says whether the file's first line ends in one.
    """
    quote = re.escape(dialect.quote.encode())
    escaped = rb"\\." if dialect.escape else quote * 2
    inside = b"(?:%b|[^%b])*+" % (escaped, quote)
    quoted_cell = re.compile(rb"(?<![^\r\n])" + quote + inside + quote, re.DOTALL)
    before, line = b"", None
    for block in blocks:
        data = before + block.data
        if dialect.quote != "none" and (_LONE_RETURN.search(data) or not has_line_feed):
            data = quoted_cell.sub(lambda cell: b" " * len(cell[0]), data)
        has_line_feed = has_line_feed or b"\n" in data
        lone = _LONE_RETURN.search(data)
        if lone and not line:
            line = block.first - 1 + count_lines(block.data[: lone.start() + 1 - len(before)])
        if line and has_line_feed:
            raise BuildError(
                f"line {line} ends in a lone CR, and others in LF. If the CR is part of the cell, "
                "put the cell in quotes. If it ends a row, replace it with LF"
            )
        before = block.data[-1:]
        yield block


def _reject_merged_rows(parsed: Parsed, block: _Block) -> None:
    """Many TSV files use no quoting, and a sentence that opens a quote would join rows."""
    lines = lines_of(block.data.decode()) if parsed.batch.size else []
    for number, row in zip(parsed.batch.numbers(), parsed.batch.rows, strict=True):
        breaks = sum(cell.count("\n") for cell in row.values())
        its_lines = lines[number - block.first : number - block.first + breaks + 1]
        if breaks and len(row) > 1 and all(line.count("\t") == len(row) - 1 for line in its_lines):
            raise BuildError(
                f"lines {number} to {number + breaks} are one row if quotes enclose cells, and "
                "several if they are plain text. Pass --quote none, or --quote '\"'"
            )


def _notes_on_serial_dates(header: Header, batch: RowBatch) -> list[str]:
    return [
        f"the column {name!r} stays numbers; if they are a spreadsheet's dates, give them the "
        "format YYYY-MM-DD there and save it again"
        for name in header.names
        if cell_types.may_be_serial_dates(name, batch.column(name))
    ]


def _note_oddities(found: FileScan, header: Header, blanks: int) -> None:
    if blanks:
        found.notes.append(f"skipped {blanks:,} rows with no value in any cell")
    for name, written in zip(header.names, header.written or (), strict=False):
        if name != written and found.columns[name].kind == "null":
            del found.columns[name]  # A delimiter at the end of each line creates it.
        elif name != written:
            found.notes.append(f"a column with no name is now {name}")
