"""Detects the files that libsndfile opens as if they were shorter recordings.

Such a file is truncated, or continues past the length in its header.
"""

import io
import re

from shardwright.errors import BadInputError
from shardwright.media.audio import mp3, ogg
from shardwright.media.containers import stated_size

# libsndfile logs "data : 192000 (should be 127985)" and carries on.
_SHORT_CHUNK = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
_NIST_COUNT = re.compile(rb"sample_count -i (\d+)")
# A program that writes to a pipe cannot know the size, and states one of these.
_UNKNOWN_SIZES = (range(0x7F00_0000, 0x8000_0100), range(0xFFFF_F000, 0x1_0000_0100))

FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_CHUNK = re.compile(rb"(?P<tag>ID3|APETAGEX)|[\w ]{4}(?P<size>....)", re.DOTALL)
_MAX_STRAY_BYTES = 1024
_CONTAINERS = {"M4A": "MP4", "WEBM": "Matroska"}


def check(data: bytes, kind: str, log: str, samples: int, full: bool) -> None:
    """Checks a file, given the log and the number of samples that libsndfile reports for it."""
    if kind == "OGG":
        ogg.check(data, full)
    elif kind == "MP3":
        mp3.check(data)
    elif _is_truncated(data, kind, log, samples):
        raise BadInputError(f"truncated {kind}")
    elif kind == "FLAC" and len(FLAC_START.findall(data)) > 1:
        raise BadInputError(
            "it is several FLAC files joined into one, of which only the first would decode; "
            "encode it again"
        )
    elif data.startswith(b"RIFF") and (more := _trailing_bytes(data)) > _MAX_STRAY_BYTES:
        raise BadInputError(
            f"its WAV header states {samples:,} samples, but {more:,} more bytes follow them, as "
            "when a recording is cut off; repair it, as `sox --ignore-length` does"
        )


def check_container(data: bytes, kind: str) -> None:
    """Checks a file for FFmpeg, which decodes as much of a truncated one as it finds."""
    if kind in ("OGG", "FLAC"):
        check(data, kind, "", 0, full=True)
    elif kind in _CONTAINERS and stated_size(io.BytesIO(data), _CONTAINERS[kind]) > len(data):
        raise BadInputError(f"truncated {kind}")


def _is_truncated(data: bytes, kind: str, log: str, samples: int) -> bool:
    if kind == "NIST":
        return any(int(count) > samples for count in _NIST_COUNT.findall(data[:1024]))
    return any(
        int(claimed) > int(found) + 1 and not any(int(claimed) in each for each in _UNKNOWN_SIZES)
        for claimed, found in _SHORT_CHUNK.findall(log)
    )


def _trailing_bytes(wav: bytes) -> int:
    """Counts the bytes after the data chunk, unless they are another chunk, a tag or padding."""
    start, name = 12, b""
    while name != b"data" and start < len(wav):
        name, size = wav[start : start + 4], int.from_bytes(wav[start + 4 : start + 8], "little")
        start += 8 + size + (size % 2 if name != b"data" else 0)
    # An odd chunk should be padded with a byte, and not every writer does so.
    for found in filter(None, (_CHUNK.match(wav, start), _CHUNK.match(wav, start + 1))):
        if found["tag"] or found.end() + int.from_bytes(found["size"], "little") <= len(wav) + 1:
            return 0
    return len(wav[start:].rstrip(b"\0"))
