"""Checks and decodes JPEGs. libjpeg-turbo's warnings of lost data count as errors."""

import re
from typing import NamedTuple

import numpy as np
import simplejpeg

from shardwright.errors import BadInputError, UsageError
from shardwright.media.image import jpeg_header, kinds, pillow
from shardwright.media.image.jpeg_header import JpegHeader

try:
    import shardwright.media.image._jpeg_blocks as fast_path
except ImportError:  # Not built, or built for another machine: slower, with the same results.
    fast_path = None  # type: ignore[assignment]

# Junk before the end marker is the last thing that libjpeg-turbo can complain of, so it hides
# nothing. A rare subsampling is beyond its simple interface, but not beyond Pillow's.
_HARMLESS = re.compile(r"extraneous bytes before marker 0xd9|subsampling", re.IGNORECASE)

# The bytes between restart markers. Closer ones cost size and gain no speed. A change here
# changes what a build stores.
_RESTART_SPACING = 128


class Box(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


def check_header(data: bytes) -> JpegHeader:
    """Checks all that can be known without decoding: the header, the size and the end marker."""
    header = jpeg_header.read_header(data)
    kinds.check_size(header.width, header.height)
    if data.rfind(jpeg_header.END_OF_IMAGE, header.scan_offset) < 0:
        raise BadInputError("truncated JPEG")
    return header


def check_pixels(data: bytes, header: JpegHeader) -> None:
    """Checks that every block decodes."""
    if not (fast_path and fast_path.check(data)):
        # The smallest output, in gray, still reads every coefficient of every component.
        _decode(data, header, shrink=8, colorspace="CMYK" if header.components == 4 else "GRAY")


def decode(data: bytes, header: JpegHeader, shrink: int = 1) -> np.ndarray:
    """RGB pixels of a gray or colour JPEG at 1/`shrink` of its size, rounded up.

    `shrink` comes from `largest_shrink`.
    """
    return _decode(data, header, shrink, "RGB")


def decode_box(data: bytes, header: JpegHeader, box: Box, shrink: int) -> np.ndarray:
    """The same pixels as a crop of `decode`, so `box` is of the shrunk image."""
    left, top, right, bottom = box
    if fast_path:
        pixels = np.empty((bottom - top, right - left, 3), np.uint8)
        if fast_path.decode(data, box, pixels, shrink):
            return pixels
    return decode(data, header, shrink)[top:bottom, left:right]


def with_restart_markers(data: bytes) -> bytes | None:
    """The same pixels, stored so that a crop can start near its own blocks.

    None for a file that the fast path does not take, such as a progressive or a damaged one.
    """
    require_restart_support()
    return fast_path.add_restarts(data, _RESTART_SPACING)


def require_restart_support() -> None:
    if not fast_path:
        raise UsageError(
            "--restart-markers needs Shardwright's C extension, which this installation lacks. "
            "Install Shardwright again where GCC 12 or Clang is at hand, or leave out the option"
        )


def largest_shrink(width: float, height: float, least_side: int) -> int:
    """The largest of libjpeg-turbo's quick scalings that leaves `least_side` pixels each way."""
    # With fewer than 8 pixels left, two scalings could give the same size and be mixed up.
    room = min(width, height) / max(least_side, 8)
    return 8 if room >= 8 else 4 if room >= 4 else 2 if room >= 2 else 1


def _decode(data: bytes, header: JpegHeader, shrink: int, colorspace: str) -> np.ndarray:
    size = header.width, header.height
    try:
        return _turbo(data, size, shrink, colorspace)
    except ValueError:
        # Only the first complaint is reported, and one about the header could hide a real one.
        data = jpeg_header.tidied(data)
    try:
        return _turbo(data, size, shrink, colorspace)
    except ValueError as error:
        if not _HARMLESS.search(str(error)):
            reason = str(error).removeprefix("Corrupt JPEG data: ")
            state = "truncated" if "Premature end of JPEG file" in reason else "corrupt"
            raise BadInputError(f"{state} JPEG: {reason}") from error
    image = pillow.open_image(data, "JPEG")
    return np.asarray(pillow.to_rgb(image).reduce(shrink))


def _turbo(data: bytes, size: tuple[int, int], shrink: int, colorspace: str) -> np.ndarray:
    width, height = (-(-side // shrink) if shrink > 1 else 0 for side in size)
    return simplejpeg.decode_jpeg(data, colorspace, min_height=height, min_width=width)
