"""The part of a builder that TFDS reads a dataset through."""

import functools
from typing import Any

from absl import logging
from etils import epath
from tensorflow_datasets.core import dataset_builder

from shardwright import manifest, storage
from shardwright.errors import DatasetError, UsageError
from shardwright.readers import dataset as datasets
from shardwright.tfds_bridge.config import Config
from shardwright.tfds_metadata import info as infos


class ReadingBuilder(dataset_builder.FileReaderBuilder, skip_registration=True):  # type: ignore[call-arg]
    _constructed = False

    def _description(self) -> infos.Description:
        raise NotImplementedError

    @functools.cached_property
    def _stored_info(self) -> infos.Info:
        try:
            if stored := manifest.find(self.data_dir):
                return self._description().with_stored_features().info(stored)
        except (DatasetError, FileNotFoundError, ValueError) as error:
            # Not raised, or nothing could overwrite it. Building and reading both report it.
            logging.warning("Ignoring the dataset in %s: %s", self.data_dir, error)
        return self._info()

    # What follows overrides TFDS. Its constructor looks at `info` and `data_path`, and for gs://
    # it would import TensorFlow to do so; until it is done, both stand for "nothing there".

    @property
    def info(self) -> infos.Info:
        return self._stored_info if self._constructed else self._info()

    @property
    def data_path(self) -> epath.Path:
        return epath.Path(self.data_dir if self._constructed else "/nonexistent")

    def _info(self) -> infos.Info:
        return self._description().info(None)

    def _create_builder_config(self, builder_config: Config, version: Any) -> Config:
        return builder_config

    def is_prepared(self) -> bool:
        files = storage.of(self.data_dir)
        return manifest.FILE_NAME in files.names(self.data_dir)

    def _download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("TFDS's own build cannot resume; call download_and_prepare or build")

    def _as_dataset(
        self, split: Any, decoders: Any = None, read_config: Any = None, shuffle_files: bool = False
    ) -> Any:
        if infos.is_readable_by_tfds(manifest.load(self.data_dir)):
            return super()._as_dataset(split, decoders, read_config, shuffle_files)
        if decoders or shuffle_files or getattr(read_config, "input_context", None):
            raise UsageError(
                "decoders, shuffle_files and input_context need uncompressed TFRecord; for "
                f"{self.data_dir}, start from shardwright.open(path).to_tf()"
            )
        return datasets.open(self.data_dir, split, decode=True).to_tf()
