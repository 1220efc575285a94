"""Opens any kind of image with Pillow, and turns any mode into the right RGB picture."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageFile

from shardwright.errors import BadInputError
from shardwright.media.image import kinds, png

_STRIP_ROWS = 64


@contextlib.contextmanager
def blaming_the_file(kind: str | None) -> Iterator[None]:
    """Pillow's decoders answer damaged bytes with exceptions of many types."""
    try:
        yield
    except (BadInputError, MemoryError):
        raise
    except Exception as error:
        state = "truncated" if "truncated" in str(error).lower() else "corrupt"
        raise BadInputError(f"{state} {kind}: {error}") from error


def open_image(data: bytes, kind: str) -> ImageFile.ImageFile:
    """Reads the header alone."""
    if kind == "PNG":
        data = png.without_metadata(data)
    Image.init()
    # Not Image.open, whose warning starts at half of our limit on pixels.
    reader, _ = Image.OPEN[kind]
    with blaming_the_file(kind):
        image = reader(io.BytesIO(data), "")
    kinds.check_size(*image.size)
    return image


def load(image: Image.Image) -> None:
    """Decodes the first frame."""
    with blaming_the_file(image.format):
        image.load()


def to_rgb(image: Image.Image) -> Image.Image:
    load(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    with blaming_the_file(image.format):
        if not image.has_transparency_data:
            return image.convert("RGB")
        image = image.convert("RGBA")
    alpha = image.getchannel("A")
    least, most = alpha.getextrema()
    if least == most:  # The same everywhere, so it is no part of the picture.
        return image.convert("RGB")
    picture = Image.new("RGB", image.size, "white")
    picture.paste(image, mask=alpha)
    return picture


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep gray, which Pillow's own conversion clips."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise BadInputError(
            f"its pixels run from {values.min():g} to {values.max():g}, not within 0 to {white}; "
            "convert it to 8 or 16 bits"
        )
    scaled = np.empty(values.shape, np.uint8)
    for row in range(0, len(values), _STRIP_ROWS):  # Whole, the floats would take gigabytes.
        scaled[row : row + _STRIP_ROWS] = np.rint(values[row : row + _STRIP_ROWS] * (255 / white))
    return Image.fromarray(scaled)
