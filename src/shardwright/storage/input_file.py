"""`FileRange` refers to some input bytes, and `InputFile` reads them."""

import array
import codecs
import contextlib
import dataclasses
import functools
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from shardwright import storage
from shardwright.errors import BadInputError, BuildError
from shardwright.storage import checksums, compression, spool
from shardwright.storage.base import Stream, Window
from shardwright.storage.buffers import Preloaded
from shardwright.storage.objects import ObjectStorage
from shardwright.util import extensions
from shardwright.util.terminal import one_line

if TYPE_CHECKING:
    import shardwright.storage._small_files as native
else:
    native = extensions.load("shardwright.storage._small_files")

# A tf.train.Example, like any protobuf message, must stay under 2 GB.
MAX_READ = (1 << 31) - (1 << 20)
_STREAM_BUFFER = 4 << 20
_SEARCH_SIZE = 16 << 10
_MAX_GAP = 4096  # Between neighbours in a tar file lie padding and up to three headers.
_UNREADABLE = -1  # It replaces the checksum of a damaged archive member.
_AHEAD_SIZE, _AHEAD_FILES = 1 << 20, 256
_MIN_ON_DISK, _MAX_ON_DISK = 1 << 20, 16 << 30


class FileRange(NamedTuple):
    """A reference to a whole file, or to some bytes of a larger one. `InputFile` reads it.

    Attributes:
      path: an absolute path, or one from the source's root. "" is the root itself.
      size: the number of bytes.
      offset: where they start, or None for a whole file.
      crc32c: their checksum. If the listing provides it, a rerun need not read the file.
      alias: its `name` if that differs from its path, as for a member of an archive.
      packing: how to decompress the file. If it is set, `offset` counts decompressed bytes.
      version: that of the file when it was listed. No other version is read.
      spool_size: for a member of a shuffled tar.gz, the size of all such archives.
    """

    path: str
    size: int
    offset: int | None = None
    crc32c: int | None = None
    alias: str | None = None
    packing: compression.Descriptor | None = None
    version: int | None = None
    spool_size: int = 0

    @classmethod
    def of(cls, path: str, alias: str | None = None) -> "FileRange":
        """Returns the whole of a file, as it is now.

        Args:
          path: an absolute local path, or a `gs://` or `s3://` one.
          alias: the name by which items and messages know it. By default it is `path`.
        """
        file = storage.get_filesystem(path).open(path)
        return cls(path, file.size, alias=alias, version=file.version)

    @property
    def name(self) -> str:
        """For a listed file, its path from the source's root, through any archive."""
        return self.alias or self.path

    @property
    def codec(self) -> str | None:
        """What it is decompressed from, such as "gzip" or "zip", or None."""
        return compression.codec_of(self.packing)

    def part(self, start: int, size: int) -> "FileRange":
        """Returns a subrange. Like a slice, it never extends past the end of this range.

        Args:
          start: the offset of its first byte within this range.
          size: the most bytes that it has.
        """
        if start < 0 or size < 0:
            raise ValueError(f"a part of {self.name} cannot start at {start} with {size} bytes")
        start = min(start, self.size)
        size = min(size, self.size - start)
        return self._replace(size=size, offset=(self.offset or 0) + start, crc32c=None)


def locate(root: str, path: str) -> str:
    if not path or storage.is_absolute(path):
        return path or root
    return f"{root.rstrip('/')}/{path}"


def describe(root: str, name: str) -> str:
    """Returns a file's full path for a message. `root` may be the file itself."""
    own = root.rpartition("/")[2]
    return root + name[len(own) :] if f"{name}, ".startswith(f"{own}, ") else locate(root, name)


