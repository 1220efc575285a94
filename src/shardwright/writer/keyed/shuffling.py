"""Gives the examples of a source random keys, so that the keyed write stores them shuffled.

A table's rows have no address of their own, so unlike files they cannot be shuffled in the plan.
Each planned shard becomes a task that only loads its items.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shardwright import formats, storage
from shardwright.formats.base import group_by_size
from shardwright.formats.manifest import Skipped
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.storage import checksums
from shardwright.writer.job import Receipt, Task, write_receipt
from shardwright.writer.keyed.job import KeyedCommitter, SplitSummary
from shardwright.writer.keyed.key_ranges import Histogram
from shardwright.writer.keyed.runs import KeyedRecords
from shardwright.writer.loading import ShardLoader
from shardwright.writer.monitor import Activity
from shardwright.writer.recipe import Recipe
from shardwright.writer.source_job import BuildPlan, read_items
from shardwright.writer.workspace import Workspace

_BATCH_BYTES = 1 << 20
_MAX_HISTOGRAMS = 16


def stage_loading(plan: BuildPlan, workspace: Workspace) -> dict[str, list[Task]]:
    """Returns each split's tasks. Their inputs include the position of their first example."""
    tasks: dict[str, list[Task]] = {}
    counts: dict[str, int] = {}
    for shard, task in zip(plan.shards, plan.stage(workspace, plan.shards), strict=True):
        first = counts.get(shard.split, 0)
        counts[shard.split] = first + task.size
        loading = task._replace(name=f"input-of-{task.name}", inputs=[task.inputs, first])
        tasks.setdefault(shard.split, []).append(loading)
    return tasks


@dataclasses.dataclass(frozen=True)
class Shuffler:
    """`threads` is how many one task may use."""

    recipe: Recipe
    seed: int
    threads: int

    def load(self, task: Task, workspace: Workspace) -> Iterator[KeyedRecords | SplitSummary]:
        """Yields batches of records in the shards' format, and last their summary."""
        fields, settings = self.recipe.fields, self.recipe.settings
        activity = Activity(workspace, task.name, max_threads=self.threads)
        loader = ShardLoader(self.recipe, activity)
        collector = StatisticsCollector(fields, self.recipe.processing.incidental)
        shard_format = formats.create(settings.format, settings.compression, fields)
        (items, first), done, histograms = task.inputs, 0, [Histogram()]
        with contextlib.closing(loader.load(read_items(*items))) as loaded:
            serialized = shard_format.serialize(map(collector.add, loaded))
            for records in group_by_size(serialized, _BATCH_BYTES):
                fingerprints = collector.fingerprints[8 * done : 8 * (done + len(records))]
                batch = KeyedRecords(
                    random_keys(self.seed, first + done, len(records)),
                    [b""] * len(records),
                    records,
                    np.frombuffer(fingerprints, np.uint64).tolist(),
                )
                done += len(records)
                histograms.append(batch.histogram())
                if len(histograms) > _MAX_HISTOGRAMS:
                    activity.check_permit()
                    histograms = [Histogram.merge(histograms)]
                yield batch
        activity.check_permit()
        pa.default_memory_pool().release_unused()  # The merge that follows cannot reuse it.
        content = checksums.digest(loader.file_checksums)
        receipt = Receipt(task.digest, [], content, loader.skipped, dict(loader.converted))
        storage.write(workspace.path("ledger", task.name), loader.entries.to_part({}))
        write_receipt(workspace, task.name, receipt)
        yield SplitSummary((), Histogram.merge(histograms), collector.statistics())


def random_keys(seed: int, first: int, count: int) -> list[bytes]:
    """Returns the sort keys of the examples from the position `first` on.

    They come from SplitMix64, which gives distinct numbers, and the same ones on every machine.
    """
    steps = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = steps + np.uint64(xxhash.xxh3_64_intdigest(b"%d" % seed))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys.repeat(2).astype(">u8").view("V16").tolist()


@dataclasses.dataclass(frozen=True)
class ShuffledCommitter:
    """Commits what `keyed` has written. `loaded` has the digest of each loading task, by name."""

    keyed: KeyedCommitter
    loaded: Mapping[str, str]
    rejected: Sequence[Skipped]
    incidental: Sequence[str]
    recipe: Mapping[str, Any]
    history: Sequence[Any]

    @property
    def proof(self) -> tuple[str, str]:
        return self.keyed.proof

    def commit(self, workspace: Workspace) -> None:
        committer = dataclasses.replace(
            self.keyed.for_plans(workspace),
            loaded=self.loaded,
            rejected=self.rejected,
            incidental=self.incidental,
            recipe=self.recipe,
            history=self.history,
        )
        committer.commit(workspace)
