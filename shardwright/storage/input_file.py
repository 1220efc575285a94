"""A reference to some input bytes, and the way to read them."""

import contextlib
import io
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from shardwright import storage
from shardwright.errors import BadInputError, BuildError
from shardwright.storage import checksums
from shardwright.storage import compression as packings
from shardwright.storage.compression import Stream

# A tf.train.Example, like any protobuf message, must stay under 2 GB.
MAX_READ = (1 << 31) - (1 << 20)
_STREAM_BUFFER = 4 << 20
_UNREADABLE = -1  # In place of the checksum of a damaged member of an archive.


class FileRange(NamedTuple):
    """A whole file of `size` bytes or, with an `offset`, that many bytes of a larger one."""

    path: str  # Relative to the source's root, which "" stands for; or absolute.
    size: int
    offset: int | None = None
    crc32c: int | None = None  # Where the listing gives it; saves a read when a build is rerun.
    alias: str | None = None  # Its name, if that is not its path: a member of an archive has one.
    packing: Sequence[Any] | None = None  # If set, `offset` counts the bytes once unpacked.

    @property
    def name(self) -> str:
        return self.alias or self.path

    def part(self, start: int, size: int) -> "FileRange":
        """Like a slice, it stops at the end: another member of an archive may lie beyond."""
        if start < 0 or size < 0:
            raise ValueError(f"a part of {self.name} cannot start at {start} with {size} bytes")
        start = min(start, self.size)
        size = min(size, self.size - start)
        return self._replace(size=size, offset=(self.offset or 0) + start, crc32c=None)


def locate(root: str, path: str) -> str:
    if not path or storage.is_absolute(path):
        return path or root
    return storage.join(root, path)


def describe(root: str, name: str) -> str:
    """A file's name as a message gives it. A source that is one file goes by its own name."""
    own = root.rpartition("/")[2]
    return root + name[len(own) :] if name.partition(", ")[0] == own else locate(root, name)


class InputFile:
    """The content of one of an item's files. Remembers the checksum of what it hands out."""

    def __init__(self, root: str, where: FileRange) -> None:
        self.path = locate(root, where.path)  # For a member of an archive, the archive's.
        self.name = where.name
        self.size = where.size
        self._where = where
        self._crc32c = where.crc32c
        self._zip_crc32 = packings.whole_crc32(where.packing, where.size) if where.packing else None
        self._fetched: bytes | None = None
        self._version: object = None

    def prefetch(self) -> None:
        with contextlib.suppress(BadInputError):  # The source's own read will raise it again.
            self._fetched = self.read()

    def read(self) -> bytes:
        if self._fetched is not None:
            return self._fetched
        size, offset = self.size, self._where.offset
        if size > MAX_READ:
            raise BadInputError(f"it has {size:,} bytes, and an example must stay under 2 GB")
        if offset is None:
            data = storage.get_filesystem(self.path).read(self.path)
        else:
            data = self.random_access().read(0, size)
        crc = checksums.crc32c(data)
        if len(data) != size or self._crc32c not in (None, crc):
            raise self._changed()
        if self._zip_crc32 is not None and self._zip_crc32 != zlib.crc32(data):
            raise BadInputError("it fails the archive's checksum")
        self._crc32c = crc
        return data

    def head(self, size: int) -> bytes:
        """Its first bytes."""
        return self._fetched[:size] if self._fetched else self.random_access().read(0, size)

    def open(self, buffer_size: int = _STREAM_BUFFER) -> BinaryIO:
        """A seekable stream, for content too large to hold at once."""
        if self._fetched is not None:
            return io.BytesIO(self._fetched)
        self.verify()
        return self._stream(buffer_size)

    def verify(self) -> None:
        """Checks a member of a zip file against the archive's checksum, as `read` does."""
        if self._zip_crc32 is not None:
            self.checksum()

    def lines(self, encoding: str = "utf-8-sig") -> Iterator[str]:
        """Streams its text, without the line ends."""
        with io.TextIOWrapper(self.open(), encoding) as text:
            try:
                yield from (line.removesuffix("\n") for line in text)
            except UnicodeDecodeError as error:
                raise BadInputError(f"it is not {error.encoding} text: {error.reason}") from error

    def random_access(self) -> storage.OpenFile:
        _, size, offset, _, _, packing = self._where
        file = self._open_unchanged()
        if packing and not packings.still_fits(packing, file):
            raise self._changed()
        if packing:
            file = packings.unpacked(self.path, file, packing)
        elif file.size != size if offset is None else file.size < offset + size:
            raise self._changed()
        return packings.Window(file, offset or 0, size)

    def checksum(self) -> int:
        was_streamed = self._crc32c is None and self._version is not None
        if self._crc32c is None and self.size <= _STREAM_BUFFER:
            self.read()
        if self._crc32c is None:
            crc = zip_crc = 0
            with self._stream(_STREAM_BUFFER) as stream:
                while data := stream.read(_STREAM_BUFFER):
                    crc = checksums.extend_crc32c(crc, data)
                    zip_crc = zip_crc if self._zip_crc32 is None else zlib.crc32(data, zip_crc)
            if self._zip_crc32 not in (None, zip_crc):
                raise BadInputError("it fails the archive's checksum")
            self._crc32c = crc
        if was_streamed:  # Else this could be the checksum of other content than was handed out.
            self._open_unchanged()
        return self._crc32c

    def fingerprint(self) -> int:
        """The checksum, or a mark that there is none to be had."""
        try:
            return self.checksum()
        except BadInputError:
            return _UNREADABLE

    def _open_unchanged(self) -> storage.OpenFile:
        file = storage.get_filesystem(self.path).open(self.path)
        version = file.version
        if self._version not in (None, version):
            raise self._changed()
        self._version = version
        return file

    def _stream(self, buffer_size: int) -> BinaryIO:
        return io.BufferedReader(Stream(self.random_access()), max(1, min(buffer_size, self.size)))

    def _changed(self) -> BuildError:
        return BuildError(f"{self.path} changed during the build; run the build again")
