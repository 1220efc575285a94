"""Cuts the sorted records of each split into shards, and stages the contents of the dataset."""

import bisect
import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from shardwright.errors import BuildError, UsageError
from shardwright.formats import manifest
from shardwright.formats.settings import Settings
from shardwright.formats.statistics.summary import FeatureStatistics
from shardwright.schema.field import Field
from shardwright.schema.splits import NAME_RULE, can_name_split
from shardwright.storage import checksums
from shardwright.writer.committer import Contents, ExpectedShard
from shardwright.writer.job import Task
from shardwright.writer.keyed.kept_shards import KeptShard
from shardwright.writer.keyed.key_ranges import KeyRange
from shardwright.writer.keyed.merging import Duplicates, MergeRange, with_bytes
from shardwright.writer.keyed.runs import Run, SplitSummary
from shardwright.writer.workspace import COMMITTED, PUBLISHING, Workspace

Summaries = Mapping[str, SplitSummary]  # By split. One that has no record may be missing.

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Split:
    """A split to write. Unless `cut` chooses its shards, they are of even size.

    Attributes:
      may_be_empty: whether the dataset is written without it if it has no example.
    """

    name: str
    duplicates: Duplicates = "error"
    cut: Callable[[SplitSummary], list[KeyRange]] | None = None
    may_be_empty: bool = False

    def __post_init__(self) -> None:
        if not can_name_split(self.name):
            raise UsageError(f"{self.name!r} cannot name a split: {NAME_RULE}")


class SortedPlan(NamedTuple):
    tasks: Sequence[Task[MergeRange | KeptShard]]
    plan_digest: str  # That of the dataset after the commit.


