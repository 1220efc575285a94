"""Gives the examples of a source random keys, so that the keyed write stores them shuffled.

A table's rows have no address of their own, so unlike files they cannot be shuffled in the plan.
Each planned shard becomes a task that only loads its items.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import xxhash

from shardwright.formats.statistics.duplicates import FINGERPRINT_SIZE
from shardwright.writer.job import Task, write_receipt
from shardwright.writer.keyed.key_ranges import KEY, Histogram, scrambled
from shardwright.writer.keyed.runs import KeyedRecords, SplitSummary, Tally
from shardwright.writer.loading import ShardLoader
from shardwright.writer.monitor import Activity
from shardwright.writer.recipe import Recipe
from shardwright.writer.source_job import BuildPlan, StagedItems
from shardwright.writer.workspace import Workspace

_MAX_HISTOGRAMS = 8


@dataclasses.dataclass(frozen=True)
class ItemsToShuffle:
    items: StagedItems
    first: int  # The position of their first example in the split.


def stage_loading(plan: BuildPlan, workspace: Workspace) -> dict[str, list[Task[ItemsToShuffle]]]:
    """Returns the tasks of each split."""
    tasks: dict[str, list[Task[ItemsToShuffle]]] = {}
    counts: dict[str, int] = {}
    for shard, task in zip(plan.shards, plan.stage(workspace, plan.shards), strict=True):
        inputs = ItemsToShuffle(task.inputs, counts.get(shard.split, 0))
        counts[shard.split] = inputs.first + task.size
        loading = Task(f"input-of-{task.name}", task.digest, task.size, inputs)
        tasks.setdefault(shard.split, []).append(loading)
    return tasks


@dataclasses.dataclass(frozen=True)
class Shuffler:
    """`threads` is how many the tasks of one process may use between them."""

    recipe: Recipe
    seed: int
    threads: int
    _running: list[str] = dataclasses.field(default_factory=list)

    def load(
        self, task: Task[ItemsToShuffle], workspace: Workspace
    ) -> Iterator[KeyedRecords | SplitSummary]:
        """Yields batches of records in the shards' format, and last their summary."""
        self._running.append(task.name)
        try:
            yield from self._load(task, workspace)
        finally:
            self._running.remove(task.name)

    def _load(
        self, task: Task[ItemsToShuffle], workspace: Workspace
    ) -> Iterator[KeyedRecords | SplitSummary]:
        activity = Activity(workspace, task.name, None, self.threads, lambda: len(self._running))
        loader = ShardLoader(self.recipe, activity)
        done, histograms, tally = 0, [Histogram()], Tally()
        with contextlib.closing(loader.load_serialized(task.inputs.items.read())) as serialized:
            for records in serialized:
                start, stop = FINGERPRINT_SIZE * done, FINGERPRINT_SIZE * (done + len(records))
                fingerprints = np.frombuffer(loader.collector.fingerprints[start:stop], np.uint64)
                keys = random_keys(self.seed, task.inputs.first + done, len(records))
                # The sort holds many batches, and the encoder's buffer is several times too large.
                batch = KeyedRecords.of(keys, None, pa.concat_arrays([records]), fingerprints)
                done += len(records)
                tally = Tally.merge([tally, Tally.of(batch.hashes())])
                histograms.append(batch.histogram())
                if len(histograms) > _MAX_HISTOGRAMS:
                    activity.check_permit()
                    histograms = [Histogram.merge(histograms)]
                yield batch
        activity.check_permit()
        write_receipt(workspace, task.name, loader.finish(task, [], workspace))
        yield SplitSummary(
            (), Histogram.merge(histograms), loader.collector.statistics(), (), tally
        )


def random_keys(seed: int, first: int, count: int) -> np.ndarray:
    """Returns the sort keys of the examples from the position `first` on.

    They come from SplitMix64, which gives distinct numbers, and the same ones on every machine.
    """
    steps = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = scrambled(steps + np.uint64(xxhash.xxh3_64_intdigest(b"%d" % seed)))
    return keys.repeat(2).astype(">u8").view(KEY)
