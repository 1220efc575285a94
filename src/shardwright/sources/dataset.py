"""A stored dataset or external files as a source, so that `convert` can store them again."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardwright.errors import BadInputError
from shardwright.formats.manifest import LATER_DETAILS, Manifest, Shard
from shardwright.formats.serialized import Stored, examples_of
from shardwright.formats.tfrecord import framing
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.readers import external
from shardwright.readers.opening import ResolvedPath
from shardwright.readers.shard import MAX_BATCHED_SIZE, ShardReader, as_written, stored_batch
from shardwright.readers.stock import StockShard
from shardwright.schema import batches
from shardwright.schema.field import Example, StoredExample
from shardwright.sources.base import Item, Listing, Processing, Source
from shardwright.sources.table import TableSource
from shardwright.storage.input_file import FileRange, InputFile


def source_of(resolved: ResolvedPath) -> Source:
    """Returns a source that yields the examples in their stored order, with media unchanged."""
    path = resolved.path
    if not resolved.is_external or resolved.is_stock:
        return StoredSource(path, resolved.manifest, tuple(resolved.notes))
    found = external.find_files(path)
    is_avro = found.format == "avro"
    return TableSource(path, files=found.files) if is_avro else RecordsSource(path, found)


@dataclasses.dataclass(frozen=True)
class StoredSource:
    """One of our datasets, or one of stock TFDS's. Each shard is an item."""

    root: str
    manifest: Manifest
    notes: Sequence[str] = ()

    def list(self) -> Listing:
        items, rejected = [], []
        for split, shards in self.manifest.splits.items():
            for shard in shards:
                if isinstance(shard, StockShard):
                    if shard.indexer.where is None:
                        rejected.append((shard.name, "missing"))
                    elif shard.examples:
                        items.append(
                            Item(split, shard.name, (shard.where,), span=(0, shard.examples))
                        )
                    continue
                file = FileRange(shard.name, shard.size, None, int(shard.crc32c, 16))
                meta = dataclasses.asdict(shard)
                for name in LATER_DETAILS:  # The ledger of a conversion holds a digest of the rest.
                    del meta[name]
                items.append(Item(split, shard.name, (file,), meta, span=(0, shard.examples)))
        incidental = self.manifest.statistics.get("incidental", ())
        processing = Processing(media="copy", incidental=incidental)
        return Listing(
            items,
            rejected=rejected,
            notes=self.notes,
            fields=self.manifest.fields,
            ordered=True,
            processing=processing,
        )

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example]:
        return map(StoredExample, examples_of(self._read(item), self.manifest.fields))

    @property
    def has_batches(self) -> bool:
        return batches.can_hold(self.manifest.fields)

    def load_batches(self, item: Item, files: Sequence[InputFile]) -> Iterator[Stored]:
        return as_written(self._read(item), self.manifest.fields)

    def prefetch(self, item: Item, files: Sequence[InputFile]) -> None:
        """The shard's reader fetches ahead by itself, and only the item's part."""

    @functools.cached_property
    def _shards(self) -> dict[str, Shard]:
        return {shard.name: shard for shard in self.manifest.shards}

    def _read(self, item: Item) -> Iterator[Stored]:
        shard = Shard.from_dict(item.meta) if item.meta else self._shards[item.key]
        reader = ShardReader(self.root, shard, self.manifest.shard_format())
        return reader.read_stored(*(item.span or (0, 0)))


@dataclasses.dataclass(frozen=True)
class RecordsSource:
    """External TFRecord files. Each run of records is an item, so a worker needs no index."""

    root: str
    files: external.ExternalFiles

    def list(self) -> Listing:
        found, codec = external.scan_records(self.files, budget=None)
        items = []
        for file in found.files:
            name = file.where.name
            for start, stop in file.runs(external.RUN_SIZE):
                run = file.part(start, stop)
                items.append(Item(found.splits[name], name, (run,), start, span=(0, stop - start)))
        size = sum(file.bounds[-1] for file in found.files)
        are_small = size <= MAX_BATCHED_SIZE * sum(file.records for file in found.files)
        return Listing(
            items,
            rejected=found.rejected,
            notes=found.notes,
            fields=codec.fields,
            ordered=True,
            loader=(_SmallRecordsLoader if are_small else _RecordsLoader)(codec),
            processing=Processing(media="copy"),
        )


@dataclasses.dataclass(frozen=True)
class _RecordsLoader:
    codec: ExampleCodec

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example | BadInputError]:
        data = files[0].read()
        bounds = itertools.pairwise([0, *framing.record_ends(data)])
        for number, (start, stop) in itertools.islice(enumerate(bounds), *(item.span or (0, 0))):
            try:
                yield StoredExample(self.codec.decode(framing.payload_of(data[start:stop])))
            except BadInputError as error:
                yield BadInputError(f"record {item.meta + number}: {error}")


class _SmallRecordsLoader(_RecordsLoader):
    """Is a `BatchLoader`, which decodes a run of records together unless one is unusual."""

    @property
    def has_batches(self) -> bool:
        return batches.can_hold(self.codec.fields)

    def load_batches(self, item: Item, files: Sequence[InputFile]) -> Iterable[Any]:
        decoder, records = self.codec.column_decoder(), framing.split(files[0].read())
        batch = None
        if decoder and records:
            wanted = records._replace(spans=records.spans[slice(*(item.span or (0, 0)))])
            batch = stored_batch(decoder, wanted)
        return self.load(item, files) if batch is None else as_written([batch], self.codec.fields)

    def prefetch(self, item: Item, files: Sequence[InputFile]) -> None:
        InputFile.prefetch_together(files)
