"""Chooses a crop of an image, and decodes only as much of the image as the crop needs."""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np
from PIL import Image

from shardwright.media.image import jpeg, kinds
from shardwright.media.image.decode import decode_image
from shardwright.media.image.jpeg import Box

AREA = (0.05, 1.0)
ASPECT_RATIO = (0.75, 1.33)

_TRIES = 10
DRAWS = 2 + 2 * _TRIES  # The number of random draws that `random_box` takes.
_LOG_RATIO = (math.log(ASPECT_RATIO[0]), math.log(ASPECT_RATIO[1]))

_Edges = tuple[float, float, float, float]


def random_box(draws: Sequence[float], width: int, height: int) -> Box:
    """Returns an Inception-style crop, from `DRAWS` numbers in [0, 1).

    The fraction of the area is uniform, and the aspect ratio is log-uniform. A crop that does not
    fit is drawn again.
    """
    for attempt in range(2, DRAWS, 2):
        area = width * height * (AREA[0] + (AREA[1] - AREA[0]) * draws[attempt])
        ratio = math.exp(_LOG_RATIO[0] + (_LOG_RATIO[1] - _LOG_RATIO[0]) * draws[attempt + 1])
        crop_width, crop_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < crop_width <= width and 0 < crop_height <= height:
            break
    else:
        crop_width = min(width, max(1, round(height * ASPECT_RATIO[1])))
        crop_height = min(height, max(1, round(width / ASPECT_RATIO[0])))
    left = int(draws[0] * (width - crop_width + 1))
    top = int(draws[1] * (height - crop_height + 1))
    return Box(left, top, left + crop_width, top + crop_height)


def center_box(width: int, height: int, fraction: float = 1.0) -> Box:
    """Returns a centered square whose side is `fraction` of the short side."""
    side = max(1, round(min(width, height) * fraction))
    left, top = (width - side) // 2, (height - side) // 2
    return Box(left, top, left + side, top + side)


def whole_box(width: int, height: int) -> Box:
    return Box(0, 0, width, height)


def decode_into(
    out: np.ndarray,
    data: bytes,
    choose: Callable[[int, int], Box],
    flip: bool,
    antialias: bool = False,
) -> None:
    """Fills the square array `out` with the crop that `choose(width, height)` picks."""
    side = out.shape[0]
    if kinds.sniff(data) == "JPEG":
        # JPEG's own scaling is a cruder filter than antialiasing promises.
        crop, edges = _decode_jpeg_crop(data, choose, 4 * side if antialias else side)
    else:
        pixels = decode_image(data)
        box = choose(pixels.shape[1], pixels.shape[0])
        crop = pixels[box.top : box.bottom, box.left : box.right]
        edges = 0, 0, crop.shape[1], crop.shape[0]
    if antialias and max(crop.shape[:2]) > side:
        resized = Image.fromarray(crop).resize((side, side), Image.Resampling.BILINEAR, edges)
        crop, edges = np.asarray(resized), (0, 0, side, side)
    _resize_into(out, crop, edges, flip)


def turn_off_opencv_threads() -> None:
    """OpenCV's pool busy-waits, which takes cores from the loader's threads."""
    cv2.setNumThreads(0)


def _decode_jpeg_crop(
    data: bytes, choose: Callable[[int, int], Box], min_side: int
) -> tuple[np.ndarray, _Edges]:
    """Returns pixels that cover the crop, and the crop's edges in them, which may be fractions."""
    header = jpeg.read_header(data)
    kinds.check_size(header.width, header.height)
    left, top, right, bottom = choose(header.width, header.height)
    shrink = jpeg.largest_shrink(right - left, bottom - top, min_side)
    x, y = left // shrink, top // shrink
    cover = Box(x, y, -(-right // shrink), -(-bottom // shrink))
    edges = left / shrink - x, top / shrink - y, right / shrink - x, bottom / shrink - y
    return jpeg.decode_box(data, header, cover, shrink), edges


def _resize_into(out: np.ndarray, crop: np.ndarray, edges: _Edges, flip: bool) -> None:
    """Resizes bilinearly and flips. OpenCV's affine warp takes a third of the time of a resize."""
    side = out.shape[0]
    left, top, right, bottom = edges
    step_x, step_y = (right - left) / side, (bottom - top) / side
    first_x = right - (step_x + 1) / 2 if flip else left + (step_x - 1) / 2
    first_y = top + (step_y - 1) / 2
    to_crop = np.array([[-step_x if flip else step_x, 0, first_x], [0, step_y, first_y]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    cv2.warpAffine(crop, to_crop, (side, side), out, flags, cv2.BORDER_REPLICATE)
