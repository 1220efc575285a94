"""Defines an epoch's order of examples, and how ranks and workers divide it."""

from typing import Literal

import numpy as np

# How the ranks get the same number of examples: by repeating a few, or by dropping a few.
EvenRanks = Literal["pad", "drop"]

_REGIONS = 64
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class EpochOrder:
    """Has each position from 0 to `count` once, in shuffled runs of `run` neighbors.

    Runs are drawn from all regions of the dataset in turn, so a few dozen of them are a fair sample
    even of sorted rows. If `random` is None, it is the stored order.
    """

    def __init__(self, count: int, run: int, random: np.random.Generator | None) -> None:
        self._count = count
        self._run = run
        self._shift = 0
        self._runs: np.ndarray | None = None
        if random is None or not count:
            return
        if run == 1:
            self._runs = random.permutation(count)
            return
        self._shift = int(random.integers(count))  # The shift makes runs differ between epochs.
        whole = count // run
        regions = np.array_split(np.arange(whole), _REGIONS)
        phases = (random.random() + _GOLDEN_RATIO * np.arange(_REGIONS)) % 1
        # A run's turn is its place in its shuffled region, and the phase orders the regions.
        turns = [
            random.permutation(len(region)) + phase
            for region, phase in zip(regions, phases, strict=True)
        ]
        self._runs = np.append(np.argsort(np.concatenate(turns)), whole)  # A short run is last.

    def positions(self, start: int, stop: int) -> np.ndarray:
        """Returns part of the order. It wraps around at the end, which is how ranks are padded."""
        steps = np.arange(start, stop) % self._count
        if self._runs is None:
            return steps
        run, within = np.divmod(steps, self._run)
        return (self._runs[run] * self._run + within + self._shift) % self._count


def rank_share(count: int, rank: int, world_size: int, even_ranks: EvenRanks | None) -> range:
    """Returns the range of an epoch's order that a rank reads."""
    if even_ranks == "pad":
        count += -count % world_size
    elif even_ranks == "drop":
        count -= count % world_size
    return divide(range(count), world_size, 1)[rank]


def divide(whole: range, parts: int, multiple: int) -> list[range]:
    """Cuts `whole` into even parts at multiples of `multiple`, with the longer parts first.

    If the parts are read in turn, `multiple` at a time, the remainder comes last. So a rank with
    one more example takes the same turns as the others.
    """
    units, remainder = divmod(len(whole), multiple)
    each, extra = divmod(units, parts)
    sizes = [(each + (part < extra)) * multiple for part in range(parts)]
    sizes[extra] += remainder
    placement = list(range(parts))
    if remainder:  # Only the range at the end can hold the remainder.
        placement.append(placement.pop(extra))
    ranges, start = {}, 0
    for part in placement:
        ranges[part] = whole[start : start + sizes[part]]
        start += sizes[part]
    return [ranges[part] for part in range(parts)]
