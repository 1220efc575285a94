"""Describes external files by a manifest and an in-memory index, so that ShardReader can read them.

External files are TFRecord or Avro files that Shardwright did not write. `stock` describes those of
a TFDS dataset.
"""

import functools
import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright import storage
from shardwright.errors import BadInputError, BuildError, DatasetError, UsageError
from shardwright.formats import Block, index, manifest, table
from shardwright.formats.avro import table as avro_table
from shardwright.formats.file_sets import list_files
from shardwright.formats.manifest import TFDS_INFO, ExternalShard, Manifest
from shardwright.formats.serialized import ColumnDecoder, Serialized
from shardwright.formats.tfrecord import discovery, framing
from shardwright.formats.tfrecord.discovery import DiscoveredFiles, RecordFile
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.formats.tfrecord.inference import RecordScan
from shardwright.schema.field import Example, Field
from shardwright.schema.inference import to_field
from shardwright.storage.input_file import FileRange, describe
from shardwright.storage.listing import FileTree
from shardwright.util.terminal import sample_names

# The records of a file are fingerprinted and converted in runs of this size. It is part of the
# digests that `convert` stores.
RUN_SIZE = 256 << 10
_MAX_NAMED = 10


class ExternalFiles(NamedTuple):
    format: str  # "tfrecord" or "avro".
    tree: FileTree
    files: Sequence[FileRange]


def find_files(path: str) -> ExternalFiles:
    """Lists the data files at a path that has no manifest."""
    try:
        tree = list_files(path)
    except UsageError as error:
        raise manifest.missing(path) from error
    if not tree.is_one_file:
        _reject_parts_of_datasets(tree)
    avro, _ = tree.choose(
        lambda name: table.format_by_name(name) == "avro",
        lambda head: table.format_by_signature(head) == "avro",
        head=4,
    )
    records, _ = discovery.choose(tree)
    if avro and records:
        names = sample_names([avro[0].name, records[0].name])
        raise DatasetError(f"{path} holds both Avro and TFRecord files, such as {names}")
    if avro:
        return ExternalFiles("avro", tree, avro)
    if tree.is_one_file and not records and table.format_by_name(path):
        raise DatasetError(f"{path} is a table, not a dataset. Run `shardwright build table` on it")
    if not records and not tree.is_one_file:
        raise manifest.missing(path)
    return ExternalFiles("tfrecord", tree, records or tree.files)


class _Scanned(NamedTuple):
    fields: tuple[Field, ...]
    compression: str | None
    shards: list[tuple[str, ExternalShard]]  # Each comes after the name of its split.
    rejected: Sequence[tuple[str, str]]  # The name of each bad file, with the reason.
    notes: list[str]


def scan(path: str, budget: int | None) -> tuple[Manifest, list[str]]:
    """Indexes every file and infers the schema. Returns a manifest, and notes for the user."""
    try:
        external = find_files(path)
        is_avro = external.format == "avro"
        found = _scan_avro_files(external) if is_avro else _scan_tfrecord_files(external, budget)
    except (BuildError, BadInputError) as error:
        raise DatasetError(str(error)) from error
    if found.rejected:
        named = found.rejected[:_MAX_NAMED]
        raise DatasetError("\n".join(f"{describe(path, name)}: {why}" for name, why in named))
    settings = {"format": external.format, "compression": found.compression}
    splits: dict[str, tuple[manifest.Shard, ...]] = {
        name: tuple(shard for split, shard in found.shards if split == name)
        for name in sorted({split for split, _ in found.shards})
    }
    return Manifest(name_of(path), settings, found.fields, splits), found.notes


def _scan_avro_files(external: ExternalFiles) -> _Scanned:
    found = table.TableScan(external.tree, external.files, _scan_avro)
    fields = tuple(map(to_field, found.columns.values()))
    files = [file for file in found.tables if file.scan.blocks]
    are_alike = all(file.scan.index[0].schema == files[0].scan.index[0].schema for file in files)
    shards = [(file.split, _avro_shard(file, are_alike)) for file in files]
    found.notes += table.notes_on_json(fields)
    if shards:
        found.reject_empty_splits({split for split, _ in shards})
    return _Scanned(fields, None, shards, found.rejected, found.notes)


