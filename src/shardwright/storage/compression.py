"""Recognizes compressed data, and gives random access to its decompressed bytes.

A descriptor says how to decompress a file or a zip member, and is stored in `FileRange.packing`. It
is a short list that travels as JSON, with the fields of `_CompressedFile` or of `_ZipMember`.
"""

import gzip
import io
import itertools
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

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

Descriptor = Sequence[Any]


class _CompressedFile(NamedTuple):
    codec: str
    stored_size: int
    tail: str  # The file's last bytes in hex, as a cheap test of its identity.


class _ZipMember(NamedTuple):
    codec: str  # It is always "zip".
    stored_size: int  # That of the whole zip file.
    header_offset: int
    is_deflated: bool
    compressed_size: int
    size: int
    crc32: int


def codec_of(descriptor: Descriptor | None) -> str | None:
    """Returns "zip", a codec that `sniff` knows, or None for bytes that are stored as they are."""
    return descriptor[0] if descriptor else None


def stored_size(descriptor: Descriptor) -> int:
    """Returns the size of the compressed file, or of the zip file that holds the member."""
    return int(descriptor[1])


def sniff(head: bytes) -> str | None:
    """Returns the codec of a file that starts with `head`. zlib has no signature to go by."""
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


def describe_file(path: str, file: storage.OpenFile, codec: str) -> tuple[Descriptor, int]:
    """Decompresses a file to check it, and returns its descriptor and its decompressed size."""
    if codec == "gzip":
        descriptor, _ = start_gzip(path, file)
        return descriptor, finish_gzip(path, file, descriptor)
    descriptor = _describe(file, codec)
    key, limit = (path, *descriptor), _max_size(file.size)
    size = spool.open_spooled(key, file, codec, limit, refresh=True).size
    check_expansion(size, file.size)
    return descriptor, size


def _describe(file: storage.OpenFile, codec: str) -> Descriptor:
    return tuple(_CompressedFile(codec, file.size, read_tail(file)))


def start_gzip(path: str, file: storage.OpenFile) -> tuple[Descriptor, int]:
    """Returns a gzip file's descriptor, and the most that it may expand to."""
    descriptor = _describe(file, "gzip")
    inflate.forget((path, *descriptor))
    return descriptor, _max_size(file.size)


def finish_gzip(path: str, file: storage.OpenFile, descriptor: Descriptor) -> int:
    """Checks what has not been read since `start_gzip`, and returns the decompressed size."""
    size = _inflated(path, file, descriptor).measure(_max_size(file.size) + 1)
    check_expansion(size, file.size)
    return size


def _inflated(path: str, file: storage.OpenFile, descriptor: Descriptor) -> inflate.InflatedFile:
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


def describe_zip_member(file: storage.OpenFile, info: zipfile.ZipInfo) -> Descriptor:
    member = _ZipMember(
        codec="zip",
        stored_size=file.size,
        header_offset=info.header_offset,
        is_deflated=info.compress_type == zipfile.ZIP_DEFLATED,
        compressed_size=info.compress_size,
        size=info.file_size,
        crc32=info.CRC,
    )
    return tuple(member)


def matches(descriptor: Descriptor, file: storage.OpenFile) -> bool:
    """Returns whether `file` is still the file that the descriptor was made for."""
    if stored_size(descriptor) != file.size:
        return False
    return codec_of(descriptor) == "zip" or _CompressedFile(*descriptor).tail == read_tail(file)


def member_crc32(descriptor: Descriptor | None, size: int) -> int | None:
    """Returns the zip file's checksum for a range of this size, if it is a whole member."""
    if not descriptor or codec_of(descriptor) != "zip":
        return None
    member = _ZipMember(*descriptor)
    return member.crc32 if member.size == size else None


def stored_span(descriptor: Descriptor, name: str) -> tuple[int, int]:
    """Returns the range of a zip file that holds a member, if its header is of the usual size."""
    member = _ZipMember(*descriptor)
    header_size = _ZIP_HEADER.size + len(name.encode(errors="replace")) + _USUAL_ZIP_EXTRA
    return member.header_offset, member.header_offset + header_size + member.compressed_size


def open_decompressed(
    path: str, file: storage.OpenFile, descriptor: Descriptor, spool_size: int = 0
) -> storage.OpenFile:
    if codec_of(descriptor) == "zip":
        return _open_zip_member(path, file, _ZipMember(*descriptor))
    codec = _CompressedFile(*descriptor).codec
    key, limit = (path, *descriptor), _max_size(file.size)
    if codec != "gzip":
        return spool.open_spooled(key, file, codec, limit)
    inflated = _inflated(path, file, descriptor)
    if spool_size and spool.has_room(spool_size):
        return spool.open_spooled(key, inflated, codec, limit)
    return inflated


def _open_zip_member(path: str, file: storage.OpenFile, member: _ZipMember) -> storage.OpenFile:
    header = file.read(member.header_offset, _ZIP_HEADER.size).ljust(_ZIP_HEADER.size, b"\0")
    signature, name_size, extra_size = _ZIP_HEADER.unpack(header)
    start = member.header_offset + _ZIP_HEADER.size + name_size + extra_size
    if signature != b"PK\3\4" or start + member.compressed_size > file.size:
        raise BadInputError("the archive is damaged where this file should begin")
    if not member.is_deflated and member.compressed_size != member.size:
        raise BadInputError("the archive records two different sizes for it")
    data = Window(file, start, member.compressed_size)
    return inflate.InflatedFile(data, (path, *member), gzip=False) if member.is_deflated else data
