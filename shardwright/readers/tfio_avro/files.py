"""Finds the Avro files that patterns name, and streams their blocks.

A shard of one of our datasets is checked against its manifest and its index.
"""

import contextlib
import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.errors import DatasetError, UsageError
from shardwright.formats import Block, DamageError, index, manifest
from shardwright.formats.avro import container
from shardwright.formats.avro.decoding import Encoded
from shardwright.formats.base import ReadAheadBuffer
from shardwright.readers.dataset import ResolvedPath
from shardwright.storage import checksums

_WILDCARD = re.compile(r"[*?\[]")

Shards = dict[str, manifest.Shard]


class AvroFile(NamedTuple):
    path: str
    shard: manifest.Shard | None  # It is set if a manifest beside the file lists it.


def find(file_pattern: Any) -> list[AvroFile]:
    """Returns the files in the order of their paths, as `tf.data.Dataset.list_files` does."""
    given = file_pattern.numpy() if hasattr(file_pattern, "numpy") else file_pattern
    single = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    patterns = [given] if single else list(given)
    if not patterns or not all(isinstance(each, str | bytes | os.PathLike) for each in patterns):
        raise UsageError(f"file_pattern must be a path, a glob or a list of them; got {given!r}")
    shards_in = functools.cache(_shards_in)
    found = []
    for pattern in patterns:
        for path in _paths(storage.absolute(os.fsdecode(pattern)), shards_in):
            folder, _, name = path.rpartition("/")
            found.append(AvroFile(path, shards_in(folder).get(name)))
    return sorted(found, key=lambda file: file.path)


def _paths(pattern: str, shards_in: Callable[[str], Shards]) -> list[str]:
    if _is_file(pattern):
        return [pattern]
    if _names(pattern):
        return _default_split(pattern)
    folder, _, last = pattern.rpartition("/")
    paths = [
        f"{parent}/{name}"
        for parent in _folders(folder)
        # The manifest's names are included, so that a missing shard is an error and not skipped.
        for name in _matching({*_names(parent), *shards_in(parent)}, last)
    ]
    if not paths:
        raise UsageError(f"No file matches {pattern}")
    return paths


def _folders(pattern: str) -> list[str]:
    is_bucket = storage.get_filesystem(pattern).remote and pattern.count("/") == 2
    if is_bucket or not _WILDCARD.search(pattern) or _names(pattern):
        return [pattern]
    folder, _, last = pattern.rpartition("/")
    return [f"{top}/{name}" for top in _folders(folder) for name in _matching(_names(top), last)]


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    glob = pattern.replace("[^", "[!")  # TensorFlow negates a set in this way.
    return [name for name in names if name == pattern or fnmatch.fnmatchcase(name, glob)]


def _names(folder: str) -> list[str]:
    try:
        return storage.get_filesystem(folder).names(folder or "/")
    except NotADirectoryError:
        return []


def _is_file(path: str) -> bool:
    files = storage.get_filesystem(path)
    if not files.remote:
        return os.path.isfile(path)
    if path.count("/") == 2:  # It is a bucket.
        return False
    try:
        files.open(path)
    except FileNotFoundError:
        return False
    return True


def _default_split(folder: str) -> list[str]:
    resolved = ResolvedPath(folder)
    if resolved.is_external:
        raise UsageError(
            f"{folder} is a folder, not a dataset; give a glob such as {folder}/*.avro"
        )
    dataset = resolved.manifest
    if dataset.settings["format"] != "avro":
        raise UsageError(f"{folder} is not an Avro dataset; use shardwright.open(...).to_tf()")
    if not dataset.default_split:
        raise UsageError(f"Choose one of {', '.join(dataset.splits)} with {folder}/*-SPLIT.avro-*")
    return [shard.path(resolved.path) for shard in dataset.splits[dataset.default_split]]


def _shards_in(folder: str) -> Shards:
    try:
        dataset = manifest.find(folder)
    except DatasetError:
        # Other tools also write a manifest.json. Ours has index files beside it.
        if any(name.endswith(".blocks") for name in _names(f"{folder}/index")):
            raise
        return {}
    return {shard.name: shard for shard in dataset.shards} if dataset else {}


# Records that take few bytes or none still take memory once they are decoded.
_MAX_RECORDS = 1 << 18
# Once TensorFlow has run a generator, malloc maps new pages for each block of 128 KB or more.
_LOCAL_READ_SIZE = 120 << 10


class BlockReader:
    def __init__(self, file: AvroFile) -> None:
        self._path, self._shard = file
        self._folder = file.path.rpartition("/")[0]
        with self._with_location():
            if file.shard:
                self._file = file.shard.open(self._folder)
            else:
                self._file = storage.get_filesystem(file.path).open(file.path)
            self.header = container.read_header(self._file)

    def runs(self, size: int) -> Iterator[list[Encoded]]:
        """Yields the blocks in order, in runs of about `size` decompressed bytes."""
        run: list[Encoded] = []
        held = 0
        for block in self._blocks():
            run.append(block)
            held += len(block.data)
            if held >= size or block.first - run[0].first >= _MAX_RECORDS:
                yield run
                run, held = [], 0
        if run:
            yield run

    def _blocks(self) -> Iterator[Encoded]:
        files = storage.get_filesystem(self._path)
        read_size = files.read_size if files.remote else _LOCAL_READ_SIZE
        stored: Iterable[tuple[Any, bytes]]
        if self._shard:
            with self._with_location():
                rows = index.decode(self._shard.read_index(self._folder), len(Block._fields))
            # Following the index is quicker than walking the file.
            window = ReadAheadBuffer(self._file, read_size if files.remote else 0)
            stored = ((row, window.view(row[0], row[0] + row[1])) for row in rows.tolist())
        else:
            stored = container.blocks(self._file, self.header, read_size=read_size)
        crc = checksums.crc32c(self._file.read(0, self.header.size)) if self._shard else 0
        first = last = 0  # The records of the current block, as far as they are known.
        with self._with_location(lambda: _records(first, last)):
            for (_, _, count, block_crc), data in stored:
                last = first + max(count - 1, 0)
                if self._shard:
                    if checksums.crc32c(data) != block_crc:
                        raise DamageError("a block fails its checksum")
                    crc = checksums.extend_crc32c(crc, data)
                count, encoded = container.decompress_block(data, self.header.codec)
                if count or encoded:
                    yield Encoded(first, count, encoded)
                first = last = first + count
        if self._shard and checksums.as_hex(crc) != self._shard.crc32c:
            raise DatasetError(f"{self._path}: its header is damaged: the file fails its checksum")

    @contextlib.contextmanager
    def _with_location(self, records: Callable[[], str] = str) -> Iterator[None]:
        try:
            yield
        except DamageError as error:
            raise DatasetError(f"{self._path}{records()}: {error}") from error
        except FileNotFoundError as error:
            raise DatasetError(f"{self._path} is missing") from error
        except IsADirectoryError as error:
            raise DatasetError(f"{self._path} is a folder, not an Avro file") from error


def _records(first: int, last: int) -> str:
    return f", record {first}" if first == last else f", records {first} to {last}"
