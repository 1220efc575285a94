"""Estimates how far a Parquet row group expands, before it is decompressed.

Besides its codec, run-length encoding and each use of a dictionary entry expand a group.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.errors import BadInputError
from shardwright.formats.table import BLOCK_SIZE, MAX_ROW

# A group or a row may expand to the larger of a fixed size and a multiple of the stored size.
_MAX_GROUP, _GROUP_RATIO = 512 << 20, 1000
_ROW_RATIO = 32
_MIN_VALUE_SIZE = 8  # A value takes at least this many bytes in Python.
_MAX_BATCH_ROWS = 4096
_USUAL_BATCH, _WORST_BATCH = 4 * BLOCK_SIZE, 64 * BLOCK_SIZE
_FIX = "; write it with smaller row groups"
_REPEATING = {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}
_DELTAS = {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}


def rows_per_batch(rows: int, size: int, budget: int = _USUAL_BATCH) -> int:
    return max(1, min(_MAX_BATCH_ROWS, budget * rows // max(1, size)))


class Limits:
    """Rejects a row group that exceeds a limit. `reopen` takes Arrow's `read_dictionary`.

    Attributes:
      batch_rows: how many rows are safe to decode at once.
      size: the bytes that `count` has seen.
    """

    def __init__(self, metadata: Any, number: int, reopen: Callable[..., Any]) -> None:
        self.batch_rows, self._plain_size, self._max_group = _measure(metadata, number, reopen)
        self.size = 0

    def count(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Only decoding tells how far the uses of a dictionary expand."""
        self.size += batch.nbytes
        if self.size - self._plain_size > self._max_group:
            raise BadInputError(
                f"a row group expands to over the limit of {self._max_group >> 20:,} MB{_FIX}"
            )
        return batch


def _measure(metadata: Any, number: int, reopen: Callable[..., Any]) -> tuple[int, int, int]:
    """Returns the safe rows for a batch, the size apart from repeated text, and the size limit."""
    group = metadata.row_group(number)
    chunks = [group.column(n) for n in range(group.num_columns)]
    stored = sum(chunk.total_compressed_size for chunk in chunks)
    size = indivisible = 0
    for n, chunk in enumerate(chunks):
        column = metadata.schema.column(n)
        values = chunk.num_values * max(_MIN_VALUE_SIZE, column.length)
        size += max(chunk.total_uncompressed_size, values)
        # One page may hold all of a chunk, and one row all the elements of its lists.
        indivisible += max(
            chunk.total_uncompressed_size, values * bool(column.max_repetition_level)
        )
    max_row = max(MAX_ROW, _ROW_RATIO * stored)
    _check_size("a row", size // group.num_rows, max_row)
    max_group = max(_MAX_GROUP, _GROUP_RATIO * stored)
    _check_size("a row group", indivisible, max_group, _FIX)

    batch_size, largest_row = rows_per_batch(group.num_rows, size), 0
    risky = [
        n for n, chunk in enumerate(chunks) if _could_repeat(chunk, _WORST_BATCH // len(chunks))
    ]
    # Arrow cannot read the delta encodings as a dictionary, so the first row is the estimate.
    shared = [n for n in risky if _DELTAS.isdisjoint(chunks[n].encodings)]
    reader: Any = risky and reopen(read_dictionary=shared).reader
    for n in risky:
        batches = reader.iter_batches(batch_size if n in shared else 1, [number], [n], False)
        largest_row += _largest_row(batches, metadata.schema.column(n).max_repetition_level > 0)
    _check_size("a row", largest_row, max_row)
    return min(batch_size, rows_per_batch(1, largest_row, _WORST_BATCH)), size, max_group


def _could_repeat(chunk: Any, size: int) -> bool:
    """Returns whether text that is stored once could expand to more than `size`."""
    return bool(
        chunk.physical_type == "BYTE_ARRAY"
        and not _REPEATING.isdisjoint(chunk.encodings)
        and chunk.total_uncompressed_size * chunk.num_values > size
    )


def _largest_row(batches: Iterable[pa.RecordBatch], has_lists: bool) -> int:
    """Measures one column's uses of its dictionary, without expanding them."""
    largest = entries = 0
    for batch in batches:
        batch.validate(full=True)
        values, bounds = _leaves(batch.column(0))
        if not isinstance(values.type, pa.DictionaryType):
            return int(batch.nbytes // len(batch))
        sizes = pc.binary_length(values.dictionary)
        if len(sizes) and not has_lists:
            return int(pc.max(sizes).as_py())
        used = sizes.take(values.indices).fill_null(0).to_numpy()
        totals = np.concatenate([[0], np.cumsum(used, dtype=np.int64)])
        largest = max(largest, int(np.diff(totals[bounds]).max(initial=0)))
        if 0 < entries < len(sizes):  # The writer has given up on the dictionary.
            break
        entries = len(sizes)
    return largest


def _leaves(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns the leaf values of a column, and the offset at which each row's values start."""
    bounds = np.arange(len(values) + 1)
    while True:
        if isinstance(values.type, pa.BaseExtensionType):
            values = values.storage
        elif isinstance(values.type, pa.StructType):
            values = values.field(0)
        elif isinstance(values.type, pa.FixedSizeListType):
            values, bounds = values.values, bounds * values.type.list_size
        elif pa.types.is_nested(values.type):
            values, bounds = values.values, values.offsets.to_numpy()[bounds]
        else:
            return values, bounds


def _check_size(what: str, size: int, limit: int, fix: str = "") -> None:
    if size > limit:
        raise BadInputError(
            f"{what} expands to {size >> 20:,} MB, over the limit of {limit >> 20:,} MB{fix}"
        )
