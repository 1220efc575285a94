"""Notices the cut files that libsndfile opens as if they were shorter recordings."""

import re

from shardwright.audio import mp3

# libsndfile logs "data : 192000 (should be 127985)" and carries on.
_SHORT_CHUNK = re.compile(r"(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
_NIST_COUNT = re.compile(rb"sample_count -i (\d+)")
# A program that writes to a pipe cannot know the size, and claims about this or more.
_UNKNOWN_SIZES = (range(0x7F00_0000, 0x8000_0100), range(0xFFFF_F000, 0x1_0000_0100))

_OGG_HEADER, _OGG_LAST_PAGE = 27, 4


def is_cut_short(data: bytes, kind: str, log: str, samples: int) -> bool:
    """`log` and `samples` are what libsndfile says of the file."""
    if kind == "OGG":
        return _ogg_is_cut(data)
    if kind == "MP3":
        return mp3.walk(data).end > len(data)
    if kind == "NIST":
        return any(int(count) > samples for count in _NIST_COUNT.findall(data[:1024]))
    return any(
        int(claimed) > int(found) + 1 and not any(int(claimed) in each for each in _UNKNOWN_SIZES)
        for claimed, found in _SHORT_CHUNK.findall(log)
    )


def _ogg_is_cut(data: bytes) -> bool:
    start, ended = 0, False
    while data.startswith(b"OggS", start):
        if start + _OGG_HEADER > len(data):
            return True
        ended = bool(data[start + 5] & _OGG_LAST_PAGE)
        table = start + _OGG_HEADER
        end = table + data[table - 1]
        start = end + sum(data[table:end])
    return start > len(data) or not ended
