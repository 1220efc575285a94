"""Reads windows of steps from RLDS episodes.

Where the format allows it, only the bytes of a window are read, by the marks of a `StepIndex`.
Otherwise a whole episode is decoded, and is kept for the windows that follow.
"""

import collections
import functools
import math
import os
import struct
import sys
import time
import zlib
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from shardwright.errors import BadInputError
from shardwright.formats.tfrecord.steps import STEPS, step_columns
from shardwright.readers.shard import ShardReader
from shardwright.readers.step_index import StepIndex
from shardwright.readers.view import DatasetView
from shardwright.storage.checksums import extend_crc32c
from shardwright.util import concurrency, terminal

Value = TypeVar("Value")
# The stored values of one feature: those of the first window in order, then those of the next.
Values = Sequence[Any] | np.ndarray

_MARK = struct.Struct("<II")
_PATIENCE_SECONDS = 10
_HELD_MARKS_BYTES = 64 << 20
_HELD_EPISODES_BYTES = 256 << 20


class Windows(NamedTuple):
    lengths: np.ndarray  # Of each window's episode.
    values: dict[str, Values]


class _Episode(NamedTuple):
    number: int  # Its index in the view.
    reader: ShardReader
    position: int  # In the shard.
    steps: StepIndex
    length: int


class _Run(NamedTuple):
    """Consecutive offsets of one feature, whose steps are one range of bytes."""

    name: str
    first: int
    last: int


class _Recent(Generic[Value]):
    """Keeps the most recently used values, up to a total size. Threads can share it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._held: collections.OrderedDict[int, tuple[Value, int]] = collections.OrderedDict()
        self._lock = concurrency.ProcessLock()

    def get(
        self, key: int, make: Callable[[], tuple[Value, int]], in_use: Container[int] = ()
    ) -> Value:
        """`make` returns a value and its size. The keys `in_use` are kept beyond the limit."""
        with self._lock.get():
            if key in self._held:
                self._held.move_to_end(key)
                return self._held[key][0]
        value, size = make()
        with self._lock.get():
            if key not in self._held:
                self._held[key] = value, size
                self._size += size
            while self._size > self._limit and len(self._held) > 1:
                if next(iter(self._held)) in in_use:
                    break
                self._size -= self._held.popitem(last=False)[1][1]
        return value


class StepIndexes:
    """The index of each shard that has been asked for, by the shard's path."""

    def __init__(self) -> None:
        self._by_path: dict[str, StepIndex] = {}

    def __getitem__(self, path: str) -> StepIndex:
        return self._by_path[path]

    def can_read_parts(self, view: DatasetView, names: Sequence[str]) -> bool:
        """Whether every shard of the view lets these features be read a step at a time."""
        return all(index.layout and index.places.keys() >= set(names) for index in self._of(view))

    def count_steps(self, view: DatasetView) -> np.ndarray:
        """Returns the length of each episode. It indexes the shards that the cache lacks."""
        if not len(view):
            return np.empty(0, np.int64)
        indexes = self._of(view)
        # Processes that share a cache begin at different shards, and so divide the work.
        first = os.getpid() * 7919 % len(indexes)
        in_turn = indexes[first:] + indexes[:first]
        note_after = time.monotonic() + _PATIENCE_SECONDS
        for _ in concurrency.ordered_map(_lengths, in_turn, concurrency.core_count()):
            if time.monotonic() > note_after:
                terminal.tell(
                    f"Note: the steps of {view.path} are being indexed, which is done once."
                )
                note_after = math.inf
        low, high = _extent(view)
        spans = view.selection.spans(low, high)
        parts = [
            its.lengths[span.start : span.stop] for its, span in zip(indexes, spans, strict=True)
        ]
        return np.concatenate(parts)[:: view.positions.step]

    def _of(self, view: DatasetView) -> list[StepIndex]:
        indexes = []
        for shard, _, _ in view.selection.spans(*_extent(view)):
            owner = view.selection.owner(shard)
            path = shard.path(owner.folder)
            if path not in self._by_path:
                self._by_path[path] = StepIndex(owner, shard)
            indexes.append(self._by_path[path])
        return indexes


