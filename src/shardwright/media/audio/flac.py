"""Reads the metadata blocks of a FLAC file, which costs far less than opening the file."""

from shardwright.media.audio.completeness import FLAC_START

_PADDING, _SEEK_TABLE, _COMMENTS = 1, 3, 4
_IS_LAST = 0x80
_INFO_END = 42
_SEEK_POINT_SIZE = 18
_MAX_PLAIN_RATE, _MAX_PLAIN_COMMENTS = 384_000, 100


def stream_info(data: bytes) -> tuple[int, int, int] | None:
    """Returns the rate, the channels and the length that the first block states, if it has all."""
    if not FLAC_START.match(data) or len(data) < _INFO_END:
        return None
    bits = int.from_bytes(data[18:26])
    info = bits >> 44, (bits >> 41 & 7) + 1, bits & (1 << 36) - 1
    return info if all(info) else None  # A length of 0 means that it is unknown.


def describe_plain(data: bytes) -> tuple[int, int, int] | None:
    """Returns `stream_info` if it has a usual depth and rate, and only sound and usual blocks."""
    info = stream_info(data)
    depth = (int.from_bytes(data[18:26]) >> 36 & 31) + 1
    if not info or info[0] > _MAX_PLAIN_RATE or depth not in (8, 16, 24):
        return None
    start, is_last, seen = _INFO_END, data[4] & _IS_LAST, set()
    while not is_last:
        end = start + 4 + int.from_bytes(data[start + 1 : start + 4])
        if end >= len(data):
            return None
        kind, is_last = data[start] & ~_IS_LAST, data[start] & _IS_LAST
        if kind in seen or not _is_sound(kind, memoryview(data)[start + 4 : end]):
            return None
        seen.add(kind)
        start = end
    return info


def _is_sound(kind: int, block: memoryview) -> bool:
    if kind == _SEEK_TABLE:
        return len(block) > 0 and len(block) % _SEEK_POINT_SIZE == 0
    if kind != _COMMENTS:
        return kind == _PADDING
    # The encoder's name, a count, and the comments. Each text follows its length.
    end = 8 + int.from_bytes(block[:4], "little")
    count = int.from_bytes(block[end - 4 : end], "little")
    for _ in range(min(count, _MAX_PLAIN_COMMENTS)):
        end += 4 + int.from_bytes(block[end : end + 4], "little")
    return count <= _MAX_PLAIN_COMMENTS and end == len(block)
