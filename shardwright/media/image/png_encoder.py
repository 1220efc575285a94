"""Encodes arrays as PNG, several times as fast as TensorFlow or Pillow and about as compactly."""

import cv2
import numpy as np

from shardwright.errors import BadInputError

_PAETH = (cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_PAETH)
_RUN_LENGTH = (
    cv2.IMWRITE_PNG_COMPRESSION,
    1,
    cv2.IMWRITE_PNG_STRATEGY,
    cv2.IMWRITE_PNG_STRATEGY_RLE,
    *_PAETH,
)
_FAST = (cv2.IMWRITE_PNG_COMPRESSION, 1, *_PAETH)
_THOROUGH = (cv2.IMWRITE_PNG_COMPRESSION, 6, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_ALL_FILTERS)
_TO_OPENCV_ORDER = {3: cv2.COLOR_RGB2BGR, 4: cv2.COLOR_RGBA2BGRA}
_MAX_SIDE = 1_000_000  # This is libpng's limit.
_SAMPLE_ROWS = 8
_FLAT_RATIO = 4


def can_encode(pixels: np.ndarray) -> bool:
    """Whether `pixels` is height x width x 1, 3 or 4 channels, of 8 or 16 bits."""
    has_shape = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)
    return (
        has_shape
        and pixels.dtype in (np.uint8, np.uint16)
        and pixels.size > 0
        and max(pixels.shape) <= _MAX_SIDE
    )


def encode_png(pixels: np.ndarray) -> bytes:
    """Encodes without loss, and without holding the GIL.

    Run-length coding is the fastest, and the best for photos, but it cannot see a repeated
    texture. So a few rows are coded in both ways first.
    """
    pixels = np.ascontiguousarray(pixels)
    if (order := _TO_OPENCV_ORDER.get(pixels.shape[2])) is not None:
        pixels = cv2.cvtColor(pixels, order)
    sample = pixels[len(pixels) // 2 :][:_SAMPLE_ROWS]
    is_photo = len(_encode(sample, _RUN_LENGTH)) <= len(_encode(sample, _FAST))
    encoded = _encode(pixels, _RUN_LENGTH if is_photo else _FAST)
    # A flat image, such as a simulator's, gains the most from more effort and costs the least.
    if _FLAT_RATIO * len(encoded) < pixels.nbytes:
        encoded = _encode(pixels, _THOROUGH)
    return encoded.tobytes()


def _encode(pixels: np.ndarray, options: tuple[int, ...]) -> np.ndarray:
    succeeded, encoded = cv2.imencode(".png", pixels, options)
    if not succeeded:
        raise BadInputError(f"an image of the shape {pixels.shape} cannot be stored as PNG")
    return encoded
