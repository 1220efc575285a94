"""Records what a TFDS builder's dataset was built from: its code, and the files in its SOURCE.

Such a builder opens its inputs itself, so every file in SOURCE counts. If it parses by path, so
does every file that a path names, wherever it is.
"""

import itertools
import logging
import os
from collections.abc import Iterable, Sequence

from shardwright import formats, storage
from shardwright.engine.from_tfds.path_contract import (
    Path,
    SplitPaths,
    file_names_in,
    identity_of,
    is_comparable,
)
from shardwright.engine.from_tfds.request import TfdsRequest
from shardwright.errors import ShardwrightError
from shardwright.storage import Entry, checksums
from shardwright.storage.input_file import FileRange, InputFile, in_runs, locate, read_ahead
from shardwright.util import concurrency

_LOG = logging.getLogger(__name__)
_MIN_THREADS = 2
_RUN_BYTES, _RUN_FILES = 8 << 20, 256
_HIDDEN = ("__pycache__", ".git")


class SourceFiles:
    """Lists SOURCE at once, and reads it on other threads while the builder runs."""

    def __init__(self, request: TfdsRequest, paths: SplitPaths | None) -> None:
        # A sample is quicker to generate again, and compare, than its SOURCE is to read.
        is_sample = bool(request.settings.max_examples_per_split)
        self._root, self._is_closed = None if is_sample else request.manual_dir, False
        self._entries = _list(request) if self._root else None
        self._paths = None if is_sample else paths
        self._named: dict[str, list[Entry]] = {}
        self._unnamed = ""
        if self._paths:
            self._add_named_files(self._paths)
        self._digest = concurrency.in_background(self._read)

    def digest(self) -> str | None:
        """Returns None if there is no SOURCE, or if its content at the listing is not known."""
        return concurrency.interruptibly(self._digest.result)

    def identify(self, paths: Sequence[Path]) -> object | None:
        """Returns what changes whenever these paths may give other examples.

        That is their own files, and those in SOURCE that no path names, which any path may use.
        It is None if that is not known.
        """
        if not all(map(is_comparable, paths)):
            return None
        files = [self._named[name] for name in file_names_in(list(paths))]
        return [list(map(identity_of, paths)), files, self._unnamed]

    def close(self) -> None:
        self._is_closed = True

    def _add_named_files(self, paths: SplitPaths) -> None:
        names = list(dict.fromkeys(file_names_in(list(paths.values()))))
        found = concurrency.ordered_map(_files_at, names, _parallel_requests(names))
        self._named = dict(zip(names, found, strict=True))
        named = {entry.path: entry for its in self._named.values() for entry in its}
        in_source = {locate(self._root or "", entry.path): entry for entry in self._entries or ()}
        self._unnamed = checksums.digest([its for at, its in in_source.items() if at not in named])
        outside = sorted(named[path] for path in named.keys() - in_source.keys())
        self._entries = [*in_source.values(), *outside]

    def _read(self) -> str | None:
        if self._entries is None or not is_comparable(dict(self._paths or {})):
            return None
        requests = _parallel_requests([self._root or "", *self._named])
        files = [
            FileRange(e.path, e.size, None, e.crc32c, version=e.version) for e in self._entries
        ]
        is_remote = any(map(_is_in_bucket, [self._root or "", *self._named]))
        runs = in_runs(files, _RUN_BYTES, 1 if is_remote else _RUN_FILES)
        try:
            checked = concurrency.ordered_map(self._checksums, runs, requests)
            found = list(itertools.chain.from_iterable(checked))
        except (OSError, ShardwrightError) as error:  # The builder reports it, if it matters.
            _LOG.info("A rerun will have to generate the examples to compare them: %s", error)
            return None
        named = zip(self._entries, found, strict=True)
        described: list[object] = [(entry.path, entry.size, crc) for entry, crc in named]
        for split, paths in (self._paths or {}).items():
            # SOURCE may have been moved.
            names = (identity_of(path).replace(f"{self._root}/", "") for path in paths)
            described.append((split, sorted(names)))
        return checksums.digest(described)

    def _checksums(self, files: Sequence[FileRange]) -> list[int | None]:
        """Small local files are read together."""
        unknown = [file for file in files if file.crc32c is None and file.version is not None]
        opened = read_ahead(self._root or "", () if self._is_closed else unknown)
        found = dict(zip(unknown, map(InputFile.checksum, opened), strict=False))
        return [found.get(file, file.crc32c) for file in files]


def _is_in_bucket(name: str) -> bool:
    return storage.is_absolute(name) and not name.startswith("/")


def _parallel_requests(names: Iterable[str]) -> int:
    files = storage.get_filesystem(next(filter(_is_in_bucket, names), "/"))
    return max(_MIN_THREADS, files.parallel_requests)


def _files_at(name: str) -> list[Entry]:
    """Returns the file of this name, or those in the folder. Any other name has none."""
    if not (_is_in_bucket(name) or os.path.exists(name)):
        return []
    path = storage.absolute(name)
    files = storage.get_filesystem(path)
    if not os.path.isdir(path):
        try:
            file = files.open(path)
            return [Entry(path, file.size, version=file.version)]
        except (FileNotFoundError, PermissionError) as error:  # In a bucket it may be a folder.
            _LOG.info("%s is not a file that can be read: %s", path, error)
            if not (files.remote and files.has_files(path)):
                return []
    entries = files.walk(path, hidden=lambda part: part in _HIDDEN)
    return sorted(e._replace(path=storage.join(path, e.path)) for e in entries if e.path[-1] != "/")


def _list(request: TfdsRequest) -> list[Entry] | None:
    """Leaves out what builds write, since the datasets may lie inside SOURCE."""
    root, data_dir = request.manual_dir or "", request.data_dir
    files = storage.get_filesystem(root)
    homes = (request.builder.name, "downloads", *formats.NAMES)
    outputs = [data_dir, *(storage.join(data_dir, name) for name in homes)]
    if request.download_dir:
        outputs.append(storage.absolute(request.download_dir))
    inside = tuple(f"{path[len(root) + 1 :]}/" for path in outputs if path.startswith(f"{root}/"))
    try:
        if os.path.isfile(root):
            return [Entry("", os.path.getsize(root), version=files.version(root))]
        entries = files.walk(root, hidden=lambda name: name in _HIDDEN)
        return sorted(e for e in entries if not e.path.startswith(inside) and e.path[-1] != "/")
    except OSError as error:  # The builder reports it, if it needs that folder.
        _LOG.info("Cannot list %s: %s", root, error)
        return None
