"""Orders the items and cuts them into shards, from their keys and sizes alone."""

import array
import dataclasses
import functools
import hashlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.settings import Settings
from shardwright.schema.splits import DEFAULT_SPLIT, NAME_RULE, Fractions, can_name_split
from shardwright.sources.base import Item
from shardwright.storage import checksums
from shardwright.util import spilling

_SALT = b"shardwright-1"
# The maximum size of a record's framing and feature names.
_RECORD_OVERHEAD = 128
_PARTS_PER_SHARD = 64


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
        items = iter(self.items)
        return iter(lambda: list(itertools.islice(items, 1024)), [])

    @functools.cached_property
    def examples(self) -> int:
        """How many it is known to hold. An item with no span counts as one."""
        return sum(item.count for item in self.items)

    @property
    def size(self) -> int:
        return sum(map(weight, self.items))


def _digest(items: Sequence[Item]) -> str:
    try:
        return checksums.digest(list(map(_identity, items)))
    except (TypeError, ValueError, RecursionError) as error:
        for item in items if len(items) > 1 else ():
            _digest([item])
        raise BuildError(
            f"{items[0].key}: this item cannot be serialized as JSON ({error}). Use plain "
            "values in its `meta` and `group`."
        ) from error


def _identity(item: Item) -> tuple[object, ...]:
    """Leaves out the checksum and the version of each file, since a copy is the same input."""
    files = [(file.path, file.size, file.offset, file.alias, file.packing) for file in item.files]
    return item.split, item.key, files, item.meta, item.group, item.span, item.size


def make_plan(
    dataset: str, items: Sequence[Item], settings: Settings, ordered: bool = False
) -> tuple[list[PlannedShard], list[str]]:
    """Returns the shards of every split, and notes for the user.

    The items may be spilled. So they are only iterated, and what is kept of each is in arrays.
    """
    numbers: dict[str, int] = {}
    splits = np.fromiter((numbers.setdefault(i.split, len(numbers)) for i in items), np.int32)
    shards, notes = [], []
    for split in sorted(numbers, key=str):
        chosen = items
        if len(numbers) > 1:
            chosen = spilling.take(items, np.flatnonzero(splits == numbers[split]))
        if not can_name_split(split):
            raise BuildError(f"{split!r} (from {chosen[0].key}) cannot name a split: {NAME_RULE}")
        chosen = chosen if ordered else shuffle(chosen)
        limit = settings.max_examples_per_split
        if limit:
            chosen = spilling.derive(chosen, _take_examples(chosen, limit))
        groups = _cut_items(chosen, settings)
        if len(groups) < (settings.num_shards or 0):
            notes.append(
                f"Split {split} has {len(groups)} shards, not {settings.num_shards}, since it has "
                f"only {len(groups)} inputs."
            )
        for number, group in enumerate(groups):
            name = manifest.shard_name(dataset, split, settings.format, number, len(groups))
            shards.append(PlannedShard(split, name, group))
    return shards, notes


def assign_splits(items: Sequence[Item], fractions: Fractions) -> Sequence[Item]:
    """Divides the split `train` by the items' keys."""

    def assign(item: Item) -> Item:
        is_divided = item.split == DEFAULT_SPLIT
        return item._replace(split=fractions.split_of(item.key)) if is_divided else item

    fractions.require_room({item.split for item in items})
    assigned = spilling.derive(items, map(assign, items))
    fractions.require_filled({item.split for item in assigned})
    return assigned


def weight(item: Item) -> int:
    if item.size is not None:
        return max(1, item.size)
    size = len(item.key) + _RECORD_OVERHEAD
    for file in item.files:  # It runs often for each item, and `sum` is slower for one file.
        size += file.size
    return size


