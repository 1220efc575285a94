"""The job of `adopt`: a worker checks and indexes one stock shard, and leaves its bytes alone."""

import dataclasses
import threading
from collections.abc import Iterable

from shardwright import storage
from shardwright.errors import BuildError, DatasetError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, Shard, StoredFile
from shardwright.formats.serialized import Stored
from shardwright.formats.settings import Settings
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.formats.tfrecord.steps import StepCounter
from shardwright.readers import stock
from shardwright.readers.shard import ShardReader
from shardwright.readers.stock import StockShard
from shardwright.storage import checksums
from shardwright.storage.base import list_all, remove_files
from shardwright.storage.local import DRAFT
from shardwright.util import concurrency
from shardwright.writer.committer import merged_statistics
from shardwright.writer.job import Proof, Receipt, Task, read_receipts
from shardwright.writer.monitor import Activity
from shardwright.writer.workspace import Workspace

_PLAN = "adopted-"
_HEAD_SIZE = 4096  # An ArrayRecord file has a signature before its records.


def is_adopted(dataset: Manifest) -> bool:
    return dataset.plan_digest.startswith(_PLAN)


@dataclasses.dataclass(frozen=True)
class AdoptionJob:
    """Is both the job and the committer.

    Attributes:
      dataset: what TFDS's files say, with a `StockShard` for each shard.
      flushes: whether the commit waits for the disk.
    """

    dataset: Manifest
    flushes: bool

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
        return _PLAN + checksums.digest([shards, fields])

    def write(
        self, task: Task[tuple[str, int]], workspace: Workspace, activity: Activity
    ) -> Receipt:
        split, number = task.inputs
        listed = _as_stock(self.dataset.splits[split][number])
        # This copy of the index goes when the task ends.
        shard = dataclasses.replace(listed, indexer=dataclasses.replace(listed.indexer, cache=None))
        folder, shard_format = workspace.target, self.dataset.shard_format()
        collector, steps = (
            StatisticsCollector(self.dataset.fields),
            StepCounter(self.dataset.fields),
        )
        try:
            with stock.downloading_once(shard):
                reader = _ChecksummingReader(folder, shard, shard_format)
                for record in _watched(reader.read_stored(0, shard.examples), activity):
                    steps.add(collector.add(record))
                file = reader.open_file()
                crc, tail = checksums.as_hex(file.checksum()), checksums.read_tail(file)
        except DatasetError as error:
            raise BuildError(str(error)) from error
        content = shard.read_index(folder)
        index_name = shard_format.index_name(task.name) or ""
        index = StoredFile(index_name, len(content), checksums.as_hex(checksums.crc32c(content)))
        storage.write(storage.join(workspace.output, index_name), content)
        storage.write(workspace.path("fingerprints", shard.name), bytes(collector.fingerprints))
        return Receipt(
            digest=task.digest,
            shards=[
                Shard(shard.name, shard.size, crc, shard.examples, index, tail, steps.lengths())
            ],
            statistics=collector.statistics().to_dict(),
        )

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


class _ChecksummedFile:
    """An `OpenFile` that takes the checksum of the whole from reads that come in order."""

    def __init__(self, file: storage.OpenFile, read_size: int) -> None:
        self._file, self._read_size = file, read_size
        self.size, self.version = file.size, file.version
        self._crc = self._covered = 0
        self._lock = threading.Lock()
        self.read(0, _HEAD_SIZE)

    def read(self, offset: int, size: int) -> bytes:
        data = self._file.read(offset, size)
        with self._lock:
            if offset <= self._covered < offset + len(data):
                new = data[self._covered - offset :]
                self._crc = checksums.extend_crc32c(self._crc, new)
                self._covered += len(new)
        return data

    def checksum(self) -> int:
        """It reads whatever has not been read in order."""
        for offset in range(self._covered, self.size, self._read_size):
            self.read(offset, self._read_size)
        return self._crc


class _ChecksummingReader(ShardReader):
    _checksummed: _ChecksummedFile | None = None

    def open_file(self) -> _ChecksummedFile:
        if self._checksummed is None:
            self._checksummed = _ChecksummedFile(super().open_file(), self._files.read_size)
        return self._checksummed