class InputFile:
    """Reads one of an item's files, and remembers the checksum of the content.

    Args:
      root: the source's root, from which a relative `where.path` starts.
      where: the file, or the part of one, to read.

    Attributes:
      name: the file's path from the source's root, through any archive.
      size: the number of its bytes, after any decompression.
      path: its full path. For a member of an archive, it is the archive's.
    """

    _zip_crc32: int | None = None
    _fetched: bytes | None = None
    _preloaded: storage.OpenFile | None = None
    _was_opened = False
    _is_unclaimed = False  # It was read ahead, and its source may still open the path by itself.

    def __init__(self, root: str, where: FileRange) -> None:
        self.path = locate(root, where.path)
        self.name = where.alias or where.path
        self.size = where.size
        self._where = where
        self._crc32c = where.crc32c
        self._version = where.version
        if where.packing:
            self._zip_crc32 = compression.member_crc32(where.packing, where.size)

    @staticmethod
    def small_and_local(files: Iterable["InputFile"]) -> list["InputFile"]:
        """Returns those that `read_together` takes."""
        return [
            file
            for file in (files if native else ())
            if file.size <= _STREAM_BUFFER and file.path.startswith("/")
            if file._version is not None and not file._where.packing
        ]

    @staticmethod
    def read_together(files: Sequence["InputFile"], place: "array.array[int]") -> None:
        """Prefetches files in one call. One that fails is left for its own `read` to report.

        Args:
          files: what `small_and_local` gave.
          place: one 64-bit integer, which shows other threads the number of the file being read.
        """
        requests = []
        for file in files:
            offset = file._where.offset
            requests.append(
                (file.path, -1 if offset is None else offset, file.size, file._version or 0)
            )
        for file, data in zip(files, native.read_all(requests, place), strict=True):
            if data is not None:
                crc = checksums.crc32c(data)
                if file._crc32c in (None, crc):
                    file._fetched, file._crc32c, file._is_unclaimed = data, crc, True

    def prefetch(self) -> None:
        if self._where.codec == "gzip":
            return  # Many threads would each decompress the same bytes.
        with contextlib.suppress(BadInputError):  # The source's own read will raise it again.
            self._fetched = self.read()

    @staticmethod
    def prefetch_together(files: Sequence["InputFile"]) -> None:
        """Prefetches files. Those that are neighbours in an archive share one request."""
        extents = []
        for file in files:
            span = file._stored_span()
            if span:
                extents.append(_Extent(file.path, *span, [file]))
        for run in _join_neighbours(extents):
            try:
                preloaded = Preloaded(run.files[0]._open_unchanged(), run.start, run.stop)
            except FileNotFoundError:
                run.files[0].check_unchanged()
                raise
            for file in run.files:
                file._preloaded = preloaded
        for file in files:
            file.prefetch()
            file._preloaded = None

    def read(self) -> bytes:
        """Returns the whole content.

        Raises:
          BadInputError: if it has 2 GB or more, or is damaged in its archive.
          BuildError: if the file has changed since it was listed.
        """
        if self._fetched is not None:
            self._is_unclaimed = False
            return self._fetched
        size, offset = self.size, self._where.offset
        if size > MAX_READ:
            raise BadInputError(f"it has {size:,} bytes, and an example must stay under 2 GB")
        files = storage.get_filesystem(self.path)
        try:
            if offset is not None or spool.keeps_download((self.path, self._version)):
                data = self.random_access().read(0, size)
            elif isinstance(files, ObjectStorage) and self._where.crc32c is None:
                data = files.download(self.path, self._version)
            else:
                data = files.read(self.path)
        except FileNotFoundError:
            self.check_unchanged()
            raise
        # A listed checksum proves the content, and an object is read at its version.
        if self._where.crc32c is None and not files.remote:
            self.check_unchanged()
        crc = checksums.crc32c(data)
        if len(data) != size or self._crc32c not in (None, crc):
            raise self._changed()
        if self._zip_crc32 is not None and self._zip_crc32 != zlib.crc32(data):
            raise BadInputError("it fails the archive's checksum")
        self._crc32c = crc
        return data

    def member(self, where: FileRange, data: bytes) -> "InputFile":
        """Returns the file of a range within this one, whose bytes are already at hand."""
        file = InputFile(self.path, where._replace(path=""))
        file._fetched = data
        return file

    def head(self, size: int) -> bytes:
        """Returns the first `size` bytes."""
        return self._fetched[:size] if self._fetched else self.random_access().read(0, size)

    def open(self, buffer_size: int = _STREAM_BUFFER) -> BinaryIO:
        """Returns a seekable stream, for content that is too large to hold in memory.

        Args:
          buffer_size: how many bytes it reads ahead.
        """
        if self._fetched is not None:
            return io.BytesIO(self.read())
        self.verify()
        return self._stream(buffer_size)

    def verify(self) -> None:
        """Checks a member of a zip file against the archive's checksum, as `read` does."""
        if self._zip_crc32 is not None:
            self.checksum()

    def lines(self, encoding: str = "utf-8-sig") -> Iterator[str]:
        """Yields the lines of its text, without line endings.

        A line ends at LF or CRLF. A lone CR ends one only in a file that has no LF.

        Args:
          encoding: that of the text. The default is UTF-8, with or without a byte-order mark.

        Raises:
          BadInputError: if the text is not in that encoding.
        """
        stream = self.open()
        newline = "\n" if has_line_feed(stream, encoding) else "\r"
        stream.seek(0)
        with io.TextIOWrapper(stream, encoding, newline=newline) as text:
            try:
                for line in text:
                    yield line[:-2] if line.endswith("\r\n") else line.removesuffix(newline)
            except UnicodeDecodeError as error:
                raise BadInputError(f"it is not {error.encoding} text: {error.reason}") from error

    def random_access(self) -> storage.OpenFile:
        size, offset, descriptor = self.size, self._where.offset, self._where.packing
        file = self._open_unchanged()
        if descriptor and not self._is_pinned() and not compression.matches(descriptor, file):
            raise self._changed()
        if descriptor:
            file = compression.open_decompressed(
                self.path, file, descriptor, self._where.spool_size
            )
        elif file.size != size if offset is None else file.size < offset + size:
            raise self._changed()
        return Window(file, offset or 0, size)

    def checksum(self) -> int:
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
        # An open local file can be written in place, unlike an open object.
        if (self._was_opened or self._is_unclaimed) and not storage.get_filesystem(
            self.path
        ).remote:
            self.check_unchanged()
        return self._crc32c

    def fingerprint(self) -> int:
        """Returns the checksum, or a fixed marker if the file is too damaged to have one."""
        try:
            return self.checksum()
        except BadInputError:
            return _UNREADABLE

    def check_unchanged(self) -> None:
        """Raises BuildError if the file is no longer the version that was listed or opened."""
        if self._version is None:
            return
        try:
            version = storage.get_filesystem(self.path).version(self.path)
        except FileNotFoundError as error:
            raise self._changed() from error
        if version != self._version:
            raise self._changed()

    def _is_pinned(self) -> bool:
        """Whether it is a part of an object, every read of which names the listed version."""
        is_listed_part = self._where.offset is not None and self._where.version is not None
        return is_listed_part and storage.get_filesystem(self.path).remote

    def _stored_span(self) -> tuple[int, int] | None:
        """Returns the range of the object that holds its bytes, if it can be known."""
        offset, descriptor = self._where.offset, self._where.packing
        if offset is None or not self._is_pinned():
            return None
        if not descriptor:
            return offset, offset + self.size
        return None if self._zip_crc32 is None else compression.stored_span(descriptor, self.name)

    def _open_unchanged(self) -> storage.OpenFile:
        try:
            file = self._preloaded or spool.open_download((self.path, self._version), self._open)
        except FileNotFoundError:
            self.check_unchanged()
            raise
        if self._version not in (None, file.version):
            raise self._changed()
        self._version, self._was_opened = file.version, True
        return file

    def _open(self) -> storage.OpenFile:
        if self._is_pinned():
            return _open_once(self.path, self._version)
        return storage.get_filesystem(self.path).open(self.path)

    def _stream(self, buffer_size: int) -> BinaryIO:
        return io.BufferedReader(Stream(self.random_access()), max(1, min(buffer_size, self.size)))

    def _changed(self) -> BuildError:
        return BuildError(f"{one_line(self.path)} changed during the build; run the build again")


