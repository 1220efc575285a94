"""Orders the items and cuts them into shards, from their keys and sizes alone."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.settings import Settings
from shardwright.sources.base import Item
from shardwright.splits import DEFAULT_SPLIT, Fractions
from shardwright.storage import checksums

_SALT = b"shardwright-1"
# The maximum size of a record's framing and feature names.
_RECORD_OVERHEAD = 128
_PARTS_PER_SHARD = 64
_SPLIT_NAME = re.compile(r"[\w-]*[^\W_][\w-]*")


@dataclasses.dataclass(frozen=True)
class PlannedShard:
    split: str
    name: str
    items: Sequence[Item]

    @functools.cached_property
    def digest(self) -> str:
        """Fingerprints the shard's items, but not their files' content."""
        return checksums.digest(list(map(_digest, self.batches())))

    def batches(self) -> Iterator[Sequence[Item]]:
        """A shard of tiny files has too many items to serialize at once."""
        return (self.items[start : start + 1024] for start in range(0, len(self.items), 1024))

    @property
    def count(self) -> int:
        return sum(item.count for item in self.items)


def _digest(items: Sequence[Item]) -> str:
    """Leaves out the checksum and the version of each file, since a copy is the same input."""
    try:
        return checksums.digest(
            [(*i[:2], [(*f[:3], *f[4:6]) for f in i.files], *i[3:7]) for i in items]
        )
    except (TypeError, ValueError) as error:
        for item in items if len(items) > 1 else ():
            _digest([item])
        raise BuildError(
            f"{items[0].key}: this item cannot be serialized as JSON ({error}). Use plain "
            "values in its `meta` and `group`."
        ) from error


def make_plan(
    dataset: str, items: Iterable[Item], settings: Settings, ordered: bool = False
) -> tuple[list[PlannedShard], list[str]]:
    """Returns the shards of every split, and notes for the user."""
    splits = collections.defaultdict(list)
    for item in items:
        splits[item.split].append(item)
    shards, notes = [], []
    for split in sorted(splits, key=str):
        if not isinstance(split, str) or split == "all" or not _SPLIT_NAME.fullmatch(split):
            raise BuildError(
                f"{split!r} (from {splits[split][0].key}) cannot name a split: TFDS allows "
                "letters, digits, - and _, and reserves 'all'"
            )
        chosen = splits[split] if ordered else shuffle(splits[split])
        if settings.max_examples_per_split:
            chosen = list(_take_examples(chosen, settings.max_examples_per_split))
        total = sum(map(weight, chosen))
        share = total // settings.num_shards if settings.num_shards else settings.shard_size
        chosen = [part for item in chosen for part in _parts(item, share, total)]
        weights = np.array([weight(item) for item in chosen], dtype=np.int64)
        bounds = cut(weights, settings.num_shards, settings.shard_size)
        count = len(bounds) - 1
        if count < (settings.num_shards or 0):
            notes.append(
                f"Split {split} has {count} shards, not {settings.num_shards}, since it has only "
                f"{len(chosen)} inputs."
            )
        for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
            name = manifest.shard_name(dataset, split, settings.format, number, count)
            shards.append(PlannedShard(split, name, _join_parts(chosen[start:stop])))
    return shards, notes


def assign_splits(items: Sequence[Item], fractions: Fractions) -> list[Item]:
    """Divides the split `train` by the items' keys."""
    fractions.require_room({item.split for item in items})
    assigned = [
        item._replace(split=fractions.split_of(item.key)) if item.split == DEFAULT_SPLIT else item
        for item in items
    ]
    fractions.require_filled({item.split for item in assigned})
    return assigned


def weight(item: Item) -> int:
    if item.size is not None:
        return max(1, item.size)
    return sum(file.size for file in item.files) + len(item.key) + _RECORD_OVERHEAD


