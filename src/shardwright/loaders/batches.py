"""`Dataset.batches`: epochs of batches, each a dict of NumPy arrays."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardwright.errors import BadInputError
from shardwright.formats.tfrecord.batch_layout import offsets_of
from shardwright.formats.tfrecord.columns import Column, nest
from shardwright.formats.tfrecord.values import has_free_shape
from shardwright.loaders import processes
from shardwright.loaders.epochs import Batch, BatchedEpochs
from shardwright.loaders.reading import Draws, Reading
from shardwright.readers.record_batches import Group, RecordBatchReader
from shardwright.schema.field import MEDIA, Field, walk
from shardwright.util import concurrency


class _Rows(NamedTuple):
    """Decoded examples. Each array has an element for each."""

    values: pa.RecordBatch
    indexes: np.ndarray
    is_last: np.ndarray  # Whether it ends a batch.

    def cut(self, start: int, stop: int) -> "_Rows":
        which = slice(start, stop)
        return _Rows(self.values[which], self.indexes[which], self.is_last[which])

    def followed_by(self, later: "_Rows") -> "_Rows":
        pairs = zip(self.values.columns, later.values.columns, strict=True)
        values = pa.record_batch(list(map(pa.concat_arrays, pairs)), schema=self.values.schema)
        indexes = np.append(self.indexes, later.indexes)
        return _Rows(values, indexes, np.append(self.is_last, later.is_last))


class Batches(BatchedEpochs):
    """`Dataset.batches` creates it. Each iteration over it is one epoch."""

    _reads_windows = True

    def _read(self, reading: Reading) -> Generator[Batch, None, None]:
        reader = RecordBatchReader(reading.dataset)
        convert = functools.partial(self._convert, reader)
        # Only the decoding of media releases the GIL for long enough to gain from threads.
        has_media = any(field.kind in MEDIA for field in walk(self._dataset.fields))
        is_parallel = has_media and self._dataset.decodes_media and not processes.worker()
        threads = concurrency.core_count() if is_parallel else 1
        with contextlib.closing(self._decoded(reader, reading)) as groups:
            for batches in concurrency.prefetched(convert, _in_whole_batches(groups), threads):
                yield from batches

    def _decoded(self, reader: RecordBatchReader, reading: Reading) -> Generator[_Rows, None, None]:
        """A thread reads the next window while this one is in use."""

        def read(window: Draws) -> tuple[list[Group], np.ndarray]:
            return reader.read_window(window.indexes, self._batching.size), window.is_last

        for groups, is_last in concurrency.ordered_map(read, reading.windows(), threads=1):
            while groups:  # They are popped, so that a window is freed before the next is awaited.
                count = len(groups[-1].indexes)
                yield _Rows(groups[-1].decode(), groups.pop().indexes, is_last[:count])
                is_last = is_last[count:]

    def _convert(self, reader: RecordBatchReader, rows: _Rows) -> list[Batch]:
        cuts = list(itertools.pairwise([0, *(np.flatnonzero(rows.is_last) + 1).tolist()]))
        cut = functools.partial(self._cut, cuts)
        try:
            columns = list(map(cut, reader.layout.columns, rows.values.columns))
        except BadInputError:
            for index in rows.indexes.tolist():  # This raises an error that names the example.
                self._dataset.decode(self._dataset.read(index), index)
            raise
        paths = [column.path for column in reader.layout.columns]
        return [nest(zip(paths, arrays, strict=True)) for arrays in zip(*columns, strict=True)]

    def _cut(
        self, cuts: list[tuple[int, int]], column: Column, values: pa.Array
    ) -> list[np.ndarray]:
        """Returns each batch's part of one column."""
        depth, decode = len(column.lists), self._dataset.decodes_media
        return [
            _to_numpy(values.slice(start, stop - start), column.field, depth, decode)
            for start, stop in cuts
        ]


def _in_whole_batches(groups: Iterable[_Rows]) -> Iterator[_Rows]:
    """Cuts the rows again. Only a batch that spans two groups is copied."""
    begun: _Rows | None = None
    for rows in groups:
        ends, start = (np.flatnonzero(rows.is_last) + 1).tolist(), 0
        if begun and ends:
            yield begun.followed_by(rows.cut(0, ends[0]))
            begun, start = None, ends[0]
        if ends and start < ends[-1]:
            yield rows.cut(start, ends[-1])
            start = ends[-1]
        if start < len(rows.indexes):
            begun = begun.followed_by(rows) if begun else rows.cut(start, len(rows.indexes))


def _to_numpy(array: pa.Array, field: Field, depth: int, decode: bool) -> np.ndarray:
    """Converts values that are in `depth` levels of lists. The result is writable."""
    if depth:
        return _split(_to_numpy(array.flatten(), field, depth - 1, decode), offsets_of(array))
    if has_free_shape(field):
        shapes, values = array.flatten()
        flat = _split(_vector(values.flatten()), offsets_of(values))
        return _stack(list(map(np.reshape, flat, shapes.to_pylist())))
    if field.kind == "tensor":
        shape = [size or -1 for size in field.shape or ()]
        flat = _split(_vector(array.flatten()), offsets_of(array))
        if flat.size and flat.dtype != object:
            return flat.reshape(len(flat), *shape)
        if not len(flat):
            return flat.reshape(0, *(max(size, 0) for size in shape))
        return _stack([tensor.reshape(shape) for tensor in flat])
    if decode and field.kind in MEDIA:
        return _stack([_decoded(field, data) for data in _vector(array)])
    return _vector(array)


def _decoded(field: Field, data: bytes) -> np.ndarray:
    if data or field.kind == "image":
        return field.codec().decode(data)
    # It is the filler of a null.
    return np.empty(0, np.float32) if field.kind == "audio" else np.empty((0, 0, 0, 3), np.uint8)


def _vector(values: pa.Array) -> np.ndarray:
    """Shares the memory of numbers, unless it is read-only, which PyTorch does not support."""
    kind = values.type
    data = values.buffers()[1]
    is_numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    if is_numeric and data and data.is_mutable:
        offset = values.offset * kind.byte_width
        return np.frombuffer(data, kind.to_pandas_dtype(), len(values), offset)
    return values.to_numpy(zero_copy_only=False, writable=True)


def _split(items: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns an array with one more dimension if the lists have equal shapes."""
    sizes = offsets[1:] - offsets[:-1]
    is_ragged = items.ndim == 1 and len(items) > 0 and isinstance(items[0], np.ndarray)
    if not is_ragged and (sizes == sizes[:1]).all():
        return items.reshape(len(sizes), sizes[:1].sum(), *items.shape[1:])
    rows = [items[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
    return _stack([_stack(list(row)) for row in rows] if is_ragged else rows)


def _stack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Arrays of different shapes give a vector of objects."""
    if len({(array.shape, array.dtype) for array in arrays}) == 1:
        return np.stack(arrays)
    return np.fromiter(arrays, object, len(arrays))
