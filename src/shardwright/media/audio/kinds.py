"""Recognizes audio files by their first bytes or by their extensions."""

import re

from shardwright.errors import BadInputError
from shardwright.storage.placeholders import reject_placeholder_file

SNIFF_SIZE = 8192  # A WebM file lists its tracks within about this many bytes.

_SIGNATURES = re.compile(
    rb"(?P<FLAC>fLaC)"
    rb"|(?P<WAV>(?:RIFF|RIFX|RF64)....WAVE|riff\x2e\x91\xcf\x11)"
    rb"|(?P<OGG>OggS)"
    rb"|(?P<AIFF>FORM....AIF[FC])"
    rb"|(?P<AU>\.snd)"
    rb"|(?P<CAF>caff\0\x01)"
    rb"|(?P<NIST>NIST_1A)"
    rb"|(?P<M4A>....ftyp)"
    rb"|(?P<WEBM>\x1a\x45\xdf\xa3)"
    rb"|(?P<WMA>\x30\x26\xb2\x75\x8e\x66\xcf\x11)"
    rb"|(?P<AAC>\xff[\xf0\xf1\xf8\xf9])"
    rb"|(?P<MP3>ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb])",
    re.DOTALL,
)
EXTENSIONS = re.compile(
    r"\.(flac|wave?|w64|ogg|oga|opus|mp3|aif[fc]?|au|caf|sph|m4[ab]|aac|wma|weba|mka)$",
    re.IGNORECASE,
)
_WEBM_TRACK = re.compile(rb"\x86[\x81-\xa0]([AV])_[A-Z]{2}")


def has_audio_extension(path: str) -> bool:
    return EXTENSIONS.search(path) is not None


def sniff(data: bytes) -> str | None:
    """Returns the kind of a file that is audio. Some containers may hold video instead."""
    kind = _container(data)
    if kind == "WEBM":
        return kind if set(_WEBM_TRACK.findall(data[:SNIFF_SIZE])) == {b"A"} else None
    is_unsure = kind in ("WMA", "AAC") or (kind == "M4A" and data[8:11] not in (b"M4A", b"M4B"))
    return None if is_unsure else kind


def identify(data: bytes) -> str:
    """Returns the kind of audio in `data`, or raises an error that says what it is instead."""
    if kind := _container(data, after_id3(data)) or _container(data):
        return kind
    reject_placeholder_file(data, "audio")
    raise BadInputError(f"it is not audio of a known kind: it starts with {data[:8]!r}")


def _container(data: bytes, start: int = 0) -> str | None:
    match = _SIGNATURES.match(data, start)
    return match.lastgroup if match else None


def after_id3(data: bytes, start: int = 0) -> int:
    """Returns the offset after any ID3v2 tags at `start`, and after their padding."""
    while data.startswith(b"ID3", start):
        size = data[start + 6 : start + 10]
        start += 10 + sum((byte & 127) << 7 * (3 - place) for place, byte in enumerate(size))
        start += len(padding := data[start : start + 65536]) - len(padding.lstrip(b"\0"))
    return start
