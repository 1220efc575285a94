"""Reads Parquet files. A block is a row group, with the file's footer."""

import base64
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardwright.errors import BadInputError
from shardwright.formats.table import FileScan, RowBlock
from shardwright.formats.tfrecord.wire import varint
from shardwright.schema.inference import InferredType
from shardwright.sources.table import parquet_sizes
from shardwright.sources.table.arrow_columns import Columns, Layout, as_bad_input, with_free_lists
from shardwright.sources.table.reader import Batches, Reader, ScanRequest
from shardwright.storage import OpenFile, checksums
from shardwright.storage.base import Stream, Window
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

MAGIC = b"PAR1"

_BUFFER = 1 << 20
_MAX_HELD = 8 << 20  # A larger row group is streamed.
_MAX_FOOTERS = 8
# pyarrow says this of a valid file in which a fixed-size list is null.
_NULL_IN_FIXED_LIST = "Expected all lists to be of size"


class ParquetReader(Reader):
    def __init__(self, columns: Mapping[str, InferredType]) -> None:
        super().__init__(columns)
        self._footers: dict[Any, tuple[Any, Layout]] = {}

    @staticmethod
    def scan(root: str, where: FileRange, request: ScanRequest) -> FileScan:
        try:
            return ParquetReader._scan(root, where, request, frees_lists=False)
        except BadInputError as error:
            if _NULL_IN_FIXED_LIST not in str(error):
                raise
        return ParquetReader._scan(root, where, request, frees_lists=True)

    @staticmethod
    def _scan(root: str, where: FileRange, request: ScanRequest, frees_lists: bool) -> FileScan:
        """`frees_lists` reads each fixed-size list as a plain one, which is a little slower."""
        file = InputFile(root, where)
        whole = _Held(file) if file.size <= _BUFFER else file.random_access()
        reject_placeholder_file(whole.read(0, 256), "Parquet")
        file.verify()
        with as_bad_input("Parquet"):
            opened = _open(whole)
            metadata, stated = opened.metadata, Layout(opened.schema_arrow)
            indexes = stated.range_indexes(lambda: metadata.num_rows)
            counts = [metadata.row_group(n).num_rows for n in range(opened.num_row_groups)]
        size = metadata.serialized_size + 8
        footer = where.part(where.size - size, size)
        # With the checksums in the plan, no shard reads a range again in order to fingerprint it.
        footer_data = whole.read(where.size - size, size)
        footer = footer._replace(crc32c=checksums.crc32c(footer_data))
        layout = stated
        if frees_lists:
            with as_bad_input("Parquet"):
                metadata, layout = _parse_footer(footer_data, frees_lists)

        def scan_group(placed: tuple[int, int]) -> tuple[RowBlock, Columns]:
            number, first = placed
            with as_bad_input("Parquet"):
                start, stop = _extent(metadata.row_group(number))
                part = where.part(start, stop - start)
                if isinstance(whole, _Held):
                    data: OpenFile = whole
                else:
                    data = _at_its_offsets(InputFile(root, part), start)
                crc = _checksum(data, start, start + part.size)
                limits = parquet_sizes.Limits(
                    metadata, number, functools.partial(_open, data, metadata)
                )
                read = _open(data, metadata).iter_batches(
                    limits.batch_rows, [number], use_threads=False
                )
                batches = (limits.count(layout.expand(batch)) for batch in read)
                summary = request.new_summary()
                types = layout.scan_block(batches, first, indexes, summary)
            rows, size = counts[number], limits.size
            batch_rows = min(limits.batch_rows, parquet_sizes.rows_per_batch(rows, size))
            meta = [number, start, first, batch_rows, indexes]
            if frees_lists:
                meta.append(True)
            return RowBlock((part._replace(crc32c=crc), footer), meta, rows, size, summary), types

        firsts = itertools.accumulate(counts, initial=1)
        groups = [
            (number, first)
            for number, first in zip(range(len(counts)), firsts, strict=False)
            if counts[number]
        ]
        scans = list(request.map(scan_group, groups))
        found = FileScan("parquet", blocks=[block for block, _ in scans])
        old = [column.path for column in opened.schema if column.physical_type == "INT96"]
        if old:
            found.notes.append(f"the INT96 timestamps of {old[0]} are read to the microsecond")
        stated.finish_scan(found, [types for _, types in scans], indexes)
        return found

    def prefetch(self, files: Sequence[InputFile], is_first_range: bool) -> None:
        """The footer is usually known already, and a large row group is streamed."""
        if is_first_range and files[0].size <= _MAX_HELD:
            files[0].prefetch()

    def read(self, files: Sequence[InputFile], meta: Any) -> Batches:
        number, start, first, batch_rows, indexes, *frees_lists = meta
        with as_bad_input("Parquet"):
            metadata, layout = self._footer(files[1], bool(frees_lists))
            opened = _open(_at_its_offsets(files[0], start), metadata)
            batches = opened.iter_batches(batch_rows, [number], use_threads=False)
            yield from layout.rows(map(layout.expand, batches), first, indexes)

    def _footer(self, file: InputFile, frees_lists: bool) -> tuple[Any, Layout]:
        """A footer describes every row group, so parsing it for each would take quadratic time."""
        key = file.path, file.name
        found = self._footers.get(key)
        if not found:
            found = _parse_footer(file.read(), frees_lists)
            self._footers = dict([*list(self._footers.items())[-_MAX_FOOTERS:], (key, found)])
        return found


class _Held:
    """An OpenFile of content that is in memory."""

    version = 0

    def __init__(self, file: InputFile) -> None:
        file.prefetch()
        self._data, self.size = file.read(), file.size

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]


def _parse_footer(footer: bytes, frees_lists: bool) -> tuple[Any, Layout]:
    """Returns the metadata and the layout, given the bytes from the footer to the file's end."""
    opened = pq.ParquetFile(pa.BufferReader(MAGIC + footer), coerce_int96_timestamp_unit="us")
    if not frees_lists:
        return opened.metadata, Layout(opened.schema_arrow)
    # Only the Arrow schema in the footer fixes a list's size, and pyarrow cannot be told to
    # ignore it. So it is replaced. Thrift writes it as a length and the bytes.
    fields = [field.with_type(with_free_lists(field.type)) for field in opened.schema_arrow]
    old = opened.metadata.metadata[b"ARROW:schema"]
    new = base64.b64encode(pa.schema(fields).serialize())
    thrift = footer[:-8].replace(varint(len(old)) + old, varint(len(new)) + new)
    return _parse_footer(thrift + len(thrift).to_bytes(4, "little") + MAGIC, frees_lists=False)


def _at_its_offsets(group: InputFile, start: int) -> OpenFile:
    """Puts a row group back at the offsets that it has in its file."""
    data = _Held(group) if group.size <= _MAX_HELD else group.random_access()
    return Window(data, -start, start + group.size)


def _checksum(file: OpenFile, start: int, stop: int) -> int:
    chunks = (file.read(at, min(_BUFFER, stop - at)) for at in range(start, stop, _BUFFER))
    return functools.reduce(checksums.extend_crc32c, chunks, 0)


def _open(file: OpenFile, metadata: Any = None, read_dictionary: Sequence[int] = ()) -> Any:
    return pq.ParquetFile(
        Stream(file),
        metadata=metadata,
        read_dictionary=read_dictionary or None,
        buffer_size=_BUFFER,
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",  # Nanoseconds would wrap around outside 1677 to 2262.
        page_checksum_verification=True,
    )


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
