"""Keeps a video's frames from losing bits, or pictures, in a conversion to 8-bit RGB."""

import io
import re
from collections.abc import Iterable

import numpy as np
from PIL import Image, TiffImagePlugin

from shardwright.errors import BadInputError
from shardwright.images import kinds, pillow
from shardwright.sources.base import InputFile
from shardwright.sources.image_folder import read_image

_PNG_DEPTH = 24  # The place of that byte.
_DEEP_PPM = re.compile(rb"P[36]\s+\d+\s+\d+\s+(?:\d{4,}|[3-9]\d\d|2[6-9]\d|25[6-9])\s")


def starts_deep(frames: Iterable[InputFile]) -> bool:
    """Whether the first of them that can be opened is 16-bit gray."""
    for frame in frames:
        try:
            data = read_image(frame)
            return _is_deep_gray(pillow.open_image(data, kinds.identify(data)))
        except BadInputError:
            continue  # Loading it will name it.
    return False


def read_frame(file: InputFile, deep: bool) -> bytes:
    """With `deep` it must be 16-bit gray, and becomes a PNG of the same values; else 8-bit."""
    try:
        data = read_image(file)
        kind = kinds.identify(data)
        return data if kind == "JPEG" and not deep else _checked(data, kind, deep)
    except BadInputError as error:
        raise BadInputError(f"{file.name}: {error}") from error


def _checked(data: bytes, kind: str, deep: bool) -> bytes:
    image = pillow.open_image(data, kind)
    with pillow.blaming_the_file(kind):
        if getattr(image, "is_animated", False):
            raise BadInputError(f"the {kind} holds several pictures; extract each as a frame")
    if deep != _is_deep_gray(image):
        raise BadInputError(
            f"it is {'not ' * deep}16-bit gray, unlike the first frame of the source; build the "
            "two kinds apart"
        )
    if not deep and _has_over_eight_bits(data, image):
        raise BadInputError(
            f"the {kind} has over 8 bits, which a frame keeps only as 16-bit gray; convert it"
        )
    if not deep or kind == "PNG":
        return data
    pillow.load(image)
    out = io.BytesIO()
    Image.fromarray(np.asarray(image).astype(np.uint16)).save(out, "PNG", compress_level=3)
    return out.getvalue()


def _is_deep_gray(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") and image.mode != "I;16S"


def _has_over_eight_bits(data: bytes, image: Image.Image) -> bool:
    """Pillow opens deep colour as plain RGB."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8
    if image.format == "PNG":
        return data[_PNG_DEPTH] > 8
    return image.mode in ("I", "F") or _DEEP_PPM.match(data) is not None
