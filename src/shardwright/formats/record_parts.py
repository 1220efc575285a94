"""Reads part of a record, in the formats that store each record uncompressed in its own block."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from shardwright.formats import array_record
from shardwright.formats.base import Block
from shardwright.formats.tfrecord import framing
from shardwright.storage import OpenFile


class PlacedRecord(NamedTuple):
    record: bytes | memoryview
    start: int  # Its offset in its block, as `RecordLayout.read_part` counts.


class RecordLayout(Protocol):
    def read_record(self, file: OpenFile, block: Block) -> PlacedRecord:
        """Reads and checks the whole record."""

    def read_part(self, file: OpenFile, block: Block, start: int, stop: int) -> bytes:
        """Reads a range of the block. The caller must check it."""


class _TFRecordLayout:
    def read_record(self, file: OpenFile, block: Block) -> PlacedRecord:
        record = framing.payload_of(file.read(block.offset, block.size))
        return PlacedRecord(record, framing.HEADER_SIZE)

    def read_part(self, file: OpenFile, block: Block, start: int, stop: int) -> bytes:
        return file.read(block.offset + start, stop - start)


class _ArrayRecordLayout:
    """Its offsets leave out the headers with which Riegeli interrupts a chunk."""

    def read_record(self, file: OpenFile, block: Block) -> PlacedRecord:
        return PlacedRecord(*array_record.place_record(file.read(block.offset, block.size), block))

    def read_part(self, file: OpenFile, block: Block, start: int, stop: int) -> bytes:
        return array_record.read_part_of_chunk(file, block.offset, start, stop)


def layout_of(settings: Mapping[str, Any]) -> RecordLayout | None:
    """Takes a manifest's settings, and returns None if its records can only be read whole."""
    layouts: dict[str, RecordLayout] = {
        "tfrecord": _TFRecordLayout(),
        "array_record": _ArrayRecordLayout(),
    }
    return layouts.get(settings["format"]) if settings["compression"] == "none" else None