def _cut_items(items: Sequence[Item], settings: Settings) -> list[Sequence[Item]]:
    """Returns the items of each shard. Blocks are cut finely enough for them to come out even."""
    weights = np.fromiter(map(weight, items), np.int64, len(items))
    if not any(item.span for item in items):
        bounds = cut(weights, settings.num_shards, settings.shard_size)
        return [items[start:stop] for start, stop in itertools.pairwise(bounds)]
    total = int(weights.sum())
    share = total // settings.num_shards if settings.num_shards else settings.shard_size

    def divided() -> Iterator[tuple[Item, int]]:
        """Yields each item, and the number of its parts."""
        for item in items:
            if item.span and share < total:
                parts = -(-weight(item) * _PARTS_PER_SHARD // max(1, share))
                yield item._replace(size=weight(item)), min(parts, item.count)
            else:
                yield item, 1

    weights = np.fromiter(
        itertools.chain.from_iterable(itertools.starmap(_weights, divided())), np.int64
    )
    bounds = cut(weights, settings.num_shards, settings.shard_size)
    sizes = [0]

    def regrouped() -> Iterator[Item]:
        for _, pieces in itertools.groupby(_pieces(divided(), bounds), operator.itemgetter(0)):
            joined = _join_parts(item for _, item in pieces)
            sizes.append(sizes[-1] + len(joined))
            yield from joined

    every = spilling.derive(items, regrouped())
    return [every[start:stop] for start, stop in itertools.pairwise(sizes)]


def _weights(item: Item, parts: int) -> Iterable[int]:
    if parts == 1:
        return (weight(item),)
    size, count = weight(item), item.count
    ends = [size * (count * number // parts) // count for number in range(parts + 1)]
    return [max(1, stop - start) for start, stop in itertools.pairwise(ends)]


def _pieces(
    divided: Iterable[tuple[Item, int]], bounds: Sequence[int]
) -> Iterator[tuple[int, Item]]:
    """Yields the number of each shard with what it gets of each item. `bounds` count parts."""
    shard = first = 0
    for item, parts in divided:
        start = 0
        while start < parts:
            shard += bounds[shard + 1] == first + start
            stop = min(parts, bounds[shard + 1] - first)
            span = item.count * start // parts, item.count * stop // parts
            yield shard, item if parts == 1 else _part(item, *span)
            start = stop
        first += parts


def shuffle(items: Sequence[Item]) -> Sequence[Item]:
    """Shuffles deterministically by key, and spreads each group evenly.

    A hash orders the items within their group. The r-th of a group of n then gets a hashed position
    between r/n and (r+1)/n.
    """
    numbers: dict[str, int] = {}
    order_hashes, place_hashes, group_numbers = bytearray(), bytearray(), array.array("i")
    for item in items:
        key = item.key.encode(errors="surrogatepass")
        digest = hashlib.blake2b(key, digest_size=16, salt=_SALT).digest()
        order_hashes += digest[:8]
        place_hashes += digest[8:]
        group_numbers.append(numbers.setdefault(item.group, len(numbers)))
    # Each array is as long as the listing, so they are freed or reused as soon as they can be.
    groups, order = np.asarray(group_numbers), _argsort(np.frombuffer(order_hashes, "<u8"), items)
    del order_hashes
    order = order[np.argsort(groups[order], kind="stable")]
    places = np.frombuffer(place_hashes, "<u8") / 2.0**64
    del place_hashes
    for members in np.split(order, np.cumsum(np.bincount(groups))[:-1]):
        places[members] = (np.arange(len(members)) + places[members]) / len(members)
    del order, members
    order = _argsort(places, items)
    del places
    return spilling.take(items, order)


def _argsort(values: np.ndarray, items: Sequence[Item]) -> np.ndarray:
    """Orders equal values by their items' keys, which must differ."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    for value in np.unique(ordered[1:][ordered[1:] == ordered[:-1]]):
        tied = order[np.searchsorted(ordered, value) : np.searchsorted(ordered, value, "right")]
        tied[:] = sorted(tied.tolist(), key=lambda position: items[position].key)
        for first, second in itertools.pairwise(map(items.__getitem__, tied.tolist())):
            if first.key == second.key:
                raise BuildError(
                    f"Two inputs of split {first.split} have the key {first.key!r}: "
                    f"{_origin(first)} and {_origin(second)}"
                )
    return order


def cut(weights: np.ndarray, num_shards: int | None, shard_size: int) -> list[int]:
    """Returns the bounds of non-empty shards of even weight.

    There are `num_shards` of them or, without that, the fewest that stay within `shard_size`.
    An item heavier than `shard_size` gets a shard of its own.
    """
    count = len(weights)
    before = np.zeros(count + 1, np.int64)
    np.cumsum(weights, out=before[1:])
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
        last = found[-1] if found else None
        if last and last.span and item.span and _continues(last, item):
            size = (last.size or 0) + (item.size or 0)
            found[-1] = last._replace(span=(last.span[0], item.span[1]), size=size)
        else:
            found.append(item)
    return found


def _continues(first: Item, second: Item) -> bool:
    """Whether the second is the next part of the same block."""
    is_adjacent = bool(first.span and second.span and first.span[1] == second.span[0])
    return is_adjacent and first._replace(span=second.span, size=second.size) == second


def _part(item: Item, start: int, stop: int) -> Item:
    origin = item.span[0] if item.span else 0
    size = item.size and item.size * stop // item.count - item.size * start // item.count
    return item._replace(span=(origin + start, origin + stop), size=size)
