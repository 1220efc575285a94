"""One process's part of one pass: which examples it gives, and the view that it reads them from."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shardwright import storage
from shardwright.loaders import ranks, shuffles
from shardwright.loaders.order import EpochOrder, Picks
from shardwright.loaders.processes import Rank
from shardwright.loaders.ranks import Steps
from shardwright.readers.read_ahead import Download, ReadAhead
from shardwright.readers.view import DatasetView
from shardwright.storage.sharing import Team

# The ranks together download this far ahead, so that a round arrives during the one before it.
_AHEAD_BYTES, _MIN_AHEAD_BYTES = 128_000_000, 32_000_000
_PLANNED_BYTES = 32_000_000  # A loader of batches plans, and frees, this much at a time.
_DOUBLE_BITS = 53
_ARRAYS = ("positions", "indexes", "offsets", "cycles", "untils", "is_last")


@dataclasses.dataclass(frozen=True)
class Draws:
    """Examples in the order in which a process gives them. Each array has an element for each."""

    seed: int
    positions: np.ndarray  # In the epoch's order.
    indexes: np.ndarray  # Of the records, in the loader's view.
    offsets: np.ndarray  # Of the units within their records.
    cycles: np.ndarray  # How often each was drawn before. Without a mixture, it is the epoch.
    untils: np.ndarray  # Each record has given all its units before this position.
    is_last: np.ndarray  # Whether it ends a batch.
    downloads: frozenset[Download]  # They stay in memory as long as the draws do.

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, which: slice) -> "Draws":
        arrays = {name: getattr(self, name)[which] for name in _ARRAYS}
        return Draws(self.seed, downloads=self.downloads, **arrays)

    def followed_by(self, later: "Draws") -> "Draws":
        arrays = {name: np.append(getattr(self, name), getattr(later, name)) for name in _ARRAYS}
        return Draws(self.seed, downloads=self.downloads | later.downloads, **arrays)

    def uniform(self, count: int, stream: int = 0) -> np.ndarray:
        """Returns `count` numbers in [0, 1) for each example, whatever its batch and its rank.

        Args:
          count: the length of each example's row.
          stream: another one gives independent numbers.
        """
        keys = np.full(len(self), shuffles.key_of(self.seed, stream, 0, 1), np.uint64)
        for numbers in (self.cycles, self.indexes, self.offsets):
            keys = shuffles.scrambled(keys + numbers.astype(np.uint64))
        bits = shuffles.scrambled(keys[:, None] + np.arange(count, dtype=np.uint64))
        return (bits >> np.uint64(64 - _DOUBLE_BITS)) / 2.0**_DOUBLE_BITS

    def generators(self) -> Iterator[np.random.Generator]:
        """Yields a generator for each example, whatever its batch and its rank."""
        for numbers in np.column_stack([self.cycles, self.indexes, self.offsets + 1]).tolist():
            yield np.random.default_rng([self.seed, *numbers])


class Turns(NamedTuple):
    """The steps that one process gives: every `workers`-th from `first` on."""

    first: int = 0
    workers: int = 1
    team: Team | None = None  # The rank's workers all need the same runs, and download them once.


class _Share(NamedTuple):
    """A rank's part of some steps."""

    picks: Picks
    steps: np.ndarray  # That of each pick.
    is_stray: np.ndarray  # Whether it is from a lane of another rank.

    def followed_by(self, later: "_Share") -> "_Share":
        return _Share(
            Picks(*map(np.append, self.picks, later.picks)),
            np.append(self.steps, later.steps),
            np.append(self.is_stray, later.is_stray),
        )


class _Window(NamedTuple):
    stop: int
    picks: Picks  # Those of the rank.
    is_last: np.ndarray
    is_stray: np.ndarray
    is_own: np.ndarray | slice  # Which of them this worker gives.


