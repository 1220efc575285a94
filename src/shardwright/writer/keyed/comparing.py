"""Compares the keyed examples that an update is given with the stored ones, by their hashes."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.writer.keyed import key_names
from shardwright.writer.keyed.key_ranges import KEY, KEY_BITS, sort_order
from shardwright.writer.keyed.merging import Duplicates
from shardwright.writer.keyed.runs import Merge, Run


@dataclasses.dataclass
class SplitChanges:
    """How the examples of one split differ.

    Attributes:
      stored: the ledger's entry of each stored example, in their order.
      given: the given records, in the order of their keys.
      added: the positions in `given` of those whose keys are new.
      changed: the positions in `given` of those that replace a stored example.
      is_missing: says of each stored example whether its key was not given.
      goes: says of each stored example whether the update drops it.
    """

    stored: np.ndarray
    given: Merge
    added: np.ndarray
    changed: np.ndarray
    is_missing: np.ndarray
    goes: np.ndarray

    @classmethod
    def of(cls, stored: np.ndarray, runs: Sequence[Run], duplicates: Duplicates) -> "SplitChanges":
        given = Merge(sorted(runs), 0, 1 << KEY_BITS, by_content=duplicates == "any")
        entries = given.entries
        repeats = given.repeats() & (entries["name_size"] > 0)
        # Bare examples may repeat, so the n-th of equal ones stands for the n-th that is stored.
        rank = np.arange(len(entries)) - entries["key"].searchsorted(entries["key"])
        places = _find(stored["key"], entries["key"], rank)
        is_known = (places >= 0) & ~repeats
        is_changed = np.zeros(len(entries), bool)
        is_changed[is_known] = stored["content"][places[is_known]] != entries["content"][is_known]
        is_added = ~is_known & ~repeats
        if duplicates == "error":  # The shard that gets both of them names their key.
            is_added |= repeats | np.roll(repeats, -1)
            is_changed &= ~is_added
        is_missing, goes = np.ones(len(stored), bool), np.zeros(len(stored), bool)
        is_missing[places[is_known]] = False
        goes[places[is_changed]] = True
        added, changed = np.flatnonzero(is_added), np.flatnonzero(is_changed)
        return cls(stored, given, added, changed, is_missing, goes)

    @property
    def written(self) -> np.ndarray:
        """The positions in `given` of the records that go in new shards."""
        return np.union1d(self.added, self.changed)

    @property
    def records(self) -> int:
        """How many records the split's shards are made from. A new split takes all given ones."""
        if not len(self.stored):
            return len(self.given.entries)
        return int((~self.goes).sum()) + len(self.written)


class Move(NamedTuple):
    """Keys that are stored in `old_split`, are not given there, and are new to `new_split`.

    Attributes:
      key: one of them, for a message.
      places: their positions among the stored examples of `old_split`.
      is_clear: whether they are the same examples. Splits may also number their keys independently.
    """

    key: str
    old_split: str
    new_split: str
    places: np.ndarray
    is_clear: bool


def find_moves(splits: Mapping[str, SplitChanges]) -> Iterator[Move]:
    """Yields the keys that may have moved, for each pair of splits.

    An equal value alone proves nothing, since values repeat. A move is clear only if other stored
    keys of the old split are given again, and if the two splits share no key but those that move.
    """
    for (old_split, old), (new_split, new) in itertools.permutations(splits.items(), 2):
        if not old.is_missing.any():
            continue
        is_keyed = new.given.entries["name_size"] > 0
        arrivals = new.added[is_keyed[new.added]]
        names, places = _look_up(new.given, arrivals, old_split, old.stored)
        has_left = (places >= 0) & old.is_missing[places]
        if not has_left.any():
            continue
        left = places[has_left]
        values = new.given.entries["content"][arrivals[has_left]]
        is_clear = not old.is_missing.all() and np.array_equal(old.stored["content"][left], values)
        if is_clear:
            _, shared = _look_up(new.given, np.flatnonzero(is_keyed), old_split, old.stored)
            is_clear = np.array_equal(np.unique(shared[shared >= 0]), np.unique(left))
        yield Move(key_names.shown(names[has_left.argmax()]), old_split, new_split, left, is_clear)


def _look_up(
    given: Merge, positions: np.ndarray, split: str, stored: np.ndarray
) -> tuple[Sequence[bytes], np.ndarray]:
    """Returns the keys of some given records, and where another split has stored each, or -1."""
    if not len(positions):
        return [], np.empty(0, int)
    chosen = copy.copy(given)
    chosen.keep(positions)
    names = chosen.names()
    keys = np.array(key_names.sort_keys(split, (name[1:] for name in names)), KEY)
    return names, _find(stored["key"], keys, 0)


def _find(stored: np.ndarray, keys: np.ndarray, rank: np.ndarray | int) -> np.ndarray:
    """Returns the position in `stored` of the `rank`-th occurrence of each key, or else -1."""
    if not len(stored):
        return np.full(len(keys), -1)
    order = sort_order(stored)
    ordered = stored[order]
    places = ordered.searchsorted(keys) + rank
    within = np.minimum(places, len(stored) - 1)
    return np.where((places == within) & (ordered[within] == keys), order[within], -1)
