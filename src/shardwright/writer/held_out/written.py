"""What a dataset's ledger says of the splits that its inputs and examples are in."""

import array
import collections
import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from shardwright.formats.manifest import Manifest
from shardwright.formats.statistics import duplicates
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.readers import integrity
from shardwright.readers.shard import ShardReader, as_written
from shardwright.writer.ledger import Entry, Ledger, Origin, Part


class Placed(NamedTuple):
    """Examples or inputs, with an element for each in every array."""

    positions: np.ndarray  # Of its first example, counted through all splits.
    fingerprints: np.ndarray
    splits: np.ndarray  # The number of its split among those that the fractions name.

    def where(self, chosen: np.ndarray) -> "Placed":
        return Placed(self.positions[chosen], self.fingerprints[chosen], self.splits[chosen])

    def has_equal_in_same_split(self, others: "Placed") -> np.ndarray:
        found = np.zeros(len(self.splits), bool)
        for split in np.unique(self.splits):
            mine = self.splits == split
            theirs = others.fingerprints[others.splits == split]
            found[mine] = _are_among(self.fingerprints[mine], theirs)
        return found

    def has_equal_in_other_split(self, others: "Placed") -> np.ndarray:
        found = np.zeros(len(self.splits), bool)
        for split in np.unique(self.splits):
            mine = self.splits == split
            theirs = others.fingerprints[others.splits != split]
            found[mine] = _are_among(self.fingerprints[mine], theirs)
        return found


def _are_among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Does what `np.isin` does, ten times as fast for millions of hashes."""
    found = np.zeros(len(values), bool)
    if len(others):
        known, order = np.sort(others), np.argsort(values)
        ordered = values[order]
        found[order] = known.take(known.searchsorted(ordered), mode="clip") == ordered
    return found


class Member(NamedTuple):
    """An input in a group of equal ones."""

    key: str
    split: str


NOTHING = Placed(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.int16))


class Written:
    """A stored or a staged dataset.

    Args:
      folder: where its shards are.
      dataset: its manifest.
      ledger: its ledger. Without one, its shards are read, and each example counts as an input.
      names: the splits that the fractions name. It leaves out all others.
    """

    def __init__(
        self, folder: str, dataset: Manifest, ledger: Ledger | None, names: tuple[str, ...]
    ) -> None:
        self.folder, self.dataset, self.ledger, self.names = folder, dataset, ledger, names
        self.origin = ledger.origin if ledger else Origin()

    @property
    def is_shuffled(self) -> bool:
        """Whether its shards hold a split's examples in another order than its ledger does."""
        return bool((self.origin.source or {}).get("shuffle"))

    @functools.cached_property
    def splits(self) -> np.ndarray:
        """The number of each example's split, or -1 if the fractions do not name it."""
        splits = self.dataset.splits
        numbers = [self.names.index(name) if name in self.names else -1 for name in splits]
        counts = [sum(shard.examples for shard in shards) for shards in splits.values()]
        return np.repeat(np.array(numbers, np.int16), counts)

    @functools.cached_property
    def _fingerprints(self) -> np.ndarray:
        if self.ledger:
            parts = map(self.ledger.fingerprints, range(self.ledger.count))
            return np.frombuffer(b"".join(parts), np.uint64)
        incidental = self.dataset.statistics.get("incidental", ())
        collector = StatisticsCollector(self.dataset.fields, incidental)
        is_intact = not integrity.damaged_files(self.folder, self.dataset)
        if is_intact and len(self.splits) <= duplicates.MAX_EXAMPLES:
            for stored in self.read(np.arange(len(self.splits)), in_batches=True):
                collector.add(stored)
        return np.frombuffer(collector.fingerprints, np.uint64)

    @property
    def has_fingerprints(self) -> bool:
        return len(self._fingerprints) == len(self.splits)

    def entries(self) -> Iterator[tuple[int, Entry]]:
        """Yields each entry that has examples, with the position of the first."""
        if not self.ledger:
            return
        position = 0
        for number in range(self.ledger.count):
            for entry in Part.from_bytes(self.ledger.part(number)).entries:
                if entry.examples:
                    yield position, entry
                    position += entry.examples

    def examples(self) -> Placed:
        if not self.has_fingerprints:
            return NOTHING
        every = Placed(np.arange(len(self.splits)), self._fingerprints, self.splits)
        return every.where(self.splits >= 0)

    def inputs(self) -> Placed:
        """An input has one fingerprint, so recordings that share a silent clip are not equal.

        Each example of a block counts as an input.
        """
        if not (self.ledger and self.has_fingerprints):
            return self.examples()
        firsts = array.array("q")
        for position, entry in self.entries():
            firsts.extend(range(position, position + (1 if entry.scope else entry.examples)))
        positions = np.asarray(firsts)
        sums = np.add.reduceat(self._fingerprints, positions)
        every = Placed(positions, sums, self.splits[positions])
        return every.where(every.splits >= 0)

    def groups(self, inputs: Placed) -> dict[int, list[Member]]:
        """Returns the inputs by their fingerprints. Without a ledger they have no keys."""
        keys, groups = self.keys_at(inputs.positions.tolist()), collections.defaultdict(list)
        for position, fingerprint, split in zip(*(part.tolist() for part in inputs), strict=True):
            if position in keys:
                groups[fingerprint].append(Member(keys[position], self.names[split]))
        return groups

    def keys_at(self, positions: Collection[int]) -> dict[int, str]:
        """Returns the key of the input that holds the example at each position."""
        waiting, keys = sorted(positions, reverse=True), {}
        for first, entry in self.entries() if waiting else ():
            while waiting and waiting[-1] < first + entry.examples:
                keys[waiting.pop()] = entry.key
        return keys

    def read(self, positions: np.ndarray, in_batches: bool = False) -> Iterator[Any]:
        """Yields the stored examples at sorted positions. Whole shards may come `in_batches`."""
        shard_format, first = self.dataset.shard_format(), 0
        for shard in self.dataset.shards:
            start, stop = positions.searchsorted([first, first + shard.examples])
            reader = ShardReader(self.folder, shard, shard_format)
            if in_batches and stop - start == shard.examples:
                yield from as_written(reader.read_stored(0, shard.examples), self.dataset.fields)
            elif start < stop:
                for run in reader.plan_reads(positions[start:stop] - first):
                    yield from reader.read_run(run)
            first += shard.examples
