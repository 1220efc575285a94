"""`DatasetView`: the internal interface to stored examples, on which every reader is built.

The public `Dataset` wraps a view, and offers only the part of it that users may rely on.
"""

import bisect
import collections
import contextlib
import copy
import itertools
import resource
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardwright import storage
from shardwright.errors import BadInputError, DatasetError, UsageError
from shardwright.formats import Format
from shardwright.formats.manifest import FILE_NAME, ExternalShard, Manifest, Shard, find
from shardwright.formats.serialized import ColumnDecoder, Serialized, Stored, examples_of
from shardwright.readers.caching import cached_shards
from shardwright.readers.shard import MAX_BATCHED_SIZE, MAX_GAP, ShardReader, stored_batch
from shardwright.schema.decoding import make_decoder
from shardwright.schema.field import MEDIA, Example, Field, walk
from shardwright.storage import checksums
from shardwright.storage.cache import Cache
from shardwright.storage.input_file import InputFile
from shardwright.util import concurrency

Result = TypeVar("Result")

_MAX_OPEN_FILES = 256
# A manifest has only the compressed size. A high guess costs little, and a low one costs memory.
_ASSUMED_EXPANSION = 16
_MIN_BATCH = 32  # Fewer examples take less time one by one.
_WINDOW_SIZE = 1 << 20  # The bytes of a slice with a step that are read at a time.
# The readers of this process that may hold a local file open, oldest first.
_OPEN_READERS: collections.OrderedDict[weakref.ref[ShardReader], None] = collections.OrderedDict()


class Span(NamedTuple):
    """Consecutive examples of one shard."""

    shard: Shard
    start: int
    stop: int


class _Run(NamedTuple):
    shard: Shard
    positions: np.ndarray  # They are sorted, and count from the start of the shard.


class _ManifestWatch:
    """Detects an overwrite, after which a shard may still have the same size, tail and index."""

    def __init__(self, folder: str, opened: Manifest) -> None:
        self._folder, self._opened = folder, opened
        self._version: object = None
        self._reading = concurrency.ProcessLock()

    def check_unchanged(self) -> None:
        try:
            file = storage.get_filesystem(self._folder).open(storage.join(self._folder, FILE_NAME))
        except FileNotFoundError as error:
            raise self._replaced() from error
        with self._reading.get():
            if file.version != self._version:
                stored = find(self._folder)
                if not stored or stored.splits != self._opened.splits:
                    raise self._replaced()
                self._version = file.version

    def _replaced(self) -> DatasetError:
        return DatasetError(f"{self._folder} was replaced or removed; open it again")


