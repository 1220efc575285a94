"""TFRecord files from anywhere, a stock TFDS dataset among them. Records keep their order."""

import dataclasses
from collections.abc import Iterator, Sequence

from shardwright.errors import BadInputError, BuildError
from shardwright.formats import DamageError
from shardwright.formats.manifest import TFDS_INFO
from shardwright.formats.tfrecord import discovery, external_example, shard
from shardwright.formats.tfrecord import files as framing
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.formats.tfrecord.inference import RecordScan
from shardwright.schema.field import Example, Field, StoredExample
from shardwright.sources.base import InferringSource, Item, Listing, Processing
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree

_BLOCK_SIZE = 256 << 10


@dataclasses.dataclass(frozen=True)
class RecordsSource(InferringSource):
    """Infers the schema from about `budget` bytes of the records, or from all if that is None."""

    root: str
    tree: FileTree
    files: Sequence[FileRange]
    budget: int | None

    def list(self) -> Listing:
        tree, files, budget = self.tree, self.files, self.budget
        stock = None
        if any(file.name == TFDS_INFO for file in tree.files):
            from shardwright.formats.tfds import stock as stocks  # Late: TFDS is slow to import.

            stock = stocks.describe(self.root)
            files = [file for file in tree.files if file.name in stock.shards]
        found = discovery.read(tree, files, stock and {k: v[0] for k, v in stock.shards.items()})
        notes = found.notes
        if stock:
            found.rejected.extend(stock.differences({f.where.name: f.records for f in found.files}))
        if stock and stock.fields:
            fields, known = stock.fields, None
        else:
            survey = RecordScan(self.root, found.files, budget)
            if not survey.records and not found.rejected:
                raise BuildError(f"{self.root}: {survey.first_fault or 'it holds no records'}")
            fields, known = survey.fields(strict=False), survey.names
            notes += survey.notes(strict=False)
            if survey.is_of_sequences:
                notes.append(f"It holds {survey.description}.")
        compression = next((f.compression for f in found.files if f.records), "none")
        items = [
            Item(found.splits[name], name, (file.part(start, stop),), start, span=(0, stop - start))
            for file in found.files
            for name in [file.where.name]
            for start, stop in file.runs(_BLOCK_SIZE)
        ]
        return Listing(
            items,
            rejected=found.rejected,
            notes=notes,
            fields=fields,
            ordered=True,
            loader=RecordsLoader(fields, known, compression),
            processing=Processing(media="copy"),
        )


@dataclasses.dataclass(frozen=True)
class RecordsLoader:
    fields: Sequence[Field]
    known: set[str] | None  # None where TFDS's features describe the records.
    compression: str

    def load(self, item: Item, files: Sequence[InputFile]) -> Iterator[Example | BadInputError]:
        data, offset = files[0].read(), 0
        start, stop = item.span or (0, 0)
        codec = ExampleCodec(self.fields) if self.known is None else None
        for number in range(stop):
            try:
                begin, offset = offset, offset + shard.record_size(data, offset)
                if number >= start:
                    payload = framing.payload_of(data[begin:offset])
                    yield (
                        StoredExample(codec.decode(payload))
                        if codec
                        else external_example.values_of(
                            external_example.parse(payload), self.fields, self.known or ()
                        )
                    )
            except (BadInputError, DamageError) as error:
                yield BadInputError(f"record {item.meta + number}: {error}")
