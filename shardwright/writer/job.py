"""What the launcher hands to the workers: one job, and a task for each shard."""

import dataclasses
import io
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardwright import storage
from shardwright.schema.field import Field
from shardwright.settings import Settings
from shardwright.sources.base import FileRange, Item, Source
from shardwright.storage import checksums
from shardwright.storage.compression import Stream, Window
from shardwright.writer.plan import PlannedShard
from shardwright.writer.workspace import Workspace

_READ_SIZE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Job:
    source: Source
    fields: tuple[Field, ...]
    settings: Settings
    workspace: Workspace
    recipe_digest: str  # Covers all that turns an item into stored bytes.
    threads: int = 1  # In each worker process.
    remote: bool = False  # Whether it runs on a cluster, which tries a failed bundle again.

    def shard_digest(self, shard: PlannedShard) -> str:
        return checksums.digest([self.recipe_digest, shard.digest])


class Task(NamedTuple):
    """A reference to one shard's items in a staged plan."""

    shard_name: str
    digest: str
    plan_path: str
    offset: int
    size: int

    def read_items(self) -> Iterator[Item]:
        file = Window(
            storage.get_filesystem(self.plan_path).open(self.plan_path), self.offset, self.size
        )
        for line in io.BufferedReader(Stream(file), _READ_SIZE):
            for split, key, files, *rest in json.loads(line):
                yield Item(split, key, tuple(FileRange(*file) for file in files), *rest)


def stage_tasks(job: Job, shards: Sequence[PlannedShard]) -> str:
    """Writes the plan to the workspace, and returns the path of the list of tasks.

    A file, since Dataflow limits the size of the job's graph.
    """
    digests = [job.shard_digest(shard) for shard in shards]
    # Named by content: the workers of an earlier launch may still be reading theirs.
    stem = job.workspace.path("plans", checksums.digest(digests)[:16])
    plan_path, tasks_path = f"{stem}-items.jsonl", f"{stem}-tasks.json"
    tasks, offset = [], 0
    with job.workspace.files.create(plan_path) as write:
        for shard, digest in zip(shards, digests, strict=True):
            start = offset
            for items in shard.batches():
                line = json.dumps(items, separators=(",", ":")).encode() + b"\n"
                write(line)
                offset += len(line)
            tasks.append(Task(shard.name, digest, plan_path, start, offset - start))
    storage.write(tasks_path, json.dumps(tasks).encode())
    return tasks_path


def read_tasks(path: str) -> list[Task]:
    return [Task(*task) for task in json.loads(storage.read(path))]
