"""Makes a finished dataset visible, so that no reader sees a part of it."""

import ctypes
import errno
import os
from collections.abc import Mapping

from shardwright import concurrency, storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest
from shardwright.writer.workspace import REPLACING, Workspace

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def publish(workspace: Workspace, dataset: Manifest, metadata: Mapping[str, bytes]) -> None:
    """`metadata` is written in its order, and the manifest after it."""
    stored = [file for shard in dataset.shards for file in shard.files]
    present = _remove_all_but(workspace.output, {file.name for file in stored})
    for file in stored:
        found = present.get(file.name)
        if not found or found.size != file.size or found.crc32c not in (None, int(file.crc32c, 16)):
            raise BuildError(
                f"{storage.join(workspace.output, file.name)} was removed or changed during the "
                "build; run the build again"
            )
    for name, data in {**metadata, manifest.FILE_NAME: dataset.to_json()}.items():
        storage.write(storage.join(workspace.output, name), data)
    if not workspace.files.remote:
        move_into_place(workspace)
    elif not workspace.in_place:
        workspace.mark(REPLACING)
        _copy_into_place(workspace)


def finish_cut_off(workspace: Workspace) -> None:
    """Ends a replacement that was cut off after the old dataset began to go."""
    if workspace.files.remote:
        _copy_into_place(workspace)
    else:
        os.rename(workspace.output, workspace.target)
    workspace.clear()


def _copy_into_place(workspace: Workspace) -> None:
    """GCS cannot swap folders. Until the manifest is back, our readers take the staged dataset."""
    files, target, output = workspace.files, workspace.target, workspace.output

    def copy(name: str) -> None:
        files.copy(storage.join(output, name), storage.join(target, name))

    withdraw(target)
    last = [*reversed(manifest.TFDS_FILES), manifest.FILE_NAME]
    names = {entry.path for entry in files.walk(output, hidden=lambda name: False)} - set(last)
    list(concurrency.ordered_map(copy, names, files.parallel_requests))
    _remove_all_but(target, names)
    for name in last:
        copy(name)


def withdraw(folder: str) -> None:
    """Removes the files by which readers, ours and TFDS's, know that a dataset is there."""
    for name in (manifest.FILE_NAME, *reversed(manifest.TFDS_FILES)):
        storage.get_filesystem(folder).remove(storage.join(folder, name))


def _remove_all_but(folder: str, wanted: set[str]) -> dict[str, storage.Entry]:
    """Removes what a killed worker, other settings or an old dataset left. Returns what it saw."""
    files = storage.get_filesystem(folder)

    def remove(name: str) -> None:
        path = storage.join(folder, name)
        (files.remove_tree if name.endswith("/") and not files.remote else files.remove)(path)

    present = {entry.path: entry for entry in files.walk(folder, hidden=lambda name: False)}
    list(concurrency.ordered_map(remove, present.keys() - wanted, files.parallel_requests))
    return present


def move_into_place(workspace: Workspace) -> None:
    output, target = workspace.output, workspace.target
    if not workspace.files.has_files(target):
        os.rename(output, target)
        return
    # The old dataset is about to go, so the new one must first be safe from a power cut.
    _flush_to_disk(output)
    if not _exchange(output, target):
        workspace.files.remove_tree(workspace.path("replaced"))
        workspace.mark(REPLACING)
        os.rename(target, workspace.path("replaced"))
        os.rename(output, target)


def _flush_to_disk(folder: str) -> None:
    for parent, _, names in os.walk(folder):
        for name in (*names, "."):
            descriptor = os.open(os.path.join(parent, name), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _exchange(first: str, second: str) -> bool:
    """Swaps two folders in one step. False where the system cannot."""
    swap = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if swap is None:
        return False
    if swap(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(code, os.strerror(code), second)
