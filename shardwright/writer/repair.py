"""Puts rebuilt shards in the place of a finished dataset's damaged ones."""

from collections.abc import Mapping, Sequence

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats.manifest import Manifest, Shard
from shardwright.storage.local import DRAFT
from shardwright.writer import receipts
from shardwright.writer.job import Job
from shardwright.writer.plan import PlannedShard


def to_rebuild(
    dataset: Manifest, broken: Sequence[Shard], plan: Sequence[PlannedShard]
) -> list[PlannedShard]:
    """Where empty shards were dropped, the others have new names, so their whole split is taken."""
    names = {shard.name for shard in broken}
    unplanned = names - {shard.name for shard in plan}
    splits = {split for split, its in dataset.splits.items() for s in its if s.name in unplanned}
    return [shard for shard in plan if shard.name in names or shard.split in splits]


def replace(
    job: Job,
    broken: Sequence[Shard],
    rebuilt: Sequence[PlannedShard],
    metadata: Mapping[str, bytes],
) -> None:
    """The manifest stays as it is: a rebuilt shard must have the very checksum that it records."""
    workspace, files = job.workspace, job.workspace.files
    found = (receipts.find(workspace, shard.name, job.shard_digest(shard)) for shard in rebuilt)
    made = {(each.shard.size, each.shard.crc32c): each.shard for each in found if each}
    for shard in broken:
        if (shard.size, shard.crc32c) not in made:
            raise BuildError(
                f"{shard.name} cannot be repaired: its sources, or a codec, now give other bytes. "
                "Pass --overwrite to build the dataset anew."
            )
    for shard in broken:
        for new, old in zip(made[shard.size, shard.crc32c].files, shard.files, strict=True):
            files.copy(
                storage.join(workspace.output, new.name), storage.join(workspace.target, old.name)
            )
    for name, data in metadata.items():
        storage.write(storage.join(workspace.target, name), data)
    for entry in list(files.walk(workspace.target, hidden=lambda name: False)):
        if entry.path.rpartition("/")[2].startswith(DRAFT):  # Of a repair that was killed.
            files.remove(storage.join(workspace.target, entry.path))
