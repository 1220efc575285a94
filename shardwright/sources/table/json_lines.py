"""Reads JSON Lines files, which have an object on each line."""

import decimal
import itertools
import json
import math
from collections.abc import Iterator, Sequence, Sized
from typing import Any

from shardwright.errors import BadInputError
from shardwright.formats.table import BLOCK_SIZE, FileScan, NumberedRow, RowBlock
from shardwright.schema.field import MAX_DEPTH
from shardwright.schema.inference import (
    EXACT_IN_A_DOUBLE,
    MAX_KEYS,
    InferredType,
    merge_columns,
)
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.text_file import TextFile, block_lines
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

UNIT = "line"
_MAX_COLUMNS = 10_000


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(k for k in keys if keys.count(k) > 1)!r} occurs twice")
    return found


def _finite(text: str) -> float:
    value = float(text)
    if math.isinf(value) or (not value and decimal.Decimal(text)):
        raise ValueError(f"{text} does not fit in a float64")
    return value


decode = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite).decode


def scan(root: str, file: FileRange, options: TableOptions) -> FileScan:
    if head := InputFile(root, file).head(256):
        reject_placeholder_file(head, "JSON Lines")
    text = TextFile(root, file, options.encoding)
    first_line = "".join(text.peek(1)[:1]).strip()
    if first_line.startswith("[") or first_line == "{":
        raise BadInputError("it is JSON, not an object on each line; convert it: jq -c '.[]'")
    found = FileScan("jsonl", "json")
    while lines := text.peek(BLOCK_SIZE):
        first = text.line_number
        objects = [row for _, row in _parse(lines, first, found.bad_rows)]
        part = text.take(len(lines))
        if objects:
            tables = [found.columns] * bool(found.blocks) + [_infer_fields(objects, depth=0)]
            found.columns = merge_columns(tables, "json", are_files=False)
            _check_key_count(found.columns)
            found.blocks.append(RowBlock((part,), [text.encoding, first], len(objects), part.size))
    return found


def rows(files: Sequence[InputFile], meta: Any, skip: int) -> Iterator[NumberedRow]:
    encoding, first = meta
    return itertools.islice(_parse(block_lines(files, encoding), first, []), skip, None)


def _parse(lines: Sequence[str], first: int, problems: list[str]) -> Iterator[NumberedRow]:
    for number, line in enumerate(lines, first):
        try:
            row = decode(line)
        except (ValueError, RecursionError) as error:
            if line.strip():
                problems.append(f"line {number}: not valid JSON ({getattr(error, 'msg', error)})")
            continue
        if isinstance(row, dict):
            yield number, row
        else:
            problems.append(f"line {number}: not a JSON object")


def _check_key_count(keys: Sized) -> None:
    if len(keys) > _MAX_COLUMNS:
        raise BadInputError(f"its objects have over {_MAX_COLUMNS:,} different keys")


def _infer_fields(objects: Sequence[dict[str, Any]], depth: int) -> dict[str, InferredType]:
    names = dict.fromkeys(itertools.chain.from_iterable(objects))
    _check_key_count(names)
    return {name: _infer(name, [each.get(name) for each in objects], depth) for name in names}


def _infer(name: str, given: Sequence[Any], depth: int) -> InferredType:
    values = [value for value in given if value is not None]
    types, nullable = set(map(type, values)), len(values) < len(given)
    kind, details = "json", dict[str, Any]()
    if types and types <= {int, float}:
        integers = [value for value in values if type(value) is int] or [0]
        large = max(max(integers), -min(integers)) > EXACT_IN_A_DOUBLE
        if types == {int} and min(integers) >= -(2**63) and max(integers) < 2**63:
            kind, details = "int", {"large": large}
        elif not large:
            kind = "double"
    elif types in (set(), {str}, {bool}):
        kind = "null" if not types else "text" if str in types else "bool"
    elif types == {list} and depth < MAX_DEPTH - 1:
        elements = list(itertools.chain.from_iterable(values))
        kind, details = "list", {"children": (_infer(name, elements, depth + 1),)}
    elif types == {dict} and depth < MAX_DEPTH - 1 and len(set().union(*values)) <= MAX_KEYS:
        kind, details = "record", {"children": tuple(_infer_fields(values, depth + 1).values())}
    return InferredType(name, kind, nullable=nullable, **details)
