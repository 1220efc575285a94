"""Decodes JSON strictly, and infers the types of its values."""

import decimal
import itertools
import json
import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

from shardwright.errors import BadInputError
from shardwright.formats.table import FileScan, RowBlock, format_by_name
from shardwright.schema.field import MAX_DEPTH
from shardwright.schema.inference import EXACT_IN_A_DOUBLE, InferredType, merge_columns

_MAX_COLUMNS = 10_000
# An object with more keys than this is treated as data, and not as a record.
_MAX_KEYS = 256
_JSON_TYPES = {int, float, str, bool, list, dict}
# It takes a column's name, and values of which some have a type that JSON lacks, and none is null.
InferOthers = Callable[[str, Sequence[Any]], InferredType]
PANDAS = (
    "it is a whole table in one JSON object, as pandas writes by default. Save it with "
    "to_json(orient='records')"
)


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


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite)
decode, decode_at = _DECODER.decode, _DECODER.raw_decode


def invalid(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "its JSON is nested too deeply to read"
    return f"not valid JSON ({getattr(error, 'msg', error)})"


def infer_columns(
    objects: Sequence[dict[str, Any]], others: InferOthers | None = None
) -> dict[str, InferredType]:
    return _infer_fields(objects, 0, others)


def add_block(found: FileScan, block: RowBlock, types: Mapping[str, InferredType]) -> None:
    if types != found.columns:
        tables = [found.columns, types] if found.blocks else [types]
        found.columns = merge_columns(tables, "json", are_files=False)
        _check_key_count(found.columns)
    found.blocks.append(block)


def doubt(only_row: Mapping[str, Any], file_name: str) -> str | None:
    """Says why a file's only object may be a whole table, and not one row."""
    if _is_pandas_frame(only_row):
        return PANDAS
    if format_by_name(file_name) == "jsonl" or not (fix := _unwrapping(only_row)):
        return None
    return f"it is one JSON object, {fix}. If it is one example, name the file .jsonl"


def describe_document(start: bytes) -> str:
    """Returns the reason for refusing a file that is one object over several lines."""
    try:
        document = json.loads(start)
    except (ValueError, RecursionError):  # It may be larger than `start`.
        document = {}
    if _is_pandas_frame(document):
        return PANDAS
    fix = _unwrapping(document) or "so convert it, as in: jq -c '.data[]'"
    return f"it is one JSON object, and not an object on each line, {fix}"


def _is_pandas_frame(value: Mapping[str, Any]) -> bool:
    """Recognizes the layouts that `to_json` calls columns, index and split."""
    if value.keys() >= {"columns", "data"} and isinstance(value["data"], list):
        return isinstance(value["columns"], list)
    if not all(isinstance(each, dict) for each in value.values()):
        return False
    inner = {tuple(each) for each in value.values()}
    return len(inner) == 1 and any(
        len(keys) > 1 and all(map(str.isdecimal, keys)) for keys in (*inner, tuple(value))
    )


def _unwrapping(value: Mapping[str, Any]) -> str | None:
    """Returns how to extract the rows that an object seems to hold."""
    lists = dict(_lists(value, ""))
    tables = [path for path, rows in lists.items() if isinstance(rows[0], dict)]
    if tables:
        path = max(tables, key=lambda each: len(lists[each]))
        return f"which wraps the rows in {path}. Extract them: jq -c {shlex.quote(f'{path}[]')}"
    is_columns = all(isinstance(each, list | dict) and len(each) > 1 for each in value.values())
    return (
        "which holds whole columns or rows. Save an object for each row"
        if value and is_columns
        else None
    )


def _lists(value: Mapping[str, Any], path: str) -> Iterator[tuple[str, list[Any]]]:
    for key, each in value.items():
        is_plain = re.fullmatch(r"[A-Za-z_]\w*", key, re.ASCII)
        inner = f"{path}.{key if is_plain else json.dumps(key)}"
        if isinstance(each, list) and len(each) > 1:
            yield inner, each
        elif isinstance(each, dict) and inner.count(".") < MAX_DEPTH:
            yield from _lists(each, inner)


def _check_key_count(keys: Sized) -> None:
    if len(keys) > _MAX_COLUMNS:
        raise BadInputError(f"its objects have over {_MAX_COLUMNS:,} different keys")


def _infer_fields(
    objects: Sequence[dict[str, Any]], depth: int, others: InferOthers | None
) -> dict[str, InferredType]:
    names = dict.fromkeys(itertools.chain.from_iterable(objects))
    _check_key_count(names)
    return {
        name: _infer(name, [each.get(name) for each in objects], depth, others) for name in names
    }


def _are_records(objects: Sequence[dict[str, Any]]) -> bool:
    """A record cannot tell a missing key from a null, so its objects must have the same keys."""
    keys = objects[0].keys()
    return len(keys) <= _MAX_KEYS and all(each.keys() == keys for each in objects)


def _infer(name: str, given: Sequence[Any], depth: int, others: InferOthers | None) -> InferredType:
    values = [value for value in given if value is not None]
    types, nullable = set(map(type, values)), len(values) < len(given)
    if others and not types <= _JSON_TYPES:
        return others(name, values).replace(nullable=nullable)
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
        kind, details = "list", {"children": (_infer(name, elements, depth + 1, others),)}
    elif types == {dict} and depth < MAX_DEPTH - 1 and _are_records(values):
        children = _infer_fields(values, depth + 1, others)
        kind, details = "record", {"children": tuple(children.values())}
    return InferredType(name, kind, nullable=nullable, **details)
