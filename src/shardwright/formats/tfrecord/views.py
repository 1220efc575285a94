"""Finds a feature's bytes in a record without copying them. Protobuf would copy them twice."""

from collections.abc import Iterator

from shardwright.formats.tfrecord import wire
from shardwright.formats.tfrecord.columns import Column

_FIRST, _SECOND = b"\x0a\x12"  # The tags of the length-delimited fields 1 and 2.
BOTH_FIELDS = _FIRST, _SECOND


def take_values(record: memoryview, column: Column) -> tuple[list[memoryview], bytes] | None:
    """Returns a bytes column's values, and a record in which that column has one empty value.

    It returns None for a record that is damaged, or is not laid out as protobuf writes it.
    """
    key, stub = column.key.encode(), wire.feature("bytes_list", [b""])
    stub = wire.entry(column.key, wire.feature_list([stub]) if column.in_steps else stub)
    found, kept = [], {_FIRST: list[bytes](), _SECOND: list[bytes]()}
    try:
        for tag, entries in _fields(record):
            for entry in repeated(entries):
                (name_tag, name), (value_tag, value) = _fields(entry)
                if (name_tag, value_tag) != (_FIRST, _SECOND):
                    return None
                if name == key and (tag == _SECOND) == column.in_steps:
                    found.append(value)
                    kept[tag] += stub
                else:
                    kept[tag] += b"\x0a", wire.varint(len(entry)), bytes(entry)
        (value,) = found
        if column.in_steps:
            values = [_only(_only(step)) for step in repeated(value)]
        else:
            values = repeated(_only(value))
    except (ValueError, IndexError):
        return None
    return values, wire.message(kept[_FIRST], kept[_SECOND])


def _only(message: memoryview) -> memoryview:
    (value,) = repeated(message)
    return value


def repeated(message: memoryview) -> list[memoryview]:
    """Returns the values of a message that has only the field 1."""
    return [message[place] for _, place in places(message, slice(0, len(message)))]


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    found = places(message, slice(0, len(message)), BOTH_FIELDS)
    return ((tag, message[place]) for tag, place in found)


def places(
    data: memoryview, message: slice, tags: tuple[int, ...] = (_FIRST,)
) -> Iterator[tuple[int, slice]]:
    """Yields the tag and the place of each field of a message, which may have only these tags."""
    at, end = message.start, message.stop
    while at < end:
        tag = data[at]
        at += 1
        size = shift = 0
        while data[at] > 127 and shift < 28:  # The size is a varint.
            size |= (data[at] & 127) << shift
            shift += 7
            at += 1
        size |= data[at] << shift
        start = at + 1
        at = start + size
        if tag not in tags or at > end:
            raise ValueError("an unexpected field")
        yield tag, slice(start, at)
