"""The order of one dataset: a pure function from the number of a draw to the unit that it gives.

A unit is a record, or a part of one such as the step of an episode. No table here grows with the
dataset, so any draw takes the same time to find.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# With the requests that open the shards, runs of this size average over 2 MB a request.
_MIN_RUN_BYTES = 2_750_000
# Ranks share the lanes best if their number divides that of the lanes.
_LANES = (24, 32, 48, 64, 128, 256, 512, 1024)
_MIXTURE_LANES = (24, 48, 96, 192, 384, 768)
# Two lanes both read the record that lies between them, so lanes must be long.
_FEW_LANES, _MIN_RECORDS_IN_LANE = (4, 8, 12), 8
ROUND_BYTES = 192_000_000
_MAJOR_SHARE, _MAJOR_ROUND_BYTES, _MINOR_ROUND_BYTES = 0.25, 144_000_000, 72_000_000
_MIN_BYTES_FOR_LANES = 8_000_000  # A smaller dataset takes a request or two.

# A piece is a few Avro or gzip blocks, since part of the blocks at its two ends is wasted.
_PIECE_BYTES = 128 << 10
_MIN_PIECES_IN_LANES, _MIN_PIECES = 128, 512
_WINDOW_BYTES, _WINDOW_UNITS = 64 << 20, 1 << 17

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_FEISTEL_ROUNDS = 6
_MAX_TABLE = 4096  # A Feistel network is slow and uneven on few numbers.


class Run(NamedTuple):
    """Consecutive units that are drawn at about the same time."""

    units: range
    until: int  # No draw from this one on needs them.


@dataclasses.dataclass(frozen=True)
class Shuffle:
    """The stored order, and the base class of the others. A `key` selects one of their orders."""

    count: int
    window: int  # The draws that are worth reading together.
    lanes: int = 1

    def units(self, key: int, draws: np.ndarray) -> np.ndarray:
        return draws

    def window_end(self, draw: int, readers: int) -> int:
        """Returns the end of the window that holds a draw, if `readers` processes share it."""
        return min(self.count, draw + self.window * readers)

    def span(self) -> int:
        """Returns the most draws that can lie between those of two neighboring units."""
        return 0

    def runs(self, key: int, draws: np.ndarray) -> list[Run] | None:
        """Returns the runs that hold the draws, or None if each unit is read alone."""
        return None


@dataclasses.dataclass(frozen=True)
class UniformShuffle(Shuffle):
    """Any unit is equally likely at any draw, whatever the others are."""

    def units(self, key: int, draws: np.ndarray) -> np.ndarray:
        if self.count <= _MAX_TABLE:
            return np.random.default_rng(key).permutation(self.count)[draws]
        units = draws.astype(np.uint64)
        outside = np.arange(len(units))
        while len(outside):  # Following a cycle of the larger permutation leads back in range.
            units[outside] = self._permuted(key, units[outside])
            outside = outside[units[outside] >= self.count]
        return units.astype(np.int64)

    def span(self) -> int:
        return self.count

    def _permuted(self, key: int, numbers: np.ndarray) -> np.ndarray:
        """A Feistel network, which permutes the numbers below a power of 4."""
        bits = -(-(self.count - 1).bit_length() // 2)
        shift, mask = np.uint64(bits), np.uint64((1 << bits) - 1)
        left, right = numbers >> shift, numbers & mask
        for salt in scrambled(np.arange(_FEISTEL_ROUNDS, dtype=np.uint64) + np.uint64(key)):
            left, right = right, left ^ (scrambled(right + salt) & mask)
        return left << shift | right


class _Regions(NamedTuple):
    """Where each lane reads, and in which order it takes its runs."""

    starts: list[int]
    first_runs: list[int]
    stride: int


@dataclasses.dataclass(frozen=True)
class LaneShuffle(Shuffle):
    """Draws from its lanes in turn. Each lane reads its own region of the dataset, run by run.

    So a few dozen draws are a fair sample even of sorted data, and a rank that keeps to some lanes
    downloads only their runs. A round is one run of each lane. A lane takes the pieces of its run
    in a random order, and shuffles the units of a window of them together.
    """

    run: int = 1
    piece: int = 1
    is_sequential: bool = False  # Whether a lane takes its runs in their order.

    def units(self, key: int, draws: np.ndarray) -> np.ndarray:
        units = np.empty_like(draws)
        rows = draws // self.lanes
        lanes = draws - rows * self.lanes
        for window in self._windows_of(rows):
            inside = np.flatnonzero((rows >= window.start) & (rows < window.stop))
            which = inside if len(inside) < len(rows) else slice(None)
            units[which] = self._units_in(key, window, rows[which], lanes[which])
        return units - self.count * (units >= self.count)

    def window_end(self, draw: int, readers: int) -> int:
        return min(self.count, self._rows_around(draw // self.lanes).stop * self.lanes)

    def span(self) -> int:
        return 2 * self.lanes * self.run

    def runs(self, key: int, draws: np.ndarray) -> list[Run]:
        rounds = np.minimum(draws // (self.lanes * self.run), self.rounds - 1)
        runs = []
        for pair in np.unique(rounds * self.lanes + draws % self.lanes).tolist():
            number, lane = divmod(pair, self.lanes)
            start = self.run_start(key, number, lane) % self.count
            stop, until = start + self.run, (number + 1) * self.run * self.lanes
            if number == self.rounds - 1:
                stop = start + self.run_length(number) + (lane < self.count % self.lanes)
                until = self.count
            runs.append(Run(range(start, min(stop, self.count)), until))
            if stop > self.count:
                runs.append(Run(range(stop - self.count), until))
        return runs

    @property
    def depth(self) -> int:
        """The rows in which every lane has a unit. Some lanes have one more, after their runs."""
        return self.count // self.lanes

    @property
    def rounds(self) -> int:
        return -(-self.depth // self.run)

    def run_length(self, number: int) -> int:
        return min(self.run, self.depth - number * self.run)

    def run_start(self, key: int, number: int, lane: int) -> int:
        """Returns the first unit of a lane's run in a round. It may be beyond the count."""
        regions, whole = _regions(self, key), self.rounds - 1  # The last run may be short.
        if number < whole and not self.is_sequential:
            number = (regions.first_runs[lane] + number * regions.stride) % whole
        return regions.starts[lane] + number * self.run

    def _units_in(self, key: int, window: range, rows: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """The lanes share one permutation of the window, but each turns it by its own amount."""
        number, start = divmod(window.start, self.run)
        length = min(window.stop, self.depth) - window.start
        random = np.random.default_rng([key, 2, window.start])
        order, turns = random.permutation(length), random.integers(length, size=self.lanes)
        places = order.take(rows - window.start, mode="clip") + turns[lanes]
        places += start - length * (places >= length)
        pieces, firsts = places // self.piece, _piece_order(self, key, number)
        units = firsts.take(lanes * firsts.shape[1] + pieces) + (places - pieces * self.piece)
        extra = np.flatnonzero(rows == self.depth)
        units[extra] = np.array(_regions(self, key).starts)[lanes[extra]] + self.depth
        return units

    def _windows_of(self, rows: np.ndarray) -> Iterator[range]:
        while len(rows):
            window = self._rows_around(int(rows.min()))
            yield window
            rows = rows[rows >= window.stop]

    def _rows_around(self, row: int) -> range:
        """Returns a row's window. Their sizes are even, since a small one would shuffle badly."""
        number, within = divmod(min(row, self.depth - 1), self.run)
        length = self.run_length(number)
        pieces = -(-length // self.piece)
        windows = -(-pieces // max(1, self.window // self.lanes // self.piece))
        window = ((within // self.piece + 1) * windows - 1) // pieces
        start, stop = (
            number * self.run + min(length, each * pieces // windows * self.piece)
            for each in (window, window + 1)
        )
        return range(start, stop + (stop == self.depth))


@functools.lru_cache(maxsize=64)
def _regions(shuffle: LaneShuffle, key: int) -> _Regions:
    """Neighboring lanes, and a lane's consecutive runs, are a golden section apart."""
    random = np.random.default_rng([key, 0])
    lanes = np.arange(shuffle.lanes)
    sizes = shuffle.depth + (lanes < shuffle.count % shuffle.lanes)
    placed = lanes * _golden_stride(shuffle.lanes) % shuffle.lanes
    starts = np.empty_like(lanes)
    starts[placed] = random.integers(shuffle.count) + np.cumsum(sizes[placed]) - sizes[placed]
    whole = max(1, shuffle.rounds - 1)
    first_runs = random.integers(whole, size=shuffle.lanes)
    return _Regions(starts.tolist(), first_runs.tolist(), _golden_stride(whole))


def _golden_stride(count: int) -> int:
    """Returns a step that visits every number below `count`, and spreads its visits evenly."""
    stride = round(count * _GOLDEN_RATIO)
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride


@functools.lru_cache(maxsize=16)
def _piece_order(shuffle: LaneShuffle, key: int, number: int) -> np.ndarray:
    """Returns the first unit of each piece of a round, by lane. A short piece is last."""
    whole = shuffle.run_length(number) // shuffle.piece
    pieces = np.tile(np.arange(whole + 1) * shuffle.piece, (shuffle.lanes, 1))
    np.random.default_rng([key, 1, number]).permuted(pieces[:, :-1], axis=1, out=pieces[:, :-1])
    starts = [shuffle.run_start(key, number, lane) for lane in range(shuffle.lanes)]
    return pieces + np.array(starts)[:, None]


def choose_shuffle(
    count: int, unit_bytes: int, share: float | None, buffer: int | None, in_windows: bool
) -> Shuffle:
    """Returns the shuffle that keeps reads large. It depends on neither the ranks nor the storage.

    Args:
      count: the number of units.
      unit_bytes: the stored bytes that one takes, on average.
      share: the dataset's fraction of a mixture, if it is part of one.
      buffer: the user's `shuffle_buffer`, for this dataset.
      in_windows: whether the loader holds a window in memory, and not only a batch.
    """
    window = buffer or default_window(unit_bytes, share)
    choices = _LANES if share is None else _MIXTURE_LANES
    if unit_bytes >= _MIN_RUN_BYTES or count < 2 * choices[0]:
        return UniformShuffle(count, window)
    rounds = -(-count // max(_round_bytes(share) // unit_bytes, buffer or 0))
    lanes, min_pieces = 1, _MIN_PIECES
    if count * unit_bytes >= _MIN_BYTES_FOR_LANES:
        fitting = count * unit_bytes // rounds // _MIN_RUN_BYTES
        lanes = max((each for each in choices if each <= fitting), default=choices[0])
        min_pieces = _MIN_PIECES_IN_LANES
    run = -(-(count // lanes) // rounds)
    if not in_windows:
        return LaneShuffle(count, lanes * run, lanes, run)
    piece = min(_PIECE_BYTES // unit_bytes, window // max(lanes, min_pieces))
    return LaneShuffle(count, window, lanes, run, max(1, piece))


def choose_shuffle_of_records(
    count: int, unit_bytes: int, records: int, share: float | None, buffer: int | None
) -> Shuffle:
    """Returns a shuffle of units that uses few records at a time. The caller shuffles those."""
    round_units = max(_round_bytes(share) // unit_bytes, buffer or 0, 1)
    if count <= max(round_units, _FEW_LANES[0]):
        return UniformShuffle(count, default_window(unit_bytes, share))
    rounds = -(-count // round_units)
    fitting = min(
        count * unit_bytes // rounds // _MIN_RUN_BYTES,
        records // max(rounds, _MIN_RECORDS_IN_LANE),
    )
    choices = (*_FEW_LANES, *_LANES)
    lanes = max((each for each in choices if each <= fitting), default=choices[0])
    run = -(-(count // lanes) // rounds)
    return LaneShuffle(count, lanes * run, lanes, run, is_sequential=True)


def _round_bytes(share: float | None) -> int:
    if share is None:
        return ROUND_BYTES
    return _MAJOR_ROUND_BYTES if share >= _MAJOR_SHARE else _MINOR_ROUND_BYTES


def default_window(unit_bytes: int, share: float | None) -> int:
    return max(1, int(min(_WINDOW_UNITS, _WINDOW_BYTES // unit_bytes) * (share or 1)))


def key_of(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])


def scrambled(numbers: np.ndarray) -> np.ndarray:
    """Hashes each uint64, with the steps and the constants of the generator SplitMix64."""
    numbers = numbers * np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ numbers >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ numbers >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ numbers >> np.uint64(31)
