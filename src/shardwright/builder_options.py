"""Turns the arguments that TFDS gives a builder into our settings and folders."""

import dataclasses
from typing import Any

from tensorflow_datasets.core import download
from tensorflow_datasets.core.utils import shard_utils

from shardwright import formats, storage
from shardwright.errors import UsageError
from shardwright.formats.settings import Settings


def split_options(
    builder_name: str, format_name: str, options: dict[str, Any], source_options: type | None
) -> tuple[Settings, Any]:
    """Deals a builder's keyword arguments out to the settings and to the source's options."""
    ours = {field.name for field in dataclasses.fields(Settings)} - {"format"}
    its = {field.name for field in dataclasses.fields(source_options)} if source_options else set()
    if unknown := options.keys() - ours - its:
        raise UsageError(
            f"{builder_name} has no option {', '.join(sorted(unknown))}; "
            f"it has {', '.join(sorted(ours | its))}"
        )
    settings = Settings(format=format_name, **{k: v for k, v in options.items() if k in ours})
    if not source_options:
        return settings, None
    return settings, source_options(**{k: v for k, v in options.items() if k in its})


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


def folder_for_format(data_dir: Any, folder: Any, format_name: str) -> str:
    """Moves a version folder under `data_dir/FORMAT`, which TFDS can take for a data_dir."""
    root = storage.absolute(data_dir)
    return storage.join(root, format_name, storage.absolute(folder).removeprefix(f"{root}/"))


def format_name_of(file_format: Any) -> str:
    name = getattr(file_format, "value", file_format) or Settings.format
    if name not in formats.NAMES:
        raise UsageError(f"Cannot write {name}; choose one of {', '.join(formats.NAMES)}")
    return name
