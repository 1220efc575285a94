"""Detects a truncated container, of which FFmpeg decodes as much as it finds."""

import io
import re
from typing import BinaryIO

# A transport stream's packets have 188 bytes, or 192 with a time in front, and each starts with G.
# A capture may begin anywhere in one.
TS_PACKETS = re.compile(
    rb".{0,191}?(G.{187}(?=(?:G.{187}){2}G)|G.{191}(?=(?:G.{191}){2}G))", re.DOTALL
)

_HEAD_SIZE = 24
_TS_HEAD_SIZE = 1024
_MPEG_TAIL_SIZE = 128 << 10
_MPEG_PACK = b"\0\0\1\xba"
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
# The identifiers of the header, the data and the two kinds of index start with these bytes.
_ASF_OBJECTS = tuple(map(bytes.fromhex, ("3026b275", "3626b275", "90080033", "d329e2d6")))
_FLV_TAGS = (b"\x08", b"\x09", b"\x12")  # Sound, video and metadata.


def stated_size(file: BinaryIO, kind: str) -> int:
    """Adds up the sizes that its outermost parts state. A truncated file is smaller than that."""
    if kind == "TS":
        return _whole_packets_size(file)
    size_of = {
        "MP4": _mp4_box_size,
        "Matroska": _matroska_part_size,
        "AVI": _riff_size,
        "MPEG": _mpeg_packet_size,
        "WMV": _asf_object_size,
        "FLV": _flv_tag_size,
    }[kind]
    size = file.seek(0, io.SEEK_END)
    end = _last_pack(file, size) if kind == "MPEG" else 0
    while end < size:
        file.seek(end)
        part = size_of(file.read(_HEAD_SIZE))
        if not part:
            break
        end += part
    return end


def _last_pack(file: BinaryIO, size: int) -> int:
    """Returns the offset of an MPEG file's last pack. It has too many to add them all up."""
    start = file.seek(max(0, size - _MPEG_TAIL_SIZE))
    found = file.read().rfind(_MPEG_PACK)
    return start + found if found >= 0 else size


def _whole_packets_size(file: BinaryIO) -> int:
    """Returns the offset at which the last packet of a transport stream should end."""
    file.seek(0)
    first = TS_PACKETS.match(file.read(_TS_HEAD_SIZE))
    assert first, "this is how a transport stream is recognized"
    size = file.seek(0, io.SEEK_END)
    last = file.seek(size - 1 - (size - 1 - first.start(1)) % len(first[1]))
    return last + 188 if file.read(1) == b"G" else size


# Each of these returns 0 for other bytes, and where nothing more can be known.


def _mp4_box_size(head: bytes) -> int:
    if len(head) < 8:  # Either the file ends inside a header, or these are stray bytes.
        return 8 if head[0] == 0 and any(head) else 0
    size = int.from_bytes(head[:4]) if _MP4_BOXES.match(head, 4) else 0
    return int.from_bytes(head[8:16]) if size == 1 else size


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


def _mpeg_packet_size(head: bytes) -> int:
    head = head.ljust(_HEAD_SIZE, b"\0")
    if head.startswith(_MPEG_PACK):
        is_mpeg2 = head[4] >> 6 == 1
        return 14 + (head[13] & 7) if is_mpeg2 else 12
    is_packet = head.startswith(b"\0\0\1") and head[3] > _MPEG_PACK[3]
    return 6 + int.from_bytes(head[4:6]) if is_packet else 0


def _asf_object_size(head: bytes) -> int:
    if not head.startswith(_ASF_OBJECTS):
        return 0
    return int.from_bytes(head[16:], "little") if len(head) == _HEAD_SIZE else _HEAD_SIZE


def _flv_tag_size(head: bytes) -> int:
    """Four bytes come before each tag, and repeat the size of the one before it."""
    if head.startswith(b"FLV"):
        return int.from_bytes(head[5:9])
    return 4 + 11 + int.from_bytes(head[5:8]) if head[4:5] in _FLV_TAGS else 0
