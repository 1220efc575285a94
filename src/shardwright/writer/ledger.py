"""The ledger, which records what went into each shard, for a later update. No reader opens it.

It is a zip file with a header and a numbered part for each task, in the order of the shards. An
update that finds it missing, damaged or another dataset's does not use it.
"""

import collections
import dataclasses
import gzip
import io
import itertools
import json
import logging
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from shardwright import storage
from shardwright.errors import DatasetError
from shardwright.formats.manifest import Manifest
from shardwright.sources.base import Item
from shardwright.storage import checksums, retention
from shardwright.storage.base import Stream
from shardwright.util import concurrency
from shardwright.writer.workspace import Workspace

# It is hidden, so that no tool that lists a folder takes it for data.
FILE_NAME = ".ledger"

_LOG = logging.getLogger(__name__)
_VERSION = 2
_BYTES_PER_EXAMPLE = 64  # A generous guess, which bounds the memory of parts that are read ahead.
_BATCH_ENTRIES = 1024
_HEADER = "header.json"
# In a header, this starts a list of code that holds hexadecimal text, and not hashes.
_SOURCE_TEXT = re.compile(rb'"code": \["[0-9a-f]')
_DAMAGE = (zipfile.BadZipFile, KeyError, ValueError, TypeError, RuntimeError, EOFError)


class InputName(NamedTuple):
    """Names the unit of change, which is an item, or else all blocks of one file."""

    scope: str  # The item's split, or "" for a file of blocks.
    key: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Origin:
    """What a build records of how its inputs became examples. What is not known is None.

    Attributes:
      code: the hashes of the user's code, and of the values that it uses.
      source: for a source, its `Listing.settings`.
      classes: for a source, the class names that it listed, by feature.
      reading: for a source, what its `InferredLoader` inferred.
      revision: for a source, its `Processing.revision`, unless that is 0.
      keeps_state: for a source, whether its code may carry something from one item to the next.
      source_files: for a TFDS builder, the fingerprint of the files in its SOURCE.
      not_utf8: for keyed examples, the keys of the text features that hold other bytes.
      pins: for a source, the split of each input that is not where its hash would put it.
    """

    code: Sequence[str] | None = None
    source: Mapping[str, Any] | None = None
    classes: dict[str, list[list[str]]] | None = None
    reading: Any = None
    revision: int | None = None
    keeps_state: bool | None = None
    source_files: str | None = None
    not_utf8: Sequence[str] | None = None
    pins: Mapping[str, str] | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Origin":
        """Replaces any text of the builder's files with its hash."""
        known = {field.name: stored.get(field.name) for field in dataclasses.fields(cls)}
        if _has_source_text(stored):
            known["code"] = sorted(checksums.sha256(bytes.fromhex(t)) for t in stored["code"])
        return cls(**known)


class Entry(NamedTuple):
    """Says where the next `examples` examples of a shard came from.

    Attributes:
      digest: the fingerprint of the item and of its files' content, without its span.
      planned: the item's `count`.
      skipped: the reason for each of its examples that was skipped.
      converted: the cause of each conversion of its media.
      source: if any example was skipped, the item's own key, by which the manifest lists it.
    """

    scope: str
    key: str
    digest: str
    planned: int
    examples: int
    skipped: Sequence[str] = ()
    converted: Sequence[str] = ()
    source: str = ""

    @property
    def name(self) -> InputName:
        return InputName(self.scope, self.key)


class Part(NamedTuple):
    """The record of one shard of a source. A part with no examples has no shard."""

    entries: Sequence[Entry]
    statistics: Mapping[str, Any]

    @property
    def examples(self) -> int:
        return sum(entry.examples for entry in self.entries)

    def conversions(self) -> dict[str, int]:
        return dict(collections.Counter(how for entry in self.entries for how in entry.converted))

    def to_bytes(self) -> bytes:
        return Entries(self.entries).to_part(self.statistics)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Part":
        *batches, statistics = gzip.decompress(data).splitlines()
        # Most lists are empty, and one tuple can stand for all of those.
        entries = [
            Entry(scope, key, digest, planned, examples, skipped or (), converted or (), source)
            for batch in map(json.loads, batches)
            for scope, key, digest, planned, examples, skipped, converted, source in batch
        ]
        return cls(entries, json.loads(statistics))


