"""Recognizes image files by their first bytes or by their extensions."""

import re

from shardwright.errors import BadInputError
from shardwright.storage.placeholders import reject_placeholder_file

SNIFF_SIZE = 32

# TensorFlow refuses to decode an image of 2**29 bytes or more, which is 178.9 megapixels.
MAX_PIXELS = 178_000_000

# The names are Pillow's.
_SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)"
    rb"|(?P<PNG>\x89PNG\r\n\x1a\n)"
    rb"|(?P<GIF>GIF8[79]a)"
    rb"|(?P<WEBP>RIFF....WEBP)"
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<AVIF>....ftypavi[fs])"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)"
    rb"|(?P<PPM>P[1-6]\s+(?:#|\d+\s+\d+\s))",
    re.DOTALL,
)

# This includes kinds that we cannot decode, so that they are reported and not skipped.
_EXTENSIONS = re.compile(
    r"\.(jpe?g|jpe|jfif|a?png|gif|webp|bmp|tiff?|avif|jp2|p[bgnp]m|hei[cf]|jxl)$", re.IGNORECASE
)


def has_image_extension(path: str) -> bool:
    return _EXTENSIONS.search(path) is not None


def sniff(data: bytes) -> str | None:
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def identify(data: bytes) -> str:
    """Returns the kind of image in `data`, or raises an error that says what it is instead."""
    if kind := sniff(data):
        return kind
    reject_placeholder_file(data, "an image")
    if data[4:8] == b"ftyp":
        raise BadInputError(
            "it is a HEIC image or a video, which we cannot read; convert it to JPEG"
        )
    raise BadInputError(f"it is not an image of a known kind: it starts with {data[:8]!r}")


def check_size(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise BadInputError(f"the image has no pixels: it is {width} x {height}")
    if width * height > MAX_PIXELS:
        raise BadInputError(
            f"the image is {width} x {height}, over the limit of {MAX_PIXELS // 10**6} megapixels"
        )
