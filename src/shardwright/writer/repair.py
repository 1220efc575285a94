"""Replaces the damaged shards of a finished dataset with rebuilt ones."""

import dataclasses
from collections.abc import Mapping, Sequence

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, Shard
from shardwright.formats.tfrecord.shard import GzipTFRecord
from shardwright.readers.shard import ShardReader
from shardwright.schema.field import Field
from shardwright.util import concurrency
from shardwright.writer.commit import commit
from shardwright.writer.job import Proof, read_receipts
from shardwright.writer.plan import PlannedShard
from shardwright.writer.shard import Destination, write_shard
from shardwright.writer.workspace import Workspace


def shards_to_rebuild(
    dataset: Manifest, broken: Sequence[Shard], plan: Sequence[PlannedShard]
) -> list[PlannedShard]:
    """Where empty shards were dropped, the others have new names, so their split is rebuilt."""
    names = {shard.name for shard in broken}
    unplanned = names - {shard.name for shard in plan}
    splits = {split for split, its in dataset.splits.items() for s in its if s.name in unplanned}
    return [shard for shard in plan if shard.name in names or shard.split in splits]


@dataclasses.dataclass(frozen=True)
class RepairCommitter:
    """Leaves the manifest as it is, so a rebuilt shard must have the checksum that it records.

    Attributes:
      gzip_fields: the dataset's fields, if its shards are gzipped.
    """

    broken: Sequence[Shard]
    task_digests: dict[str, str]
    metadata: Mapping[str, bytes]
    plan_digest: str
    gzip_fields: Sequence[Field] | None

    @property
    def proof(self) -> Proof:
        return Proof(manifest.FILE_NAME, self.plan_digest)

    def commit(self, workspace: Workspace) -> None:
        receipts = read_receipts(workspace, self.task_digests)
        rebuilt = {(s.size, s.crc32c): s for receipt in receipts for s in receipt.shards}
        by_tail = {shard.tail: shard for shard in rebuilt.values()}
        for shard in self.broken:
            # A gzip stream ends with the checksum and the size of what it holds.
            is_other = (shard.size, shard.crc32c) not in rebuilt
            if is_other and self.gzip_fields and shard.tail in by_tail:
                again = _at_earlier_level(by_tail[shard.tail], self.gzip_fields, workspace.output)
                rebuilt[again.size, again.crc32c] = again
            if (shard.size, shard.crc32c) not in rebuilt:
                raise BuildError(
                    f"{shard.name} cannot be repaired: its sources, or a codec, now give other "
                    "bytes. Pass --overwrite to build the dataset again."
                )

        def restore_name(shard: Shard) -> None:
            for new, old in zip(rebuilt[shard.size, shard.crc32c].files, shard.files, strict=True):
                if new.name != old.name:
                    paths = (storage.join(workspace.output, file.name) for file in (new, old))
                    workspace.files.copy(*paths)

        list(concurrency.prefetched(restore_name, self.broken, workspace.files.parallel_requests))
        commit(self.broken, workspace, self.metadata, patch=True)


def _at_earlier_level(shard: Shard, fields: Sequence[Field], folder: str) -> Shard:
    """Writes a copy of a gzipped shard, compressed as the first two releases did it."""
    shard_format = GzipTFRecord(fields, "gzip", fields)
    shard_format.level = 6
    examples = ShardReader(folder, shard, shard_format).read_range(0, shard.examples)
    return write_shard(examples, Destination(folder, f"{shard.name}.again"), shard_format)
