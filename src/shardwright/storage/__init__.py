"""Reads and writes bytes on any file system, and lists the input files of a source.

Every path is literal, and never a glob. `base` defines the protocol that `local`, `gcs` and
`s3` implement. `listing` finds input files, also inside archives, and `input_file` reads them.
"""

import importlib
import os
import re

from shardwright.errors import UsageError
from shardwright.storage import checksums, retention
from shardwright.storage.base import Entry, OpenFile, Storage
from shardwright.storage.local import LocalStorage

__all__ = [
    "Entry",
    "OpenFile",
    "Storage",
    "absolute",
    "cache_folder",
    "copy",
    "get_filesystem",
    "is_absolute",
    "join",
    "read",
    "write",
]

# The module and class of each URL scheme. They load on first use, since cloud clients are slow to
# import.
_SCHEMES = {"gs": ("gcs", "GcsStorage"), "s3": ("s3", "S3Storage")}
_ROOTS = ("/", *(f"{scheme}:/" for scheme in _SCHEMES))
_URL = re.compile(r"(\w+)://")
_LOCAL = LocalStorage()


def get_filesystem(path: str, fail_fast: bool = False) -> Storage:
    """Returns the storage that holds `path`.

    With `fail_fast`, a request to a failing service is retried for seconds and not for minutes.
    """
    url = _URL.match(path)
    if not url:
        return _LOCAL
    if url[1] not in _SCHEMES:
        known = " or ".join(f"{scheme}://" for scheme in _SCHEMES)
        raise UsageError(f"{path}: a path must be local or start with {known}")
    module, name = _SCHEMES[url[1]]
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)(fail_fast)


def is_absolute(path: str) -> bool:
    """Returns whether `path` starts at the root of a file system, local or remote."""
    return path.startswith(_ROOTS)


def absolute(path: str | os.PathLike[str]) -> str:
    """Returns a form of `path` that has no trailing slash, and is valid in any working folder."""
    path = os.fspath(path)
    scheme, separator, rest = path.partition(":/")
    if separator and scheme in _SCHEMES:  # pathlib folds the two slashes of a URL into one.
        path = f"{scheme}://{rest.removeprefix('/')}"
    if get_filesystem(path).remote:
        return path.rstrip("/")
    return os.path.abspath(os.path.expanduser(path))


def cache_folder() -> str:
    """Returns the user's own folder for what only saves time."""
    return join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardwright")


def join(folder: str, *names: str) -> str:
    return "/".join((folder.rstrip("/"), *names))


def read(path: str) -> bytes:
    return get_filesystem(path).read(path)


def write(path: str, data: bytes) -> None:
    """Writes a file atomically. A bucket may refuse to replace an equal one."""
    files = get_filesystem(path)
    try:
        with files.create(path) as write_bytes:
            write_bytes(data)
    except PermissionError:
        if not retention.holds(files, path, len(data), checksums.crc32c(data)):
            raise


def discard(path: str) -> None:
    """Removes a file that is merely useless, unless its bucket refuses."""
    files = get_filesystem(path)
    with retention.Discarding(files):
        files.remove(path)


def discard_tree(folder: str) -> None:
    """Removes a folder that is merely useless, unless its bucket refuses."""
    files = get_filesystem(folder)
    with retention.Discarding(files):
        files.remove_tree(folder)


def copy(path: str, new_path: str) -> None:
    """Copies a file atomically, within one storage or from one to another."""
    files, new_files = get_filesystem(path), get_filesystem(new_path)
    if type(files) is type(new_files):
        files.copy(path, new_path)
        return
    file = files.open(path)
    with new_files.create(new_path) as write_bytes:
        for offset in range(0, file.size, files.read_size):
            write_bytes(file.read(offset, files.read_size))
