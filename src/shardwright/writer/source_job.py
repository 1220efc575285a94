"""The job that writes the items of a source, and the plan that it follows."""

import contextlib
import dataclasses
import io
import json
from collections.abc import Generator, Iterator, Sequence

from shardwright import formats, storage
from shardwright.formats.base import Record
from shardwright.formats.manifest import Skipped
from shardwright.readers import integrity
from shardwright.sources.base import Item
from shardwright.storage import checksums, retention, scanning
from shardwright.storage.base import Stream, Window, remove_files
from shardwright.storage.input_file import FileRange, read_ahead
from shardwright.storage.scanning import Scan
from shardwright.util import concurrency
from shardwright.util.forking import ForkPool
from shardwright.writer import process_loading
from shardwright.writer.job import Receipt, Task, find_receipt
from shardwright.writer.ledger import Origin
from shardwright.writer.loading import ShardLoader
from shardwright.writer.monitor import Activity
from shardwright.writer.plan import PlannedShard
from shardwright.writer.recipe import Recipe
from shardwright.writer.shard import Destination, write_shard
from shardwright.writer.workspace import Workspace

# Starts each `plan_digest`. Raise it with any change in what a plan's fingerprint covers: a rerun
# then compares a dataset of an earlier release by its ledger.
DIGEST_VERSION = "2:"

_READ_SIZE = 1 << 20
_THREADS = 16


@dataclasses.dataclass(frozen=True)
class StagedItems:
    """The items of one task, as lines of JSON in a part of a file."""

    path: str
    offset: int
    size: int

    def read(self) -> Iterator[Item]:
        file = Window(storage.get_filesystem(self.path).open(self.path), self.offset, self.size)
        for line in io.BufferedReader(Stream(file), _READ_SIZE):
            for split, key, files, *rest in json.loads(line):
                yield Item(split, key, tuple(FileRange(*file) for file in files), *rest)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildPlan:
    """The shards that a build will write. It stays on the launcher.

    Attributes:
      listed_at: the time at which the listing began.
      shuffle_seed: if it is set, the shards are only what workers load at once.
      is_traceable: whether `recipe_digest` covers all that the builder's `setup` gave. If not,
        nothing shows that earlier work is still valid.
    """

    recipe: Recipe
    recipe_digest: str
    origin: Origin
    shards: Sequence[PlannedShard]
    rejected: Sequence[Skipped]
    listed_at: float
    shuffle_seed: int | None = None
    is_traceable: bool = True

    def digest(self) -> str:
        """Returns the `plan_digest` of the manifest."""
        shards = [(shard.name, shard.digest) for shard in self.shards]
        rejected = [each.source for each in self.rejected]
        return DIGEST_VERSION + checksums.digest([self.recipe_digest, shards, rejected])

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

    def stage(
        self, workspace: Workspace, shards: Sequence[PlannedShard]
    ) -> list[Task[StagedItems]]:
        """Writes the items of `shards` to one file, and returns tasks that refer to its parts."""
        digests = list(map(self.task_digest, shards))
        path = workspace.path("plans", f"{checksums.digest(digests)[:16]}-items.jsonl")
        tasks, offset = [], 0
        with retention.create(workspace.files, path) as out:
            for shard, digest in zip(shards, digests, strict=True):
                start = offset
                for items in shard.batches():
                    text = json.dumps(items, separators=(",", ":"), check_circular=False)
                    line = text.encode() + b"\n"
                    out.write(line)
                    offset += len(line)
                staged = StagedItems(path, start, offset - start)
                tasks.append(Task(shard.name, digest, shard.examples, staged))
        return tasks

    def resume(self, workspace: Workspace) -> dict[str, Receipt]:
        """Returns the receipts that are still valid, by shard name, and removes the others.

        Inputs are compared by content, so a copied or touched folder is the same input.
        """
        present = set(workspace.names("receipts"))
        in_ledger = set(workspace.names("fingerprints")) & set(workspace.names("ledger"))
        candidates = [shard for shard in self.shards if shard.name in present]

        def check(shard: PlannedShard) -> Receipt | None:
            receipt = find_receipt(workspace, shard.name, self.task_digest(shard))
            if not (receipt and self.is_traceable and shard.name in in_ledger):
                return None
            is_refused = receipt.skipped and self.recipe.settings.on_error != "skip"
            # A new process would not have the state that the code had built up by then.
            if is_refused or (receipt.keeps_state and self.recipe.watch):
                return None
            return None if integrity.file_problems(workspace.output, receipt.shards[0]) else receipt

        threads = max(_THREADS, workspace.files.parallel_requests)
        found = zip(candidates, concurrency.ordered_map(check, candidates, threads), strict=True)
        whole = [(shard, receipt) for shard, receipt in found if receipt]
        contents = self.content_digests([shard for shard, _ in whole])
        valid = {
            shard.name: receipt
            for (shard, receipt), content in zip(whole, contents, strict=True)
            if receipt.content_digest == content
        }
        stale = [shard.name for shard in candidates if shard.name not in valid]
        remove_files(workspace.files, workspace.path("receipts"), stale)
        return valid


@dataclasses.dataclass(frozen=True)
class SourceJob:
    recipe: Recipe
    processes: ForkPool | None = None  # Only a job that stays in the launcher has them.

    def write(self, task: Task[StagedItems], workspace: Workspace, activity: Activity) -> Receipt:
        recipe, settings = self.recipe, self.recipe.settings
        loader, items = ShardLoader(recipe, activity), task.inputs.read()
        records: Generator[Record, None, None]
        if self.processes:
            records = process_loading.load_in(
                self.processes,
                items,
                recipe=recipe,
                task=task.name,
                workspace=workspace,
                activity=activity,
                loader=loader,
            )
        else:
            records = loader.load(items)
        with contextlib.closing(records):
            shard = write_shard(
                activity.guarded(records),
                Destination(workspace.output, task.name),
                formats.create(settings.format, settings.compression, recipe.fields),
            )
        return loader.finish(task, [shard], workspace)


def _content_digest(root: str, files: Sequence[FileRange]) -> str:
    return checksums.digest([file.fingerprint() for file in read_ahead(root, files)])
