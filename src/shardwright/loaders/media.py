"""The core of the image, audio and video loaders, which decode whole batches on threads.

It owns the threads, the reading, the random numbers, the other features and the error reports.
`Epochs` adds the ranks and the saved state. A loader for a kind of media implements `_decode`.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from shardwright import storage
from shardwright.errors import BadInputError, UsageError
from shardwright.loaders import processes
from shardwright.loaders.epochs import Batch, BatchedEpochs, EpochOptions
from shardwright.readers.view import DatasetView
from shardwright.schema.decoding import make_decoder
from shardwright.schema.field import TEMPORAL, Example, Field
from shardwright.util import concurrency
from shardwright.util.options import check_int

Result = TypeVar("Result")
# A user's augmentation. It takes one decoded example's array and that example's generator.
Transform = Callable[[np.ndarray, np.random.Generator], npt.ArrayLike]
# The media of one example: an encoded file, or a video's encoded frames.
Encoded = bytes | memoryview
StoredMedia = Encoded | list[Encoded]


class BatchMemory:
    """Reuses the memory of unreferenced batches, so that the kernel need not zero new pages."""

    def __init__(self) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=6)

    def empty(self, shape: Sequence[int], dtype: npt.DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = self._take(size)
        # The memoryview makes every view of `lent` keep `lent` alive, and not only `memory`.
        lent = np.frombuffer(memory.data[:size], np.uint8)
        weakref.finalize(lent, self._free.append, memory)
        return lent.view(dtype).reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        """Each step is atomic, so it needs no lock, which a finalizer could deadlock on."""
        with contextlib.suppress(IndexError):  # Another thread has taken the last.
            for _ in range(len(self._free)):
                memory = self._free.pop()
                if size <= memory.size <= 2 * size:  # Padded batches vary in size.
                    return memory
                self._free.appendleft(memory)
        return np.empty(size, np.uint8)


@dataclasses.dataclass(frozen=True)
class StoredBatch:
    """The examples of one batch, before their media is decoded."""

    dataset: DatasetView
    indexes: list[int]
    media: Iterator[
        StoredMedia
    ]  # It reads each example's media on demand, since that may be large.
    random: np.random.Generator  # It depends on the seed, the epoch and the batch's position.
    memory: BatchMemory
    seed: int
    epoch: int

    def __len__(self) -> int:
        return len(self.indexes)

    def map(self, function: Callable[..., Result], *columns: Iterable[Any]) -> list[Result]:
        """Calls `function` with each example's element of `columns`. An error names the example."""
        results = []
        for index, *arguments in zip(self.indexes, *columns, strict=True):
            try:
                results.append(function(*arguments))
            except BadInputError as error:
                raise self.dataset.error_at(index, error) from error
            except Exception as error:
                error.add_note(str(self.dataset.error_at(index, error)))
                raise
        return results

    def generators(self) -> Iterator[np.random.Generator]:
        """Yields a generator for each example, which does not depend on its batch."""
        return (
            np.random.default_rng([self.seed, self.epoch, index + 1, 1]) for index in self.indexes
        )


class _Task(NamedTuple):
    start: int  # The place of the batch's first example in the epoch's order.
    indexes: list[int]


class MediaLoader(BatchedEpochs):
    """Each iteration is one epoch of batches, in which the feature `field` is decoded."""

    _takes_views = False  # Whether `_decode` accepts a memoryview in place of bytes.

    def __init__(
        self,
        dataset: DatasetView,
        field: Field,
        options: EpochOptions,
        *,
        batch_size: int,
        drop_remainder: bool,
        workers: int | None,
    ) -> None:
        super().__init__(dataset, options)
        if workers is not None:
            check_int("workers", workers)
        self._set_batch_size(batch_size, drop_remainder)
        self._field = field
        self._workers = workers
        self._requests = storage.get_filesystem(dataset.path).parallel_requests

    def _decode(self, batch: StoredBatch) -> Batch:
        """Returns the arrays that replace the media feature. It runs on several threads at once."""
        raise NotImplementedError

    def _indexes(self, epoch: int, batches: Iterable[range]) -> Iterator[list[int]]:
        """Yields the examples of each batch, which is given as a range of the epoch's order."""
        order = self._order(epoch)
        return (order.positions(batch.start, batch.stop).tolist() for batch in batches)

    def _threads(self) -> int:
        worker = processes.worker()
        readers = worker.num_workers if worker else 1
        return self._workers or max(1, concurrency.core_count() // readers)

    def _read(self, epoch: int, lane: range, done: int) -> Generator[Batch, None, None]:
        size = self._item_size
        batches = (lane[at : at + size] for at in range(done, len(lane), size))
        tasks = map(_Task, lane[done::size], self._indexes(epoch, batches))
        others = [field for field in self._dataset.fields if field != self._field]
        decode_others = make_decoder(others, self._dataset.decodes_media)
        load = functools.partial(self._load, epoch, BatchMemory(), decode_others)
        return concurrency.ordered_map(load, tasks, self._threads())

    def _load(
        self,
        epoch: int,
        memory: BatchMemory,
        decode_others: Callable[[Example], Example] | None,
        task: _Task,
    ) -> Batch:
        indexes = task.indexes
        examples: list[Example] = []  # They fill as `_decode` takes their media.

        def media() -> Iterator[StoredMedia]:
            read = concurrency.prefetched(self._read_one, indexes, self._requests)
            for index, example in zip(indexes, read, strict=True):
                value = self._media_of(index, example)
                examples.append({**example, self._field.name: None})
                yield value

        random = np.random.default_rng([self._seed, epoch, task.start + 1])
        batch = StoredBatch(self._dataset, indexes, media(), random, memory, self._seed, epoch)
        decoded = self._decode(batch)
        if decode_others:
            batch.map(decode_others, examples)
        columns: Batch = {}
        for field in self._dataset.fields:
            if field == self._field:
                columns.update(decoded)
            elif field.name not in decoded:
                columns[field.name] = _column(field, examples)
        return columns

    def _read_one(self, index: int) -> Example:
        return self._dataset.read(index, self._field.name if self._takes_views else None)

    def _media_of(self, index: int, example: Example) -> StoredMedia:
        value = example[self._field.name]
        if value is None:
            raise self._dataset.error_at(index, BadInputError(f"the {self._field.name} is null"))
        return value


def choose_field(
    dataset: DatasetView, name: str | None, is_suitable: Callable[[Field], bool], needs: str
) -> Field:
    """Returns the suitable feature that has this name or, without a name, the only one.

    `needs` begins the message if there is none, as in "AudioLoader needs exactly one ...".
    """
    suitable = {field.name: field for field in dataset.fields if is_suitable(field)}
    if not suitable:
        raise UsageError(f"{needs}, which {dataset.path} lacks")
    if name is None and len(suitable) == 1:
        (name,) = suitable
    if name not in suitable:
        raise UsageError(f"{needs}: feature must be one of {list(suitable)}; got {name!r}")
    return suitable[name]


def reject_taken_names(dataset: DatasetView, field: Field, added: Sequence[str]) -> None:
    """Checks that the arrays which a loader adds to a batch would hide no stored feature."""
    for other in dataset.fields:
        if other != field and other.name in added:
            raise UsageError(
                f"A batch needs the name {other.name!r}, which a feature of {dataset.path} has; "
                "leave that feature out with shardwright.open(path, features=[...])"
            )


def _column(field: Field, examples: list[Example]) -> np.ndarray | list[Any]:
    values = [example[field.name] for example in examples]
    dtype = None if field.nullable or field.kind in TEMPORAL else field.batch_dtype
    return np.array(values, dtype) if dtype else values
