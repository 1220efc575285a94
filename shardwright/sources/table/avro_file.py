"""Avro container files from anywhere. A block is some of the file's blocks, with its header."""

import collections
import contextlib
import decimal
import io
import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import fastavro

from shardwright.errors import BadInputError, BuildError
from shardwright.formats import Block, DamageError
from shardwright.formats.avro import container
from shardwright.schema.field import MAX_DEPTH, walk
from shardwright.schema.inference import InferredType, changed, inferred_type, widen
from shardwright.sources.table.base import BLOCK_SIZE, FileScan, NumberedRow, RowBlock
from shardwright.sources.table.options import TableOptions
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

UNIT = "record"
ANY = None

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
# By logical type and the type under it. These are read as their whole numbers.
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
_DECODING_ERRORS = (ValueError, LookupError, EOFError, ArithmeticError, struct.error, TypeError)


def scan(root: str, where: FileRange, options: TableOptions) -> FileScan:
    """The schema gives the types, so only the framing is read."""
    file = InputFile(root, where)
    reject_placeholder_file(file.head(256), "Avro")
    file.verify()
    opened = file.random_access()
    with _blaming_the_file(""):
        header = container.read_header(opened)
        fastavro.parse_schema(_for_reading(header.schema))
        whole: Any = _Types().guess("value", header.schema, "", ())
    is_record = whole.kind == "record" and not whole.nullable
    found = FileScan(
        {column.name: column for column in whole.children} if is_record else {"value": whole}
    )
    first = 0
    with _blaming_the_file(""):
        for run in _runs(container.blocks(opened, header)):
            count, size = sum(block.examples for block in run), sum(block.size for block in run)
            parts = where.part(run[0].offset, size), where.part(0, header.size)
            meta = [first, is_record, [block.size for block in run]]
            unpacked = size if header.codec == "null" else _unpacked_size(opened, header, run)
            found.blocks += [RowBlock(parts, meta, count, unpacked)] if count else []
            first += count
    return found


def rows(files: Sequence[InputFile], meta: Any, skip: int) -> Iterator[NumberedRow]:
    number, is_record, sizes = meta
    wanted = number + skip
    header = container.read_header(files[1].random_access())
    schema = fastavro.parse_schema(_for_reading(header.schema))
    data = files[0].read()
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        count = container.decode_long(data, start)[0]
        if number + count > wanted:
            with _blaming_the_file(f" in records {number} to {number + count - 1}"):
                encoded = container.records_of(data[start:stop], header)[1]
                records = _checked_records(encoded, schema, count)
            numbered = enumerate(records if is_record else ({"value": r} for r in records), number)
            yield from itertools.islice(numbered, max(0, wanted - number), None)
        number += count


def _checked_records(encoded: bytes, schema: Any, count: int) -> Iterable[Any]:
    """Damage may show only at a block's end. One too large to hold decoded is read twice."""

    def records() -> Iterator[Any]:
        stream = io.BytesIO(encoded)
        yield from (fastavro.schemaless_reader(stream, schema) for _ in range(count))
        if stream.tell() != len(encoded):
            raise DamageError("a block is longer than its records")

    if max(len(encoded), count) <= 2 * BLOCK_SIZE:
        return list(records())
    collections.deque(records(), maxlen=0)
    return records()


@contextlib.contextmanager
def _blaming_the_file(place: str) -> Iterator[None]:
    try:
        yield
    except (DamageError, fastavro.schema.SchemaParseException, *_DECODING_ERRORS) as error:
        raise BadInputError(f"truncated or corrupt Avro{place}: {error}") from error


def _runs(blocks: Iterator[Block]) -> Iterator[list[Block]]:
    return (list(run) for _, run in itertools.groupby(blocks, lambda b: b.offset // BLOCK_SIZE))


def _unpacked_size(file: Any, header: container.Header, run: Sequence[Block]) -> int:
    """An estimate, from the first block."""
    first = run[0]
    size = len(container.records_of(file.read(first.offset, first.size), header)[1])
    return size * sum(block.size for block in run) // first.size


def _for_reading(schema: Any) -> Any:
    """Keeps only the logical types that fastavro converts exactly."""
    if isinstance(schema, list):
        return list(map(_for_reading, schema))
    if not isinstance(schema, dict):
        return schema
    is_kept = (schema.get("logicalType"), str(schema.get("type"))) in _CONVERTED
    if is_kept and schema["type"] == "bytes":  # It would round a value that has more digits.
        schema = {**schema, "precision": decimal.MAX_PREC}
    return {
        key: _for_reading(value) if key in ("type", "items", "values", "fields") else value
        for key, value in schema.items()
        if key != "default" and (is_kept or key != "logicalType")
    }


class _Types:
    def __init__(self) -> None:
        self._named: dict[str, tuple[Mapping[str, Any], str]] = {}

    def guess(
        self, name: str, schema: Any, namespace: str, within: tuple[Any, ...]
    ) -> InferredType:
        if len(within) >= MAX_DEPTH:
            raise BuildError(f"the field {name!r} is nested over {MAX_DEPTH} deep")
        if isinstance(schema, list):
            return _union(name, [self.guess(name, each, namespace, within) for each in schema])
        schema = {"type": schema} if isinstance(schema, str) else schema
        of = schema["type"]
        if not isinstance(of, str):
            return self.guess(name, of, namespace, within)
        if of in ("record", "error", "enum", "fixed"):
            own = schema["name"]
            namespace = own.rpartition(".")[0] or schema.get("namespace", namespace) or ""
            self._named[f"{namespace}.{own.rpartition('.')[2]}".lstrip(".")] = schema, namespace
        elif of not in (*_PRIMITIVES, "array", "map"):
            schema, namespace = self._named.get(f"{namespace}.{of}") or self._named[of]
            if any(schema is each for each in within):
                raise BuildError(f"the field {name!r} has a recursive type, which cannot be stored")
            return self.guess(name, schema, namespace, within)
        within = (*within, schema)
        if of in ("record", "error"):
            children = [
                self.guess(f["name"], f["type"], namespace, within) for f in schema["fields"]
            ]
            return inferred_type(name, "record", children=tuple(children))
        if of in ("array", "map"):
            inner = self.guess(
                name, schema["items" if of == "array" else "values"], namespace, within
            )
            return inferred_type(name, "list" if of == "array" else "map", children=(inner,))
        logical = schema.get("logicalType"), of
        if logical in _CONVERTED:
            return inferred_type(name, logical[0])
        return inferred_type(name, **_TEMPORAL.get(logical, _PRIMITIVES[of]), nullable=of == "null")


def _union(name: str, branches: Sequence[InferredType]) -> InferredType:
    """Numbers widen where that is exact. Other mixtures are JSON, if JSON can hold them."""
    nullable = any(branch.nullable for branch in branches)
    present = [branch for branch in branches if branch.kind != "null"]
    if len(present) <= 1:
        return changed((present or branches)[0], nullable=nullable)
    if len(present) == 2 and not any(branch.children for branch in present):
        both = widen(present[0], present[1], "json")
        if both.kind in ("int", "double", "text", "bytes"):
            return changed(both, nullable=nullable)
    if all(part.kind in _IN_JSON for part in walk(present)):
        return inferred_type(name, "json", nullable=nullable)
    kinds = ", ".join(branch.kind for branch in present)
    raise BuildError(f"the field {name!r} is a union of {kinds}, which cannot be stored exactly")
