"""Counts the frames of an MP3 file, whose length a decoder would only estimate."""

import re
from typing import NamedTuple

from shardwright.errors import BadInputError
from shardwright.media.audio.kinds import after_id3

# The bit rates of MPEG-1 (True), and of later versions (False).
_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_ROOMY_BITRATE = 0x90
_XING = re.compile(rb"(?:Xing|Info)...(.)(....)", re.DOTALL)
_UNCOUNTED_FRAMES = 3  # The Xing frame itself, and those that an encoder adds as it ends.
_ID3V1_SIZE = 128


class Frames(NamedTuple):
    start: int
    end: int  # It lies past the end of a truncated file. Any later bytes are treated as a tag.
    number: int
    samples: int
    is_uniform: bool  # Whether all frames have the same sample rate and number of channels.


def stated_frames(data: bytes) -> int:
    """Returns the number of frames that its Xing frame states, or 0 if it states none."""
    start = after_id3(data)
    found = _XING.search(data, start, start + 64)
    return int.from_bytes(found[2]) if found and found[1][0] & 1 else 0


def walk(data: bytes) -> Frames:
    """Scans the frames. Like a decoder, it skips the tags between concatenated files."""
    start = end = at = after_id3(data)
    number, forms = 0, set()
    while size := _frame_size(header := data[at : at + 4]):
        forms.add((header[1] & 0x18, header[2] & 0x0C, header[3] >> 6 == 3))
        number += 1
        end = at + size
        at = after_id3(data, end + _ID3V1_SIZE * data.startswith(b"TAG", end))
    samples = number and number * (1152 if _is_mpeg1(data[start : start + 4]) else 576)
    return Frames(start, end, number, samples, len(forms) < 2)


def measure(data: bytes) -> int:
    """Returns the number of samples in its frames. Only padding or a tag may follow them."""
    frames = walk(data)
    rest = data[frames.end :].lstrip(b"\0")
    is_tag = rest.startswith((b"APETAGEX", b"LYRICS")) or (rest[:3] == b"TAG" and len(rest) < 512)
    # A decoder trusts a frame only if another follows it, and else looks for a stream within it.
    if frames.number < 2 or not (len(rest) < 4 or is_tag):
        raise BadInputError("corrupt MP3: its frames break off, and it states no length")
    return frames.samples


def check(data: bytes) -> None:
    frames, stated = walk(data), stated_frames(data)
    if frames.end > len(data):
        raise BadInputError("truncated MP3")
    if not frames.is_uniform:
        raise BadInputError("the MP3 changes its sample rate or channels part way; encode it again")
    if stated and frames.number > stated + _UNCOUNTED_FRAMES:
        raise BadInputError(
            f"the MP3 states {stated:,} frames and has {frames.number - 1:,}, as when files are "
            "joined, so the rest would not decode; encode it again"
        )


def with_stated_length(data: bytes) -> bytes:
    """Prepends a Xing frame, since libsndfile stops at its estimate, which can be far too low."""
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
    """Returns the size of the layer III frame that `header` starts, or 0 if it starts none."""
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return 0
    version, rate = header[1] >> 3 & 3, header[2] >> 2 & 3
    kilobits = _KILOBITS[_is_mpeg1(header)][header[2] >> 4]
    if not kilobits or rate == 3 or version not in _RATES:
        return 0
    per_kilobit = 144_000 if _is_mpeg1(header) else 72_000
    return per_kilobit * kilobits // _RATES[version][rate] + (header[2] >> 1 & 1)
