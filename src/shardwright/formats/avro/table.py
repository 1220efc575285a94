"""Reads an external Avro file as a table. A row block is a run of Avro blocks, with the header."""

import collections
import contextlib
import dataclasses
import decimal
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import fastavro
import numpy as np

from shardwright.errors import BadInputError, BuildError
from shardwright.formats import Block, DamageError
from shardwright.formats.avro import container, empty_values, native, types
from shardwright.formats.serialized import ColumnDecoder, Serialized
from shardwright.formats.table import BLOCK_SIZE, FileScan, RowBlock
from shardwright.schema.encoding import make_value_encoder
from shardwright.schema.field import MAX_DEPTH, Example, Field, walk
from shardwright.schema.inference import InferredType, widen
from shardwright.storage import OpenFile
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

_MAX_BATCH_ROWS = 4096
_PRIMITIVES: dict[str, dict[str, Any]] = {
    **{kind: {"kind": kind} for kind in ("null", "bytes", "float", "double")},
    "boolean": {"kind": "bool"},
    "string": {"kind": "text"},
    "enum": {"kind": "text"},
    "fixed": {"kind": "bytes"},
    "int": {"kind": "int", "dtype": "int32"},
    "long": {"kind": "int", "large": True},
}
_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}
# The keys are a logical type and its underlying type. These are read as integers.
_TEMPORAL: dict[tuple[Any, Any], dict[str, Any]] = {
    ("date", "int"): {"kind": "date"},
    ("time-millis", "int"): {"kind": "time", "unit": "ms"},
    ("time-micros", "long"): {"kind": "time", "unit": "us"},
    **{
        (f"{local}timestamp-{name}", "long"): {"kind": "timestamp", "unit": unit, "zone": zone}
        for name, unit in _UNITS.items()
        for local, zone in (("", "UTC"), ("local-", None))
    },
}
_CONVERTED = {("decimal", "bytes"), ("decimal", "fixed"), ("uuid", "string")}
_IN_JSON = ("null", "bool", "int", "float", "double", "text", "list", "map", "record", "json")