def _scan_tfrecord_files(external: ExternalFiles, budget: int | None) -> _Scanned:
    found, codec = scan_records(external, budget)
    files = [file for file in found.files if file.records]
    compression = files[0].compression if files else "none"
    shards = [(found.splits[file.where.name], _tfrecord_shard(file, codec)) for file in files]
    return _Scanned(codec.fields, compression, shards, found.rejected, found.notes)


def _scan_avro(root: str, file: FileRange, *_: object) -> table.FileScan:
    return avro_table.scan(root, file)


def scan_records(
    external: ExternalFiles, budget: int | None
) -> tuple[DiscoveredFiles, ExampleCodec]:
    """Locates the records of TFRecord files, and returns a codec for them too.

    The schema is inferred from about `budget` bytes of records, or from all if that is None.
    """
    root, found = external.tree.root, discovery.read(external.tree, external.files)
    inferred = RecordScan(root, found.files, budget)
    if not inferred.records and not found.rejected:
        raise BuildError(f"{root}: {inferred.first_error or 'it holds no records'}")
    found.notes.extend(inferred.notes(strict=False))
    if inferred.has_sequences:
        found.notes.append(f"It holds {inferred.description}.")
    return found, ExampleCodec(inferred.fields(strict=False), known=inferred.names)


def name_of(path: str) -> str:
    """Returns a dataset name for external files, from their path or their TFDS metadata."""
    last = path.rpartition("/")[2]
    if re.fullmatch(r"\d+\.\d+\.\d+", last):
        return str(manifest.tfds_info(path).get("name") or "dataset")
    name = re.sub(r"[^a-z0-9]+", "_", last.partition(".")[0].lower()).strip("_")
    return name if name[:1].isalpha() else f"dataset_{name}".rstrip("_")


class _TFRecordParser:
    def __init__(self, file: RecordFile, codec: ExampleCodec, wanted: Sequence[Field]) -> None:
        self._file, self._codec = file, codec.select(wanted)

    def locate(self, shard: storage.OpenFile, index_bytes: bytes | None) -> np.ndarray:
        bounds = np.frombuffer(self._file.bounds, np.int64)
        return index.record_blocks(bounds[:-1], np.diff(bounds))

    def parse(self, data: bytes, block: Block) -> list[Example]:
        return list(map(self._codec.decode, framing.unframe(data)))

    def column_decoder(self) -> ColumnDecoder | None:
        return self._codec.column_decoder()

    def split(self, data: bytes, blocks: np.ndarray) -> Serialized | None:
        return framing.split(data)


def _tfrecord_shard(file: RecordFile, codec: ExampleCodec) -> ExternalShard:
    return ExternalShard(
        file.where.name,
        file.bounds[-1],
        examples=file.records,
        where=file.where,
        ranges=[file.part(*run) for run in file.runs(RUN_SIZE)],
        create_parser=functools.partial(_TFRecordParser, file, codec),
    )


def _avro_shard(file: table.Table, is_typical: bool) -> ExternalShard:
    blocks = file.scan.blocks
    return ExternalShard(
        file.file.name,
        sum(block.files[0].size for block in blocks),
        examples=sum(block.rows for block in blocks),
        where=file.file,
        ranges=[each for block in blocks for each in block.files],
        create_parser=functools.partial(
            avro_table.Parser, file.scan.index, file.constants, is_typical
        ),
    )


def _reject_parts_of_datasets(tree: FileTree) -> None:
    """Rejects a folder of several datasets, and our own shards without their manifest."""
    root, names = tree.root, [file.name for file in tree.files]
    metadata = (manifest.FILE_NAME, TFDS_INFO)
    described = {posixpath.dirname(name) for name in names if posixpath.basename(name) in metadata}
    below = described - {""}
    if below:
        found = sample_names(storage.join(root, folder) for folder in below)
        raise DatasetError(f"{root} holds no finished dataset itself. Give one of: {found}")
    is_unfinished = any(".unfinished/" in f"{root}/{name}" for name in names)
    is_ours = manifest.tfds_info(root).get("moduleName") == "shardwright"
    if is_ours or is_unfinished or storage.get_filesystem(root).has_files(f"{root}.unfinished"):
        raise manifest.missing(root)
