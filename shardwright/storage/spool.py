"""Random access to bzip2, xz and Zstandard files, whose decompressors cannot resume part way.

Each process unpacks such a file once, into a temporary file that has no name, so that not even a
kill leaves it behind.
"""

import bz2
import collections
import lzma
import os
import re
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, BinaryIO

from shardwright.errors import BadInputError, BuildError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_SIGNATURES = re.compile(
    rb"(?P<bzip2>BZh\d1AY&SY)|(?P<xz>\xfd7zXZ\0)|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)"
)
_OPENERS: dict[str, Callable[[Any], Any]] = {"bzip2": bz2.open, "xz": lzma.open, "zstd": zstd.open}
_PIECE = 1 << 20


def codec_of(head: bytes) -> str | None:
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


class _Spool:
    """One file for all streams: a source can have more archives than a process has descriptors."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> int:
        with self._lock:
            offset = self._file.tell()
            while data:
                data = data[self._file.write(data) :]
            return offset

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)


class Spooled:
    """An OpenFile of what `packed` unpacks to. It stops once that is over `most` bytes."""

    def __init__(self, packed: BinaryIO, codec: str, most: int, spool: _Spool) -> None:
        self._spool = spool
        self.version = None  # The unpacked copy never changes.
        self._pieces: list[int] = []  # Where each lies in the spool.
        self.size = 0
        for piece in _unpack(packed, codec):
            try:
                self._pieces.append(spool.append(piece))
            except OSError as error:
                raise BuildError(
                    f"Cannot unpack a {codec} archive in {tempfile.gettempdir()}: {error}. "
                    "Set TMPDIR to a folder with room for it"
                ) from error
            self.size += len(piece)
            if self.size > most:
                break

    def read(self, offset: int, size: int) -> bytes:
        parts, stop = [], min(offset + size, self.size)
        while offset < stop:
            piece, within = divmod(offset, _PIECE)
            wanted = min(_PIECE - within, stop - offset)
            parts.append(self._spool.read(self._pieces[piece] + within, wanted))
            offset += wanted
        return b"".join(parts)


class _Cache:
    def __init__(self) -> None:
        self.spool: _Spool | None = None
        self.streams: dict[Hashable, Spooled] = {}
        self.locks: dict[Hashable, threading.Lock] = collections.defaultdict(threading.Lock)


_LOCK = threading.Lock()
_cache = _Cache()


def spooled(
    stream: Hashable, open_packed: Callable[[], BinaryIO], codec: str, most: int, anew: bool
) -> Spooled:
    """Unpacks a file, unless this process has done so for `stream` and it is not wanted anew."""
    with _LOCK:
        cache = _cache
        spool = cache.spool = cache.spool or _Spool()
        lock = cache.locks[stream]
    with lock:
        if anew or stream not in cache.streams:
            cache.streams[stream] = Spooled(open_packed(), codec, most, spool)
        return cache.streams[stream]


def release() -> None:
    """Gives the disk space back, once nothing is reading from it."""
    global _cache
    _cache = _Cache()


os.register_at_fork(after_in_child=release)  # Or both would write to one file.


def _unpack(packed: BinaryIO, codec: str) -> Iterator[bytes]:
    try:
        with _OPENERS[codec](packed) as stream:
            while piece := stream.read(_PIECE):
                yield piece
    except EOFError as error:
        raise BadInputError("truncated: its compressed data ends too soon") from error
    except (lzma.LZMAError, zstd.ZstdError, OSError) as error:
        # Damaged bzip2 raises a bare OSError, which a failure to read the file never is.
        if isinstance(error, OSError) and str(error) != "Invalid data stream":
            raise
        raise BadInputError(f"its compressed data is damaged ({error})") from error
