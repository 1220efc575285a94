"""The codec of image features. It takes the values that TFDS's Image feature takes."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from shardwright.errors import BadInputError
from shardwright.media.base import Codec, MediaOptions, Prepared
from shardwright.media.image import jpeg, kinds, pillow, png
from shardwright.media.image.decode import decode_image, stored_size
from shardwright.media.image.prepare import prepare_image

# Pillow's modes for each dtype and number of channels that can be stored besides 8-bit RGB.
_MODES = {("uint8", 1): ("L", "P"), ("uint16", 1): ("I;16",), ("uint8", 4): ("RGBA", "RGB")}
# The same for the other images that TFDS's own features store. 0 stands for any number.
_MODES_OF_TFDS = {
    ("float32", 1): ("RGBA",),
    ("uint8", 0): ("L", "LA", "P", "RGB", "RGBA"),
}
_MAX_UNCHECKED_VALUES = 1 << 26  # A larger image may be past what readers decode.
_JPEG_QUALITY = 95  # This is TFDS's.


class _ValidPng(bytes):
    """A PNG that a codec has just made to fit its feature, and so need not decode again."""


def can_store(dtype: str, channels: int | None) -> bool:
    return (dtype, channels) in (("uint8", 3), ("uint16", 3), *_MODES)


class ImageCodec(Codec):
    MEASURES = ("width", "height")

    def encode(self, value: Any) -> bytes:
        if isinstance(value, np.ndarray):
            if value.dtype != (self.dtype or "uint8") or value.ndim not in (2, 3):
                raise TypeError(
                    f"feature {self.name!r} takes {self.dtype or 'uint8'} pixels, not an array of "
                    f"{value.dtype} with the shape {value.shape}"
                )
            pixels = np.atleast_3d(value)
            if self.array_format != "jpeg" and (encoded := self._as_png(pixels)):
                return encoded
            value = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if isinstance(value, Image.Image) and self.array_format == "jpeg":
            picture = value if value.mode == "L" else pillow.to_rgb(value)
            picture.save(out := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
            value = out.getvalue()
        elif isinstance(value, Image.Image):
            fits_png = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
            value.save(out := io.BytesIO(), "PNG" if fits_png else "TIFF")
            value = out.getvalue()
        data = super().encode(value)
        is_gray = self.shape and self.shape[-1] == 1 and not self.is_mask
        has_palette = is_gray and kinds.sniff(data) == "PNG" and png.has_palette(data)
        return self._without_palette(data) if has_palette else data

    def prepare(self, data: bytes, options: MediaOptions) -> Prepared:
        """Converts only RGB images. The values of any other image are kept or rejected."""
        if type(data) is _ValidPng and not (options.short_side or options.quality):
            return bytes(data), None
        if not self.shape:
            return prepare_image(data, options)
        height, width, channels = self.shape
        if self._is_deep_color:
            from shardwright.media.image import deep  # Late: it loads OpenCV.

            stored, change = deep.prepare(data, options)
        else:
            stored, change = prepare_image(data, options) if channels == 3 else (data, None)
        kind = kinds.identify(stored)
        image = pillow.open_image(stored, kind)
        if channels != 3:
            modes = {**_MODES, **_MODES_OF_TFDS}[self.dtype or "uint8", channels or 0]
            if kind not in ("JPEG", "PNG") or image.mode not in modes:
                raise BadInputError(
                    f"its {self.name} is a {kind} of the mode {image.mode}, not a PNG or JPEG of "
                    f"the mode {' or '.join(modes)}"
                )
            if options.check == "full":
                if kind == "PNG":
                    png.check_checksums(stored)
                pillow.load(image)
        if height not in (None, image.height) or width not in (None, image.width):
            raise BadInputError(
                f"its {self.name} is {image.height} high and {image.width} wide, which does not "
                f"fit the shape {self.shape}"
            )
        return stored, change

    def vouch(self, values: Sequence[bytes], options: MediaOptions) -> list[bool]:
        changes_all = options.quality is not None or options.restart_markers
        if changes_all or not jpeg.fast_path or self.dtype not in (None, "uint8"):
            return super().vouch(values, options)
        is_full, short_side = options.check == "full", options.short_side or 0
        are_plain = jpeg.fast_path.check_images(list(values), is_full, short_side)
        if not self.shape:
            return are_plain
        pairs = zip(are_plain, values, strict=True)
        return [is_plain and self._fits_shape(data) for is_plain, data in pairs]

    def decode(self, data: bytes) -> np.ndarray:
        if self._is_deep_color:
            from shardwright.media.image import deep

            return deep.decode(data)
        if self.dtype == "float32":  # TFDS stores the bytes of each float as an RGBA pixel.
            return decode_image(data, 4).view(np.float32)
        return decode_image(data, self.shape[-1] if self.shape else 3)

    def measure(self, data: bytes) -> tuple[tuple[int, ...], None]:
        return png.size(data) if data.startswith(png.SIGNATURE) else stored_size(data), None

    @property
    def _is_deep_color(self) -> bool:
        return self.dtype == "uint16" and bool(self.shape) and (self.shape or ())[-1] == 3

    def _fits_shape(self, data: bytes) -> bool:
        """Takes a JPEG, or a PNG without alpha."""
        height, width, channels = self.shape or (None, None, 3)
        is_gray = data.startswith(png.SIGNATURE) and png.holds_plainly(data, 1, 8)
        found_width, found_height = stored_size(data)
        fits = height in (None, found_height) and width in (None, found_width)
        return fits and (channels == 3 or (channels == 1 and is_gray))

    def _as_png(self, pixels: np.ndarray) -> bytes | None:
        from shardwright.media.image import png_encoder  # Late: it loads OpenCV.

        if not png_encoder.can_encode(pixels):
            return None
        shape = zip(self.shape or (None, None, 3), pixels.shape, strict=True)
        fits = all(wanted in (None, size) for wanted, size in shape)
        is_small = pixels.size < _MAX_UNCHECKED_VALUES
        return (_ValidPng if fits and is_small else bytes)(png_encoder.encode_png(pixels))

    def _without_palette(self, data: bytes) -> bytes:
        """Stores the indexes as gray. TensorFlow would return the brightness of the colors."""
        png.check_checksums(data)
        image = pillow.open_image(data, "PNG")
        pillow.load(image)
        indexes = np.asarray(image)
        with pillow.as_bad_input("PNG"):
            colors = np.asarray(image.convert("RGBA"))[..., :3]
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        if (palette == palette[:, :1]).all() and (colors[..., 0] != indexes).any():
            raise BadInputError(
                f"its {self.name} has a palette of grays, so its values may be the indexes or the "
                "grays; give an array of the ones that you mean, or declare it a LabeledImage"
            )
        return self.encode(Image.fromarray(indexes))
