"""Compares the keyed examples that an update is given with the stored ones, by their hashes."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence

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


def drop_moved(splits: Mapping[str, SplitChanges]) -> tuple[str, str, str] | None:
    """Drops each example whose key is now given, with the same value, only in another split.

    Splits may also number their keys independently, so a key that has another value there may be
    another example. This returns one such key, if there is any, with its old and its new split.
    """
    doubtful = None
    for new_split, new in splits.items():
        others = {n: old for n, old in splits.items() if n != new_split and old.is_missing.any()}
        keyed = new.added[new.given.entries["name_size"][new.added] > 0]
        if not (others and len(keyed)):
            continue
        arrivals = copy.copy(new.given)
        arrivals.keep(keyed)
        names = arrivals.names()
        for old_split, old in others.items():
            keys = np.array(key_names.sort_keys(old_split, (name[1:] for name in names)), KEY)
            places = _find(old.stored["key"], keys, 0)
            has_left = (places >= 0) & old.is_missing[places]
            is_same = old.stored["content"][places] == arrivals.entries["content"]
            old.goes[places[has_left & is_same]] = True
            old.is_missing[places[has_left & is_same]] = False
            for position in np.flatnonzero(has_left & ~is_same)[:1]:
                doubtful = key_names.shown(names[position]), old_split, new_split
    return doubtful


def _find(stored: np.ndarray, keys: np.ndarray, rank: np.ndarray | int) -> np.ndarray:
    """Returns the position in `stored` of the `rank`-th occurrence of each key, or else -1."""
    if not len(stored):
        return np.full(len(keys), -1)
    order = sort_order(stored)
    ordered = stored[order]
    places = ordered.searchsorted(keys) + rank
    within = np.minimum(places, len(stored) - 1)
    return np.where((places == within) & (ordered[within] == keys), order[within], -1)
