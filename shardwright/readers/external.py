"""Reads files that were made elsewhere as a dataset, through the source that lists them."""

import bisect
import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from shardwright.errors import BadInputError, BuildError, DatasetError
from shardwright.formats.manifest import Manifest, Shard, tfds_info
from shardwright.readers.view import Selection, Span
from shardwright.schema.field import Example, Field
from shardwright.sources import external
from shardwright.sources.base import Item, input_files
from shardwright.storage import checksums
from shardwright.storage.input_file import describe

SAMPLE_BUDGET = 64 << 20


@dataclasses.dataclass(frozen=True)
class ExternalShard(Shard):
    """A file. It may have any name, and no checksum of it is known."""

    items: Sequence[Item] = dataclasses.field(repr=False, compare=False)

    def __post_init__(self) -> None:
        pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExternalManifest(Manifest):
    source: Any
    notes: Sequence[str]


def survey(path: str, budget: int | None = SAMPLE_BUDGET) -> ExternalManifest:
    """Walks the framing of every file, and infers the features."""
    try:
        source = external.source_of(path, budget)
        listing = source.list()
    except (BuildError, BadInputError) as error:
        raise DatasetError(str(error)) from error
    if listing.rejected:
        raise DatasetError(
            "\n".join(f"{describe(path, n)}: {why}" for n, why in listing.rejected[:10])
        )
    splits = collections.defaultdict(list)
    for (split, name), group in itertools.groupby(listing.items, lambda item: item[:2]):
        items = list(group)
        size, count = sum(i.files[0].size for i in items), sum(i.count for i in items)
        splits[split].append(ExternalShard(name, size, "", count, None, "", items))
    is_records = isinstance(source, external.RecordsSource)
    return ExternalManifest(
        name=name_of(path),
        settings={
            "format": "tfrecord" if is_records else "avro",
            "compression": getattr(listing.loader, "compression", None),
        },
        fields=tuple(listing.fields),
        splits={split: tuple(splits[split]) for split in sorted(splits)},
        skipped=(),
        converted={},
        plan_digest="",
        content_digest="",
        statistics={},
        source=listing.loader,
        notes=listing.notes,
    )


def name_of(path: str) -> str:
    """A dataset's name, from its file or from the folders above its version."""
    parts = path.split("/")
    if re.fullmatch(r"\d+\.\d+\.\d+", parts[-1]):
        return str(tfds_info(path).get("name") or "dataset")
    name = re.sub(r"[^a-z0-9]+", "_", parts[-1].partition(".")[0].lower()).strip("_")
    return name if name[:1].isalpha() else f"dataset_{name}".rstrip("_")


class ExternalSelection(Selection):
    def __init__(
        self, folder: str, manifest: Any, spans: Sequence[Span], fields: tuple[Field, ...]
    ) -> None:
        super().__init__(folder, manifest, spans, fields)
        self._source = manifest.source

    def content_digest(self) -> str:
        items = [item for span in self._spans for item in getattr(span.shard, "items", ())]
        files = (file for item in items for file in input_files(self.folder, item))
        return checksums.digest([file.fingerprint() for file in files])

    def _make_reader(self, shard: Any) -> Any:
        return _ForeignReader(
            self.folder, self._source, shard, [field.name for field in self.fields]
        )


class _ForeignReader:
    """Does what a ShardReader does."""

    def __init__(self, root: str, source: Any, shard: ExternalShard, names: Sequence[str]) -> None:
        self._source, self._items, self._names = source, shard.items, names
        self._starts = [0, *itertools.accumulate(item.count for item in shard.items)]
        self.path = describe(root, shard.name)
        self._root = root

    def close(self) -> None:
        """It keeps no file open."""

    def open_file(self) -> Any:
        return input_files(self._root, self._items[0])[0].random_access()

    def read(self, position: int) -> Example:
        return next(self.read_range(position, position + 1))

    def read_range(self, start: int, stop: int) -> Iterator[Example]:
        try:
            for item in self._parts(start, stop):
                for example in self._source.load(item, input_files(self._root, item)):
                    if isinstance(example, BadInputError):
                        raise example
                    yield {name: example[name] for name in self._names}
        except (BadInputError, BuildError) as error:
            raise DatasetError(f"{self.path}, {error}") from error

    def read_bytes(self, start: int, stop: int) -> Iterator[float]:
        for item in self._parts(start, stop):
            input_files(self._root, item)[0].read()
            yield item.count

    def _parts(self, start: int, stop: int) -> Iterator[Item]:
        for number in range(bisect.bisect_right(self._starts, start) - 1, len(self._items)):
            first, end = self._starts[number : number + 2]
            if first >= stop:
                return
            yield self._items[number]._replace(
                span=(max(start, first) - first, min(stop, end) - first)
            )