def read_ahead(root: str, files: Iterable[FileRange]) -> Iterator[InputFile]:
    """Yields a reader of each file. It prefetches the small local ones, many in one call."""
    for run in in_runs(files, _AHEAD_SIZE, _AHEAD_FILES):
        opened = [InputFile(root, where) for where in run]
        small = InputFile.small_and_local(opened)
        if small:
            InputFile.read_together(small, array.array("q", [0]))
        for file in small:
            file._is_unclaimed = False
        yield from opened


def in_runs(files: Iterable[FileRange], max_size: int, max_files: int) -> Iterator[list[FileRange]]:
    """Yields consecutive files, up to a limit. No two compressed archives share a run."""
    for _, group in itertools.groupby(files, lambda file: file.packing and file.path):
        run, size = [], 0
        for file in group:
            run.append(file)
            size += file.size
            if size >= max_size or len(run) == max_files:
                yield run
                run, size = [], 0
        if run:
            yield run


def has_line_feed(stream: BinaryIO, encoding: str) -> bool:
    """Returns whether the rest of a text has an LF. It reads no further than it must."""
    chunks = iter(lambda: stream.read(_SEARCH_SIZE), b"")
    return any("\n" in text for text in codecs.iterdecode(chunks, encoding, "replace"))


@dataclasses.dataclass
class _Extent:
    """A range of an object, and the files that lie in it."""

    path: str
    start: int
    stop: int
    files: list[InputFile]


def _join_neighbours(extents: Sequence[_Extent]) -> list[_Extent]:
    runs: list[_Extent] = []
    for extent in sorted(extents, key=lambda each: (each.path, each.start, each.stop)):
        last = runs[-1] if runs else None
        if last and last.path == extent.path and extent.start <= last.stop + _MAX_GAP:
            last.stop = max(last.stop, extent.stop)
            last.files += extent.files
        else:
            runs.append(extent)
    return runs


def downloading_once(root: str, where: FileRange) -> contextlib.AbstractContextManager[None]:
    """Within the block, no part of a large object is downloaded twice, if the disk has room."""
    path = locate(root, where.path)
    is_whole_object = where.offset is None and storage.get_filesystem(path).remote
    if is_whole_object and _MIN_ON_DISK < where.size <= _MAX_ON_DISK and spool.has_room(where.size):
        return spool.keeping_download((path, where.version))
    return contextlib.nullcontext()


def keep_downloads(root: str, files: Sequence[FileRange]) -> None:
    """Does that for all of a bucket's `files`, until `spool.release`.

    They must leave most of the disk free, since the dataset may be written to it.
    """
    if storage.get_filesystem(root).remote and 5 * sum(f.size for f in files) <= spool.free_space():
        spool.keep_downloads((locate(root, file.path), file.version) for file in files)


@functools.lru_cache(maxsize=1 << 14)
def _open_once(path: str, version: int) -> storage.OpenFile:
    """Opening an object takes a request, which the members of an archive can share."""
    return storage.get_filesystem(path).open(path)
