"""Cuts sorted records into shards, from a histogram of the keys.

A sort key is a number of 128 bits, held as 16 big-endian bytes. The histogram depends only on the
records, and not on how they were divided among workers, so the shards do too.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.writer.plan import cut

KEY = np.dtype("S16")
KEY_BITS = 128
_MAX_BUCKETS = 1 << 16
_CELLS_IN_A_SHARD, _MAX_CELLS = 32, 1 << 21


class KeyRange(NamedTuple):
    """A shard: the slice `first:last` of the records whose keys are in `range(start, stop)`."""

    start: int
    stop: int
    first: int
    last: int | None
    examples: int  # This is an estimate if `last` is None.


@dataclasses.dataclass(frozen=True)
class Histogram:
    """Counts the records and bytes in buckets of keys that differ only in their `shift` low bits.

    The shift is the smallest that keeps the number of buckets within a fixed limit.
    """

    starts: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, KEY))
    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    sizes: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))
    shift: int = 0

    @property
    def examples(self) -> int:
        return int(self.counts.sum())

    @property
    def size(self) -> int:
        return int(self.sizes.sum())

    @classmethod
    def of(cls, keys: np.ndarray, sizes: np.ndarray) -> "Histogram":
        """Returns a bucket for each record, in no order. Only `merge` may take the result."""
        return cls(keys, np.ones(len(keys), np.int64), sizes.astype(np.int64))

    @classmethod
    def merge(cls, parts: Sequence["Histogram"]) -> "Histogram":
        starts = np.concatenate([part.starts for part in parts])
        if not len(starts):
            return cls()
        order = sort_order(starts)
        starts = starts.take(order)
        high, low = _halves(starts)
        changes = high[1:] ^ high[:-1], low[1:] ^ low[:-1]  # Between each key and the next.
        shift = max(_fitting_shift(*changes), *(part.shift for part in parts))
        high_mask, low_mask = _mask(shift)
        edges = np.flatnonzero(
            np.append(True, (changes[0] & high_mask | changes[1] & low_mask) > 0)
        )
        counts, sizes = (
            np.add.reduceat(np.concatenate(columns)[order], edges)
            for columns in zip(*((part.counts, part.sizes) for part in parts), strict=True)
        )
        masked = np.column_stack([high[edges] & high_mask, low[edges] & low_mask])
        return cls(masked.astype(">u8").view(KEY).ravel(), counts, sizes, shift)

    def cut_by_size(self, num_shards: int | None, shard_size: int) -> list[KeyRange]:
        """Returns shards of even size. See `plan.cut` for their number."""
        share = self.size // num_shards if num_shards else shard_size
        cell_size = min(share // 2, max(share // _CELLS_IN_A_SHARD, self.size // _MAX_CELLS))
        # A large bucket is divided into cells, as if its records were of one size.
        cells = np.minimum(-(-self.sizes // max(1, cell_size)), self.counts)
        bucket = np.repeat(np.arange(len(cells)), cells)
        number = np.arange(len(bucket)) - _before(cells)[bucket]
        parts, records = cells[bucket], self.counts[bucket]
        counts = records * (number + 1) // parts - records * number // parts
        sizes = np.ceil(self.sizes[bucket] / records * counts).astype(np.int64)
        return self.cut_at(_before(counts)[cut(sizes, num_shards, shard_size)].tolist())

    def cut_at(self, positions: Sequence[int]) -> list[KeyRange]:
        """Returns the shards between the given positions in the sorted records."""
        before, ranges = _before(self.counts), []
        for first, last in itertools.pairwise(positions):
            low, high = np.searchsorted(before, [first, last - 1], side="right") - 1
            start, stop = as_number(self.starts[low]), as_number(self.starts[high])
            skipped = int(before[low])
            stop += 1 << self.shift
            ranges.append(KeyRange(start, stop, first - skipped, last - skipped, last - first))
        return ranges

    def groups(self, size: int) -> "Groups":
        """Divides the records into groups of about `size` bytes, for a cluster's shuffle."""
        firsts = np.flatnonzero(np.diff(_before(self.sizes)[:-1] // size, prepend=-1))
        sizes = np.add.reduceat(self.sizes, firsts) if len(firsts) else np.zeros(1)
        return Groups(self.starts[firsts], np.maximum(1, np.round(sizes / size)).astype(np.int64))


@dataclasses.dataclass(frozen=True)
class Groups:
    """Ranges of keys. One that holds too many bytes, as skewed keys can, has several parts."""

    starts: np.ndarray
    parts: np.ndarray

    def assign(self, keys: np.ndarray, hashes: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
        """Returns the positions of the records that each (range, part) gets.

        A runner may compute a shuffle again for only some of the groups, so a record's group
        depends on nothing but its own key and hash.
        """
        ranges = np.searchsorted(self.starts[1:], keys, side="right")
        parts = hashes % self.parts[ranges].astype(np.uint64)
        order = np.lexsort((parts, ranges))
        cuts = np.flatnonzero((np.diff(ranges[order]) != 0) | (np.diff(parts[order]) != 0)) + 1
        groups = (each for each in np.split(order, cuts) if len(each))
        return {(int(ranges[each[0]]), int(parts[each[0]])): each for each in groups}


def record_hashes(keys: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """Returns a hash of each record that covers its key, and the hash of its content."""
    high, low = _halves(keys)
    return scrambled(scrambled(contents ^ high) ^ low)


def scrambled(numbers: np.ndarray) -> np.ndarray:
    """Applies the last step of SplitMix64, which gives distinct numbers for distinct ones."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers


def _before(amounts: np.ndarray) -> np.ndarray:
    """Returns the sum of the amounts before each one, followed by the total."""
    return np.concatenate([[0], np.cumsum(amounts)])


def as_number(key: bytes) -> int:
    return int.from_bytes(key.ljust(KEY.itemsize, b"\0"))  # NumPy drops trailing zeros.


def sort_order(keys: np.ndarray) -> np.ndarray:
    """Returns the indexes that sort `keys`. Equal keys keep their order."""
    halves = keys[:, None].view(">u8")
    high = halves[:, 0].astype(np.uint64)
    order = np.argsort(high)  # It is not stable, and several times as fast.
    is_tied = np.diff(high[order]) == 0
    if is_tied.any():
        places = np.flatnonzero(np.append(is_tied, False) | np.append(False, is_tied))
        tied = np.sort(order[places])
        order[places] = tied[np.lexsort((halves[tied, 1], high[tied]))]
    return order


def _halves(keys: np.ndarray) -> np.ndarray:
    """Returns the high and the low 64 bits of the keys, as two rows."""
    return np.ascontiguousarray(keys).view(">u8").reshape(-1, 2).T.astype(np.uint64, order="C")


def _mask(shift: int) -> np.ndarray:
    """Returns the two halves of a mask that clears the `shift` low bits of a key."""
    return np.array(divmod((1 << KEY_BITS) - (1 << shift), 1 << 64), np.uint64)


def _fitting_shift(high: np.ndarray, low: np.ndarray) -> int:
    """Returns the least shift that gives few enough buckets.

    It takes the halves of the bits that change between neighbours. A change starts a bucket unless
    it is shifted out, so the shift must clear the largest change for which no bucket is left.
    """
    in_high = high[high > 0]
    if len(in_high) >= _MAX_BUCKETS:
        return 64 + _largest(in_high, _MAX_BUCKETS).bit_length()
    in_low, left = low[high == 0], _MAX_BUCKETS - len(in_high)
    return _largest(in_low, left).bit_length() if len(in_low) >= left else 0


def _largest(numbers: np.ndarray, rank: int) -> int:
    return int(np.partition(numbers, -rank)[-rank])
