"""Reads the shards and the features of a stock TFDS dataset from its metadata files."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorflow_datasets.core import naming

from shardwright import storage
from shardwright.errors import DatasetError
from shardwright.formats import manifest
from shardwright.formats.tfds import features
from shardwright.schema.field import Field


class StockDataset(NamedTuple):
    shards: dict[str, tuple[str, int]]  # The split and the record count of each shard, by name.
    fields: tuple[Field, ...] | None  # It is None if the schema must be inferred.

    def differences(self, counts: Mapping[str, int]) -> list[tuple[str, str]]:
        return [
            (name, f"it has {counts[name]} records, not {count}" if name in counts else "missing")
            for name, (_, count) in self.shards.items()
            if counts.get(name) != count
        ]


def describe(folder: str) -> StockDataset:
    path, info = storage.join(folder, manifest.TFDS_INFO), manifest.tfds_info(folder)
    try:
        if (stored := info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise DatasetError(f"{folder} is a TFDS dataset in {stored}, not in TFRecord")
        shards = {
            name: (split["name"], int(count))
            for split in info["splits"]
            for name, count in zip(_names(info["name"], split), split["shardLengths"], strict=True)
        }
    except (ValueError, KeyError, TypeError) as error:
        raise DatasetError(f"{path} is damaged ({type(error).__name__}: {error})") from error
    return StockDataset(shards, _fields(folder))


def _names(dataset: str, split: Mapping[str, Any]) -> list[str]:
    template = naming.ShardedFileTemplate(
        data_dir="/",
        template=split.get("filepathTemplate") or naming.DEFAULT_FILENAME_TEMPLATE,
        dataset_name=dataset,
        split=split["name"],
        filetype_suffix="tfrecord",
    )
    return template.sharded_filenames(len(split["shardLengths"]))


def described_features(folder: str) -> Any:
    """Returns features.json, or None unless it is there and is a dict of TFDS's own features."""
    try:
        described = json.loads(storage.read(storage.join(folder, "features.json")))
        features.from_json(described).items()
    except (FileNotFoundError, NotADirectoryError, ValueError, AttributeError):
        return None
    return described


def _fields(folder: str) -> tuple[Field, ...] | None:
    if not (described := described_features(folder)):
        return None
    try:
        fields = features.fields_as_stored(dict(features.from_json(described).items()))
    except (ValueError, AttributeError):  # We have no field for one of the features.
        return None
    return fields and tuple(_with_class_names(folder, field, ()) for field in fields)


def _with_class_names(folder: str, field: Field, path: tuple[str, ...]) -> Field:
    if field.kind == "list":
        return field.replace(children=(_with_class_names(folder, field.element, path),))
    path = (*path, field.name)
    if field.kind == "record":
        return field.replace(
            children=tuple(_with_class_names(folder, c, path) for c in field.children)
        )
    name = manifest.labels_name(path)
    if field.kind != "label" or name not in storage.get_filesystem(folder).names(folder):
        return field
    lines = storage.read(storage.join(folder, name)).decode().split("\n")
    return field.replace(class_names=tuple(line.strip() for line in lines if line.strip()))
