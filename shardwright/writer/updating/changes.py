"""Compares the inputs that a source has now with those that a dataset holds."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from shardwright import concurrency, storage
from shardwright.formats.manifest import Shard
from shardwright.sources.base import Item, input_files
from shardwright.writer import ledger
from shardwright.writer.ledger import Entry, InputName, Ledger, Part
from shardwright.writer.source_job import BuildPlan
from shardwright.writer.updating.versions import Parent

_THREADS, _INPUTS_AT_A_TIME = 8, 16


class Holding(NamedTuple):
    """A part of the ledger, with its shard if it has one. `stored` is its bytes, if known."""

    split: str
    shard: Shard | None
    part: Part
    fingerprints: Callable[[], bytes]
    stored: bytes | None = None


@dataclasses.dataclass(frozen=True)
class Changes:
    added: Collection[InputName] = ()
    removed: Collection[InputName] = ()
    changed: Collection[InputName] = ()

    def __bool__(self) -> bool:
        return any(self.counts().values())

    def counts(self) -> dict[str, int]:
        return {kind: len(names) for kind, names in vars(self).items()}


def inputs_of(plan: BuildPlan) -> set[InputName]:
    return set(map(ledger.name_of, plan.inputs()))


def read_holdings(parent: Parent, stored: Ledger, has_shards: bool) -> list[Holding]:
    """Without `has_shards`, the parts were loaded and then shuffled."""
    shards = ((split, shard) for split, its in parent.dataset.splits.items() for shard in its)

    def holding(number: int) -> Holding:
        part = Part.from_bytes(data := stored.part(number))
        split, shard = next(shards) if has_shards and part.examples else ("", None)
        return Holding(split, shard, part, lambda: stored.fingerprints(number), data)

    return list(map(holding, range(stored.count)))


def compare(plan: BuildPlan, holdings: Sequence[Holding], is_stamped: Iterable[bool]) -> Changes:
    """Reads the files of an input only if neither its stamps nor its listing prove its content.

    `is_stamped` says of each item of the plan whether the dataset is known to hold it as it is.
    """
    # The count of each stored input's planned examples that no stamp has vouched for.
    unproven: dict[InputName, int] = collections.defaultdict(int)
    for entry in _entries(holdings):
        unproven[entry.name] += entry.planned
    added, unsure, removed = set(), set(), set(unproven)
    for item, has_stamp in zip(plan.inputs(), is_stamped, strict=True):
        if (name := ledger.name_of(item)) not in unproven:
            added.add(name)
            continue
        removed.discard(name)
        if has_stamp:
            unproven[name] -= item.count
        else:
            unsure.add(name)
    unsure.update(name for name, count in unproven.items() if count and name not in removed)
    changed = _differing(plan, holdings, unsure) | (_moved_skips(plan, holdings) - removed)
    return Changes(added, removed, changed)


def _differing(
    plan: BuildPlan, holdings: Sequence[Holding], unsure: Collection[InputName]
) -> set[InputName]:
    root, items, held = (
        plan.recipe.root,
        collections.defaultdict(list),
        collections.defaultdict(list),
    )
    for item in plan.inputs() if unsure else ():
        if (name := ledger.name_of(item)) in unsure:
            items[name].append(item)
    for entry in _entries(holdings) if unsure else ():
        if entry.name in unsure:
            held[entry.name].append(entry)

    def differing(names: Sequence[InputName]) -> list[InputName]:
        return [name for name in names if _of_items(root, items[name]) != _of_entries(held[name])]

    names = iter(items)
    batches = iter(lambda: list(itertools.islice(names, _INPUTS_AT_A_TIME)), [])
    threads = max(_THREADS, storage.get_filesystem(root).parallel_requests)
    return set(itertools.chain.from_iterable(concurrency.ordered_map(differing, batches, threads)))


def _moved_skips(plan: BuildPlan, holdings: Sequence[Holding]) -> set[InputName]:
    """Returns the bad inputs that the manifest lists under a place that is no longer theirs."""
    skips = {(e.name, e.source) for e in _entries(holdings) if e.source and e.source != e.key}
    if skips:
        keys = (item.key for shard in plan.shards for item in shard.items)
        skips.difference_update(zip(map(ledger.name_of, plan.inputs()), keys, strict=True))
    return {name for name, _ in skips}


def _entries(holdings: Sequence[Holding]) -> Iterator[Entry]:
    return itertools.chain.from_iterable(holding.part.entries for holding in holdings)


def _of_items(root: str, items: Iterable[Item]) -> dict[str, int]:
    """Counts examples by their item's digest, since two plans may divide a block differently."""
    counts: dict[str, int] = collections.defaultdict(int)
    for item in items:
        file_checksums = [file.fingerprint() for file in input_files(root, item)]
        counts[ledger.digest_of(item, file_checksums)] += item.count
    return counts


def _of_entries(entries: Iterable[Entry]) -> dict[str, int]:
    counts: dict[str, int] = collections.defaultdict(int)
    for entry in entries:
        if entry.planned:
            counts[entry.digest] += entry.planned
    return counts
