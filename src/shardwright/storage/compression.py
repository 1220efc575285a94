"""Recognizes compressed data, and gives random access to its decompressed bytes.

A descriptor says how to decompress a file or a zip member, and is stored in `FileRange.packing`. It
is a short list that travels as JSON: the codec, the size of the compressed file, and details that
depend on the codec.
"""

import gzip
import io
import itertools
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.storage import buffers, inflate, spool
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
_USUAL_ZIP_EXTRA = 64
_CHUNK_SIZE = 1 << 20


def sniff(head: bytes) -> str | None:
    """Returns the codec of a file that starts with `head`. zlib has no signature to go by."""
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


def describe_file(path: str, file: storage.OpenFile, codec: str) -> tuple[tuple[Any, ...], int]:
    """Decompresses a file to check it, and returns its descriptor and its decompressed size."""
    if codec == "gzip":
        descriptor, _ = start_gzip(path, file)
        return descriptor, finish_gzip(path, file, descriptor)
    descriptor = (codec, file.size, read_tail(file))
    key, limit = (path, *descriptor), _max_size(file.size)
    size = spool.open_spooled(key, file, codec, limit, refresh=True).size
    check_expansion(size, file.size)
    return descriptor, size


def start_gzip(path: str, file: storage.OpenFile) -> tuple[tuple[Any, ...], int]:
    """Returns a gzip file's descriptor, and the most that it may expand to."""
    descriptor = ("gzip", file.size, read_tail(file))
    inflate.forget((path, *descriptor))
    return descriptor, _max_size(file.size)


def finish_gzip(path: str, file: storage.OpenFile, descriptor: Sequence[Any]) -> int:
    """Checks what has not been read since `start_gzip`, and returns the decompressed size."""
    size = _inflated(path, file, descriptor).measure(_max_size(file.size) + 1)
    check_expansion(size, file.size)
    return size


def _inflated(path: str, file: storage.OpenFile, descriptor: Sequence[Any]) -> inflate.InflatedFile:
    if storage.get_filesystem(path).remote:
        file = buffers.InBlocks(file, path)
    return inflate.InflatedFile(file, (path, *descriptor), gzip=True)


def gunzipped_size(path: str, file: storage.OpenFile) -> int:
    inflated = inflate.InflatedFile(file, (path, file.version), gzip=True)
    try:
        size = inflated.measure(_max_size(file.size) + 1)
    finally:
        inflate.forget((path, file.version))
    check_expansion(size, file.size)
    return size


def open_gunzipped(path: str, file: storage.OpenFile) -> storage.OpenFile:
    """Returns the content of a gzip file, with the file's own version."""
    key = path, file.version
    inflated = inflate.InflatedFile(file, key, gzip=True)
    spooled = spool.open_spooled(key, inflated, "gzip", _max_size(file.size))
    check_expansion(spooled.size, file.size)
    content = Window(spooled, 0, spooled.size)
    content.version = file.version
    return content


def gunzip(data: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as stream:
            chunks = iter(lambda: stream.read(_CHUNK_SIZE), b"")
            content = b"".join(itertools.islice(chunks, _max_size(len(data)) // _CHUNK_SIZE + 1))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInputError(f"its compressed data is damaged ({error})") from error
    check_expansion(len(content), len(data))
    return content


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


def stored_span(descriptor: Sequence[Any], name: str) -> tuple[int, int]:
    """Returns the range of a zip file that holds a member, if its header is of the usual size."""
    _, _, offset, _, compressed_size, *_ = descriptor
    header_size = _ZIP_HEADER.size + len(name.encode(errors="replace")) + _USUAL_ZIP_EXTRA
    return offset, offset + header_size + compressed_size


def open_decompressed(
    path: str, file: storage.OpenFile, descriptor: Sequence[Any], spool_size: int = 0
) -> storage.OpenFile:
    if descriptor[0] == "gzip":
        inflated = _inflated(path, file, descriptor)
        if not (spool_size and spool.has_room(spool_size)):
            return inflated
        return spool.open_spooled((path, *descriptor), inflated, "gzip", _max_size(file.size))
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
