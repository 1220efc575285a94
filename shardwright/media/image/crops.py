"""Chooses a crop of an image, and decodes only as much of the image as the crop needs."""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from shardwright.media.image import jpeg, kinds
from shardwright.media.image.decode import decode_image
from shardwright.media.image.jpeg import Box
from shardwright.media.image.resize import Edges, resize_into

AREA = (0.05, 1.0)
ASPECT_RATIO = (0.75, 1.33)

_TRIES = 10
DRAWS = 2 + 2 * _TRIES  # The number of random draws that `random_box` takes.


def random_box(
    draws: Sequence[float],
    width: int,
    height: int,
    scale: tuple[float, float] = AREA,
    ratio: tuple[float, float] = ASPECT_RATIO,
) -> Box:
    """Returns an Inception-style crop, from `DRAWS` numbers in [0, 1).

    The fraction of the area is uniform within `scale`, and the aspect ratio is log-uniform within
    `ratio`. A crop that does not fit is drawn again.
    """
    narrowest, widest = math.log(ratio[0]), math.log(ratio[1])
    for attempt in range(2, DRAWS, 2):
        area = width * height * (scale[0] + (scale[1] - scale[0]) * draws[attempt])
        aspect = math.exp(narrowest + (widest - narrowest) * draws[attempt + 1])
        crop_width, crop_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            break
    else:
        crop_width = min(width, max(1, round(height * ratio[1])))
        crop_height = min(height, max(1, round(width / ratio[0])))
    left = int(draws[0] * (width - crop_width + 1))
    top = int(draws[1] * (height - crop_height + 1))
    return Box(left, top, left + crop_width, top + crop_height)


def center_box(width: int, height: int, fraction: float = 1.0, ratio: float = 1.0) -> Box:
    """Returns the largest centered box of the aspect `ratio`, with its sides times `fraction`."""
    crop_width = max(1, round(min(width, height * ratio) * fraction))
    crop_height = max(1, round(min(height, width / ratio) * fraction))
    left, top = (width - crop_width) // 2, (height - crop_height) // 2
    return Box(left, top, left + crop_width, top + crop_height)


def whole_box(width: int, height: int) -> Box:
    return Box(0, 0, width, height)


def decode_into(
    out: np.ndarray,
    data: bytes,
    choose: Callable[[int, int], Box],
    flip: bool,
    antialias: bool = False,
) -> None:
    """Fills `out`, of [height, width, 3], with the crop that `choose(width, height)` picks."""
    if kinds.sniff(data) != "JPEG":
        crop_into(out, decode_image(data), choose, flip, antialias)
        return
    # JPEG's own scaling is a cruder filter than antialiasing promises.
    margin = 4 if antialias else 1
    crop, edges = _decode_jpeg_crop(data, choose, margin * out.shape[1], margin * out.shape[0])
    resize_into(out, crop, edges, flip, antialias)


def crop_into(
    out: np.ndarray,
    pixels: np.ndarray,
    choose: Callable[[int, int], Box],
    flip: bool,
    antialias: bool = False,
) -> None:
    """Does what `decode_into` does, for an image that is already decoded."""
    box = choose(pixels.shape[1], pixels.shape[0])
    crop = pixels[box.top : box.bottom, box.left : box.right]
    resize_into(out, crop, (0, 0, crop.shape[1], crop.shape[0]), flip, antialias)


def turn_off_opencv_threads() -> None:
    """OpenCV's pool busy-waits, which takes cores from the loader's threads."""
    cv2.setNumThreads(0)


def _decode_jpeg_crop(
    data: bytes, choose: Callable[[int, int], Box], min_width: int, min_height: int
) -> tuple[np.ndarray, Edges]:
    """Returns pixels that cover the crop, and the crop's edges in them, which may be fractions."""
    header = jpeg.read_header(data)
    kinds.check_size(header.width, header.height)
    left, top, right, bottom = choose(header.width, header.height)
    shrink = min(
        jpeg.largest_shrink(right - left, right - left, min_width),
        jpeg.largest_shrink(bottom - top, bottom - top, min_height),
    )
    x, y = left // shrink, top // shrink
    cover = Box(x, y, -(-right // shrink), -(-bottom // shrink))
    edges = left / shrink - x, top / shrink - y, right / shrink - x, bottom / shrink - y
    return jpeg.decode_box(data, header, cover, shrink), edges