class Selection:
    """The examples of a split expression, with a reader for each shard that holds some."""

    def __init__(
        self,
        folder: str,
        manifest: Manifest,
        spans: Sequence[Span],
        fields: tuple[Field, ...],
        cache: Cache | None = None,
    ) -> None:
        self.cache = cache
        self.folder = folder
        self.manifest = manifest
        self.fields = fields  # Only these fields are read.
        self._spans = spans
        self._starts = [0, *itertools.accumulate(span.stop - span.start for span in spans)]
        self._is_local = not storage.get_filesystem(folder).remote  # Only then are files held open.
        self._format: Format | None = None
        self._watch = _ManifestWatch(folder, manifest)
        self._readers: dict[str, ShardReader] = {}
        self._cached = cached_shards(cache, folder, manifest, [span.shard for span in spans])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.manifest, self._spans, self.fields, self.cache)

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, position: int) -> tuple[ShardReader, int]:
        number = bisect.bisect_right(self._starts, position) - 1
        span = self._spans[number]
        return self.reader(span.shard), span.start + position - self._starts[number]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """Yields the parts of shards that hold the positions from `start` to `stop`."""
        for span, first in zip(self._spans, self._starts, strict=False):
            shift = span.start - first
            part = Span(span.shard, max(span.start, start + shift), min(span.stop, stop + shift))
            if part.start < part.stop:
                yield part

    def read_runs(
        self, positions: np.ndarray, read: Callable[[ShardReader, np.ndarray], Result]
    ) -> list[Result]:
        """Divides sorted positions into runs within shards, and calls `read` on each, in order."""
        cuts = itertools.pairwise(positions.searchsorted(self._starts).tolist())
        parts = [
            _Run(span.shard, positions[low:high] + (span.start - first))
            for span, first, (low, high) in zip(self._spans, self._starts, cuts, strict=False)
            if low < high
        ]

        def plan(part: _Run) -> list[_Run]:
            planned = self.reader(part.shard).plan_reads(part.positions)
            return [_Run(part.shard, run) for run in planned]

        def read_run(run: _Run) -> Result:
            return read(self.reader(run.shard), run.positions)

        runs = itertools.chain.from_iterable(concurrency.prefetched(plan, parts, self.requests))
        return list(concurrency.prefetched(read_run, runs, self.requests))

    @property
    def requests(self) -> int:
        """The number of reads that are worth having in flight."""
        return storage.get_filesystem(self.folder).parallel_requests

    def column_decoder(self) -> ColumnDecoder | None:
        """Returns the decoder of `ShardReader.read_serialized`, which is one for all shards."""
        return self.reader(self._spans[0].shard).column_decoder() if self._spans else None

    def reader(self, shard: Shard) -> ShardReader:
        # Each step here is atomic. A lock is avoided, since a fork could copy it while it is held.
        reader = self._readers.get(shard.name)
        if reader is None:
            reader = self._readers.setdefault(shard.name, self._make_reader(shard))
        if self._is_local and weakref.ref(reader) not in _OPEN_READERS:
            _make_room_for(reader)
        return reader

    def owner(self, shard: Shard) -> "Selection":
        """Returns the selection of the one dataset that holds a shard."""
        return self

    def manifest_bytes(self) -> bytes:
        """Returns the manifest's file, or raises if it is no longer the one that was opened."""
        self._watch.check_unchanged()
        data = storage.read(storage.join(self.folder, FILE_NAME))
        self._watch.check_unchanged()
        return data

    def content_digest(self) -> str:
        """Returns the fingerprint of the content. For external files, it reads them."""
        shards = [span.shard for span in self._spans if isinstance(span.shard, ExternalShard)]
        files = (InputFile(self.folder, where) for shard in shards for where in shard.ranges)
        return self.manifest.content_digest or checksums.digest([f.fingerprint() for f in files])

    def _make_reader(self, shard: Shard) -> ShardReader:
        cached = self._cached.get(shard.name)
        if isinstance(shard, ExternalShard):
            return ShardReader(self.folder, shard, shard.create_parser(self.fields), cached=cached)
        self._format = self._format or self.manifest.shard_format(self.fields)
        return ShardReader(self.folder, shard, self._format, self._watch.check_unchanged, cached)

    def close(self) -> None:
        for reader in list(self._readers.values()):
            reader.close()


