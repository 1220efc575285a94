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
from shardwright.loaders.processes import Rank
from shardwright.loaders.ranks import ANY_RANK, Wishes
from shardwright.loaders.shuffles import Shuffle
from shardwright.loaders.source import DataSource
from shardwright.readers.read_ahead import Stretches

# A `GroupedOrder` sorts this many steps at a time. More would pad less, and shuffle less.
_POOL_STEPS = 50

# A smaller record is never worth a request of its own.
_MIN_ALONE_BYTES = 32 << 10
# If sharing whole lanes would add more than this to the downloads, the ranks divide their runs.
_MAX_SHARED = 0.3


class Units(NamedTuple):
    """Describes a part whose records each hold many units of an epoch."""

    counts: np.ndarray  # Of each record.
    are_read_whole: bool  # Whether a unit takes the read of its whole record.


class _Layout(NamedTuple):
    """Numbers the units of one cycle."""

    records: np.ndarray  # In the order in which their units are numbered.
    ends: np.ndarray  # The unit after each one's last.
    counts: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class PartPlan:
    """How every epoch draws from one part of a source."""

    records: range  # Its indexes in the source's view.
    unit_counts: np.ndarray | None  # Of each record, unless the records are the units.
    unit_bytes: int
    share: int  # Its draws in an epoch.
    shuffle: Shuffle

    @property
    def is_read_ahead(self) -> bool:
        """Whether whole records are worth downloading before they are needed."""
        if self.unit_counts is None or not isinstance(self.shuffle, shuffles.UniformShuffle):
            return True
        return self.unit_bytes * self.shuffle.count <= shuffles.ROUND_BYTES

    @property
    def has_few_records_in_use(self) -> bool:
        """Whether its records have units, and give them all within a few rounds."""
        return self.unit_counts is not None and self.is_read_ahead

    def divides_runs(self, world_size: int) -> bool:
        """Whether there are too few lanes for so many ranks to share whole runs."""
        lanes = self.shuffle.lanes
        return lanes % world_size > 0 and (world_size - 1) / lanes > _MAX_SHARED


def _lay_out(part: PartPlan, key: int) -> _Layout | None:
    if part.unit_counts is None:
        return None
    records = np.arange(len(part.unit_counts))
    if isinstance(part.shuffle, shuffles.LaneShuffle):
        np.random.default_rng([key, 3]).shuffle(records)
    counts = part.unit_counts[records].astype(np.int64)
    return _Layout(records, counts.cumsum(), counts)


