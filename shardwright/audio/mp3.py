"""The frames of an MP3 file, whose length a decoder otherwise only estimates."""

import re
from typing import NamedTuple

# By whether it is MPEG-1.
_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_ROOMY_BITRATE = 0x90


class Frames(NamedTuple):
    start: int
    end: int  # Past the end of the file if it is cut short. What follows is taken for a tag.
    number: int
    samples: int


def states_its_length(data: bytes) -> bool:
    start = _after_id3(data)
    return re.search(rb"Xing|Info", data[start : start + 64]) is not None


def walk(data: bytes) -> Frames:
    start = end = _after_id3(data)
    number = 0
    while size := _frame_size(data[end : end + 4]):
        end += size
        number += 1
    return Frames(
        start,
        end,
        number,
        number and number * (1152 if _is_mpeg1(data[start : start + 4]) else 576),
    )


def is_unbroken(data: bytes) -> bool:
    """Whether only padding or a tag follows its run of frames, so that they give its length."""
    frames = walk(data)
    rest = data[frames.end :].lstrip(b"\0")
    is_tag = rest.startswith((b"APETAGEX", b"LYRICS")) or (rest[:3] == b"TAG" and len(rest) < 512)
    # A decoder trusts a frame only if another follows it, and else looks for a stream within it.
    return frames.number > 1 and (len(rest) < 4 or is_tag)


def with_stated_length(data: bytes) -> bytes:
    """Puts a Xing frame in front. libsndfile stops at its estimate, which can be far too short."""
    frames = walk(data)
    first = data[frames.start : frames.start + 4]
    header = bytes([first[0], first[1] | 1, _ROOMY_BITRATE | first[2] & 0x0C, first[3]])
    is_mono = first[3] >> 6 == 3
    side_info = (17 if is_mono else 32) if _is_mpeg1(first) else (9 if is_mono else 17)
    xing = header + bytes(side_info) + b"Xing\0\0\0\1" + frames.number.to_bytes(4)
    return xing.ljust(_frame_size(header), b"\0") + data[frames.start :]


def _is_mpeg1(header: bytes) -> bool:
    return header[1] >> 3 & 3 == 3


def _frame_size(header: bytes) -> int:
    """0 unless it starts a frame of layer III."""
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return 0
    version, rate = header[1] >> 3 & 3, header[2] >> 2 & 3
    kilobits = _KILOBITS[_is_mpeg1(header)][header[2] >> 4]
    if not kilobits or rate == 3 or version not in _RATES:
        return 0
    per_kilobit = 144_000 if _is_mpeg1(header) else 72_000
    return per_kilobit * kilobits // _RATES[version][rate] + (header[2] >> 1 & 1)


def _after_id3(data: bytes) -> int:
    if not data.startswith(b"ID3"):
        return 0
    end = 10 + sum((byte & 127) << 7 * (3 - place) for place, byte in enumerate(data[6:10]))
    return end + len(padding := data[end : end + 65536]) - len(padding.lstrip(b"\0"))
