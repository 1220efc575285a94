"""Checks an image at build time, and converts it if a reader would get it wrong."""

import contextlib
import io
import threading

from PIL import Image

from shardwright.errors import BadInputError
from shardwright.media.image import jpeg, jpeg_header, kinds, pillow, png
from shardwright.schema.field import Field
from shardwright.settings import Settings

_SHRUNK_QUALITY = 90
# For a JPEG that we re-encode unasked: visibly lossless, at a fraction of a PNG's size.
_CONVERTED_QUALITY = 95
_MAX_JPEG_SIDE = 65500
_MAX_PNG_SIDE = 1_000_000  # libpng's default limit, which TensorFlow keeps.
_PLAIN_PNG_MODES = ("RGB", "L", "P", "1")
_MARKED = "given restart markers"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_HUGE = 32_000_000
_ONE_HUGE_IMAGE = threading.Lock()

Prepared = tuple[bytes, str | None]


def prepare_image(data: bytes, settings: Settings) -> Prepared:
    """Returns the bytes to store, and what was done to them if they are not `data`."""
    if settings.restart_markers:
        jpeg.require_restart_support()
    kind = kinds.identify(data)
    if kind == "JPEG":
        header = jpeg.check_header(data)
        with _turn(header.width * header.height):
            stored, change = _prepare_jpeg(data, header, settings)
    else:
        image = pillow.open_image(data, kind)
        with _turn(image.width * image.height):
            stored, change = _prepare_other(data, kind, image, settings)
    if settings.restart_markers and (marked := jpeg.with_restart_markers(stored)):
        return marked, f"{change} and {_MARKED}" if change else _MARKED
    return stored, change


def _turn(pixels: int) -> contextlib.AbstractContextManager[object]:
    """Huge images go one at a time, so that memory does not grow with the number of cores."""
    return _ONE_HUGE_IMAGE if pixels > _HUGE else contextlib.nullcontext()


def _prepare_jpeg(data: bytes, header: jpeg_header.JpegHeader, settings: Settings) -> Prepared:
    size = header.width, header.height
    plain = header.common and header.components in (1, 3)
    change = _wanted_change(size, header.orientation, settings)
    if plain and not change:
        if settings.check == "full":
            jpeg.check_pixels(data, header)
        return data, None
    if plain:
        # Twice the target, so that the last step of the shrinking is done by the better filter.
        shrink = jpeg.largest_shrink(*size, 2 * (settings.short_side or max(size)))
        picture = Image.fromarray(jpeg.decode(data, header, shrink))
    else:
        if header.common:
            jpeg.check_pixels(data, header)
        picture = pillow.to_rgb(pillow.open_image(jpeg_header.tidied(data), "JPEG"))
    stored = _encode(picture, size, header.orientation, settings, lossless=False)
    return stored, change or "converted from CMYK or a rare JPEG coding"


def _prepare_other(data: bytes, kind: str, image: Image.Image, settings: Settings) -> Prepared:
    if kind == "PNG":
        _check_png(data, image, settings)
        orientation = jpeg_header.exif_orientation(png.exif(data))
    else:
        pillow.load(image)  # This turns a TIFF upright, and drops its tag.
        with pillow.blaming_the_file(kind):
            orientation = image.getexif().get(jpeg_header.ORIENTATION_TAG, 1)
    change = _wanted_change(image.size, orientation, settings)
    if not change and _is_plain_png(image):
        if settings.check == "full":
            pillow.load(image)
        return data, None
    stored = _encode(pillow.to_rgb(image), image.size, orientation, settings, lossless=True)
    return stored, change or f"converted from {kind} to RGB PNG"


def _check_png(data: bytes, image: Image.Image, settings: Settings) -> None:
    if settings.check == "full":
        png.check_checksums(data)
    if max(image.size) > _MAX_PNG_SIDE:
        raise BadInputError(f"the PNG has a side of over {_MAX_PNG_SIDE} pixels")


def _is_plain_png(image: Image.Image) -> bool:
    return (
        image.format == "PNG"
        and image.mode in _PLAIN_PNG_MODES
        and "transparency" not in image.info
        and not getattr(image, "is_animated", False)
    )


def _wanted_change(size: tuple[int, int], orientation: int, settings: Settings) -> str | None:
    if _target_size(size, settings) != size:
        return "shrunk"
    if settings.quality is not None:
        return "re-encoded"
    if orientation in _UPRIGHT and not settings.keep_orientation:
        return "turned upright"
    return None


def _target_size(size: tuple[int, int], settings: Settings) -> tuple[int, int]:
    if settings.short_side is None or min(size) <= settings.short_side:
        return size
    scale = settings.short_side / min(size)
    return round(size[0] * scale), round(size[1] * scale)


def _encode(
    picture: Image.Image,
    original_size: tuple[int, int],
    orientation: int,
    settings: Settings,
    lossless: bool,
) -> bytes:
    size = _target_size(original_size, settings)
    if picture.size != size:
        picture = picture.resize(size, Image.Resampling.BICUBIC)
    exif = Image.Exif()
    if orientation in _UPRIGHT and settings.keep_orientation:
        exif[jpeg_header.ORIENTATION_TAG] = orientation
    elif orientation in _UPRIGHT:
        picture = picture.transpose(_UPRIGHT[orientation])
    picture.info.clear()  # Profiles and comments describe the old bytes.
    options: dict[str, object]
    if settings.quality is not None or size != original_size:
        options = {"format": "JPEG", "quality": settings.quality or _SHRUNK_QUALITY}
    elif lossless:
        options = {"format": "PNG", "compress_level": 3}
    else:
        options = {"format": "JPEG", "quality": _CONVERTED_QUALITY, "subsampling": "4:4:4"}
    limit = _MAX_JPEG_SIDE if options["format"] == "JPEG" else _MAX_PNG_SIDE
    if max(size) > limit:
        raise BadInputError(f"it has a side of over {limit} pixels, too long to store")
    out = io.BytesIO()
    picture.save(out, str(options.pop("format")), exif=exif.tobytes() if exif else b"", **options)
    return out.getvalue()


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
