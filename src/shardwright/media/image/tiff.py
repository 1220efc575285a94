"""Reads the tags of a TIFF file, to tell a valid one that we cannot decode from a damaged one."""

import io
from collections.abc import Mapping
from typing import Any

from PIL import TiffImagePlugin as Tiff

from shardwright.errors import UnsupportedInputError
from shardwright.media.image import kinds

_SUBFILE_TYPE, _DNG_VERSION = 254, 50706
_REDUCED_RESOLUTION = 1  # A bit of the subfile type.
_SENSOR_DATA = (32803, 34892)  # The photometric interpretations of a color filter and linear raw.
_SAMPLE_FORMATS = {1: "integers", 2: "signed integers", 3: "floats"}

Tags = Mapping[int, Any]


def read_tags(data: bytes) -> Tags:
    """Returns the tags of the first page."""
    is_big = b"+" in data[2:4]
    tags = Tiff.ImageFileDirectory_v2(data[: 16 if is_big else 8])
    stream = io.BytesIO(data)
    stream.seek(tags.next)
    tags.load(stream)
    return tags


def reject_camera_raw(tags: Tags) -> None:
    """Most RAW files are TIFFs whose first page is a thumbnail, with the photo in a subfile."""
    is_thumbnail = Tiff.SUBIFD in tags and tags.get(_SUBFILE_TYPE) == 1
    is_sensor_data = tags.get(Tiff.PHOTOMETRIC_INTERPRETATION) in _SENSOR_DATA
    if is_thumbnail or is_sensor_data or _DNG_VERSION in tags:
        raise UnsupportedInputError(kinds.CAMERA_RAW)


def reject_if_complete(tags: Tags, size: int) -> None:
    """Is called for a file that Pillow cannot open. If it has all its pixels, it is valid."""
    starts = tags.get(Tiff.STRIPOFFSETS) or tags.get(Tiff.TILEOFFSETS)
    lengths = tags.get(Tiff.STRIPBYTECOUNTS) or tags.get(Tiff.TILEBYTECOUNTS)
    if not (starts and lengths) or max(map(sum, zip(starts, lengths, strict=True))) > size:
        return
    values = _SAMPLE_FORMATS.get(tags.get(Tiff.SAMPLEFORMAT, (1,))[0], "values")
    method = tags.get(Tiff.COMPRESSION, 1)
    packed = "" if method in Tiff.COMPRESSION_INFO else f", with the compression {method}"
    raise UnsupportedInputError(
        f"unsupported TIFF: it has {bands(tags)} bands of {bits(tags)}-bit {values}{packed}. "
        "Convert it to gray or RGB, or store it as a tensor"
    )


def has_more_pages(image: Tiff.TiffImageFile) -> bool:
    """Whether a later page is more than a thumbnail or a smaller level of a pyramid."""
    if not image.is_animated:
        return False
    subfile_types = []
    for page in range(1, image.n_frames):
        image.seek(page)
        subfile_types.append(image.tag_v2.get(_SUBFILE_TYPE, 0))
    image.seek(0)
    return not all(kind & _REDUCED_RESOLUTION for kind in subfile_types)


def bands(tags: Tags) -> int:
    return tags.get(Tiff.SAMPLESPERPIXEL, 1)


def bits(tags: Tags) -> int:
    return max(tags.get(Tiff.BITSPERSAMPLE, (1,)))
