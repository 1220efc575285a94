"""A dataset of ours as a source, so that it can be stored again in another format."""

import dataclasses
from collections.abc import Iterator, Sequence

from shardwright.formats import manifest
from shardwright.formats.manifest import Shard
from shardwright.readers.shard import ShardReader
from shardwright.schema.field import Example, StoredExample
from shardwright.settings import Settings
from shardwright.sources.base import FileRange, InputFile, Item, Listing
from shardwright.sources.hooks import Hooks


class StoredSource(Hooks):
    def __init__(self, root: str) -> None:
        self.root = root
        self._manifest = manifest.load(root)
        self.incidental = self._manifest.statistics.get("incidental", ())

    def list(self) -> Listing:
        items = [
            Item(
                split,
                shard.name,
                (_file(shard),),
                dataclasses.asdict(shard),
                span=(0, shard.examples),
            )
            for split, shards in self._manifest.splits.items()
            for shard in shards
        ]
        return Listing(items, fields=self._manifest.fields, ordered=True)

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        reader = ShardReader(self.root, Shard.from_dict(item.meta), self._manifest.shard_format())
        return map(StoredExample, reader.read_range(*(item.span or (0, 0))))

    def media_settings(self, settings: Settings) -> None:
        """Every byte stays as it is."""


def _file(shard: Shard) -> FileRange:
    return FileRange(shard.name, shard.size, None, int(shard.crc32c, 16))
