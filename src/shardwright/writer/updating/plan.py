"""Plans the shards of an update.

A shard that holds no outdated input is kept, and another is rewritten without those inputs. The
new and the changed inputs go in new shards, after the others of their split.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Sequence

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.manifest import Shard
from shardwright.formats.statistics.duplicates import FINGERPRINT_SIZE
from shardwright.storage import checksums
from shardwright.util import concurrency
from shardwright.writer import ledger
from shardwright.writer.committer import Contents, ExpectedShard
from shardwright.writer.job import Task
from shardwright.writer.ledger import Entry, InputName, Part
from shardwright.writer.plan import PlannedShard, make_plan
from shardwright.writer.source_job import DIGEST_VERSION, BuildPlan, StagedItems
from shardwright.writer.updating.changes import Changes, Holding
from shardwright.writer.updating.rewriting import Rewrite, is_written, receipt_of
from shardwright.writer.updating.versions import Parent
from shardwright.writer.workspace import Workspace


@dataclasses.dataclass(frozen=True)
class _Survivor:
    """What is left of a stored shard: the `entries`, which are the examples of the `ranges`."""

    holding: Holding
    shard: Shard
    entries: list[Entry]
    ranges: list[range]
    name: str = ""

    @property
    def is_whole(self) -> bool:
        return self.examples == self.shard.examples

    @property
    def examples(self) -> int:
        return sum(map(len, self.ranges))

    @property
    def size(self) -> int:
        return self.shard.size * self.examples // self.shard.examples

    @property
    def digest(self) -> str:
        bounds = [(each.start, each.stop) for each in self.ranges]
        return checksums.digest([self.shard.size, self.shard.crc32c, bounds])

    def fingerprints(self) -> bytes:
        data, size = self.holding.fingerprints(), FINGERPRINT_SIZE
        return b"".join(data[size * each.start : size * each.stop] for each in self.ranges)


class UpdatePlan:
    """The shards of an updated dataset. It stays on the launcher.

    Args:
      fresh: the plan of a build from scratch.
      dropped: the inputs whose stored examples go. Those that the source still has are loaded.

    Attributes:
      splits: the shards of each split, in order.
      added: the plan of the new shards.
      kept: how many stored shards stay as they are.
      without_shard: the inputs that stay in the ledger, although they gave no example.
    """

    def __init__(
        self,
        name: str,
        parent: Parent,
        fresh: BuildPlan,
        holdings: Sequence[Holding],
        dropped: Collection[InputName],
    ) -> None:
        self._parent = parent
        old, new = collections.defaultdict(list), collections.defaultdict(list)
        held: set[InputName] = set()
        without_shard: list[Entry] = []
        for holding in holdings:
            entries, ranges = _without(holding.part.entries, dropped)
            held.update(entry.name for entry in entries)
            if holding.shard and ranges:
                old[holding.split].append(_Survivor(holding, holding.shard, entries, ranges))
            else:
                without_shard += entries
        for planned in _plan_new_shards(name, fresh, held):
            new[planned.split].append(planned)
        self.splits: dict[str, list[_Survivor | PlannedShard]] = {}
        for split in sorted({*old, *(shard.split for shard in fresh.shards)}):
            shards: list[_Survivor | PlannedShard] = [*old[split], *new[split]]
            if not shards:
                raise BuildError(f"Split {split} is empty: none of its inputs gave an example")
            format_name = fresh.recipe.settings.format
            self.splits[split] = [
                dataclasses.replace(
                    shard, name=manifest.shard_name(name, split, format_name, number, len(shards))
                )
                for number, shard in enumerate(shards)
            ]
        every = [shard for shards in self.splits.values() for shard in shards]
        self._survivors = [shard for shard in every if isinstance(shard, _Survivor)]
        added = [shard for shard in every if isinstance(shard, PlannedShard)]
        self.added = dataclasses.replace(fresh, shards=added)
        self.kept = sum(survivor.is_whole for survivor in self._survivors)
        self.without_shard = Part(without_shard, {})

    def stage(self, workspace: Workspace) -> tuple[list[Task[Rewrite | StagedItems]], int]:
        """Shares the kept shards. Returns the tasks, and how many an earlier run has done."""
        staged = concurrency.prefetched(
            lambda each: self._stage(workspace, *each),
            ((survivor, survivor.fingerprints()) for survivor in self._survivors),
            workspace.files.parallel_requests,
        )
        rewrites = [task for task in staged if task]
        done = set(self.added.resume(workspace))
        checks = concurrency.prefetched(
            lambda task: is_written(workspace, task), rewrites, workspace.files.parallel_requests
        )
        done.update(task.name for task in itertools.compress(rewrites, checks))
        left = [shard for shard in self.added.shards if shard.name not in done]
        rewrites = [task for task in rewrites if task.name not in done]
        return [*rewrites, *self.added.stage(workspace, left)], len(done)

    def contents(self, target: str, changes: Changes) -> Contents:
        parent, added = self._parent, self.added
        expected = [
            ExpectedShard(split, shard.name, self._digest(shard))
            for split, shards in self.splits.items()
            for shard in shards
        ]
        appended = sum(shard.examples for shard in added.shards) if self._survivors else None
        start = [parent.dataset.plan_digest, ledger.identity(parent.dataset)]
        return Contents(
            shards=expected,
            fields=added.recipe.fields,
            plan_digest=DIGEST_VERSION + checksums.digest([start, added.digest(), expected]),
            history=parent.history(target, changes.counts(), appended),
        )

    def _digest(self, shard: _Survivor | PlannedShard) -> str:
        return self.added.task_digest(shard) if isinstance(shard, PlannedShard) else shard.digest

    def _stage(
        self, workspace: Workspace, survivor: _Survivor, fingerprints: bytes
    ) -> Task[Rewrite] | None:
        """Returns the task that rewrites the shard, unless it can be kept."""
        name, holding = survivor.name, survivor.holding
        part = Part(survivor.entries, holding.part.statistics)
        if survivor.is_whole:
            is_same = len(part.entries) == len(holding.part.entries)
            data = holding.stored if is_same else part.to_bytes()
            receipt = receipt_of(survivor.digest, survivor.shard, part)
            self._parent.keep_shard(receipt, name, data, fingerprints, workspace)
            return None
        path = workspace.path("plans", f"{name}.{checksums.digest(part.entries)[:16]}")
        rewrite = Rewrite(survivor.shard, survivor.ranges, path)
        storage.write(rewrite.part, part.to_bytes())
        storage.write(rewrite.fingerprints, fingerprints)
        return Task(name, survivor.digest, survivor.examples, rewrite)


def _without(
    entries: Sequence[Entry], dropped: Collection[InputName]
) -> tuple[list[Entry], list[range]]:
    """Returns the other entries, and the ranges of their examples."""
    kept: list[Entry] = []
    ranges: list[range] = []
    stop = 0
    for entry in entries:
        start, stop = stop, stop + entry.examples
        if entry.name in dropped:
            continue
        kept.append(entry)
        if ranges and ranges[-1].stop == start:
            ranges[-1] = range(ranges[-1].start, stop)
        elif entry.examples:
            ranges.append(range(start, stop))
    return kept, ranges


def _plan_new_shards(name: str, fresh: BuildPlan, held: set[InputName]) -> list[PlannedShard]:
    """The items keep the order of the fresh plan, in shards that are no larger than its own."""
    settings, as_input, shards = fresh.recipe.settings, fresh.recipe.input_maker(), []
    for _, group in itertools.groupby(fresh.shards, lambda shard: shard.split):
        its = list(group)
        listed = (item for shard in its for item in shard.items)
        items = [item for item in listed if ledger.name_of(as_input(item)) not in held]
        size = max(shard.size for shard in its) if settings.num_shards else settings.shard_size
        even = dataclasses.replace(
            settings, num_shards=None, shard_size=size, max_examples_per_split=None
        )
        planned, _ = make_plan(name, items, even, ordered=True)
        shards += planned
    return shards