def plan_parts(
    source: DataSource,
    units: list[Units | None],
    shuffle: bool,
    buffer: int | None,
    in_windows: bool,
) -> list[PartPlan]:
    """Plans the parts that have a share. `shuffles.choose_shuffle` describes the last arguments."""
    lengths = [
        len(part.view) if each is None else int(each.counts.sum())
        for part, each in zip(source.parts, units, strict=True)
    ]
    shares = source.shares(lengths)
    plans = []
    for part, its_units, length, share in zip(source.parts, units, lengths, shares, strict=True):
        if not share:
            continue
        fraction = share / sum(shares) if share < sum(shares) else None
        spanned = len(part.view) * abs(part.view.positions.step)
        size = max(1, part.view.mean_example_size() * spanned // length)
        own_buffer = buffer and max(1, buffer * share // sum(shares))
        window = own_buffer or shuffles.default_window(size, fraction)
        if not shuffle:
            chosen = Shuffle(length, window)
        elif its_units is None:
            chosen = shuffles.choose_shuffle(length, size, fraction, own_buffer, in_windows)
        elif its_units.are_read_whole or buffer:
            records = int(np.count_nonzero(its_units.counts))
            chosen = shuffles.choose_shuffle_of_records(length, size, records, fraction, own_buffer)
        else:
            chosen = shuffles.UniformShuffle(length, window)
        counts = None if its_units is None else its_units.counts
        plans.append(PartPlan(part.indexes, counts, size, share, chosen))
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
    untils: np.ndarray  # Each record has given all its units before this position.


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
        self._layout = functools.lru_cache(2 * len(parts))(_lay_out)

    def picks(self, start: int, stop: int) -> Picks:
        if stop <= self.size:
            return self._picks(start, stop)
        real = self._picks(min(start, self.size), self.size)
        repeated = np.arange(max(start, self.size), stop)
        padding = self._picks(0, min(self.size, stop - self.size)).select(repeated % self.size)
        padding = padding._replace(positions=repeated)
        return Picks(*map(np.append, real, padding))

    def regular_share(self, start: int, stop: int, step_size: int, rank: Rank) -> Picks | None:
        """Returns a rank's picks in some full steps, if that takes no look at the other ranks'.

        They are those that `ranks.assign` would give it for `wishes`.
        """
        lanes, first_draw = self.parts[0].shuffle.lanes, self.epoch * self.size
        if len(self.parts) > 1 or stop > self.size or self.lag:
            return None
        if lanes % rank.world_size == 0:
            first = start + (rank.number - first_draw - start) % rank.world_size
            positions = np.arange(first, stop, rank.world_size)
        elif lanes == 1:
            size = step_size // rank.world_size
            firsts = np.arange(start + rank.number * size, stop, step_size)
            positions = np.add.outer(firsts, np.arange(size)).ravel()
        else:
            return None
        return Picks(positions, np.zeros(len(positions), int), positions + first_draw)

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
        offsets, untils = np.zeros(len(indexes), int), picks.positions + 1
        for cycle in self._cycles(picks):
            part, layout = cycle.part, self._layout(cycle.part, cycle.key)
            records = units = part.shuffle.units(cycle.key, cycle.draws)
            if layout:
                places = layout.ends.searchsorted(units, "right")
                records, left = layout.records[places], layout.ends[places] - units
                offsets[cycle.which] = layout.counts[places] - left
                last = cycle.draws + left * part.shuffle.lanes + part.shuffle.span()
                untils[cycle.which] = self._position_after(cycle, last)
            indexes[cycle.which] = part.records.start + part.records.step * records
            cycles[cycle.which] = cycle.first_draw // part.shuffle.count
        return Records(indexes, offsets, cycles, untils)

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
            if count > 1 and cycle.part.divides_runs(world_size):  # Each rank gets neighbors.
                units = cycle.part.shuffle.units(cycle.key, cycle.draws)
                places[cycle.which] += units / (cycle.part.shuffle.count * count)
        return Wishes(ranks, places)

    def stretches(self, picks: Picks, is_stray: np.ndarray, world_size: int) -> Stretches:
        """Returns the records to download for a rank's picks, with those that come soon after.

        Args:
          picks: all of the rank's, in some range of positions.
          is_stray: whether each is from a lane of another rank.
          world_size: the number of ranks.
        """
        rows = [np.empty((0, 3), int)]
        for cycle in self._cycles(picks):
            part, lanes = cycle.part, cycle.part.shuffle.lanes
            if not part.is_read_ahead:
                continue
            is_alone = np.zeros(len(cycle.draws), bool)
            if part.unit_counts is None and part.unit_bytes >= _MIN_ALONE_BYTES:
                is_alone |= is_stray[cycle.which]
                if part.divides_runs(world_size):
                    is_alone |= cycle.draws % lanes >= lanes - lanes % world_size
            runs = part.shuffle.runs(cycle.key, cycle.draws[~is_alone])
            rows += [self._stretches_of(cycle, run) for run in runs or ()]
            alone = picks.select(cycle.which).select(slice(None) if runs is None else is_alone)
            found = self.records(alone)
            rows.append(np.column_stack([found.indexes, found.indexes + 1, found.untils]))
        return Stretches(*np.concatenate(rows).T)

    def _stretches_of(self, cycle: _Cycle, run: shuffles.Run) -> np.ndarray:
        indexes, layout = cycle.part.records, self._layout(cycle.part, cycle.key)
        until = self._position_after(cycle, np.array([run.until]))
        if not layout:
            low, high = sorted((indexes[run.units[0]], indexes[run.units[-1]]))
            return np.array([[low, high + 1, until[0]]])
        first, last = layout.ends.searchsorted([run.units[0], run.units[-1]], "right")
        starts = indexes.start + indexes.step * layout.records[first : last + 1]
        return np.column_stack([starts, starts + 1, until.repeat(len(starts))])

    def _position_after(self, cycle: _Cycle, draws: np.ndarray) -> np.ndarray:
        """Returns, for each of a cycle's draws, a position soon after it."""
        due = cycle.first_draw - self.epoch * cycle.part.share + draws
        return (due * (self.size / cycle.part.share)).astype(int) + 2 * len(self.parts) + self.lag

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
