"""Remembers the time stamps that a dataset's inputs had, so that a rerun need not read them.

A stamp is a hash of an item and of the version of each of its files. Stamps hold only on this
machine, and a dataset's bytes must not depend on them, so they are kept in the user's cache. An
item whose stamp is unknown is compared by its content.
"""

import logging
import os

import numpy as np
import xxhash

from shardwright import storage
from shardwright.formats.manifest import Manifest
from shardwright.sources.base import Item
from shardwright.storage import checksums
from shardwright.storage.input_file import locate
from shardwright.writer import ledger
from shardwright.writer.source_job import BuildPlan

_LOG = logging.getLogger(__name__)
# Local files that are smaller than this, in all or on average, are read about as fast as stamped.
MIN_TOTAL_SIZE, _MIN_FILE_SIZE = 64 << 20, 4 << 10
# A write through a memory map changes a file's time only if its page is clean. Linux writes a page
# back within about half a minute, so a file that was written more recently gets no stamp.
SETTLING_SECONDS = 120


def take(plan: BuildPlan) -> np.ndarray | None:
    """Returns a stamp for each item, or None if they would save nothing.

    An item's stamp is 0 if a change to one of its files would not show.
    """
    if not _are_worthwhile(plan):
        return None
    root = plan.recipe.root
    is_remote = storage.get_filesystem(root).remote

    def inode(path: str) -> int | None:
        """Returns None for a file whose time stamps prove nothing.

        Files of one size that were written in the same tick of the clock have the same version, and
        swapping two folders or links changes neither. So a stamp also holds the inode.
        """
        if "://" in path or (is_remote and path[:1] != "/"):
            return 0
        try:
            status = os.stat(locate(root, path))
        except OSError:  # Whoever reads the file reports it.
            return None
        is_settled = status.st_mtime < plan.listed_at - SETTLING_SECONDS
        return status.st_ino if is_settled else None

    def stamp_of(item: Item) -> int:
        described = f"{root}\0{item.split}\0{item.key}\0{item.group}\0{item.meta, item.hint}"
        for file in item.files:
            number = inode(file.path)
            if file.version is None or number is None:
                return 0
            place = file.path, file.offset, file.size, file.alias, file.packing
            described += f"\0{place, file.crc32c, file.version, number}"
        return xxhash.xxh3_64_intdigest(described.encode(errors="surrogatepass"))

    return np.fromiter(map(stamp_of, plan.inputs()), np.uint64)


def save(target: str, dataset: Manifest, plan: BuildPlan, taken: np.ndarray | None = None) -> None:
    """Records that `dataset` holds the items of `plan`, as they were when they were listed."""
    if (stamps := take(plan) if taken is None else taken) is None:
        return
    try:
        storage.write(_path(target), _header(dataset) + stamps[stamps > 0].tobytes())
    except OSError as error:
        _LOG.warning("The next update will have to read every input: %s", error)


def are_known(folder: str, dataset: Manifest, stamps: np.ndarray) -> np.ndarray:
    """Says of each stamp whether `dataset` is known to hold its item."""
    return np.isin(stamps, _load(folder, dataset))


def prove_same(target: str, dataset: Manifest, plan: BuildPlan) -> bool:
    """Whether each item of `plan` is a version of an object that `dataset` is known to hold.

    Local files are left out, since an edit may keep their time stamps.
    """
    if not storage.get_filesystem(plan.recipe.root).remote:
        return False
    files = (file for shard in plan.shards for item in shard.items for file in item.files)
    if any(os.path.isabs(file.path) for file in files) or (stamps := take(plan)) is None:
        return False
    return bool(are_known(target, dataset, stamps).all())


def _are_worthwhile(plan: BuildPlan) -> bool:
    count = size = 0
    for shard in plan.shards:
        sizes = [file.size for item in shard.items for file in item.files if file.crc32c is None]
        count, size = count + len(sizes), size + sum(sizes)
    is_large = size >= max(MIN_TOTAL_SIZE, count * _MIN_FILE_SIZE)
    return bool(count) and (is_large or storage.get_filesystem(plan.recipe.root).remote)


def _load(folder: str, dataset: Manifest) -> np.ndarray:
    header = _header(dataset)
    try:
        data = storage.read(_path(folder))
    except OSError as error:
        _LOG.info("The inputs of %s have no stamps: %s", folder, error)
        data = b""
    data = data[len(header) :] if data.startswith(header) else b""
    return np.frombuffer(data, np.uint64, len(data) // 8)


def _header(dataset: Manifest) -> bytes:
    return checksums.digest([dataset.plan_digest, ledger.identity(dataset)]).encode()


def _path(folder: str) -> str:
    return storage.join(storage.cache_folder(), "stamps", checksums.digest(folder))
