"""Chooses a crop of an image, and decodes only as much of the image as the crop needs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from shardwright.media.image import jpeg, kinds, png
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


class Crop(NamedTuple):
    choose: Callable[[int, int], Box]  # It takes an image's width and height.
    flip: bool
    antialias: bool = False


class Task(NamedTuple):
    """Describes how to fill `out`, in the form that the C extension takes."""

    source: Any  # A JPEG, a PNG or, with a `shrink` of 0, the pixels of the box.
    box: Box  # It covers the crop, in the image at 1/`shrink` of its size.
    shrink: int
    edges: Edges  # Those of the crop, within the box.
    flip: bool
    antialias: bool
    out: np.ndarray  # It is contiguous, and of [height, width, 3].
    shape: tuple[int, ...]  # Its height and width.


def plan(out: np.ndarray, data: bytes, crop: Crop) -> Task | None:
    """Returns the task for a JPEG or a PNG. Any other image is decoded at once, and leaves none."""
    kind = kinds.sniff(data)
    if kind == "PNG":
        size = png.size(data)
        kinds.check_size(*size)
        box = crop.choose(*size)
        edges: Edges = 0, 0, box.right - box.left, box.bottom - box.top
        return Task(data, box, 1, edges, crop.flip, crop.antialias, out, out.shape[:2])
    if kind != "JPEG":
        crop_into(out, decode_image(data), crop)
        return None
    size = jpeg.read_size(data)
    kinds.check_size(*size)
    left, top, right, bottom = crop.choose(*size)
    height, width = shape = out.shape[:2]
    # JPEG's own scaling is a cruder filter than antialiasing promises.
    margin = 4 if crop.antialias else 1
    shrink = min(
        jpeg.largest_shrink(right - left, right - left, margin * width),
        jpeg.largest_shrink(bottom - top, bottom - top, margin * height),
    )
    x, y = left // shrink, top // shrink
    cover = Box(x, y, -(-right // shrink), -(-bottom // shrink))
    edges = left / shrink - x, top / shrink - y, right / shrink - x, bottom / shrink - y
    return Task(data, cover, shrink, edges, crop.flip, crop.antialias, out, shape)


def run_natively(tasks: Sequence[Task | None]) -> list[Task | None]:
    """Runs the tasks in one call of the C extension. Those that it declines are left in place."""
    if not jpeg.fast_path:
        return list(tasks)
    done = iter(jpeg.fast_path.decode_crops([task for task in tasks if task]))
    return [None if not task or next(done) else task for task in tasks]


def finish(task: Task | None) -> None:
    """Runs a task that the C extension left. It raises the error of a damaged file."""
    if task:
        pixels = task.source
        if task.shrink and kinds.sniff(pixels) == "PNG":
            left, top, right, bottom = task.box
            pixels = np.ascontiguousarray(decode_image(pixels)[top:bottom, left:right])
        elif task.shrink:
            pixels = jpeg.decode_box(pixels, jpeg.read_header(pixels), task.box, task.shrink)
        resize_into(task.out, pixels, task.edges, task.flip, task.antialias)


def decode_into(
    out: np.ndarray,
    data: bytes,
    choose: Callable[[int, int], Box],
    flip: bool,
    antialias: bool = False,
) -> None:
    """Fills `out` with the crop of one image that `choose(width, height)` picks."""
    finish(*run_natively([plan(out, data, Crop(choose, flip, antialias))]))


def crop_into(out: np.ndarray, pixels: np.ndarray, crop: Crop) -> None:
    """Does what `decode_into` does, for an image that is already decoded."""
    left, top, right, bottom = box = crop.choose(pixels.shape[1], pixels.shape[0])
    part = np.ascontiguousarray(pixels[top:bottom, left:right])
    edges = 0, 0, right - left, bottom - top
    task = Task(part, box, 0, edges, crop.flip, crop.antialias, out, out.shape[:2])
    finish(*run_natively([task]))


def turn_off_opencv_threads() -> None:
    """OpenCV's pool busy-waits, which takes cores from the loader's threads."""
    cv2.setNumThreads(0)
