"""Random access to the unpacked bytes of a compressed file or of a zip file's member.

A packing is a short list that can travel as JSON. It starts with its kind, then the size of the
file that it was measured on.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, BinaryIO

from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.storage import inflate, spool

GZIP_SIGNATURE = b"\x1f\x8b\x08"
ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

# Text packs about 10 to 1, and a file made to fill a disk about 1,000 to 1.
_MAX_EXPANSION, _ALWAYS_ALLOWED = 200, 512 << 20
_TAIL = 8
_ZIP_HEADER = struct.Struct("<4s22xHH")


class Window:
    """A part of an OpenFile."""

    def __init__(self, file: storage.OpenFile, start: int, size: int) -> None:
        self._file, self._start, self.size = file, start, size
        self.version = file.version

    def read(self, offset: int, size: int) -> bytes:
        return self._file.read(self._start + offset, max(0, min(size, self.size - offset)))


class Stream(io.RawIOBase):
    """Gives an OpenFile a position."""

    def __init__(self, file: storage.OpenFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def of_spooled(path: str, file: storage.OpenFile, codec: str) -> tuple[tuple[Any, ...], int]:
    """As `of_gzip`, for the codecs that `spooling` reads."""
    packing = (codec, file.size, _tail(file))
    size = _spooled(path, file, packing, anew=True).size
    require_modest(size, file.size)
    return packing, size


def of_gzip(path: str, file: storage.OpenFile) -> tuple[tuple[Any, ...], int]:
    """Reads the whole file, which checks it. Returns its packing and its unpacked size."""
    packing = ("gzip", file.size, _tail(file))
    inflate.forget((path, *packing))
    size = inflate.Inflated(file, (path, *packing), gzip=True).measure(_room(file.size) + 1)
    require_modest(size, file.size)
    return packing, size


def require_modest(unpacked_size: int, packed_size: int) -> None:
    if unpacked_size > _room(packed_size):
        raise BadInputError(
            f"it unpacks to over {_MAX_EXPANSION} times its size; if that is right, unpack it"
        )


def _room(packed_size: int) -> int:
    return max(_ALWAYS_ALLOWED, _MAX_EXPANSION * packed_size)


def unpacked_head(head: bytes, size: int) -> bytes:
    """The first bytes within a gzip or zlib file that starts so; nothing for any other."""
    try:
        return zlib.decompressobj(inflate.GZIP_OR_ZLIB).decompress(head, size)
    except zlib.error:
        return b""


def of_zip_member(file: storage.OpenFile, member: zipfile.ZipInfo) -> tuple[Any, ...]:
    deflated = member.compress_type == zipfile.ZIP_DEFLATED
    sizes = member.compress_size, member.file_size
    return "zip", file.size, member.header_offset, deflated, *sizes, member.CRC


def still_fits(packing: Sequence[Any], file: storage.OpenFile) -> bool:
    return packing[1] == file.size and (packing[0] == "zip" or packing[2] == _tail(file))


def whole_crc32(packing: Sequence[Any], size: int) -> int | None:
    """The archive's checksum of a range of this size, if the range is a whole member."""
    return packing[-1] if packing[0] == "zip" and packing[-2] == size else None


def unpacked(path: str, file: storage.OpenFile, packing: Sequence[Any]) -> storage.OpenFile:
    if packing[0] == "gzip":
        return inflate.Inflated(file, (path, *packing), gzip=True)
    if packing[0] != "zip":
        return _spooled(path, file, packing, anew=False)
    _, _, offset, deflated, packed_size, size, _ = packing
    header = file.read(offset, _ZIP_HEADER.size).ljust(_ZIP_HEADER.size, b"\0")
    signature, name_size, extra_size = _ZIP_HEADER.unpack(header)
    start = offset + _ZIP_HEADER.size + name_size + extra_size
    if signature != b"PK\3\4" or start + packed_size > file.size:
        raise BadInputError("the archive is damaged where it should begin")
    if not deflated and packed_size != size:
        raise BadInputError("the archive gives it two sizes")
    data = Window(file, start, packed_size)
    return inflate.Inflated(data, (path, *packing), gzip=False) if deflated else data


def _spooled(
    path: str, file: storage.OpenFile, packing: Sequence[Any], anew: bool
) -> storage.OpenFile:
    def open_packed() -> BinaryIO:
        return io.BufferedReader(Stream(file), 4 << 20)

    return spool.spooled((path, *packing), open_packed, packing[0], _room(file.size), anew)


def _tail(file: storage.OpenFile) -> str:
    return file.read(max(0, file.size - _TAIL), _TAIL).hex()
