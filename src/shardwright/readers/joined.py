"""Joins the selections of several datasets that have the same features."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import UsageError
from shardwright.formats.manifest import ExternalShard, Shard
from shardwright.formats.serialized import ColumnDecoder
from shardwright.readers.shard import ShardReader
from shardwright.readers.view import Selection
from shardwright.schema.field import Field
from shardwright.storage import checksums


class JoinedSelection(Selection):
    """The examples of each part in turn. A shard is read by the part that it belongs to."""

    def __init__(self, parts: Sequence[Selection]) -> None:
        first = parts[0]
        fields = first.fields
        for part in parts[1:]:
            fields = _common(fields, part.fields, f"{first.folder} and {part.folder}")
        self._parts = parts
        self._is_uniform = all(_layout(part) == _layout(first) for part in parts)
        # A reader that takes whole files, such as TensorFlow's, needs them to be of one kind.
        mixed = {} if self._is_uniform else {"format": "mixed", "compression": "mixed"}
        chosen = {field.name: field for field in fields}
        manifest = dataclasses.replace(
            first.manifest,
            settings={**first.manifest.settings, **mixed},
            fields=tuple(chosen.get(field.name, field) for field in first.manifest.fields),
        )
        # Two datasets may have equal shards, so a shard is known by its identity.
        spans = [(part, span) for part in parts for span in part.spans(0, len(part))]
        self._owners = {id(span.shard): part for part, span in spans}
        # Readers ask the folder how many requests to make, so a remote one stands for all.
        remote = (part.folder for part in parts if storage.get_filesystem(part.folder).remote)
        super().__init__(next(remote, first.folder), manifest, [span for _, span in spans], fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return JoinedSelection, (self._parts,)

    def reader(self, shard: Shard) -> ShardReader:
        return self._owners[id(shard)].reader(shard)

    def column_decoder(self) -> ColumnDecoder | None:
        return super().column_decoder() if self._is_uniform else None

    def content_digest(self) -> str:
        return checksums.digest([part.content_digest() for part in self._parts])

    def close(self) -> None:
        for part in self._parts:
            part.close()


def _layout(part: Selection) -> Any:
    """External files each have a parser of their own."""
    manifest = part.manifest
    if isinstance(next(manifest.shards, None), ExternalShard):
        return id(part)
    fields = [field.without_classes() for field in manifest.fields]
    return manifest.settings["format"], manifest.settings["compression"], fields


def _common(ours: Sequence[Field], theirs: Sequence[Field], both: str) -> tuple[Field, ...]:
    """One may have more classes, as a later version does, if the others keep their numbers."""
    by_name = {field.name: field for field in theirs}
    if lone := by_name.keys() ^ {field.name for field in ours}:
        raise UsageError(f"{both} cannot be joined: only one has the feature {min(lone)!r}")

    def common(field: Field) -> Field:
        other = by_name[field.name]
        if field.without_classes() != other.without_classes():
            raise UsageError(f"{both} cannot be joined: their {field.name!r} has different types")
        fewer, more = sorted((field.class_names, other.class_names), key=len)
        if more[: len(fewer)] != fewer:
            raise UsageError(
                f"{both} cannot be joined: they number the classes of {field.name!r} differently. "
                "Build both with the same list of classes, such as --labels-file"
            )
        return field.replace(
            class_names=more, children=_common(field.children, other.children, both)
        )

    return tuple(map(common, ours))
