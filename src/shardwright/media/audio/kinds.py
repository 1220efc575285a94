"""Recognizes audio files by their first bytes or by their extensions."""

import re

from shardwright.errors import BadInputError
from shardwright.media import containers, ogg
from shardwright.media.audio import mp3, wav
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
    rb"|(?P<AVI>RIFF....AVI )"
    rb"|(?P<FLV>FLV\x01)"
    rb"|(?P<MPEG>\0\0\x01\xba)"
    rb"|(?P<AAC>\xff[\xf0\xf1\xf8\xf9])"
    rb"|(?P<MP2>\xff[\xf4\xf5\xfc\xfd])"
    rb"|(?P<MP3>ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb])",
    re.DOTALL,
)
EXTENSIONS = re.compile(
    r"\.(flac|wave?|w64|ogg|oga|opus|mp[123a]|mpga|aif[fc]?|au|caf|sph|m4[ab]|aac|wma|weba|mka)$",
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
    if kind == "OGG" and ogg.has_video(data):
        return None
    is_unsure = kind in ("WMA", "AAC", "AVI", "FLV", "MPEG") or (
        kind == "M4A" and data[8:11] not in (b"M4A", b"M4B")
    )
    return None if is_unsure else kind


def identify(data: bytes) -> str:
    """Returns the kind of audio in `data`, or raises an error that says what it is instead."""
    return _locate(data)[0]


def unwrap(data: bytes) -> tuple[str, bytes]:
    """Returns the kind and the bytes for a decoder, without the tags or padding in front of them.

    MPEG audio is taken out of a WAV file, so that it is checked and measured like any other.
    """
    kind, start = _locate(data)
    data = data[start:]
    if kind != "WAV" or wav.codec_of(data) not in wav.MPEG_CODECS:
        return kind, data
    chunk = wav.find_chunk(data, b"data")
    if not chunk or wav.is_truncated(data):
        raise BadInputError("truncated WAV")
    frames = data[chunk.start : chunk.start + chunk.size]
    first = mp3.find_start(frames)
    if first is None:
        raise BadInputError("corrupt WAV: its header states MPEG audio, and it holds none")
    return _mpeg_kind(frames, first), frames[first:]


def _locate(data: bytes) -> tuple[str, int]:
    start = mp3.after_id3(data)
    kind = _container(data, start)
    if kind:
        return kind, start
    if containers.TS_PACKETS.match(data):
        return "TS", 0
    first = mp3.find_start(data)
    if first is not None:
        return _mpeg_kind(data, first), first
    kind = _container(data)  # A tag may be all that is left of an MP3.
    if kind:
        return kind, start
    reject_placeholder_file(data, "audio")
    raise BadInputError(f"it is not audio of a known kind: it starts with {data[:8]!r}")


def _mpeg_kind(data: bytes, start: int) -> str:
    return f"MP{mp3.layer(data[start : start + 4])}"


def _container(data: bytes, start: int = 0) -> str | None:
    match = _SIGNATURES.match(data, start)
    return match.lastgroup if match else None
