"""Hands Arrow columns to the C extension that serializes them a row at a time.

The extension is optional. Without it, callers encode rows in Python, with equal results.
"""

import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.schema import batches
from shardwright.schema.field import Field
from shardwright.util import extensions

if TYPE_CHECKING:
    import shardwright.formats._row_writers as native
else:
    native = extensions.load("shardwright.formats._row_writers")

Encoding = Literal[
    "avro",
    "example",
    "frame",
    "index",
    "fingerprint",
    "characters",
    "hash",
    "checksum",
    "split_hash",
]


class Kind(enum.IntEnum):
    BOOL, INT, UINT, FLOAT, DOUBLE, BYTES, LIST, RECORD, TUPLE = range(9)


_NUMBERS = {
    pa.int64(): Kind.INT,
    pa.uint64(): Kind.UINT,
    pa.float32(): Kind.FLOAT,
    pa.float64(): Kind.DOUBLE,
}


class Node(NamedTuple):
    """A column, or a part of a nested one.

    Attributes:
      name: its key in a record or an Example.
      nulls: a byte for each row, if the column is nullable.
      offsets: where each row starts in `values`, or in the child of a list, as int64.
    """

    kind: Kind
    name: str | bytes | None = None
    nulls: Any = None
    offsets: Any = None
    values: Any = None
    children: tuple["Node", ...] = ()


def can_write(fields: Sequence[Field]) -> bool:
    return native is not None and batches.can_hold(fields)


def write(encoding: Encoding, node: Node, rows: int) -> pa.LargeBinaryArray:
    """Returns the bytes of each row."""
    offsets, data = getattr(native, encoding)(node, rows, pa.allocate_buffer)
    used = data[: np.frombuffer(offsets, np.int64)[rows]]  # Pickle would copy the unused rest too.
    return pa.Array.from_buffers(pa.large_binary(), rows, [None, offsets, used], 0)


def numbers(encoding: Encoding, node: Node, rows: int) -> np.ndarray:
    """Returns the uint64 that the encoding makes of each row."""
    return np.frombuffer(content(write(encoding, node, rows)), np.uint64).copy()


def lines(columns: Sequence[np.ndarray]) -> memoryview:
    """Returns the lines of an index, with a number from each of the 64-bit columns."""
    children = tuple(Node(Kind.INT, values=np.ascontiguousarray(each)) for each in columns)
    return content(write("index", Node(Kind.TUPLE, children=children), len(columns[0])))


def content(records: pa.LargeBinaryArray) -> memoryview:
    """Returns the bytes of all the records, without a copy."""
    offsets = batches.offsets(records)
    return memoryview(records.buffers()[2] or b"").cast("B")[offsets[0] : offsets[-1]].toreadonly()


def count_characters(texts: pa.Array) -> np.ndarray:
    """Returns what `utf8_length` would, several times sooner for long texts."""
    if not (native and texts.type == pa.large_string()):
        return pc.utf8_length(texts).to_numpy()
    return numbers("characters", leaf(texts), len(texts)).view(np.int64)


def column(field: Field, values: pa.Array, change: Any) -> Node:
    """Returns the node of a column. `change(field, values)` gives a leaf's values or its node."""
    if field.kind == "record":
        found = record(field.children, [values.field(c.name) for c in field.children], change)
    elif field.kind == "list":
        element = column(field.element, values.values, change)
        found = Node(Kind.LIST, offsets=batches.offsets(values), children=(element,))
    else:
        changed = change(field, values)
        found = changed if isinstance(changed, Node) else leaf(changed)
    return found._replace(nulls=_as_bytes(values.is_null())) if field.nullable else found


def record(fields: Sequence[Field], columns: Sequence[pa.Array], change: Any) -> Node:
    pairs = zip(fields, columns, strict=True)
    children = (column(field, values, change)._replace(name=field.name) for field, values in pairs)
    return Node(Kind.RECORD, children=tuple(children))


def leaf(values: pa.Array) -> Node:
    """Returns the node of an array that is not nested. It ignores nulls."""
    if values.type == pa.bool_():
        return Node(Kind.BOOL, values=_as_bytes(values))
    data = values.buffers()[-1] or b""
    if values.type in _NUMBERS:
        return Node(_NUMBERS[values.type], values=data[values.offset * values.type.byte_width :])
    return Node(Kind.BYTES, offsets=batches.offsets(values), values=data)


def narrowed(field: Field, values: pa.Array) -> pa.Array:
    """A batch may hold a float32 feature as float64, and a shard does not."""
    return values.cast(pa.float32()) if field.kind == "float" else values


def widened(numbers: pa.Array) -> pa.Array:
    """Returns the numbers of tensors in a type that `leaf` takes."""
    if pa.types.is_integer(numbers.type):
        return numbers.cast(pa.int64())
    return numbers.cast(pa.float32()) if numbers.type == pa.float16() else numbers


def _as_bytes(flags: pa.BooleanArray) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(flags.buffers()[1] or b"", np.uint8), bitorder="little")
    return bits[flags.offset :]
