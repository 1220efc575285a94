"""The conversions that lose information. Their names are counted in the manifest."""

from collections.abc import Iterator, Mapping

import numpy as np
from PIL import Image, TiffImagePlugin

from shardwright.media.image import pillow, tiff

DARKENED = "left with few levels at 8 bits"
FIRST_PAGE = "cut to their first page or frame"
FIRST_FRAME = "cut to their first frame"
FEWER_BANDS = "stripped of their extra bands"
MARKED = "given restart markers"
# Only the manifests of earlier releases count these two.
NOT_TURNED = "not turned upright"
SHRUNK_ALONE = "shrunk without their labels"

_REFUSALS = {
    DARKENED: "has over 8 bits but uses little of that range, so at 8 bits it would be nearly "
    "black or flat. To keep its values, pass --bit-depth 16 to image_folder, write image[uint16] "
    "in a table's --schema, or declare an Image of uint16. To store 8 bits, pass --allow-loss",
    FIRST_PAGE: "is a TIFF of several pages. Save each page as a file, or pass --allow-loss to "
    "store only the first",
    FEWER_BANDS: "has bands besides RGB and alpha. Store it as a tensor, or pass --allow-loss to "
    "drop them",
}
_WARNINGS = {
    DARKENED: "These images have over 8 bits but use little of that range, so at 8 bits they are "
    "nearly black or flat",
    FIRST_PAGE: "These images have several pages, and only the first is stored",
    FIRST_FRAME: "These images are animations, and only the first frame is stored",
    FEWER_BANDS: "These images have bands besides RGB and alpha, which are not stored",
    NOT_TURNED: "These images have an EXIF orientation, and were not turned",
    SHRUNK_ALONE: "--short-side shrank these images, but not their masks or any coordinates in "
    "pixels. Unless all coordinates are fractions of the image, build again with --overwrite",
}
_DARK, _FLAT = 64, 16  # Values of up to 14 bits in 16 do not exceed the first.


def refusal(change: str) -> str | None:
    """Returns the end of a sentence on an image, if this change to it needs `--allow-loss`."""
    return next((why for loss, why in _REFUSALS.items() if loss in change), None)


def warnings(converted: Mapping[str, int]) -> list[str]:
    """Returns the warnings for a manifest's counts of conversions."""
    counts = {loss: sum(n for how, n in converted.items() if loss in how) for loss in _WARNINGS}
    return [f"{_WARNINGS[loss]} ({count:,} in all)." for loss, count in counts.items() if count]


def may_have_turned(converted: Mapping[str, int]) -> bool:
    """Whether a build with these counts may have turned an image, as any conversion may."""
    return any(how != MARKED and NOT_TURNED not in how for how in converted)


def left_out(image: Image.Image) -> Iterator[str]:
    """Yields what a file holds besides the picture that Pillow gives. It must not be loaded yet."""
    with pillow.as_bad_input(image.format):
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            if tiff.has_more_pages(image):
                yield FIRST_PAGE
            if tiff.bands(image.tag_v2) > len(image.getbands()):
                yield FEWER_BANDS
        elif getattr(image, "is_animated", False):
            yield FIRST_FRAME


def is_darkened(data: bytes, image: Image.Image, picture: Image.Image) -> bool:
    """Whether an image of over 8 bits is nearly black or flat at 8 bits, and loses values there.

    Args:
      data: the encoded image.
      image: the same, as Pillow loaded it.
      picture: its RGB of 8 bits.
    """
    counts = np.reshape(picture.histogram(), (-1, 256)).sum(axis=0)
    # Black, white and any one bright level may mark pixels that have no data.
    counts[255] = 0
    low, high = _usual_levels(counts[1:])
    is_flat = 0 < high - low < _FLAT
    counts[_DARK + 1 + counts[_DARK + 1 :].argmax()] = 0
    if not is_flat and _usual_levels(counts)[1] > _DARK:
        return False
    levels = _exact_levels(data, image)
    if levels is None:
        return True
    is_rounded = abs(levels - np.rint(levels)) > 0.001
    return bool((is_rounded if is_flat else is_rounded & (levels <= _DARK)).any())


def _usual_levels(counts: np.ndarray) -> np.ndarray:
    """Returns a histogram's range without its extremes, which may be a sensor's bad pixels."""
    return np.searchsorted(counts.cumsum(), np.array([0.01, 0.99]) * counts.sum())


def _exact_levels(data: bytes, image: Image.Image) -> np.ndarray | None:
    """Returns the values on a scale of 0 to 255, or None if they cannot be read."""
    values: np.ndarray | None
    if len(image.getbands()) == 1:
        values = np.asarray(image)
    else:
        import cv2  # Late: it is slow to load. Pillow drops the low bits of colors.

        values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if values is None:
        return None
    return values * np.float32(255 if values.dtype.kind == "f" else 1 / 257)
