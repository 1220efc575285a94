"""Checks the arguments of `WriteDataset`, and makes the parts that its graph carries."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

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
from shardwright.writer.keyed.planning import Planner, ShardPlanner, Split
from shardwright.writer.keyed.updating import NEEDS_KEYS, UpdatePlanner
from shardwright.writer.ledger import Origin
from shardwright.writer.updating.versions import find_parent

if TYPE_CHECKING:
    from tensorflow_datasets.core.dataset_info import DatasetInfo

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


@dataclasses.dataclass(frozen=True)
class Sink:
    """It stays where the pipeline is made, so that a worker that only writes needs no TFDS."""

    info: DatasetInfo
    fields: tuple[Field, ...]
    settings: Settings
    options: BuildOptions
    ignore_duplicates: bool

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
        if not features:
            raise UsageError("WriteDataset needs `features`: a TFDS feature for each name")
        home = storage.join(storage.absolute(data_dir), name, settings.format)
        try:
            info = _info(home, name, options.version or "1.0.0", features, given)
        except (ValueError, TypeError) as error:
            raise UsageError(f"WriteDataset: {error}") from error
        fields = _fields(info, features, _stored_fields(info.data_dir, options))
        return cls(info, fields, settings, options, bool(given.get("ignore_duplicates")))

    def encoding(self, split: str) -> Encoding:
        from shardwright.writer.keyed.encoding import Encoding  # Late: it imports TFDS.

        is_shuffled = not self.info.disable_shuffling
        return Encoding(
            self.info.features,
            split,
            order="hash" if is_shuffled else "key",
            takes_bare_examples=is_shuffled,
            is_exact=True,
        )

    def parts(self, splits: Sequence[str]) -> tuple[Planner, DatasetCommitter]:
        info, settings, options = self.info, self.settings, self.options
        fields = [field.to_dict() for field in self.fields]
        planner = ShardPlanner(
            name=info.name,
            fields=self.fields,
            settings=settings,
            splits=[Split(name, "any" if self.ignore_duplicates else "error") for name in splits],
            plan_digest=checksums.digest([sorted(splits), settings.recorded(), fields]),
        )
        files = files_of(info)
        committer = DatasetCommitter(
            description=CopiedDescription(
                name=info.name, folder=info.data_dir, default_config=Settings.format, files=files
            ),
            settings=settings,
            origin=Origin(),
            if_different=None if options.overwrite or options.update else _IF_DIFFERENT,
        )
        if options.update:
            updater = UpdatePlanner(
                fresh=planner,
                features_json=files["features.json"],
                missing=options.missing,
                is_complete=False,
            )
            return updater, committer
        return planner, committer


def _fields(info: DatasetInfo, declared: Any, stored: Sequence[Field]) -> tuple[Field, ...]:
    """Raises if the stored dataset holds a float64 of the `declared` features in 32 bits."""
    from tensorflow_datasets.core.features import features_dict  # Late: they import TFDS.

    from shardwright.formats.tfds.exact import with_doubles
    from shardwright.formats.tfds.serialized import serialized_fields

    fields = with_doubles(serialized_fields(info.features, stored), stored)
    rounding = with_doubles(serialized_fields(features_dict.to_feature(declared), stored), stored)
    rounded = [field.name for field in rounding if field in stored and field not in fields]
    if rounded:
        raise BuildError(
            f"The stored dataset {info.name} holds {sample_names(rounded)} rounded to float32, and "
            "a float64 is now stored exactly. Pass overwrite=True, without update, to write it "
            "again, or choose another version."
        )
    return fields


def _stored_fields(target: str, options: BuildOptions) -> Sequence[Field]:
    """Returns those of the dataset that the examples will be compared with or added to."""
    if options.update:
        parent = find_parent(target, is_named=options.version is not None)
        return parent.dataset.fields if parent else ()
    stored = None if options.overwrite else manifest.find(target)
    return stored.fields if stored else ()


def _only(given: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}


def _info(
    home: str, name: str, version: str, features: Any, given: Mapping[str, Any]
) -> DatasetInfo:
    from tensorflow_datasets.core import dataset_info, utils
    from tensorflow_datasets.core.features import features_dict

    from shardwright.formats.tfds.exact import exact_features

    described = _only(given, _DESCRIPTIVE)
    if type(described.get("metadata")) is dict:
        described["metadata"] = dataset_info.MetadataDict(described["metadata"])
    identity = dataset_info.DatasetIdentity(
        name=name,
        version=utils.Version(version),
        data_dir=storage.join(home, str(version)),
        module_name="shardwright.transforms",  # Readers know from it that TFDS encoded the records.
        config_name=home.rpartition("/")[2],
        release_notes=given.get("release_notes"),
    )
    features = exact_features(features_dict.to_feature(features))
    return dataset_info.DatasetInfo(builder=identity, features=features, **described)
