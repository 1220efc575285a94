"""The transform that Grain, SPDL and LitData share. simplejpeg and OpenCV release the GIL."""

import math
import pathlib
import random
from collections.abc import Iterator

import cv2
import numpy as np
import simplejpeg

from .job import AREA, ASPECT_RATIO, Job

cv2.setNumThreads(0)


def labeled_files(job: Job) -> Iterator[tuple[pathlib.Path, int]]:
    return ((path, int(path.parent.name)) for path in map(pathlib.Path, job.files))


def transform(data: bytes | memoryview, job: Job) -> np.ndarray:
    """Decodes a JPEG at the smallest scale that leaves its crop as large as the output."""
    pixels = None
    if simplejpeg.is_jpeg(data):
        height, width, *_ = simplejpeg.decode_jpeg_header(data, strict=False)
    else:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
        assert pixels is not None, "OpenCV reads every stored image"
        height, width, _ = pixels.shape
    is_random = job.workload == "crop"
    left, top, across, down = _random_box(width, height) if is_random else (0, 0, width, height)
    if pixels is None:
        # libjpeg-turbo is fast only at 1/2, 1/4 and 1/8.
        shrink = next((n for n in (8, 4, 2) if min(across, down) >= n * job.size), 1)
        smallest = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)}
        pixels = simplejpeg.decode_jpeg(data, strict=False, **smallest)
    # One affine warp crops, resizes and flips, in less time than `cv2.resize` takes.
    scale, flip = pixels.shape[1] / width, is_random and random.random() < 0.5
    step_x = (-across if flip else across) * scale / job.size
    step_y = down * scale / job.size
    x, y = (left + across * flip) * scale + (step_x - 1) / 2, top * scale + (step_y - 1) / 2
    return cv2.warpAffine(
        pixels,
        np.array([[step_x, 0, x], [0, step_y, y]]),
        (job.size, job.size),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def _random_box(width: int, height: int) -> tuple[int, int, int, int]:
    for _ in range(10):
        area = width * height * random.uniform(*AREA)
        ratio = math.exp(random.uniform(*map(math.log, ASPECT_RATIO)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            return random.randint(0, width - across), random.randint(0, height - down), across, down
    return 0, 0, width, height
