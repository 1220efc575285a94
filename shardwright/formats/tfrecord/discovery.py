"""Finds the TFRecord files of a source, whatever they are called, and their splits."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardwright import concurrency
from shardwright.errors import BadInputError
from shardwright.formats.tfrecord import files as framing
from shardwright.formats.tfrecord.files import RecordFile
from shardwright.storage.input_file import FileRange
from shardwright.storage.listing import FileTree, natural_order
from shardwright.terminal import sample_names

_THREADS = 8


class DiscoveredFiles(NamedTuple):
    files: list[RecordFile]
    splits: dict[str, str]  # By the file's name.
    rejected: list[tuple[str, str]]
    notes: list[str]


def choose(tree: FileTree) -> tuple[list[FileRange], list[FileRange]]:
    """The TFRecord files, and the others. One that is named like a TFRecord file beside it counts
    too, so that a shard whose start is damaged is named and not passed over."""
    files, others = tree.choose(
        framing.has_tfrecord_name, framing.compression_of, framing.SNIFF_SIZE
    )
    patterns = {_pattern(file.name) for file in files}
    alike = [file for file in others if _pattern(file.name) in patterns]
    return [*files, *alike], [file for file in others if file not in alike]


def read(
    tree: FileTree, chosen: Sequence[FileRange], known_splits: Mapping[str, str] | None = None
) -> DiscoveredFiles:
    def read_framing(file: FileRange) -> RecordFile | str:
        try:
            return framing.read_framing(tree.root, file)
        except BadInputError as error:
            return str(error)

    readable, rejected = tree.readable(chosen)
    splits, strays = (dict(known_splits), []) if known_splits else tree.splits(readable)
    readable = sorted(
        (f for f in readable if f.name in splits), key=lambda f: natural_order(f.name)
    )
    rejected += strays
    found = DiscoveredFiles([], splits, rejected, list(tree.notes))
    results = concurrency.ordered_map(read_framing, readable, _THREADS)
    for file, result in zip(readable, results, strict=True):
        if isinstance(result, str):
            rejected.append((file.name, result))
            continue
        if result.damage:
            rejected.append((file.name, result.damage))
        found.files.append(result)
    if empty := [file.where.name for file in found.files if not file.records and not file.damage]:
        found.notes.append(f"These files hold no records: {sample_names(empty)}.")
    found.notes.extend(_notes_on_missing_shards([file.name for file in chosen]))
    return found


def _pattern(name: str) -> str:
    return re.sub(r"[0-9]+", "0", name)


def _notes_on_missing_shards(names: Sequence[str]) -> list[str]:
    matches = (re.fullmatch(r"(.*-)[0-9]+(-of-([0-9]+).*)", name) for name in names)
    counts = collections.Counter((f"{m[1]}*{m[2]}", int(m[3])) for m in matches if m)
    return [
        f"Only {count} of the shards {pattern} are there."
        for (pattern, total), count in sorted(counts.items())
        if count < total
    ]
