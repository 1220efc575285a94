"""The protocol of a table reader. It scans a file once, and can then read any of its blocks."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardwright.formats.table import FileScan
from shardwright.schema.inference import InferredType
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.row_batch import RowBatch
from shardwright.sources.table.summary import BlockSummary
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.util import concurrency

Batches = Generator[RowBatch, None, None]
_Block = TypeVar("_Block")
_Result = TypeVar("_Result")


class ScanRequest(NamedTuple):
    options: TableOptions
    threads: int  # How many blocks of the file may be parsed at once.
    new_summary: Callable[[], BlockSummary]  # The scan adds each block's rows to one.

    def map(
        self, function: Callable[[_Block], _Result], blocks: Iterable[_Block]
    ) -> Iterator[_Result]:
        return concurrency.prefetched(function, blocks, self.threads)


class Reader:
    """Reads one format. A process makes one for a build, and its threads share it.

    Args:
      columns: the types that the scan of all files found.
    """

    UNIT = "row"  # What its row numbers count.

    def __init__(self, columns: Mapping[str, InferredType]) -> None:
        self.columns = columns

    @staticmethod
    def scan(root: str, file: FileRange, request: ScanRequest) -> FileScan:
        """Raises BadInputError for a broken file, and BuildError for an ambiguous one."""
        raise NotImplementedError

    def prefetch(self, files: Sequence[InputFile], is_first_range: bool) -> None:
        """Fetches what `read` is sure to need from remote storage, while earlier blocks load.

        A later range of a block usually resumes where another one stopped.
        """
        for file in files if is_first_range else ():
            file.prefetch()

    def read(self, files: Sequence[InputFile], meta: Any) -> Batches:
        """Yields the valid rows of a block."""
        raise NotImplementedError

    def read_lines(self, files: Sequence[InputFile], meta: Any, positions: np.ndarray) -> RowBatch:
        """Parses only some rows of a block, whose scan found as many `lines` as rows."""
        raise NotImplementedError

    def read_from(self, files: Sequence[InputFile], meta: Any, skip: int) -> Batches | None:
        """Yields all but the first `skip` of them, or returns None if it cannot seek."""
        return None
