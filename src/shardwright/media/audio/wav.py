"""Reads the chunks of a WAV file, which can hold many codecs besides plain samples."""

import re
import struct
from typing import NamedTuple

MPEG_CODECS = (0x50, 0x55)
# PCM, Microsoft's ADPCM, floats, A-law, mu-law, IMA ADPCM, GSM, NMS ADPCM and G.721.
LIBSNDFILE_CODECS = (1, 2, 3, 6, 7, 0x11, 0x31, 0x38, 0x40)
_EXTENSIBLE = 0xFFFE
# A program that writes to a pipe cannot know the size, and states one of these.
_UNKNOWN_SIZES = (range(0x7F00_0000, 0x8000_0100), range(0xFFFF_F000, 0x1_0000_0100))
# The header that most programs write. FFmpeg adds its name before the samples.
_PLAIN_HEADER = re.compile(
    rb"RIFF(....)WAVEfmt \x10\0\0\0\x01\0(.{14})"
    rb"(?:LIST\x1a\0\0\0INFOISFT\x0e\0\0\0Lavf[\d.]{9}\0)?data(....)",
    re.DOTALL,
)
_PLAIN_FIELDS = struct.Struct("<IHIIHHI")
_MAX_PLAIN_CHANNELS, _MAX_PLAIN_RATE = 8, 384_000


class Chunk(NamedTuple):
    start: int  # The offset of its content.
    size: int  # As it is stated.


def is_unknown_size(size: int) -> bool:
    return any(size in sizes for sizes in _UNKNOWN_SIZES)


def describe_plain(data: bytes) -> tuple[int, int, int] | None:
    """Returns the rate, the channels and the length of a whole file of integers, or else None.

    Its header is the usual one and agrees with its size. Any bytes are then valid samples.
    """
    header = _PLAIN_HEADER.match(data)
    if not header:
        return None
    fields = _PLAIN_FIELDS.unpack(b"".join(header.groups()))
    riff_size, channels, rate, bytes_per_second, frame_size, bits, size = fields
    is_usual = 0 < channels <= _MAX_PLAIN_CHANNELS and 0 < rate <= _MAX_PLAIN_RATE
    is_usual = is_usual and bits in (8, 16, 24, 32) and frame_size == channels * bits // 8
    is_whole = riff_size + 8 == header.end() + size == len(data)
    if not (is_usual and is_whole and bytes_per_second == rate * frame_size):
        return None
    return (rate, channels, size // frame_size) if size and not size % frame_size else None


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
