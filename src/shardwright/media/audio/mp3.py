"""Counts the frames of MPEG audio, such as MP3, whose length a decoder would only estimate."""

import re
from typing import NamedTuple

from shardwright.errors import BadInputError

# The bit rates, by whether the version is MPEG-1 and by the layer.
_KILOBITS = {
    (True, 1): (0, 32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448, 0),
    (True, 2): (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0),
    (True, 3): (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    (False, 1): (0, 32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256, 0),
    (False, 2): (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
    (False, 3): (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_ROOMY_BITRATE = 0x90
_XING = re.compile(rb"(?:Xing|Info)...(.)(....)", re.DOTALL)
_UNCOUNTED_FRAMES = 3  # The Xing frame itself, and those that an encoder adds as it ends.
_ID3V1_SIZE = 128
_MAX_PARTIAL_FRAME = 4096  # A recording of a stream may begin inside a frame.
_CONVINCING_FRAMES = 4


class Frames(NamedTuple):
    start: int
    end: int  # It lies past the end of a truncated file. Any later bytes are treated as a tag.
    number: int
    samples: int
    is_uniform: bool  # Whether all frames have the same sample rate and number of channels.


def after_id3(data: bytes, start: int = 0) -> int:
    """Returns the offset after any ID3v2 tags at `start`, and after their padding."""
    while data.startswith(b"ID3", start):
        size = data[start + 6 : start + 10]
        start += 10 + sum((byte & 127) << 7 * (3 - place) for place, byte in enumerate(size))
        padding = data[start : start + 65536]
        start += len(padding) - len(padding.lstrip(b"\0"))
    return start


def find_start(data: bytes) -> int | None:
    """Returns the offset of the first frame after tags, padding and part of a frame, if any."""
    start = after_id3(data)
    if _starts_frames(data, start):
        return start
    filler = data[start : start + 1]
    start = after_id3(data, len(data) - len(data[start:].lstrip(filler)))
    # Where the padding is 0xFF, its last byte belongs to the frame.
    candidates = range(max(0, start - 1), min(len(data), start + _MAX_PARTIAL_FRAME))
    return next((at for at in candidates if data[at] == 0xFF and _starts_frames(data, at)), None)


def _starts_frames(data: bytes, start: int) -> bool:
    """Other bytes can look like one header, but not like several that follow each other."""
    at = start
    for number in range(_CONVINCING_FRAMES):
        header = data[at : at + 4]
        size = _frame_size(header)
        if not size or _form(header) != _form(data[start : start + 4]):
            return number > 1 and at == len(data)
        at += size
    return True


def layer(header: bytes) -> int:
    """Returns 1, 2 or 3 for the first bytes of a frame."""
    return 4 - (header[1] >> 1 & 3)


def stated_frames(data: bytes) -> int:
    """Returns the number of frames that its Xing frame states, or 0 if it states none."""
    start = after_id3(data)
    found = _XING.search(data, start, start + 64)
    return int.from_bytes(found[2]) if found and found[1][0] & 1 else 0


def walk(data: bytes) -> Frames:
    """Scans the frames. Like a decoder, it skips the tags between concatenated files."""
    start = end = at = after_id3(data)
    number, forms = 0, set()
    while True:
        header = data[at : at + 4]
        size = _frame_size(header)
        if not size:
            break
        forms.add(_form(header))
        number += 1
        end = at + size
        at = after_id3(data, end + _ID3V1_SIZE * data.startswith(b"TAG", end))
    samples = number and number * _frame_samples(data[start : start + 4])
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


def _form(header: bytes) -> tuple[int, int, bool]:
    """Returns the bits of the version and the layer, those of the rate, and whether it is mono."""
    return header[1] & 0x1E, header[2] & 0x0C, header[3] >> 6 == 3


def _frame_samples(header: bytes) -> int:
    if layer(header) == 1:
        return 384
    return 1152 if layer(header) == 2 or _is_mpeg1(header) else 576


def _frame_size(header: bytes) -> int:
    """Returns the size of the frame that `header` starts, or 0 if it starts none."""
    if len(header) < 4 or header[0] != 0xFF or header[1] < 0xE0 or layer(header) > 3:
        return 0
    version, rate = header[1] >> 3 & 3, header[2] >> 2 & 3
    kilobits = _KILOBITS[_is_mpeg1(header), layer(header)][header[2] >> 4]
    if not kilobits or rate == 3 or version not in _RATES:
        return 0
    slot = 4 if layer(header) == 1 else 1  # A frame is a whole number of slots of this many bytes.
    slots = 125 * kilobits * _frame_samples(header) // (slot * _RATES[version][rate])
    return slot * (slots + (header[2] >> 1 & 1))
