"""Writes each shard of many small files in a forked process.

Each file takes some Python, and threads would take turns at it. A process reads, checks and writes
a whole shard, so nothing but its task and its receipt passes between processes.
"""

import functools
import mmap
from collections.abc import Sequence

from shardwright import storage
from shardwright.sources.base import BatchLoader
from shardwright.storage import scanning
from shardwright.util.forking import ForkPool
from shardwright.writer import process_loading
from shardwright.writer.job import Receipt, Task
from shardwright.writer.monitor import Activity
from shardwright.writer.plan import PlannedShard
from shardwright.writer.recipe import Recipe
from shardwright.writer.source_job import SourceJob, StagedItems
from shardwright.writer.workspace import Workspace

_MIN_EXAMPLES = 4096  # With fewer, the processes would take longer to start than they save.


def is_worthwhile(recipe: Recipe, shards: Sequence[PlannedShard], target: str) -> bool:
    """A table is parsed without the GIL, and threads share a bucket's connections and a stream."""
    is_remote = any(storage.get_filesystem(path).remote for path in (recipe.root, target))
    if is_remote or isinstance(recipe.loader, BatchLoader):
        return False
    if len(shards) < 2 or sum(shard.examples for shard in shards) < _MIN_EXAMPLES:
        return False
    files = (file for shard in shards for item in shard.items for file in item.files)
    return not any(file.packing and scanning.is_in_stream(file) for file in files)


class ForkedJob:
    """Runs a `SourceJob` in processes, which last until `close`. It stays in the launcher."""

    def __init__(self, job: SourceJob, processes: int) -> None:
        self._job, self.recipe = job, job.recipe
        # The processes share this count of running tasks, so that the last one uses every core.
        self._running = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._pool = ForkPool(processes, lambda arguments: self._write_here(*arguments))

    def write(self, task: Task[StagedItems], workspace: Workspace, activity: Activity) -> Receipt:
        def share_count() -> None:
            self._running[0] = activity.tasks()

        share_count()
        call = self._pool.submit((task, workspace, activity.max_threads))
        return process_loading.result_of(call, workspace, activity, share_count)

    def close(self) -> None:
        self._pool.close()

    def _write_here(self, task: Task[StagedItems], workspace: Workspace, threads: int) -> Receipt:
        activity = Activity(
            workspace, task.name, max_threads=threads, tasks=lambda: self._running[0]
        )
        write = functools.partial(self._job.write, task, workspace, activity)
        return activity.supervise(write, self.recipe.settings.item_timeout, on_cluster=False)
