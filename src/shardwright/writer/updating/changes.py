"""Compares the inputs that a source has now with those that a dataset holds."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.formats.manifest import Shard
from shardwright.storage import scanning
from shardwright.storage.input_file import FileRange, in_runs, read_ahead
from shardwright.storage.scanning import Scan
from shardwright.util import concurrency
from shardwright.writer import ledger
from shardwright.writer.ledger import Entry, InputName, Ledger, Part
from shardwright.writer.source_job import BuildPlan
from shardwright.writer.updating.versions import Parent

# So much is worth one call. Each file in a bucket takes a request, and a call makes one at a time.
_RUN_SIZE, _LOCAL_RUN_FILES, _REMOTE_RUN_FILES = 8 << 20, 1024, 32


class Holding(NamedTuple):
    """A part of the ledger, with its shard if it has one. `stored` is the part's bytes."""

    split: str
    shard: Shard | None
    part: Part
    fingerprints: Callable[[], bytes]
    stored: bytes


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


def all_changed(plan: BuildPlan, holdings: Sequence[Holding]) -> Changes:
    """Reads no input, for when the ledger cannot show that any is unchanged."""
    now, held = inputs_of(plan), {entry.name for entry in _entries(holdings)}
    return Changes(added=now - held, removed=held - now, changed=now & held)


def read_holdings(parent: Parent, stored: Ledger, has_shards: bool) -> list[Holding]:
    """Without `has_shards`, the parts were loaded and then shuffled."""
    shards = ((split, shard) for split, its in parent.dataset.splits.items() for shard in its)

    def holding(number: int) -> Holding:
        data = stored.part(number)
        part = Part.from_bytes(data)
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
        name = ledger.name_of(item)
        if name not in unproven:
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
    """Counts examples by their item's digest, since two plans may divide a block differently."""
    if not unsure:
        return set()
    items = [item for item in plan.inputs() if ledger.name_of(item) in unsure]
    read = _read_checksums(plan, (file for item in items for file in item.files))
    balance: dict[tuple[InputName, str], int] = collections.defaultdict(int)
    for item in items:
        known = [read[_place(file)] if file.crc32c is None else file.crc32c for file in item.files]
        balance[ledger.name_of(item), ledger.digest_of(item, known)] += item.count
    for entry in _entries(holdings):
        if entry.name in unsure:
            balance[entry.name, entry.digest] -= entry.planned
    return {name for (name, _), count in balance.items() if count}


def _read_checksums(plan: BuildPlan, files: Iterable[FileRange]) -> dict[Any, int]:
    """Returns those that the listing lacks, by `_place`. On a cluster the workers read them."""
    unread = {_place(file): file for file in files if file.crc32c is None}
    ordered = sorted(unread.values(), key=lambda file: (file.path, file.offset or 0))
    source = storage.get_filesystem(plan.recipe.root)
    runs = in_runs(ordered, _RUN_SIZE, _REMOTE_RUN_FILES if source.remote else _LOCAL_RUN_FILES)
    scans = (Scan(_checksums, (run,), run) for run in runs)
    listed = (item.files for shard in plan.shards for item in shard.items) if ordered else ()
    sizes = scanning.bytes_to_read(ordered), sum(file.size for its in listed for file in its)
    threads = max(concurrency.core_count(), source.parallel_requests)
    found = itertools.chain.from_iterable(scanning.run(plan.recipe.root, scans, threads, *sizes))
    return dict(zip(map(_place, ordered), found, strict=True))


def _place(file: FileRange) -> tuple[Any, ...]:
    """The members of a zip file all have the offset 0."""
    return file.path, file.size, file.offset, file.packing and repr(file.packing)


def _checksums(root: str, files: Sequence[FileRange]) -> list[int]:
    return [file.fingerprint() for file in read_ahead(root, files)]


def _moved_skips(plan: BuildPlan, holdings: Sequence[Holding]) -> set[InputName]:
    """Returns the bad inputs that the manifest lists under a place that is no longer theirs."""
    skips = {(e.name, e.source) for e in _entries(holdings) if e.source and e.source != e.key}
    if skips:
        keys = (item.key for shard in plan.shards for item in shard.items)
        skips.difference_update(zip(map(ledger.name_of, plan.inputs()), keys, strict=True))
    return {name for name, _ in skips}


def _entries(holdings: Sequence[Holding]) -> Iterator[Entry]:
    return itertools.chain.from_iterable(holding.part.entries for holding in holdings)
