"""Recognizes video files by their extensions or their first bytes, and detects truncated ones."""

import io
import re
from typing import BinaryIO

from shardwright.errors import BadInputError
from shardwright.media import containers, ogg
from shardwright.storage.placeholders import reject_placeholder_file

HEAD_SIZE = 1024
# FFmpeg's name for each kind of container.
DEMUXERS = {
    "MP4": "mov",
    "Matroska": "matroska",
    "AVI": "avi",
    "MPEG": "mpeg",
    "M2V": "mpegvideo",
    "TS": "mpegts",
    "WMV": "asf",
    "FLV": "flv",
    "OGG": "ogg",
}

# MOV and 3GP are kinds of MP4, and WebM is a kind of Matroska. M2V is MPEG video in no container.
_SIGNATURES = re.compile(
    rb"(?P<MP4>....(?:ftyp|moov|mdat|wide|free|skip))"
    rb"|(?P<Matroska>\x1a\x45\xdf\xa3)"
    rb"|(?P<AVI>RIFF....AVI )"
    rb"|(?P<MPEG>\0{2,}\x01\xba|RIFF....CDXA)"
    rb"|(?P<M2V>\0{2,}\x01\xb3)"
    rb"|(?P<WMV>\x30\x26\xb2\x75\x8e\x66\xcf\x11)"
    rb"|(?P<FLV>FLV\x01)"
    rb"|(?P<OGG>OggS)",
    re.DOTALL,
)
_EXTENSIONS = re.compile(
    r"\.(mp4|m4v|mov|qt|3gpp?|3g2|f4v|mkv|webm|avi|divx|mpe?g|mpe|m[12]v|vob|m?ts|m2ts?"
    r"|wmv|asf|flv|ogv)$",
    re.IGNORECASE,
)


def has_video_extension(path: str) -> bool:
    return _EXTENSIONS.search(path) is not None


def sniff(head: bytes) -> str | None:
    """Returns the kind of container that starts with these `HEAD_SIZE` bytes, if any."""
    match = _SIGNATURES.match(head)
    if match:
        return match.lastgroup
    return "TS" if containers.TS_PACKETS.match(head) else None


def identify(file: BinaryIO) -> str:
    """Returns the kind of container, or raises an error that says what the file is instead."""
    file.seek(0)
    head = file.read(HEAD_SIZE)
    kind = sniff(head)
    if kind:
        return kind
    reject_placeholder_file(head, "a video")
    raise BadInputError(f"it is not video of a known kind: it starts with {head[:8]!r}")


def check_complete(file: BinaryIO, kind: str) -> None:
    """M2V states no size, so there only the decoder can find a frame that is cut short."""
    if kind == "OGG":
        ogg.check(file, full=True)
    elif kind != "M2V":
        stated, size = containers.stated_size(file, kind), file.seek(0, io.SEEK_END)
        if size < stated:
            raise BadInputError(f"truncated {kind}: it has {size:,} of at least {stated:,} bytes")
