"""Describes a dataset that stock TFDS built by a manifest, and indexes its shards on demand.

TFDS's files give the splits and their counts, so only the shards that are selected are scanned.
"""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwright import formats, storage
from shardwright.errors import BadInputError, BuildError, DatasetError
from shardwright.formats import Block, index, manifest, riegeli
from shardwright.formats.base import ReadAheadBuffer
from shardwright.formats.manifest import ExternalShard, Manifest, Shard
from shardwright.formats.tfds import features_json, stock
from shardwright.formats.tfrecord import discovery, framing
from shardwright.formats.tfrecord.columns import Columns, stored_keys
from shardwright.formats.tfrecord.inference import RecordScan
from shardwright.schema.field import Field
from shardwright.storage.base import Entry, list_all
from shardwright.storage.cache import Cache
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.util import concurrency
from shardwright.util.terminal import sample_names

_MAX_NAMED = 10
_SCANS = 8
_SAMPLED_SHARDS = 8
_DEFAULT_CACHE_SIZE = 4 << 30


@dataclasses.dataclass
class ShardIndex:
    """Makes the index that one of our shards would have, once.

    Attributes:
      where: the shard as it was listed, or None if it is missing.
      records: the count that TFDS's files give.
    """

    folder: str
    format: str
    where: FileRange | None
    records: int
    cache: Cache | None
    _content: bytes | None = None

    def get(self) -> bytes:
        """Raises BadInputError if the shard is damaged, or has another count."""
        if self.where is None:
            raise BadInputError("missing")
        if self._content is None:
            where = self.where
            cache = None if where.version is None else self.cache
            key = repr((self.folder, where.path, where.size, where.version, self.records))
            content = cache.get(key) if cache else None
            if content is None:
                content = self._scan(where)
                if cache:
                    cache.put(key, content)
            self._content = content
        return self._content

    def _scan(self, where: FileRange) -> bytes:
        if self.format == "tfrecord":
            found = discovery.scan_file(self.folder, where)
            if found.damage or found.compression != "none":
                raise BadInputError(found.damage or "it is compressed, which TFDS cannot read")
            bounds = np.frombuffer(found.bounds, np.int64)
            count, content = found.records, index.encode_columns([bounds[:-1], np.diff(bounds)])
        else:
            blocks = _array_record_blocks(self.folder, where)
            count, content = sum(block.examples for block in blocks), index.encode(blocks)
        if count != self.records:
            raise BadInputError(f"it has {count} records, not {self.records}")
        return content


@dataclasses.dataclass(frozen=True)
class StockShard(ExternalShard):
    _: dataclasses.KW_ONLY
    indexer: ShardIndex = dataclasses.field(repr=False, compare=False)

    def read_index(self, folder: str) -> bytes:
        try:
            return self.indexer.get()
        except BadInputError as error:
            raise DatasetError(f"{self.path(folder)}: {error}") from error
        except BuildError as error:
            replaced = f"{self.path(folder)} was replaced or removed; open it again"
            raise DatasetError(replaced) from error


class Described(NamedTuple):
    manifest: Manifest
    notes: list[str]


def is_stock(folder: str) -> bool:
    """Whether a folder that has no manifest holds a dataset that stock TFDS has finished."""
    info = manifest.tfds_info(folder)
    if not info or info.get("moduleName") == "shardwright" or info.get("fileFormat") == "avro":
        return False
    # Our own build of a TFDS builder has the same files, until its commit adds the manifest.
    state = storage.get_filesystem(folder).names(f"{folder}.unfinished/state")
    return ".unfinished/" not in folder and {"in-place", "replacing"}.isdisjoint(state)


def describe(folder: str, budget: int | None, cache: Cache | None = None) -> Described:
    """Reads no shard, unless features.json leaves features to be inferred.

    Args:
      budget: about how many bytes of records to infer those from, or None for all.
      cache: where to keep the indexes. By default those of a dataset that is in a bucket, or is
        read-only, go to the user's cache, and the others are not kept.
    """
    dataset, files = stock.describe(folder), storage.get_filesystem(folder)
    if cache is None and (files.remote or not may_be_writable(folder)):
        cache = default_cache()
    listed = list_all(files, folder)
    indexes = {
        name: ShardIndex(folder, dataset.format, _range(listed.get(name)), shard.records, cache)
        for name, shard in dataset.shards.items()
    }
    fields, notes = dataset.fields, []
    if dataset.unknown:
        fields += _inferred_fields(_shards(indexes, ()).values(), fields, budget)
        names = sample_names("/".join(path) or "the examples" for path in dataset.unknown)
        notes.append(f"The features of {names} are inferred, as TFDS does not define them.")
    splits: dict[str, list[Shard]] = {}
    for name, shard in _shards(indexes, fields).items():
        splits.setdefault(dataset.shards[name].split, []).append(shard)
    if not splits or not fields:
        raise DatasetError(f"{folder} is a TFDS dataset that holds no examples")
    compression = "none" if dataset.format == "tfrecord" else formats.BY_CHUNK
    settings = {"format": dataset.format, "compression": compression}
    by_split = {name: tuple(splits[name]) for name in sorted(splits)}
    return Described(Manifest(dataset.name, settings, fields, by_split), notes)


