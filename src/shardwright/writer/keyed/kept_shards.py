"""What the ledger knows of a stored shard of keyed examples, and how an update keeps some."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import xxhash

from shardwright import formats, storage
from shardwright.formats.base import count_of
from shardwright.formats.manifest import Shard
from shardwright.formats.serialized import Stored, examples_of
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.readers.shard import ShardReader, as_written
from shardwright.writer import ledger
from shardwright.writer.job import Receipt
from shardwright.writer.keyed.key_ranges import KEY
from shardwright.writer.monitor import Activity
from shardwright.writer.shard import Destination, write_shard
from shardwright.writer.updating.versions import Parent
from shardwright.writer.workspace import Workspace

# A shard's part of the ledger has the sort key of each example, and the hash of its record.
IN_LEDGER = np.dtype([("key", KEY), ("content", "<u8")])


@dataclasses.dataclass(frozen=True)
class KeptShard:
    """A stored shard of a split that loses examples, so that its statistics must be counted anew.

    Attributes:
      parent: its dataset, whose manifest need not list any shard.
      staged: the start of the paths of three files: a flag for each example that stays, and those
        examples' part of the ledger and their fingerprints.
    """

    parent: Parent
    shard: Shard
    staged: str

    def stage(self, stays: np.ndarray, part: bytes, fingerprints: bytes) -> None:
        storage.write(f"{self.staged}.stays", stays.tobytes())
        storage.write(f"{self.staged}.part", part)
        storage.write(f"{self.staged}.fingerprints", fingerprints)


def entries_of(part: bytes, parent: Parent, shard: Shard) -> np.ndarray:
    """A ledger of the second release has only the keys, so the shard is read for the hashes."""
    if len(part) == shard.examples * IN_LEDGER.itemsize:
        return np.frombuffer(part, IN_LEDGER)
    entries = np.empty(shard.examples, IN_LEDGER)
    entries["key"] = np.frombuffer(part, KEY)
    records = formats.create("tfrecord", "none", parent.dataset.fields).serialize(
        examples_of(_read(parent, shard), parent.dataset.fields)
    )
    entries["content"] = np.fromiter(map(xxhash.xxh3_64_intdigest, records), np.uint64)
    return entries


def write(
    name: str, digest: str, kept: KeptShard, workspace: Workspace, activity: Activity
) -> Receipt:
    """Rewrites the shard without the examples that go. If none does, it only reads the shard."""
    parent, shard = kept.parent, kept.shard
    stays = np.frombuffer(storage.read(f"{kept.staged}.stays"), bool)
    collector = StatisticsCollector(parent.dataset.fields)

    def examples() -> Iterator[Stored]:
        position = 0
        for found in as_written(_read(parent, shard), parent.dataset.fields):
            its_stays = stays[position : position + count_of(found)]
            position += len(its_stays)
            activity.steps += 1
            activity.status.done += int(its_stays.sum())
            if its_stays.any():
                yield collector.add(found if isinstance(found, dict) else found.filter(its_stays))

    if stays.all():
        for _ in activity.guarded(examples()):
            pass
        written = parent.share(shard, workspace, name)
    else:
        destination = Destination(workspace.output, name)
        written = write_shard(
            activity.guarded(examples()), destination, parent.dataset.shard_format()
        )
    part, fingerprints = (
        storage.read(f"{kept.staged}.{each}") for each in ("part", "fingerprints")
    )
    ledger.stage(workspace, name, part, fingerprints)
    return Receipt(
        digest=digest,
        shards=[written],
        content_digest=written.crc32c,
        statistics=collector.statistics().to_dict(),
    )


def _read(parent: Parent, shard: Shard) -> Iterator[Stored]:
    reader = ShardReader(parent.folder, shard, parent.dataset.shard_format())
    return reader.read_stored(0, shard.examples)
