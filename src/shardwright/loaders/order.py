"""The order of an epoch: a pure function of the source, the seed and the epoch.

Each position of the order draws the next unit of one part. A part runs through its shuffle, and
then through another, so that its cycles go on across the epochs of a mixture.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shardwright.loaders import shuffles
from shardwright.loaders.ranks import ANY_RANK, Wishes
from shardwright.loaders.shuffles import Shuffle
from shardwright.loaders.source import DataSource
from shardwright.readers.read_ahead import Stretches
from shardwright.readers.view import DatasetView

# A `GroupedOrder` sorts this many steps at a time. More would pad less, and shuffle less.
_POOL_STEPS = 50

# It returns the number of units in each record, or None if each record is one unit.
CountUnits = Callable[[DatasetView], np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class PartPlan:
    """How every epoch draws from one part of a source."""

    records: range  # Its indexes in the source's view.
    unit_starts: np.ndarray | None  # The first unit of each record, unless records are the units.
    unit_bytes: int
    share: int  # Its draws in an epoch.
    shuffle: Shuffle

    @property
    def is_read_ahead(self) -> bool:
        """Whether whole records are worth downloading before they are needed."""
        is_small = self.unit_bytes * self.shuffle.count <= shuffles.ROUND_BYTES
        return self.unit_starts is None or is_small


def plan_parts(
    source: DataSource, count_units: CountUnits, shuffle: bool, buffer: int | None, in_windows: bool
) -> list[PartPlan]:
    """Plans the parts that have a share. `shuffles.choose_shuffle` describes the last arguments."""
    counts = [count_units(part.view) for part in source.parts]
    lengths = [
        len(part.view) if each is None else int(np.sum(each))
        for part, each in zip(source.parts, counts, strict=True)
    ]
    shares = source.shares(lengths)
    plans = []
    for part, units, length, share in zip(source.parts, counts, lengths, shares, strict=True):
        if not share:
            continue
        fraction = share / sum(shares) if share < sum(shares) else None
        spanned = len(part.view) * abs(part.view.positions.step)
        unit_bytes = max(1, part.view.mean_example_size() * spanned // length)
        own_buffer = buffer and max(1, buffer * share // sum(shares))
        window = own_buffer or shuffles.default_window(unit_bytes, fraction)
        if not shuffle:
            chosen = Shuffle(length, window)
        elif units is not None:
            chosen = shuffles.UniformShuffle(length, window)
        else:
            chosen = shuffles.choose_shuffle(length, unit_bytes, fraction, own_buffer, in_windows)
        starts = None if units is None else np.cumsum(units, dtype=np.int64) - units
        plans.append(PartPlan(part.indexes, starts, unit_bytes, share, chosen))
    return plans


class Picks(NamedTuple):
    """Some positions of an order."""

    positions: np.ndarray
    parts: np.ndarray
    draws: np.ndarray  # Each counts the draws of its part since the start of epoch 0.

    def select(self, which: np.ndarray | slice) -> "Picks":
        return Picks(self.positions[which], self.parts[which], self.draws[which])


class Records(NamedTuple):
    """What some picks have drawn."""

    indexes: np.ndarray  # In the source's view.
    offsets: np.ndarray  # Of the units within those records.
    cycles: np.ndarray  # How often each unit was drawn before.


class _Cycle(NamedTuple):
    """The picks that come from one pass of a part through its shuffle."""

    number: int  # That of the part.
    part: PartPlan
    first_draw: int
    key: int
    which: np.ndarray | slice
    draws: np.ndarray  # They count from `first_draw`.


class EpochOrder:
    """Has `size` positions. Those beyond it start again from the first, to pad the ranks."""

    lag = 0  # How many positions later than its draw a subclass may put a pick.

    def __init__(self, parts: list[PartPlan], seed: int, epoch: int) -> None:
        self.parts, self.seed, self.epoch = parts, seed, epoch
        self.size = sum(part.share for part in parts)

    def picks(self, start: int, stop: int) -> Picks:
        if stop <= self.size:
            return self._picks(start, stop)
        real = self._picks(min(start, self.size), self.size)
        repeated = np.arange(max(start, self.size), stop)
        padding = self._picks(0, min(self.size, stop - self.size)).select(repeated % self.size)
        padding = padding._replace(positions=repeated)
        return Picks(*map(np.append, real, padding))

    def _picks(self, start: int, stop: int) -> Picks:
        """Interleaves the parts evenly: draw k of n is due at (k + 1/2) / n of the epoch."""
        positions = np.arange(start, stop)
        if len(self.parts) == 1:
            return Picks(
                positions, np.zeros(len(positions), int), positions + self.epoch * self.size
            )
        margin = 2 * len(self.parts)  # Rounding moves a draw by fewer positions than this.
        times, numbers, draws, skipped = [], [], [], 0
        for number, part in enumerate(self.parts):
            low, high = (
                min(part.share, max(0, (2 * edge * part.share + self.size) // (2 * self.size)))
                for edge in (start - margin, stop + margin)
            )
            due = np.arange(low, high)
            times.append((due + 0.5) / part.share)
            numbers.append(np.full(len(due), number))
            draws.append(due + self.epoch * part.share)
            skipped += low
        chosen = np.argsort(np.concatenate(times), kind="stable")[start - skipped : stop - skipped]
        return Picks(positions, np.concatenate(numbers)[chosen], np.concatenate(draws)[chosen])

    def records(self, picks: Picks) -> Records:
        indexes, cycles = np.empty_like(picks.draws), np.empty_like(picks.draws)
        offsets = np.zeros(len(indexes), int)
        for cycle in self._cycles(picks):
            part = cycle.part
            records = units = part.shuffle.units(cycle.key, cycle.draws)
            if part.unit_starts is not None:
                records = part.unit_starts.searchsorted(units, "right") - 1
                offsets[cycle.which] = units - part.unit_starts[records]
            indexes[cycle.which] = part.records.start + part.records.step * records
            cycles[cycle.which] = cycle.first_draw // part.shuffle.count
        return Records(indexes, offsets, cycles)

    def window_end(self, position: int, readers: int) -> int:
        """Returns where the window of the largest part ends, if `readers` processes share it."""
        if position >= self.size:
            return position + 1
        part = max(self.parts, key=lambda part: part.share)
        draw = position * part.share // self.size + 2 * (len(self.parts) > 1)
        within = (self.epoch * part.share + draw) % part.shuffle.count
        end = draw + part.shuffle.window_end(within, readers) - within
        return max(position + 1, end * self.size // part.share)

    def wishes(self, picks: Picks, step_starts: np.ndarray, world_size: int) -> Wishes:
        """Deals each part's lanes to the ranks in turn. All ranks share any that are left over.

        Every other part deals backwards from the start of the pick's step, so that two parts
        together ask no rank for more than its share of a step.
        """
        ranks, places = np.empty_like(picks.draws), np.empty(len(picks.draws))
        for cycle in self._cycles(picks):
            count = cycle.part.shuffle.lanes
            lanes = cycle.draws % count
            dealt = lanes + cycle.first_draw
            if cycle.number % 2:
                dealt = self.epoch * self.size + step_starts[cycle.which] - 1 - dealt
            is_owned = lanes < count - count % world_size
            ranks[cycle.which] = np.where(is_owned, dealt % world_size, ANY_RANK)
            places[cycle.which] = lanes / count
        return Wishes(ranks, places)

    def stretches(self, picks: Picks) -> Stretches:
        """Returns the records to download for the picks, with those that come soon after."""
        rows = [np.empty((0, 3), int)]
        for cycle in self._cycles(picks):
            part = cycle.part
            if not part.is_read_ahead:
                continue
            runs = part.shuffle.runs(cycle.key, cycle.draws)
            if part.unit_starts is not None:
                runs = [shuffles.Run(range(len(part.records)), part.shuffle.count)]
            if runs is None:
                indexes = self.records(picks.select(cycle.which)).indexes
                rows.append(np.column_stack([indexes, indexes + 1, picks.positions[cycle.which]]))
            for run in runs or ():
                low, high = sorted((part.records[run.units[0]], part.records[run.units[-1]]))
                due = cycle.first_draw + run.until - self.epoch * part.share
                until = due * self.size // part.share + 2 * len(self.parts) + self.lag
                rows.append(np.array([[low, high + 1, until]]))
        return Stretches(*np.concatenate(rows).T)

    def _cycles(self, picks: Picks) -> Iterator[_Cycle]:
        for number, part in enumerate(self.parts):
            own = np.flatnonzero(picks.parts == number) if len(self.parts) > 1 else slice(None)
            draws, count = picks.draws[own], part.shuffle.count
            if not len(draws):
                continue
            groups: list[np.ndarray | slice] = [own]
            if draws.min() // count < draws.max() // count:
                by_draw = np.argsort(draws, kind="stable")
                cuts = np.flatnonzero(np.diff(draws[by_draw] // count)) + 1
                groups = [*np.split(np.arange(len(picks.draws))[own][by_draw], cuts)]
            for which in groups:
                draws = picks.draws[which]
                cycle = int(draws[0]) // count
                key, first_draw = shuffles.key_of(self.seed, cycle, number), cycle * count
                yield _Cycle(number, part, first_draw, key, which, draws - first_draw)


class GroupedOrder(EpochOrder):
    """Sorts each pool of an order's steps by length, and shuffles the pool's full steps."""

    def __init__(
        self,
        order: EpochOrder,
        step_size: int,
        measure: Callable[[np.ndarray], np.ndarray],
        shuffle: bool,
    ) -> None:
        """`measure` returns the length of each record that it is given."""
        super().__init__(order.parts, order.seed, order.epoch)
        self._step_size, self._measure, self._shuffle = step_size, measure, shuffle
        self._pool_size = self.lag = _POOL_STEPS * step_size
        self._pool = functools.lru_cache(2)(self._sorted_pool)

    def _picks(self, start: int, stop: int) -> Picks:
        firsts = range(start - start % self._pool_size, max(stop, start + 1), self._pool_size)
        pools = Picks(*map(np.concatenate, zip(*map(self._pool, firsts), strict=True)))
        return pools.select(slice(start - firsts[0], stop - firsts[0]))

    def _sorted_pool(self, start: int) -> Picks:
        picks = super()._picks(start, min(start + self._pool_size, self.size))
        indexes = self.records(picks).indexes
        by_length = np.argsort(self._measure(indexes), kind="stable")
        if self._shuffle:
            full = by_length[: len(by_length) - len(by_length) % self._step_size]
            random = np.random.default_rng([self.seed, self.epoch, start + 1, 3])
            random.shuffle(full.reshape(-1, self._step_size))
        return picks.select(by_length)._replace(positions=picks.positions)
