"""Checks an image at build time, and converts it if a reader would decode it wrongly."""

import contextlib
import io
import threading
from collections.abc import Iterator

from PIL import Image, TiffImagePlugin

from shardwright.errors import BadInputError
from shardwright.media.base import MediaOptions, Prepared
from shardwright.media.image import jpeg, kinds, losses, pillow, png, tiff

_SHRUNK_QUALITY = 90
# This is for a JPEG that must be converted. It is visually lossless, and far smaller than a PNG.
_CONVERTED_QUALITY = 95
_MAX_JPEG_SIDE = 65500
_MAX_PNG_SIDE = 1_000_000  # libpng's default limit, which TensorFlow keeps.
_PLAIN_PNG_MODES = ("RGB", "L", "P", "1")
_MARKED = "given restart markers"

_HUGE_PIXELS = 32_000_000
_ONE_HUGE_IMAGE = threading.Lock()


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
        return marked, _joined(change, _MARKED)
    return stored, change


def _joined(*changes: str | None) -> str | None:
    return " and ".join(filter(None, changes)) or None


def _memory_guard(pixels: int) -> contextlib.AbstractContextManager[object]:
    """Lets one huge image through at a time, so that memory does not grow with the cores."""
    return _ONE_HUGE_IMAGE if pixels > _HUGE_PIXELS else contextlib.nullcontext()


def _prepare_jpeg(data: bytes, header: jpeg.JpegHeader, options: MediaOptions) -> Prepared:
    size = header.width, header.height
    plain = header.is_common and header.components in (1, 3)
    orientation = pillow.orientation(data[header.exif]) if header.exif else 1
    change = _needed_change(size, orientation, options)
    if plain and not change:
        if options.check == "full":
            jpeg.check_pixels(data, header)
        return data, _not_turned(orientation, options)
    if plain:
        # It decodes at twice the target size, so that the better filter does the last step.
        shrink = jpeg.largest_shrink(*size, 2 * (options.short_side or max(size)))
        picture = Image.fromarray(jpeg.decode(data, header, shrink))
    else:
        if header.is_common:
            jpeg.check_pixels(data, header)
        picture = pillow.to_rgb(pillow.open_image(jpeg.normalize_header(data), "JPEG"))
    stored = _encode(picture, size, orientation, options, lossless=False)
    return stored, _joined(
        change or "converted from CMYK or a rare JPEG coding", _not_turned(orientation, options)
    )


def _prepare_other(data: bytes, kind: str, image: Image.Image, options: MediaOptions) -> Prepared:
    if kind == "PNG":
        _check_png(data, image, options)
    orientation = pillow.orientation(png.exif(data)) if kind == "PNG" else pillow.tag_of(image)
    lost = _joined(_not_turned(orientation, options), *_left_out(image))
    is_turned = kind == "TIFF" and orientation in pillow.UPRIGHT  # Pillow does that as it loads.
    if is_turned and not _keeps_orientation(options):
        orientation, is_turned = 1, False
    is_deep = pillow.has_over_eight_bits(data, image)
    change = _needed_change(image.size, orientation, options)
    is_kept = not change and _is_plain_png(image)
    if is_kept and not is_deep:
        if options.check == "full":
            pillow.load(image)
        return data, lost
    picture = pillow.to_rgb(image)
    if is_deep and losses.has_few_levels(picture):
        lost = _joined(lost, losses.DARKENED)
    if is_kept:
        return data, lost
    if is_turned:
        picture = picture.transpose(pillow.BACK[orientation])
    # A phone's photo would be ten times as large as a PNG.
    stored = _encode(picture, picture.size, orientation, options, lossless=kind != "HEIF")
    new_kind = "JPEG" if kind == "HEIF" else "RGB PNG"
    return stored, _joined(change or f"converted from {kind} to {new_kind}", lost)


def _left_out(image: Image.Image) -> Iterator[str]:
    with pillow.as_bad_input(image.format):
        if getattr(image, "is_animated", False):
            yield losses.FIRST_PAGE
        tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
        if tiff.bands(tags) > len(image.getbands()):
            yield losses.FEWER_BANDS


def _keeps_orientation(options: MediaOptions) -> bool:
    return options.keep_orientation or options.has_geometry


def _not_turned(orientation: int, options: MediaOptions) -> str | None:
    is_pinned = options.has_geometry and not options.keep_orientation
    return losses.NOT_TURNED if is_pinned and orientation in pillow.UPRIGHT else None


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
    if _target_size(size, options) != size:
        return losses.SHRUNK_ALONE if options.has_geometry else "shrunk"
    if options.quality is not None:
        return "re-encoded"
    if orientation in pillow.UPRIGHT and not _keeps_orientation(options):
        return "turned upright"
    return None


def _target_size(size: tuple[int, int], options: MediaOptions) -> tuple[int, int]:
    if options.short_side is None or min(size) <= options.short_side:
        return size
    scale = options.short_side / min(size)
    return round(size[0] * scale), round(size[1] * scale)


def _encode(
    picture: Image.Image,
    original_size: tuple[int, int],
    orientation: int,
    options: MediaOptions,
    lossless: bool,
) -> bytes:
    size = _target_size(original_size, options)
    if picture.size != size:
        picture = picture.resize(size, Image.Resampling.BICUBIC)
    exif = Image.Exif()
    if orientation in pillow.UPRIGHT and _keeps_orientation(options):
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
