"""Decodes stored images, which are JPEG or PNG, into arrays."""

import numpy as np
from PIL import Image

from shardwright.media.image import jpeg, kinds, pillow, png


def decode_image(data: bytes, channels: int | None = 3) -> np.ndarray:
    """Returns a writable [height, width, channels] array of uint8, or uint16 for 16-bit gray."""
    kind = kinds.identify(data)
    if channels != 3:
        return _as_stored(pillow.open_image(data, kind), channels)
    if kind == "JPEG":
        header = jpeg.read_header(data)
        kinds.check_size(header.width, header.height)
        return np.require(jpeg.decode(data, header), requirements="W")
    return np.array(pillow.to_rgb(pillow.open_image(data, kind)))


def stored_size(data: bytes) -> tuple[int, int]:
    """Returns the width and the height from the header."""
    kind = kinds.identify(data)
    if kind == "JPEG":
        return jpeg.read_size(data)
    return png.size(data) if kind == "PNG" else pillow.open_image(data, kind).size


def _as_stored(image: Image.Image, channels: int | None) -> np.ndarray:
    """The values of a mask are numbers and not colors, so a palette image gives its indexes."""
    pillow.load(image)
    if not (channels in (1, None) and image.mode in ("L", "P", "I;16")):
        image = image.convert({1: "L", 2: "LA", 4: "RGBA"}.get(channels or 0, "RGB"))
    return np.atleast_3d(np.array(image))
