"""Turns the arguments that TFDS and the user give a builder into our settings and folders."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from absl import logging
from etils import epath
from tensorflow_datasets.core import dataset_builder, download
from tensorflow_datasets.core.utils import shard_utils

from shardwright import storage
from shardwright.engine.from_tfds.path_contract import parses_by_path
from shardwright.errors import UsageError
from shardwright.formats.manifest import Manifest
from shardwright.formats.settings import Settings
from shardwright.formats.tfds.serialized import serialized_fields
from shardwright.schema.field import Field
from shardwright.util.options import option
from shardwright.writer.updating.versions import version_folder

# TFDS's features decide how an example is encoded, so the other settings do not apply.
_SETTINGS = (
    *("format", "compression", "num_shards", "shard_size"),
    *("max_examples_per_split", "item_timeout"),
)
_SETTINGS_FOR_PATHS = (*_SETTINGS, "on_error", "max_skipped")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StockOptions:
    """The options that only a stock builder has. Each is also a flag of `shardwright build`."""

    ignore_duplicates: bool = option(False, "keep one example for each key, instead of failing")
    download_dir: str | None = option(None, "default: DIR/downloads", metavar="DIR")
    register_checksums: bool = option(False, "record the checksums of the downloads")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TfdsRequest:
    """What to build, and where.

    Attributes:
      data_dir: the folder of datasets in which `folder`, the version folder, lies.
      given: the names of the settings that the user chose.
    """

    builder: dataset_builder.DatasetBuilder
    data_dir: str
    folder: str
    settings: Settings
    given: frozenset[str]
    download_config: download.DownloadConfig
    download_dir: str | os.PathLike[str] | None = None
    stored_fields: Sequence[Field] = ()

    def fields(self) -> tuple[Field, ...]:
        """A builder may name its classes while it generates, so they can change until it ends."""
        return serialized_fields(self.builder.info.features, self.stored_fields)

    def download_manager(self) -> download.DownloadManager:
        return self.builder._make_download_manager(self.download_dir, self.download_config)

    @property
    def source(self) -> str | None:
        manual_dir = self.download_config.manual_dir
        return storage.absolute(manual_dir) if manual_dir else None

    @property
    def manual_dir(self) -> str | None:
        """SOURCE, or else TFDS's default folder if the builder may read manual downloads."""
        if self.source or not self.builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
            return self.source
        downloads = self.download_dir or self.builder.data_dir_root / "downloads"
        return storage.join(storage.absolute(downloads), "manual")

    @classmethod
    def of(
        cls,
        builder: dataset_builder.DatasetBuilder,
        source: str | os.PathLike[str] | None,
        config: download.DownloadConfig | None,
        options: Mapping[str, Any],
        version: str | None = None,
    ) -> "TfdsRequest":
        """`options` holds settings, `StockOptions` and `output_dir`. They override `config`."""
        config = config or download.DownloadConfig()
        own = {field.name for field in dataclasses.fields(StockOptions)}
        known = _SETTINGS_FOR_PATHS if parses_by_path(type(builder)) else _SETTINGS
        unknown = options.keys() - {*own, *known, "output_dir"}
        if unknown:
            raise UsageError(
                f"{builder.name} is a TFDS builder, which has no option "
                f"{', '.join(sorted(unknown))}; it has {', '.join(sorted([*own, *known]))}"
            )
        if source is not None and not can_tfds_open(storage.absolute(source)):
            raise UsageError(
                f"{builder.name} reads its source through TFDS, which cannot open {source}. Copy "
                "it to this machine or to GCS"
            )
        stock = StockOptions(**{name: options[name] for name in own & options.keys()})
        own_format = builder.info.file_format.value
        given = {
            "format": own_format,
            **settings_of_download_config(config),
            **{name: options[name] for name in known if name in options},
        }
        limit = given.get("max_examples_per_split")
        settings = Settings(**{**given, "max_examples_per_split": limit or None})
        own_root = storage.absolute(builder.data_dir_root)
        data_dir = storage.absolute(options.get("output_dir") or own_root)
        folder = storage.absolute(builder.data_dir)
        if data_dir != own_root:
            folder = storage.join(data_dir, folder.removeprefix(f"{own_root}/"))
        if settings.format not in ("tfrecord", own_format):
            folder = folder_for_format(data_dir, folder, settings.format)
        return cls(
            builder=builder,
            data_dir=data_dir,
            folder=version_folder(folder, version),
            settings=settings,
            given=frozenset(given),
            download_config=config.replace(
                manual_dir=config.manual_dir if source is None else storage.absolute(source),
                num_shards=settings.num_shards,
                max_examples_per_split=limit,
                ignore_duplicates=config.ignore_duplicates or stock.ignore_duplicates,
                register_checksums=config.register_checksums or stock.register_checksums,
            ),
            download_dir=stock.download_dir,
        )

    def like(self, stored: Manifest) -> "TfdsRequest":
        """Returns the request whose examples can be compared with this dataset, or added to it."""
        settings = dataclasses.replace(self.settings, **stored.settings)
        is_sized = settings.shard_size != Settings.shard_size
        return dataclasses.replace(
            self,
            settings=settings,
            stored_fields=stored.fields,
            given=self.given | {"shard_size"} if is_sized else self.given,
            download_config=self.download_config.replace(num_shards=settings.num_shards),
        )


def settings_of_download_config(config: download.DownloadConfig) -> dict[str, Any]:
    """Returns the settings that `tfds build` passes outside the builder's config."""
    given = {
        "num_shards": config.num_shards,
        "max_examples_per_split": config.max_examples_per_split,
    }
    # TFDS's default cannot be told from a choice, and ours stays under it anyway.
    if config.max_shard_size != shard_utils.DEFAULT_MAX_SHARD_SIZE:
        given["shard_size"] = config.max_shard_size
    return {name: value for name, value in given.items() if value is not None}


def folder_for_format(
    data_dir: str | os.PathLike[str], folder: str | os.PathLike[str], format_name: str
) -> str:
    """Moves a version folder under `data_dir/FORMAT`, which TFDS can take for a data_dir."""
    root = storage.absolute(data_dir)
    return storage.join(root, format_name, storage.absolute(folder).removeprefix(f"{root}/"))


def can_tfds_open(path: str) -> bool:
    """TFDS has no client for S3, unless the user has installed one."""
    if not path.startswith("s3://"):
        return True
    try:
        epath.Path(path).exists()
    except Exception as error:  # Its kind depends on whether TensorFlow is installed.
        logging.info("TFDS cannot open %s: %s", path, error)
        return False
    return True


def read_info(builder: dataset_builder.DatasetBuilder) -> None:
    """Makes `builder.info` and `builder.as_dataset` see a dataset that is newer than they are."""
    builder.info.read_from_directory(builder.data_dir)
    vars(builder).pop("_example_specs", None)
