"""Detects a truncated MP4, Matroska or AVI file, of which FFmpeg decodes as much as it finds."""

import io
import re
from typing import BinaryIO

_MP4_BOXES = re.compile(rb"ftyp|styp|moov|moof|mdat|mfra|sidx|wide|free|skip|uuid|meta")
# The header, the segment, the parts of a segment, and the parts of a cluster.
_MATROSKA_IDS = tuple(
    bytes.fromhex(each)
    for each in (
        *("1a45dfa3", "18538067"),
        *("114d9b74", "1549a966", "1654ae6b", "1254c367", "1c53bb6b", "1f43b675", "ec"),
        *("e7", "a0", "a3", "bf"),
    )
)


def stated_size(file: BinaryIO, kind: str) -> int:
    """Adds up the sizes that its outermost parts state. A truncated file is smaller than that."""
    size_of = {"MP4": _mp4_box_size, "Matroska": _matroska_part_size, "AVI": _riff_size}[kind]
    size, end = file.seek(0, io.SEEK_END), 0
    while end < size:
        file.seek(end)
        if not (part := size_of(file.read(16))):
            break
        end += part
    return end


# Each of these returns 0 for other bytes, and where nothing more can be known.


def _mp4_box_size(head: bytes) -> int:
    if len(head) < 8:  # Either the file ends inside a header, or these are stray bytes.
        return 8 if head[0] == 0 and any(head) else 0
    size = int.from_bytes(head[:4]) if _MP4_BOXES.match(head, 4) else 0
    return int.from_bytes(head[8:]) if size == 1 else size


def _matroska_part_size(head: bytes) -> int:
    """A live recorder leaves a size unknown. Then this skips only to the first inner part."""
    start = next((len(each) for each in _MATROSKA_IDS if head.startswith(each)), len(head))
    if start == len(head):
        return 0
    width = 9 - head[start].bit_length()  # The leading zeros give the width of the number.
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(head[start : start + width]) & unknown
    return start + width + (0 if size == unknown else size)


def _riff_size(head: bytes) -> int:
    size = int.from_bytes(head[4:8], "little") if head.startswith(b"RIFF") else 0
    return 0 if size in (0, 0xFFFF_FFFF) else 8 + size
