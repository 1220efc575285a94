"""Reads plain text as a table of one column, with a row for each line, paragraph or file.

A line ends at LF or CRLF. A lone CR ends one only in a file that has no LF, and is otherwise text.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import BadInputError
from shardwright.formats.table import BLOCK_SIZE, MAX_ROW, FileScan, RowBlock
from shardwright.schema.inference import InferredType
from shardwright.sources.table import text_file
from shardwright.sources.table.reader import Batches, Reader, ScanRequest
from shardwright.sources.table.row_batch import RowBatch
from shardwright.sources.table.text_file import TextFile
from shardwright.storage.input_file import FileRange, InputFile, has_line_feed
from shardwright.storage.placeholders import reject_placeholder_file

UNITS = ("line", "paragraph", "file")

_BLANK_LINES = r"\n(?:[ \t\f\v\r]*\n)+"
# By the unit, and by the character that ends the file's lines.
_WHOLE_UNITS = {
    ("line", "\n"): re.compile(rb".*\n", re.DOTALL),
    ("paragraph", "\n"): re.compile(rb".*\n[ \t\f\v\r]*\n", re.DOTALL),
    ("paragraph", "\r"): re.compile(rb".*\r[ \t\f\v]*\r", re.DOTALL),
}
# It follows the encoding and the unit in the meta of a block that has a CR as text.
_KEEPS_RETURNS = "keeps returns"


class _Block(NamedTuple):
    first_line: int
    data: bytes
    part: FileRange
    keeps_returns: bool  # Whether it has a CR that ends no line.


class TextReader(Reader):
    @staticmethod
    def scan(root: str, file: FileRange, request: ScanRequest, unit: str = "line") -> FileScan:
        head = InputFile(root, file).head(256)
        if head.startswith(b"version "):
            reject_placeholder_file(head, "text")
        text = TextFile(root, file, request.options.encoding)

        def scan_block(block: _Block) -> RowBlock:
            # These two functions count every CR as a line end.
            plain = block.data.replace(b"\r", b" ") if block.keeps_returns else block.data
            text_file.check_text(plain, text.encoding, block.first_line)
            summary = request.new_summary()
            if unit == "line" and not summary.needs_rows:
                rows = text_file.count_lines(plain)
            else:
                batch = _parse(block.data, unit, block.keeps_returns)
                rows = batch.size
                if rows:
                    summary.add(batch)
            meta = [text.encoding, unit, *([_KEEPS_RETURNS] if block.keeps_returns else [])]
            return RowBlock((block.part,), meta, rows, block.part.size, summary)

        scanned = request.map(scan_block, _blocks(text, unit, _newline(root, file, text)))
        blocks = [block for block in scanned if block.rows]
        return FileScan("text", columns={"text": InferredType("text", "text")}, blocks=blocks)

    def read(self, files: Sequence[InputFile], meta: Any) -> Batches:
        encoding, unit, *flags = meta
        yield _parse(text_file.read_block(files[0], encoding), unit, _KEEPS_RETURNS in flags)


def _newline(root: str, file: FileRange, text: TextFile) -> str:
    """Returns the character that ends the lines of a file. Its first block nearly always tells."""
    if b"\n" in text.peek(BLOCK_SIZE):
        return "\n"
    if text.is_at_end:
        return "\r"
    with InputFile(root, file).open() as stream:
        return "\n" if has_line_feed(stream, text.encoding) else "\r"


def _blocks(text: TextFile, unit: str, newline: str) -> Iterator[_Block]:
    """Yields blocks of whole units."""
    size, first_line = BLOCK_SIZE, 1
    while True:
        data = text.peek(size)
        ends_inside_line = newline == "\n" and data.endswith(b"\r")
        if (unit != "line" or ends_inside_line) and not text.is_at_end:
            whole = unit != "file" and _WHOLE_UNITS[unit, newline].match(data)
            if not whole:
                if len(data) > MAX_ROW:
                    raise BadInputError(f"it has a {unit} of over {MAX_ROW >> 20} MB; see --unit")
                size *= 2
                continue
            data = whole[0]
        before = text.line_number
        part = text.take(data)
        breaks = text.line_number - before  # It counts each lone CR too.
        lines = data.count(b"\n") if newline == "\n" and b"\r" in data else breaks
        yield _Block(first_line, data, part, keeps_returns=lines != breaks)
        if text.is_at_end:
            return
        size, first_line = BLOCK_SIZE, first_line + lines


def _parse(data: bytes, unit: str, keeps_returns: bool) -> RowBatch:
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
        data = data if keeps_returns else data.replace(b"\r", b"\n")
    if unit == "paragraph":
        whole = text_file.as_array(b"\n\n%b\n\n" % data)
        texts = pc.split_pattern_regex(whole, _BLANK_LINES).flatten()[1:-1]
    elif unit == "line":
        texts = pc.split_pattern(text_file.as_array(data), "\n").flatten()
        texts = texts[:-1] if data.endswith(b"\n") or not data else texts
    else:
        texts = text_file.as_array(data)
    return RowBatch.of_columns(pa.record_batch({"text": texts.view(pa.large_string())}), 1)
