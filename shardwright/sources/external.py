"""Recognises data that was made elsewhere: TFRecord files, Avro files, or a stock TFDS dataset."""

import posixpath

from shardwright import storage
from shardwright.errors import DatasetError, UsageError
from shardwright.formats import manifest
from shardwright.formats.tfrecord import discovery
from shardwright.sources.records import RecordsSource
from shardwright.sources.table import kinds
from shardwright.sources.table.source import TableSource
from shardwright.storage.listing import FileTree, list_files
from shardwright.terminal import sample_names


def source_of(path: str, budget: int | None) -> RecordsSource | TableSource:
    """For a path with no manifest. `budget` is how many bytes of TFRecords to infer from."""
    try:
        tree = list_files(path)
    except UsageError as error:
        raise manifest.missing(path) from error
    _refuse_parts_of_datasets(tree)
    is_avro = tree.choose(lambda name: kinds.by_name(name) == "avro_file", _is_avro, 4)[0]
    records = discovery.choose(tree)[0]
    if is_avro and records:
        names = sample_names([is_avro[0].name, records[0].name])
        raise DatasetError(f"{path} holds both Avro and TFRecord files, such as {names}")
    if is_avro:
        return TableSource(path, files=is_avro)
    if tree.is_one_file and not records and kinds.by_name(path):
        raise DatasetError(f"{path} is a table, not a dataset. Run `shardwright build table` on it")
    if not records and not tree.is_one_file and not _has(tree, manifest.TFDS_INFO):
        raise manifest.missing(path)
    return RecordsSource(path, tree, records or tree.files, budget)


def _is_avro(head: bytes) -> bool:
    return kinds.by_signature(head) == "avro_file"


def _has(tree: FileTree, name: str) -> bool:
    return any(file.name == name for file in tree.files)


def _refuse_parts_of_datasets(tree: FileTree) -> None:
    """Shards with no manifest must not pass for plain files, nor several datasets for one."""
    root = tree.root
    if tree.is_one_file:
        return
    described = (manifest.FILE_NAME, manifest.TFDS_INFO)
    names = [file.name for file in tree.files]
    if below := {posixpath.dirname(n) for n in names if posixpath.basename(n) in described} - {""}:
        found = sample_names(storage.join(root, folder) for folder in below)
        raise DatasetError(f"{root} holds no finished dataset itself. Give one of: {found}")
    is_unfinished = any(".unfinished/" in f"{root}/{name}" for name in names)
    is_ours = manifest.tfds_info(root).get("moduleName") == "shardwright"
    if is_ours or is_unfinished or storage.get_filesystem(root).has_files(f"{root}.unfinished"):
        raise manifest.missing(root)
