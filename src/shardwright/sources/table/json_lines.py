"""Reads JSON Lines files, which have an object on each line.

Arrow parses a block if it fits the types that are known so far, and `json_fit` has a shortcut for
the usual one. Python's stricter parser takes any other block, and so finds each new type and names
each bad line.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from shardwright.errors import BadInputError
from shardwright.formats.table import BLOCK_SIZE, FileScan, RowBlock
from shardwright.schema import batches
from shardwright.schema.arrow import infer_type
from shardwright.schema.field import is_utf8, walk
from shardwright.schema.inference import EXACT_IN_A_DOUBLE, InferredType
from shardwright.sources.table import json_fit, json_values, text_file
from shardwright.sources.table.reader import Batches, Reader, ScanRequest
from shardwright.sources.table.row_batch import Positions, Row, RowBatch
from shardwright.sources.table.text_file import TextFile, lines_of
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

_SAMPLE_SIZE = 16 << 10
# Arrow reads these differently: Inf, -NaN, the integer -0, and a number that underflows to 0.
_MISREAD = r"[:,\[]\s*(?:-?Inf[^i]|-NaN|-0[^.eE]|-?[0-9.]+[eE]-[0-9]{3}|-?0\.0{200})"

Columns = Mapping[str, InferredType]


class _Block(NamedTuple):
    part: FileRange
    data: bytes
    first: int  # The number of its first line.
    known: Columns  # The types of some earlier blocks.


class JsonLinesReader(Reader):
    UNIT = "line"

    @staticmethod
    def scan(root: str, file: FileRange, request: ScanRequest) -> FileScan:
        head = InputFile(root, file).head(256)
        if head:
            reject_placeholder_file(head, "JSON Lines")
        text = TextFile(root, file, request.options.encoding)
        if text.peek(1).partition(b"\n")[0].strip() == b"{":
            raise BadInputError(json_values.describe_document(text.peek(BLOCK_SIZE)))
        found = FileScan("jsonl", "json")

        def blocks() -> Iterator[_Block]:
            while data := text.peek(BLOCK_SIZE):
                first = text.line_number
                yield _Block(text.take(data), data, first, found.columns)

        def scan_block(block: _Block) -> tuple[RowBlock, Columns, list[str], str | None]:
            part, data, first, known = block
            text_file.check_text(data, text.encoding, first)
            problems: list[str] = []
            if not known and (sample := data.find(b"\n", _SAMPLE_SIZE) + 1):
                known = json_values.infer_columns(_parse_strictly(data[:sample], 1, []).rows)
            summary, types, doubt = request.new_summary(), known, None
            if summary.needs_rows or (rows := json_fit.count_rows(data, known)) < 2:
                batch = _parse(data, first, known, problems)
                summary.add(batch)
                rows, types = batch.size, _infer_columns(batch)
                if rows == 1 and not found.blocks:
                    doubt = json_values.doubt(batch.rows[0], file.name)
            meta = [text.encoding, first]
            lines = text_file.count_lines(data)
            return RowBlock((part,), meta, rows, part.size, summary, lines), types, problems, doubt

        for block, types, problems, doubt in request.map(scan_block, blocks()):
            found.bad_rows += problems
            if block.rows:
                found.doubt = None if found.blocks else doubt
                json_values.add_block(found, block, types)
        return found

    def read(self, files: Sequence[InputFile], meta: Any) -> Batches:
        encoding, first = meta
        yield _parse(text_file.read_block(files[0], encoding), first, self.columns, [])

    def read_lines(self, files: Sequence[InputFile], meta: Any, positions: np.ndarray) -> RowBatch:
        encoding, first = meta
        data = text_file.select_lines(text_file.read_block(files[0], encoding), positions)
        batch = _parse(data, first, self.columns, [])
        return dataclasses.replace(batch, numbers=(first + positions).tolist)


def _infer_columns(batch: RowBatch) -> Columns:
    if batch.columns is None:
        return json_values.infer_columns(batch.rows)
    names = batch.columns.schema.names
    return {name: _bytes_as_json(infer_type(name, batch.columns[name])) for name in names}


def _bytes_as_json(known: Any) -> InferredType:
    kind = "json" if known.kind == "bytes" else known.kind
    return known.replace(kind=kind, children=tuple(map(_bytes_as_json, known.children)))


def _parse(data: bytes, first: int, known: Columns, problems: list[str]) -> RowBatch:
    columns = _read_columns(data, known)
    if columns is None:
        return _parse_strictly(data, first, problems)
    numbers, lines = range(first, first + len(columns)), functools.cache(data.splitlines)

    def parse(positions: Positions) -> list[Row]:
        return [json_values.decode(lines()[position].decode()) for position in positions]

    return RowBatch(len(columns), lambda: numbers, columns, parse)


def _parse_strictly(data: bytes, first: int, problems: list[str]) -> RowBatch:
    rows, numbers = [], []
    for number, line in enumerate(lines_of(data.decode()), first):
        try:
            row = json_values.decode(line)
        except (ValueError, RecursionError) as error:
            if line.strip():
                problems.append(f"line {number}: {json_values.invalid(error)}")
            continue
        if isinstance(row, dict):
            rows.append(row)
            numbers.append(number)
        else:
            problems.append(f"line {number}: not a JSON object")
    return RowBatch.of_rows(rows, numbers)


def _read_columns(data: bytes, known: Columns) -> pa.RecordBatch | None:
    """Returns None unless the block has the `known` types, and Arrow can hold those."""
    parts = list(walk(known.values()))
    is_typed = all(part.children or part.kind != "record" for part in parts)
    if not (parts and is_typed and all(is_utf8(part.name) for part in parts)):
        return None
    columns = json_fit.split(data, known)
    if columns is not None or any(part.kind == "json" for part in parts):
        return columns
    return _parse_with_arrow(data, known, len(parts))


def _parse_with_arrow(data: bytes, known: Columns, width: int) -> pa.RecordBatch | None:
    """Returns None unless Arrow reads the block as Python would."""
    lines = _count_objects(data)
    if not 0 < lines * width <= json_fit.MAX_VALUES_PER_BYTE * len(data):
        return None
    try:
        schema = pa.schema({name: _arrow_type(each) for name, each in known.items()})
        table = pa.json.read_json(
            pa.BufferReader(data),
            pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)  # An escape can be half of a surrogate pair.
    except (ValueError, pa.ArrowNotImplementedError):
        return None
    if len(table) != lines or table.schema != schema:
        return None
    columns = table.combine_chunks().to_batches()[0]
    if any(map(_has_null_member, columns.columns)):  # Arrow reads a missing key as one too.
        return None
    reals = np.abs(np.concatenate([[], *itertools.chain(*map(_reals, columns.columns))]))
    is_finite = np.isfinite(reals)
    if (reals[is_finite] >= EXACT_IN_A_DOUBLE).any():
        return None
    if not (reals.all() and is_finite.all()):
        is_misread = pc.match_substring_regex(text_file.as_array(data), _MISREAD)[0].as_py()
        return None if is_misread or np.isinf(reals).any() else columns
    return columns


def _count_objects(data: bytes) -> int:
    """Returns the number of lines, or 0 unless each starts with { and ends with }."""
    codes = np.frombuffer(data, np.uint8)
    ends = np.append(np.flatnonzero(text_file.line_ends(data)[:-1]), len(data) - 1)
    last = ends - (codes[ends] == ord("\n"))
    last -= codes[last] == ord("\r")
    starts = np.append(0, ends[:-1] + 1)
    return len(ends) * bool((codes[starts] == ord("{")).all() and (codes[last] == ord("}")).all())


def _arrow_type(known: Any) -> pa.DataType:
    if known.kind == "record":
        return pa.struct({child.name: _arrow_type(child) for child in known.children})
    if known.kind == "list":
        return pa.list_(_arrow_type(known.element))
    return pa.null() if known.kind == "null" else batches.stored_type(known)


def _has_null_member(values: pa.Array) -> bool:
    if isinstance(values.type, pa.ListType):
        return _has_null_member(values.flatten())
    members = values.flatten() if isinstance(values.type, pa.StructType) else []
    return any(each.null_count > values.null_count or _has_null_member(each) for each in members)


def _reals(values: pa.Array) -> Iterator[np.ndarray]:
    if values.type == pa.float64():
        yield values.drop_null().to_numpy()
    elif isinstance(values.type, pa.ListType):
        yield from _reals(values.flatten())
    elif isinstance(values.type, pa.StructType):
        for child in values.flatten():
            yield from _reals(child)
