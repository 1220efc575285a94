"""Plans, writes and commits the shards of splits whose records have been sorted into runs."""

import bisect
import dataclasses
import itertools
import json
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import xxhash

from shardwright import formats, storage
from shardwright.errors import BuildError, UsageError
from shardwright.formats import manifest
from shardwright.formats.base import Record
from shardwright.formats.settings import Settings
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.formats.statistics.summary import FeatureStatistics
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.schema.field import Field
from shardwright.schema.splits import NAME_RULE, can_name_split
from shardwright.storage import checksums
from shardwright.writer import ledger
from shardwright.writer.assembly import DatasetCommitter, ExpectedShard, Metadata
from shardwright.writer.job import Receipt, Task
from shardwright.writer.keyed.key_ranges import Histogram, KeyRange
from shardwright.writer.keyed.runs import Merge, Run
from shardwright.writer.monitor import Activity
from shardwright.writer.shard import Destination, write_shard
from shardwright.writer.workspace import Workspace

# What happens to examples that share a key. A generator's "first" is well defined. The order of a
# PCollection is not, so "any" keeps the one whose record has the smallest hash.
Duplicates = Literal["error", "first", "any"]


@dataclasses.dataclass(frozen=True)
class SplitSummary:
    """What is known of some records of a split. Summaries merge in any order."""

    runs: Sequence[Run] = ()
    histogram: Histogram = dataclasses.field(default_factory=Histogram)
    statistics: FeatureStatistics = dataclasses.field(default_factory=FeatureStatistics)
    not_utf8: Collection[str] = ()  # The keys of the text features that hold other bytes.

    @staticmethod
    def merge(summaries: Iterable["SplitSummary"]) -> "SplitSummary":
        parts = [SplitSummary(), *summaries]
        return SplitSummary(
            [run for part in parts for run in part.runs],
            Histogram.merge([part.histogram for part in parts]),
            FeatureStatistics.merge(part.statistics for part in parts),
            {key for part in parts for key in part.not_utf8},
        )


@dataclasses.dataclass(frozen=True)
class Split:
    """A split to write. Unless `cut` chooses its shards, they are of even size."""

    name: str
    duplicates: Duplicates = "error"
    cut: Callable[[SplitSummary], list[KeyRange]] | None = None

    def __post_init__(self) -> None:
        if not can_name_split(self.name):
            raise UsageError(f"{self.name!r} cannot name a split: {NAME_RULE}")


class SplitPlan(NamedTuple):
    """The tasks of a split. It is stored in the workspace, where the commit and a rerun find it."""

    digest: str  # That of the job that made it.
    tasks: list[Task]
    not_utf8: list[str]


@dataclasses.dataclass(frozen=True)
class KeyedJob:
    """Writes a shard by merging a range of keys from the runs of its split."""

    name: str
    fields: tuple[Field, ...]
    settings: Settings
    digest: str
    holds_examples: bool = True  # Else the records are already in the shards' format.
    origin: str = ""  # Identifies the code and the source, which only a resume must compare.

    def plan(self, summary: SplitSummary, split: Split, workspace: Workspace) -> list[Task]:
        if not summary.runs:
            raise BuildError(f"Split {split.name} is empty: it gave no example")
        if split.cut:
            ranges = split.cut(summary)
        else:
            settings = self.settings
            ranges = summary.histogram.cut_by_size(settings.num_shards, settings.shard_size)
        return self.plan_ranges(summary, split, ranges, workspace)

    def plan_ranges(
        self,
        summary: SplitSummary,
        split: Split,
        ranges: Sequence[KeyRange],
        workspace: Workspace,
        after: int = 0,
    ) -> list[Task]:
        """Stores and returns a task for each range. `after` shards of an update come first."""
        settings, not_utf8 = self.settings, sorted(summary.not_utf8)
        if not_utf8 and settings.format == "avro":
            raise BuildError(
                f"In the split {split.name}, the text feature {not_utf8[0]!r} holds bytes that are "
                "not UTF-8, which an Avro string cannot hold. Declare it as np.bytes_"
            )
        tasks, count = [], after + len(ranges)
        for number, runs in enumerate(_overlapping(ranges, summary.runs)):
            inputs = {
                "split": split.name,
                "range": tuple(ranges[number]),
                "runs": list(map(tuple, runs)),
                "duplicates": split.duplicates,
                "drops": bool(after) or split.duplicates != "error",
                "not_utf8": not_utf8,
                # The first shard's receipt carries the statistics of the whole split.
                "statistics": (FeatureStatistics() if number else summary.statistics).to_dict(),
            }
            name = manifest.shard_name(
                self.name, split.name, settings.format, after + number, count
            )
            digest = checksums.digest([self.digest, inputs])
            tasks.append(Task(name, digest, ranges[number].examples, inputs))
        stored = json.dumps(SplitPlan(self.digest + self.origin, tasks, not_utf8)).encode()
        storage.write(workspace.path("splits", split.name), stored)
        return tasks

    def find_plan(self, split: str, workspace: Workspace) -> SplitPlan | None:
        try:
            digest, tasks, not_utf8 = json.loads(storage.read(workspace.path("splits", split)))
        except (FileNotFoundError, ValueError):  # A power failure can leave it torn.
            return None
        plan = SplitPlan(digest, [Task(*task) for task in tasks], not_utf8)
        return plan if digest == self.digest + self.origin else None

    def write(self, task: Task, workspace: Workspace, activity: Activity) -> Receipt:
        inputs, settings = task.inputs, self.settings
        merge = _merge(task)
        fields = with_bytes(self.fields, inputs["not_utf8"])
        # The statistics from the encoders would count the examples that were dropped.
        collector = StatisticsCollector(fields) if inputs["drops"] else None
        codec, is_avro = ExampleCodec(fields), settings.format == "avro" and self.holds_examples

        def records() -> Iterator[Record]:
            for batch in merge.batches():
                activity.steps += 1
                activity.status.done += len(batch)
                if not (collector or is_avro):
                    yield from batch
                    continue
                for record in batch:
                    example = codec.decode(record)
                    if collector:
                        collector.add(example)
                    yield example if is_avro else record

        shard = write_shard(
            activity.guarded(records()),
            Destination(workspace.output, task.name),
            formats.create(settings.format, settings.compression, fields),
        )
        fingerprints = merge.entries["fingerprint"].tobytes()
        keys = merge.entries["key"].tobytes() if self.holds_examples else b""
        ledger.stage(workspace, task.name, keys, fingerprints)
        statistics = collector.statistics().to_dict() if collector else inputs["statistics"]
        content = xxhash.xxh3_128_hexdigest(merge.entries["content"].tobytes())
        return Receipt(task.digest, [shard], content, statistics=statistics)


