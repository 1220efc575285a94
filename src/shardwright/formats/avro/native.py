"""Compiles an Avro type to the nodes that formats/native/avro.h interprets."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.formats.avro.types import Type
from shardwright.formats.serialized import Serialized, fast_path

_KINDS = (
    *("null", "boolean", "long", "float", "double", "bytes", "string", "fixed"),
    *("record", "array", "map", "union"),
)
_SAME_ENCODING = {"int": "long", "enum": "long"}
_SIZES = {"boolean": 1, "float": 4, "double": 8}
# Each use of a named type is expanded, so the result can be very large, or endless.
_MAX_NODES = 100_000
_MAX_DEPTH = 64


class _UnsupportedError(Exception):
    pass


class _Node(NamedTuple):
    kind: int
    is_wanted: bool
    size: int  # The bytes of each value, if they are fixed.
    extent: int  # The number of nodes in its subtree.
    name: str  # The field of a record that it is.


class Program:
    """Decodes the part `wanted` of values of the type `writer`, and skips the rest.

    Each type in `writer` is a node. They are numbered depth first, from 0.
    """

    def __init__(self, writer: Type, wanted: Type) -> None:
        self.writer = writer
        self._nodes: list[_Node] = []
        self._add(writer, wanted, "", 0)
        self._names = tuple(node.name for node in self._nodes)
        self._packed = np.array([node[:-1] for node in self._nodes], np.int32).tobytes()

    def is_wanted(self, node: int) -> bool:
        return self._nodes[node].is_wanted

    def children(self, node: int) -> Iterator[int]:
        child = node + 1
        while child < node + self._nodes[node].extent:
            yield child
            child += self._nodes[child].extent

    def split(self, blocks: Sequence[tuple[int, bytes]]) -> Serialized | None:
        """Locates the records of decompressed blocks, each of which comes after their count."""
        bounds = []
        for count, data in blocks:
            if count > len(data) or not (found := fast_path.avro_bounds(self._packed, data, count)):
                return None
            bounds += found
        return Serialized.of([data for _, data in blocks], bounds)

    def split_blocks(self, data: bytes, blocks: np.ndarray) -> Serialized | None:
        """Checks consecutive uncompressed blocks against an index, and locates their records."""
        found = fast_path.avro_block_bounds(self._packed, data, np.ascontiguousarray(blocks))
        return Serialized.of([data], found) if found else None

    def outputs(self, records: Serialized) -> list[bytes] | None:
        """Returns two buffers for each node, from which `decoding.to_arrow` makes columns."""
        return fast_path.avro_columns(self._packed, *records)

    def objects(self, count: int, data: bytes, start: int, stop: int) -> list[Any] | None:
        """Returns some of a block's `count` records, as fastavro would without logical types."""
        return fast_path.avro_objects(self._packed, self._names, data, count, start, stop)

    def _add(self, of: Type, wanted: Type | None, name: str, depth: int) -> None:
        first = len(self._nodes)
        # A value of no bytes would let a few bytes claim any number of values.
        is_empty = of.kind in ("null", "record", "fixed") and not (of.members or of.size)
        if first > _MAX_NODES or depth > _MAX_DEPTH or is_empty:
            raise _UnsupportedError
        kind = _KINDS.index(_SAME_ENCODING.get(of.kind, of.kind))
        self._nodes.append(_Node(kind, wanted is not None, _SIZES.get(of.kind, of.size), 1, name))
        members = {each.name: each.type for each in wanted.members} if wanted else {}
        for member in of.members:
            self._add(member.type, members.get(member.name), member.name, depth + 1)
        inner = iter((wanted.options if of.kind == "union" else wanted.children) if wanted else ())
        for child in of.children:
            if (of.kind, child.kind) == ("union", "null"):
                self._nodes.append(_Node(_KINDS.index("null"), False, 0, 1, ""))
            else:
                self._add(child, next(inner, None), "", depth + 1)
        self._nodes[first] = self._nodes[first]._replace(extent=len(self._nodes) - first)


def compile_program(writer: Type, wanted: Type) -> Program | None:
    """Returns None without the C extension, or if a type is recursive or takes no bytes."""
    try:
        return Program(writer, wanted) if fast_path else None
    except _UnsupportedError:
        return None
