"""The job of `adopt`: a worker checks and indexes one stock shard, and leaves its bytes alone."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from typing import NamedTuple

from shardwright import storage
from shardwright.errors import BuildError, DatasetError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, Shard, StoredFile
from shardwright.formats.serialized import Stored
from shardwright.formats.settings import Settings
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.formats.tfrecord.example import NotTextError
from shardwright.formats.tfrecord.steps import StepCounter
from shardwright.readers.shard import ShardReader
from shardwright.readers.stock import StockShard
from shardwright.storage import checksums, input_file
from shardwright.storage.base import list_all, remove_files
from shardwright.storage.local import DRAFT
from shardwright.util import concurrency
from shardwright.util.forking import ForkPool
from shardwright.writer.committer import merged_statistics
from shardwright.writer.job import Proof, Receipt, Task, find_receipt, read_receipts
from shardwright.writer.keyed.merging import with_bytes
from shardwright.writer.monitor import Activity
from shardwright.writer.workspace import Workspace

_POLL_SECONDS = 0.25


class _Seen(NamedTuple):
    """What the records of a shard have shown."""

    collector: StatisticsCollector
    steps: str  # As in `Shard`.
    not_utf8: tuple[str, ...]  # The keys of text features. A receipt has them as `converted`.


@dataclasses.dataclass(frozen=True)
class AdoptionJob:
    """Is both the job and the committer.

    Attributes:
      dataset: what TFDS's files say, with a `StockShard` for each shard.
      flushes: whether the commit waits for the disk.
      started: by name, the tasks that a pool of this machine's processes has taken.
    """

    dataset: Manifest
    flushes: bool
    started: Mapping[str, Future[Receipt]] = dataclasses.field(default_factory=dict)

    @property
    def tasks(self) -> list[Task[tuple[str, int]]]:
        """The input of each is its shard's split and place."""
        digest = self._plan_digest
        return [
            Task(
                _flat_name(shard),
                checksums.digest([digest, _as_stock(shard).where.version]),
                shard.examples,
                (split, number),
            )
            for split, shards in self.dataset.splits.items()
            for number, shard in enumerate(shards)
        ]

    @property
    def proof(self) -> Proof:
        return Proof(manifest.FILE_NAME, self._plan_digest)

    @property
    def _plan_digest(self) -> str:
        shards = [(shard.name, shard.size, shard.examples) for shard in self.dataset.shards]
        fields = [field.to_dict() for field in self.dataset.fields]
        return manifest.ADOPTED + checksums.digest([shards, fields])

    def write(
        self, task: Task[tuple[str, int]], workspace: Workspace, activity: Activity
    ) -> Receipt:
        future = self.started.get(task.name)
        if future is None:
            return self._check_and_index(task, workspace, activity)
        while not wait([future], _POLL_SECONDS).done:
            activity.check_permit()
            activity.steps += 1
        activity.status.done = task.size
        return future.result()

    @contextlib.contextmanager
    def on_processes(self, count: int, workspace: Workspace) -> Iterator["AdoptionJob"]:
        """Yields a job whose tasks have begun. The GIL would keep them on about one core."""

        def work(task: Task[tuple[str, int]]) -> Receipt:
            return self._check_and_index(task, workspace, Activity(workspace, task.name))

        tasks = [task for task in self.tasks if not find_receipt(workspace, task.name, task.digest)]
        with contextlib.closing(ForkPool(count, work)) as pool:
            yield dataclasses.replace(
                self, started={task.name: pool.submit(task) for task in tasks}
            )

    def _check_and_index(
        self, task: Task[tuple[str, int]], workspace: Workspace, activity: Activity
    ) -> Receipt:
        split, number = task.inputs
        listed = _as_stock(self.dataset.splits[split][number])
        # This copy of the index goes when the task ends.
        shard = dataclasses.replace(listed, indexer=dataclasses.replace(listed.indexer, cache=None))
        folder = workspace.target
        try:
            with input_file.downloading_once(folder, shard.where):
                # This pass comes first, since a cold disk would seek for each record's header.
                file = shard.open(folder)
                crc = _checksum(file, workspace.files.read_size, activity)
                tail, content = checksums.read_tail(file), shard.read_index(folder)
                seen = self._read(folder, shard, activity, not_utf8=())
        except DatasetError as error:
            raise BuildError(str(error)) from error
        index_name = self.dataset.shard_format().index_name(task.name) or ""
        index = StoredFile(index_name, len(content), checksums.as_hex(checksums.crc32c(content)))
        storage.write(storage.join(workspace.output, index_name), content)
        storage.write(
            workspace.path("fingerprints", shard.name), bytes(seen.collector.fingerprints)
        )
        return Receipt(
            digest=task.digest,
            shards=[Shard(shard.name, shard.size, crc, shard.examples, index, tail, seen.steps)],
            converted=dict.fromkeys(seen.not_utf8, 1),
            statistics=seen.collector.statistics().to_dict(),
        )

    def _read(
        self, folder: str, shard: Shard, activity: Activity, not_utf8: tuple[str, ...]
    ) -> _Seen:
        """As in a build, a text feature that holds other bytes becomes one of bytes."""
        fields = with_bytes(self.dataset.fields, not_utf8)
        collector, steps = StatisticsCollector(fields), StepCounter(fields)
        parser = dataclasses.replace(self.dataset, fields=fields).shard_format()
        records = ShardReader(folder, shard, parser).read_stored(0, shard.examples)
        activity.status.done = 0
        try:
            for record in _watched(records, activity):
                steps.add(collector.add(record))
        except DatasetError as error:
            cause = error.__cause__
            if not isinstance(cause, NotTextError) or cause.key in not_utf8:
                raise
            return self._read(folder, shard, activity, (*not_utf8, cause.key))
        return _Seen(collector, steps.lengths(), not_utf8)

    def commit(self, workspace: Workspace) -> None:
        """No reader looks at the indexes until the manifest appears, in one step."""
        files, target, tasks = workspace.files, workspace.target, self.tasks
        receipts = read_receipts(workspace, {task.name: task.digest for task in tasks})
        by_split: dict[str, list[Receipt]] = {}
        for task, receipt in zip(tasks, receipts, strict=True):
            by_split.setdefault(task.inputs[0], []).append(receipt)
        shards = [receipt.shards[0] for receipt in receipts]
        adopted = dataclasses.replace(
            self.dataset,
            fields=with_bytes(self.dataset.fields, {key for r in receipts for key in r.converted}),
            settings={**Settings().recorded(), "shard_size": None, **self.dataset.settings},
            splits={name: tuple(r.shards[0] for r in its) for name, its in by_split.items()},
            plan_digest=self._plan_digest,
            content_digest=checksums.digest([shard.crc32c for shard in shards]),
            statistics=merged_statistics(workspace, by_split, incidental=()),
        )
        present = list_all(files, target)
        for listed in map(_as_stock, self.dataset.shards):
            entry = present.get(listed.name)
            if not entry or (entry.size, entry.version) != (listed.size, listed.where.version):
                raise BuildError(f"{listed.path(target)} has changed meanwhile; adopt it again")
        # A commit that was killed leaves these.
        remove_files(files, target, [name for name in present if f"/{DRAFT}" in f"/{name}"])

        def publish_index(pair: tuple[Task[tuple[str, int]], Shard]) -> None:
            task, shard = pair
            try:
                content = shard.read_index(workspace.output) or b""
            except DatasetError as error:  # A power failure may have kept only its receipt.
                files.remove(workspace.path("receipts", task.name))
                raise BuildError(f"{error}; adopt the dataset again") from error
            storage.write(storage.join(target, shard.files[1].name), content)

        pairs = zip(tasks, shards, strict=True)
        list(concurrency.prefetched(publish_index, pairs, files.parallel_requests))
        self._flush(workspace, storage.join(target, "index"))
        storage.write(storage.join(target, manifest.FILE_NAME), adopted.to_json())
        self._flush(workspace, storage.join(target, manifest.FILE_NAME))

    def _flush(self, workspace: Workspace, path: str) -> None:
        if self.flushes:
            workspace.files.flush(path)
            workspace.files.flush_entry(path)


def _as_stock(shard: Shard) -> StockShard:
    assert isinstance(shard, StockShard)
    return shard


def _flat_name(shard: Shard) -> str:
    """TFDS's template may put the shards in a folder."""
    return shard.name.replace("/", "-")


def _watched(records: Iterable[Stored], activity: Activity) -> Iterable[Stored]:
    for record in activity.guarded(records):
        activity.steps += 1
        activity.status.done += 1 if isinstance(record, dict) else len(record)
        yield record


def _checksum(file: storage.OpenFile, read_size: int, activity: Activity) -> str:
    crc = 0
    for offset in range(0, file.size, read_size):
        crc = checksums.extend_crc32c(crc, file.read(offset, read_size))
        activity.steps += 1
    return checksums.as_hex(crc)
