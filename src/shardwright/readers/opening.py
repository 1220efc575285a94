"""Opens a path, or a list of paths, as a view: finds what is stored there and selects from it."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from shardwright import storage
from shardwright.errors import DatasetError, UsageError
from shardwright.formats import manifest
from shardwright.formats.manifest import ExternalShard, Manifest, Shard
from shardwright.formats.serialized import ColumnDecoder
from shardwright.readers import split_expressions
from shardwright.readers.shard import ShardReader
from shardwright.readers.split_expressions import Split
from shardwright.readers.view import DatasetView, Selection, Span
from shardwright.schema.field import Field, paths, selected
from shardwright.storage import checksums
from shardwright.storage.cache import Cache

Path: TypeAlias = str | os.PathLike[str]

# The schema of external TFRecord files is inferred from about this many bytes of records.
_INFERENCE_BUDGET = 64 << 20


def open_view(
    path: Path | Sequence[Path],
    split: "Split | None" = None,
    *,
    decode: bool = False,
    features: Sequence[str] | None = None,
    cache: Cache | None = None,
) -> DatasetView:
    """Does the work of `shardwright.open`, which describes the arguments."""
    if isinstance(path, str | os.PathLike):
        return ResolvedPath(path, _INFERENCE_BUDGET, cache).view(split, features, decode=decode)
    parts = []
    for each in path:
        try:
            parts.append(open_view(each, split, features=features, cache=cache).selection)
        except UsageError as error:
            raise UsageError(f"{each}: {error}") from error
    if not parts:
        raise UsageError("The list of datasets to open is empty")
    joined = JoinedSelection(parts)
    return DatasetView(joined, range(len(joined)), decode)


class ResolvedPath:
    """Decides whether a path holds our dataset, TFDS's or external files, and opens its splits.

    External files are scanned once, when `manifest` is first used. The schema of TFRecords is
    inferred from about `budget` bytes of them, or from all if that is None.
    """

    def __init__(self, path: Path, budget: int | None = None, cache: Cache | None = None) -> None:
        self.path = manifest.locate(storage.absolute(path))
        self.stored = manifest.find(self.path)
        self._manifest: Manifest | None = None
        self._budget, self.cache = budget, cache
        self.is_external = self.stored is None
        self.notes: list[str] = []  # The scan adds what the user should know about the files.

    @functools.cached_property
    def is_stock(self) -> bool:
        """Whether it is a dataset that stock TFDS built, and that has not been adopted."""
        if not self.is_external:
            return False
        from shardwright.readers import stock  # Late: our own datasets do not need it.

        return stock.is_stock(self.path)

    @property
    def manifest(self) -> Manifest:
        if self._manifest is None:
            self._manifest = self._described()
        return self._manifest

    def _described(self) -> Manifest:
        if self.stored and not self.stored.is_adopted:
            return self.stored
        from shardwright.readers import external, stock

        if self.stored:
            change = stock.change_since_adoption(self.path, self.stored)
            if change:
                raise DatasetError(stock.outdated(self.path, change))
            return self.stored
        if self.is_stock:
            found, notes = stock.describe(self.path, self._budget, self.cache)
        else:
            found, notes = external.scan(self.path, self._budget)
        self.notes += notes
        return found

    def view(
        self,
        split: "Split | None" = None,
        features: Sequence[str] | None = None,
        *,
        decode: bool = False,
    ) -> DatasetView:
        if split is None:
            split = self.manifest.default_split
        if split is None:
            raise UsageError(f"Choose a split of {self.path}: {', '.join(self.manifest.splits)}")
        spans = list(_spans_of_split(self.manifest, split))
        fields = _chosen_fields(self.manifest.fields, features)
        if self.is_stock:
            from shardwright.readers import stock

            stock.index_all(span.shard for span in spans)
        selection = Selection(self.path, self.manifest, spans, fields, self.cache)
        return DatasetView(selection, range(len(selection)), decode)


def _spans_of_split(dataset: Manifest, split: Split) -> Iterator[Span]:
    lengths = {name: [shard.examples for shard in its] for name, its in dataset.splits.items()}
    for name, start, stop in split_expressions.resolve(split, lengths):
        first = 0  # The position in the split of the shard's first example.
        for shard in dataset.splits[name]:
            span = Span(shard, max(start - first, 0), min(stop - first, shard.examples))
            if span.start < span.stop:
                yield span
            first += shard.examples


def _chosen_fields(fields: tuple[Field, ...], names: Sequence[str] | None) -> tuple[Field, ...]:
    if names is None:
        return fields
    known = list(paths(fields))
    if isinstance(names, str) or not names or not set(names) <= set(known):
        raise UsageError(f"features must be a list of some of {known}; got {names!r}")
    return selected(fields, names)


class JoinedSelection(Selection):
    """The examples of each part in turn. A shard is read by the part that it belongs to."""

    def __init__(self, parts: Sequence[Selection]) -> None:
        # A part that is itself joined has no one layout, and no one folder.
        nested = (part._parts if isinstance(part, JoinedSelection) else [part] for part in parts)  # noqa: SLF001
        parts = list(itertools.chain.from_iterable(nested))
        first = parts[0]
        fields = first.fields
        for part in parts[1:]:
            fields = _common_fields(fields, part.fields, f"{first.folder} and {part.folder}")
        self._parts: Sequence[Selection] = parts
        self._is_uniform = all(_layout(part) == _layout(first) for part in parts)
        # A reader that takes whole files, such as TensorFlow's, needs them to be of one kind.
        mixed = {} if self._is_uniform else {"format": "mixed", "compression": "mixed"}
        chosen = {field.name: field for field in fields}
        joined = dataclasses.replace(
            first.manifest,
            settings={**first.manifest.settings, **mixed},
            fields=tuple(chosen.get(field.name, field) for field in first.manifest.fields),
        )
        # Two datasets may have equal shards, so a shard is known by its identity.
        spans = [(part, span) for part in parts for span in part.spans(0, len(part))]
        self._owners = {id(span.shard): part for part, span in spans}
        # Readers ask the folder how many requests to make, so a remote one stands for all.
        remote = (part.folder for part in parts if storage.get_filesystem(part.folder).remote)
        super().__init__(next(remote, first.folder), joined, [span for _, span in spans], fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedSelection, (self._parts,)

    def owner(self, shard: Shard) -> Selection:
        return self._owners[id(shard)]

    def reader(self, shard: Shard) -> ShardReader:
        return self.owner(shard).reader(shard)

    def column_decoder(self) -> ColumnDecoder | None:
        return super().column_decoder() if self._is_uniform else None

    def content_digest(self) -> str:
        return checksums.digest([part.content_digest() for part in self._parts])

    def close(self) -> None:
        for part in self._parts:
            part.close()


def _layout(part: Selection) -> object:
    """Returns a value that is equal for two parts if one decoder can read both."""
    stored = part.manifest
    if type(next(stored.shards, None)) is ExternalShard:
        return id(part)  # Unlike stock shards, such files each have a parser of their own.
    fields = [field.without_classes() for field in stored.fields]
    return stored.settings["format"], stored.settings["compression"], fields


def _common_fields(ours: Sequence[Field], theirs: Sequence[Field], both: str) -> tuple[Field, ...]:
    """One may have more classes, as a later version does, if the others keep their numbers.

    Images may have different sizes, as those of two robots' cameras do.
    """
    by_name = {field.name: field for field in theirs}
    if lone := by_name.keys() ^ {field.name for field in ours}:
        raise UsageError(f"{both} cannot be joined: only one has the feature {min(lone)!r}")

    def common(field: Field) -> Field:
        other = by_name[field.name]
        if field.kind == other.kind == "image" and field.shape != other.shape:
            field, other = _of_any_size(field), _of_any_size(other)
        # The children are compared by name, since TFDS does not keep their order.
        if _own_type(field) != _own_type(other):
            raise UsageError(f"{both} cannot be joined: their {field.name!r} has different types")
        fewer, more = sorted((field.class_names, other.class_names), key=len)
        if more[: len(fewer)] != fewer:
            raise UsageError(
                f"{both} cannot be joined: they number the classes of {field.name!r} differently. "
                "Build both with the same list of classes, such as --labels-file"
            )
        return field.replace(
            class_names=more, children=_common_fields(field.children, other.children, both)
        )

    return tuple(map(common, ours))


def _of_any_size(image: Field) -> Field:
    channels = (image.shape or (3,))[-1]
    is_usual = channels == 3 and not image.dtype
    return image.replace(shape=None if is_usual else (None, None, channels))


def _own_type(field: Field) -> Field:
    return field.replace(children=(), class_names=())
