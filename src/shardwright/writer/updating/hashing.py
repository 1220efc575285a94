"""Hashes each example of a stored dataset and of its source, for a survey to compare."""

import base64
import contextlib
import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import xxhash

from shardwright import formats, storage
from shardwright.formats.manifest import Shard
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.readers.shard import ShardReader
from shardwright.sources.base import Item
from shardwright.writer.job import Receipt, Task
from shardwright.writer.ledger import Part
from shardwright.writer.loading import ShardLoader
from shardwright.writer.monitor import Activity
from shardwright.writer.recipe import Recipe
from shardwright.writer.source_job import BuildPlan, read_items
from shardwright.writer.updating.versions import Parent
from shardwright.writer.workspace import Workspace

HASH_SIZE = 16

_NAMING_FEATURES = ("filename", "image/filename", "sequence_id")


class Hashed(NamedTuple):
    """The examples of a stored or of a planned shard.

    Attributes:
      part: a part of the ledger, with the statistics of a stored shard or the entries of a planned.
      fingerprints: those of a stored shard.
      names: the name that each stored example gives itself, if any.
    """

    hashes: bytes
    part: bytes
    fingerprints: bytes = b""
    names: Sequence[str | None] = ()

    def to_bytes(self) -> bytes:
        return json.dumps([*(base64.b64encode(b).decode() for b in self[:3]), self.names]).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Hashed":
        *encoded, names = json.loads(data)
        hashes, part, fingerprints = map(base64.b64decode, encoded)
        return cls(hashes, part, fingerprints, names)


@dataclasses.dataclass(frozen=True)
class HashingJob:
    """As a job, it writes a `Hashed` for each task to the target of a temporary workspace."""

    recipe: Recipe
    parent: Parent

    def tasks(self, plan: BuildPlan, workspace: Workspace) -> list[Task]:
        """Returns those of the stored shards, and then those of the planned ones."""
        stored = [
            Task(f"stored-{number}", shard.crc32c, shard.examples, dataclasses.asdict(shard))
            for number, shard in enumerate(self.parent.dataset.shards)
        ]
        return [*stored, *plan.stage(workspace, plan.shards)]

    def write(self, task: Task, workspace: Workspace, activity: Activity) -> Receipt:
        if isinstance(task.inputs, dict):
            hashed = self.of_stored(Shard.from_dict(task.inputs), activity)
        else:
            hashed = self.of_planned(read_items(*task.inputs), activity)
        storage.write(storage.join(workspace.target, task.name), hashed.to_bytes())
        return Receipt(task.digest, [])

    def of_stored(self, shard: Shard, activity: Activity) -> Hashed:
        recipe, (folder, dataset), names = self.recipe, self.parent, []
        collector = StatisticsCollector(recipe.fields, recipe.processing.incidental)
        texts = {field.name for field in recipe.fields if field.kind == "text"}
        naming = next((name for name in _NAMING_FEATURES if name in texts), "")

        def observed(example: Any) -> Any:
            activity.steps += 1
            names.append(example.get(naming))
            return collector.add(example)

        reader = ShardReader(folder, shard, dataset.shard_format())
        hashes = self._hashes(map(observed, reader.read_range(0, shard.examples)))
        part = Part((), collector.statistics().to_dict()).to_bytes()
        return Hashed(hashes, part, bytes(collector.fingerprints), names)

    def of_planned(self, items: Iterable[Item], activity: Activity) -> Hashed:
        loader = ShardLoader(self.recipe, activity)
        with contextlib.closing(loader.load(items)) as loaded:
            return Hashed(self._hashes(loaded), loader.entries.to_part({}))

    def _hashes(self, records: Iterable[Any]) -> bytes:
        shard_format = formats.create(self.recipe.settings.format, "none", self.recipe.fields)
        return b"".join(map(xxhash.xxh3_128_digest, shard_format.serialize(records)))
