"""Files, wherever they are. Every path is literal, never a glob."""

import os
import re

from shardwright.errors import UsageError
from shardwright.storage.base import Entry, OpenFile, Storage
from shardwright.storage.local import LocalStorage

__all__ = ["Entry", "OpenFile", "Storage", "absolute", "get_filesystem", "join", "read", "write"]

_LOCAL = LocalStorage()


def get_filesystem(path: str, patient: bool = True) -> Storage:
    """The storage that holds `path`. An impatient one gives up on a failing service in seconds."""
    if path.startswith("gs://"):
        from shardwright.storage.gcs import GcsStorage  # Late: Google's client is slow to import.

        return GcsStorage(patient)
    if re.match(r"\w+://", path):
        raise UsageError(f"{path}: a path must be local or start with gs://")
    return _LOCAL


def absolute(path: str | os.PathLike[str]) -> str:
    """A form of `path` that means the same in any working folder, with no trailing slash."""
    path = os.fspath(path)
    if path.startswith("gs:/") and not path.startswith("gs://"):
        path = "gs://" + path[4:]  # pathlib folds the two slashes into one.
    if get_filesystem(path).remote:
        return path.rstrip("/")
    return os.path.abspath(os.path.expanduser(path))


def join(folder: str, *names: str) -> str:
    return "/".join((folder.rstrip("/"), *names))


def read(path: str) -> bytes:
    return get_filesystem(path).read(path)


def write(path: str, data: bytes) -> None:
    with get_filesystem(path).create(path) as write_bytes:
        write_bytes(data)
