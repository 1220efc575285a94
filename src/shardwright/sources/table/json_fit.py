"""A shortcut, in C, for a block of JSON Lines that adds nothing to the known types.

Each line of the block, which is valid UTF-8, must be strict JSON and an object within those types.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from shardwright.schema import batches
from shardwright.schema.inference import InferredType
from shardwright.sources.table import text_file

# The numbers of json_lines.h. For any other kind, only a null fits.
_KINDS = {"bool": 1, "int": 2, "double": 3, "text": 4, "list": 5, "record": 6, "json": 7}
# Rows that each have a few of many keys would take far more memory as columns.
MAX_VALUES_PER_BYTE = 4


class Column(NamedTuple):
    name: bytes
    kind: int
    is_nullable: bool
    is_large: bool
    children: tuple["Column", ...]


def count_rows(data: bytes, known: Mapping[str, InferredType]) -> int:
    """Returns 0 unless the block fits. It makes no value."""
    native, limit = text_file.native, MAX_VALUES_PER_BYTE * len(data)
    return int(native.count_objects(data, _column(_row(known)), limit)) if native else 0


def split(data: bytes, known: Mapping[str, InferredType]) -> pa.RecordBatch | None:
    """Returns the columns, or None unless the block fits. Arrow must be able to hold the types.

    A value of the kind `json` is its stored text, as binary, which no other value of JSON is.
    """
    native, row, limit = text_file.native, _row(known), MAX_VALUES_PER_BYTE * len(data)
    parts = native and native.split_objects(data, _column(row), limit, pa.allocate_buffer)
    return pa.RecordBatch.from_struct_array(_array(row, iter(parts))) if parts else None


def _row(known: Mapping[str, InferredType]) -> InferredType:
    return InferredType("", "record", children=tuple(known.values()))


def _column(known: Any) -> Column:
    name, children = known.name.encode(errors="surrogatepass"), map(_column, known.children)
    return Column(name, _KINDS.get(known.kind, 0), known.nullable, known.large, tuple(children))


def _array(known: Any, parts: Iterator[Any]) -> pa.Array:
    length, valid, offsets, data = next(parts)
    children = [_array(child, parts) for child in known.children]
    if known.kind == "null":
        return pa.nulls(length)
    if known.kind == "record":
        of = pa.struct([(k.name, c.type) for k, c in zip(known.children, children, strict=True)])
        return pa.Array.from_buffers(of, length, [valid], children=children)
    if known.kind == "list":
        of = pa.large_list(children[0].type)
        return pa.Array.from_buffers(of, length, [valid, offsets], children=children)
    if known.kind == "json":
        return pa.Array.from_buffers(pa.large_binary(), length, [valid, offsets, data])
    texts = pa.Array.from_buffers(pa.large_string(), length, [valid, offsets, data])
    return texts if known.kind == "text" else texts.cast(batches.stored_type(known))
