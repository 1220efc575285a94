"""The index of the steps in one shard of RLDS episodes: their lengths and their marks.

It is made in one pass that checks every record, and is kept in the cache. Only the lengths are held
in memory. A mark is read when it is needed, and verifies itself along with the steps that it finds.
"""

import contextlib
import functools

import numpy as np

from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.formats import record_parts
from shardwright.formats.manifest import ExternalShard, Shard
from shardwright.formats.tfrecord import steps
from shardwright.readers.shard import ShardReader
from shardwright.readers.view import Selection
from shardwright.storage import checksums
from shardwright.storage.cache import Cache
from shardwright.util import concurrency

_VERSION = 1
_LENGTH = np.dtype("<u4")


class StepIndex:
    """Threads can share it.

    Attributes:
      columns: the features that have marks, in the order of a row of marks.
      places: where the mark of each of those is in a row, by its path inside the steps.
      layout: it is None if the records can only be read whole.
      is_remote: whether the shard is in a bucket, from where whole episodes are read ahead. Marks
        are then made from those, and are not kept in the cache.
    """

    def __init__(self, owner: Selection, shard: Shard) -> None:
        self._owner, self._shard = owner, shard
        self._cache = owner.cache or Cache(storage.cache_folder(), None)
        self.columns = steps.step_columns(owner.manifest.fields)
        self.layout = record_parts.layout_of(owner.manifest.settings) if self.columns else None
        self.is_remote = storage.get_filesystem(owner.folder).remote
        self.row_size = len(self.columns) * steps.MARK.itemsize
        self.places = {
            column.key.removeprefix(f"{steps.STEPS}/"): number * steps.MARK.itemsize
            for number, column in enumerate(self.columns)
        }
        self._read_cached_marks = self._cache.part_reader(self._key("marks"))
        self._uncached_marks: bytes | None = None
        self._indexing = concurrency.ProcessLock()

    def __reduce__(self) -> tuple[object, ...]:
        return StepIndex, (self._owner, self._shard)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The number of steps in each episode."""
        needs_marks = self.layout and not self.is_remote
        if self._shard.steps and not needs_marks:
            return np.array(self._shard.steps.split(), np.int64)
        # The lengths are put last, so they show that the marks were written to their end.
        key = self._key("lengths and marks" if needs_marks else "lengths")
        stored = self._cache.get(key)
        if stored is None:
            stored = np.array(self._index() if needs_marks else self._count(), _LENGTH).tobytes()
            self._cache.put(key, stored)
        return np.frombuffer(stored, _LENGTH).astype(np.int64)

    def read_marks(self, episode: int, first: int, stop: int) -> bytes:
        """Returns the rows of marks from the step `first` to the step `stop`, inclusive."""
        offset = (int(self._first_rows[episode]) + first) * self.row_size
        size = (stop - first + 1) * self.row_size
        while self._uncached_marks is None:
            found = self._read_cached_marks(offset, size)
            if found is not None:
                return found
            with self._indexing.get():
                if self._uncached_marks is None and self._read_cached_marks(0, 0) is None:
                    self._index()  # The cache has let them go.
        return self._uncached_marks[offset : offset + size]

    def make_marks(self, reader: ShardReader, episode: int) -> np.ndarray | None:
        """Reads a whole episode. Returns None if its record is unusual or damaged."""
        if not self.layout:
            return None
        with contextlib.suppress(BadInputError):  # `ShardReader.read` then names the record.
            record, start = self.layout.read_record(*reader.block_at(episode))
            marks = steps.mark_steps(record, self.columns)
            if marks is not None:
                marks["offset"] += start
            return marks
        return None

    def _index(self) -> list[int]:
        """Stores the marks, and returns the lengths. An unusual record gets marks of zeros."""
        reader = self._owner.reader(self._shard)
        lengths, rows = [], []
        for episode in range(self._shard.examples):
            marks = self.make_marks(reader, episode)
            if marks is None:
                length = len(reader.read(episode)[steps.STEPS])
                marks = np.zeros((length + 1, len(self.columns)), steps.MARK)
            lengths.append(len(marks) - 1)
            rows.append(marks.tobytes())
        data = b"".join(rows)
        self._cache.put(self._key("marks"), data)
        if self._cache.get(self._key("marks")) != data:  # It has no room, or cannot be written.
            self._uncached_marks = data
        return lengths

    def _count(self) -> list[int]:
        episodes = self._owner.reader(self._shard).read_range(0, self._shard.examples)
        return [len(episode[steps.STEPS]) for episode in episodes]

    @functools.cached_property
    def _first_rows(self) -> np.ndarray:
        return np.cumsum(self.lengths + 1) - (self.lengths + 1)

    def _key(self, content: str) -> str:
        """Our own shards are known by their checksums, so a copy has the same index."""
        shard = self._shard
        identity: list[object] = [shard.size, shard.crc32c, shard.tail]
        if isinstance(shard, ExternalShard):
            identity += [shard.path(self._owner.folder), shard.where.version]
        columns = [(column.key, column.entries) for column in self.columns]
        return checksums.digest(["steps", _VERSION, content, identity, columns])
