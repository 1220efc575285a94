"""Checks an image at build time, and converts it if a reader would decode it wrongly."""

import contextlib
import io
from typing import NamedTuple

import numpy as np
from PIL import Image, TiffImagePlugin

from shardwright.errors import BadInputError
from shardwright.media.base import MediaOptions, Prepared
from shardwright.media.image import jpeg, kinds, losses, pillow, png
from shardwright.util import forking

_SHRUNK_QUALITY = 90
# This is for a JPEG that must be converted. It is visually lossless, and far smaller than a PNG.
_CONVERTED_QUALITY = 95
_MAX_JPEG_SIDE = 65500
_MAX_PNG_SIDE = 1_000_000  # libpng's default limit, which TensorFlow keeps.
_PLAIN_PNG_MODES = ("RGB", "L", "P", "1")
_QUARTER_TURNS = (5, 6, 7, 8)

_HUGE_PIXELS = 32_000_000


class Header(NamedTuple):
    """The width and height of an image's pixels as its file stores them, and its EXIF tag."""

    size: tuple[int, int]
    orientation: int

    @property
    def upright_size(self) -> tuple[int, int]:
        width, height = self.size
        return (height, width) if self.orientation in _QUARTER_TURNS else self.size


def read_header(data: bytes) -> Header:
    kind = kinds.identify(data)
    if kind == "JPEG":
        header = jpeg.check_header(data)
        return Header((header.width, header.height), _orientation_of_jpeg(data, header))
    image = pillow.open_image(data, kind)
    size = image.size
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # Pillow gives its upright size.
        size = image.tag_v2[TiffImagePlugin.IMAGEWIDTH], image.tag_v2[TiffImagePlugin.IMAGELENGTH]
    return Header(size, _orientation_of_other(data, image))


def prepare_image(data: bytes, options: MediaOptions) -> Prepared:
    """Returns the bytes to store, and a description of the change if they are not `data`."""
    if options.restart_markers:
        jpeg.check_restart_support()
    kind = kinds.identify(data)
    if kind == "JPEG":
        header = jpeg.check_header(data)
        with _memory_guard(header.width * header.height):
            stored, change = _prepare_jpeg(data, header, options)
    else:
        image = pillow.open_image(data, kind)
        with _memory_guard(image.width * image.height):
            stored, change = _prepare_other(data, kind, image, options)
    if options.restart_markers and (marked := jpeg.with_restart_markers(stored)):
        return marked, _joined(change, losses.MARKED)
    return stored, change


def _joined(*changes: str | None) -> str | None:
    return " and ".join(filter(None, changes)) or None


def _memory_guard(pixels: int) -> contextlib.AbstractContextManager[object]:
    """Lets one huge image through at a time, so that memory does not grow with the cores."""
    return forking.HUGE_WORK.take() if pixels > _HUGE_PIXELS else contextlib.nullcontext()


