"""Cuts an epoch's order into steps, and divides each step among the ranks."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from shardwright.errors import UsageError
from shardwright.loaders.processes import Rank

# What to do with the few examples that the ranks cannot share equally.
EvenRanks = Literal["pad", "drop", "uneven"]
ANY_RANK = -1


class Batching(NamedTuple):
    """The batches that each rank wants."""

    size: int
    drop_remainder: bool = False
    can_borrow: bool = True  # Whether the batch before the last may be short.


@dataclasses.dataclass(frozen=True)
class Steps:
    """Consecutive slices of the positions from `start` to `stop`. All ranks share each one."""

    start: int
    stop: int
    size: int  # The global batch size.
    least: int  # A last step with fewer positions borrows them from the step before.

    def __len__(self) -> int:
        return -(-(self.stop - self.start) // self.size)

    def bounds(self, first: int, stop: int) -> np.ndarray:
        """Returns the first position of each step in a range. After the last step it is `stop`."""
        numbers = np.arange(first, stop)
        starts = np.minimum(self.start + numbers * self.size, self.stop - self.least)
        return np.where(numbers < len(self), starts, self.stop)

    def bound(self, step: int) -> int:
        return int(self.bounds(step, step + 1)[0])

    def count_examples(self, rank: Rank) -> int:
        return len(range(self.start + rank.number, self.stop, rank.world_size))

    def count_batches(self, rank: Rank) -> int:
        """It is the number of steps, unless the user has allowed uneven ranks."""
        return len(self) - (len(self) > 0 and self.stop - self.bound(len(self) - 1) <= rank.number)

    def step_at(self, position: int) -> int:
        if position >= self.stop - self.least:
            return len(self) - 1
        return (position - self.start) // self.size


def cut_steps(
    start: int, stop: int, batching: Batching, world_size: int, even_ranks: EvenRanks | None
) -> Steps:
    """Returns the steps of the rest of an epoch, so that every rank has a batch in each.

    Raises:
      UsageError: that is impossible without repeating or dropping an example.
    """
    size, count = batching.size * world_size, max(0, stop - start)
    if even_ranks == "pad":
        count += -count % world_size
    elif even_ranks == "drop":
        count -= count % world_size
    if batching.drop_remainder:
        count -= count % size
    can_borrow = batching.can_borrow and batching.size > 1 and count > size
    if can_borrow or not 0 < count % size < world_size:
        return Steps(start, start + count, size, world_size)
    if even_ranks == "uneven":
        return Steps(start, start + count, size, 1)
    advice = "" if batching.can_borrow else "Give to_torch the DataLoader's loader_batch_size. "
    raise UsageError(
        f"{world_size} ranks cannot take equal steps through {count} examples in batches of "
        f"{batching.size}. {advice if batching.size == 1 else ''}"
        'Pass even_ranks="pad" to repeat a few examples, "drop" to leave a few out, or "uneven" '
        "if the ranks do not wait for each other"
    )


class Wishes(NamedTuple):
    """Which rank should read each pick, so that two seldom download the same run."""

    ranks: np.ndarray  # It may be ANY_RANK.
    places: np.ndarray  # The other picks of a step are dealt out in this order.


def assign(wishes: Wishes, sizes: np.ndarray, world_size: int) -> np.ndarray:
    """Returns the rank of each pick of consecutive steps. The lower ranks get any extra picks."""
    ranks = wishes.ranks.copy()
    steps = np.arange(len(sizes)).repeat(sizes)
    batches = steps * world_size + ranks
    quotas = ((sizes[:, None] + np.arange(world_size)[::-1]) // world_size).ravel()
    is_owned = ranks != ANY_RANK
    excess = np.bincount(batches[is_owned], minlength=len(quotas)) - quotas
    if excess.max() > 0:  # A rank gives up its highest lane, so that only that one is shared.
        crowded = np.flatnonzero(is_owned & (excess[batches] > 0))
        crowded = crowded[np.lexsort((-wishes.places[crowded], batches[crowded]))]
        groups = batches[crowded]
        ahead = np.arange(len(groups)) - groups.searchsorted(groups)
        is_owned[crowded[ahead < excess[groups]]] = False
    free = np.flatnonzero(~is_owned)
    free = free[np.argsort(steps[free] + wishes.places[free], kind="stable")]
    ranks[free] = np.tile(np.arange(world_size), len(sizes)).repeat(np.maximum(-excess, 0))
    return ranks