def scan(root: str, where: FileRange) -> FileScan:
    """Reads only the framing, since the schema gives the types."""
    file = InputFile(root, where)
    reject_placeholder_file(file.head(256), "Avro")
    file.verify()
    opened = file.random_access()
    with _as_bad_input(""):
        header = container.read_header(opened)
        fastavro.parse_schema(_for_reading(header.schema))
        row: Any = _infer("value", types.parse_type(header.schema), ())
        is_record = row.kind == "record" and not row.nullable
        columns = {column.name: column for column in row.children} if is_record else {"value": row}
        blocks = [block for block, _ in container.blocks(opened, header, skip=True)]
        found = FileScan("avro", columns=columns, index=(header, is_record, np.array(blocks)))
        first = 0
        for _, group in itertools.groupby(blocks, lambda block: block.offset // BLOCK_SIZE):
            run = list(group)
            count, size = sum(block.examples for block in run), sum(block.size for block in run)
            parts = where.part(run[0].offset, size), where.part(0, header.size)
            if header.codec != "null":  # The first block gives an estimate of the ratio.
                sample = opened.read(run[0].offset, run[0].size)
                size = (
                    size * len(container.decompress_block(sample, header.codec)[1]) // len(sample)
                )
            meta = [first, is_record, [block.size for block in run]]
            found.blocks += [RowBlock(parts, meta, count, size)] if count else []
            first += count
    return found


def read_rows(files: Sequence[InputFile], meta: Any, skip: int) -> Iterator[tuple[int, list[Any]]]:
    """Yields runs of a row block's records, each with its first number. It skips `skip` records."""
    number, is_record, sizes = meta
    first, held, held_size = number + skip, list[Any](), 0
    header = container.read_header(files[1].random_access())
    decoder, data = _Decoder(header, is_record), files[0].read()
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        count = container.decode_long(data, start)[0]
        number += count
        if number <= first:
            continue
        try:
            with _as_bad_input(f" in records {number - count} to {number - 1}"):
                records, size = decoder.decode(data[start:stop])
        except BadInputError:
            yield from [(first, held)] if held else []  # The rows before any damage are valid.
            raise
        for record in itertools.islice(records, max(0, first - number + count), None):
            held.append(record)
            held_size += size // count
            if held_size > BLOCK_SIZE or len(held) == _MAX_BATCH_ROWS:
                yield first, held
                first, held, held_size = first + len(held), [], 0
    yield from [(first, held)] if held else []


class Parser:
    """Lets a ShardReader read a file, given the `FileScan.index` of its scan.

    `is_typical` says that all files have this one's schema, so that one decoder in C reads them.
    """

    def __init__(
        self, index: Any, constants: Mapping[str, Any], is_typical: bool, wanted: Sequence[Field]
    ) -> None:
        header, is_record, self._blocks = index
        self._decoder = _Decoder(header, is_record)
        self._codec, self._constants = header.codec, constants
        self._encoders = [(field.name, make_value_encoder(field)) for field in wanted]
        self._row = Field("", "record", children=tuple(wanted))
        self._is_nested = any(part.kind == "record" for part in walk(wanted))
        whole = types.parse_type(header.schema)
        part = _plain_part(whole, self._row) if is_typical and is_record else None
        self._program = part and native.compile_program(whole, part)

    def locate(self, shard: OpenFile, index_bytes: bytes | None) -> np.ndarray:
        return self._blocks

    def parse(self, data: bytes, block: Block) -> list[Example]:
        return self._examples(self._decoder.decode(data)[0])

    def parse_range(self, data: bytes, block: Block, start: int, stop: int) -> list[Example] | None:
        # Nothing else shows damage in these files, so the whole block must be well formed.
        records = self.split(data, np.array([block]))
        if not (self._program and records and len(records.spans) == block.examples):
            return None
        found = self._program.objects(block.examples, records.buffers[0], start, stop)
        return self._examples(found) if found else None

    def column_decoder(self) -> ColumnDecoder | None:
        if not self._program:
            return None
        # Late: only batches need pyarrow.
        from shardwright.formats.avro.column_decoder import AvroColumnDecoder

        return AvroColumnDecoder(self._program, self._row.children)

    def split(self, data: bytes, blocks: np.ndarray) -> Serialized | None:
        if not self._program:
            return None
        first = int(blocks[0, 0])
        parts = [data[at - first : at - first + size] for at, size, *_ in blocks.tolist()]
        try:
            encoded = [container.decompress_block(part, self._codec) for part in parts]
        except DamageError:  # `parse` names the fault.
            return None
        return self._program.split(encoded)

    def _examples(self, found: Iterable[Any]) -> list[Example]:
        if self._constants:
            found = (row | self._constants for row in found)
        if self._is_nested:
            found = (_wanted_part(self._row, row) for row in found)
        try:
            return [
                {name: encode(row.get(name)) for name, encode in self._encoders} for row in found
            ]
        except TypeError as error:  # Here the data is at fault, and not any code.
            raise BadInputError(str(error)) from error


def _plain_part(of: types.Type, field: Field) -> types.Type | None:
    """Returns the part of a type that `field` wants, unless one of its values must be converted."""
    if len(of.options) != 1 or (of.logical, of.kind) in _CONVERTED or of.kind in ("enum", "fixed"):
        return None
    if of.kind == "record":
        namesakes = {child.name: child for child in field.children}
        members = [each for each in of.members if each.name in namesakes]
        parts = [_plain_part(each.type, namesakes[each.name]) for each in members]
        if [each.name for each in members] != list(namesakes) or not all(parts):
            return None
        pairs = zip(members, filter(None, parts), strict=True)
        narrowed = tuple(dataclasses.replace(each, type=part) for each, part in pairs)
        return dataclasses.replace(of, members=narrowed)
    if not of.children:
        return of
    if of.kind == "union":
        inner = _plain_part(of.options[0], field)
    elif of.kind == "map":
        entry = Field("key", "text"), field.element.replace(name="value")
        inner = _plain_part(of.items, Field("", "record", children=entry))
    else:
        inner = _plain_part(of.items, field.element)
    return inner and dataclasses.replace(of, children=(inner,))


def _wanted_part(field: Field, value: Any) -> Any:
    """Drops the members of records that the field lacks, since only some may be selected."""
    if field.kind == "record" and isinstance(value, dict):
        return {each.name: _wanted_part(each, value.get(each.name)) for each in field.children}
    if field.kind == "list" and isinstance(value, list):
        return [_wanted_part(field.element, each) for each in value]
    return value


class _Decoder:
    def __init__(self, header: container.Header, is_record: bool) -> None:
        self._codec, self._is_record = header.codec, is_record
        self._schema = fastavro.parse_schema(_for_reading(header.schema))
        self._type = types.parse_type(header.schema)
        self._is_unbounded = empty_values.can_repeat(self._type)

    def decode(self, data: bytes) -> tuple[Iterable[Any], int]:
        """Returns a block's records and their size, once it has checked them all."""
        count, encoded = container.decompress_block(data, self._codec)
        if self._is_unbounded:
            empty_values.check(self._type, count, encoded)

        def decode() -> Iterator[Any]:
            read = fastavro.schemaless_reader
            records = container.decode_records(count, encoded, read, self._schema)
            return records if self._is_record else ({"value": record} for record in records)

        if max(len(encoded), count) <= 2 * BLOCK_SIZE:
            return list(decode()), len(encoded)
        collections.deque(decode(), maxlen=0)  # To save memory, a large block is read twice.
        return decode(), len(encoded)


@contextlib.contextmanager
def _as_bad_input(location: str) -> Iterator[None]:
    try:
        yield
    except (DamageError, fastavro.schema.SchemaParseException, *container.DECODING_ERRORS) as error:
        raise BadInputError(f"truncated or corrupt Avro{location}: {error}") from error


def _for_reading(schema: Any) -> Any:
    """Returns the schema with only the logical types that fastavro converts exactly."""
    if isinstance(schema, list):
        return list(map(_for_reading, schema))
    if not isinstance(schema, dict):
        return schema
    is_kept = (schema.get("logicalType"), str(schema.get("type"))) in _CONVERTED
    if is_kept and schema["type"] == "bytes":  # fastavro would round a value that has more digits.
        schema = {**schema, "precision": decimal.MAX_PREC}
    return {
        key: _for_reading(value) if key in ("type", "items", "values", "fields") else value
        for key, value in schema.items()
        if key != "default" and (is_kept or key != "logicalType")
    }


def _infer(name: str, of: types.Type, parents: tuple[types.Type, ...]) -> InferredType:
    if len(parents) >= MAX_DEPTH:
        raise BuildError(f"the field {name!r} is nested over {MAX_DEPTH} deep")
    if of in parents:
        raise BuildError(f"the field {name!r} has a recursive type, which cannot be stored")
    if of.kind == "union":
        return _union(name, [_infer(name, branch, parents) for branch in of.children])
    if of.kind == "record":
        children = tuple(_infer(each.name, each.type, (*parents, of)) for each in of.members)
        return InferredType(name, "record", children=children)
    if of.kind in ("array", "map"):
        kind, inner = (
            ("list", of.items) if of.kind == "array" else ("map", of.items.members[1].type)
        )
        return InferredType(name, kind, children=(_infer(name, inner, (*parents, of)),))
    if (of.logical, of.kind) in _CONVERTED:
        return InferredType(name, of.logical)
    details = _TEMPORAL.get((of.logical, of.kind), _PRIMITIVES[of.kind])
    return InferredType(name, **details, nullable=of.kind == "null")


def _union(name: str, branches: Sequence[InferredType]) -> InferredType:
    """Widens numbers if that is exact. Any other mixture becomes JSON, if JSON can hold it."""
    nullable = any(branch.nullable for branch in branches)
    present = [branch for branch in branches if branch.kind != "null"]
    if len(present) <= 1:
        return (present or branches)[0].replace(nullable=nullable)
    if len(present) == 2 and not any(branch.children for branch in present):
        both = widen(present[0], present[1], "json")
        if both.kind in ("int", "double", "text", "bytes"):
            return both.replace(nullable=nullable)
    if all(part.kind in _IN_JSON for part in walk(present)):
        return InferredType(name, "json", nullable=nullable)
    kinds = ", ".join(branch.kind for branch in present)
    raise BuildError(f"the field {name!r} is a union of {kinds}, which cannot be stored exactly")