class Entries:
    """Collects entries in compressed batches, since a shard of tiny files has very many."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._batches: list[bytes] = []
        self._pending: list[Entry] = []
        self.extend(entries)

    def __iter__(self) -> Iterator[Entry]:
        if self._batches:
            yield from Part.from_bytes(b"".join([*self._batches, _gzipped_line({})])).entries
        yield from self._pending

    def extend(self, entries: Iterable[Entry]) -> None:
        entries = iter(entries)
        while True:
            self._pending += itertools.islice(entries, _BATCH_ENTRIES - len(self._pending))
            if len(self._pending) < _BATCH_ENTRIES:
                return
            self._batches.append(_gzipped_line(self._pending))
            self._pending = []

    def to_part(self, statistics: Mapping[str, Any]) -> bytes:
        return b"".join([*self._batches, _gzipped_line(self._pending), _gzipped_line(statistics)])


def name_of(item: Item) -> InputName:
    return InputName("" if item.span else item.split, item.key)


def digest_of(item: Item, file_checksums: Sequence[int]) -> str:
    """Leaves out where the bytes lie, so a member of an archive may move within it."""
    files = [(file.name, file.size) for file in item.files]
    meta = "" if item.meta is None and not item.hint else json.dumps([item.meta, item.hint])
    described = ascii((item.split, item.group, files, meta, file_checksums))
    return xxhash.xxh3_64_hexdigest(described.encode())


def stage(workspace: Workspace, task: str, part: bytes, fingerprints: bytes) -> None:
    """Stores what the commit needs of a task besides its receipt."""
    storage.write(workspace.path("ledger", task), part)
    storage.write(workspace.path("fingerprints", task), fingerprints)


def read_staged(
    workspace: Workspace, tasks: Iterable[str], examples: int, has_fingerprints: bool
) -> Iterator[tuple[bytes, bytes]]:
    """Yields the arguments that `stage` got for each task, which has about this many `examples`."""

    def read(task: str) -> tuple[bytes, bytes]:
        part = storage.read(workspace.path("ledger", task))
        return part, storage.read(workspace.path("fingerprints", task)) if has_fingerprints else b""

    requests = workspace.files.parallel_requests
    return concurrency.prefetched(read, tasks, requests, lambda _: examples * _BYTES_PER_EXAMPLE)


def write(
    folder: str, dataset: Manifest, origin: Origin, parts: Iterable[tuple[bytes, bytes]]
) -> None:
    """Streams each part, with its examples' fingerprints."""
    with retention.create(storage.get_filesystem(folder), storage.join(folder, FILE_NAME)) as out:
        count = 0
        with zipfile.ZipFile(_Unseekable(out.write), "w") as archive:
            for part, fingerprints in parts:
                archive.writestr(zipfile.ZipInfo(f"{count}"), part)
                archive.writestr(zipfile.ZipInfo(f"{count}.fingerprints"), fingerprints)
                count += 1
            header = {"dataset": identity(dataset), "parts": count, "recipe": origin.to_dict()}
            archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, sort_keys=True))


def identity(dataset: Manifest) -> str:
    """Returns a fingerprint of the stored examples."""
    shards = [(file.name, file.size, file.crc32c) for file in dataset.shards]
    return checksums.digest([_VERSION, dataset.content_digest, shards])


@dataclasses.dataclass(frozen=True)
class Ledger:
    """A stored ledger."""

    path: str
    origin: Origin
    count: int
    _archive: zipfile.ZipFile

    @classmethod
    def find(cls, folder: str, dataset: Manifest) -> "Ledger | None":
        path = storage.join(folder, FILE_NAME)
        try:
            archive = _open(path)
            header = json.loads(archive.read(_HEADER))
            if header["dataset"] == identity(dataset) and not archive.testzip():
                return cls(path, Origin.from_dict(header["recipe"]), header["parts"], archive)
        except FileNotFoundError:
            _LOG.info("%s has no ledger", folder)
        except _DAMAGE as error:
            _LOG.warning("%s is damaged (%r), so it is not used", path, error)
        return None

    def part(self, number: int) -> bytes:
        return self._read(f"{number}")

    def part_size(self, number: int) -> int:
        return self._archive.getinfo(f"{number}").file_size

    def fingerprints(self, number: int) -> bytes:
        """They are empty in a dataset that is too large for the search for duplicates."""
        return self._read(f"{number}.fingerprints")

    def _read(self, name: str) -> bytes:
        try:
            return self._archive.read(name)
        except (zipfile.BadZipFile, KeyError) as error:
            raise DatasetError(f"{self.path} is damaged ({error})") from error


def read_origin(folder: str, dataset: Manifest) -> Origin:
    stored = Ledger.find(folder, dataset)
    return stored.origin if stored else Origin()


def holds_source_text(folder: str) -> bool:
    """Whether the ledger holds the text of its builder's files, as the second release's did."""
    path = storage.join(folder, FILE_NAME)
    try:
        return _has_source_text(json.loads(_open(path).read(_HEADER))["recipe"])
    except (FileNotFoundError, NotADirectoryError):
        return False
    except _DAMAGE:  # The header is not compressed, so a damaged file can still show the text.
        return bool(_SOURCE_TEXT.search(storage.read(path)))


def rewrite_origin(folder: str, origin: Origin | None = None) -> None:
    """Replaces the ledger's origin or, by default, only any source text in it.

    A damaged ledger is of no use, so it is removed.
    """
    path, files = storage.join(folder, FILE_NAME), storage.get_filesystem(folder)
    try:
        old = _open(path)
        header = json.loads(old.read(_HEADER))
        header["recipe"] = (origin or Origin.from_dict(header["recipe"])).to_dict()
        with files.create(path) as write, zipfile.ZipFile(_Unseekable(write), "w") as new:
            for name in old.namelist():
                data = json.dumps(header, sort_keys=True) if name == _HEADER else old.read(name)
                new.writestr(zipfile.ZipInfo(name), data)
    except _DAMAGE as error:
        _LOG.warning("%s is damaged (%r), so it is removed", path, error)
        files.remove(path)


def _has_source_text(recorded: Mapping[str, Any]) -> bool:
    """A hash starts with its kind and a colon."""
    return any(":" not in each for each in recorded.get("code") or ())


def _open(path: str) -> zipfile.ZipFile:
    file = storage.get_filesystem(path).open(path)
    return zipfile.ZipFile(io.BufferedReader(Stream(file), 1 << 20))


def _gzipped_line(value: Any) -> bytes:
    line = json.dumps(value, separators=(",", ":"), check_circular=False).encode() + b"\n"
    return zlib.compress(line, 1, wbits=31)  # Unlike gzip's own, this header holds no time.


class _Unseekable(io.RawIOBase):
    def __init__(self, write_bytes: Callable[[bytes], object]) -> None:
        self._write = write_bytes

    def write(self, data: Any) -> int:
        self._write(bytes(data))
        return len(data)
