"""Recognizes image files by their first bytes or by their extensions."""

import re

from shardwright.errors import BadInputError, UnsupportedInputError
from shardwright.storage.placeholders import reject_placeholder_file

SNIFF_SIZE = 32

# TensorFlow refuses to decode an image of 2**29 bytes or more, which is 178.9 megapixels.
MAX_PIXELS = 178_000_000

CAMERA_RAW = "unsupported camera RAW file; export it as JPEG, PNG or TIFF"

# The names are Pillow's, except for the first two, which it cannot decode.
_SIGNATURES = re.compile(
    rb"(?P<RAW>II\*\0....CR|IIR[OS]|MMOR|IIU\0|FUJIFILMCCD|....ftypcrx "
    rb"|II\x1a\0\0\0HEAP|\0MRM|FOVb)"
    rb"|(?P<JXL>\xff\x0a|\0\0\0\x0cJXL )"
    rb"|(?P<JPEG>\xff\xd8\xff)"
    rb"|(?P<PNG>\x89PNG\r\n\x1a\n)"
    rb"|(?P<GIF>GIF8[79]a)"
    rb"|(?P<WEBP>RIFF....WEBP)"
    rb"|(?P<BMP>BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0)"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])"
    rb"|(?P<AVIF>....ftyp(?:m[is]f1(?:....){1,4})?avi[fs])"
    rb"|(?P<HEIF>....ftyp(?:he[iv][cxms]|m[is]f1))"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)"
    rb"|(?P<PPM>P[1-6]\s+(?:#|\d+\s+\d+\s))",
    re.DOTALL,
)

# This includes kinds that we cannot decode, so that they are reported and not skipped.
EXTENSIONS = re.compile(
    r"\.(jpe?g|jpe|jfif|a?png|gif|webp|bmp|tiff?|avif|jp2|p[bgnp]m|hei[cf]|hif|jxl"
    r"|arw|cr[23w]|dng|nef|nrw|orf|pef|raf|rw2|srw)$",
    re.IGNORECASE,
)


def has_image_extension(path: str) -> bool:
    return EXTENSIONS.search(path) is not None


def sniff(data: bytes) -> str | None:
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def identify(data: bytes) -> str:
    """Returns the kind of image in `data`, or raises an error that says what it is instead."""
    kind = sniff(data)
    if kind == "RAW":
        raise UnsupportedInputError(CAMERA_RAW)
    if kind == "JXL":
        raise UnsupportedInputError("unsupported JPEG XL image; convert it to JPEG or PNG")
    if kind:
        return kind
    reject_placeholder_file(data, "an image")
    if data[4:8] == b"ftyp":
        raise UnsupportedInputError("it is a video or a recording, not an image")
    raise BadInputError(f"it is not an image of a known kind: it starts with {data[:8]!r}")


def check_size(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise BadInputError(f"the image has no pixels: it is {width} x {height}")
    if width * height > MAX_PIXELS:
        raise UnsupportedInputError(
            f"the image is {width} x {height}, over the limit of {MAX_PIXELS // 10**6} megapixels"
        )
