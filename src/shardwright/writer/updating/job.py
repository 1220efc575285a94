"""Plans and writes the shards of an update.

A shard that holds no outdated input is kept, and another is rewritten without those inputs. The
new and the changed inputs go in new shards, after the others of their split.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.manifest import Shard, Skipped
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.formats.statistics.duplicates import FINGERPRINT_SIZE
from shardwright.readers import integrity
from shardwright.storage import checksums
from shardwright.util import concurrency
from shardwright.writer import ledger, resume
from shardwright.writer.assembly import DatasetCommitter, ExpectedShard, Metadata
from shardwright.writer.job import Receipt, Task, find_receipt, write_receipt
from shardwright.writer.ledger import Entry, InputName, Part
from shardwright.writer.monitor import Activity
from shardwright.writer.plan import PlannedShard, make_plan, weight
from shardwright.writer.shard import Destination, write_shard
from shardwright.writer.source_job import BuildPlan, SourceJob
from shardwright.writer.updating import stored_records
from shardwright.writer.updating.changes import Changes, Holding
from shardwright.writer.updating.versions import Parent
from shardwright.writer.workspace import Workspace


@dataclasses.dataclass(frozen=True)
class _Survivor:
    """What is left of a stored shard: the `entries`, which are the examples of the `ranges`."""

    holding: Holding
    shard: Shard
    entries: list[Entry]
    ranges: list[tuple[int, int]]
    name: str = ""

    @property
    def is_whole(self) -> bool:
        return self.ranges == [(0, self.shard.examples)]

    @property
    def examples(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    @property
    def digest(self) -> str:
        return checksums.digest([self.shard.size, self.shard.crc32c, self.ranges])

    def fingerprints(self) -> bytes:
        data, size = self.holding.fingerprints(), FINGERPRINT_SIZE
        return b"".join(data[size * start : size * stop] for start, stop in self.ranges)


class UpdatePlan:
    """The shards of an updated dataset. It stays on the launcher.

    Args:
      fresh: the plan of a build from scratch.
      dropped: the inputs whose stored examples go. Those that the source still has are loaded.
    """

    def __init__(
        self,
        name: str,
        parent: Parent,
        fresh: BuildPlan,
        holdings: Sequence[Holding],
        dropped: Collection[InputName],
    ) -> None:
        self._name, self._parent, self._fresh = name, parent, fresh
        self._without_shard: list[Entry] = []
        old, new = collections.defaultdict(list), collections.defaultdict(list)
        held: set[InputName] = set()
        for holding in holdings:
            entries, ranges = _without(holding.part.entries, dropped)
            held.update(entry.name for entry in entries)
            if holding.shard and ranges:
                old[holding.split].append(_Survivor(holding, holding.shard, entries, ranges))
            else:
                self._without_shard += entries
        for shard in _plan_new_shards(name, fresh, held):
            new[shard.split].append(shard)
        self.survivors: list[_Survivor] = []
        added: list[PlannedShard] = []
        self.splits: dict[str, list[Any]] = {}
        for split in sorted({shard.split for shard in fresh.shards}):
            if not (count := len(old[split]) + len(new[split])):
                raise BuildError(f"Split {split} is empty: none of its inputs gave an example")
            format_name = fresh.recipe.settings.format
            self.splits[split] = [
                dataclasses.replace(
                    each, name=manifest.shard_name(name, split, format_name, n, count)
                )
                for n, each in enumerate[Any]([*old[split], *new[split]])
            ]
            self.survivors += self.splits[split][: len(old[split])]
            added += self.splits[split][len(old[split]) :]
        self.added = dataclasses.replace(fresh, shards=added)
        self.kept = sum(survivor.is_whole for survivor in self.survivors)

    def stage(self, workspace: Workspace) -> tuple[list[Task], int]:
        """Shares the kept shards. Returns the tasks, and how many an earlier run has done."""
        requests = workspace.files.parallel_requests
        staged = concurrency.prefetched(
            lambda each: self._stage(workspace, *each),
            ((survivor, survivor.fingerprints()) for survivor in self.survivors),
            requests,
        )
        rewrites = [task for task in staged if task]
        done = set(resume.valid_receipts(self.added, workspace))
        done.update(task.name for task in rewrites if _is_written(workspace, task))
        left = [shard for shard in self.added.shards if shard.name not in done]
        rewrites = [task for task in rewrites if task.name not in done]
        return [*rewrites, *self.added.stage(workspace, left)], len(done)

    def committer(self, target: str, changes: Changes, metadata: Metadata) -> DatasetCommitter:
        recipe, idle = self._fresh.recipe, Part(self._without_shard, {})
        expected = [
            ExpectedShard(split, each.name, self._digest(each))
            for split, its in self.splits.items()
            for each in its
        ]
        appended = sum(shard.count for shard in self.added.shards) if self.survivors else 0
        origin = [self._parent.dataset.plan_digest, ledger.identity(self._parent.dataset)]
        return DatasetCommitter(
            name=self._name,
            settings=recipe.settings,
            fields=recipe.fields,
            expected=expected,
            rejected=[*self._fresh.rejected, *skipped_in(idle.entries)],
            incidental=recipe.processing.incidental,
            plan_digest=checksums.digest([origin, self.added.digest(), expected]),
            metadata=metadata,
            recipe=self._fresh.recorded,
            history=self._parent.history(target, changes.counts(), appended),
            without_shard=idle,
        )

    def sizes(self) -> dict[str, dict[str, int]]:
        """Returns what `BuildResult.splits` will be, as far as the plan shows."""

        def size(each: Any) -> tuple[int, int]:
            if isinstance(each, PlannedShard):
                return each.count, sum(map(weight, each.items))
            return each.examples, each.shard.size * each.examples // each.shard.examples

        found = {}
        for split, its in self.splits.items():
            examples, total = map(sum, zip(*map(size, its), strict=True))
            found[split] = {"examples": examples, "shards": len(its), "bytes": total}
        return found

    def _digest(self, each: _Survivor | PlannedShard) -> str:
        return self.added.task_digest(each) if isinstance(each, PlannedShard) else each.digest

    def _stage(self, workspace: Workspace, survivor: _Survivor, fingerprints: bytes) -> Task | None:
        """Returns the task that rewrites the shard, unless it can be shared."""
        name, part = survivor.name, Part(survivor.entries, survivor.holding.part.statistics)
        if not survivor.is_whole:
            path = workspace.path("plans", f"{name}.{checksums.digest(part.entries)[:16]}")
            storage.write(path, part.to_bytes())
            storage.write(f"{path}.fingerprints", fingerprints)
            inputs = {"shard": dataclasses.asdict(survivor.shard), "ranges": survivor.ranges}
            return Task(name, survivor.digest, survivor.examples, {**inputs, "part": path})
        workspace.files.remove(workspace.path("receipts", name))
        shard = self._parent.share(survivor.shard, workspace, name)
        is_same = len(part.entries) == len(survivor.holding.part.entries)
        data = (is_same and survivor.holding.stored) or part.to_bytes()
        ledger.stage(workspace, name, data, fingerprints)
        write_receipt(workspace, name, _receipt(survivor.digest, shard, part))
        return None


@dataclasses.dataclass(frozen=True)
class UpdateJob:
    """Rewrites the shards of `parent`, and leaves the new ones to `source`."""

    source: SourceJob
    parent: Parent

    def write(self, task: Task, workspace: Workspace, activity: Activity) -> Receipt:
        if not isinstance(task.inputs, dict):
            return self.source.write(task, workspace, activity)
        recipe, shard_format = self.source.recipe, self.parent.dataset.shard_format()
        shard = Shard.from_dict(task.inputs["shard"])
        collector = StatisticsCollector(recipe.fields, recipe.processing.incidental)

        def records() -> Iterator[Any]:
            for record in stored_records.read(self.parent, shard, task.inputs["ranges"]):
                activity.steps += 1
                activity.status.done += 1 if isinstance(record, dict) else len(record)
                yield collector.add(record)

        destination = Destination(workspace.output, task.name)
        written = write_shard(activity.guarded(records()), destination, shard_format)
        path = task.inputs["part"]
        part = Part(Part.from_bytes(storage.read(path)).entries, collector.statistics().to_dict())
        ledger.stage(workspace, task.name, part.to_bytes(), storage.read(f"{path}.fingerprints"))
        return _receipt(task.digest, written, part)


def skipped_in(entries: Sequence[Entry]) -> list[Skipped]:
    return [Skipped(entry.source, reason) for entry in entries for reason in entry.skipped]


def _receipt(digest: str, shard: Shard, part: Part) -> Receipt:
    skipped, statistics = skipped_in(part.entries), dict(part.statistics)
    return Receipt(digest, [shard], shard.crc32c, skipped, part.conversions(), statistics)


def _is_written(workspace: Workspace, task: Task) -> bool:
    """Removes a receipt that no longer holds, since a worker would trust it."""
    receipt = find_receipt(workspace, task.name, task.digest)
    if receipt and not integrity.file_problems(workspace.output, receipt.shards[0]):
        written = Part.from_bytes(storage.read(workspace.path("ledger", task.name)))
        if written.entries == Part.from_bytes(storage.read(task.inputs["part"])).entries:
            return True
    workspace.files.remove(workspace.path("receipts", task.name))
    return False


def _without(
    entries: Sequence[Entry], dropped: Collection[InputName]
) -> tuple[list[Entry], list[tuple[int, int]]]:
    """Returns the other entries, and the ranges of their examples."""
    kept, ranges = [], list[tuple[int, int]]()
    for entry, stop in zip(entries, itertools.accumulate(e.examples for e in entries), strict=True):
        if entry.name in dropped:
            continue
        kept.append(entry)
        if ranges and ranges[-1][1] == stop - entry.examples:
            ranges[-1] = ranges[-1][0], stop
        elif entry.examples:
            ranges.append((stop - entry.examples, stop))
    return kept, ranges


def _plan_new_shards(name: str, fresh: BuildPlan, held: set[InputName]) -> list[PlannedShard]:
    """The items keep the order of the fresh plan, in shards that are no larger than its own."""
    settings, as_input, shards = fresh.recipe.settings, fresh.recipe.input_maker(), []
    for _, group in itertools.groupby(fresh.shards, lambda shard: shard.split):
        its = list(group)
        listed = (item for shard in its for item in shard.items)
        items = [item for item in listed if ledger.name_of(as_input(item)) not in held]
        size = settings.shard_size
        if settings.num_shards:
            size = max(sum(map(weight, shard.items)) for shard in its)
        even = dataclasses.replace(
            settings, num_shards=None, shard_size=size, max_examples_per_split=None
        )
        shards += make_plan(name, items, even, ordered=True)[0]
    return shards
