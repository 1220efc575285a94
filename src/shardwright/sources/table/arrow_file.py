"""Reads Arrow IPC files, which Feather is a name for, and IPC streams. A file is one block."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardwright.errors import BadInputError
from shardwright.formats.table import FileScan, RowBlock
from shardwright.sources.table import arrow_sizes
from shardwright.sources.table.arrow_columns import Layout, as_bad_input
from shardwright.sources.table.reader import Batches, Reader, ScanRequest
from shardwright.storage import compression
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

_NAME = "Arrow IPC"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SLICE_ROWS = 4096


class ArrowReader(Reader):
    @staticmethod
    def scan(root: str, where: FileRange, request: ScanRequest) -> FileScan:
        file = InputFile(root, where)
        head = file.head(256)
        reject_placeholder_file(head, _NAME)
        if head.startswith(b"FEA1"):
            raise BadInputError("it is Feather version 1; save it again with a current library")
        rows = size = 0

        def counted(batch: pa.RecordBatch) -> pa.RecordBatch:
            nonlocal rows, size
            rows, size = rows + len(batch), size + batch.nbytes
            compression.check_expansion(size, file.size)  # A dictionary expands too.
            return batch

        with as_bad_input(_NAME):
            layout, batches = _open(file)
            arrow_sizes.check_expansion(file.random_access())
            indexes = layout.range_indexes(lambda: sum(map(len, _open(file)[1])))
            summary = request.new_summary()
            types = layout.scan_block(map(counted, batches), 1, indexes, summary)
        found = FileScan("arrow")
        if rows:
            whole = where._replace(crc32c=file.checksum())
            found.blocks.append(RowBlock((whole,), indexes, rows, size, summary))
        layout.finish_scan(found, [types] if rows else [], indexes)
        return found

    def read(self, files: Sequence[InputFile], meta: Any) -> Batches:
        with as_bad_input(_NAME):
            layout, batches = _open(files[0])
            yield from layout.rows(batches, 1, meta)


def _open(file: InputFile) -> tuple[Layout, Iterator[pa.RecordBatch]]:
    """Returns the layout and the expanded batches."""
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if file.head(len(arrow_sizes.FILE_MAGIC)) == arrow_sizes.FILE_MAGIC:
        opened = pa.ipc.open_file(file.open(64 << 10), options=options)
        read = map(opened.get_batch, range(opened.num_record_batches))
    elif file.random_access().read(max(0, file.size - 8), 8) == _END_OF_STREAM:
        read = opened = pa.ipc.open_stream(file.open(64 << 10), options=options)
    else:  # Arrow would accept a stream that was cut off between two batches.
        raise BadInputError(f"truncated or corrupt {_NAME}: it has no end marker")
    layout = Layout(opened.schema)

    def expanded() -> Iterator[pa.RecordBatch]:
        for batch in read:
            batch.validate(full=True)  # Unlike Parquet's, its offsets come straight from the file.
            # A dictionary may expand far, so only a slice is expanded at once.
            step = len(batch) if layout.is_plain else _SLICE_ROWS
            for start in range(0, len(batch), max(1, step)):
                yield layout.expand(batch.slice(start, step))

    return layout, expanded()
