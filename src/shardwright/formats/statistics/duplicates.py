"""Finds duplicate examples from their fingerprints."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

# Finding them takes about 25 bytes of the launcher's memory for each example.
MAX_EXAMPLES = 20_000_000
FINGERPRINT_SIZE = 8
_MAX_GROUPS, _MAX_GROUP_SIZE = 20, 4


def find(fingerprints: Mapping[str, bytes]) -> dict[str, Any]:
    """Takes the fingerprints of each split, in the order of its examples.

    Returns:
      within: for each split, how many examples repeat an earlier one of it.
      across: for each pair of splits, how many examples of the second are also in the first.
      leaked: how many examples `across` counts, each only once.
      groups: a few sets of equal examples, as (split, position); those that cross splits first.
    """
    found = {name: np.frombuffer(data, np.uint64) for name, data in fingerprints.items()}
    distinct, within, repeated = {}, {}, []
    for name, values in found.items():
        ordered = np.sort(values)
        is_repeat = np.append(False, ordered[1:] == ordered[:-1])[: len(ordered)]
        within[name] = int(np.count_nonzero(is_repeat))
        is_first_repeat = is_repeat[1:] & ~is_repeat[:-1]
        repeated += ordered[1:][is_first_repeat][:_MAX_GROUPS].tolist()
        if len(found) > 1:
            distinct[name] = ordered[~is_repeat]
    across, crossing = [], []
    leaks: dict[str, np.ndarray] = {}
    for first, second in itertools.combinations(train_first(found), 2):
        shared = np.intersect1d(distinct[first], distinct[second], assume_unique=True)
        if len(shared):
            is_shared = np.isin(found[second], shared)
            leaks[second] = is_shared | leaks.get(second, False)
            across.append({"splits": [first, second], "examples": int(is_shared.sum())})
            crossing += shared[:_MAX_GROUPS].tolist()
    groups = [
        [
            [name, position]
            for name, values in found.items()
            for position in np.flatnonzero(values == np.uint64(value))[:_MAX_GROUP_SIZE].tolist()
        ]
        for value in list(dict.fromkeys([*crossing, *repeated]))[:_MAX_GROUPS]
    ]
    leaked = sum(int(each.sum()) for each in leaks.values())
    return {"within": within, "across": across, "leaked": leaked, "groups": groups}


def train_first(splits: Iterable[str]) -> list[str]:
    return sorted(splits, key=lambda name: (name != "train", name))
