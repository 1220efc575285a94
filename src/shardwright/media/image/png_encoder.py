"""Encodes arrays as PNG, several times as fast as TensorFlow or Pillow and about as compactly."""

import struct
from collections.abc import Iterator

import cv2
import numpy as np
from isal import isal_zlib

from shardwright.errors import BadInputError

_ONLY_FILTERED = (
    cv2.IMWRITE_PNG_COMPRESSION,
    0,
    cv2.IMWRITE_PNG_FILTER,
    cv2.IMWRITE_PNG_FILTER_PAETH,
)
_THOROUGH = (cv2.IMWRITE_PNG_COMPRESSION, 6, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_ALL_FILTERS)
_TO_OPENCV_ORDER = {3: cv2.COLOR_RGB2BGR, 4: cv2.COLOR_RGBA2BGRA}
_MAX_SIDE = 1_000_000  # This is libpng's limit.
_FLAT_RATIO = 4
_HEADER_SIZE = 33  # The signature and the IHDR chunk.
_CHUNK_HEAD, _CRC = struct.Struct(">I4s"), struct.Struct(">I")


def can_encode(pixels: np.ndarray) -> bool:
    """Whether `pixels` is height x width x 1, 3 or 4 channels, of 8 or 16 bits."""
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4):
        return False
    is_usual_size = 0 < pixels.nbytes < 1 << 30 and max(pixels.shape) <= _MAX_SIDE
    return pixels.dtype in (np.uint8, np.uint16) and is_usual_size


def encode_png(pixels: np.ndarray) -> bytes:
    """Encodes without loss, and without holding the GIL.

    OpenCV only filters the rows. ISA-L compresses them, in a quarter of the time of zlib's fastest
    setting.
    """
    pixels = np.ascontiguousarray(pixels)
    if (order := _TO_OPENCV_ORDER.get(pixels.shape[2])) is not None:
        pixels = cv2.cvtColor(pixels, order)
    filtered = _with_opencv(pixels, _ONLY_FILTERED)
    data = isal_zlib.compress(isal_zlib.decompress(b"".join(_image_data(filtered))), 1)
    # A flat image, such as a simulator's, gains the most from more effort and costs the least.
    if _FLAT_RATIO * len(data) < pixels.nbytes:
        return bytes(_with_opencv(pixels, _THOROUGH))
    return b"".join([filtered[:_HEADER_SIZE], *_chunk(b"IDAT", data), *_chunk(b"IEND", b"")])


def _with_opencv(pixels: np.ndarray, options: tuple[int, ...]) -> memoryview:
    succeeded, encoded = cv2.imencode(".png", pixels, options)
    if not succeeded:
        raise BadInputError(f"an image of the shape {pixels.shape} cannot be stored as PNG")
    return encoded.ravel().data


def _image_data(png: memoryview) -> Iterator[memoryview]:
    offset = _HEADER_SIZE
    while offset < len(png):
        size, kind = _CHUNK_HEAD.unpack_from(png, offset)
        offset += _CHUNK_HEAD.size
        if kind == b"IDAT":
            yield png[offset : offset + size]
        offset += size + _CRC.size


def _chunk(kind: bytes, data: bytes) -> tuple[bytes, ...]:
    crc = isal_zlib.crc32(data, isal_zlib.crc32(kind))
    return _CHUNK_HEAD.pack(len(data), kind), data, _CRC.pack(crc)
