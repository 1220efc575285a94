"""Finds the Avro files that patterns name, and streams their blocks.

A shard of one of our datasets is checked against its manifest and its index.
"""

import contextlib
import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from shardwright import storage
from shardwright.errors import DatasetError, UsageError
from shardwright.formats import Block, DamageError, index, manifest
from shardwright.formats.avro import container
from shardwright.formats.avro.decoding import Encoded
from shardwright.formats.avro.native import Program
from shardwright.formats.base import ReadAheadBuffer
from shardwright.formats.serialized import Serialized
from shardwright.readers.opening import Path, ResolvedPath
from shardwright.storage import checksums
from shardwright.storage.local import LocalFile

if TYPE_CHECKING:
    import tensorflow as tf

_WILDCARD = re.compile(r"[*?\[]")

Patterns: TypeAlias = "Path | Iterable[Path] | tf.Tensor"
Shards = dict[str, manifest.Shard]


class AvroFile(NamedTuple):
    path: str
    shard: manifest.Shard | None  # It is set if a manifest beside the file lists it.


def find(file_pattern: Patterns) -> list[AvroFile]:
    """Returns the files in the order of their paths, as `tf.data.Dataset.list_files` does."""
    given: Any = file_pattern.numpy() if hasattr(file_pattern, "numpy") else file_pattern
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
# Arrow's allocator reuses its pages, so a larger read of a shard goes there.
_LOCAL_READ_SIZE = 120 << 10

# The fields of a `Block`. A file has very many, and a list is quicker to make than a named tuple.
_IndexRow = list[int]
_OFFSET, _SIZE, _RECORDS = map(Block._fields.index, ("offset", "size", "examples"))
_Block = TypeVar("_Block")


class Run(NamedTuple):
    """Consecutive blocks. `first` is the number of their first record in the file."""

    first: int
    blocks: Callable[[], list[Encoded]]
    located: Serialized | None = None  # Their records, if those have been checked and found.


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

    def runs(self, size: int, program: Program | None) -> Iterator[Run]:
        """Yields the blocks in order, in runs of about `size` decompressed bytes."""
        if self._shard and program and self.header.codec == "null":
            return self._located_runs(size, program)
        return self._decompressed_runs(size)

    def _decompressed_runs(self, size: int) -> Iterator[Run]:
        files = storage.get_filesystem(self._path)
        read_size = files.read_size if files.remote else _LOCAL_READ_SIZE
        stored: Iterable[tuple[Any, bytes]]
        if self._shard:  # Following the index is quicker than walking the file.
            spans = self._spans(lambda blocks: ([block] for block in blocks))
            stored = ((blocks[0], data) for blocks, data in spans)
        else:
            stored = container.blocks(self._file, self.header, read_size=read_size)
        blocks = self._decompressed(stored, 0)
        for run in _grouped(((each, len(each.data), each.records) for each in blocks), size):
            yield Run(run[0].first, run.copy)

    def _located_runs(self, size: int, program: Program) -> Iterator[Run]:
        """A run takes one read and one call. Its blocks are looked at only if it is damaged."""

        def grouped(blocks: list[_IndexRow]) -> Iterator[list[_IndexRow]]:
            measured = (
                (block, container.content_size(block[_SIZE], block[_RECORDS]), block[_RECORDS])
                for block in blocks
            )
            return _grouped(measured, size)

        def decompressed(blocks: list[_IndexRow], data: Any, first: int) -> list[Encoded]:
            origin = blocks[0][_OFFSET]
            stored = ((block, data[block[_OFFSET] - origin :][: block[_SIZE]]) for block in blocks)
            return list(self._decompressed(stored, first))

        first = 0
        for blocks, data in self._spans(grouped):
            records = program.split_blocks(data, np.array(blocks, np.int64))
            yield Run(first, functools.partial(decompressed, blocks, data, first), records)
            first += sum(block[_RECORDS] for block in blocks)

    def _spans(
        self, group: Callable[[list[_IndexRow]], Iterable[list[_IndexRow]]]
    ) -> Iterator[tuple[list[_IndexRow], Any]]:
        """Yields groups of a shard's blocks with their bytes, and then checks the whole file."""
        assert self._shard
        files = storage.get_filesystem(self._path)
        window = ReadAheadBuffer(self._file, files.read_size if files.remote else 0)
        with self._with_location():
            rows = index.decode(self._shard.read_index(self._folder), len(Block._fields))
            crc = checksums.crc32c(self._file.read(0, self.header.size))
            for blocks in group(rows.tolist()):
                start = blocks[0][_OFFSET]
                stop = blocks[-1][_OFFSET] + blocks[-1][_SIZE]
                if isinstance(self._file, LocalFile) and stop - start > _LOCAL_READ_SIZE:
                    buffer = memoryview(pa.allocate_buffer(stop - start)).cast("B")
                    data = buffer[: self._file.read_into(start, buffer)].toreadonly()
                else:
                    data = window.view(start, stop)
                crc = checksums.extend_crc32c(crc, data)
                yield blocks, data
        if checksums.as_hex(crc) != self._shard.crc32c:
            raise DatasetError(f"{self._path}: its header is damaged: the file fails its checksum")

    def _decompressed(self, stored: Iterable[tuple[Any, bytes]], first: int) -> Iterator[Encoded]:
        last = first  # With `first`, the records of the current block, as far as they are known.
        with self._with_location(lambda: _records(first, last)):
            for (_, _, count, crc), data in stored:
                last = first + max(count - 1, 0)
                if self._shard and checksums.crc32c(data) != crc:
                    raise DamageError("a block fails its checksum")
                count, encoded = container.decompress_block(data, self.header.codec)
                if count or encoded:
                    yield Encoded(first, count, encoded)
                first = last = first + count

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


def _grouped(blocks: Iterable[tuple[_Block, int, int]], size: int) -> Iterator[list[_Block]]:
    """Takes each block with its bytes and its records. The runs decide a shuffle's order."""
    run: list[_Block] = []
    held = earlier_records = 0
    for block, its_size, records in blocks:
        run.append(block)
        held += its_size
        if held >= size or earlier_records >= _MAX_RECORDS:
            yield run
            run, held, earlier_records = [], 0, 0
        else:
            earlier_records += records
    if run:
        yield run


def _records(first: int, last: int) -> str:
    return f", record {first}" if first == last else f", records {first} to {last}"
