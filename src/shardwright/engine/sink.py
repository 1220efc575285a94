"""Checks the arguments of `WriteDataset`, and makes the parts that its graph carries."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shardwright import storage
from shardwright.engine.options import BuildOptions
from shardwright.errors import BuildError, UsageError
from shardwright.formats import manifest
from shardwright.formats.settings import Settings
from shardwright.formats.tfds.description import CopiedDescription, files_of
from shardwright.storage import checksums
from shardwright.util.options import check_dataset_name
from shardwright.util.terminal import sample_names
from shardwright.writer.committer import DatasetCommitter
from shardwright.writer.keyed.inferring import fields_of_schema
from shardwright.writer.keyed.merging import Duplicates
from shardwright.writer.keyed.planning import Planner, ShardPlanner, Split
from shardwright.writer.keyed.updating import NEEDS_KEYS, UpdatePlanner
from shardwright.writer.ledger import Origin
from shardwright.writer.updating.versions import Parent, find_parent

if TYPE_CHECKING:
    from tensorflow_datasets.core.dataset_info import DatasetInfo
    from tensorflow_datasets.core.features import FeatureConnector

    from shardwright.schema.field import Field
    from shardwright.writer.keyed.encoding import Encoding

_SETTINGS = ("format", "compression", "num_shards", "shard_size")
_BUILD_OPTIONS = ("version", "overwrite", "update", "missing", "no_flush")
_DESCRIPTIVE = (
    *("description", "citation", "homepage", "license"),
    *("supervised_keys", "metadata", "disable_shuffling"),
)
_OPTIONS = (*_SETTINGS, *_BUILD_OPTIONS, *_DESCRIPTIVE, "ignore_duplicates", "release_notes")
_IF_DIFFERENT = (
    "Pass overwrite=True to replace it, or choose another version. update=True applies the changes."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sink:
    """It goes to a worker only to infer the features, so one that only writes needs no TFDS.

    Attributes:
      target: the version folder.
      given: the user's options.
      features: TFDS's description of the examples. It is None until they have been inferred.
      encodes_by_fields: whether the `fields` encode the examples, and not the `features`.
    """

    name: str
    target: str
    given: Mapping[str, Any]
    settings: Settings
    options: BuildOptions
    features: FeatureConnector | None = None
    fields: tuple[Field, ...] = ()
    encodes_by_fields: bool = False

    @classmethod
    def of(
        cls, data_dir: str | os.PathLike[str], name: str, features: Any, given: Mapping[str, Any]
    ) -> Sink:
        unknown = given.keys() - set(_OPTIONS)
        if unknown:
            raise UsageError(
                f"WriteDataset has no option {', '.join(sorted(unknown))}; it has "
                f"{', '.join(sorted(_OPTIONS))}"
            )
        check_dataset_name(name)
        given = {key: value for key, value in given.items() if value is not None}
        settings = Settings(**_only(given, _SETTINGS))
        options = BuildOptions(**_only(given, _BUILD_OPTIONS))
        if options.update and given.get("disable_shuffling"):
            raise UsageError(f"{NEEDS_KEYS}, as disable_shuffling asks")
        if isinstance(features, Mapping | pa.Schema) and not len(features):
            raise UsageError("WriteDataset's `features` is empty. Omit it to have them inferred")
        home = storage.join(storage.absolute(data_dir), name, settings.format)
        target = storage.join(home, str(options.version or "1.0.0"))
        sink = cls(name=name, target=target, given=given, settings=settings, options=options)
        if features is None and options.update:
            features = sink.features_of_parent()
        try:
            sink = sink if features is None else sink._with_features(features)
            sink.info()  # It checks the descriptive options.
        except (ValueError, TypeError) as error:
            raise UsageError(f"WriteDataset: {error}") from error
        return sink

    def with_inferred(self, fields: tuple[Field, ...]) -> Sink:
        from shardwright.formats.tfds import connectors  # Late: it imports TFDS.

        features = connectors.features_to_store(fields, {})
        return dataclasses.replace(self, features=features, fields=fields, encodes_by_fields=True)

    def encoding(self, split: str) -> Encoding:
        from shardwright.writer.keyed.encoding import Encoding  # Late: it imports TFDS.

        is_shuffled = not self.given.get("disable_shuffling")
        return Encoding(
            None if self.encodes_by_fields else self.features,
            split,
            order="hash" if is_shuffled else "key",
            takes_bare_examples=is_shuffled,
            is_exact=True,
            fields=self.fields if self.encodes_by_fields else (),
        )

    def info(self) -> DatasetInfo:
        from tensorflow_datasets.core import dataset_info, utils  # Late: it imports TFDS.

        described = _only(self.given, _DESCRIPTIVE)
        if type(described.get("metadata")) is dict:
            described["metadata"] = dataset_info.MetadataDict(described["metadata"])
        identity = dataset_info.DatasetIdentity(
            name=self.name,
            version=utils.Version(self.options.version or "1.0.0"),
            data_dir=self.target,
            module_name="shardwright.transforms",  # So `convert` keeps TFDS's files as they are.
            config_name=self.settings.format,
            release_notes=self.given.get("release_notes"),
        )
        return dataset_info.DatasetInfo(builder=identity, features=self.features, **described)

    def planner(self, splits: Sequence[str]) -> Planner:
        fields = [field.to_dict() for field in self.fields]
        duplicates: Duplicates = "any" if self.given.get("ignore_duplicates") else "error"
        fresh = ShardPlanner(
            name=self.name,
            fields=self.fields,
            settings=self.settings,
            splits=[Split(name, duplicates, may_be_empty=True) for name in splits],
            plan_digest=checksums.digest([sorted(splits), self.settings.recorded(), fields]),
        )
        if not self.options.update:
            return fresh
        return UpdatePlanner(
            fresh=fresh,
            features_json=files_of(self.info())["features.json"],
            missing=self.options.missing,
            is_complete=False,
        )

    def committer(self) -> DatasetCommitter:
        options, files = self.options, files_of(self.info())
        return DatasetCommitter(
            description=CopiedDescription(
                name=self.name, folder=self.target, default_config=Settings.format, files=files
            ),
            settings=self.settings,
            origin=Origin(),
            if_different=None if options.overwrite or options.update else _IF_DIFFERENT,
        )

    def _with_features(self, declared: Any) -> Sink:
        """Raises if the stored dataset holds a float64 of the `declared` features in 32 bits."""
        # Late: they import TFDS.
        from tensorflow_datasets.core.features import features_dict

        from shardwright.formats.tfds import attached, connectors
        from shardwright.formats.tfds.exact import exact_features, with_doubles
        from shardwright.formats.tfds.serialized import serialized_fields

        if isinstance(declared, pa.Schema):
            return self.with_inferred(fields_of_schema(declared))
        fields = attached.fields_of(declared)
        if fields:
            features = connectors.features_to_store(fields, declared)
            return dataclasses.replace(
                self, features=features, fields=fields, encodes_by_fields=True
            )
        declared, stored = features_dict.to_feature(declared), self._stored_fields()
        features = exact_features(declared)
        fields = with_doubles(serialized_fields(features, stored), stored)
        rounding = with_doubles(serialized_fields(declared, stored), stored)
        rounded = [field.name for field in rounding if field in stored and field not in fields]
        if rounded:
            raise BuildError(
                f"The stored dataset {self.name} holds {sample_names(rounded)} rounded to float32, "
                "and a float64 is now stored exactly. Pass overwrite=True, without update, to "
                "write it again, or choose another version."
            )
        return dataclasses.replace(self, features=features, fields=fields)

    def features_of_parent(self) -> FeatureConnector | None:
        """The few examples of an update need not show every type and every null."""
        from shardwright.formats.tfds import connectors  # Late: it imports TFDS.

        parent = self._parent()
        return connectors.features_of(parent.folder, parent.dataset.fields) if parent else None

    def _parent(self) -> Parent | None:
        return find_parent(self.target, is_named=self.options.version is not None)

    def _stored_fields(self) -> Sequence[Field]:
        """Returns those of the dataset that the examples will be compared with or added to."""
        if self.options.update:
            parent = self._parent()
            return parent.dataset.fields if parent else ()
        stored = None if self.options.overwrite else manifest.find(self.target)
        return stored.fields if stored else ()


def _only(given: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}
