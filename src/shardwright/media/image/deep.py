"""Stores and decodes images as three channels of 16 bits, which Pillow cannot hold.

Each is stored as a PNG. A reader repeats a gray channel, and scales 8-bit values by 257.
"""

import cv2
import numpy as np
from PIL import Image

from shardwright.errors import BadInputError, UnsupportedInputError
from shardwright.media.base import MediaOptions, Prepared
from shardwright.media.image import kinds, losses, pillow, png, png_encoder
from shardwright.media.image.decode import decode_image
from shardwright.media.image.prepare import prepare_image


def prepare(data: bytes, options: MediaOptions) -> Prepared:
    kind = kinds.identify(data)
    image = None if kind == "JPEG" else pillow.open_image(data, kind)
    if not (image and pillow.has_over_eight_bits(data, image)):
        # Only the orientation applies, since the other options would make a JPEG.
        upright = MediaOptions(keep_orientation=options.keep_orientation)
        stored, change = prepare_image(data, upright)
        if kinds.identify(stored) == "JPEG":
            return png_encoder.encode_png(decode_image(stored)), change or "converted to PNG"
        return stored, change
    if kind == "PNG":
        png.check_checksums(data)
    orientation = pillow.orientation(png.exif(data)) if kind == "PNG" else pillow.tag_of(image)
    changes = [f"converted from {kind} to 16-bit PNG", *losses.left_out(image)]
    pixels, is_kept = _pixels(data, image), options.keep_orientation
    # The decoders turn a TIFF upright by themselves.
    turns = (
        (pillow.BACK if is_kept else {}) if kind == "TIFF" else {} if is_kept else pillow.UPRIGHT
    )
    if orientation in turns:
        pixels = pillow.transposed(pixels, turns[orientation])
    elif kind == "PNG" and not image.has_transparency_data:
        return data, None
    return png_encoder.encode_png(pixels), " and ".join(changes)


def decode(data: bytes) -> np.ndarray:
    pixels = _read(data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION)
    return np.ascontiguousarray(pixels[..., ::-1]) * np.uint16(257 if pixels.itemsize == 1 else 1)


def _pixels(data: bytes, image: Image.Image) -> np.ndarray:
    pillow.load(image)
    if len(image.getbands()) == 1:
        pixels = np.atleast_3d(np.asarray(image))
    else:
        found = np.atleast_3d(_read(data, cv2.IMREAD_UNCHANGED))
        if found.itemsize != 2 or found.shape[2] < 3 or (found[..., 3:] != found[0, 0, 3:]).any():
            raise UnsupportedInputError(
                f"unsupported {image.format}: 16 bits are kept only for gray or RGB, without alpha"
            )
        pixels = found[..., 2::-1]
    if not np.array_equal(pixels, narrow := np.nan_to_num(pixels).clip(0, 65535).astype(np.uint16)):
        raise UnsupportedInputError(
            f"unsupported {image.format}: its pixels are not whole numbers from 0 to 65535"
        )
    return narrow


def _read(data: bytes, flags: int) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if pixels is None:
        raise BadInputError(f"corrupt {kinds.identify(data)}: its 16-bit pixels do not decode")
    return pixels
