"""Divides a text file into byte ranges that end at line ends."""

import itertools
import os

from shardwright import storage
from shardwright.errors import UsageError
from shardwright.storage import archives
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.util import concurrency
from shardwright.util.options import check_int

_READ_SIZE = 16 << 10


def split_at_lines(
    file: FileRange | str | os.PathLike[str], size: int = 16 << 20
) -> list[FileRange]:
    """Returns ranges of about `size` bytes, so that each line of the file is in exactly one.

    It reads only a little at each cut. The ranges of a compressed file give its decompressed text.

    Args:
      file: a path, or a file from `find_files`.
      size: the bytes after which each range ends at the next line end. UTF-16 text is not divided.
    """
    check_int("size", size)
    if not isinstance(file, FileRange):
        file = FileRange.of(storage.absolute(file))
    if not storage.is_absolute(file.path):
        raise UsageError(
            f"split_at_lines takes a path or a file from find_files, not {file.path!r}"
        )
    file = archives.uncompressed("", file)
    opened = InputFile("", file).random_access()
    if b"\0" in opened.read(0, 4) or opened.read(0, 2) in (b"\xff\xfe", b"\xfe\xff"):
        return [file]  # In UTF-16, the byte of a line feed also occurs within other characters.

    def line_end(start: int) -> int:
        """Searches up to the next cut, which finds the end of any longer line."""
        for at in range(start, min(start + size, file.size), _READ_SIZE):
            found = opened.read(at, _READ_SIZE).find(b"\n")
            if found >= 0:
                return at + found + 1
        return file.size

    # A compressed file is quickest to read in order.
    requests = 1 if file.packing else storage.get_filesystem(file.path).parallel_requests
    ends = concurrency.prefetched(line_end, range(size - 1, file.size, size), requests)
    bounds = sorted({0, *ends, file.size})
    if len(bounds) > 2 and _has_only_returns(opened, bounds[-2]):
        del bounds[-2]  # Alone, this last line would be read as a file whose lines end in CR.
    return [file.part(start, stop - start) for start, stop in itertools.pairwise(bounds)]


def _has_only_returns(file: storage.OpenFile, start: int) -> bool:
    """Returns whether there is a CR, and no LF, from `start` to the end."""
    has_return = False
    for at in range(start, file.size, _READ_SIZE):
        data = file.read(at, _READ_SIZE)
        if b"\n" in data:
            return False
        has_return = has_return or b"\r" in data
    return has_return
