"""Finds a feature's bytes in a record without copying them. Protobuf would copy them twice."""

from collections.abc import Iterator

from shardwright.formats.tfrecord import wire
from shardwright.formats.tfrecord.columns import Column

_FIRST, _SECOND = b"\x0a\x12"  # The tags of the length-delimited fields 1 and 2.


def take_values(record: memoryview, column: Column) -> tuple[list[memoryview], bytes] | None:
    """Returns a bytes column's values, and a record in which that column has one empty value.

    It returns None for a record that is damaged, or is not laid out as protobuf writes it.
    """
    key, stub = column.key.encode(), wire.feature("bytes_list", [b""])
    stub = wire.entry(column.key, wire.feature_list([stub]) if column.in_steps else stub)
    found, kept = [], {_FIRST: list[bytes](), _SECOND: list[bytes]()}
    try:
        for tag, entries in _fields(record):
            for entry in _repeated(entries):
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
            values = [_only(_only(step)) for step in _repeated(value)]
        else:
            values = _repeated(_only(value))
    except (ValueError, IndexError):
        return None
    return values, wire.message(kept[_FIRST], kept[_SECOND])


def _only(message: memoryview) -> memoryview:
    (value,) = _repeated(message)
    return value


def _repeated(message: memoryview) -> list[memoryview]:
    """Returns the values of a message that has only the field 1."""
    return [value for _, value in _fields(message, (_FIRST,))]


def _fields(
    message: memoryview, tags: tuple[int, ...] = (_FIRST, _SECOND)
) -> Iterator[tuple[int, memoryview]]:
    at, end = 0, len(message)
    while at < end:
        tag = message[at]
        at += 1
        size = shift = 0
        while message[at] > 127 and shift < 28:  # The size is a varint.
            size |= (message[at] & 127) << shift
            shift += 7
            at += 1
        size |= message[at] << shift
        start = at + 1
        at = start + size
        if tag not in tags or at > end:
            raise ValueError("an unexpected field")
        yield tag, message[start:at]
