"""Compares the inputs that a source has now with those that a dataset holds."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardwright import concurrency, storage
from shardwright.formats.manifest import Shard
from shardwright.sources.base import Item, input_files
from shardwright.writer import ledger
from shardwright.writer.ledger import Entry, InputName, Ledger, Part
from shardwright.writer.source_job import BuildPlan
from shardwright.writer.updating import stamps
from shardwright.writer.updating.versions import Parent

_THREADS, _INPUTS_AT_A_TIME = 8, 16

Inputs = Mapping[InputName, Sequence[Item]]


class Holding(NamedTuple):
    """A part of the ledger, with its shard if it has one."""

    split: str
    shard: Shard | None
    part: Part
    fingerprints: Callable[[], bytes]


@dataclasses.dataclass(frozen=True)
class Changes:
    added: Collection[InputName] = ()
    removed: Collection[InputName] = ()
    changed: Collection[InputName] = ()

    def __bool__(self) -> bool:
        return any(self.counts().values())

    def counts(self) -> dict[str, int]:
        return {kind: len(names) for kind, names in vars(self).items()}


def inputs_of(plan: BuildPlan) -> Inputs:
    inputs = collections.defaultdict(list)
    for shard in plan.shards:
        for item in shard.items:
            inputs[ledger.name_of(item)].append(item)
    return dict(inputs)


def read_holdings(parent: Parent, stored: Ledger, has_shards: bool) -> list[Holding]:
    """Without `has_shards`, the parts were loaded and then shuffled."""
    shards = ((split, shard) for split, its in parent.dataset.splits.items() for shard in its)

    def holding(number: int) -> Holding:
        part = Part.from_bytes(stored.part(number))
        split, shard = next(shards) if has_shards and part.examples else ("", None)
        return Holding(split, shard, part, lambda: stored.fingerprints(number))

    return list(map(holding, range(stored.count)))


def compare(root: str, inputs: Inputs, holdings: Sequence[Holding], known: set[int]) -> Changes:
    """Reads the files of an input only if neither its stamp nor its listing proves its content."""
    held = collections.defaultdict(list)
    for holding in holdings:
        for entry in holding.part.entries:
            held[entry.name].append(entry)

    def is_stamped(name: InputName) -> bool:
        items = inputs[name]
        has_all = sum(item.count for item in items) == sum(each.planned for each in held[name])
        return has_all and all(stamps.stamp_of(root, item) in known for item in items)

    def differing(names: Sequence[InputName]) -> list[InputName]:
        return [name for name in names if _of_items(root, inputs[name]) != _of_entries(held[name])]

    unsure = (name for name in inputs if name in held and not (known and is_stamped(name)))
    batches = iter(lambda: list(itertools.islice(unsure, _INPUTS_AT_A_TIME)), [])
    threads = max(_THREADS, storage.get_filesystem(root).parallel_requests)
    changed = set(
        itertools.chain.from_iterable(concurrency.ordered_map(differing, batches, threads))
    )
    return Changes(inputs.keys() - held.keys(), held.keys() - inputs.keys(), changed)


def _of_items(root: str, items: Iterable[Item]) -> collections.Counter[str]:
    """Counts examples by their item's digest, since two plans may divide a block differently."""
    counts: collections.Counter[str] = collections.Counter()
    for item in items:
        file_checksums = [file.fingerprint() for file in input_files(root, item)]
        counts[ledger.digest_of(item, file_checksums)] += item.count
    return counts


def _of_entries(entries: Iterable[Entry]) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for entry in entries:
        counts[entry.digest] += entry.planned
    return counts