def _make_room_for(reader: ShardReader) -> None:
    """Closes the oldest shards, so that all datasets use at most a quarter of the descriptors."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # It is negative if there is no limit.
    limit = min(_MAX_OPEN_FILES, allowed // 4) if allowed > 0 else _MAX_OPEN_FILES
    _OPEN_READERS[weakref.ref(reader)] = None
    with contextlib.suppress(KeyError):  # Another thread has made room.
        while len(_OPEN_READERS) > limit:
            reference, _ = _OPEN_READERS.popitem(last=False)
            oldest = reference()
            if oldest:
                oldest.close()


class DatasetView:
    """Some positions of a `Selection`. An index counts the view's own examples from 0.

    A stored example has the values that the formats hold. `decode` turns one into what users get.
    """

    def __init__(self, selection: Selection, positions: range, decodes_media: bool) -> None:
        self.selection = selection
        self.positions = positions
        self.decodes_media = decodes_media
        self.path, self.manifest = selection.folder, selection.manifest
        self.fields = selection.fields
        self._decoder = make_decoder(selection.fields, decodes_media)
        self._mean_size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetView, (self.selection, self.positions, self.decodes_media)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, key: slice) -> "DatasetView":
        return DatasetView(self.selection, self.positions[key], self.decodes_media)

    def __iter__(self) -> Iterator[Example]:
        return self._decode_all(self.read_stored(), range(len(self)))

    def take(self, indexes: np.ndarray) -> list[Example]:
        """Returns the values that users get. A repeated index gives a dict of its own."""
        return list(self.take_lazily(indexes))

    def take_lazily(self, indexes: np.ndarray, arrays: bool = False) -> Iterator[Example]:
        """Reads the examples now, and decodes and lets go of each one when its turn comes.

        With `arrays`, tensors are NumPy arrays even if media is not decoded.
        """
        stored = collections.deque(self._read_at(indexes))
        in_turn = (stored.popleft() for _ in range(len(stored)))
        return self._decode_all(in_turn, indexes.tolist(), arrays)

    def read(self, index: int, viewed: str | None = None) -> Example:
        """Returns one stored example. The bytes of the field `viewed` may be memoryviews."""
        reader, position = self.selection.locate(self.positions[index])
        return reader.read(position, viewed)

    def read_many(self, indexes: np.ndarray) -> list[Example]:
        """Returns stored examples, with few reads. A repeated index gives a dict of its own."""
        return list(examples_of(self._read_at(indexes), self.fields))

    def _read_at(self, indexes: np.ndarray) -> Iterable[Stored]:
        if self._are_scattered(indexes):
            return map(self.read, indexes.tolist())
        is_worthwhile = len(indexes) >= _MIN_BATCH and self.mean_example_size() <= MAX_BATCHED_SIZE
        decoder = self.selection.column_decoder() if is_worthwhile else None
        records = self.read_serialized(indexes) if decoder else None
        batch = stored_batch(decoder, records) if decoder and records else None
        if batch is not None:
            return [batch]
        runs, places = self._read_runs(indexes, ShardReader.read_run)
        examples = list(itertools.chain.from_iterable(runs))
        is_repeat = np.ones(len(places), bool)
        is_repeat[np.unique(places, return_index=True)[1]] = False
        pairs = zip(map(examples.__getitem__, places.tolist()), is_repeat.tolist(), strict=True)
        return [copy.deepcopy(example) if again else example for example, again in pairs]

    def _are_scattered(self, indexes: np.ndarray) -> bool:
        """Whether most need a read of their own, on a disk, where planning it costs as much."""
        # Only a plan finds the examples that share a compressed block, which may be large.
        if self.selection.requests > 1 or self._is_compressed:
            return False
        gaps = np.diff(np.sort(indexes)) * abs(self.positions.step) * self.mean_example_size()
        return 3 * int(np.count_nonzero(gaps > MAX_GAP)) >= len(gaps)

    def read_serialized(self, indexes: np.ndarray) -> Serialized | None:
        """Returns checked records, or None if `read_many` must read them."""
        runs, places = self._read_runs(indexes, ShardReader.read_serialized)
        valid = [run for run in runs if run]
        return Serialized.concatenate(valid).take(places) if len(valid) == len(runs) else None

    def _read_runs(
        self, indexes: np.ndarray, read: Callable[[ShardReader, np.ndarray], Result]
    ) -> tuple[list[Result], np.ndarray]:
        """Also returns the place of each index among the examples of the runs."""
        positions = self.positions.start + self.positions.step * indexes
        distinct, places = np.unique(positions, return_inverse=True)
        return self.selection.read_runs(distinct, read), places

    def read_all(self) -> Iterator[Example]:
        """Yields the stored examples in order."""
        return examples_of(self.read_stored(), self.fields)

    def read_stored(self) -> Iterator[Stored]:
        """Yields stored batches in order, or single examples of large or unusual records."""
        spans = self.spans()
        if spans is not None:
            for shard, start, stop in spans:
                yield from self.selection.reader(shard).read_stored(start, stop)
            return
        size = max(1, _WINDOW_SIZE // self.unpacked_example_size())
        for start in range(0, len(self), size):
            indexes = np.arange(start, min(start + size, len(self)))
            try:
                stored = self._read_at(indexes)
            except DatasetError:  # It comes again in its place, after the examples before it.
                stored = map(self.read, indexes.tolist())
            yield from stored

    def _decode_all(
        self, stored: Iterable[Stored], indexes: Iterable[int], arrays: bool = False
    ) -> Iterator[Example]:
        if self.decodes_media and any(field.kind in MEDIA for field in walk(self.fields)):
            yield from map(self.decode, examples_of(stored, self.fields), indexes)
            return
        decoder = make_decoder(self.fields, False, arrays) if arrays else self._decoder
        for found in stored:
            if isinstance(found, dict):
                yield decoder(found) if decoder else found  # Only media can fail.
            else:
                from shardwright.schema import batch_rows  # Late: only a batch needs pyarrow.

                for part in batch_rows.slices(found):
                    yield from batch_rows.to_decoded(
                        part, self.fields, arrays or self.decodes_media
                    )

    def decode(self, example: Example, index: int) -> Example:
        """Converts the stored example at `index`, in place, to the values that users get."""
        try:
            return self._decoder(example) if self._decoder else example
        except BadInputError as error:
            raise self.error_at(index, error) from error

    def spans(self) -> list[Span] | None:
        """Returns the parts of shards that hold the examples, or None for a slice with a step."""
        if self.positions.step != 1:
            return None
        return list(self.selection.spans(self.positions.start, self.positions.stop))

    def mean_example_size(self) -> int:
        """Returns the bytes that an example takes in the shards, on average."""
        # A cached_property would take a lock, which a fork could copy while it is held.
        self._mean_size = self._mean_size or self._measure_mean_size()
        return self._mean_size

    def unpacked_example_size(self) -> int:
        """Returns a guess at the mean bytes of an example in memory, which is rather too high."""
        return self.mean_example_size() * (_ASSUMED_EXPANSION if self._is_compressed else 1)

    @property
    def _is_compressed(self) -> bool:
        return self.manifest.settings["compression"] != "none"

    def _measure_mean_size(self) -> int:
        shards = [span.shard for span in self.selection.spans(0, len(self.selection))]
        size = sum(shard.size for shard in shards)
        examples = sum(shard.examples for shard in shards)
        return max(1, size // max(1, examples))

    def fingerprint(self) -> str:
        """Identifies the same examples of the same shards, wherever they are stored."""
        spans = self.selection.spans(0, len(self.selection))
        parts = [
            (shard.name, shard.size, shard.crc32c, start, stop) for shard, start, stop in spans
        ]
        return checksums.digest([parts, repr(self.positions)])[:16]

    def error_at(self, index: int, error: Exception) -> DatasetError:
        """Returns `error` with the shard, the record and the file name of the example."""
        reader, position = self.selection.locate(self.positions[index])
        example = self.read(index)
        filename = example.get("filename", example.get("sequence_id"))
        origin = f" ({filename})" if isinstance(filename, str) else ""
        return DatasetError(f"{reader.path}, record {position}{origin}: {error}")

    def close(self) -> None:
        self.selection.close()


class OpenDataset:
    """The base class of the public `Dataset`, through which the loaders reach its view."""

    def __init__(self, view: DatasetView) -> None:
        self._view = view


def view_of(dataset: OpenDataset) -> DatasetView:
    """Returns the view of a dataset that a user has passed in."""
    if not isinstance(dataset, OpenDataset):
        raise UsageError(f"Give a dataset that shardwright.open returned, not {dataset!r}")
    return dataset._view  # noqa: SLF001
