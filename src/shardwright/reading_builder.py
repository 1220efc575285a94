"""The half of a TFDS builder that describes and reads a stored dataset."""

import dataclasses
import functools
from typing import Any

from absl import logging
from etils import epath
from google.protobuf import json_format
from tensorflow_datasets.core import dataset_builder

from shardwright import dataset as datasets
from shardwright import storage
from shardwright.errors import DatasetError, UsageError
from shardwright.formats import manifest
from shardwright.formats.tfds import info as infos
from shardwright.formats.tfds.description import is_readable_by_tfds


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


class ReadingBuilder(dataset_builder.FileReaderBuilder, skip_registration=True):  # type: ignore[call-arg]
    """A subclass describes the dataset, and builds it."""

    _constructed = False

    def _basic_description(self) -> infos.Description:
        raise NotImplementedError

    def _description(self) -> infos.Description:
        """Adds what the `_info` of a subclass declares, such as a citation."""
        basic, declared = self._basic_description(), self._declared_info
        described = json_format.MessageToDict(declared.as_proto)
        return dataclasses.replace(
            basic,
            text=declared.description or basic.text,
            supervised_keys=basic.supervised_keys or declared.supervised_keys,
            details={**basic.details, **infos.details_of(described)},
            values=declared.metadata,
        )

    @functools.cached_property
    def _declared_info(self) -> infos.Info:
        return self._info()

    @functools.cached_property
    def _stored_info(self) -> infos.Info:
        try:
            if stored := manifest.find(self.data_dir):
                description = self._description().with_stored_features()
                if isinstance(description.values, dict):
                    description.values.update(infos.stored_values(self.data_dir) or {})
                return description.info(stored)
        except (DatasetError, FileNotFoundError, ValueError) as error:
            # Not raised, or nothing could overwrite it. Building and reading both report it.
            logging.warning("Ignoring the dataset in %s: %s", self.data_dir, error)
        return self._declared_info

    # What follows overrides TFDS. Its constructor looks at `info` and `data_path`, and for gs://
    # it would import TensorFlow to do so; until it is done, both stand for "nothing there".

    @property
    def info(self) -> infos.Info:
        return self._stored_info if self._constructed else self._info()

    @property
    def data_path(self) -> epath.Path:
        return epath.Path(self.data_dir if self._constructed else "/nonexistent")

    def _info(self) -> infos.Info:
        return self._basic_description().info(None)

    def _create_builder_config(self, builder_config: Any, version: Any) -> Any:
        return builder_config

    def is_prepared(self) -> bool:
        files = storage.get_filesystem(self.data_dir)
        return manifest.FILE_NAME in files.names(self.data_dir)

    def _download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("TFDS's own build cannot resume; call download_and_prepare or build")

    def as_dataset(self, *args: Any, **kwargs: Any) -> Any:
        if not can_tfds_open(self.data_dir):
            raise UsageError(
                f"TFDS cannot open {self.data_dir}; use shardwright.open(path).to_tf()"
            )
        return super().as_dataset(*args, **kwargs)

    def _as_dataset(
        self, split: Any, decoders: Any = None, read_config: Any = None, shuffle_files: bool = False
    ) -> Any:
        stored = manifest.load(self.data_dir)
        if is_readable_by_tfds(stored) and stored.settings["format"] == "tfrecord":
            return super()._as_dataset(split, decoders, read_config, shuffle_files)
        if decoders or shuffle_files or getattr(read_config, "input_context", None):
            raise UsageError(
                "decoders, shuffle_files and input_context need uncompressed TFRecord; for "
                f"{self.data_dir}, start from shardwright.open(path).to_tf()"
            )
        return datasets.open(self.data_dir, split, decode=True).to_tf()
