"""Reads a text file in blocks of whole lines, as UTF-8, and tracks the byte range of each block."""

import codecs
import io
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from shardwright.errors import BadInputError, BuildError
from shardwright.formats import record_arrays, row_writers
from shardwright.formats.table import MAX_ROW
from shardwright.storage import checksums
from shardwright.storage.base import Stream
from shardwright.storage.input_file import FileRange, InputFile
from shardwright.util import extensions

if TYPE_CHECKING:
    import shardwright.sources.table._text_blocks as native
else:
    native = extensions.load("shardwright.sources.table._text_blocks")

_READ_SIZE = 1 << 20
# A NUL alone may be a database's padding. Binary data has other control codes too, or no text.
_BINARY = re.compile(rb"[\x01-\x08\x0e-\x1a\x7f]|\A\x00|\x00{256}")
_LINE_END = re.compile(rb"\r\n?|\n")


class TextFile:
    """A caller looks ahead with `peek`, and then uses `take` on the start of what it saw.

    Sizes count characters. They decide where blocks end, and a ledger knows a file only by the
    digests of its blocks. With any other measure, a stored dataset's source would look changed.
    """

    def __init__(self, root: str, where: FileRange, encoding: str | None) -> None:
        file = InputFile(root, where)
        self._where = where
        self.encoding, self._offset = _encoding(file.head(1024), encoding)
        file.verify()
        self._stream = Stream(file.random_access())
        self._stream.seek(self._offset)
        self._decoder = None
        if self.encoding != "utf-8":
            # A bad character passes as a surrogate, so that `check_text` can name its line.
            errors = "surrogatepass" if self.encoding.startswith("utf") else "surrogateescape"
            self._decoder = codecs.getincrementaldecoder(self.encoding)(errors)
        self._buffer = bytearray()  # What has been read, and not yet taken.
        self._peeked = 0
        self.line_number = 1  # The number of the next line to be taken.
        self.is_at_end = False

    def peek(self, size: int) -> bytes:
        """Returns the lines that hold the next `size` characters and one more, or all the rest."""
        if not self.is_at_end and self._characters(0, self._peeked) < size:
            start = self._skip(size)
            self._peeked = self._line_end(start)
            self.is_at_end = self._peeked == start
        return bytes(memoryview(self._buffer)[: self._peeked])

    def peek_characters(self, size: int) -> bytes:
        """Returns the next `size` characters, for a format that need not have lines."""
        self._peeked = self._skip(size)
        self.is_at_end = self._peeked == len(self._buffer)
        return bytes(memoryview(self._buffer)[: self._peeked])

    def peek_lines(self, size: int) -> list[str]:
        return lines_of(self.peek(size).decode(errors="surrogateescape"))

    def take(self, data: bytes) -> FileRange:
        """Consumes `data`. The caller passes it to `check_text`, perhaps on another thread."""
        stored = data
        if self._decoder:
            check_text(data, self.encoding, self.line_number)
            stored = data.decode().encode(self.encoding)
        del self._buffer[: len(data)]
        self._peeked -= len(data)
        start, self._offset = self._offset, self._offset + len(stored)
        self.line_number += _count_line_ends(data)
        if self.is_at_end and not self._buffer and self._offset != self._where.size:
            raise BuildError(f"its encoding, {self.encoding}, is stateful; convert it to UTF-8")
        part = self._where.part(start, len(stored))
        return part if self._decoder else part._replace(crc32c=checksums.crc32c(data))

    def take_lines(self, lines: Sequence[str]) -> FileRange:
        data = "".join(lines).encode(errors="surrogateescape")
        check_text(data, self.encoding, self.line_number)
        return self.take(data)

    def _read_more(self) -> bool:
        """Returns False at the end of the file."""
        before = len(self._buffer)
        while len(self._buffer) == before:
            data = self._stream.read(_READ_SIZE)
            self._buffer += self._transcoded(self._decoder, data) if self._decoder else data
            if not data:
                break
        return len(self._buffer) > before

    def _transcoded(self, decoder: codecs.IncrementalDecoder, data: bytes) -> bytes:
        try:
            return decoder.decode(data, final=not data).encode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(self.encoding, "ignore")
            valid = self._buffer + before.encode()
            line = self.line_number + _count_line_ends(bytes(valid))
            raise _undecodable(line, self.encoding) from error

    def _characters(self, start: int, stop: int) -> int:
        """Counts the bytes that start a character."""
        codes = np.frombuffer(self._buffer, "i1", stop - start, start)
        return int(native.characters(codes) if native else np.count_nonzero(codes >= -64))

    def _skip(self, characters: int) -> int:
        """Returns the offset after that many characters, or the end."""
        at = 0
        while characters and (at < len(self._buffer) or self._read_more()):
            stop = min(at + min(characters, _READ_SIZE), len(self._buffer))
            at, characters = stop, characters - self._characters(at, stop)
        while (at < len(self._buffer) or self._read_more()) and self._buffer[at] & 0xC0 == 0x80:
            at += 1
        return at

    def _line_end(self, start: int) -> int:
        at = start
        while True:
            match = _LINE_END.search(self._buffer, at)
            at, end = match.span() if match else (len(self._buffer), len(self._buffer))
            if end - start >= MAX_ROW:
                raise BadInputError(f"it has a line of over {MAX_ROW >> 20} MB")
            if end < len(self._buffer) or not self._read_more():
                return end