class Planner(Protocol):
    def plan(self, summaries: Summaries, workspace: Workspace) -> SortedPlan:
        """Stages the dataset's `Contents`, and returns a task for each shard to write."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardPlanner:
    """Plans a dataset that holds every record.

    Attributes:
      plan_digest: the manifest's or, if the records are keyed examples, the start of it. Those
        have no plan, so their hashes complete it.
      holds_examples: as in `MergeJob`.
    """

    name: str
    fields: tuple[Field, ...]
    settings: Settings
    splits: Sequence[Split]
    plan_digest: str
    history: Sequence[dict[str, Any]] = ()
    holds_examples: bool = True

    def plan(self, summaries: Summaries, workspace: Workspace) -> SortedPlan:
        not_utf8 = sorted({key for summary in summaries.values() for key in summary.not_utf8})
        tasks = []
        for split in self.splits:
            summary = summaries.get(split.name, SplitSummary())
            tasks += self.tasks(split, summary, self.cut(split, summary), not_utf8)
        if not tasks:
            require_examples(self.splits[0].name, SplitSummary())
        contents = Contents(
            shards=[ExpectedShard(task.inputs.split, task.name, task.digest) for task in tasks],
            fields=with_bytes(self.fields, not_utf8),
            plan_digest=self.digest_of(summaries) if self.holds_examples else self.plan_digest,
            history=self.history,
            not_utf8=not_utf8 if self.holds_examples else None,
            records={split: summary.encoded.examples for split, summary in summaries.items()},
        )
        contents.stage(workspace)
        return SortedPlan(tasks, contents.plan_digest)

    def digest_of(self, summaries: Summaries, *more: object) -> str:
        contents = {
            split: sum(run.content for run in summary.runs) % 2**64
            for split, summary in summaries.items()
            if summary.runs
        }
        return f"{self.plan_digest}:{checksums.digest([contents, *more])}"

    def cut(self, split: Split, summary: SplitSummary) -> list[KeyRange]:
        if split.may_be_empty and not summary.runs:
            _LOG.warning("Split %s is empty, so the dataset %s will lack it", split.name, self.name)
            return []
        require_examples(split.name, summary)
        if split.cut:
            return split.cut(summary)
        return summary.histogram.cut_by_size(self.settings.num_shards, self.settings.shard_size)

    def tasks(
        self,
        split: Split,
        summary: SplitSummary,
        ranges: Sequence[KeyRange],
        not_utf8: Collection[str],
        after: int = 0,
        is_whole: bool = True,
    ) -> list[Task[MergeRange]]:
        """Returns a task for each range.

        Args:
          after: how many stored shards come before them in the split.
          is_whole: whether the summary's statistics are those of the records in its runs.
        """
        if summary.not_utf8 and self.settings.format == "avro":
            raise BuildError(
                f"In the split {split.name}, the text feature {min(summary.not_utf8)!r} holds "
                "bytes that are not UTF-8, which an Avro string cannot hold. Declare it as "
                "np.bytes_"
            )
        # The statistics from the encoders would count the examples that are dropped.
        drops = not is_whole or split.duplicates != "error"
        fields = tuple(field.without_classes() for field in with_bytes(self.fields, not_utf8))
        tasks, count = [], after + len(ranges)
        # It leaves out the names of the runs, so that a receipt outlasts a second sort.
        shared = [self.plan_digest, summary.in_runs, split.duplicates, sorted(not_utf8), drops]
        for number, runs in enumerate(_overlapping(ranges, summary.runs)):
            # The first shard's receipt carries the statistics of the whole split.
            statistics = FeatureStatistics() if number else summary.statistics
            inputs = MergeRange(
                split=split.name,
                keys=ranges[number],
                runs=runs,
                duplicates=split.duplicates,
                fields=fields,
                statistics=None if drops else statistics.to_dict(),
            )
            name = self.shard_name(split.name, after + number, count)
            digest = checksums.digest([shared, inputs.keys])
            tasks.append(Task(name, digest, inputs.keys.examples, inputs))
        return tasks

    def shard_name(self, split: str, number: int, count: int) -> str:
        return manifest.shard_name(self.name, split, self.settings.format, number, count)


def plan_once(planner: Planner, summaries: Summaries, workspace: Workspace) -> SortedPlan:
    """Plans a graph's shards. A runner that repeats it after the commit has begun gets no task."""
    if workspace.has_reached(COMMITTED):
        return SortedPlan([], manifest.load(workspace.target).plan_digest)
    if workspace.has_reached(PUBLISHING):
        return SortedPlan([], Contents.read(workspace).plan_digest)
    for split, summary in summaries.items():
        _require_all_sorted(split, summary)
    return planner.plan(summaries, workspace)


def _require_all_sorted(split: str, summary: SplitSummary) -> None:
    encoded, in_runs = summary.encoded, summary.in_runs
    if encoded != in_runs:
        found = "others" if encoded.examples == in_runs.examples else f"{in_runs.examples:,}"
        raise BuildError(
            f"Split {split} gave {encoded.examples:,} examples, but {found} were sorted. The "
            "runner has repeated a step, which then gave other examples. Run the job again, and "
            "make its transforms deterministic."
        )


def merge_summaries(parts: Iterable[Summaries]) -> dict[str, SplitSummary]:
    by_split = collections.defaultdict(list)
    for part in parts:
        for split, summary in part.items():
            by_split[split].append(summary)
    return {split: SplitSummary.merge(its) for split, its in by_split.items()}


def require_examples(split: str, summary: SplitSummary) -> None:
    if not summary.runs:
        raise BuildError(f"Split {split} is empty: it gave no example")


def _overlapping(ranges: Sequence[KeyRange], runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Yields the runs that each range needs, in the order in which one writer made them."""
    by_first = sorted(runs, key=lambda run: run.first)
    reach = list(itertools.accumulate((run.last for run in by_first), max))
    for keys in ranges:
        end = bisect.bisect_left(by_first, keys.stop, key=lambda run: run.first)
        candidates = by_first[bisect.bisect_left(reach, keys.start) : end]
        yield sorted(run for run in candidates if run.last >= keys.start)
