"""Decodes Avro records to Arrow, with polars where it can and otherwise with fastavro.

Neither gets the file's own schema, but a simpler one with the same encoding. In it an enum is its
number, a map is an array of entries, text is bytes, and no type is logical. So polars accepts more
schemas, and neither library converts values in its own way.
"""

import io
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import fastavro
import polars as pl
import pyarrow as pa
from fastavro import _read_py

from shardwright.formats.avro import arrays
from shardwright.formats.avro.container import MAGIC, SYNC_SIZE, decode_records, encode_long
from shardwright.formats.avro.types import Type
from shardwright.formats.base import DamageError

_PLAIN = {"int": "long", "enum": "long", "string": "bytes"}
# polars has no named types, so each use is expanded, and the result can be very large.
_MAX_TYPES = 100_000
_MAX_DEPTH = 64
_MAX_FIXED_SIZE = 1 << 20
_MAX_EMPTY_RECORDS = 1 << 20
_ODD_BYTES = bytes.fromhex("9d5ce143b7a62f4e")
_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)


class Encoded(NamedTuple):
    """The records of one block. `first` is the number of its first record in the file."""

    first: int
    records: int
    data: bytes


class UndecodableError(Exception):
    """Its message starts with the number of the record or records."""


class _NotForPolarsError(Exception):
    pass


class Decoder:
    """Decodes at least the part `stored` of each record, with `arrays.DECODED_LEAVES`."""

    def __init__(self, writer: Type, stored: Type) -> None:
        self.general = _Fastavro(writer, stored)
        self.native: _Polars | None
        try:
            self.native = _Polars(writer, stored)
        except _NotForPolarsError:
            self.native = None

    def decode(self, blocks: Sequence[Encoded]) -> pa.Array:
        records = self.native.decode(blocks) if self.native else None
        # polars cannot say which record is damaged, and fastavro can.
        return self.general.decode(blocks) if records is None else records


class _Polars:
    """polars ignores leftover bytes, so a sentinel record is appended to the data.

    If the sentinel is decoded last, the other records used exactly their own bytes.
    """

    def __init__(self, writer: Type, stored: Type) -> None:
        if writer.kind != "record":
            raise _NotForPolarsError
        self._numbers = itertools.count()
        schema = json.dumps(self._schema(writer, 0)).encode()
        entry = b"".join(encode_long(len(text)) + text for text in (b"avro.schema", schema))
        self._header = MAGIC + encode_long(1) + entry + encode_long(0) + bytes(SYNC_SIZE)
        self._sentinel = _sentinel(writer)
        wanted = {member.name for member in stored.members}
        distinctive = [each.name for each in writer.members if _is_distinctive(each.type)]
        if not distinctive:
            raise _NotForPolarsError
        self._sentinel_column = ([name for name in distinctive if name in wanted] or distinctive)[
            -1
        ]
        wanted.add(self._sentinel_column)
        names = [member.name for member in writer.members]
        self._columns = [number for number, name in enumerate(names) if name in wanted]
        self._expected = self._read([])[self._sentinel_column].chunk(0)

    def decode(self, blocks: Sequence[Encoded]) -> pa.Array | None:
        """Returns None if the blocks are damaged."""
        if any(block.records > len(block.data) for block in blocks):
            return None  # polars would allocate for the claimed count.
        try:
            table = self._read(blocks)
        except _POLARS_ERRORS:
            return None
        records = table.combine_chunks().to_batches()[0].to_struct_array()
        if not arrays.child(records[-1:], self._sentinel_column).equals(self._expected):
            return None
        return records[:-1]

    def _read(self, blocks: Sequence[Encoded]) -> pa.Table:
        parts = [*(block.data for block in blocks), self._sentinel]
        count = sum(block.records for block in blocks) + 1
        start = self._header + encode_long(count) + encode_long(sum(map(len, parts)))
        file = io.BytesIO(b"".join((start, *parts, bytes(SYNC_SIZE))))
        return pl.read_avro(file, columns=self._columns).to_arrow()

    def _schema(self, of: Type, depth: int) -> Any:
        number = next(self._numbers)
        if number > _MAX_TYPES or depth > _MAX_DEPTH:
            raise _NotForPolarsError
        if of.kind == "record" and of.members:
            fields = [{"name": m.name, "type": self._schema(m.type, depth + 1)} for m in of.members]
            return {"type": "record", "name": f"T{number}", "fields": fields}
        if of.kind in ("array", "map"):
            return {"type": "array", "items": self._schema(of.items, depth + 1)}
        if of.kind == "union" and (len(of.children), len(of.options)) == (2, 1):
            inner = self._schema(of.options[0], depth + 1)
            return ["null", inner] if of.children[0].kind == "null" else [inner, "null"]
        if of.kind == "fixed" and 0 < of.size <= _MAX_FIXED_SIZE:
            return {"type": "fixed", "name": f"T{number}", "size": of.size}
        if of.kind in ("record", "union", "fixed", "null"):
            raise _NotForPolarsError
        return _PLAIN.get(of.kind, of.kind)


def _sentinel(of: Type) -> bytes:
    """Returns the encoding of a value that real data is unlikely to hold."""
    if of.kind == "record":
        return b"".join(_sentinel(member.type) for member in of.members)
    if of.kind in ("array", "map"):
        return encode_long(1) + _sentinel(of.items) + encode_long(0)
    if of.kind == "union":
        return encode_long(of.children.index(of.options[0])) + _sentinel(of.options[0])
    if of.kind in ("int", "long", "enum"):
        return encode_long(int.from_bytes(_ODD_BYTES, "little"))
    if of.kind in ("bytes", "string"):
        return encode_long(len(_ODD_BYTES)) + _ODD_BYTES
    size = {"float": 4, "double": 8, "fixed": of.size}.get(of.kind)
    return _ODD_BYTES.ljust(size)[:size] if size else b"\x01"


def _is_distinctive(of: Type) -> bool:
    """Returns whether the type has so many values that the sentinel will not occur by chance."""
    inner = [*(member.type for member in of.members), *of.children]
    if inner:
        return any(map(_is_distinctive, inner))
    return of.size >= 4 if of.kind == "fixed" else of.kind not in ("null", "boolean")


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
