"""Finds external TFRecord files under any name, and locates their records without an index."""

import array
import bisect
import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.formats.base import DamageError, ReadAheadBuffer
from shardwright.formats.file_sets import scan_files
from shardwright.formats.tfrecord import framing
from shardwright.storage import archives, compression
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.listing import FileTree
from shardwright.storage.placeholders import reject_placeholder_file
from shardwright.storage.scanning import Scan
from shardwright.util.terminal import sample_names

SNIFF_SIZE = 4096
_THREADS = 8
_READ_SIZE = 1 << 20
_LARGE_RECORD = 64 << 10  # Skipping a larger record costs less than reading through it.


class RecordFile(NamedTuple):
    where: FileRange  # The decompressed records.
    compression: str  # "none", "gzip" or "zlib".
    bounds: array.array  # The offset of each record, and of the end of the last one.
    damage: str | None  # The reason that it cannot be read past the last of `bounds`.

    @property
    def records(self) -> int:
        return len(self.bounds) - 1

    def runs(self, size: int) -> Iterator[tuple[int, int]]:
        """Yields the (start, stop) of runs of records, each of one record or up to `size` bytes."""
        start = 0
        while start < self.records:
            stop = max(start + 1, bisect.bisect_right(self.bounds, self.bounds[start] + size) - 1)
            yield start, stop
            start = stop

    def part(self, start: int, stop: int) -> FileRange:
        return self.where.part(self.bounds[start], self.bounds[stop] - self.bounds[start])

    def read_records(self, root: str) -> Iterator[tuple[int, bytes]]:
        """Yields the number of each record, and its bytes with their framing."""
        data = ReadAheadBuffer(InputFile(root, self.where).random_access(), _READ_SIZE)
        return ((n, data[self.bounds[n] : self.bounds[n + 1]]) for n in range(self.records))


class DiscoveredFiles(NamedTuple):
    files: list[RecordFile]
    splits: dict[str, str]  # The split of each file, by the file's name.
    rejected: list[tuple[str, str]]
    notes: list[str]


def choose(tree: FileTree) -> tuple[list[FileRange], list[FileRange]]:
    """Returns the TFRecord files, and the other files.

    A file whose name differs only in its numbers from that of a TFRecord file counts as one, so
    that a shard with a damaged start is reported and not skipped.
    """
    files, others = tree.choose(_has_tfrecord_name, compression_of, SNIFF_SIZE)
    patterns = {_pattern(file.name) for file in files}
    alike = [file for file in others if _pattern(file.name) in patterns]
    return [*files, *alike], [file for file in others if file not in alike]


def read(
    tree: FileTree, chosen: Sequence[FileRange], known_splits: Mapping[str, str] | None = None
) -> DiscoveredFiles:
    """Scans the chosen files. Unless their splits are known, their paths decide them."""
    found, rejected = scan_files(
        tree, chosen, lambda file, _: Scan(scan_file, (file,), (file,)), _THREADS, known_splits
    )
    scans = list(found)
    files, notes = [scan for _, _, scan in scans], list(tree.notes)
    rejected += [(file.where.name, file.damage) for file in files if file.damage]
    empty = [file.where.name for file in files if not file.records and not file.damage]
    if empty:
        notes.append(f"These files hold no records: {sample_names(empty)}.")
    notes += _notes_on_missing_shards([file.name for file in chosen])
    return DiscoveredFiles(files, {file.name: split for file, split, _ in scans}, rejected, notes)


def compression_of(head: bytes) -> str | None:
    """Returns the compression of a TFRecord file from its first bytes, or None if it is not one."""
    if framing.is_header(head):
        return "none"
    if framing.is_header(compression.inflate_head(head, framing.HEADER_SIZE)):
        return compression.sniff(head) or "zlib"
    return None


def scan_file(root: str, where: FileRange) -> RecordFile:
    """Locates the records of one file from their headers."""
    head = InputFile(root, where).head(SNIFF_SIZE)
    # A gzip file with no valid first record is empty or damaged, which the scan will show.
    codec = compression_of(head) or compression.sniff(head) if head else "none"
    if codec not in ("none", "gzip", "zlib"):
        reject_placeholder_file(head, "a TFRecord file")
        raise BadInputError(
            "it is not a TFRecord file: the length of its first record fails its checksum"
        )
    where = archives.decompressed(root, where, None if codec == "none" else "gzip")
    file, files = InputFile(root, where).random_access(), storage.get_filesystem(root)
    # In a bucket, a request for each header would cost more than reading everything.
    reads = (files.read_size, None) if files.remote else (_READ_SIZE, _LARGE_RECORD)
    data = ReadAheadBuffer(file, *reads)
    bounds, damage = array.array("q", [0]), None
    try:
        bounds.extend(framing.record_ends(data))
    except DamageError as error:
        damage = f"record {len(bounds) - 1}, at byte {bounds[-1]}: {error}"
    return RecordFile(where, codec, bounds, damage)


def _has_tfrecord_name(name: str) -> bool:
    return ".tfrec" in name.rpartition("/")[2].lower() and not name.endswith((".idx", ".index"))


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
