"""Prepares an image whose feature fixes its size or its channels, such as a mask."""

from shardwright.errors import BadInputError
from shardwright.images import kinds, pillow, png
from shardwright.images.prepare import Prepared, prepare_image
from shardwright.schema import Field
from shardwright.settings import Settings

_MODES = {("uint8", 1): ("L", "P"), ("uint16", 1): ("I;16",), ("uint8", 4): ("RGBA", "RGB")}


def can_store(dtype: str, channels: int | None) -> bool:
    return (dtype, channels) in (("uint8", 3), *_MODES)


def prepare_shaped(data: bytes, field: Field, settings: Settings) -> Prepared:
    """Only RGB is ever converted: the values of other images are kept, or refused."""
    height, width, channels = field.shape or (None, None, 3)
    stored, change = prepare_image(data, settings) if channels == 3 else (data, None)
    kind = kinds.identify(stored)
    image = pillow.open_image(stored, kind)
    if channels != 3:
        modes = _MODES[field.dtype or "uint8", channels or 0]
        if kind not in ("JPEG", "PNG") or image.mode not in modes:
            raise BadInputError(
                f"its {field.name} is a {kind} of the mode {image.mode}, not a PNG or JPEG of "
                f"the mode {' or '.join(modes)}"
            )
        if settings.check == "full":
            if kind == "PNG":
                png.check_checksums(stored)
            pillow.load(image)
    if height not in (None, image.height) or width not in (None, image.width):
        raise BadInputError(
            f"its {field.name} is {image.height} high and {image.width} wide, which does not fit "
            f"the shape {field.shape}"
        )
    return stored, change
