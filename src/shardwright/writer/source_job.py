"""The job that writes the items of a source, and the plan that it follows."""

import contextlib
import dataclasses
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwright import formats, storage
from shardwright.formats.manifest import Skipped
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.sources.base import Item
from shardwright.storage import checksums, scanning
from shardwright.storage.base import Stream, Window
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.scanning import Scan
from shardwright.writer import ledger
from shardwright.writer.forked_loading import ForkedLoading
from shardwright.writer.job import Receipt, Task
from shardwright.writer.loading import ShardLoader
from shardwright.writer.monitor import Activity
from shardwright.writer.plan import PlannedShard
from shardwright.writer.recipe import Recipe
from shardwright.writer.shard import Destination, write_shard
from shardwright.writer.workspace import Workspace

_READ_SIZE = 1 << 20
_THREADS = 16


@dataclasses.dataclass(frozen=True)
class BuildPlan:
    """The shards that a build will write. It stays on the launcher."""

    recipe: Recipe
    recipe_digest: str
    shards: Sequence[PlannedShard]
    rejected: Sequence[Skipped]
    shuffle_seed: int | None = None  # If it is set, the shards are only what workers load at once.
    recorded: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # See `Recipe.recorded`.

    def digest(self, rejected: Sequence[Skipped] | None = None) -> str:
        """Returns the `plan_digest` of the manifest."""
        shards = [(shard.name, shard.digest) for shard in self.shards]
        rejected = self.rejected if rejected is None else rejected
        return checksums.digest([self.recipe_digest, shards, rejected])

    def inputs(self) -> Iterator[Item]:
        """Yields each item as the ledger knows it."""
        items = (item for shard in self.shards for item in shard.items)
        return map(self.recipe.input_maker(), items)

    def task_digest(self, shard: PlannedShard) -> str:
        return checksums.digest([self.recipe_digest, shard.digest])

    def content_digests(self, shards: Sequence[PlannedShard]) -> Iterator[str]:
        """Yields the fingerprint of what each shard's input files hold now."""

        def files_of(shard: PlannedShard) -> list[FileRange]:
            return [file for item in shard.items for file in item.files]

        unread = source_size = 0
        for files in map(files_of, shards):
            unread += scanning.bytes_to_read(file for file in files if file.crc32c is None)
            source_size += sum(file.size for file in files)
        scans = (Scan(_content_digest, (files,), files) for files in map(files_of, shards))
        return scanning.run(self.recipe.root, scans, _THREADS, unread, source_size)

    def stage(self, workspace: Workspace, shards: Sequence[PlannedShard]) -> list[Task]:
        """Writes the items of `shards` to one file, and returns tasks that refer to its parts."""
        digests = list(map(self.task_digest, shards))
        path = workspace.path("plans", f"{checksums.digest(digests)[:16]}-items.jsonl")
        tasks, offset = [], 0
        with workspace.files.create(path) as write:
            for shard, digest in zip(shards, digests, strict=True):
                start = offset
                for items in shard.batches():
                    line = json.dumps(items, separators=(",", ":")).encode() + b"\n"
                    write(line)
                    offset += len(line)
                tasks.append(Task(shard.name, digest, shard.count, [path, start, offset - start]))
        return tasks


@dataclasses.dataclass(frozen=True)
class SourceJob:
    recipe: Recipe
    forks: ForkedLoading | None = None  # Only a job that stays in this process has them.

    def write(self, task: Task, workspace: Workspace, activity: Activity) -> Receipt:
        fields, settings = self.recipe.fields, self.recipe.settings
        loader = ShardLoader(self.recipe, activity)
        collector = StatisticsCollector(fields, self.recipe.processing.incidental)
        items = read_items(*task.inputs)
        if self.forks:
            loaded = self.forks.load(items, task.name, workspace, activity, loader, collector)
        else:
            loaded = loader.load(items)
        with contextlib.closing(loaded):
            shard = write_shard(
                activity.guarded(loaded if self.forks else map(collector.add, loaded)),
                Destination(workspace.output, task.name),
                formats.create(settings.format, settings.compression, fields),
            )
        statistics = collector.statistics().to_dict()
        part = loader.entries.to_part(statistics)
        ledger.stage(workspace, task.name, part, bytes(collector.fingerprints))
        return Receipt(
            task.digest,
            [shard],
            checksums.digest(loader.file_checksums),
            loader.skipped,
            dict(loader.converted),
            statistics,
        )


def _content_digest(root: str, files: Sequence[FileRange]) -> str:
    return checksums.digest([InputFile(root, file).fingerprint() for file in files])


def read_items(path: str, offset: int, size: int) -> Iterator[Item]:
    file = Window(storage.get_filesystem(path).open(path), offset, size)
    for line in io.BufferedReader(Stream(file), _READ_SIZE):
        for split, key, files, *rest in json.loads(line):
            yield Item(split, key, tuple(FileRange(*file) for file in files), *rest)