class WindowReader:
    """Reads the windows of one pass. Threads can share it.

    Args:
      view: the episodes, whose steps `indexes` has counted.
      indexes: those of its shards.
      offsets: the steps to read of each feature, which count from a window's own step. One that is
        outside the episode gives its first or its last step.
      requests: how many windows to read at once.
      in_use: the episodes that later windows will need.
    """

    def __init__(
        self,
        view: DatasetView,
        indexes: StepIndexes,
        offsets: Mapping[str, np.ndarray],
        requests: int,
        in_use: Container[int],
    ) -> None:
        self._requests, self._in_use = requests, in_use
        self._view, self._indexes, self._offsets = view, indexes, offsets
        self._columns = {column.key: column for column in step_columns(view.fields)}
        self._runs = [run for name, its in offsets.items() for run in _runs(name, its)]
        self._marks = _Recent[bytes](_HELD_MARKS_BYTES)
        self._episodes = _Recent[dict[str, list[Any]]](_HELD_EPISODES_BYTES)

    def read(self, indexes: np.ndarray, steps: np.ndarray) -> Windows:
        """Takes the episode and the step of each window."""
        episodes = list(map(self._locate, indexes.tolist()))
        lengths = np.array([episode.length for episode in episodes])
        values = self._read_parts(episodes, steps, lengths)
        return Windows(lengths, values or self._read_whole(episodes, steps, lengths))

    def _locate(self, index: int) -> _Episode:
        reader, position = self._view.selection.locate(self._view.positions[index])
        steps = self._indexes[reader.path]
        return _Episode(index, reader, position, steps, int(steps.lengths[position]))

    def _read_parts(
        self, episodes: Sequence[_Episode], steps: np.ndarray, lengths: np.ndarray
    ) -> dict[str, Values] | None:
        """Returns None unless the bytes of every window were found and have their checksums."""
        ends = np.array([(run.first, run.last) for run in self._runs])
        # For each window and run, the first step and the step after the last.
        bounds = (steps[:, None, None] + ends).clip(0, lengths[:, None, None] - 1)
        bounds[..., 1] += 1
        pieces = []
        windows = zip(episodes, bounds.tolist(), strict=True)
        for found in concurrency.prefetched(
            lambda w: self._read_pieces(*w), windows, self._requests
        ):
            if found is None:
                return None
            pieces.append(found)
        values = {}
        for name, offsets in self._offsets.items():
            own = [number for number, run in enumerate(self._runs) if run.name == name]
            column = self._columns[f"{STEPS}/{name}"]
            try:
                decoded = column.decode([its[number] for its in pieces for number in own])
            except (ValueError, zlib.error):  # The ordinary decoder names the fault.
                return None
            firsts, stops = bounds[:, own, 0], bounds[:, own, 1]
            places = np.cumsum(stops - firsts).reshape(firsts.shape) - stops
            runs = ends[own, 0].searchsorted(offsets, "right") - 1
            wanted = (places[:, runs] + clipped(steps, offsets, lengths)).ravel()
            is_array = isinstance(decoded, np.ndarray)
            values[name] = decoded[wanted] if is_array else [decoded[n] for n in wanted.tolist()]
        return values

    def _read_pieces(self, episode: _Episode, bounds: list[list[int]]) -> list[bytes] | None:
        """Returns the bytes of each run of one window."""
        index = episode.steps
        if not index.layout:
            return None
        low, high = min(bounds)[0], max(stop for _, stop in bounds)
        marks = self._read_marks(episode, low, high)
        if len(marks) != (high - low + 1) * index.row_size:
            return None
        file, block = episode.reader.block_at(episode.position)
        pieces = []
        for run, (first, stop) in zip(self._runs, bounds, strict=True):
            at = index.places.get(run.name)
            if at is None:
                return None
            start, crc_before = _MARK.unpack_from(marks, (first - low) * index.row_size + at)
            end, crc_after = _MARK.unpack_from(marks, (stop - low) * index.row_size + at)
            if not 0 < start < end <= block.size:
                return None
            pieces.append(index.layout.read_part(file, block, start, end))
            if extend_crc32c(crc_before, pieces[-1]) != crc_after:
                return None
        return pieces

    def _read_marks(self, episode: _Episode, first: int, stop: int) -> bytes:
        index = episode.steps
        if not index.is_remote:
            return index.read_marks(episode.position, first, stop)

        def make() -> tuple[bytes, int]:
            marks = index.make_marks(episode.reader, episode.position)
            data = (
                marks.tobytes() if marks is not None and len(marks) == episode.length + 1 else b""
            )
            return data, len(data)

        marks = self._marks.get(episode.number, make)
        return marks[first * index.row_size : (stop + 1) * index.row_size]

    def _read_whole(
        self, episodes: Sequence[_Episode], steps: np.ndarray, lengths: np.ndarray
    ) -> dict[str, Values]:
        wanted = {
            name: clipped(steps, its, lengths).tolist() for name, its in self._offsets.items()
        }
        values: dict[str, list[Any]] = {name: [] for name in wanted}
        for number, episode in enumerate(episodes):
            decode = functools.partial(self._decode, episode)
            columns = self._episodes.get(episode.number, decode, self._in_use)
            for name, column in columns.items():
                values[name] += [column[step] for step in wanted[name][number]]
        return dict(values)

    def _decode(self, episode: _Episode) -> tuple[dict[str, list[Any]], int]:
        """Returns the wanted features of a whole episode, and about how many bytes they take."""
        steps = episode.reader.read(episode.position)[STEPS]
        if len(steps) != episode.length:
            problem = f"it has {len(steps)} steps, and its index says {episode.length}"
            raise self._view.error_at(episode.number, BadInputError(problem))
        columns = {name: [_at(step, name) for step in steps] for name in self._offsets}
        return columns, sum(map(_size, columns.values()))


def clipped(steps: np.ndarray, offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the steps of [windows, offsets] that are read."""
    return (steps[:, None] + offsets).clip(0, lengths[:, None] - 1)


def _runs(name: str, offsets: np.ndarray) -> list[_Run]:
    distinct = np.unique(offsets)
    parts = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    return [_Run(name, int(part[0]), int(part[-1])) for part in parts]


def _extent(view: DatasetView) -> tuple[int, int]:
    """Returns the range of the selection that the view spans."""
    if not len(view):
        return 0, 0
    low, high = sorted((view.positions[0], view.positions[-1]))
    return low, high + 1


def _lengths(index: StepIndex) -> np.ndarray:
    return index.lengths


def _at(record: Any, path: str) -> Any:
    """Returns a part of nested records. A name may itself have a slash."""
    if record is None or path in record:
        return record and record[path]
    name = next(name for name in record if path.startswith(f"{name}/"))
    return _at(record[name], path[len(name) + 1 :])


def _size(value: object) -> int:
    if isinstance(value, list):
        return sys.getsizeof(value) + sum(map(_size, value))
    return sys.getsizeof(value) + (value.nbytes if isinstance(value, np.ndarray) else 0)
