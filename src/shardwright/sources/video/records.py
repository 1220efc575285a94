"""Reads videos from SequenceExample records."""

import dataclasses
import functools
from collections.abc import Sequence

from shardwright.errors import BuildError
from shardwright.formats.tfrecord import discovery, example, framing
from shardwright.formats.tfrecord.inference import RecordScan, check_decodable
from shardwright.schema import notation
from shardwright.schema.field import Example, Field, StoredExample
from shardwright.sources.base import IN_ORDER_NOTE, Item, Listing, Processing
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import MAX_GZIPPED_TO_SHUFFLE, FileTree
from shardwright.storage.scanning import Scan
from shardwright.util.terminal import sample_names

_SCAN_BUDGET = 2 << 30


@dataclasses.dataclass(frozen=True)
class _RecordLoader:
    fields: Sequence[Field]
    known: set[str]

    @functools.cached_property
    def _codec(self) -> example.ExampleCodec:
        fields = [field.replace(omits_null=field.nullable) for field in self.fields]
        return example.ExampleCodec(fields, known=self.known)

    def load(self, item: Item, files: Sequence[InputFile]) -> list[Example]:
        # Two statements free the record's bytes before its values are made.
        message = example.parse(framing.payload_of(files[0].read()))
        return [StoredExample(self._codec.decode_message(message))]


def list_records(
    tree: FileTree, shards: Sequence[FileRange], others: Sequence[FileRange], schema: str | None
) -> Listing:
    found = discovery.read(tree, shards)
    inference = Scan(_infer, (found.files,), [file.where for file in found.files])
    loader, notes, has_records = tree.scan_one(inference)
    notes = [*found.notes, *notes]
    if schema:
        loader = _with_schema(loader, schema, notes)
    if others:
        notes.append(
            f"Skipped files that are not TFRecords: {sample_names(f.name for f in others)}."
        )
    items = [
        Item(found.splits[name], f"{name}, record {number}", (file.part(number, number + 1),))
        for file in found.files
        for name in [file.where.name]
        for number in range(file.records)
    ]
    if items and not has_records:
        raise BuildError(
            f"{tree.root}: no record is a valid SequenceExample, such as {items[0].key}"
        )
    packed = sum(file.where.size for file in found.files if file.compression != "none")
    ordered = tree.must_be_read_in_order or packed > MAX_GZIPPED_TO_SHUFFLE
    if ordered:
        notes.append(IN_ORDER_NOTE)
    # The annotations of a record refer to its frames as they are stored, so none is rotated.
    processing = Processing(media="keep_orientation")
    return Listing(
        items,
        (),
        found.rejected,
        notes,
        fields=loader.fields,
        ordered=ordered,
        loader=loader,
        processing=processing,
    )


def _infer(
    root: str, files: Sequence[discovery.RecordFile]
) -> tuple[_RecordLoader, list[str], bool]:
    """Returns the loader, notes, and whether any record is valid."""
    scan = RecordScan(root, files, _SCAN_BUDGET)
    if scan.records and not scan.has_sequences:
        raise BuildError(
            f"{root} holds Examples, not SequenceExamples: no record has a feature list"
        )
    loader = _RecordLoader(scan.fields(strict=True), scan.names)
    return loader, scan.notes(strict=True), scan.records > 0


def _with_schema(inferred: _RecordLoader, path: str, notes: list[str]) -> _RecordLoader:
    context = {field.name for field in inferred.fields if field.packing != "steps"}
    fields = [
        field.replace(packing="steps")
        if field.kind == "list" and field.name not in context
        else field
        for field in notation.read(path)
    ]
    for field in fields:
        check_decodable(field)
    names = {field.name for field in fields}
    left_out = inferred.known - names
    if left_out:
        notes.append(f"Dropped the features that {path} lacks: {sample_names(left_out)}.")
    return _RecordLoader(fields, names | left_out)
