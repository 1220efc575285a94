"""Reads a text file in batches of lines, and tracks the byte range of each batch."""

import codecs
import io
import json
from collections.abc import Sequence

from shardwright.errors import BadInputError, BuildError
from shardwright.formats.table import MAX_ROW
from shardwright.storage.input_file import FileRange, InputFile


class TextFile:
    """A caller looks ahead with `peek`, and then uses `take` on the lines that form a block."""

    def __init__(self, root: str, where: FileRange, encoding: str | None) -> None:
        file = InputFile(root, where)
        self._where = where
        self.encoding, self._offset = _encoding(file.head(1024), encoding)
        stream = file.open()
        stream.seek(self._offset)
        self._text = io.TextIOWrapper(stream, self.encoding, "surrogateescape", newline="")
        self._lines: list[str] = []
        self.line_number = 1  # The number of the next line to be taken.
        self.is_at_end = False

    def peek(self, size: int) -> list[str]:
        """Returns about `size` characters of the lines not yet taken, or all that are left."""
        held = sum(map(len, self._lines))
        try:
            if held < size and not self.is_at_end:
                text = self._text.read(size - held)
                rest = self._text.readline(MAX_ROW)
                if len(rest) == MAX_ROW:
                    raise BadInputError(f"it has a line of over {MAX_ROW >> 20} MB")
                self._lines += lines_of(text + rest)
                self.is_at_end = not rest
        except UnicodeError as error:
            raise self._undecodable(self.line_number + len(self._lines)) from error
        return self._lines

    def take(self, count: int) -> FileRange:
        taken, self._lines = self._lines[:count], self._lines[count:]
        try:
            size = len("".join(taken).encode(self.encoding))
        except UnicodeEncodeError as error:
            before = lines_of(error.object[: error.start + 1])
            raise self._undecodable(self.line_number + len(before) - 1) from error
        start, self._offset = self._offset, self._offset + size
        self.line_number += count
        if self.is_at_end and not self._lines and self._offset != self._where.size:
            raise BuildError(f"its encoding, {self.encoding}, is stateful; convert it to UTF-8")
        return self._where.part(start, size)

    def _undecodable(self, line: int) -> BuildError:
        return BuildError(
            f"line {line} is not {self.encoding}. Name its encoding, such as "
            "--encoding windows-1252"
        )


def block_lines(files: Sequence[InputFile], encoding: str) -> list[str]:
    return lines_of(files[0].read().decode(encoding))


def lines_of(text: str) -> list[str]:
    """Unlike `splitlines`, it does not break at characters that may occur inside a value."""
    return io.StringIO(text, newline="").readlines()


def _encoding(head: bytes, given: str | None) -> tuple[str, int]:
    """Returns the encoding with its byte order, and the size of any byte-order mark."""
    name = codecs.lookup(given or json.detect_encoding(head)).name.removesuffix("-sig")
    has_no_order = name in ("utf-16", "utf-32")
    for ordered in (f"{name}-le", f"{name}-be") if has_no_order else (name,):
        if name.startswith("utf") and head.startswith(mark := "\ufeff".encode(ordered)):
            return ordered, len(mark)
    if given and not has_no_order:
        return name, 0
    # Without a mark, json judges by the first character alone, which need not be ASCII here.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if given or (max(even, odd) > len(head) / 8 and min(even, odd) <= len(head) / 64):
        return f"{name if given else 'utf-16'}-{'be' if even > odd else 'le'}", 0
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise BadInputError("it is a spreadsheet or a zip file, not text; save it as CSV")
    if b"\0" in head:
        raise BadInputError(
            f"it is not text: it starts with {head[:8]!r}, and byte {head.index(0)} is NUL"
        )
    return "utf-8", 0
