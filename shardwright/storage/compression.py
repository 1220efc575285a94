"""Recognizes compressed data, and gives random access to its decompressed bytes.

A descriptor says how to decompress a file or a zip member, and is stored in `FileRange.packing`. It
is a short list that travels as JSON: the codec, the size of the compressed file, and details that
depend on the codec.
"""

import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.storage import inflate, spool
from shardwright.storage.base import Window
from shardwright.storage.checksums import read_tail

ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)

# Text compresses about 10 to 1, and a decompression bomb about 1,000 to 1.
_MAX_EXPANSION, _ALWAYS_ALLOWED = 200, 512 << 20
_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh\d1AY&SY)|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)"
)
_ZIP_HEADER = struct.Struct("<4s22xHH")


def sniff(head: bytes) -> str | None:
    """Returns the codec of a file that starts with `head`. zlib has no signature to go by."""
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


def describe_file(path: str, file: storage.OpenFile, codec: str) -> tuple[tuple[Any, ...], int]:
    """Decompresses a file to check it, and returns its descriptor and its decompressed size."""
    descriptor = (codec, file.size, read_tail(file))
    key, limit = (path, *descriptor), _max_size(file.size)
    if codec == "gzip":
        inflate.forget(key)
        size = inflate.InflatedFile(file, key, gzip=True).measure(limit + 1)
    else:
        size = spool.open_spooled(key, file, codec, limit, refresh=True).size
    check_expansion(size, file.size)
    return descriptor, size


def check_expansion(size: int, compressed_size: int) -> None:
    if size > _max_size(compressed_size):
        raise BadInputError(
            f"it expands to over {_MAX_EXPANSION} times its size; if that is expected, extract it"
        )


def _max_size(compressed_size: int) -> int:
    return max(_ALWAYS_ALLOWED, _MAX_EXPANSION * compressed_size)


def inflate_head(head: bytes, size: int) -> bytes:
    """Returns the first decompressed bytes of a gzip or zlib file, or none for another file."""
    try:
        return zlib.decompressobj(inflate.GZIP_OR_ZLIB).decompress(head, size)
    except zlib.error:
        return b""


def describe_zip_member(file: storage.OpenFile, member: zipfile.ZipInfo) -> tuple[Any, ...]:
    deflated = member.compress_type == zipfile.ZIP_DEFLATED
    sizes = member.compress_size, member.file_size
    return "zip", file.size, member.header_offset, deflated, *sizes, member.CRC


def matches(descriptor: Sequence[Any], file: storage.OpenFile) -> bool:
    """Returns whether `file` is still the file that the descriptor was made for."""
    return descriptor[1] == file.size and (
        descriptor[0] == "zip" or descriptor[2] == read_tail(file)
    )


def member_crc32(descriptor: Sequence[Any], size: int) -> int | None:
    """Returns the zip file's checksum for a range of this size, if it is a whole member."""
    is_member = descriptor and descriptor[0] == "zip" and descriptor[-2] == size
    return descriptor[-1] if is_member else None


def open_decompressed(
    path: str, file: storage.OpenFile, descriptor: Sequence[Any]
) -> storage.OpenFile:
    if descriptor[0] == "gzip":
        return inflate.InflatedFile(file, (path, *descriptor), gzip=True)
    if descriptor[0] != "zip":
        return spool.open_spooled((path, *descriptor), file, descriptor[0], _max_size(file.size))
    _, _, offset, deflated, compressed_size, size, _ = descriptor
    header = file.read(offset, _ZIP_HEADER.size).ljust(_ZIP_HEADER.size, b"\0")
    signature, name_size, extra_size = _ZIP_HEADER.unpack(header)
    start = offset + _ZIP_HEADER.size + name_size + extra_size
    if signature != b"PK\3\4" or start + compressed_size > file.size:
        raise BadInputError("the archive is damaged where this file should begin")
    if not deflated and compressed_size != size:
        raise BadInputError("the archive records two different sizes for it")
    data = Window(file, start, compressed_size)
    return inflate.InflatedFile(data, (path, *descriptor), gzip=False) if deflated else data
