"""Recognizes video files by their extensions or their first bytes, and detects truncated ones."""

import io
import re
from typing import BinaryIO

from shardwright.errors import BadInputError
from shardwright.storage.placeholders import reject_placeholder_file

# MOV is a kind of MP4, and WebM a kind of Matroska.
_SIGNATURES = re.compile(
    rb"(?P<MP4>....(?:ftyp|moov|mdat|wide|free|skip))"
    rb"|(?P<Matroska>\x1a\x45\xdf\xa3)"
    rb"|(?P<AVI>RIFF....AVI )",
    re.DOTALL,
)
_EXTENSIONS = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi)$", re.IGNORECASE)
_HEAD_SIZE = 1024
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


def has_video_extension(path: str) -> bool:
    return _EXTENSIONS.search(path) is not None


def identify(file: BinaryIO) -> str:
    """Returns the kind of container, or raises an error that says what the file is instead."""
    file.seek(0)
    head = file.read(_HEAD_SIZE)
    if match := _SIGNATURES.match(head):
        return str(match.lastgroup)
    reject_placeholder_file(head, "a video")
    raise BadInputError(f"it is not MP4, MOV, MKV, WebM or AVI: it starts with {head[:8]!r}")


def check_complete(file: BinaryIO, kind: str) -> None:
    """Compares the file's size with that of its outermost parts. FFmpeg would just stop early."""
    size_of = {"MP4": _mp4_box_size, "Matroska": _matroska_part_size, "AVI": _riff_size}[kind]
    size, end = file.seek(0, io.SEEK_END), 0
    while end < size:
        file.seek(end)
        if not (part := size_of(file.read(16))):
            return
        end += part
    if end > size:
        raise BadInputError(f"truncated {kind}: it has {size:,} of at least {end:,} bytes")


# Each of these returns 0 for other bytes, and where nothing more can be known.


def _mp4_box_size(head: bytes) -> int:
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
