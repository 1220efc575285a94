"""Takes media in the forms that TFDS's features take, and gives its encoded bytes."""

import io
import os
from typing import Any

import numpy as np
from PIL import Image

from shardwright.errors import BadInputError
from shardwright.media.image import kinds, pillow, png
from shardwright.schema.field import Field

_PNG_COLOR_TYPE = slice(25, 26)


def encoded_image(field: Field, value: Any) -> bytes:
    data = _encoded_image(field, value)
    is_mask = field.shape and field.shape[-1] == 1 and kinds.sniff(data) == "PNG"
    return _indexes(field, data) if is_mask and data[_PNG_COLOR_TYPE] == b"\3" else data


def _indexes(field: Field, data: bytes) -> bytes:
    """A mask with a palette as a gray one. TensorFlow would give the brightness of its colours."""
    png.check_checksums(data)
    image = pillow.open_image(data, "PNG")
    pillow.load(image)
    indexes = np.asarray(image)
    with pillow.blaming_the_file("PNG"):
        colours = np.asarray(image.convert("RGBA"))[..., :3]
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    if (palette == palette[:, :1]).all() and (colours[..., 0] != indexes).any():
        raise BadInputError(
            f"its {field.name} has a palette of grays, so its values may be the indexes or the "
            "grays; give an array of the ones that you mean"
        )
    return _encoded_image(field, Image.fromarray(indexes))


def _encoded_image(field: Field, value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        if value.dtype != (field.dtype or "uint8") or value.ndim not in (2, 3):
            raise TypeError(
                f"feature {field.name!r} takes {field.dtype or 'uint8'} pixels, not an array of "
                f"{value.dtype} with the shape {value.shape}"
            )
        value = Image.fromarray(value[..., 0] if value.shape[2:] == (1,) else value)
    if isinstance(value, Image.Image):
        out = io.BytesIO()
        lossless = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        value.save(out, "PNG" if lossless else "TIFF")
        return out.getvalue()
    return _content(field, value)


def encoded_audio(field: Field, value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        from shardwright.media.audio import codec  # Late: it loads libsndfile.

        if not field.sample_rate:
            raise TypeError(f"feature {field.name!r} needs a sample_rate in order to take samples")
        return codec.encode(value, field.sample_rate)
    return _content(field, value)


def _content(field: Field, value: Any) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if hasattr(value, "read"):
        return value.read()
    if isinstance(value, str | os.PathLike):
        raise TypeError(
            f"feature {field.name!r} got the path {value}. List that file in the item and give "
            "its entry of `files`, so that a rerun notices when it changes"
        )
    raise TypeError(f"feature {field.name!r} takes bytes or a file, not {type(value).__name__}")
