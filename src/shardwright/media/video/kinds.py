"""Recognizes video files by their extensions or their first bytes, and detects truncated ones."""

import io
import re
from typing import BinaryIO

from shardwright.errors import BadInputError
from shardwright.media import containers
from shardwright.storage.placeholders import reject_placeholder_file

# MOV is a kind of MP4, and WebM a kind of Matroska.
_SIGNATURES = re.compile(
    rb"(?P<MP4>....(?:ftyp|moov|mdat|wide|free|skip))"
    rb"|(?P<Matroska>\x1a\x45\xdf\xa3)"
    rb"|(?P<AVI>RIFF....AVI )",
    re.DOTALL,
)
_EXTENSIONS = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi)$", re.IGNORECASE)
_HEAD_SIZE = 1024


def has_video_extension(path: str) -> bool:
    return _EXTENSIONS.search(path) is not None


def identify(file: BinaryIO) -> str:
    """Returns the kind of container, or raises an error that says what the file is instead."""
    file.seek(0)
    head = file.read(_HEAD_SIZE)
    if match := _SIGNATURES.match(head):
        return str(match.lastgroup)
    reject_placeholder_file(head, "a video")
    raise BadInputError(f"it is not MP4, MOV, MKV, WebM or AVI: it starts with {head[:8]!r}")


def check_complete(file: BinaryIO, kind: str) -> None:
    stated, size = containers.stated_size(file, kind), file.seek(0, io.SEEK_END)
    if size < stated:
        raise BadInputError(f"truncated {kind}: it has {size:,} of at least {stated:,} bytes")
