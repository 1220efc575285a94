"""Lists the members of zip and tar files as byte ranges, so that nothing is unpacked."""

import io
import posixpath
import re
import stat
import tarfile
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

from shardwright import storage
from shardwright.errors import BadInputError
from shardwright.storage import compression, spool
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.storage.placeholders import reject_placeholder_file

_EXTENSION = re.compile(r"\.(zip|tar|t[gx]z|tbz2?|tzst|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)
_TAR_BLOCK = 512
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class Member(NamedTuple):
    name: str  # Within the archive; "" for a problem of the archive itself.
    where: FileRange | None
    problem: str | None = None


def has_archive_extension(path: str) -> bool:
    return _EXTENSION.search(path) is not None


def stem(path: str) -> str:
    return _EXTENSION.sub("", posixpath.basename(path))


def looks_like_one(root: str, where: FileRange) -> bool:
    head = InputFile(root, where).head(_TAR_BLOCK)
    return head.startswith(b"PK\3\4") or head[257:262] == b"ustar"


def gunzipped(root: str, where: FileRange) -> FileRange:
    """The unpacked content of a gzip file. Any other file is returned as it is."""
    is_gzip = InputFile(root, where).head(3) == compression.GZIP_SIGNATURE
    return inflated(root, where) if is_gzip else where


def inflated(root: str, where: FileRange) -> FileRange:
    """The unpacked content of a gzip or zlib file."""
    file = InputFile(root, where)
    if where.offset is not None:
        raise BadInputError("it is gzipped within an archive; unpack one of the two")
    packed, size = compression.of_gzip(file.path, file.random_access())
    return FileRange(where.path, size, 0, None, where.alias, packed)


def members(root: str, archive: FileRange) -> list[Member]:
    """The files in it. What can be read of a damaged archive comes with the damage."""
    found: dict[str, Member] = {}
    try:
        head = InputFile(root, archive).head(256)
        reject_placeholder_file(head, "an archive")
        is_zip = head.startswith((b"PK\3\4", b"PK\5\6"))
        for member in _zip(root, archive) if is_zip else _tar(root, _bare(root, archive, head)):
            if member.name in found:
                member = Member(member.name, None, "the archive has two files of this name")
            found[member.name] = member
    except BadInputError as error:
        found[""] = Member("", None, str(error))
    except (zipfile.BadZipFile, tarfile.TarError, NotImplementedError, ValueError) as error:
        found[""] = Member("", None, f"a truncated or damaged archive ({error})")
    return list(found.values())


def _bare(root: str, tar: FileRange, head: bytes) -> FileRange:
    """A tar file without its compression."""
    codec = spool.codec_of(head)
    if not codec:
        return gunzipped(root, tar)
    if tar.offset is not None:
        raise BadInputError("it is compressed within an archive; unpack one of the two")
    file = InputFile(root, tar)
    packed, size = compression.of_spooled(file.path, file.random_access(), codec)
    return FileRange(tar.path, size, 0, None, tar.alias, packed)


def _tidy(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")


def _zip(root: str, archive: FileRange) -> Iterator[Member]:
    if archive.offset is not None:
        raise BadInputError("it is a zip file within an archive; unpack one of the two")
    file = InputFile(root, archive).random_access()
    with zipfile.ZipFile(io.BufferedReader(compression.Stream(file))) as opened:
        compression.require_modest(sum(info.file_size for info in opened.infolist()), file.size)
        for info in opened.infolist():
            name = _zip_name(info)
            if name.endswith("/"):
                continue
            name = _tidy(name)
            if info.flag_bits & _ENCRYPTED:
                yield Member(name, None, "it is encrypted")
            elif stat.S_ISLNK(info.external_attr >> 16):
                yield Member(name, None, "a link in a zip file")
            elif info.compress_type not in compression.ZIP_METHODS:
                yield Member(name, None, "it is compressed otherwise than by deflate; repack it")
            elif info.header_offset < 0:
                yield Member(name, None, "the archive is damaged where it should begin")
            else:
                packed = compression.of_zip_member(file, info)
                yield Member(name, FileRange(archive.path, info.file_size, 0, packing=packed))


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 and does not say so, and some Windows tools write backslashes."""
    name = info.filename.replace("\\", "/")
    if info.flag_bits & _UTF8_NAME or name.isascii():
        return name
    decoded = name.encode("cp437", errors="replace").decode(errors="replace")
    return name if "\ufffd" in decoded or "?" in decoded else decoded


def _tar(root: str, archive: FileRange) -> Iterator[Member]:
    file = InputFile(root, archive)
    # A header is small, but a request to a remote file is slow and a seek in a packed one is too.
    is_slow = storage.get_filesystem(file.path).remote or archive.packing
    ranges: dict[str, FileRange] = {}
    links: dict[str, str] = {}
    with (
        file.open(4 << 20 if is_slow else _TAR_BLOCK) as stream,
        tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as opened,
    ):
        while info := opened.next():
            opened.members.clear()  # type: ignore[attr-defined]
            name = _tidy(info.name)
            if info.issym() or info.islnk():
                beside = posixpath.dirname(name) if info.issym() else ""
                links[name] = _tidy(posixpath.join(beside, info.linkname))
            elif info.isreg() and not info.issparse():
                if info.offset_data + info.size > archive.size:
                    raise BadInputError(f"a truncated archive: it ends within {name}")
                ranges[name] = archive.part(info.offset_data, info.size)
                yield Member(name, ranges[name])
            elif not info.isdir():
                yield Member(name, None, "not a regular file")
        # tarfile takes a damaged header, or a cut between members, for the end.
        stream.seek(opened.offset)
        is_whole = stream.read(_TAR_BLOCK) == bytes(_TAR_BLOCK)
        while is_whole and (rest := stream.read(1 << 20)):
            is_whole = not rest.strip(b"\0")
    for name, target in links.items():
        where = ranges.get(target) or ranges.get(links.get(target, ""))
        yield Member(name, where, None if where else "a link that leads to no file of the archive")
    if not is_whole:
        raise BadInputError(
            f"a truncated or damaged archive, or two joined into one: it can be read only up to "
            f"byte {opened.offset}"
        )
