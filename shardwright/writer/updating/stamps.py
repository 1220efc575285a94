"""Remembers the time stamps that a dataset's inputs had, so that an update need not read them.

A stamp is a hash of an item and of the version of each of its files. Stamps hold only on this
machine, and a dataset's bytes must not depend on them, so they are kept in the user's cache. An
item whose stamp is unknown is compared by its content.
"""

import logging
import os
from collections.abc import Iterator

import numpy as np
import xxhash

from shardwright import storage
from shardwright.formats.manifest import Manifest
from shardwright.sources.base import Item
from shardwright.storage import checksums
from shardwright.writer import ledger
from shardwright.writer.source_job import BuildPlan

_LOG = logging.getLogger(__name__)
# Local files that are smaller than this, in all or on average, are read about as fast as stamped.
MIN_TOTAL_SIZE, _MIN_FILE_SIZE = 64 << 20, 4 << 10


def stamp_of(root: str, item: Item) -> int | None:
    """Returns None if a change to one of its files would not show."""
    if any(file.version is None for file in item.files):
        return None
    described = ascii((root, *item[:5]))
    return xxhash.xxh3_64_intdigest(described.encode())


def save(target: str, dataset: Manifest, plan: BuildPlan) -> None:
    """Records that `dataset` holds the items of `plan`, as they were when they were listed."""
    root, count, size = plan.recipe.root, 0, 0
    for file in (file for item in _items(plan) for file in item.files if file.crc32c is None):
        count, size = count + 1, size + file.size
    is_large = size >= max(MIN_TOTAL_SIZE, count * _MIN_FILE_SIZE)
    if not (is_large or (count and storage.get_filesystem(root).remote)):
        return
    stamps = np.fromiter(filter(None, (stamp_of(root, item) for item in _items(plan))), np.uint64)
    try:
        storage.write(_path(target), _header(dataset) + stamps.tobytes())
    except OSError as error:
        _LOG.warning("The next update will have to read every input: %s", error)


def load(folder: str, dataset: Manifest) -> set[int]:
    try:
        data = storage.read(_path(folder))
    except OSError as error:
        _LOG.info("The inputs of %s have no stamps: %s", folder, error)
        return set()
    header = _header(dataset)
    if not data.startswith(header):
        return set()
    return set(np.frombuffer(data, np.uint64, (len(data) - len(header)) // 8, len(header)).tolist())


def prove_same(target: str, dataset: Manifest, plan: BuildPlan) -> bool:
    """Whether each item of `plan` is a version of an object that `dataset` is known to hold.

    Local files are left out, since an edit may keep their time stamps.
    """
    root = plan.recipe.root
    known = load(target, dataset) if storage.get_filesystem(root).remote else set()
    return bool(known) and all(
        stamp_of(root, item) in known and not any(os.path.isabs(file.path) for file in item.files)
        for item in _items(plan)
    )


def _items(plan: BuildPlan) -> Iterator[Item]:
    return (item for shard in plan.shards for item in shard.items)


def _header(dataset: Manifest) -> bytes:
    return checksums.digest([dataset.plan_digest, ledger.identity(dataset)]).encode()


def _path(folder: str) -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(cache, "shardwright", "stamps", checksums.digest(folder))
