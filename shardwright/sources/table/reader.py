"""The protocol of a table reader. It scans a file once, and can then read any of its blocks."""

import collections
import threading
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardwright import concurrency
from shardwright.formats.table import FileScan
from shardwright.schema.inference import InferredType
from shardwright.sources.table.options import TableOptions
from shardwright.sources.table.row_batch import RowBatch
from shardwright.sources.table.summary import BlockSummary
from shardwright.storage.input_file import FileRange, InputFile

Batches = Generator[RowBatch, None, None]


class ScanRequest(NamedTuple):
    options: TableOptions
    threads: int  # How many blocks of the file may be parsed at once.
    new_summary: Callable[[], BlockSummary]  # The scan adds each block's rows to one.

    def map(self, function: Callable[[Any], Any], blocks: Any) -> Iterator[Any]:
        return concurrency.prefetched(function, blocks, self.threads)


class Reader:
    """Reads one format. A process makes one for a build, and its threads share it.

    Args:
      columns: the types that the scan of all files found.
    """

    UNIT = "row"  # What its row numbers count.

    def __init__(self, columns: Mapping[str, InferredType]) -> None:
        self.columns = columns
        self.cursors = Cursors()

    @staticmethod
    def scan(root: str, file: FileRange, request: ScanRequest) -> FileScan:
        """Raises BadInputError for a broken file, and BuildError for an ambiguous one."""
        raise NotImplementedError

    def prefetch(self, files: Sequence[InputFile], is_first_range: bool) -> None:
        """Fetches what `read` is sure to need from remote storage, while earlier blocks load."""
        for file in files:
            file.prefetch()

    def read(self, files: Sequence[InputFile], meta: Any, skip: int) -> Batches:
        """Yields the valid rows of a block, except for the first `skip` of them."""
        raise NotImplementedError


class _Cursor(NamedTuple):
    key: Hashable
    position: int  # That of the first row of `batch`.
    batch: RowBatch
    rest: Iterator[RowBatch]


class Cursors:
    """Remembers where recent reads of large blocks stopped, so that the next one resumes there.

    A Parquet row group can be decoded only from its start, and may be cut into many shards.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parked: collections.deque[_Cursor]
        self._parked = collections.deque(maxlen=2 * concurrency.core_count())

    def read(self, key: Hashable, skip: int, start: Callable[[], Iterator[RowBatch]]) -> Batches:
        """Yields the block `key` from the row `skip` on. `start` reads it from its first row."""
        with self._lock:
            earlier = [each for each in self._parked if each.key == key and each.position <= skip]
            cursor = max(earlier, key=lambda each: each.position, default=None)
            others = [each for each in self._parked if each is not cursor]
            self._parked = collections.deque(others, self._parked.maxlen)
        rest = cursor.rest if cursor else start()
        position, batch = (cursor.position, cursor.batch) if cursor else (0, next(rest, None))
        try:
            while batch is not None:
                if position + batch.size > skip:
                    yield batch.select(range(max(0, skip - position), batch.size))
                position, batch = position + batch.size, next(rest, None)
        except GeneratorExit:
            assert batch is not None
            with self._lock:
                self._parked.append(_Cursor(key, position, batch, rest))
            raise
