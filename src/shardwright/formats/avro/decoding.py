"""Decodes Avro records to Arrow, in C where it can and otherwise with fastavro.

Both decode a simpler schema than the file's, with the same encoding. In it an enum is its number, a
map is an array of entries, text is bytes, and no type is logical.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import fastavro
import numpy as np
import pyarrow as pa
from fastavro import _read_py

from shardwright.formats.avro import arrays
from shardwright.formats.avro.container import decode_records
from shardwright.formats.avro.native import Program, compile_program
from shardwright.formats.avro.types import Type
from shardwright.formats.base import DamageError
from shardwright.formats.serialized import Serialized

_PLAIN = {"int": "long", "enum": "long", "string": "bytes"}
_MAX_EMPTY_RECORDS = 1 << 20


class Encoded(NamedTuple):
    """The records of one block. `first` is the number of its first record in the file."""

    first: int
    records: int
    data: bytes


class UndecodableError(Exception):
    """Its message starts with the number of the record or records."""


class Decoder:
    """Decodes the part `stored` of each record, with `arrays.DECODED_LEAVES`."""

    def __init__(self, writer: Type, stored: Type) -> None:
        self.general = _Fastavro(writer, stored)
        program = compile_program(writer, stored)
        self.native = program and _Native(program)

    def decode(self, blocks: Sequence[Encoded]) -> pa.Array:
        records = self.native.decode(blocks) if self.native else None
        # Only fastavro can say which record is damaged.
        return self.general.decode(blocks) if records is None else records


def to_arrow(program: Program, records: Serialized) -> pa.Array | None:
    """Returns the wanted part of the records, or None if one is damaged."""
    outputs = program.outputs(records)
    return outputs and _Assembler(program, outputs).array(program.writer, 0, len(records.spans))


class _Assembler(NamedTuple):
    """Wraps the outputs of each node in an Arrow array, without copying them."""

    program: Program
    outputs: list[bytes]

    def array(self, of: Type, node: int, count: int, validity: pa.Buffer | None = None) -> pa.Array:
        data, ends = map(pa.py_buffer, self.outputs[2 * node : 2 * node + 2])
        if of.kind == "union":
            return self._union(of, node, np.frombuffer(data, np.int64))
        if of.kind == "record":
            members = zip(of.members, self.program.children(node), strict=True)
            wanted = [(member, at) for member, at in members if self.program.is_wanted(at)]
            children = {member.name: self.array(member.type, at, count) for member, at in wanted}
            return _structs(children, count, validity)
        if of.children:
            items = self.array(of.items, node + 1, np.frombuffer(ends, np.int64)[-1])
            lists = pa.large_list(items.type)
            return pa.Array.from_buffers(lists, count, [validity, ends], children=[items])
        leaf = arrays.DECODED_LEAVES[of.kind]
        if of.kind == "boolean":
            data = _bits(np.frombuffer(data, np.uint8))
        buffers = [validity, ends, data] if leaf == arrays.TEXT else [validity, data]
        return pa.Array.from_buffers(leaf, count, buffers)

    def _union(self, of: Type, node: int, taken: np.ndarray) -> pa.Array:
        """`taken` has the number of each value's branch."""
        branches = enumerate(zip(of.children, self.program.children(node), strict=True))
        options = {
            number: self.array(branch, at, len(taken), _bits(taken == number))
            for number, (branch, at) in branches
            if branch.kind != "null"
        }
        if len(options) < 2:
            return next(iter(options.values())) if options else pa.nulls(len(taken))
        children = {str(number): each for number, each in enumerate(options.values())}
        return _structs(children, len(taken), _bits(np.isin(taken, list(options))))


def _bits(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _structs(children: dict[str, pa.Array], count: int, validity: pa.Buffer | None) -> pa.Array:
    of = pa.struct([(name, each.type) for name, each in children.items()])
    return pa.Array.from_buffers(of, count, [validity], children=list(children.values()))


class _Native(NamedTuple):
    program: Program

    def decode(self, blocks: Sequence[Encoded]) -> pa.Array | None:
        """Returns None if the blocks are damaged."""
        records = self.program.split([(block.records, block.data) for block in blocks])
        return to_arrow(self.program, records) if records else None


class _Fastavro:
    def __init__(self, writer: Type, stored: Type) -> None:
        self._names: dict[Type, str] = {}
        self._unfinished: set[Type] = set()
        self._read: Callable[..., Any] = fastavro.schemaless_reader
        self._numbers = itertools.count()
        # It is wrapped in a record, so that fastavro parses it only once whatever its type.
        self._schema = fastavro.parse_schema(self._box("record", self._plain(writer)))
        self._type = arrays.arrow_type(stored, arrays.DECODED_LEAVES)

    def decode(self, blocks: Sequence[Encoded]) -> pa.Array:
        return pa.concat_arrays([pa.array(self._rows(block), self._type) for block in blocks])

    def _rows(self, block: Encoded) -> list[Any]:
        span = f"records {block.first} to {block.first + max(block.records - 1, 0)}"
        if block.records > max(len(block.data), _MAX_EMPTY_RECORDS):
            raise UndecodableError(f"{span}: a block is too small for the records that it claims")
        rows: list[Any] = []
        try:
            rows.extend(decode_records(block.records, block.data, self._read, self._schema))
        except (DamageError, RecursionError) as error:
            where = f"record {block.first + len(rows)}" if len(rows) < block.records else span
            problem = error if isinstance(error, DamageError) else "it nests too deep"
            raise UndecodableError(f"{where}: {problem}") from error
        return [row["record"] for row in rows]

    def _box(self, name: str, schema: Any) -> dict[str, Any]:
        fields = [{"name": name, "type": schema}]
        return {"type": "record", "name": f"T{next(self._numbers)}", "fields": fields}

    def _plain(self, of: Type) -> Any:
        if of in self._unfinished:
            # On deep data the compiled reader overflows the stack, where this one raises.
            self._read = _read_py.schemaless_reader
        if of in self._names:
            return self._names[of]
        if of.kind in ("record", "fixed"):
            name = self._names[of] = f"T{next(self._numbers)}"
            if of.kind == "fixed":
                return {"type": "fixed", "name": name, "size": of.size}
            self._unfinished.add(of)
            fields = [{"name": each.name, "type": self._plain(each.type)} for each in of.members]
            self._unfinished.remove(of)
            return {"type": "record", "name": name, "fields": fields}
        if of.kind in ("array", "map"):
            return {"type": "array", "items": self._plain(of.items)}
        if of.kind != "union":
            return _PLAIN.get(of.kind, of.kind)
        if len(of.options) < 2:
            return list(map(self._plain, of.children))
        # The box's one field tells which option a value took.
        numbers = map(str, itertools.count())
        return [
            "null" if branch.kind == "null" else self._box(next(numbers), self._plain(branch))
            for branch in of.children
        ]
