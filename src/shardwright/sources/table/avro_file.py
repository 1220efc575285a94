"""Reads Avro files as tables. `formats.avro.table` does the work, since readers need it too."""

from collections.abc import Sequence
from typing import Any

from shardwright.formats.avro import table
from shardwright.formats.table import FileScan
from shardwright.sources.table.reader import Batches, Reader, ScanRequest
from shardwright.sources.table.row_batch import RowBatch
from shardwright.storage.input_file import FileRange, InputFile


class AvroReader(Reader):
    UNIT = "record"

    @staticmethod
    def scan(root: str, file: FileRange, request: ScanRequest) -> FileScan:
        return table.scan(root, file)

    def read(self, files: Sequence[InputFile], meta: Any) -> Batches:
        return self.read_from(files, meta, 0)

    def read_from(self, files: Sequence[InputFile], meta: Any, skip: int) -> Batches:
        for first, rows in table.read_rows(files, meta, skip):
            yield RowBatch.of_rows(rows, range(first, first + len(rows)))
