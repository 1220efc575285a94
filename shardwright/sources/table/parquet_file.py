"""Parquet. A block is a row group, with the file's footer."""

import collections
import contextlib
import functools
import io
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardwright import storage
from shardwright.errors import BadInputError, BuildError
from shardwright.schema.decoding import time_zone
from shardwright.schema.field import MAX_DEPTH
from shardwright.schema.inference import (
    EXACT_IN_A_DOUBLE,
    InferredType,
    changed,
    inferred_type,
    merged,
)
from shardwright.sources.table.base import FileScan, NumberedRow, RowBlock
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.parquet_sizes import rows_at_once, safe_rows_at_once
from shardwright.storage.compression import Stream
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

UNIT = "row"
ANY = None
MAGIC = b"PAR1"

_BUFFER = 1 << 20
_TEXTS = (pa.string(), pa.large_string())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
# Extension types whose values mean something else without the type.
_LOSSY = {
    "pandas.period": "periods, which are stored as their numbers since 1970",
    "arrow.fixed_shape_tensor": "tensors, which are stored as flat lists",
}
_SIMPLE = {
    **dict.fromkeys(_TEXTS, "text"),
    **dict.fromkeys((pa.binary(), pa.large_binary()), "bytes"),
    pa.null(): "null",
    pa.bool_(): "bool",
    pa.date32(): "date",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.uuid(): "uuid",
}


def scan(root: str, where: FileRange, options: TableOptions) -> FileScan:
    """Reads every value: the schema says what may be null, and only the data says what is."""
    file = InputFile(root, where)
    reject_placeholder_file(file.head(256), "Parquet")
    found = FileScan()
    with _blaming_the_file():
        stream = file.open(_BUFFER)
        opened = _open(stream)
        metadata, schema = opened.metadata, opened.schema_arrow
        _require_distinct(schema.names, "it has two columns")
        unpacked = _retyped_schema(schema, _unpacked)
        found.columns = {f.name: _guess(f.name, pa.nulls(0, f.type), 0) for f in unpacked}
        footer_size = metadata.serialized_size + 8
        footer = where.part(where.size - footer_size, footer_size)
        indexes = _range_indexes(schema, metadata.num_rows)
        reopen = functools.partial(_open, stream, metadata)
        first = 1
        for number in range(opened.num_row_groups):
            group = metadata.row_group(number)
            if not group.num_rows:
                continue
            size, at_once = 0, safe_rows_at_once(metadata, number, reopen)
            for batch in opened.iter_batches(at_once, [number], use_threads=False):
                batch.validate(full=True)
                batch = _cast(batch, unpacked)
                found.columns = merged([found.columns, _guess_columns(batch)], ANY, False)
                size += batch.nbytes
            start, stop = _extent(group)
            at_once = min(at_once, rows_at_once(group.num_rows, size))
            meta = [number, start, first, at_once, indexes]
            parts = where.part(start, stop - start), footer
            found.blocks.append(RowBlock(parts, meta, group.num_rows, size))
            first += group.num_rows
    for name, (start, step) in indexes.items():
        large = max(abs(start), abs(start + step * metadata.num_rows)) > EXACT_IN_A_DOUBLE
        found.columns[name] = inferred_type(name, "int", large=large)
    found.notes += _notes(opened)
    return found


def rows(files: Sequence[InputFile], meta: Any, skip: int) -> Iterator[NumberedRow]:
    group, start, number, at_once, indexes = meta
    with _blaming_the_file():
        metadata = pq.read_metadata(io.BytesIO(MAGIC + files[1].read()))
        stream = io.BufferedReader(Stream(_Shifted(files[0].random_access(), start)))
        opened = _open(stream, metadata)
        unpacked = _retyped_schema(opened.schema_arrow, _unpacked)
        plain = _retyped_schema(unpacked, _plain)
        for batch in opened.iter_batches(at_once, [group], use_threads=False):
            if skip < len(batch):
                records = _cast(_cast(batch.slice(skip), unpacked), plain).to_pylist()
                for name, (origin, step) in indexes.items():
                    for place, record in enumerate(records, number + skip - 1):
                        record[name] = origin + step * place
                yield from enumerate(records, number + skip)
            number, skip = number + len(batch), max(0, skip - len(batch))


class _Shifted:
    """A row group at the offsets that it has in its file."""

    def __init__(self, group: storage.OpenFile, start: int) -> None:
        self.version = group.version
        self._group, self._start = group, start
        self.size = start + group.size

    def read(self, offset: int, size: int) -> bytes:
        return self._group.read(offset - self._start, size)


def _open(stream: Any, metadata: Any = None, read_dictionary: Sequence[int] = ()) -> Any:
    return pq.ParquetFile(
        stream,
        metadata=metadata,
        read_dictionary=read_dictionary or None,
        buffer_size=_BUFFER,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",  # Nanoseconds would wrap around outside 1677 to 2262.
        page_checksum_verification=True,
    )


@contextlib.contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        # Arrow reports damage as a bare OSError too; one from our storage starts in our code.
        origin = traceback.extract_tb(error.__traceback__)[-1].filename
        if isinstance(error, MemoryError) or not origin.startswith("pyarrow/"):
            raise
        raise BadInputError(f"truncated or corrupt Parquet: {error}") from error


