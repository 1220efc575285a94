"""Gives epath, through which TFDS opens its paths, a backend on our own storage."""

import contextlib
import fnmatch
import glob
import io
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import IO, Any

from etils.epath import backend, stat_utils

from shardwright import storage
from shardwright.storage import base, retention
from shardwright.util import concurrency


class BucketBackend(backend.Backend):
    """Every path is in a bucket, except that a copy or a rename may have one local end."""

    def __init__(self) -> None:
        # A bucket has no empty folders, but TFDS looks at those that it has just made.
        self._made: set[str] = set()

    def open(self, path: Any, mode: str) -> IO[Any]:
        path = storage.absolute(path)
        files = storage.get_filesystem(path)
        file: Any
        if "r" in mode:
            file = io.BufferedReader(base.Stream(files.open(path)), files.read_size)
        else:
            before = files.read(path) if "a" in mode and _is_file(path) else b""
            file = io.BufferedWriter(_Writer(path))
            file.write(before)
        return file if "b" in mode else io.TextIOWrapper(file, encoding="utf-8")

    def exists(self, path: Any) -> bool:
        return _is_file(storage.absolute(path)) or self.isdir(path)

    def isdir(self, path: Any) -> bool:
        path = storage.absolute(path)
        files = storage.get_filesystem(path)
        if not files.remote:
            return os.path.isdir(path)
        return path in self._made or files.has_files(path)

    def listdir(self, path: Any) -> list[str]:
        path = storage.absolute(path)
        names = storage.get_filesystem(path).names(path)
        if not names and path not in self._made:
            raise FileNotFoundError(f"{path}: there is no such folder")
        return names

    def glob(self, path: Any) -> list[str]:
        pattern = storage.absolute(path)
        if not glob.has_magic(pattern):
            return [pattern] if self.exists(pattern) else []
        above, name = posixpath.split(pattern)
        files = storage.get_filesystem(pattern)
        folders = self.glob(above) if glob.has_magic(above) else [above]
        listings = concurrency.ordered_map(files.names, folders, files.parallel_requests)
        return [
            storage.join(folder, found)
            for folder, names in zip(folders, listings, strict=True)
            for found in names
            if fnmatch.fnmatchcase(found, name)
        ]

    def walk(
        self,
        top: Any,
        *,
        top_down: bool = True,
        on_error: Callable[[OSError], object] | None = None,
    ) -> Iterator[tuple[Any, list[str], list[str]]]:
        top = storage.absolute(top)
        files = storage.get_filesystem(top)
        try:
            names = self.listdir(top)
        except FileNotFoundError as error:
            if on_error:
                on_error(error)
            return
        paths = (storage.join(top, name) for name in names)
        kinds = list(concurrency.ordered_map(self.isdir, paths, files.parallel_requests))
        folders = [name for name, is_folder in zip(names, kinds, strict=True) if is_folder]
        others = [name for name, is_folder in zip(names, kinds, strict=True) if not is_folder]
        if top_down:
            yield top, folders, others
        for name in folders:
            yield from self.walk(storage.join(top, name), top_down=top_down, on_error=on_error)
        if not top_down:
            yield top, folders, others

    def makedirs(self, path: Any, *, exist_ok: bool = False, mode: int | None = None) -> None:
        if not exist_ok and self.exists(path):
            raise FileExistsError(f"{path} exists already")
        self._made.add(storage.absolute(path))

    mkdir = makedirs

    def rmtree(self, path: Any) -> None:
        path = storage.absolute(path)
        files = storage.get_filesystem(path)
        if self.isdir(path):
            files.remove_tree(path)
            self._made -= {made for made in self._made.copy() if f"{made}/".startswith(f"{path}/")}
        else:
            self.remove(path)

    def remove(self, path: Any) -> None:
        path = storage.absolute(path)
        if not _is_file(path):
            raise FileNotFoundError(f"{path}: there is no such file")
        storage.get_filesystem(path).remove(path)

    def rename(self, path: Any, dst: Any) -> None:
        if self.exists(dst):
            raise FileExistsError(f"Cannot rename {path}, since {dst} exists already")
        self.replace(path, dst)

    def replace(self, path: Any, dst: Any) -> None:
        path, dst = storage.absolute(path), storage.absolute(dst)
        if path == dst:
            return
        files = storage.get_filesystem(path)
        if not self.isdir(path):
            storage.copy(path, dst)
        elif files.has_files(path):
            names = [name for name in base.list_all(files, path) if not name.endswith("/")]

            def copy(name: str) -> None:
                storage.copy(storage.join(path, name), storage.join(dst, name))

            list(concurrency.ordered_map(copy, names, files.parallel_requests))
        else:
            self._made.add(dst)
        with retention.Discarding(files):
            self.rmtree(path)

    def copy(self, path: Any, dst: Any, overwrite: bool) -> None:
        if not overwrite and self.exists(dst):
            raise FileExistsError(f"Cannot copy {path}, since {dst} exists already")
        storage.copy(storage.absolute(path), storage.absolute(dst))

    def stat(self, path: Any) -> stat_utils.StatResult:
        """Our storage knows the versions of objects, and not their times, so `mtime` is 0."""
        path = storage.absolute(path)
        try:
            size, is_folder = storage.get_filesystem(path).open(path).size, False
        except FileNotFoundError:
            if not self.isdir(path):
                raise
            size, is_folder = 0, True
        return stat_utils.StatResult(is_folder, size, mtime=0, owner=None, group=None, mode=None)


class _Writer(io.RawIOBase):
    """The object appears when the file is closed."""

    def __init__(self, path: str) -> None:
        self._upload = contextlib.ExitStack()
        self._write = self._upload.enter_context(storage.get_filesystem(path).create(path))
        self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        try:
            self._write(bytes(data))
        except BaseException as error:  # Closing must not publish a file that lacks a part.
            self._upload.__exit__(type(error), error, error.__traceback__)
            super().close()
            raise
        self._size += len(data)
        return len(data)

    def close(self) -> None:
        super().close()
        self._upload.close()


def _is_file(path: str) -> bool:
    files = storage.get_filesystem(path)
    if not files.remote:
        return os.path.isfile(path)
    if path.count("/") == 2:  # It is a whole bucket.
        return False
    try:
        files.version(path)
    except FileNotFoundError:
        return False
    return True
