"""Reads a text file in batches of lines, and knows the bytes that each came from."""

import codecs
import io
from collections.abc import Sequence

from shardwright.errors import BadInputError, BuildError
from shardwright.sources.table.base import MAX_ROW
from shardwright.storage.input_file import FileRange, InputFile

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class TextFile:
    """`peek` at lines, then `take` those that make a block."""

    def __init__(self, root: str, where: FileRange, encoding: str | None) -> None:
        file = InputFile(root, where)
        self._where = where
        self.encoding, self._offset = _encoding(file.head(1024), encoding)
        stream = file.open()
        stream.seek(self._offset)
        self._text = io.TextIOWrapper(stream, self.encoding, "surrogateescape", newline="")
        self._lines: list[str] = []
        self.line_number = 1  # Of the next line to be taken.
        self.is_at_end = False

    def peek(self, size: int) -> list[str]:
        """The lines not yet taken: about `size` characters of them, or all that are left."""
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
            raise self._undecodable(self.line_number + len(self._lines), error) from error
        return self._lines

    def take(self, count: int) -> FileRange:
        taken, self._lines = self._lines[:count], self._lines[count:]
        try:
            size = len("".join(taken).encode(self.encoding))
        except UnicodeEncodeError as error:
            before = lines_of(error.object[: error.start + 1])
            raise self._undecodable(self.line_number + len(before) - 1, error) from error
        start, self._offset = self._offset, self._offset + size
        self.line_number += count
        if self.is_at_end and not self._lines and self._offset != self._where.size:
            raise BuildError(f"its encoding, {self.encoding}, has states; convert it to UTF-8")
        return self._where.part(start, size)

    def _undecodable(self, line: int, error: UnicodeError) -> BuildError:
        return BuildError(
            f"line {line} is not {self.encoding}. Name its encoding, such as "
            "--encoding windows-1252"
        )


def block_lines(files: Sequence[InputFile], encoding: str) -> list[str]:
    return lines_of(files[0].read().decode(encoding))


def lines_of(text: str) -> list[str]:
    """Not `splitlines`, which also breaks at characters that may lie within a value."""
    return io.StringIO(text, newline="").readlines()


def _encoding(head: bytes, given: str | None) -> tuple[str, int]:
    """The encoding, and the size of the mark that states it."""
    for mark, stated in _MARKS.items():
        if head.startswith(mark):
            return stated, len(mark)
    name = codecs.lookup(given).name.removesuffix("-sig") if given else None
    if name and name not in ("utf-16", "utf-32"):
        return name, 0
    if name == "utf-32":
        return "utf-32-be" if head[:1] == b"\0" else "utf-32-le", 0
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if name or (max(even, odd) > len(head) / 8 and min(even, odd) <= len(head) / 64):
        return "utf-16-be" if even > odd else "utf-16-le", 0
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise BadInputError("a spreadsheet or a zip file, not text; save it as CSV")
    if b"\0" in head:
        raise BadInputError(
            f"not text: it starts with {head[:8]!r}, and byte {head.index(0)} is NUL"
        )
    return "utf-8", 0
