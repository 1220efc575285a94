"""Parses, checks and decodes JPEG files. A warning of lost data from libjpeg-turbo is an error."""

import re
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import simplejpeg

from shardwright.errors import BadInputError, UsageError
from shardwright.media.image import kinds, pillow
from shardwright.util import extensions

if TYPE_CHECKING:
    import shardwright.media.image._jpeg_blocks as fast_path
else:
    fast_path = extensions.load("shardwright.media.image._jpeg_blocks")

# Extra bytes before the end marker are the last thing that libjpeg-turbo can warn of, so that
# warning hides no other. Its simple interface rejects a rare subsampling that Pillow reads.
_HARMLESS = re.compile(r"extraneous bytes before marker 0xd9|subsampling", re.IGNORECASE)

# The number of bytes between restart markers. Closer markers cost space and gain no speed. Changing
# it changes the stored bytes.
_RESTART_SPACING = 128

_END_OF_IMAGE = b"\xff\xd9"

_BASELINE, _EXTENDED, _PROGRESSIVE = 0xC0, 0xC1, 0xC2
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_WITHOUT_LENGTH = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xD9)})
_END, _SCAN, _JFIF, _EXIF = 0xD9, 0xDA, 0xE0, 0xE1
# Comments and application data, except JFIF's and Adobe's, which decide the color space.
_METADATA = frozenset({*range(0xE1, 0xEE), 0xEF, 0xFE})
_FRAME = struct.Struct(">BHHB")


class JpegHeader(NamedTuple):
    width: int
    height: int
    components: int
    is_common: bool  # It is 8-bit and Huffman-coded, so every decoder reads it.
    exif: slice | None  # Where the EXIF data is. Only a build parses it.
    scan_offset: int


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


def check_header(data: bytes) -> JpegHeader:
    """Checks all that can be known without decoding: the header, the size and the end marker."""
    header = read_header(data)
    kinds.check_size(header.width, header.height)
    if data.rfind(_END_OF_IMAGE, header.scan_offset) < 0:
        raise BadInputError("truncated JPEG")
    return header


def check_pixels(data: bytes, header: JpegHeader) -> None:
    """Checks that every block decodes."""
    if not (fast_path and fast_path.check(data)):
        # The smallest output, in gray, still reads every coefficient of every component.
        _decode(data, header, shrink=8, colorspace="CMYK" if header.components == 4 else "GRAY")


def decode(data: bytes, header: JpegHeader, shrink: int = 1) -> np.ndarray:
    """Returns the RGB pixels at 1/`shrink` of the size, where `largest_shrink` gave `shrink`."""
    return _decode(data, header, shrink, "RGB")


def decode_box(data: bytes, header: JpegHeader, box: Box, shrink: int) -> np.ndarray:
    """Returns the same pixels as a crop of `decode`. `box` refers to the shrunk image."""
    left, top, right, bottom = box
    if fast_path:
        pixels = np.empty((bottom - top, right - left, 3), np.uint8)
        if fast_path.decode(data, box, pixels, shrink):
            return pixels
    return decode(data, header, shrink)[top:bottom, left:right]


def with_restart_markers(data: bytes) -> bytes | None:
    """Returns the same image with restart markers, which let a crop start near its own blocks.

    It returns None for a file that the C extension does not accept, such as a progressive one.
    """
    check_restart_support()
    return fast_path.add_restarts(data, _RESTART_SPACING)


def check_restart_support() -> None:
    if not fast_path:
        raise UsageError(
            "--restart-markers needs Shardwright's C extension, which this installation lacks. "
            "Install Shardwright again where GCC 12 or Clang is available, or omit the option"
        )


def largest_shrink(width: float, height: float, min_side: int) -> int:
    """Returns libjpeg-turbo's largest fast scale factor that leaves `min_side` pixels each way."""
    # With fewer than 8 pixels left, two scalings could give the same size and be mixed up.
    ratio = min(width, height) / max(min_side, 8)
    return 8 if ratio >= 8 else 4 if ratio >= 4 else 2 if ratio >= 2 else 1


def _decode(data: bytes, header: JpegHeader, shrink: int, colorspace: str) -> np.ndarray:
    size = header.width, header.height
    try:
        return _turbo(data, size, shrink, colorspace)
    except ValueError:
        # Only the first warning is reported, and one about the header could hide a real one.
        data = normalize_header(data)
    try:
        return _turbo(data, size, shrink, colorspace)
    except ValueError as error:
        if "memory" in str(error).lower():
            raise MemoryError(str(error)) from error
        if not _HARMLESS.search(str(error)):
            reason = str(error).removeprefix("Corrupt JPEG data: ")
            state = "truncated" if "Premature end of JPEG file" in reason else "corrupt"
            raise BadInputError(f"{state} JPEG: {reason}") from error
    image = pillow.open_image(data, "JPEG")
    return np.asarray(pillow.to_rgb(image).reduce(shrink))


def _turbo(data: bytes, size: tuple[int, int], shrink: int, colorspace: str) -> np.ndarray:
    width, height = (-(-side // shrink) if shrink > 1 else 0 for side in size)
    return simplejpeg.decode_jpeg(data, colorspace, min_height=height, min_width=width)


def read_header(data: bytes) -> JpegHeader:
    frame = exif = None
    for marker, start, end in _segments(data):
        if marker in _FRAMES and end - start >= 4 + _FRAME.size and not frame:
            frame = marker, start
        elif marker == _EXIF and not exif and data.startswith(b"Exif\0", start + 4):
            exif = slice(start + 10, end)
    if not frame:
        raise BadInputError("corrupt JPEG: it has no frame header")
    marker, frame_start = frame
    precision, height, width, components = _FRAME.unpack_from(data, frame_start + 4)
    is_common = precision == 8 and marker in (_BASELINE, _EXTENDED, _PROGRESSIVE)
    return JpegHeader(width, height, components, is_common, exif, end)


def read_size(data: bytes) -> tuple[int, int]:
    """Returns the width and the height. It reads no further than the frame header."""
    for marker, start, end in _segments(data):
        if marker in _FRAMES and end - start >= 4 + _FRAME.size:
            return _FRAME.unpack_from(data, start + 4)[2:0:-1]
    raise BadInputError("corrupt JPEG: it has no frame header")


def normalize_header(data: bytes) -> bytes:
    """Returns the same image without the header's quirks that a decoder would warn of."""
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
