"""Writes TFDS's own metadata files from a manifest, and reads them back."""

import dataclasses
import enum
import functools
import json
import operator
import pathlib
import tempfile
from typing import Any

from google.protobuf import json_format
from tensorflow_datasets.core import dataset_info, splits, utils
from tensorflow_datasets.core import features as tfds_features

from shardwright import storage
from shardwright.formats.manifest import TFDS_FILES, Manifest, tfds_info
from shardwright.formats.tfds.features import from_json
from shardwright.formats.tfrecord.columns import Columns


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
class Description:
    """The parts of TFDS's metadata that a manifest lacks, as plain data for the workers."""

    name: str
    config: str  # It is also the format.
    default_config: str
    version: str
    folder: str
    text: str | None
    supervised_keys: tuple[str, str] | None
    features: Any = None  # It has TFDS's JSON form, which omits class names.
    stored_keys: Any = None  # The supervised keys of a dataset that was built with other options.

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
        )
        # Stock TFDS refuses the format "avro", so it never takes those shards for TFRecord.
        info.as_proto.file_format = self.config
        if dataset is None:
            return info
        if not info.supervised_keys:
            json_format.ParseDict(self.stored_keys or {}, info.as_proto)
        infos = [
            splits.SplitInfo(name, [s.examples for s in shards], sum(s.size for s in shards))
            for name, shards in dataset.splits.items()
        ]
        info.set_splits(splits.SplitDict(infos))
        info._fully_initialized = True  # noqa: SLF001
        if not is_readable_by_tfds(dataset):
            info.as_proto.is_blocked = (
                "TFDS reads only uncompressed TFRecord of Examples that lack no feature. Open this "
                "dataset with shardwright.open(path), whose to_tf() gives a tf.data.Dataset."
            )
        return info

    def metadata(self, dataset: Manifest) -> dict[str, bytes]:
        """Returns the version folder's files, with those that mark it as complete last.

        It also records the default config, so that `tfds.load(name)` works without one.
        """
        self._record_default_config()
        return self._files(dataset)

    def refresh(self, dataset: Manifest) -> list[str]:
        """Rewrites the outdated TFDS files of a finished dataset, and returns their names."""
        present = storage.get_filesystem(self.folder).names(self.folder)
        changed = []
        for name, data in self._files(dataset).items():
            path = storage.join(self.folder, name)
            if name not in present or storage.read(path) != data:
                storage.write(path, data)
                changed.append(name)
        return changed

    def _record_default_config(self) -> None:
        path = storage.join(self.folder.rsplit("/", 2)[0], ".config", "metadata.json")
        data = json.dumps({"default_config_name": self.default_config}).encode()
        if storage.get_filesystem(path).remote:
            storage.write(path, data)
        elif not (file := pathlib.Path(path)).is_file() or file.read_bytes() != data:
            # It uses no temporary file, which a kill would leave outside the workspace forever.
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)

    def _files(self, dataset: Manifest) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self.info(dataset).write_to_directory(folder)
            paths = sorted(pathlib.Path(folder).iterdir(), key=lambda p: (p.name in TFDS_FILES, p))
            return {path.name: path.read_bytes() for path in paths}

    def with_stored_features(self) -> "Description":
        stored = json.loads(storage.read(storage.join(self.folder, "features.json")))
        return dataclasses.replace(self, features=stored).with_keys_of(tfds_info(self.folder))

    def with_keys_of(self, described: dict[str, Any]) -> "Description":
        """Adopts the supervised keys of a dataset_info.json, unless its own keys apply."""
        keys = {key: value for key, value in described.items() if key == "supervisedKeys"}
        return dataclasses.replace(self, stored_keys=keys)

    def _supervised_keys(self, dataset: Manifest | None) -> Any:
        """Returns None if the dataset lacks one of the keys, as audio without classes does."""
        names = {field.name for field in dataset.fields} if dataset else None
        keys = [key for key in self.supervised_keys or () if isinstance(key, str)]
        return self.supervised_keys if names is None or names.issuperset(keys) else None

    def _features(self, dataset: Manifest) -> tfds_features.FeaturesDict:
        features = from_json(self.features)
        for column in Columns(dataset.fields).all:
            if column.field.class_names:
                label = functools.reduce(operator.getitem, column.path, features)
                while isinstance(label, tfds_features.Sequence):
                    label = label.feature
                label.names = list(column.field.class_names)
        return features


def is_readable_by_tfds(dataset: Manifest) -> bool:
    stored = dataset.settings["format"], dataset.settings["compression"]
    is_regular = not any(f.packing == "steps" or f.omits_null for f in dataset.fields)
    return stored in (("tfrecord", "none"), ("array_record", "none")) and is_regular
