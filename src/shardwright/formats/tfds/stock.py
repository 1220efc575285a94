"""Reads the shards and the features of a stock TFDS dataset from its metadata files."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from google.protobuf import json_format
from tensorflow_datasets.core import naming

from shardwright import storage
from shardwright.errors import DatasetError
from shardwright.formats import manifest
from shardwright.formats.tfds import features_json
from shardwright.formats.tfds.serialized import serialized_fields
from shardwright.schema.field import Field


class StockShard(NamedTuple):
    split: str
    records: int


class StockDataset(NamedTuple):
    shards: dict[str, StockShard]  # By the name of the file.
    fields: tuple[Field, ...]  # They describe the features that have TFDS's own classes.
    # The other features, whose fields must be inferred. An empty path stands for all of them.
    unknown: list[features_json.FeaturePath]

    def differences(self, counts: Mapping[str, int]) -> list[tuple[str, str]]:
        """Names each shard whose file does not have its count of records, with the reason."""
        problems = []
        for name, shard in self.shards.items():
            if name not in counts:
                problems.append((name, "missing"))
            elif counts[name] != shard.records:
                problems.append((name, f"it has {counts[name]} records, not {shard.records}"))
        return problems


def describe(folder: str) -> StockDataset:
    shards = _shards(folder)
    features, unknown = features_json.known_features(folder)
    fields = () if features is None else serialized_fields(features)
    files = set(storage.get_filesystem(folder).names(folder))
    named = tuple(_with_class_names(field, (), folder, files) for field in fields)
    return StockDataset(shards, named, unknown)


def described_features(folder: str) -> dict[str, Any] | None:
    """Returns features.json, or None unless it is there and is a dict of TFDS's own features."""
    described = features_json.read(folder)
    if described is None or not described.HasField("features_dict"):
        return None
    if not features_json.has_only_tfds_classes(described):
        return None
    return json_format.MessageToDict(described)


def _shards(folder: str) -> dict[str, StockShard]:
    info = manifest.tfds_info(folder)
    file_format = info.get("fileFormat", "tfrecord")
    if file_format != "tfrecord":
        raise DatasetError(f"{folder} is a TFDS dataset in {file_format}, not in TFRecord")
    shards = {}
    try:
        for split in info["splits"]:
            names = _shard_names(info["name"], split)
            for name, count in zip(names, split["shardLengths"], strict=True):
                shards[name] = StockShard(split["name"], int(count))
    except (ValueError, KeyError, TypeError) as error:
        path = storage.join(folder, manifest.TFDS_INFO)
        raise DatasetError(f"{path} is damaged ({type(error).__name__}: {error})") from error
    return shards


def _shard_names(dataset: str, split: Mapping[str, Any]) -> list[str]:
    template = naming.ShardedFileTemplate(
        data_dir="/",
        template=split.get("filepathTemplate") or naming.DEFAULT_FILENAME_TEMPLATE,
        dataset_name=dataset,
        split=split["name"],
        filetype_suffix="tfrecord",
    )
    return template.sharded_filenames(len(split["shardLengths"]))


def _with_class_names(
    field: Field, parent: features_json.FeaturePath, folder: str, files: Container[str]
) -> Field:
    """TFDS keeps the names of each label's classes in a file of its own, one on each line."""
    path = (*parent, field.name)
    if field.children:
        inner = parent if field.kind == "list" else path  # An element has its list's name.
        children = (_with_class_names(child, inner, folder, files) for child in field.children)
        return field.replace(children=tuple(children))
    name = manifest.labels_name(path)
    if field.kind != "label" or name not in files:
        return field
    lines = storage.read(storage.join(folder, name)).splitlines()
    return field.replace(class_names=tuple(line.decode() for line in lines))
