"""Videos that are SequenceExample records."""

from collections.abc import MutableSequence, Sequence

from shardwright.errors import BuildError
from shardwright.formats.tfrecord import discovery, external_example
from shardwright.formats.tfrecord import files as framing
from shardwright.formats.tfrecord.inference import RecordScan
from shardwright.schema import notation
from shardwright.schema.field import Example, Field
from shardwright.sources.base import FileRange, InputFile, Item, Listing
from shardwright.sources.folder import IN_ORDER_NOTE
from shardwright.storage.listing import MAX_GZIPPED_TO_SHUFFLE, FileTree
from shardwright.terminal import sample_names

_SURVEY_BUDGET = 2 << 30


class VideoRecords:
    def __init__(self, schema: str | None) -> None:
        self._schema = schema
        self.fields: Sequence[Field] = ()
        self._known: set[str] = set()

    def load(self, item: Item, files: Sequence[InputFile]) -> Example:
        # In steps, so that the record's bytes are gone before its values are made.
        message = external_example.parse(framing.payload_of(files[0].read()))
        return external_example.values_of(message, self.fields, self._known)

    def list(
        self, tree: FileTree, shards: Sequence[FileRange], others: Sequence[FileRange]
    ) -> Listing:
        found = discovery.read(tree, shards)
        survey = RecordScan(tree.root, found.files, _SURVEY_BUDGET)
        if survey.records and not survey.is_of_sequences:
            raise BuildError(
                f"{tree.root} holds Examples, not SequenceExamples: no record has a feature list"
            )
        self.fields, self._known = survey.fields(strict=True), survey.names
        notes = [*found.notes, *survey.notes(strict=True)]
        if self._schema:
            self._use_schema(self._schema, notes)
        if others:
            notes.append(
                f"Passed over files that are not TFRecords: {sample_names(f.name for f in others)}."
            )
        items = [
            Item(found.splits[name], f"{name}, record {number}", (file.part(number, number + 1),))
            for file in found.files
            for name in [file.where.name]
            for number in range(file.records)
        ]
        if items and not survey.records:
            raise BuildError(
                f"{tree.root}: no record is a sound SequenceExample, such as {items[0].key}"
            )
        packed = sum(file.where.size for file in found.files if file.compression != "none")
        ordered = tree.must_be_read_in_order or packed > MAX_GZIPPED_TO_SHUFFLE
        notes += [IN_ORDER_NOTE] * ordered
        return Listing(items, (), found.rejected, notes, ordered=ordered)

    def _use_schema(self, path: str, notes: MutableSequence[str]) -> None:
        context = {field.name for field in self.fields if field.packing != "steps"}
        self.fields = [
            field.replace(packing="steps")
            if field.kind == "list" and field.name not in context
            else field
            for field in notation.read(path)
        ]
        for field in self.fields:
            external_example.require_decodable(field)
        names = {field.name for field in self.fields}
        if left_out := (self._known) - names:
            notes.append(f"Left out the features that {path} lacks: {sample_names(left_out)}.")
        self._known = names | left_out
