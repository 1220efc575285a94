"""Reads a PNG's chunks."""

import zlib
from collections.abc import Iterator

from shardwright.errors import BadInputError

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_SIGNATURE_SIZE = len(SIGNATURE)
_END = b"\0\0\0\0IEND\xaeB`\x82"
_METADATA = (b"iCCP", b"iTXt", b"tEXt", b"zTXt", b"eXIf")


def without_metadata(data: bytes) -> bytes:
    """Returns the same image. Pillow rejects a valid file whose text or profile is over 1 MB."""
    kept = [chunk for kind, chunk in _chunks(data) if kind not in _METADATA]
    return b"".join([data[:_SIGNATURE_SIZE], *kept])


def size(data: bytes) -> tuple[int, int]:
    return int.from_bytes(data[16:20]), int.from_bytes(data[20:24])


def bit_depth(data: bytes) -> int:
    return data[24]


def is_eight_bit_without_alpha(data: bytes) -> bool:
    # These are the bit depth, and the color types gray and RGB.
    return data[24:26] in (b"\x08\x00", b"\x08\x02")


def holds_plainly(data: bytes, channels: int | None, bits: int) -> bool:
    """Whether it is gray or RGB, with exactly these channels and bits."""
    return (data[24], data[25]) == (bits, {1: 0, 3: 2}.get(channels or 0))


def has_palette(data: bytes) -> bool:
    return data[25:26] == b"\3"


def exif(data: bytes) -> bytes:
    found = (bytes(chunk[8:-4]) for kind, chunk in _chunks(data) if kind == b"eXIf")
    return next(found, b"").removeprefix(b"Exif\0\0")


def check_checksums(data: bytes) -> None:
    """Pillow skips the checksums of the pixel data, but TensorFlow verifies them."""
    for kind, chunk in _chunks(data):
        if kind not in _METADATA and zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
            raise BadInputError(f"corrupt PNG: its {kind!r} chunk fails its checksum")


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yields the kind and the bytes of each chunk, up to the end chunk."""
    start = _SIGNATURE_SIZE
    while (end := start + 12 + int.from_bytes(data[start : start + 4])) <= len(data):
        kind = data[start + 4 : start + 8]
        if not kind.isalpha() or (kind == b"IEND" and data[start:end] != _END):
            raise BadInputError(f"corrupt PNG: no valid chunk at byte {start}")
        yield kind, memoryview(data)[start:end]
        if kind == b"IEND":
            return
        start = end
    raise BadInputError("truncated PNG")