def _require_distinct(names: Sequence[str], what: str) -> None:
    if twins := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise BuildError(f"{what} named {twins[0]!r}")


def _range_indexes(schema: Any, count: int) -> dict[str, tuple[int, int]]:
    """Of a named index that counts evenly, pandas stores only the start and the step."""
    try:
        return {
            each["name"]: (each["start"], each["step"])
            for each in (schema.pandas_metadata or {}).get("index_columns", ())
            if isinstance(each, dict)
            and isinstance(each["name"], str)
            and each["name"] not in schema.names
            and len(range(each["start"], each["stop"], each["step"])) == count
        }
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise BadInputError(f"its pandas metadata is damaged: {error!r}") from error


def _notes(opened: Any) -> Iterator[str]:
    if old := [column.path for column in opened.schema if column.physical_type == "INT96"]:
        yield f"the INT96 timestamps of {old[0]} are read to the microsecond"
    for field in opened.schema_arrow:
        # Arrow knows pandas's types only once pandas has used them.
        unknown = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
        if what := _LOSSY.get(getattr(field.type, "extension_name", unknown)):
            yield f"the column {field.name!r} holds {what}"


def _extent(group: Any) -> tuple[int, int]:
    chunks = [group.column(number) for number in range(group.num_columns)]
    starts = [
        min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
        for chunk in chunks
    ]
    stops = [
        start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True)
    ]
    return min(starts), max(stops)


def _guess_columns(batch: Any) -> dict[str, InferredType]:
    return {
        name: _guess(name, column, 0)
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }


def _guess(name: str, values: Any, depth: int) -> InferredType:
    if depth >= MAX_DEPTH:
        raise BuildError(f"the column {name!r} is nested over {MAX_DEPTH} deep")
    nulls = values.null_count > 0
    return changed(
        _guess_present(name, values.drop_null() if nulls else values, depth), nullable=nulls
    )


def _guess_present(name: str, values: Any, depth: int) -> InferredType:
    of = values.type
    if isinstance(of, pa.MapType):
        pairs = values.cast(pa.list_(pa.struct([of.key_field, of.item_field]))).flatten()
        if of.key_type in _TEXTS:
            return inferred_type(name, "map", children=(_guess(name, pairs.field(1), depth + 1),))
        raise BuildError(f"the column {name!r} is a map whose keys are {of.key_type}, not text")
    if isinstance(of, _LISTS):
        return inferred_type(name, "list", children=(_guess(name, values.flatten(), depth + 1),))
    if isinstance(of, pa.StructType):
        _require_distinct(of.names, f"the column {name!r} has two fields")
        children = zip(of.names, values.flatten(), strict=True)
        return inferred_type(
            name, "record", children=tuple(_guess(*each, depth + 1) for each in children)
        )
    if pa.types.is_integer(of):
        extremes = [each or 0 for each in pc.min_max(values).as_py().values()]
        large = max(map(abs, extremes)) > EXACT_IN_A_DOUBLE
        return inferred_type(name, "int", dtype=None if of == pa.int64() else str(of), large=large)
    if isinstance(of, pa.TimestampType):
        return inferred_type(name, "timestamp", unit=of.unit, zone=of.tz and _zone(name, of.tz))
    if pa.types.is_time(of) or pa.types.is_duration(of):
        return inferred_type(name, "time" if pa.types.is_time(of) else "duration", unit=of.unit)
    if of == pa.float16():
        return inferred_type(name, "float", dtype="float16")
    if pa.types.is_decimal(of) or pa.types.is_fixed_size_binary(of):
        return inferred_type(name, "decimal" if pa.types.is_decimal(of) else "bytes")
    if of not in _SIMPLE:
        raise BuildError(f"the column {name!r} has the type {of}, which cannot be stored")
    return inferred_type(name, _SIMPLE[of])


def _zone(name: str, stated: str) -> str:
    zone = "UTC" if stated in ("+00:00", "Z") else stated
    try:
        time_zone(zone)
    except (KeyError, ValueError) as error:  # No reader could give its values.
        raise BuildError(f"the column {name!r} has the unknown time zone {zone!r}") from error
    return zone


def _cast(batch: Any, schema: Any) -> Any:
    return batch if batch.schema == schema else batch.cast(schema)


def _retyped_schema(schema: Any, change: Callable[[Any], Any]) -> Any:
    return pa.schema(_retyped(field, change) for field in schema)


def _retyped(field: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to each of the simple types within it."""
    of = field.type
    if isinstance(of, pa.BaseExtensionType) and of != pa.uuid():
        return _retyped(field.with_type(of.storage_type), change)
    if isinstance(of, pa.MapType):
        of = pa.map_(_retyped(of.key_field, change), _retyped(of.item_field, change))
    elif isinstance(of, _LISTS):
        element = _retyped(of.value_field, change)
        of = of if element == of.value_field else pa.large_list(element)
    elif isinstance(of, pa.StructType):
        of = pa.struct([_retyped(child, change) for child in of])
    else:
        of = change(of)
    return field.with_type(of)


def _unpacked(of: Any) -> Any:
    of = of.value_type if isinstance(of, pa.DictionaryType) else of
    return _VIEWS.get(of, of)


def _plain(of: Any) -> Any:
    """Times are stored as whole numbers."""
    if pa.types.is_temporal(of):
        return pa.int32() if of.bit_width == 32 else pa.int64()
    return of
