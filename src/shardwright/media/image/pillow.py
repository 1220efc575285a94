"""Opens any kind of image with Pillow, reads its orientation, and converts any mode to RGB."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin

from shardwright.errors import BadInputError, UnsupportedInputError
from shardwright.media.image import kinds, png, tiff

ORIENTATION_TAG = 0x0112
# How to turn an image of each orientation upright, and how to turn it back.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
BACK = {**UPRIGHT, 6: UPRIGHT[8], 8: UPRIGHT[6]}

_STRIP_ROWS = 64
_MAX_JPEG_EXIF = 1 << 16
_DECODER_BYTES_PER_PIXEL = 24  # No decoder of ours needs more at once.
_UNSUPPORTED = re.compile(r"unsupported|not supported|cannot handle|not available", re.IGNORECASE)
_16_BIT_PPM = re.compile(rb"P[36]\s+\d+\s+\d+\s+(?:\d{4,}|[3-9]\d\d|2[6-9]\d|25[6-9])\s")


@contextlib.contextmanager
def as_bad_input(kind: str | None, pixels: int = 0) -> Iterator[None]:
    """Converts the many types of exception that Pillow's decoders raise for damaged bytes."""
    try:
        yield
    except (BadInputError, MemoryError):
        raise
    except Exception as error:
        require_memory(pixels)
        if _UNSUPPORTED.search(str(error)):
            raise UnsupportedInputError(f"unsupported {kind}: {error}") from error
        state = "truncated" if "truncated" in str(error).lower() else "corrupt"
        raise BadInputError(f"{state} {kind}: {error}") from error


def require_memory(pixels: int) -> None:
    """Raises MemoryError if an image of this size could not be decoded now.

    Several decoders report a failed allocation as they report damage, so this follows any failure.
    The memory is only reserved, and never touched.
    """
    np.empty(min(pixels, kinds.MAX_PIXELS) * _DECODER_BYTES_PER_PIXEL, np.uint8)


def open_image(data: bytes, kind: str) -> ImageFile.ImageFile:
    """Reads only the header."""
    if kind == "PNG":
        data = png.without_metadata(data)
    with as_bad_input(kind, _webp_pixels(data) if kind == "WEBP" else 0):
        image = _open_tiff(data) if kind == "TIFF" else _reader(kind)(io.BytesIO(data), "")
    kinds.check_size(*image.size)
    return image


def load(image: Image.Image) -> None:
    """Decodes the first frame."""
    with as_bad_input(image.format, image.width * image.height):
        image.load()


def has_over_eight_bits(data: bytes, image: Image.Image) -> bool:
    """Pillow opens 16-bit color as 8-bit RGB."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return tiff.bits(image.tag_v2) > 8
    if image.format == "PNG":
        return png.bit_depth(data) > 8
    return image.mode[0] in "IF" or _16_BIT_PPM.match(data) is not None


def tag_of(image: Image.Image) -> int:
    """Returns the orientation. It must be read before `load`, which turns a TIFF upright."""
    with as_bad_input(image.format):
        return image.getexif().get(ORIENTATION_TAG, 1)


def transposed(pixels: np.ndarray, method: Image.Transpose) -> np.ndarray:
    """Turns [height, width, channels] a channel at a time, since Pillow has no 16-bit color."""
    planes = (Image.fromarray(plane) for plane in pixels.transpose(2, 0, 1))
    return np.dstack([np.asarray(plane.transpose(method)) for plane in planes])


def _reader(kind: str) -> Callable[[io.BytesIO, str], ImageFile.ImageFile]:
    """Image.open is not used, since it warns at half of our pixel limit."""
    if kind == "HEIF":
        import pillow_heif  # Late: it is slow to load.

        return pillow_heif.HeifImageFile
    Image.init()
    return Image.OPEN[kind][0]


def _open_tiff(data: bytes) -> ImageFile.ImageFile:
    tags = tiff.read_tags(data)
    tiff.reject_camera_raw(tags)
    try:
        return TiffImagePlugin.TiffImageFile(io.BytesIO(data), "")
    except SyntaxError:
        tiff.reject_if_complete(tags, len(data))
        raise


def _webp_pixels(data: bytes) -> int:
    """Reads the size from the header, since libwebp allocates the picture as it opens the file."""
    at, bits, step = {b"X": (24, 24, 24), b"L": (21, 14, 14)}.get(data[15:16], (26, 14, 16))
    sides = int.from_bytes(data[at : at + 6], "little")
    return (sides % 2**bits + 1) * ((sides >> step) % 2**bits + 1)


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
        raise UnsupportedInputError(
            f"its pixels run from {values.min():g} to {values.max():g}, not within 0 to {white}; "
            "convert it to 8 or 16 bits"
        )
    scaled = np.empty(values.shape, np.uint8)
    for row in range(0, len(values), _STRIP_ROWS):  # Strips bound the memory of the floats.
        scaled[row : row + _STRIP_ROWS] = np.rint(values[row : row + _STRIP_ROWS] * (255 / white))
    return Image.fromarray(scaled)
