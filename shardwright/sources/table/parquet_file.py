"""Reads Parquet files. A block is a row group, with the file's footer."""

import contextlib
import functools
import io
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardwright.errors import BadInputError
from shardwright.formats.table import FileScan, NumberedRow, RowBlock
from shardwright.schema.arrow import LIST_TYPES, check_distinct, infer_type
from shardwright.schema.inference import (
    EXACT_IN_A_DOUBLE,
    InferredType,
    merge_columns,
)
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.parquet_sizes import rows_per_batch, safe_rows_per_batch
from shardwright.storage.base import Stream, Window
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

UNIT = "row"
MAGIC = b"PAR1"

_BUFFER = 1 << 20
_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
# The values of these extension types mean something else without their type.
_LOSSY = {
    "pandas.period": "periods, which are stored as their numbers since 1970",
    "arrow.fixed_shape_tensor": "tensors, which are stored as flat lists",
}


def scan(root: str, where: FileRange, options: TableOptions) -> FileScan:
    """Reads every value, since only the data says whether a nullable column has nulls."""
    file = InputFile(root, where)
    reject_placeholder_file(file.head(256), "Parquet")
    found = FileScan("parquet")
    with _as_bad_input():
        stream = file.open(_BUFFER)
        opened = _open(stream)
        metadata, schema = opened.metadata, opened.schema_arrow
        check_distinct(schema.names, "it has two columns")
        expanded = _retyped_schema(schema, _expanded)
        found.columns = {f.name: infer_type(f.name, pa.nulls(0, f.type)) for f in expanded}
        footer_size = metadata.serialized_size + 8
        footer = where.part(where.size - footer_size, footer_size)
        indexes = _range_indexes(schema, metadata.num_rows)
        reopen = functools.partial(_open, stream, metadata)
        first = 1
        for number in range(opened.num_row_groups):
            group = metadata.row_group(number)
            if not group.num_rows:
                continue
            size, batch_size = 0, safe_rows_per_batch(metadata, number, reopen)
            for batch in opened.iter_batches(batch_size, [number], use_threads=False):
                batch.validate(full=True)
                batch = _cast(batch, expanded)
                pairs = zip(batch.schema.names, batch.columns, strict=True)
                columns = {name: infer_type(name, values) for name, values in pairs}
                found.columns = merge_columns([found.columns, columns], None, False)
                size += batch.nbytes
            start, stop = _extent(group)
            batch_size = min(batch_size, rows_per_batch(group.num_rows, size))
            meta = [number, start, first, batch_size, indexes]
            parts = where.part(start, stop - start), footer
            found.blocks.append(RowBlock(parts, meta, group.num_rows, size))
            first += group.num_rows
    for name, (start, step) in indexes.items():
        large = max(abs(start), abs(start + step * metadata.num_rows)) > EXACT_IN_A_DOUBLE
        found.columns[name] = InferredType(name, "int", large=large)
    found.notes += _notes(opened)
    return found


def rows(files: Sequence[InputFile], meta: Any, skip: int) -> Iterator[NumberedRow]:
    group, start, number, batch_size, indexes = meta
    with _as_bad_input():
        metadata = pq.read_metadata(io.BytesIO(MAGIC + files[1].read()))
        # The window puts the row group back at the offsets that it has in its file.
        stream = io.BufferedReader(
            Stream(Window(files[0].random_access(), -start, start + files[0].size))
        )
        opened = _open(stream, metadata)
        expanded = _retyped_schema(opened.schema_arrow, _expanded)
        stored = _retyped_schema(expanded, _as_stored)
        for batch in opened.iter_batches(batch_size, [group], use_threads=False):
            if skip < len(batch):
                records = _cast(_cast(batch.slice(skip), expanded), stored).to_pylist()
                for name, (origin, step) in indexes.items():
                    for position, record in enumerate(records, number + skip - 1):
                        record[name] = origin + step * position
                yield from enumerate(records, number + skip)
            number, skip = number + len(batch), max(0, skip - len(batch))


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
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        # Arrow also reports damage as a bare OSError. One from our storage is raised in our code.
        origin = traceback.extract_tb(error.__traceback__)[-1].filename
        if isinstance(error, MemoryError) or not origin.startswith("pyarrow/"):
            raise
        raise BadInputError(f"truncated or corrupt Parquet: {error}") from error


def _range_indexes(schema: Any, count: int) -> dict[str, tuple[int, int]]:
    """Returns the start and step of each named RangeIndex, which pandas stores as metadata."""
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


def _cast(batch: Any, schema: Any) -> Any:
    return batch if batch.schema == schema else batch.cast(schema)


def _retyped_schema(schema: Any, change: Callable[[Any], Any]) -> Any:
    return pa.schema(_retyped(field, change) for field in schema)


def _retyped(field: Any, change: Callable[[Any], Any]) -> Any:
    """Returns the field with `change` applied to each of its leaf types."""
    of = field.type
    if isinstance(of, pa.BaseExtensionType) and of != pa.uuid():
        return _retyped(field.with_type(of.storage_type), change)
    if isinstance(of, pa.MapType):
        of = pa.map_(_retyped(of.key_field, change), _retyped(of.item_field, change))
    elif isinstance(of, LIST_TYPES):
        element = _retyped(of.value_field, change)
        of = of if element == of.value_field else pa.large_list(element)
    elif isinstance(of, pa.StructType):
        of = pa.struct([_retyped(child, change) for child in of])
    else:
        of = change(of)
    return field.with_type(of)


def _expanded(of: Any) -> Any:
    of = of.value_type if isinstance(of, pa.DictionaryType) else of
    return _VIEWS.get(of, of)


def _as_stored(of: Any) -> Any:
    """Times are stored as integers."""
    if pa.types.is_temporal(of):
        return pa.int32() if of.bit_width == 32 else pa.int64()
    return of
