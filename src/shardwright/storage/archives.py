"""Lists the members of zip and tar files as byte ranges, so that nothing is extracted."""

import contextlib
import io
import posixpath
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.storage import compression
from shardwright.storage.base import Stream
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

_EXTENSION = re.compile(r"\.(zip|tar|t[gx]z|tbz2?|tzst|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)
_TAR_BLOCK = 512
_MAX_TAR_HEADER = 4 << 20
_LOCAL_BUFFER = 8 << 10  # It holds the headers of several small members.
# A file, a folder or an extended header, with plain octal numbers and with no prefix to its name.
_PLAIN_HEADER = re.compile(
    rb"(?P<name>.{100})(?:[0-7]{7}\0|[0-7]{6} \0){3}(?P<size>[0-7]{11})[\0 ][0-7]{11}[\0 ]"
    rb"(?P<checksum>[0-7]{6}\0 )(?P<type>[05x]).{100}ustar.{67}(?:\0{8}|0{7}\0|0{6} \0){2}\0.{166}",
    re.DOTALL,
)
_TIME_RECORD = re.compile(rb"(\d+) [acm]time=[\d.]+\n")
_HEADS_SHARE, _HEADS_ALWAYS_ALLOWED = 0.004, 256 << 10  # Of the archive's size.
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


# For the first pattern that a member's name matches, how many of its first bytes are wanted.
Heads = Mapping[str, int]


class Member(NamedTuple):
    name: str  # The path in the archive, or "" for a problem with the archive itself.
    where: FileRange | None
    problem: str | None = None
    head: bytes | None = None  # Its first bytes, if they were asked for.


class _BoundedTarInfo(tarfile.TarInfo):
    """tarfile reads a long name or an extended header whole, whatever size it states."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:  # tarfile's own hook.
        if self.type in b"LKxXg" and self.size > _MAX_TAR_HEADER:
            raise BadInputError(
                f"the member at byte {self.offset} has a name or attributes of {self.size:,} "
                f"bytes, and the limit is {_MAX_TAR_HEADER >> 20} MB"
            )
        return super()._proc_member(archive)  # type: ignore[misc]


def has_archive_extension(path: str) -> bool:
    return _EXTENSION.search(path) is not None


def stem(path: str) -> str:
    return _EXTENSION.sub("", posixpath.basename(path))


def has_archive_signature(root: str, where: FileRange) -> bool:
    head = InputFile(root, where).head(_TAR_BLOCK)
    return head.startswith(b"PK\3\4") or head[257:262] == b"ustar"


def decompressed(root: str, where: FileRange, codec: str | None) -> FileRange:
    """Returns a range for the decompressed content of a file. With no codec, it is the same."""
    if not codec:
        return where
    if where.offset is not None:
        raise BadInputError("it is a compressed file inside an archive; extract one of the two")
    file = InputFile(root, where)
    descriptor, size = compression.describe_file(file.path, file.random_access(), codec)
    return where._replace(size=size, offset=0, crc32c=None, packing=descriptor)


def uncompressed(root: str, where: FileRange) -> FileRange:
    """Returns a range for the content of a compressed file, or the same range for any other."""
    return decompressed(root, where, compression.sniff(InputFile(root, where).head(16)))


def list_members(root: str, archive: FileRange, heads: Heads | None = None) -> list[Member]:
    """Lists the files of an archive. A damaged one gives its readable files and the problem.

    A tar file is read through anyway, so its members come with the wanted `heads`, while those are
    a small share of it.
    """
    found: dict[str, Member] = {}
    try:
        head = InputFile(root, archive).head(256)
        reject_placeholder_file(head, "an archive")
        codec = compression.sniff(head)
        if head.startswith((b"PK\3\4", b"PK\5\6")):
            members = _zip_members(root, archive)
        elif codec == "gzip" and archive.offset is None:
            members = _gzipped_tar_members(root, archive, heads or {})
        else:
            members = _tar_members(root, decompressed(root, archive, codec), heads or {})
        for member in members:
            if member.name in found:
                member = Member(member.name, None, "the archive has two files of this name")
            found[member.name] = member
    except BadInputError as error:
        found[""] = Member("", None, str(error))
    except (zipfile.BadZipFile, tarfile.TarError, RuntimeError, ValueError) as error:
        found[""] = Member("", None, f"it is a truncated or damaged archive ({error})")
    return list(found.values())


def _normalize(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")


def _zip_members(root: str, archive: FileRange) -> Iterator[Member]:
    if archive.offset is not None:
        raise BadInputError("it is a zip file inside an archive; extract one of the two")
    file = InputFile(root, archive).random_access()
    with _open_zip(file) as opened:
        compression.check_expansion(sum(info.file_size for info in opened.infolist()), file.size)
        for info in opened.infolist():
            name = _zip_name(info)
            if name.endswith("/"):
                continue
            name = _normalize(name)
            if info.flag_bits & _ENCRYPTED:
                yield Member(name, None, "it is encrypted")
            elif stat.S_ISLNK(info.external_attr >> 16):
                yield Member(name, None, "it is a link in a zip file")
            elif info.compress_type not in compression.ZIP_METHODS:
                yield Member(name, None, "its compression is not deflate; create the zip again")
            elif info.header_offset < 0:
                yield Member(name, None, "the archive is damaged where this file should begin")
            else:
                descriptor = compression.describe_zip_member(file, info)
                where = FileRange(archive.path, info.file_size, 0, packing=descriptor)
                yield Member(name, where._replace(version=archive.version))


def _open_zip(file: storage.OpenFile) -> zipfile.ZipFile:
    """zipfile reports a failure to read as damage, for which a build may skip the archive."""
    try:
        return zipfile.ZipFile(io.BufferedReader(Stream(file)))
    except zipfile.BadZipFile as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without setting the flag, and some Windows tools write backslashes."""
    name = info.filename.replace("\\", "/")
    with contextlib.suppress(UnicodeError):  # Then it really is in code page 437.
        return name if info.flag_bits & _UTF8_NAME else name.encode("cp437").decode()
    return name


def _gzipped_tar_members(root: str, archive: FileRange, heads: Heads) -> Iterator[Member]:
    """Lists the archive and checks its compressed data in one pass."""
    file = InputFile(root, archive)
    opened = file.random_access()
    descriptor, max_size = compression.start_gzip(file.path, opened)
    content = archive._replace(size=max_size, offset=0, crc32c=None, packing=descriptor)
    try:
        members = list(_tar_members(root, content, heads))
    except (BadInputError, tarfile.TarError, RuntimeError, ValueError):
        # Listing it again at its true size gives the members that precede the damage.
        size = compression.finish_gzip(file.path, opened, descriptor)
        yield from _tar_members(root, content._replace(size=size), heads)
    else:
        compression.finish_gzip(file.path, opened, descriptor)
        yield from members


def read_tar(stream: BinaryIO) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Yields the name and the header of each entry. It leaves `stream` after the last one.

    The header of a plain file holds only its name, type, size and offset.
    """
    with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8", tarinfo=_BoundedTarInfo) as tar:
        info, is_plain = tar.next(), not tar.pax_headers
        while info:
            tar.members.clear()  # type: ignore[attr-defined]
            yield _normalize(info.name), info
            info = _plain_header(stream, tar.offset) if is_plain else None
            if info:
                tar.offset = info.offset_data + info.size + -info.size % _TAR_BLOCK
            else:  # It steps back, which is too slow in a compressed stream to be done again.
                stream.seek(tar.offset - 1)  # tarfile then checks that the last member is whole.
                info, is_plain = tar.next(), False
        stream.seek(tar.offset)


def _plain_header(stream: BinaryIO, offset: int, may_extend: bool = True) -> tarfile.TarInfo | None:
    """Reads the usual header of a file several times as fast as tarfile, and declines any other."""
    stream.seek(offset)
    block = stream.read(_TAR_BLOCK)
    header = _PLAIN_HEADER.fullmatch(block)
    if not header:
        return None
    # The low half of Adler's checksum is 1 plus the sum of the bytes, if that is under 65,521.
    halves = zlib.adler32(block[:256]) % 65536 + zlib.adler32(block[256:]) % 65536 - 2
    if halves - sum(header["checksum"]) + 8 * ord(" ") != int(header["checksum"][:6], 8):
        return None
    size, start = int(header["size"], 8), offset + _TAR_BLOCK
    if header["type"] == b"x":  # Python's tarfile puts the time of each file in an extended header.
        is_time = may_extend and _only_times(stream.read(_TAR_BLOCK).rstrip(b"\0"), size)
        return _plain_header(stream, start + _TAR_BLOCK, may_extend=False) if is_time else None
    info = tarfile.TarInfo(header["name"].partition(b"\0")[0].decode(errors="surrogateescape"))
    info.type, info.size, info.offset_data = header["type"], size, start
    return None if info.isdir() and size else info


def _only_times(records: bytes, size: int) -> bool:
    matches = map(_TIME_RECORD.fullmatch, records.splitlines(keepends=True))
    return 0 < size == len(records) and all(m and int(m[1]) == len(m[0]) for m in matches)


def _tar_members(root: str, archive: FileRange, heads: Heads) -> Iterator[Member]:
    file = InputFile(root, archive)
    # A header is small, but each read of a remote or compressed file is slow.
    is_slow = storage.get_filesystem(file.path).remote or archive.packing
    ranges: dict[str, FileRange] = {}
    links: dict[str, str] = {}
    patterns = [(re.compile(pattern, re.IGNORECASE), size) for pattern, size in heads.items()]
    stored_size = compression.stored_size(archive.packing) if archive.packing else archive.size
    room = max(_HEADS_ALWAYS_ALLOWED, _HEADS_SHARE * stored_size)
    with file.open(4 << 20 if is_slow else _LOCAL_BUFFER) as stream:
        for name, info in read_tar(stream):
            if info.issym() or info.islnk():
                beside = posixpath.dirname(name) if info.issym() else ""
                links[name] = _normalize(posixpath.join(beside, info.linkname))
            elif info.isreg() and not info.issparse():
                if info.offset_data + info.size > archive.size:
                    raise BadInputError(f"it is a truncated archive that ends inside {name}")
                ranges[name] = archive.part(info.offset_data, info.size)
                wanted = next((size for pattern, size in patterns if pattern.search(name)), 0)
                head, head_size = None, min(wanted, info.size)
                if wanted and head_size <= room:
                    stream.seek(info.offset_data)
                    head = stream.read(head_size)
                    room -= head_size
                yield Member(name, ranges[name], None, head)
            elif not info.isdir():
                yield Member(name, None, "not a regular file")
        # tarfile treats a damaged header, or a truncation between members, as the end.
        end = stream.tell()
        is_complete = stream.read(_TAR_BLOCK) == bytes(_TAR_BLOCK)
        while is_complete and (rest := stream.read(1 << 20)):
            is_complete = not rest.strip(b"\0")
    for name, target in links.items():
        where = ranges.get(target) or ranges.get(links.get(target, ""))
        yield Member(name, where, None if where else "it is a link to no file of the archive")
    if not is_complete:
        raise BadInputError(
            "it is a truncated or damaged archive, or two joined into one, and can be read only "
            f"up to byte {end}"
        )