def read_block(file: InputFile, encoding: str) -> bytes:
    """Returns a block that the scan took, as UTF-8."""
    return file.read() if encoding == "utf-8" else file.read().decode(encoding).encode()


def check_text(data: bytes, encoding: str, first_line: int) -> None:
    try:
        as_array(data).view(pa.large_string()).validate(full=True)
    except pa.ArrowInvalid:
        try:
            data.decode()
        except UnicodeDecodeError as error:
            line = first_line + count_lines(data[: error.start + 1]) - 1
            raise _undecodable(line, encoding) from error


def as_array(data: bytes) -> pa.Array:
    """Returns an array whose one value is `data`, without a copy."""
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])


def line_ends(data: bytes) -> np.ndarray:
    """Returns a flag for each byte, which is set if it is the last of a line ending."""
    codes = np.frombuffer(data, np.uint8)
    ends = codes == ord("\n")
    if b"\r" in data:
        returns = codes == ord("\r")
        returns[:-1] &= ~ends[1:]
        ends |= returns
    return ends


def select_lines(data: bytes, positions: np.ndarray) -> bytes:
    """Returns the lines at increasing positions, with their endings."""
    starts = np.flatnonzero(line_ends(data)[:-1]) + 1
    lines = record_arrays.in_buffer(data, np.concatenate([[0], starts, [len(data)]]))
    return bytes(row_writers.content(lines.take(positions)))


def count_lines(data: bytes) -> int:
    inner = native.inner_line_ends(data) if native else np.count_nonzero(line_ends(data)[:-1])
    return int(inner) + bool(data)


def _count_line_ends(data: bytes) -> int:
    return count_lines(data) - (data[-1:] not in b"\r\n")


def lines_of(text: str) -> list[str]:
    """Unlike `splitlines`, it does not break at characters that may occur inside a value."""
    return io.StringIO(text, newline="").readlines()


def _undecodable(line: int, encoding: str) -> BuildError:
    return BuildError(
        f"line {line} is not {encoding}. Name its encoding, such as --encoding windows-1252"
    )


def _encoding(head: bytes, given: str | None) -> tuple[str, int]:
    """Returns the encoding with its byte order, and the size of any byte-order mark."""
    name = codecs.lookup(given or json.detect_encoding(head)).name.removesuffix("-sig")
    has_no_order = name in ("utf-16", "utf-32")
    for ordered in (f"{name}-le", f"{name}-be") if has_no_order else (name,):
        mark = "\ufeff".encode(ordered) if name.startswith("utf") else None
        if mark and head.startswith(mark):
            return ordered, len(mark)
    if given and not has_no_order:
        return name, 0
    # Without a mark, json judges by the first character alone, which need not be ASCII here.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if given or (max(even, odd) > max(1, len(head) / 8) and min(even, odd) <= len(head) / 64):
        return f"{name if given else 'utf-16'}-{'be' if even > odd else 'le'}", 0
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise BadInputError("it is a spreadsheet or a zip file, not text; save it as CSV")
    if b"\0" in head and _BINARY.search(head):
        raise BadInputError(
            f"it is not text: it starts with {head[:8]!r}, and byte {head.index(0)} is NUL"
        )
    return "utf-8", 0
