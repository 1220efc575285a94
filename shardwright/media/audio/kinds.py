"""Recognizes audio files by their first bytes or by their extensions."""

import re

from shardwright.errors import BadInputError
from shardwright.storage.placeholders import reject_placeholder_file

SNIFF_SIZE = 12

_SIGNATURES = re.compile(
    rb"(?P<FLAC>fLaC)"
    rb"|(?P<WAV>(?:RIFF|RIFX|RF64)....WAVE|riff\x2e\x91\xcf\x11)"
    rb"|(?P<OGG>OggS)"
    rb"|(?P<AIFF>FORM....AIF[FC])"
    rb"|(?P<AU>\.snd)"
    rb"|(?P<CAF>caff\0\x01)"
    rb"|(?P<NIST>NIST_1A)"
    rb"|(?P<MP3>ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb])",
    re.DOTALL,
)
# This includes kinds that we cannot decode, so that they are reported and not skipped.
_EXTENSIONS = re.compile(
    r"\.(flac|wave?|w64|ogg|oga|opus|mp3|aif[fc]?|au|caf|sph|m4a|aac|wma)$", re.IGNORECASE
)


def has_audio_extension(path: str) -> bool:
    return _EXTENSIONS.search(path) is not None


def sniff(data: bytes) -> str | None:
    match = _SIGNATURES.match(data)
    return match.lastgroup if match else None


def identify(data: bytes) -> str:
    """Returns the kind of audio in `data`, or raises an error that says what it is instead."""
    start = after_id3(data)
    if kind := sniff(data[start : start + SNIFF_SIZE]) or sniff(data):
        return kind
    reject_placeholder_file(data, "audio")
    if data[4:8] == b"ftyp":
        raise BadInputError("it is AAC or MP4, which libsndfile cannot decode; convert it to FLAC")
    raise BadInputError(f"it is not audio of a known kind: it starts with {data[:8]!r}")


def after_id3(data: bytes, start: int = 0) -> int:
    """Returns the offset after any ID3v2 tags at `start`, and after their padding."""
    while data.startswith(b"ID3", start):
        size = data[start + 6 : start + 10]
        start += 10 + sum((byte & 127) << 7 * (3 - place) for place, byte in enumerate(size))
        start += len(padding := data[start : start + 65536]) - len(padding.lstrip(b"\0"))
    return start
