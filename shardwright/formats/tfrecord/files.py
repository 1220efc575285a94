"""Finds the records of a TFRecord file that has no index, without reading their payload."""

import array
import bisect
from collections.abc import Iterator
from typing import NamedTuple

from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.formats import DamageError
from shardwright.formats.tfrecord import shard
from shardwright.storage import archives
from shardwright.storage import compression as packing
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

SNIFF_SIZE = 4096
_WINDOW = 1 << 20
_LARGE_RECORD = 64 << 10  # Past this, skipping a record costs less than reading through it.


class RecordFile(NamedTuple):
    where: FileRange  # Of the records, once unpacked.
    compression: str  # "none", "gzip" or "zlib".
    bounds: array.array  # Where each record starts, and the last one ends.
    damage: str | None  # Why it cannot be read past the last of `bounds`.

    @property
    def records(self) -> int:
        return len(self.bounds) - 1

    def runs(self, size: int) -> Iterator[tuple[int, int]]:
        """The (start, stop) of runs of records, each of `size` bytes at most or of one record."""
        start = 0
        while start < self.records:
            stop = max(start + 1, bisect.bisect_right(self.bounds, self.bounds[start] + size) - 1)
            yield start, stop
            start = stop

    def part(self, start: int, stop: int) -> FileRange:
        return self.where.part(self.bounds[start], self.bounds[stop] - self.bounds[start])


def has_tfrecord_name(name: str) -> bool:
    return ".tfrec" in name.rpartition("/")[2].lower() and not name.endswith((".idx", ".index"))


def compression_of(head: bytes) -> str | None:
    """How a file that starts so holds TFRecords; None if it does not."""
    if _starts_with_a_record(head):
        return "none"
    if _starts_with_a_record(packing.unpacked_head(head, shard.HEADER_SIZE)):
        return "gzip" if head.startswith(packing.GZIP_SIGNATURE) else "zlib"
    return None


def read_framing(root: str, where: FileRange) -> RecordFile:
    head = InputFile(root, where).head(SNIFF_SIZE)
    compression = compression_of(head)
    if not compression and head and not head.startswith(packing.GZIP_SIGNATURE):
        reject_placeholder_file(head, "a TFRecord file")
        raise BadInputError(
            "not a TFRecord file: the length of its first record fails its checksum"
        )
    if head and compression != "none":
        where = archives.inflated(root, where)
    bounds = array.array("q", [0])
    try:
        bounds.extend(_ends(InputFile(root, where).random_access()))
    except DamageError as error:
        damage = f"record {len(bounds) - 1}, at byte {bounds[-1]}: {error}"
        return RecordFile(where, compression or "gzip", bounds, damage)
    return RecordFile(where, compression or ("gzip" if head else "none"), bounds, None)


def records(root: str, file: RecordFile) -> Iterator[tuple[int, bytes]]:
    """Each with its number, and still in its framing."""
    opened = InputFile(root, file.where).random_access()
    for start, stop in file.runs(_WINDOW):
        origin = file.bounds[start]
        data = opened.read(origin, file.bounds[stop] - origin)
        for number in range(start, stop):
            yield number, data[file.bounds[number] - origin : file.bounds[number + 1] - origin]


def payload_of(record: bytes) -> memoryview:
    try:
        (payload,) = shard.unframe(record)
    except DamageError as error:
        raise BadInputError(str(error)) from error
    return payload


def _starts_with_a_record(head: bytes) -> bool:
    try:
        return bool(shard.record_size(head, 0))
    except DamageError:
        return False


def _ends(file: storage.OpenFile) -> Iterator[int]:
    offset = start = 0
    window, size = b"", _LARGE_RECORD
    while offset < file.size:
        if offset + shard.HEADER_SIZE > start + len(window):
            wanted = _WINDOW if size < _LARGE_RECORD else shard.HEADER_SIZE
            start, window = offset, file.read(offset, wanted)
        if offset + shard.HEADER_SIZE > file.size:
            raise DamageError("the file is cut short")
        size = shard.record_size(window, offset - start)
        if (offset := offset + size) > file.size:
            raise DamageError("the file is cut short")
        yield offset