@dataclasses.dataclass(frozen=True)
class KeyedCommitter:
    """Commits the splits that `job` has planned and written.

    Attributes:
      fields: the final ones. A builder may name its classes while it generates.
    """

    job: KeyedJob
    splits: Sequence[str]
    fields: tuple[Field, ...]
    metadata: Metadata

    @property
    def proof(self) -> tuple[str, str]:
        return manifest.FILE_NAME, self.job.digest

    def commit(self, workspace: Workspace) -> None:
        self.for_plans(workspace).commit(workspace)

    def for_plans(self, workspace: Workspace) -> DatasetCommitter:
        """Returns the committer of the shards that the stored plans list."""
        expected, not_utf8 = [], set()
        for split in self.splits:
            if not (plan := self.job.find_plan(split, workspace)):
                raise BuildError(
                    f"The plan of the split {split} is not in {workspace.folder}. The workers and "
                    "the launcher must see the same storage."
                )
            expected += [ExpectedShard(split, task.name, task.digest) for task in plan.tasks]
            not_utf8.update(plan.not_utf8)
        return DatasetCommitter(
            name=self.job.name,
            settings=self.job.settings,
            fields=with_bytes(self.fields, not_utf8),
            expected=expected,
            rejected=(),
            incidental=(),
            plan_digest=self.job.digest,
            metadata=self.metadata,
            recipe={"not_utf8": sorted(not_utf8)},
        )


def runs_folder(workspace: Workspace, is_local: bool) -> str:
    """Returns where the runs go, given whether this machine writes and reads all of them.

    Such runs each span every key, so in a bucket they would cost a request for each run and shard.
    """
    if is_local and workspace.files.remote:
        return storage.join(tempfile.gettempdir(), f"shardwright-{workspace.run}")
    return workspace.path("sorted", workspace.run)


def _merge(task: Task) -> Merge:
    """Returns the records of a task's shard, after it has dealt with repeated keys."""
    inputs = task.inputs
    keys, duplicates = KeyRange(*inputs["range"]), inputs["duplicates"]
    runs = [Run(*run) for run in inputs["runs"]]
    merge = Merge(runs, keys.start, keys.stop, by_content=duplicates == "any")
    repeats = merge.repeats() & (merge.entries["name_size"] > 0)  # Bare examples may repeat.
    if repeats.any() and duplicates == "error":
        raise _duplicate_error(merge, repeats.nonzero()[0].tolist(), inputs["split"])
    positions = np.arange(len(repeats))[keys.first : keys.last]
    merge.keep(positions[~repeats[positions]])
    return merge


def _overlapping(ranges: Sequence[KeyRange], runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Yields the runs that each range needs, in the order in which one writer made them."""
    by_first = sorted(runs, key=lambda run: run.first)
    reach = list(itertools.accumulate((run.last for run in by_first), max))
    for keys in ranges:
        end = bisect.bisect_left(by_first, keys.stop, key=lambda run: run.first)
        candidates = by_first[bisect.bisect_left(reach, keys.start) : end]
        yield sorted(run for run in candidates if run.last >= keys.start)


def _duplicate_error(merge: Merge, positions: Sequence[int], split: str) -> BuildError:
    first, second = merge.name(positions[0] - 1), merge.name(positions[0])
    keys = f"the key {first}"
    if first != second:
        keys = f"the keys {first} and {second}, which TFDS takes for one"
    more = f" At least {len(positions) - 1:,} more examples repeat a key." if positions[1:] else ""
    return BuildError(
        f"Two examples of the split {split} have {keys}.{more} Make the keys unique, or set "
        "ignore_duplicates to keep one example for each."
    )


def with_bytes(
    fields: Sequence[Field], keys: Collection[str], prefix: str = ""
) -> tuple[Field, ...]:
    """Turns the text fields that have these keys into bytes."""

    def changed(field: Field) -> Field:
        key = prefix + field.name
        if field.children:
            inner = f"{key}/" if field.kind == "record" else prefix
            return field.replace(children=with_bytes(field.children, keys, inner))
        return field.replace(kind="bytes") if key in keys else field

    return tuple(map(changed, fields))