class Reading:
    """A loader reads `dataset` at the indexes of `batches` or of `windows`.

    Attributes:
      dataset: the loader's view. From a bucket, it is served by what has been read ahead.
      requests: how many of its reads are worth having in flight.
      in_use: the records that have more units to give soon, each with the position of its last.
    """

    def __init__(
        self, view: DatasetView, order: EpochOrder, steps: Steps, rank: Rank, turns: Turns
    ) -> None:
        self._order, self._steps, self._rank, self._turns = order, steps, rank, turns
        self._unit_bytes = sum(each.unit_bytes * each.share for each in order.parts) / order.size
        files = storage.get_filesystem(view.path)
        self._ahead = ReadAhead(view, turns.team) if files.remote else None
        self.dataset = self._ahead.view if self._ahead else view
        is_direct = not all(part.is_read_ahead for part in order.parts)
        self.in_use: dict[int, int] = {}
        self.requests = files.parallel_requests if is_direct else 1

    def windows(self) -> Iterator[Draws]:
        """Yields examples that are worth reading together. A batch can span two windows."""
        return self._drawn(self._plan(self._steps.stop))

    def batches(self) -> Iterator[Draws]:
        most = max(1, int(_PLANNED_BYTES * self._rank.world_size / self._unit_bytes))
        begun: Draws | None = None
        for window in self._drawn(self._plan(most)):
            self._note_records_in_use(window)
            start = 0
            for stop in (np.flatnonzero(window.is_last) + 1).tolist():
                yield begun.followed_by(window[:stop]) if begun else window[start:stop]
                begun, start = None, stop
            if start < len(window):
                begun = begun.followed_by(window) if begun else window[start:]

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()

    def _note_records_in_use(self, window: Draws) -> None:
        if not any(part.has_few_records_in_use for part in self._order.parts):
            return
        for index in [each for each, until in self.in_use.items() if until < window.positions[0]]:
            del self.in_use[index]
        by_time = np.argsort(window.untils)
        pairs = zip(window.indexes[by_time].tolist(), window.untils[by_time].tolist(), strict=True)
        self.in_use.update(pairs)

    def _plan(self, most: int) -> Iterator[_Window]:
        steps, turns = self._steps, self._turns
        readers = self._rank.world_size * turns.workers
        # The workers plan the same windows, so that they ask for the same downloads.
        start = steps.bound(turns.first - turns.first % turns.workers)
        while start < steps.stop:
            end = self._order.window_end(start + steps.size - 1, readers)
            stop = min(end, start + max(most, steps.size), steps.stop)
            first, last = steps.step_at(start), steps.step_at(stop - 1)
            picks, numbers, is_stray = self._of_rank(first, last + 1)
            is_last = np.diff(numbers, append=-1) != 0
            inside = slice(*picks.positions.searchsorted([start, stop]))
            is_own: np.ndarray | slice = slice(None)
            if turns.workers > 1:
                is_own = (numbers[inside] - turns.first) % turns.workers == 0
            yield _Window(stop, picks.select(inside), is_last[inside], is_stray[inside], is_own)
            start = stop

    def _of_rank(self, first: int, stop: int) -> _Share:
        """Returns the rank's picks in a range of steps. Only the last two steps may be short."""
        full = max(first, min(stop, len(self._steps) - 2))
        start, end, size = self._steps.bound(first), self._steps.bound(full), self._steps.size
        picks = self._order.regular_share(start, end, size, self._rank)
        if picks is None:
            return self._assigned(first, stop)
        numbers = np.arange(first, full).repeat(size // self._rank.world_size)
        regular = _Share(picks, numbers, np.zeros(len(numbers), bool))
        return regular if full == stop else regular.followed_by(self._assigned(full, stop))

    def _assigned(self, first: int, stop: int) -> _Share:
        bounds = self._steps.bounds(first, stop + 1)
        sizes, world_size = np.diff(bounds), self._rank.world_size
        picks = self._order.picks(int(bounds[0]), int(bounds[-1]))
        numbers = np.arange(first, stop).repeat(sizes)
        if world_size == 1:
            return _Share(picks, numbers, np.zeros(len(numbers), bool))
        wishes = self._order.wishes(picks, bounds[:-1].repeat(sizes), world_size)
        own = np.flatnonzero(ranks.assign(wishes, sizes, world_size) == self._rank.number)
        wished = wishes.ranks[own]
        is_stray = (wished != self._rank.number) & (wished != ranks.ANY_RANK)
        return _Share(picks.select(own), numbers[own], is_stray)

    def _drawn(self, windows: Iterable[_Window]) -> Iterator[Draws]:
        """Yields each window once the downloads of those that follow it have begun."""
        ahead = max(_AHEAD_BYTES, _MIN_AHEAD_BYTES * self._rank.world_size) / self._unit_bytes
        planned: collections.deque[tuple[int, Draws]] = collections.deque()
        for window in windows:
            planned.append((window.stop, self._draws(window)))
            while planned and (not self._ahead or window.stop - planned[0][0] >= ahead):
                yield from filter(len, [planned.popleft()[1]])
        while planned:
            yield from filter(len, [planned.popleft()[1]])

    def _draws(self, window: _Window) -> Draws:
        order, own = self._order, window.picks.select(window.is_own)
        downloads: frozenset[Download] = frozenset()
        if self._ahead:
            stretches = order.stretches(window.picks, window.is_stray, self._rank.world_size)
            downloads = self._ahead.hold(stretches, window.stop)
        is_last = window.is_last[window.is_own]
        return Draws(order.seed, own.positions, *order.records(own), is_last, downloads)
