"""Writes one shard and its index. It knows nothing of sources, plans or Beam."""

import dataclasses
from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from shardwright import storage
from shardwright.formats.base import Record, ShardEncoder, count_of
from shardwright.formats.manifest import Shard, StoredFile
from shardwright.formats.tfrecord.steps import StepCounter
from shardwright.storage import checksums, retention


@runtime_checkable
class Padded(Protocol):
    """A format whose size does not show that of its records."""

    def payload_size(self, index: bytes | None) -> int:
        """Returns the bytes of the records of the shard that has this index."""


@dataclasses.dataclass(frozen=True)
class Destination:
    """Where a shard goes. `name` is its path from `folder`, as a manifest records it."""

    folder: str
    name: str


def write_shard(
    records: Iterable[Record], destination: Destination, shard_format: ShardEncoder
) -> Shard:
    """Streams `records` to a shard, which appears atomically. The call is idempotent.

    A record is a dict of stored values, an Arrow batch of them, serialized bytes, or an Arrow
    array of those. If `records` raises, no file appears.
    """
    folder, name = destination.folder, destination.name
    examples = 0
    steps = StepCounter(getattr(shard_format, "fields", ()))  # The formats of Examples have them.

    def counted(record: Record) -> Record:
        nonlocal examples
        examples += count_of(record)
        steps.add(record)
        return record

    with retention.create(storage.get_filesystem(folder), storage.join(folder, name)) as out:
        index_bytes = shard_format.write(map(counted, records), out.write)
    index = None
    if index_bytes is not None and (index_name := shard_format.index_name(name)):
        storage.write(storage.join(folder, index_name), index_bytes)
        index_crc = checksums.as_hex(checksums.crc32c(index_bytes))
        index = StoredFile(index_name, len(index_bytes), index_crc)
    crc = checksums.as_hex(out.crc)
    payload = shard_format.payload_size(index_bytes) if isinstance(shard_format, Padded) else 0
    return Shard(name, out.size, crc, examples, index, out.tail.hex(), steps.lengths(), payload)
