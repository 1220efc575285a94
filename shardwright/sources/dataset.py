"""A dataset of ours as a source, so that it can be stored again in another format."""

import dataclasses
from collections.abc import Iterator, Sequence

from shardwright.formats.manifest import Manifest, Shard
from shardwright.readers.shard import ShardReader
from shardwright.schema.field import Example, StoredExample
from shardwright.sources.base import Item, Listing, Processing
from shardwright.storage.input_file import FileRange, InputFile


@dataclasses.dataclass(frozen=True)
class StoredSource:
    root: str
    manifest: Manifest

    def list(self) -> Listing:
        items = [
            Item(
                split,
                shard.name,
                (_file(shard),),
                dataclasses.asdict(shard),
                span=(0, shard.examples),
            )
            for split, shards in self.manifest.splits.items()
            for shard in shards
        ]
        incidental = self.manifest.statistics.get("incidental", ())
        processing = Processing(media="copy", incidental=incidental)
        return Listing(items, fields=self.manifest.fields, ordered=True, processing=processing)

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        reader = ShardReader(self.root, Shard.from_dict(item.meta), self.manifest.shard_format())
        return map(StoredExample, reader.read_range(*(item.span or (0, 0))))


def _file(shard: Shard) -> FileRange:
    return FileRange(shard.name, shard.size, None, int(shard.crc32c, 16))
