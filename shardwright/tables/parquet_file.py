"""Parquet. A block is a row group, with the file's footer."""

import contextlib
import io
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardwright import storage
from shardwright.errors import BadInputError, BuildError
from shardwright.inputs.input_file import FileRange, InputFile, Stream
from shardwright.schema import MAX_DEPTH
from shardwright.stand_ins import refuse_stand_in
from shardwright.tables.base import BLOCK_SIZE, NumberedRow, RowBlock, Scan
from shardwright.tables.guess import EXACT_IN_A_DOUBLE, Guess, changed, guess, merged
from shardwright.tables.options import TableOptions

UNIT = "row"
ANY = None
MAGIC = b"PAR1"

_BUFFER = 1 << 20
_MOST_ROWS_AT_ONCE = 4096
_TEXTS = (pa.string(), pa.large_string(), pa.string_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_SIMPLE = {
    **dict.fromkeys(_TEXTS, "text"),
    **dict.fromkeys((pa.binary(), pa.large_binary(), pa.binary_view()), "bytes"),
    pa.null(): "null",
    pa.bool_(): "bool",
    pa.date32(): "date",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.uuid(): "uuid",
}


def scan(root: str, where: FileRange, options: TableOptions) -> Scan:
    """Reads every value: the schema says what may be null, and only the data says what is."""
    file = InputFile(root, where)
    refuse_stand_in(file.head(256), "Parquet")
    found = Scan()
    with _blaming_the_file():
        opened = _open(file.open(_BUFFER))
        names = opened.schema_arrow.names
        if len(set(names)) < len(names):
            raise BuildError("it has two columns of one name")
        found.columns = _guess_columns(opened.schema_arrow.empty_table())
        footer_size = opened.metadata.serialized_size + 8
        footer = where.part(where.size - footer_size, footer_size)
        first = 1
        for number in range(opened.num_row_groups):
            group, size = opened.metadata.row_group(number), 0
            at_once = _rows_at_once(group.num_rows, group.total_byte_size)
            for batch in opened.iter_batches(at_once, [number], use_threads=False):
                batch.validate(full=True)
                found.columns = merged([found.columns, _guess_columns(batch)], ANY, False)
                size += batch.nbytes
            if group.num_rows:
                start, stop = _extent(group)
                meta = [number, start, first, _rows_at_once(group.num_rows, size)]
                parts = where.part(start, stop - start), footer
                found.blocks.append(RowBlock(parts, meta, group.num_rows, size))
            first += group.num_rows
    if old := [column.path for column in opened.schema if column.physical_type == "INT96"]:
        found.notes.append(f"the INT96 timestamps of {old[0]} are read to the microsecond")
    return found


def rows(files: Sequence[InputFile], meta: Any, skip: int) -> Iterator[NumberedRow]:
    group, start, number, at_once = meta
    with _blaming_the_file():
        metadata = pq.read_metadata(io.BytesIO(MAGIC + files[1].read()))
        stream = io.BufferedReader(Stream(_Shifted(files[0].random_access(), start)))
        opened = _open(stream, metadata)
        plain = pa.schema([field.with_type(_plain(field.type)) for field in opened.schema_arrow])
        for batch in opened.iter_batches(at_once, [group], use_threads=False):
            if skip < len(batch):
                wanted = batch.slice(skip)
                wanted = wanted if plain == batch.schema else wanted.cast(plain)
                yield from enumerate(wanted.to_pylist(), number + skip)
            number, skip = number + len(batch), max(0, skip - len(batch))


class _Shifted:
    """A row group at the offsets that it has in its file."""

    def __init__(self, group: storage.OpenFile, start: int) -> None:
        self._group, self._start = group, start
        self.size = start + group.size

    def read(self, offset: int, size: int) -> bytes:
        return self._group.read(offset - self._start, size)


def _open(stream: Any, metadata: Any = None) -> Any:
    return pq.ParquetFile(
        stream,
        metadata=metadata,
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


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, min(_MOST_ROWS_AT_ONCE, 4 * BLOCK_SIZE * rows // max(1, size)))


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


def _guess_columns(batch: Any) -> dict[str, Guess]:
    return {
        name: _guess(name, pa.chunked_array(column).combine_chunks(), 0)
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }


def _guess(name: str, values: Any, depth: int) -> Guess:
    if depth >= MAX_DEPTH:
        raise BuildError(f"the column {name!r} is nested over {MAX_DEPTH} deep")
    if isinstance(values.type, pa.DictionaryType):
        values = values.dictionary_decode()
    if isinstance(values.type, pa.BaseExtensionType) and values.type != pa.uuid():
        values = values.storage
    nulls = values.null_count > 0
    return changed(
        _guess_present(name, values.drop_null() if nulls else values, depth), nullable=nulls
    )


def _guess_present(name: str, values: Any, depth: int) -> Guess:
    of = values.type
    if isinstance(of, pa.MapType):
        pairs = values.cast(pa.list_(pa.struct([of.key_field, of.item_field]))).flatten()
        if of.key_type in _TEXTS:
            return guess(name, "map", children=(_guess(name, pairs.field(1), depth + 1),))
        raise BuildError(f"the column {name!r} is a map whose keys are {of.key_type}, not text")
    if isinstance(of, _LISTS):
        return guess(name, "list", children=(_guess(name, values.flatten(), depth + 1),))
    if isinstance(of, pa.StructType):
        children = zip(of.names, values.flatten(), strict=True)
        return guess(name, "record", children=tuple(_guess(*each, depth + 1) for each in children))
    if pa.types.is_integer(of):
        extremes = [each or 0 for each in pc.min_max(values).as_py().values()]
        large = max(map(abs, extremes)) > EXACT_IN_A_DOUBLE
        return guess(name, "int", dtype=None if of == pa.int64() else str(of), large=large)
    if isinstance(of, pa.TimestampType):
        zone = "UTC" if of.tz in ("+00:00", "Z") else of.tz
        return guess(name, "timestamp", unit=of.unit, zone=zone)
    if pa.types.is_time(of) or pa.types.is_duration(of):
        return guess(name, "time" if pa.types.is_time(of) else "duration", unit=of.unit)
    if of == pa.float16():
        return guess(name, "float", dtype="float16")
    if pa.types.is_decimal(of) or pa.types.is_fixed_size_binary(of):
        return guess(name, "decimal" if pa.types.is_decimal(of) else "bytes")
    if of not in _SIMPLE:
        raise BuildError(f"the column {name!r} has the type {of}, which cannot be stored")
    return guess(name, _SIMPLE[of])


def _plain(of: Any) -> Any:
    """The type with whole numbers in place of times, as they are stored."""
    if isinstance(of, pa.MapType):
        return pa.map_(of.key_field, of.item_field.with_type(_plain(of.item_type)))
    if isinstance(of, _LISTS):
        element = _plain(of.value_type)
        return of if element == of.value_type else pa.large_list(of.value_field.with_type(element))
    if isinstance(of, pa.StructType):
        return pa.struct([field.with_type(_plain(field.type)) for field in of])
    if isinstance(of, pa.BaseExtensionType) and of != pa.uuid():
        return _plain(of.storage_type)
    if pa.types.is_temporal(of):
        return pa.int32() if of.bit_width == 32 else pa.int64()
    return of
