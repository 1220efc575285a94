"""The conversions of which a build warns. Their names are counted in the manifest."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

DARKENED = "left with few levels at 8 bits"
FIRST_PAGE = "cut to their first page or frame"
FEWER_BANDS = "stripped of their extra bands"
NOT_TURNED = "not turned upright"
SHRUNK_ALONE = "shrunk without their labels"

_WARNINGS = {
    DARKENED: "These images have over 8 bits but use little of that range, so at 8 bits they are "
    "nearly black or flat. To keep their values, pass --bit-depth 16 to image_folder, or declare "
    "an Image feature of uint16",
    FIRST_PAGE: "These images have several pages or frames, and only the first is stored",
    FEWER_BANDS: "These images have bands besides RGB and alpha, which are not stored",
    NOT_TURNED: "These images have an EXIF orientation, and were not turned, so that they still "
    "match their boxes, keypoints or masks",
    SHRUNK_ALONE: "--short-side shrank these images, but not their masks or any coordinates in "
    "pixels. Omit it unless all coordinates are fractions of the image",
}
_DARK, _FLAT = 64, 16  # Values of up to 14 bits in 16 stay under the first.


def warnings(converted: Mapping[str, int]) -> list[str]:
    """Returns the warnings for a manifest's counts of conversions."""
    counts = {loss: sum(n for how, n in converted.items() if loss in how) for loss in _WARNINGS}
    return [f"{_WARNINGS[loss]} ({count:,} in all)." for loss, count in counts.items() if count]


def has_few_levels(picture: Image.Image) -> bool:
    """Judges an 8-bit picture without its extremes, which may be a sensor's bad pixels."""
    counts = np.reshape(picture.histogram(), (-1, 256)).sum(axis=0).cumsum()
    low, high = np.searchsorted(counts, [0.01 * counts[-1], 0.99 * counts[-1]])
    return bool(high < _DARK or 0 < high - low < _FLAT)
