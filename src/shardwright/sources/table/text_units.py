"""Reads plain text as a table of one column, with a row for each line, paragraph or file."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import BadInputError
from shardwright.formats.table import BLOCK_SIZE, MAX_ROW, FileScan, RowBlock
from shardwright.schema.inference import InferredType
from shardwright.sources.table import text_file
from shardwright.sources.table.reader import Batches, Reader, ScanRequest
from shardwright.sources.table.row_batch import RowBatch
from shardwright.sources.table.text_file import TextFile
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

UNITS = ("line", "paragraph", "file")

_BLANK_LINES = r"\n(?:[ \t\f\v]*\n)+"
_UP_TO_LAST_BLANK_LINE = re.compile(rb".*(?:\n|\r(?!\n))[ \t\f\v]*(?:\r\n?|\n)", re.DOTALL)


class TextReader(Reader):
    @staticmethod
    def scan(root: str, file: FileRange, request: ScanRequest, unit: str = "line") -> FileScan:
        head = InputFile(root, file).head(256)
        if head.startswith(b"version "):
            reject_placeholder_file(head, "text")
        text = TextFile(root, file, request.options.encoding)

        def scan_block(block: tuple[int, bytes, FileRange]) -> RowBlock:
            first_line, data, part = block
            text_file.check_text(data, text.encoding, first_line)
            summary = request.new_summary()
            if unit == "line" and not summary.needs_rows:
                rows = text_file.count_lines(data)
            else:
                batch = _parse(data, unit)
                rows = batch.size
                if rows:
                    summary.add(batch)
            return RowBlock((part,), [text.encoding, unit], rows, part.size, summary)

        blocks = [block for block in request.map(scan_block, _blocks(text, unit)) if block.rows]
        return FileScan("text", columns={"text": InferredType("text", "text")}, blocks=blocks)

    def read(self, files: Sequence[InputFile], meta: Any) -> Batches:
        encoding, unit = meta
        yield _parse(text_file.read_block(files[0], encoding), unit)


def _blocks(text: TextFile, unit: str) -> Iterator[tuple[int, bytes, FileRange]]:
    """Yields the first line's number, the content and the range of each block of whole units."""
    size = BLOCK_SIZE
    while True:
        data = text.peek(size)
        if unit != "line" and not text.is_at_end:
            paragraphs = unit == "paragraph" and _UP_TO_LAST_BLANK_LINE.match(data)
            if not paragraphs:
                if len(data) > MAX_ROW:
                    raise BadInputError(f"it has a {unit} of over {MAX_ROW >> 20} MB; see --unit")
                size *= 2
                continue
            data = paragraphs[0]
        yield text.line_number, data, text.take(data)
        if text.is_at_end:
            return
        size = BLOCK_SIZE


def _parse(data: bytes, unit: str) -> RowBatch:
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if unit == "paragraph":
        whole = text_file.as_array(b"\n\n%b\n\n" % data)
        texts = pc.split_pattern_regex(whole, _BLANK_LINES).flatten()[1:-1]
    elif unit == "line":
        texts = pc.split_pattern(text_file.as_array(data), "\n").flatten()
        texts = texts[: text_file.count_lines(data)]
    else:
        texts = text_file.as_array(data)
    return RowBatch.of_columns(pa.record_batch({"text": texts.view(pa.large_string())}), 1)
