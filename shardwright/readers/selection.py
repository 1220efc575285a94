"""A run of examples across shards: which shard, and where in it, each position is."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardwright import manifest as manifests
from shardwright import storage
from shardwright.errors import DatasetError
from shardwright.formats import Format
from shardwright.manifest import Manifest, Shard
from shardwright.readers.shard import ShardReader
from shardwright.schema import Field

# Well under the usual limit of 1,024 descriptors, and macOS's 256.
_MOST_OPEN_FILES = 128


class Span(NamedTuple):
    shard: Shard
    start: int
    stop: int


class _ManifestWatch:
    """A shard of a dataset that replaced this one may have the same size, last bytes and index."""

    def __init__(self, folder: str, opened: Manifest) -> None:
        self._folder, self._opened = folder, opened
        self._version: object = None

    def require_same(self) -> None:
        try:
            file = storage.of(self._folder).open(storage.join(self._folder, manifests.FILE_NAME))
        except FileNotFoundError as error:
            raise self._replaced() from error
        version = getattr(file, "version", None)
        if version != self._version:
            stored = manifests.find(self._folder)
            if not stored or stored.splits != self._opened.splits:
                raise self._replaced()
            self._version = version

    def _replaced(self) -> DatasetError:
        return DatasetError(f"{self._folder} was replaced or removed; open it again")


class Selection:
    def __init__(
        self, folder: str, manifest: Manifest, spans: Sequence[Span], fields: tuple[Field, ...]
    ) -> None:
        self.folder = folder
        self.manifest = manifest
        self.fields = fields  # Those that are read.
        self._spans = spans
        self._starts = [0, *itertools.accumulate(span.stop - span.start for span in spans)]
        self._is_local = not storage.of(folder).remote  # A remote file holds no descriptor.
        self._made_format: Format | None = None
        self._watch = _ManifestWatch(folder, manifest)
        self._readers: dict[str, ShardReader] = {}
        self._open_names: collections.OrderedDict[str, None] = collections.OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.manifest, self._spans, self.fields)

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, position: int) -> tuple[ShardReader, int]:
        number = bisect.bisect_right(self._starts, position) - 1
        span = self._spans[number]
        return self.reader(span.shard), span.start + position - self._starts[number]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """The parts of shards that hold the positions from `start` to `stop`."""
        for span, first in zip(self._spans, self._starts, strict=False):
            shift = span.start - first
            part = Span(span.shard, max(span.start, start + shift), min(span.stop, stop + shift))
            if part.start < part.stop:
                yield part

    def reader(self, shard: Shard) -> ShardReader:
        # No lock, which a fork could copy while it is held: each step here is atomic.
        reader = self._readers.get(shard.name) or self._readers.setdefault(
            shard.name, self._make_reader(shard)
        )
        if self._is_local and shard.name not in self._open_names:
            self._open_names[shard.name] = None
            if len(self._open_names) > _MOST_OPEN_FILES:
                self._readers[self._open_names.popitem(last=False)[0]].close()
        return reader

    def content_digest(self) -> str:
        return self.manifest.content_digest

    @property
    def _format(self) -> Format:
        # Not a cached_property, whose lock a fork could copy while it is held.
        self._made_format = self._made_format or self.manifest.shard_format(self.fields)
        return self._made_format

    def _make_reader(self, shard: Shard) -> ShardReader:
        return ShardReader(self.folder, shard, self._format, self._watch.require_same)

    def close(self) -> None:
        self._open_names.clear()
        for reader in list(self._readers.values()):
            reader.close()
