"""Decodes stored images, which are JPEG or PNG, into arrays."""

import numpy as np
from PIL import Image

from shardwright.media.image import jpeg, kinds, pillow, png

_PNG_HEADER_SIZE = 33


def decode_image(data: bytes, channels: int | None = 3) -> np.ndarray:
    """Returns a writable [height, width, channels] array of uint8, or uint16 for 16-bit gray."""
    kind = kinds.identify(data)
    pixels = _decode_plain_png(data, channels) if kind == "PNG" else None
    if pixels is not None:
        return pixels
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


def checked_size(data: bytes) -> tuple[int, int]:
    """Does what `stored_size` does, and raises for a size that cannot be decoded."""
    size = stored_size(data)
    kinds.check_size(*size)
    return size


def decode_natively(files: list[bytes], out: np.ndarray) -> list[bool]:
    """Decodes images of one size and type in one call, and says for each whether it did.

    Args:
      files: JPEGs or PNGs. An unusual or damaged one, or one of another size, is declined.
      out: a contiguous array of [images, height, width, channels].
    """
    if jpeg.fast_path and out.size and out.dtype in (np.uint8, np.uint16):
        return jpeg.fast_path.decode_images(files, out)
    return [False] * len(files)


def _decode_plain_png(data: bytes, channels: int | None) -> np.ndarray | None:
    width, height = png.size(data)
    if not (channels and 0 < width * height <= kinds.MAX_PIXELS and len(data) > _PNG_HEADER_SIZE):
        return None
    is_deep = channels == 1 and png.bit_depth(data) == 16
    out = np.empty((1, height, width, channels), np.uint16 if is_deep else np.uint8)
    return out[0] if decode_natively([data], out)[0] else None


def _as_stored(image: Image.Image, channels: int | None) -> np.ndarray:
    """The values of a mask are numbers and not colors, so a palette image gives its indexes."""
    pillow.load(image)
    is_gray = channels in (1, None) and image.mode in ("L", "P", "I;16")
    if not (is_gray or (channels is None and image.mode in ("LA", "RGBA"))):
        image = image.convert({1: "L", 2: "LA", 4: "RGBA"}.get(channels or 0, "RGB"))
    return np.atleast_3d(np.array(image))
