"""Finds how far a compressed Arrow IPC file expands, before it is decompressed.

Arrow allocates whatever each buffer claims, and has no call that tells the claims.
"""

import struct
from collections.abc import Iterator
from typing import Any

from shardwright.errors import BadInputError
from shardwright.formats.base import ReadAheadBuffer
from shardwright.storage import OpenFile, compression

FILE_MAGIC = b"ARROW1"

_READ_SIZE = 1 << 20
# These are the numbers of types and fields in Arrow's Message.fbs and File.fbs.
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_DATA, _BUFFERS, _COMPRESSION = 1, 2, 3
_DICTIONARIES, _RECORD_BATCHES = 2, 3


def check_expansion(file: OpenFile) -> None:
    window, size = ReadAheadBuffer(file, _READ_SIZE, max_gap=_READ_SIZE), 0
    try:
        for batch, body in _batches(window):
            if not batch.has(_COMPRESSION):  # A writer compresses every batch or none.
                return
            for offset, length in batch.structs(_BUFFERS, "qq"):
                size += max(0, _number(window, body + offset, "q")) if length else 0
            compression.check_expansion(size, file.size)
    except struct.error as error:
        raise BadInputError("truncated or corrupt Arrow IPC: its metadata is damaged") from error


class _Table:
    """A table of FlatBuffers, to which the offset at `at` points."""

    def __init__(self, window: ReadAheadBuffer, at: int) -> None:
        self._window, self._at = window, at + _number(window, at, "I")
        self._places = self._at - _number(window, self._at, "i")

    def has(self, field: int) -> bool:
        return self._place(field) != self._at

    def number(self, field: int, code: str) -> int:
        return _number(self._window, self._place(field), code) if self.has(field) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._window, self._place(field))

    def structs(self, field: int, codes: str) -> Iterator[Any]:
        at = self._place(field) + self.number(field, "I")
        size = struct.calcsize(codes) * _number(self._window, at, "I") * self.has(field)
        return struct.iter_unpack(f"<{codes}", self._window[at + 4 : at + 4 + size])

    def _place(self, field: int) -> int:
        is_listed = 4 + 2 * field < _number(self._window, self._places, "H")
        return self._at + is_listed * _number(self._window, self._places + 4 + 2 * field, "H")


def _number(window: ReadAheadBuffer, at: int, code: str) -> int:
    data = window[at : at + struct.calcsize(code)] if 0 <= at < len(window) else b""
    return int(struct.unpack(f"<{code}", data)[0])


def _batches(window: ReadAheadBuffer) -> Iterator[tuple[_Table, int]]:
    """Yields the description of each batch of rows or dictionary, and where its body starts."""
    for message, body in _messages(window):
        kind = message.number(_HEADER_TYPE, "B")
        if kind in (_DICTIONARY_BATCH, _RECORD_BATCH):
            header = message.table(_HEADER)
            yield header if kind == _RECORD_BATCH else header.table(_DATA), body


def _messages(window: ReadAheadBuffer) -> Iterator[tuple[_Table, int]]:
    def span(at: int) -> tuple[int, int]:
        at += 4 * (_number(window, at, "i") == -1)  # Older writers omit this marker.
        return at + 4, at + 4 + _number(window, at, "I")

    if window[0 : len(FILE_MAGIC)] == FILE_MAGIC:
        end = len(window) - len(FILE_MAGIC) - 4
        footer = _Table(window, end - _number(window, end, "I"))
        for field in (_DICTIONARIES, _RECORD_BATCHES):
            for offset, size, _ in footer.structs(field, "qi4xq"):
                yield _Table(window, span(offset)[0]), offset + size
        return
    start, body = span(0)
    while body > start:
        message = _Table(window, start)
        yield message, body
        start, body = span(body + message.number(_BODY_LENGTH, "Q"))
