"""Reads the chunks of a WAV file, which can hold many codecs besides plain samples."""

from typing import NamedTuple

MPEG_CODECS = (0x50, 0x55)
# PCM, Microsoft's ADPCM, floats, A-law, mu-law, IMA ADPCM, GSM, NMS ADPCM and G.721.
LIBSNDFILE_CODECS = (1, 2, 3, 6, 7, 0x11, 0x31, 0x38, 0x40)
_EXTENSIBLE = 0xFFFE
# A program that writes to a pipe cannot know the size, and states one of these.
_UNKNOWN_SIZES = (range(0x7F00_0000, 0x8000_0100), range(0xFFFF_F000, 0x1_0000_0100))


class Chunk(NamedTuple):
    start: int  # The offset of its content.
    size: int  # As it is stated.


def is_unknown_size(size: int) -> bool:
    return any(size in sizes for sizes in _UNKNOWN_SIZES)


def find_chunk(data: bytes, name: bytes) -> Chunk | None:
    """Returns the first chunk of that name, if the file is a little-endian WAV that has one."""
    at = 12 if data.startswith((b"RIFF", b"RF64")) else len(data)
    while at + 8 <= len(data):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        if data.startswith(name, at):
            return Chunk(at + 8, size)
        at += 8 + size + size % 2
    return None


def codec_of(data: bytes) -> int | None:
    """Returns the number of its codec, if it states one."""
    chunk = find_chunk(data, b"fmt ")
    if not chunk or chunk.start + chunk.size > len(data):
        return None
    codec = int.from_bytes(data[chunk.start : chunk.start + 2], "little")
    if codec == _EXTENSIBLE:
        return int.from_bytes(data[chunk.start + 24 : chunk.start + 26], "little")
    return codec


def is_truncated(data: bytes) -> bool:
    chunk = find_chunk(data, b"data")
    return not chunk or (chunk.start + chunk.size > len(data) and not is_unknown_size(chunk.size))