def change_since_adoption(folder: str, dataset: Manifest) -> str | None:
    """TFDS knows nothing of the manifest, so it may have added a split or changed a feature."""
    try:
        if not manifest.tfds_info(folder):
            return f"{manifest.TFDS_INFO} is missing"
        now = stock.describe(folder, dataset.fields)
    except DatasetError as error:
        return str(error)
    shards = {
        shard.name: (split, shard.examples)
        for split, its in dataset.splits.items()
        for shard in its
    }
    if now.shards != shards:
        return f"{manifest.TFDS_INFO} lists other shards or counts than the manifest"
    stored = {field.name: _text_as_bytes(field) for field in dataset.fields}
    changed = {
        field.name for field in now.fields if _text_as_bytes(field) != stored.get(field.name)
    }
    if not now.unknown:  # Otherwise the manifest also has inferred features.
        changed |= stored.keys() - {field.name for field in now.fields}
    if changed:
        return f"TFDS's files describe {sample_names(changed)} differently from the manifest"
    return None


def _text_as_bytes(field: Field) -> Field:
    """An adoption makes bytes of a text feature that is not UTF-8."""
    kind = "bytes" if field.kind == "text" else field.kind
    return field.replace(kind=kind, children=tuple(map(_text_as_bytes, field.children)))


def outdated(folder: str, change: str) -> str:
    return (
        f"{folder} has changed since it was adopted: {change}. Restore its files, or adopt it "
        "again with `shardwright adopt --overwrite`."
    )


def default_cache() -> Cache:
    return Cache(storage.cache_folder(), _DEFAULT_CACHE_SIZE)


def may_be_writable(folder: str) -> bool:
    """A job that writes in a folder also needs a workspace beside it."""
    if storage.get_filesystem(folder).remote:
        return True
    return all(os.access(each, os.W_OK) for each in (folder, os.path.dirname(folder)))


def index_all(shards: Iterable[Shard]) -> None:
    """Indexes those that stock TFDS wrote, and names the damaged ones in one error."""

    def problem(shard: StockShard) -> str | None:
        try:
            shard.read_index(shard.indexer.folder)
        except DatasetError as error:
            return str(error)
        return None

    wanted = {shard.name: shard for shard in shards if isinstance(shard, StockShard)}
    problems = list(filter(None, concurrency.ordered_map(problem, wanted.values(), _SCANS)))
    if problems:
        raise DatasetError("\n".join(problems[:_MAX_NAMED]))


def _range(entry: Entry | None) -> FileRange | None:
    return entry and FileRange(entry.path, entry.size, crc32c=entry.crc32c, version=entry.version)


def _shards(indexes: dict[str, ShardIndex], fields: Sequence[Field]) -> dict[str, StockShard]:
    shards = {}
    for name, indexer in indexes.items():
        where = indexer.where or FileRange(name, 0)
        shards[name] = StockShard(
            name,
            where.size,
            examples=indexer.records,
            where=where,
            ranges=[where],
            create_parser=functools.partial(formats.create, indexer.format, "none", fields),
            indexer=indexer,
        )
    return shards


def _array_record_blocks(folder: str, where: FileRange) -> list[Block]:
    """The library can read only a local file."""
    source, files = InputFile(folder, where), storage.get_filesystem(folder)
    file = source.random_access()
    if not files.remote:
        with open(source.path, "rb") as local:
            return riegeli.checked_blocks(local)
    with tempfile.TemporaryFile() as copy:
        for offset in range(0, file.size, files.read_size):
            copy.write(file.read(offset, files.read_size))
        copy.flush()
        return riegeli.checked_blocks(copy)


class _Sample(NamedTuple):
    """A shard in either format, as `RecordScan` takes a TFRecord file."""

    shard: StockShard

    @property
    def where(self) -> FileRange:
        return self.shard.where

    @property
    def records(self) -> int:
        return self.shard.examples

    def read_records(self, root: str) -> Iterator[tuple[int, bytes]]:
        return enumerate(self._framed(root))

    def _framed(self, root: str) -> Iterator[bytes]:
        is_framed = self.shard.indexer.format == "tfrecord"
        rows = index.decode(self.shard.read_index(root), 2 if is_framed else len(Block._fields))
        file = ReadAheadBuffer(self.shard.open(root), storage.get_filesystem(root).read_size)
        for offset, size in rows[:, :2].tolist():
            data = file[offset : offset + size]
            if is_framed:
                yield data
            else:
                yield from (b"".join(framing.frame(each)) for each in riegeli.records(data, offset))


def _inferred_fields(
    shards: Iterable[StockShard], described: Sequence[Field], budget: int | None
) -> tuple[Field, ...]:
    """Returns a field for each key of the records that the `described` fields lack."""
    samples = [_Sample(shard) for shard in shards if shard.indexer.where and shard.examples]
    if not samples:
        return ()
    if budget is not None:  # Each shard that is sampled must be indexed.
        samples = samples[:: -(-len(samples) // _SAMPLED_SHARDS)]
    keys = {key for column in Columns(described).all for key, _ in stored_keys(column)}
    folder = samples[0].shard.indexer.folder
    scan = RecordScan(folder, samples, budget, described=keys)
    if not scan.records:
        raise DatasetError(f"{folder}: {scan.first_error}")

    def with_classes(field: Field) -> Field:
        if field.children:
            return field.replace(children=(with_classes(field.element),))
        name = manifest.find_labels(folder, field.name) if field.kind == "int" else None
        if not name:
            return field
        return field.replace(kind="label", class_names=features_json.read_class_names(folder, name))

    return tuple(map(with_classes, scan.fields(strict=False)))
