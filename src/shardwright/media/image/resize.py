"""Resizes RGB pixels bilinearly with OpenCV and Pillow. native/resize.h does the same, faster."""

import cv2
import numpy as np
from PIL import Image

_VECTOR = 16

# The left, top, right and bottom of the part to resize. They may be fractions of a pixel.
Edges = tuple[float, float, float, float]


def resize_into(
    out: np.ndarray, pixels: np.ndarray, edges: Edges, flip: bool, antialias: bool
) -> None:
    height, width, _ = out.shape
    if antialias and (pixels.shape[0] > height or pixels.shape[1] > width):
        resized = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR, edges)
        pixels, edges = np.asarray(resized), (0, 0, width, height)
    _warp_into(out, pixels, edges, flip)


def _warp_into(out: np.ndarray, pixels: np.ndarray, edges: Edges, flip: bool) -> None:
    """OpenCV's affine warp takes a third of the time of its resize, and can also flip."""
    height, width, _ = out.shape
    left, top, right, bottom = edges
    step_x, step_y = (right - left) / width, (bottom - top) / height
    first_x = right - (step_x + 1) / 2 if flip else left + (step_x - 1) / 2
    first_y = top + (step_y - 1) / 2
    to_source = np.array([[-step_x if flip else step_x, 0, first_x], [0, step_y, first_y]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    # IPP, and OpenCV's code for the columns after its last whole vector, each round differently.
    uses_ipp, size = cv2.ipp.useIPP(), (width + -width % _VECTOR, height)
    cv2.ipp.setUseIPP(False)  # This affects only the current thread.
    out[:] = cv2.warpAffine(pixels, to_source, size, None, flags, cv2.BORDER_REPLICATE)[:, :width]
    cv2.ipp.setUseIPP(uses_ipp)
