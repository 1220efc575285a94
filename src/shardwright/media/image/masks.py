"""Stores masks, whose pixels are classes. No value is ever blended, scaled or recolored."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from shardwright.errors import AmbiguousInputError, BadInputError, UnsupportedInputError
from shardwright.media.base import Codec, MediaOptions, Prepared
from shardwright.media.image import kinds, losses, pillow, png, png_encoder
from shardwright.media.image.prepare import target_size

_COLOR_MODES = {3: "RGB", 4: "RGBA"}


class MaskType(NamedTuple):
    """What a feature needs in order to hold a mask."""

    channels: int
    is_16_bit: bool


def mask_type(data: bytes) -> MaskType:
    image = _open(data)
    is_16_bit = pillow.has_over_eight_bits(data, image)
    return MaskType(_values(image).shape[2], is_16_bit)


def prepare_mask(data: bytes, feature: Codec, options: MediaOptions, orientation: int) -> Prepared:
    """Returns a PNG of the mask's values, and a description of the change if it is not `data`.

    Args:
      data: the encoded mask.
      feature: gives the shape and the type that the values must have.
      options: those of the build. Only `short_side` resizes a mask, and `quality` does not apply.
      orientation: the EXIF orientation from which to turn it upright, or 1.
    """
    image = _open(data)
    kind = str(image.format)
    height, width, channels = feature.shape or (None, None, 1)
    dtype = np.dtype(feature.dtype or "uint8")
    size = target_size(image.size, options)
    changes = list(losses.left_out(image))
    if size != image.size:
        changes.append("shrunk as masks")
    if orientation in pillow.UPRIGHT:
        changes.append("turned upright as masks")
    is_plain = kind == "PNG" and png.holds_plainly(data, channels, dtype.itemsize * 8)
    if changes or not is_plain or image.has_transparency_data:
        own_turn = pillow.tag_of(image) if kind == "TIFF" else 1
        pixels = _fitted(image, channels, dtype)
        if own_turn in pillow.BACK:  # Pillow turns a TIFF as it loads it.
            pixels = pillow.transposed(pixels, pillow.BACK[own_turn])
        pixels = _nearest(pixels, options)
        if orientation in pillow.UPRIGHT:
            pixels = pillow.transposed(pixels, pillow.UPRIGHT[orientation])
        data = png_encoder.encode_png(pixels)
        changes = changes or [f"converted from {kind} to a PNG of a mask's values"]
    elif options.check == "full":
        pillow.load(image)
    stored_width, stored_height = png.size(data)
    if height not in (None, stored_height) or width not in (None, stored_width):
        raise BadInputError(
            f"it is {stored_height} high and {stored_width} wide, which does not fit the shape "
            f"{feature.shape}"
        )
    return data, " and ".join(changes) or None


def _open(data: bytes) -> Image.Image:
    kind = kinds.identify(data)
    if kind == "PNG":
        png.check_checksums(data)
    image = pillow.open_image(data, kind)
    if len(image.getbands()) > 1 and pillow.has_over_eight_bits(data, image):
        raise UnsupportedInputError("a mask of over 8 bits must have one channel")
    return image


def _values(image: Image.Image) -> np.ndarray:
    """Returns [height, width, channels], without an opaque alpha or the copies of a gray."""
    pillow.load(image)
    if len(image.getbands()) == 1:  # A palette gives its indexes.
        return np.atleast_3d(np.asarray(image))
    pixels = np.asarray(image.convert("RGBA"))
    if (pixels[..., 3] != 255).any():
        return pixels
    is_gray = (pixels[..., 1:3] == pixels[..., :1]).all()
    return pixels[..., : 1 if is_gray else 3]


def _fitted(image: Image.Image, channels: int | None, dtype: np.dtype) -> np.ndarray:
    values = _values(image)
    if values.shape[2] > (channels or 1):
        raise BadInputError(
            f"it has {values.shape[2]} channels that differ, where its feature has {channels}; "
            "convert its colors to the numbers of their classes. To keep colors, give a folder or "
            "a table a mask in color among its first 32, or declare a feature of those channels"
        )
    with np.errstate(invalid="ignore"):
        fitted = values.astype(dtype)
    if not np.array_equal(fitted, values):
        found = f"its values run from {values.min():g} to {values.max():g}"
        if not np.array_equal(np.nan_to_num(values).clip(0, 65535).astype(np.uint16), values):
            raise UnsupportedInputError(f"{found}, and are not all whole numbers from 0 to 65535")
        raise AmbiguousInputError(
            f"{found}, but its feature has 8 bits. Pass --bit-depth 16 to image_folder, write "
            "mask[uint16] in a table's --schema, or declare the feature as uint16"
        )
    if channels in _COLOR_MODES:  # Among masks of colors, a palette means its colors.
        return np.asarray(image.convert(_COLOR_MODES[channels]))
    return fitted


def _nearest(pixels: np.ndarray, options: MediaOptions) -> np.ndarray:
    """Shrinks by taking the pixel under the center of each new one."""
    height, width, _ = pixels.shape
    new_width, new_height = target_size((width, height), options)
    if (new_width, new_height) == (width, height):
        return pixels
    rows = (2 * np.arange(new_height) + 1) * height // (2 * new_height)
    columns = (2 * np.arange(new_width) + 1) * width // (2 * new_width)
    return pixels[np.ix_(rows, columns)]
