"""Detects the files that libsndfile opens as if they were shorter recordings.

Such a file is truncated, or continues past the length in its header.
"""

import io
import re

from shardwright.errors import BadInputError
from shardwright.media import ogg
from shardwright.media.audio import mp3, wav
from shardwright.media.containers import stated_size

# libsndfile logs "data : 192000 (should be 127985)" and carries on.
_SHORT_CHUNK = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
_NIST_COUNT = re.compile(rb"sample_count -i (\d+)")

FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_CHUNK = re.compile(rb"(?P<tag>ID3|APETAGEX)|[\w ]{4}(?P<size>....)", re.DOTALL)
_MAX_STRAY_BYTES = 1024
_CONTAINERS = {
    "M4A": "MP4",
    "WEBM": "Matroska",
    "WMA": "WMV",
    "AVI": "AVI",
    "FLV": "FLV",
    "TS": "TS",
    "MPEG": "MPEG",
}


def check(data: bytes, kind: str, log: str, samples: int, full: bool) -> None:
    """Checks a file, given the log and the number of samples that libsndfile reports for it."""
    if kind == "OGG":
        ogg.check(io.BytesIO(data), full)
    elif kind == "MP3":
        mp3.check(data)
    elif _is_truncated(data, kind, log, samples):
        raise BadInputError(f"truncated {kind}")
    elif kind == "FLAC" and len(FLAC_START.findall(data)) > 1:
        raise BadInputError(
            "it is several FLAC files joined into one, of which only the first would decode; "
            "encode it again"
        )
    elif kind == "WAV":
        _check_nothing_follows(data)


def check_container(data: bytes, kind: str) -> None:
    """Checks a file for FFmpeg, which decodes as much of a truncated one as it finds."""
    if kind in ("OGG", "FLAC"):
        check(data, kind, "", 0, full=True)
    elif kind in ("MP1", "MP2"):
        mp3.check(data)
        mp3.measure(data)
    elif _is_shorter_than_stated(data, kind):
        raise BadInputError(f"truncated {kind}")
    elif kind == "WAV":
        _check_nothing_follows(data)


def _is_shorter_than_stated(data: bytes, kind: str) -> bool:
    if kind == "WAV":
        return wav.is_truncated(data)
    if kind == "AU":
        start, size = int.from_bytes(data[4:8]), int.from_bytes(data[8:12])
        return start + size > len(data) and not wav.is_unknown_size(size)
    return kind in _CONTAINERS and stated_size(io.BytesIO(data), _CONTAINERS[kind]) > len(data)


def _is_truncated(data: bytes, kind: str, log: str, samples: int) -> bool:
    if kind == "NIST":
        return any(int(count) > samples for count in _NIST_COUNT.findall(data[:1024]))
    return any(
        int(claimed) > int(found) + 1 and not wav.is_unknown_size(int(claimed))
        for claimed, found in _SHORT_CHUNK.findall(log)
    )


def _check_nothing_follows(data: bytes) -> None:
    """Only another chunk, a tag or padding may follow the samples of a WAV file."""
    chunk = wav.find_chunk(data, b"data")
    if not (chunk and data.startswith(b"RIFF")):
        return
    end = chunk.start + chunk.size
    # An odd chunk should be padded with a byte, and not every writer does so.
    for found in filter(None, (_CHUNK.match(data, end), _CHUNK.match(data, end + 1))):
        if found["tag"] or found.end() + int.from_bytes(found["size"], "little") <= len(data) + 1:
            return
    more = len(data[end:].rstrip(b"\0"))
    if more > _MAX_STRAY_BYTES:
        raise BadInputError(
            f"its WAV header states {chunk.size:,} bytes of samples, but {more:,} more bytes "
            "follow them, as when a recording is cut off; repair it, as `sox --ignore-length` does"
        )
