"""Reads anywhere in a deflate stream, by resuming from saved states of the decompressor.

The states are kept for the whole process, since each read of an archive's member opens it anew.
"""

import bisect
import collections
import operator
import sys
import threading
import zlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from shardwright import storage
from shardwright.errors import BadInputError

GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

_PIECE = 16 << 10  # Deflate packs at most 1,032 to 1, so a piece gives at most 16 MB.
_MAX_FETCHED = 4 << 20
_FIRST_SPACING = 256 << 10
_MAX_STATES = 2048  # Of about 40 KB each.
_MAX_RECENT = 32


class _State(NamedTuple):
    unpacked: int
    packed: int
    inflater: Any


class _States:
    """Evenly spaced states, thinned when there are too many, and those where reads last ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spaced: dict[Hashable, list[_State]] = {}
        self._recent: collections.deque[tuple[Hashable, _State]]
        self._recent = collections.deque(maxlen=_MAX_RECENT)
        self._spacing = _FIRST_SPACING
        self._count = 0

    def nearest(self, stream: Hashable, offset: int) -> _State | None:
        with self._lock:
            spaced = self._spaced.get(stream, [])
            place = bisect.bisect_right(spaced, offset, key=operator.itemgetter(0))
            found = [s for key, s in self._recent if key == stream and s.unpacked <= offset]
            found += spaced[max(0, place - 1) : place]
            return max(found, key=operator.itemgetter(0), default=None)

    def passing(self, stream: Hashable, state: _State) -> None:
        with self._lock:
            spaced = self._spaced.get(stream)
            if state.unpacked < (spaced[-1].unpacked if spaced else 0) + self._spacing:
                return
            self._spaced.setdefault(stream, []).append(_copy(state))
            self._count += 1
            if self._count > _MAX_STATES:
                self._spaced = {k: each[1::2] for k, each in self._spaced.items() if len(each) > 1}
                self._count = sum(map(len, self._spaced.values()))
                self._spacing *= 2

    def ended(self, stream: Hashable, state: _State) -> None:
        with self._lock:
            self._recent.append((stream, state))

    def forget(self, stream: Hashable) -> None:
        with self._lock:
            self._count -= len(self._spaced.pop(stream, ()))
            self._recent.clear()


_STATES = _States()
forget = _STATES.forget


class Inflated:
    """An OpenFile whose size is not known: reading past its end is an error."""

    size = sys.maxsize

    def __init__(self, file: storage.OpenFile, stream: Hashable, gzip: bool) -> None:
        self._file, self._stream, self._gzip = file, stream, gzip
        self.version = file.version

    def measure(self, most: int) -> int:
        return sum(len(data) for _, data in self._pieces(0, most))

    def read(self, offset: int, size: int) -> bytes:
        if not size:
            return b""
        stop = offset + size
        data = b"".join(
            data[max(0, offset - start) : stop - start]
            for start, data in self._pieces(offset, stop)
        )
        if len(data) < size:
            raise BadInputError("its compressed data ends too soon")
        return data

    def _pieces(self, offset: int, stop: int) -> Iterator[tuple[int, bytes]]:
        """What overlaps the range, each piece with its offset."""
        saved = _STATES.nearest(self._stream, offset)
        unpacked, packed, inflater = _copy(saved) if saved else (0, 0, self._inflater())
        fetched = memoryview(b"")
        while unpacked < stop and packed < self._file.size:
            if not fetched:
                wanted = min(stop - unpacked + _PIECE, _MAX_FETCHED)
                fetched = memoryview(self._file.read(packed, wanted))
            piece, fetched = bytes(fetched[:_PIECE]), fetched[_PIECE:]
            # Only near the end of the range, since a copy costs as much as a piece.
            is_near = unpacked and unpacked + 32 * _PIECE >= stop
            before = _State(unpacked, packed, inflater.copy()) if is_near else None
            data, inflater = self._inflate(inflater, piece)
            if unpacked + len(data) > offset:
                yield unpacked, data
            unpacked, packed = unpacked + len(data), packed + len(piece)
            _STATES.passing(self._stream, _State(unpacked, packed, inflater))
            if before and unpacked >= stop:
                _STATES.ended(self._stream, before)
        if unpacked < stop and not inflater.eof:
            raise BadInputError("truncated: its compressed data ends too soon")

    def _inflate(self, inflater: Any, piece: bytes) -> tuple[bytes, Any]:
        """A gzip file can be several streams end to end, and then padding."""
        data = b""
        try:
            while piece:
                if inflater.eof:
                    if not self._gzip or not (piece := piece.lstrip(b"\0")):
                        break
                    inflater = self._inflater()
                data += inflater.decompress(piece)
                piece = inflater.unused_data
        except zlib.error as error:
            raise BadInputError(f"its compressed data is damaged ({error})") from error
        return data, inflater

    def _inflater(self) -> Any:
        return zlib.decompressobj(GZIP_OR_ZLIB if self._gzip else -zlib.MAX_WBITS)


def _copy(state: _State) -> _State:
    return state._replace(inflater=state.inflater.copy())
