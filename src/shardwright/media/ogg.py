"""Checks the pages of an Ogg file, since decoders silently skip a damaged one."""

import struct
import zlib
from typing import BinaryIO

from shardwright.errors import BadInputError

_HEADER = struct.Struct("<5xB8xIIIB")
_CHECKSUM = slice(22, 26)
_FIRST_PAGE, _LAST_PAGE = 2, 4
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def check(file: BinaryIO, full: bool) -> None:
    """Checks that no page is missing and, if `full` is set, verifies their checksums."""
    start, flags = file.seek(0), _FIRST_PAGE
    expected: dict[int, int] = {}  # The number of each stream's next page.
    while True:
        header = file.read(_HEADER.size)
        if not header.startswith(b"OggS"):
            break
        if len(header) < _HEADER.size:
            raise BadInputError("truncated OGG")
        is_at_the_start = flags & _FIRST_PAGE
        flags, stream, number, checksum, segments = _HEADER.unpack(header)
        table = file.read(segments)
        page = header + table + file.read(sum(table))
        if len(page) < _HEADER.size + segments + sum(table):
            raise BadInputError("truncated OGG")
        if full and _checksum(page) != checksum:
            raise BadInputError(f"corrupt OGG: the page at byte {start} fails its checksum")
        if flags & _FIRST_PAGE and not is_at_the_start:
            raise BadInputError(
                "it is several OGG files joined into one, of which only the first would decode; "
                "encode it again"
            )
        if expected.get(stream, number) != number:
            raise BadInputError(f"corrupt OGG: a page is missing at byte {start}")
        start, expected[stream] = start + len(page), number + 1
    if not flags & _LAST_PAGE:
        raise BadInputError("truncated OGG")


def _checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bit order reversed and without the two inversions."""
    mirrored = bytearray(page.translate(_MIRRORED))
    mirrored[_CHECKSUM] = bytes(4)
    crc = zlib.crc32(mirrored, 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return int.from_bytes(crc.to_bytes(4, "little").translate(_MIRRORED))


def has_video(head: bytes) -> bool:
    """Whether a file starts a stream of Theora or VP8. All streams start in its first pages."""
    return any(codec in head[:1024] for codec in (b"\x80theora", b"OVP80"))
