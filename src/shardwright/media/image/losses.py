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


def has_few_levels(picture: Image.Image) -> bool:
    """Judges an 8-bit picture without its extremes, which may be a sensor's bad pixels."""
    counts = np.reshape(picture.histogram(), (-1, 256)).sum(axis=0).cumsum()
    low, high = np.searchsorted(counts, [0.01 * counts[-1], 0.99 * counts[-1]])
    return bool(high <= _DARK or 0 < high - low < _FLAT)
