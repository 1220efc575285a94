"""Sends the `gs://` paths of TFDS and of builders through our own client during a build.

They would go to TensorFlow's client, which has credentials, proxies and retries of its own, and
cannot use an emulator. Outside a build, the user's epath and TensorFlow behave as they always do.
"""

import contextlib
import functools
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import IO, Any

from etils.epath import gpath

from shardwright.formats.tfds.epath_backend import BucketBackend

_BACKEND = BucketBackend()
_FILE_IO = "tensorflow.python.lib.io.file_io"  # All of `tf.io.gfile` is built on this module.
_builds: list[None] = []  # It has an entry for each build in progress, on any thread.


@contextlib.contextmanager
def through_our_client() -> Iterator[None]:
    """It is also a decorator."""
    always_use_our_client()
    try:
        yield
    finally:
        _builds.pop()


def always_use_our_client() -> None:
    """Is for a process that only builds."""
    _install()
    _builds.append(None)


def _is_ours(path: Any) -> bool:
    is_path = isinstance(path, str | bytes | os.PathLike)
    return bool(_builds) and is_path and os.fsdecode(path).startswith("gs://")


@functools.cache
def _install() -> None:
    paths: Any = gpath
    stock = paths._GPath._backend.fget  # noqa: SLF001
    paths._GPath._backend = property(lambda path: _BACKEND if _is_ours(path) else stock(path))  # noqa: SLF001
    paths._GCS_BACKENDS |= {_BACKEND}  # noqa: SLF001  It then also serves a copy from a local path.
    if _FILE_IO in sys.modules:
        _redirect(sys.modules[_FILE_IO])
    else:
        sys.meta_path.insert(0, _RedirectOnImport())


def _redirect(file_io: Any) -> None:
    file_io._pywrap_file_io = _FileCalls(file_io._pywrap_file_io, file_io.errors)  # noqa: SLF001


class _RedirectOnImport:
    """TensorFlow takes seconds to import, and many builds never need it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == _FILE_IO and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_redirect(module: types.ModuleType) -> None:
            execute(module)
            _redirect(module)

        spec.loader.exec_module = execute_and_redirect
        return spec


class _FileCalls:
    """Stands in for TensorFlow's C++ file functions, and passes other paths on to them."""

    def __init__(self, stock: Any, errors: Any) -> None:
        self._stock, self._errors = stock, errors

    def __getattr__(self, name: str) -> Any:
        stock = getattr(self._stock, name)
        return functools.partial(self._call, _CALLS[name], stock) if name in _CALLS else stock

    def _call(self, ours: Callable[..., Any], stock: Callable[..., Any], *arguments: Any) -> Any:
        if not any(map(_is_ours, arguments)):
            return stock(*arguments)
        try:
            return ours(*(os.fsdecode(a) if isinstance(a, bytes) else a for a in arguments))
        except FileNotFoundError as error:
            raise self._errors.NotFoundError(None, None, str(error)) from error
        except FileExistsError as error:
            raise self._errors.AlreadyExistsError(None, None, str(error)) from error


class _Reader:
    def __init__(self, path: str, buffer_size: int) -> None:
        self._file: IO[bytes] = _BACKEND.open(path, "rb")
        self.read, self.seek, self.tell = self._file.read, self._file.seek, self._file.tell

    def readline(self) -> bytes:
        return self._file.readline().replace(b"\r", b"")  # TensorFlow drops every one.


class _Writer:
    def __init__(self, path: str, mode: str) -> None:
        file: IO[bytes] = _BACKEND.open(path, "ab" if "a" in mode else "wb")
        self.append, self.tell = file.write, file.tell
        self.flush, self.close = file.flush, file.close


def _require(path: str) -> None:
    if not _BACKEND.exists(path):
        raise FileNotFoundError(f"{path}: there is no such object or folder")


def _rename(path: str, new_path: str, overwrite: bool) -> None:
    (_BACKEND.replace if overwrite else _BACKEND.rename)(path, new_path)


def _stat(path: str) -> types.SimpleNamespace:
    found = _BACKEND.stat(path)
    return types.SimpleNamespace(length=found.length, is_directory=found.is_directory, mtime_nsec=0)


_CALLS: dict[str, Callable[..., Any]] = {
    "BufferedInputStream": _Reader,
    "CopyFile": _BACKEND.copy,
    "CreateDir": functools.partial(_BACKEND.makedirs, exist_ok=True),
    "DeleteFile": _BACKEND.remove,
    "DeleteRecursively": _BACKEND.rmtree,
    "FileExists": _require,
    "GetChildren": _BACKEND.listdir,
    "GetMatchingFiles": _BACKEND.glob,
    "IsDirectory": _BACKEND.isdir,
    "RecursivelyCreateDir": functools.partial(_BACKEND.makedirs, exist_ok=True),
    "RenameFile": _rename,
    "Stat": _stat,
    "WritableFile": _Writer,
}