def _prepare_jpeg(data: bytes, header: jpeg.JpegHeader, options: MediaOptions) -> Prepared:
    size = header.width, header.height
    plain = header.is_common and header.components in (1, 3)
    orientation = _orientation_of_jpeg(data, header)
    change = _needed_change(size, orientation, options)
    if plain and not change:
        if options.check == "full":
            jpeg.check_pixels(data, header)
        return data, None
    if plain:
        # It decodes at twice the target size, so that the better filter does the last step.
        shrink = jpeg.largest_shrink(*size, 2 * (options.short_side or max(size)))
        whole = jpeg.Box(0, 0, -(-header.width // shrink), -(-header.height // shrink))
        pixels = _resized(jpeg.decode_box(data, header, whole, shrink), target_size(size, options))
        if orientation not in pillow.UPRIGHT:
            return _encode_upright(pixels, options.quality or _SHRUNK_QUALITY), change
        picture = Image.fromarray(pixels)
    else:
        if header.is_common:
            jpeg.check_pixels(data, header)
        picture = pillow.to_rgb(pillow.open_image(jpeg.normalize_header(data), "JPEG"))
    stored = _encode(picture, size, orientation, options, lossless=False)
    return stored, change or "converted from CMYK or a rare JPEG coding"


def _prepare_other(data: bytes, kind: str, image: Image.Image, options: MediaOptions) -> Prepared:
    if kind == "PNG":
        _check_png(data, image, options)
    orientation = _orientation_of_other(data, image)
    lost = _joined(*losses.left_out(image))
    is_turned = kind == "TIFF" and orientation in pillow.UPRIGHT  # Pillow does that as it loads.
    if is_turned and not options.keep_orientation:
        orientation, is_turned = 1, False
    is_deep = pillow.has_over_eight_bits(data, image)
    change = _needed_change(image.size, orientation, options)
    is_kept = not change and _is_plain_png(image)
    if is_kept and not is_deep:
        if options.check == "full":
            pillow.load(image)
        return data, lost
    picture = pillow.to_rgb(image)
    if is_deep and losses.is_darkened(data, image, picture):
        lost = _joined(lost, losses.DARKENED)
    if is_kept:
        return data, lost
    if is_turned:
        picture = picture.transpose(pillow.BACK[orientation])
    # A phone's photo would be ten times as large as a PNG.
    stored = _encode(picture, picture.size, orientation, options, lossless=kind != "HEIF")
    new_kind = "JPEG" if kind == "HEIF" else "RGB PNG"
    return stored, _joined(change or f"converted from {kind} to {new_kind}", lost)


def _orientation_of_jpeg(data: bytes, header: jpeg.JpegHeader) -> int:
    return pillow.orientation(data[header.exif]) if header.exif else 1


def _orientation_of_other(data: bytes, image: Image.Image) -> int:
    return pillow.orientation(png.exif(data)) if image.format == "PNG" else pillow.tag_of(image)


def _check_png(data: bytes, image: Image.Image, options: MediaOptions) -> None:
    if options.check == "full":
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


def _needed_change(size: tuple[int, int], orientation: int, options: MediaOptions) -> str | None:
    if target_size(size, options) != size:
        return "shrunk"
    if options.quality is not None:
        return "re-encoded"
    if orientation in pillow.UPRIGHT and not options.keep_orientation:
        return "turned upright"
    return None


def target_size(size: tuple[int, int], options: MediaOptions) -> tuple[int, int]:
    """Returns the width and the height that `short_side` gives an image."""
    if options.short_side is None or min(size) <= options.short_side:
        return size
    scale = options.short_side / min(size)
    return round(size[0] * scale), round(size[1] * scale)


def _resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Returns RGB pixels at this width and height. The extension gives what Pillow does."""
    given_size = pixels.shape[1], pixels.shape[0]
    if size == given_size:
        return pixels
    pixels, out = np.ascontiguousarray(pixels), np.empty((size[1], size[0], 3), np.uint8)
    if jpeg.fast_path and jpeg.fast_path.resize_bicubic(pixels, given_size, out, size):
        return out
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def _encode_upright(pixels: np.ndarray, quality: int) -> bytes:
    """Returns the JPEG that `_encode` would. Unlike Pillow, OpenCV releases the GIL for it."""
    import cv2  # Late: it is slow to load.

    swapped = np.empty(pixels.shape, np.uint8)
    cv2.mixChannels([pixels], [swapped], [0, 2, 1, 1, 2, 0])  # `cvtColor` would start threads.
    is_done, encoded = cv2.imencode(".jpg", swapped, [cv2.IMWRITE_JPEG_QUALITY, quality])
    if not is_done:  # A JPEG's pixels always fit in another.
        raise MemoryError("OpenCV could not encode a JPEG")
    return encoded.tobytes()


def _encode(
    picture: Image.Image,
    original_size: tuple[int, int],
    orientation: int,
    options: MediaOptions,
    lossless: bool,
) -> bytes:
    size = target_size(original_size, options)
    if picture.size != size:
        picture = picture.resize(size, Image.Resampling.BICUBIC)
    exif = Image.Exif()
    if orientation in pillow.UPRIGHT and options.keep_orientation:
        exif[pillow.ORIENTATION_TAG] = orientation
    elif orientation in pillow.UPRIGHT:
        picture = picture.transpose(pillow.UPRIGHT[orientation])
    picture.info.clear()  # Profiles and comments describe the old bytes.
    save_options: dict[str, object]
    if options.quality is not None or size != original_size:
        save_options = {"format": "JPEG", "quality": options.quality or _SHRUNK_QUALITY}
    elif lossless:
        save_options = {"format": "PNG", "compress_level": 3}
    else:
        save_options = {"format": "JPEG", "quality": _CONVERTED_QUALITY, "subsampling": "4:4:4"}
    limit = _MAX_JPEG_SIDE if save_options["format"] == "JPEG" else _MAX_PNG_SIDE
    if max(size) > limit:
        raise BadInputError(f"it has a side of over {limit} pixels, too long to store")
    out = io.BytesIO()
    picture.save(
        out, str(save_options.pop("format")), exif=exif.tobytes() if exif else b"", **save_options
    )
    return out.getvalue()
