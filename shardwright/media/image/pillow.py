"""Opens any kind of image with Pillow, reads its orientation, and converts any mode to RGB."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageFile

from shardwright.errors import BadInputError
from shardwright.media.image import kinds, png

ORIENTATION_TAG = 0x0112

_STRIP_ROWS = 64
_MAX_JPEG_EXIF = 1 << 16


@contextlib.contextmanager
def as_bad_input(kind: str | None) -> Iterator[None]:
    """Converts the many types of exception that Pillow's decoders raise for damaged bytes."""
    try:
        yield
    except (BadInputError, MemoryError):
        raise
    except Exception as error:
        state = "truncated" if "truncated" in str(error).lower() else "corrupt"
        raise BadInputError(f"{state} {kind}: {error}") from error


def open_image(data: bytes, kind: str) -> ImageFile.ImageFile:
    """Reads only the header."""
    if kind == "PNG":
        data = png.without_metadata(data)
    Image.init()
    # Image.open is not used, since it warns at half of our pixel limit.
    reader, _ = Image.OPEN[kind]
    with as_bad_input(kind):
        image = reader(io.BytesIO(data), "")
    kinds.check_size(*image.size)
    return image


def load(image: Image.Image) -> None:
    """Decodes the first frame."""
    with as_bad_input(image.format):
        image.load()


def orientation(exif: bytes) -> int:
    """Returns the EXIF orientation. Like image viewers, it treats unreadable EXIF as upright."""
    tags = Image.Exif()
    with contextlib.suppress(BadInputError), as_bad_input("EXIF"):
        # Pillow stops at a value that lies past the end, so truncated EXIF is padded.
        tags.load(exif and exif.ljust(_MAX_JPEG_EXIF, b"\0"))
        return tags.get(ORIENTATION_TAG, 1)
    return 1


def to_rgb(image: Image.Image) -> Image.Image:
    load(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    with as_bad_input(image.format):
        if not image.has_transparency_data:
            return image.convert("RGB")
        image = image.convert("RGBA")
    alpha = image.getchannel("A")
    lowest, highest = alpha.getextrema()
    if lowest == highest:  # A constant alpha channel carries no information.
        return image.convert("RGB")
    picture = Image.new("RGB", image.size, "white")
    picture.paste(image, mask=alpha)
    return picture


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales gray of more than 8 bits, which Pillow's own conversion would clip."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise BadInputError(
            f"its pixels run from {values.min():g} to {values.max():g}, not within 0 to {white}; "
            "convert it to 8 or 16 bits"
        )
    scaled = np.empty(values.shape, np.uint8)
    for row in range(0, len(values), _STRIP_ROWS):  # Strips bound the memory of the floats.
        scaled[row : row + _STRIP_ROWS] = np.rint(values[row : row + _STRIP_ROWS] * (255 / white))
    return Image.fromarray(scaled)
