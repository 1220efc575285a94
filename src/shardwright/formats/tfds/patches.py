"""The few places where we change TFDS's own behavior, since it offers no hook for them."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from tensorflow_datasets.core import dataset_info
from tensorflow_datasets.core.utils import file_utils

from shardwright import storage
from shardwright.formats import manifest
from shardwright.formats.tfds import gcs_paths
from shardwright.storage.base import list_all

_STOCK_PUBLISH = file_utils.publish_data
_TFDS_BUILD = "tensorflow_datasets.scripts.cli.build"


@contextlib.contextmanager
def without_bucket_lookup() -> Iterator[None]:
    """Keeps a builder's constructor from searching TFDS's public bucket for its description.

    The search imports TensorFlow, and takes minutes to fail where there is no internet.
    """
    before = dataset_info.DatasetInfo.initialize_from_bucket
    disable_bucket_lookup()
    try:
        yield
    finally:
        dataset_info.DatasetInfo.initialize_from_bucket = before


def disable_bucket_lookup() -> None:
    dataset_info.DatasetInfo.initialize_from_bucket = lambda info: None


def prepare_worker() -> None:
    disable_bucket_lookup()
    gcs_paths.always_use_our_client()


def fix_gcs_client() -> None:
    """The `tfds build` command also opens paths itself, before and after it calls a builder."""
    if _TFDS_BUILD in sys.modules:
        gcs_paths.always_use_our_client()


def fix_overwriting(*bases: type) -> None:
    """Keeps `tfds build --overwrite` from deleting the dataset of these classes before the build.

    The command also asks `download_and_prepare` to overwrite, which replaces it only on success.
    """
    command: Any = sys.modules.get(_TFDS_BUILD)
    if not command:
        return
    make_builder = command._make_builder  # noqa: SLF001

    def without_deleting(builder_cls: type, overwrite: bool, **arguments: Any) -> Any:
        deletes = overwrite and not issubclass(builder_cls, bases)
        return make_builder(builder_cls, overwrite=deletes, **arguments)

    command._make_builder = without_deleting  # noqa: SLF001


def fix_publishing() -> None:
    """Lets `tfds build --publish_dir` copy our datasets. TFDS's copy fails on a subfolder."""
    file_utils.publish_data = _publish


@functools.wraps(_STOCK_PUBLISH)
def _publish(from_data_dir: Any, to_data_dir: Any, overwrite: bool = False) -> None:
    source, target = storage.absolute(from_data_dir), storage.absolute(to_data_dir)
    files, target_files = storage.get_filesystem(source), storage.get_filesystem(target)
    if manifest.FILE_NAME not in files.names(source):
        _STOCK_PUBLISH(from_data_dir, to_data_dir, overwrite)
        return
    if not overwrite and manifest.TFDS_INFO in target_files.names(target):
        raise FileExistsError(f"{os.fspath(to_data_dir)} holds a dataset already")
    staged = f"{target}.unfinished"
    target_files.remove_tree(staged)
    for name in (name for name in list_all(files, source) if not name.endswith("/")):
        storage.copy(storage.join(source, name), storage.join(staged, name))
    target_files.flush(staged)
    target_files.publish(staged, target, manifest.MARKERS, lambda: None)
    target_files.flush_entry(target)
    storage.discard_tree(staged)
