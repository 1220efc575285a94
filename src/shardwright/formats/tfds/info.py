"""Writes TFDS's own metadata files from a manifest, and reads them back."""

import dataclasses
import enum
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from google.protobuf import json_format
from tensorflow_datasets.core import dataset_info, splits, utils
from tensorflow_datasets.core import features as tfds_features

from shardwright import storage
from shardwright.errors import DatasetError
from shardwright.formats.manifest import Manifest, tfds_info
from shardwright.formats.tfds.connectors import from_json, name_classes
from shardwright.formats.tfds.description import (
    BLOCKED,
    BaseDescription,
    files_of,
    is_readable_by_tfds,
)
from shardwright.formats.tfds.features import stored_features
from shardwright.schema.field import Field

_DETAILS = (
    *("citation", "location", "redistributionInfo"),
    *("releaseNotes", "configDescription", "configTags"),
)


class _OtherFormat(enum.Enum):
    """Stands in for TFDS's FileFormat, which cannot be extended."""

    AVRO = "avro"

    @property
    def file_suffix(self) -> str:
        return self.value


class Info(dataset_info.DatasetInfo):
    """A DatasetInfo that can say "avro", and that never reads or fetches anything by itself."""

    @property
    def file_format(self) -> Any:
        stored = self.as_proto.file_format
        return _OtherFormat.AVRO if stored == "avro" else super().file_format

    def set_file_format(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: the builder's config decides the format."""

    def read_from_directory(self, dataset_info_dir: Any) -> None:
        """Does nothing: a Description fills this in from the manifest."""

    def initialize_from_bucket(self) -> None:
        """Does nothing: our datasets are not in TFDS's public bucket."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description(BaseDescription):
    """The parts of TFDS's metadata that a manifest lacks, for a dataset of our own features."""

    config: str
    format: str
    version: str
    text: str | None
    supervised_keys: tuple[str, str] | None
    features: dict[str, Any] | None = None  # It has TFDS's JSON form, which omits class names.
    # The supervised keys of a dataset that was built with other options.
    stored_keys: dict[str, Any] | None = None
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # See `details_of`.
    values: dataset_info.Metadata | None = None  # TFDS's `info.metadata`.

    def info(self, dataset: Manifest | None) -> Info:
        identity = dataset_info.DatasetIdentity(
            name=self.name,
            version=utils.Version(self.version),
            data_dir=self.folder,
            # The builder's real module differs between `tfds build PATH` and an import.
            module_name="shardwright",
            config_name=self.config,
        )
        info = Info(
            builder=identity,
            description=self.text,
            features=self._features(dataset) if dataset else None,
            supervised_keys=self._supervised_keys(dataset),
            metadata=self.values,
        )
        json_format.ParseDict(self.details, info.as_proto)
        # Stock TFDS refuses the format "avro", so it never takes those shards for TFRecord.
        info.as_proto.file_format = self.format
        if dataset is None:
            return info
        if not info.supervised_keys:
            json_format.ParseDict(self.stored_keys or {}, info.as_proto)
        infos = [
            splits.SplitInfo(
                name, [s.examples for s in shards], sum(s.payload or s.size for s in shards)
            )
            for name, shards in dataset.splits.items()
        ]
        info.set_splits(splits.SplitDict(infos))
        info._fully_initialized = True  # noqa: SLF001
        if not is_readable_by_tfds(dataset):
            info.as_proto.is_blocked = BLOCKED
        return info

    def files_for(self, dataset: Manifest) -> dict[str, bytes]:
        return files_of(self.info(dataset))

    def with_features(self, fields: Sequence[Field], declared: Mapping[str, Any]) -> Self:
        """A conversion declares none, and keeps what it can of the `features` that it was given."""
        if not declared and self.features:
            declared = dict(from_json(self.features).items())
        return dataclasses.replace(self, features=stored_features(fields, declared))

    def with_stored_features(self) -> "Description":
        stored = json.loads(storage.read(storage.join(self.folder, "features.json")))
        return dataclasses.replace(self, features=stored).with_keys_of(tfds_info(self.folder))

    def with_keys_of(self, described: dict[str, Any]) -> "Description":
        """Adopts the supervised keys of a dataset_info.json, unless its own keys apply."""
        keys = {key: value for key, value in described.items() if key == "supervisedKeys"}
        return dataclasses.replace(self, stored_keys=keys)

    def _supervised_keys(self, dataset: Manifest | None) -> tuple[str, str] | None:
        """Returns None if the dataset lacks one of the keys, as audio without classes does."""
        names = {field.name for field in dataset.fields} if dataset else None
        keys = [key for key in self.supervised_keys or () if isinstance(key, str)]
        return self.supervised_keys if names is None or names.issuperset(keys) else None

    def _features(self, dataset: Manifest) -> tfds_features.FeaturesDict:
        features = from_json(self.features or {})
        name_classes(features, dataset.fields)
        return features


def details_of(described: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a dataset_info.json that only describe the data, such as its citation."""
    return {key: described[key] for key in _DETAILS if key in described}


def stored_values(folder: str) -> dataset_info.MetadataDict | None:
    """Returns the `info.metadata` that a dataset has stored, or None."""
    path = storage.join(folder, "metadata.json")
    try:
        return dataset_info.MetadataDict(json.loads(storage.read(path)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError) as error:
        raise DatasetError(f"{path} is damaged: {error}") from error
