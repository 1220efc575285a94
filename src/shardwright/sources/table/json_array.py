"""Reads a JSON array of objects. A block is a run of elements and their commas."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardwright.errors import BadInputError
from shardwright.formats.table import BLOCK_SIZE, MAX_ROW, FileScan, RowBlock
from shardwright.sources.table import json_values, text_file
from shardwright.sources.table.reader import Batches, Reader, ScanRequest
from shardwright.sources.table.row_batch import RowBatch
from shardwright.sources.table.text_file import TextFile
from shardwright.storage.input_file import FileRange, InputFile

_SPACE = re.compile(r"[ \t\r\n]*")
_DELIMITER = re.compile(r"[ \t\r\n]*([,\]])")
_decode_leniently = json.JSONDecoder(parse_int=str).raw_decode


class _Element(NamedTuple):
    value: Any  # It is a ValueError if the element is JSON that we refuse.
    end: int  # The offset after the , or ] that follows it.


class JsonArrayReader(Reader):
    @staticmethod
    def scan(root: str, file: FileRange, request: ScanRequest) -> FileScan:
        text, found = TextFile(root, file, request.options.encoding), FileScan("json", "json")
        leading, bracket, _ = text.peek_characters(BLOCK_SIZE).partition(b"[")
        text.take(leading + bracket)
        first, size, is_closed = 1, BLOCK_SIZE, False
        while not is_closed:
            data = text.peek_characters(size)
            text_file.check_text(data, text.encoding, text.line_number)
            content = data.decode()
            if first == 1 and content.strip() == "]" and text.is_at_end:
                return found
            elements = list(_elements(content))
            if not elements:  # One element is larger than a block, or is not valid.
                if text.is_at_end or size >= MAX_ROW:
                    raise BadInputError(f"row {first}: {_why_invalid(content, text)}")
                size *= 2
                continue
            batch, summary = _batch(elements, first, found.bad_rows), request.new_summary()
            summary.add(batch)
            taken = content[: elements[-1].end]
            part = text.take(taken.encode())
            if batch.size:
                block = RowBlock((part,), [text.encoding, first], batch.size, part.size, summary)
                json_values.add_block(found, block, json_values.infer_columns(batch.rows))
            first, size, is_closed = first + len(elements), BLOCK_SIZE, taken.endswith("]")
        if text.peek_characters(BLOCK_SIZE).strip() or not text.is_at_end:
            raise BadInputError("more follows its JSON array; each line must be an object instead")
        return found

    def read(self, files: Sequence[InputFile], meta: Any) -> Batches:
        encoding, first = meta
        yield _batch(list(_elements(files[0].read().decode(encoding))), first, [])


def _elements(content: str) -> Iterator[_Element]:
    """Yields each complete element."""
    at = 0
    while not content.endswith("]", 0, at):
        at = _skip_space(content, at)
        try:
            try:
                element, at = json_values.decode_at(content, at)
            except ValueError as error:  # It may be JSON that we refuse, such as a repeated key.
                element, at = error, _decode_leniently(content, at)[1]
        except (ValueError, RecursionError):
            return
        delimiter = _DELIMITER.match(content, at)
        if not delimiter:
            return
        at = delimiter.end()
        yield _Element(element, at)


def _batch(elements: Sequence[_Element], first: int, problems: list[str]) -> RowBatch:
    rows, numbers = [], []
    for number, (element, _) in enumerate(elements, first):
        if isinstance(element, dict):
            rows.append(element)
            numbers.append(number)
        else:
            is_error = isinstance(element, ValueError)
            why = json_values.invalid(element) if is_error else "not a JSON object"
            problems.append(f"row {number}: {why}")
    return RowBatch.of_rows(rows, numbers)


def _why_invalid(content: str, text: TextFile) -> str:
    try:
        _decode_leniently(content, _skip_space(content, 0))
    except RecursionError as error:
        return json_values.invalid(error)
    except ValueError as error:
        line = text.line_number + getattr(error, "lineno", 1) - 1
        too_large = "" if text.is_at_end else f", or over {MAX_ROW >> 20} MB"
        return f"{json_values.invalid(error)} at line {line}{too_large}"
    return "neither a comma nor the end of the JSON array follows it"


def _skip_space(content: str, at: int) -> int:
    return _SPACE.match(content, at).end()  # type: ignore[union-attr]
