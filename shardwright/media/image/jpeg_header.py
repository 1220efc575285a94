"""Reads a JPEG's marker segments, up to its first scan."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from shardwright.errors import BadInputError

END_OF_IMAGE = b"\xff\xd9"
ORIENTATION_TAG = 0x0112

_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_WITHOUT_LENGTH = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xD9)})
_END, _SCAN, _JFIF, _EXIF = 0xD9, 0xDA, 0xE0, 0xE1
# Comments and application data, less JFIF's and Adobe's, which decide the colour space.
_METADATA = frozenset({*range(0xE1, 0xEE), 0xEF, 0xFE})
_FRAME = struct.Struct(">BHHB")


class JpegHeader(NamedTuple):
    width: int
    height: int
    components: int
    common: bool  # 8-bit and Huffman-coded, so that every decoder reads it.
    orientation: int
    scan_offset: int


def read_header(data: bytes) -> JpegHeader:
    frame = None
    orientation = 0
    for marker, start, end in _segments(data):
        if marker in _FRAMES and end - start >= 4 + _FRAME.size and not frame:
            frame = marker, start
        elif marker == _EXIF and not orientation and data.startswith(b"Exif\0", start + 4):
            orientation = exif_orientation(data[start + 10 : end])
    if not frame:
        raise BadInputError("corrupt JPEG: it has no frame header")
    marker, frame_start = frame
    precision, height, width, components = _FRAME.unpack_from(data, frame_start + 4)
    common = precision == 8 and marker in (_BASELINE, _EXTENDED, _PROGRESSIVE)
    return JpegHeader(width, height, components, common, orientation or 1, end)


def read_size(data: bytes) -> tuple[int, int]:
    """The width and height. It reads no further than the frame header."""
    for marker, start, end in _segments(data):
        if marker in _FRAMES and end - start >= 4 + _FRAME.size:
            return _FRAME.unpack_from(data, start + 4)[2:0:-1]
    raise BadInputError("corrupt JPEG: it has no frame header")


def tidied(data: bytes) -> bytes:
    """The same picture, with none of the header's oddities that a decoder would warn of."""
    parts, sequential = [data[:2]], False
    for marker, start, end in _segments(data):
        segment = bytearray(data[start:end])
        if marker in _FRAMES:
            sequential = marker in (_BASELINE, _EXTENDED)
        elif marker == _JFIF and segment[4:9] == b"JFIF\0" and len(segment) > 10:
            segment[9] = 1  # The major version.
        elif marker == _SCAN and sequential and len(segment) > 7:
            segment[-3:] = b"\0\x3f\0"  # A sequential scan has every coefficient, whatever it says.
        if marker not in _METADATA:
            parts.append(bytes(segment))
    return b"".join([*parts, data[end:]])


def exif_orientation(exif: bytes) -> int:
    """1 to 8. Like image viewers, takes unreadable EXIF for upright."""
    order = "<" if exif.startswith(b"II") else ">"
    if len(exif) < 8:
        return 1
    (table,) = struct.unpack_from(order + "I", exif, 4)
    if table + 2 > len(exif):
        return 1
    (count,) = struct.unpack_from(order + "H", exif, table)
    for entry in range(table + 2, min(table + 2 + 12 * count, len(exif) - 11), 12):
        tag, value_type = struct.unpack_from(order + "HH", exif, entry)
        if tag == ORIENTATION_TAG:
            (value,) = struct.unpack_from(order + "HI"[value_type == 4], exif, entry + 8)
            return value if 1 <= value <= 8 else 1
    return 1


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yields each segment's marker, start and end. The last is the first scan's header."""
    start, size = 2, len(data)
    while 0 <= (start := data.find(b"\xff", start)) <= size - 4:
        marker = data[start + 1]
        if marker in _WITHOUT_LENGTH:
            start += 1
            continue
        if marker == _END:
            raise BadInputError("corrupt JPEG: it ends before its pixels begin")
        end = start + 2 + (data[start + 2] << 8 | data[start + 3])
        if end > size:
            break
        yield marker, start, end
        if marker == _SCAN:
            return
        start = end
    raise BadInputError("truncated JPEG")