def _parts(item: Item, share: int, total: int) -> Iterable[Item]:
    """Cuts a block finely enough for the shards to come out even."""
    if not item.span or share >= total:
        return (item,)
    size = weight(item)
    return _divide_block(item._replace(size=size), -(-size * _PARTS_PER_SHARD // max(1, share)))


def shuffle(items: Iterable[Item]) -> list[Item]:
    """Shuffles deterministically by key, and spreads each group evenly.

    A hash orders the items within their group. The r-th of a group of n then gets a hashed position
    between r/n and (r+1)/n.
    """
    items = sorted(items, key=lambda item: item.key)
    for first, second in itertools.pairwise(items):
        if first.key == second.key:
            raise BuildError(
                f"Two inputs of split {first.split} have the key {first.key!r}: "
                f"{_origin(first)} and {_origin(second)}"
            )
    digests = b"".join(
        hashlib.blake2b(
            item.key.encode(errors="surrogatepass"), digest_size=16, salt=_SALT
        ).digest()
        for item in items
    )
    order_hash, place_hash = np.frombuffer(digests, dtype="<u8").reshape(-1, 2).T
    numbers: dict[str, int] = {}
    groups = np.array([numbers.setdefault(item.group, len(numbers)) for item in items])
    sizes = np.bincount(groups)
    by_group = np.lexsort((order_hash, groups))
    ranks = np.empty(len(items))
    ranks[by_group] = np.arange(len(items)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    places = (ranks + place_hash / 2.0**64) / sizes[groups]
    return [items[position] for position in np.argsort(places, kind="stable").tolist()]


def cut(weights: np.ndarray, num_shards: int | None, shard_size: int) -> list[int]:
    """Returns the bounds of non-empty shards of even weight.

    There are `num_shards` of them or, without that, the fewest that stay within `shard_size`.
    An item heavier than `shard_size` gets a shard of its own.
    """
    count = len(weights)
    before = np.concatenate([[0], np.cumsum(weights)])
    total = int(before[-1])
    limit = total if num_shards else min(shard_size, total)
    # earliest[k]: the first position from which the remaining items fit in k shards.
    earliest = [count]
    while earliest[-1] > 0:
        fits = int(np.searchsorted(before, before[earliest[-1]] - limit))
        earliest.append(min(fits, earliest[-1] - 1))
    shards = min(num_shards, count) if num_shards else len(earliest) - 1
    bounds = [0]
    for left in range(shards - 1, 0, -1):
        start = bounds[-1]
        ideal = before[start] + (total - before[start]) // (left + 1)
        above = int(np.searchsorted(before, ideal))
        nearest = above - int(ideal - before[above - 1] < before[above] - ideal)
        latest = int(np.searchsorted(before, before[start] + limit, side="right")) - 1
        lowest = max(start + 1, earliest[min(left, len(earliest) - 1)])
        bounds.append(max(lowest, min(nearest, latest, count - left)))
    return [*bounds, count]


def _origin(item: Item) -> str:
    if not item.files:
        return repr(item.meta)
    file = item.files[0]
    return file.name if file.offset is None or file.alias else f"{file.path} at byte {file.offset}"


def _divide_block(item: Item, parts: int) -> Iterator[Item]:
    parts = min(parts, item.count)
    bounds = [item.count * number // parts for number in range(parts + 1)]
    return (_part(item, start, stop) for start, stop in itertools.pairwise(bounds))


def _take_examples(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Yields the items that hold the first `count` examples."""
    for item in items:
        if count <= 0:
            return
        yield item if item.count <= count else _part(item, 0, count)
        count -= item.count


def _join_parts(items: Iterable[Item]) -> list[Item]:
    """Merges adjacent parts of a block, so that it is read once."""
    found: list[Item] = []
    for item in items:
        last = found[-1] if found else item
        if item.span and last.span and last.span[1] == item.span[0] and last[:5] == item[:5]:
            size = (last.size or 0) + (item.size or 0)
            found[-1] = last._replace(span=(last.span[0], item.span[1]), size=size)
        else:
            found.append(item)
    return found


def _part(item: Item, start: int, stop: int) -> Item:
    origin = item.span[0] if item.span else 0
    size = item.size and item.size * stop // item.count - item.size * start // item.count
    return item._replace(span=(origin + start, origin + stop), size=size)
