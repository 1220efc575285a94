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

from shardwright.errors import BadInputError, UsageError
from shardwright.formats.serialized import Serialized, examples_of
from shardwright.loaders import processes
from shardwright.loaders.epochs import Batch, BatchedEpochs, EpochOptions
from shardwright.loaders.reading import Draws, Reading
from shardwright.loaders.source import DataSource
from shardwright.readers.shard import stored_batch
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

# A read of its own would cost a smaller record about as much as its decoding.
_MAX_SMALL_SIZE = 16 << 10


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
    draws: Draws
    # It reads each example's media on demand, since that may be large.
    media: Iterator[StoredMedia]
    examples: list[Example]  # The other features, decoded. It fills as `media` is read.
    memory: BatchMemory

    def __len__(self) -> int:
        return len(self.draws)

    def map(self, function: Callable[..., Result], *columns: Iterable[Any]) -> list[Result]:
        """Calls `function` with each example's element of `columns`. An error names the example."""
        results = []
        for index, *arguments in zip(self.draws.indexes.tolist(), *columns, strict=True):
            try:
                results.append(function(*arguments))
            except BadInputError as error:
                raise self.dataset.error_at(index, error) from error
            except Exception as error:
                error.add_note(str(self.dataset.error_at(index, error)))
                raise
        return results

    def uniform(self, count: int, stream: int = 0) -> np.ndarray:
        return self.draws.uniform(count, stream)

    def generators(self) -> Iterator[np.random.Generator]:
        return self.draws.generators()


class _Task(NamedTuple):
    """One batch, with its records if they have been read."""

    draws: Draws
    records: Serialized | None = None

    def read(self, dataset: DatasetView, viewed: str | None) -> Iterable[Example]:
        """If a record is missing or unusual, it reads them one by one, which names a fault."""
        decoder = dataset.selection.column_decoder() if self.records else None
        batch = stored_batch(decoder, self.records) if decoder and self.records else None
        if batch is not None:
            return examples_of([batch], dataset.fields)
        return (dataset.read(index, viewed) for index in self.draws.indexes.tolist())

    def part(self, which: slice) -> "_Task":
        records = self.records and self.records._replace(spans=self.records.spans[which])
        return _Task(self.draws[which], records)

    def followed_by(self, later: "_Task") -> "_Task":
        """Two windows are not joined, since that would hold on to both."""
        return _Task(self.draws.followed_by(later.draws))


def _from_windows(reading: Reading) -> Iterator[_Task]:
    """Small records are read many batches at a time, and a thread reads the next of those."""
    dataset = reading.dataset
    can_decode = dataset.selection.column_decoder() is not None

    def read(window: Draws) -> _Task:
        return _Task(window, dataset.read_serialized(window.indexes) if can_decode else None)

    begun: _Task | None = None
    for window in concurrency.ordered_map(read, reading.windows(), threads=1):
        start = 0
        for stop in (np.flatnonzero(window.draws.is_last) + 1).tolist():
            task = window.part(slice(start, stop))
            yield begun.followed_by(task) if begun else task
            begun, start = None, stop
        if start < len(window.draws):
            rest = _Task(window.draws[start:])
            begun = begun.followed_by(rest) if begun else rest


class MediaLoader(BatchedEpochs):
    """Each iteration is one epoch of batches, in which the feature `field` is decoded."""

    _takes_views = False  # Whether `_decode` accepts a memoryview in place of bytes.

    def __init__(
        self,
        source: DataSource,
        field: Field,
        options: EpochOptions,
        *,
        batch_size: int,
        drop_remainder: bool,
        workers: int | None,
    ) -> None:
        super().__init__(source, options, batch_size, drop_remainder)
        if workers is not None:
            check_int("workers", workers)
        self._field = field
        self._workers = workers
        is_small = source.view.mean_example_size() <= _MAX_SMALL_SIZE
        self._reads_windows = is_small and not self._takes_views
        self._also_encoded: Sequence[Field] = ()  # `_decode` takes these as they are stored.

    def _decode(self, batch: StoredBatch) -> Batch:
        """Returns the arrays that replace the media feature. It runs on several threads at once."""
        raise NotImplementedError

    def _read(self, reading: Reading) -> Generator[Batch, None, None]:
        encoded = (self._field, *self._also_encoded)
        others = [field for field in self._dataset.fields if field not in encoded]
        decode_others = make_decoder(others, self._dataset.decodes_media)
        load = functools.partial(self._load, reading, BatchMemory(), decode_others)
        tasks = _from_windows(reading) if self._reads_windows else map(_Task, reading.batches())
        return concurrency.ordered_map(load, tasks, thread_count(self._workers))

    def _load(
        self,
        reading: Reading,
        memory: BatchMemory,
        decode_others: Callable[[Example], Example] | None,
        task: _Task,
    ) -> Batch:
        dataset, draws = reading.dataset, task.draws
        examples: list[Example] = []
        viewed = self._field.name if self._takes_views else None

        def media() -> Iterator[StoredMedia]:
            for index, example in zip(
                draws.indexes.tolist(), task.read(dataset, viewed), strict=True
            ):
                value = self._media_of(index, example)
                examples.append({**example, self._field.name: None})
                if decode_others:
                    try:
                        decode_others(examples[-1])
                    except BadInputError as error:
                        raise dataset.error_at(index, error) from error
                yield value

        decoded = self._decode(StoredBatch(dataset, draws, media(), examples, memory))
        columns: Batch = {}
        for field in self._dataset.fields:
            if field == self._field:
                columns.update(decoded)
            elif field.name not in decoded:
                columns[field.name] = _column(field, examples)
        return columns

    def _media_of(self, index: int, example: Example) -> StoredMedia:
        value = example[self._field.name]
        if value is None:
            raise self._dataset.error_at(index, BadInputError(f"the {self._field.name} is null"))
        return value


def thread_count(workers: int | None) -> int:
    """By default, the workers of a DataLoader divide the cores among them."""
    worker = processes.worker()
    readers = worker.num_workers if worker else 1
    return workers or max(1, concurrency.core_count() // readers)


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
