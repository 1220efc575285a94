"""Writes the protobuf bytes of `tf.train.Example` and `tf.train.SequenceExample`.

Protobuf itself orders a map differently from one release to the next, and copies an image at every
level of the message. Here a message is a list of parts, which is joined once.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from shardwright.errors import BuildError

Parts = list[bytes]

# The first byte of a length-delimited field with the number 1, 2 or 3.
_FIELD_1, _FIELD_2, _FIELD_3 = b"\x0a", b"\x12", b"\x1a"
_TAGS = {"bytes_list": _FIELD_1, "float_list": _FIELD_2, "int64_list": _FIELD_3}
_ONE_BYTE = [bytes([number]) for number in range(128)]
_MOST_CACHED_SIZE = 512


def varint(number: int) -> bytes:
    if 0 <= number < 128:
        return _ONE_BYTE[number]
    number &= (1 << 64) - 1
    digits = []
    while number >= 128:
        digits.append(number & 127 | 128)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def feature(list_name: str, values: Sequence[Any]) -> Parts:
    if list_name == "bytes_list":
        body = [part for value in values for part in (_FIELD_1 + varint(len(value)), value)]
    elif not values:
        body = []
    elif list_name == "int64_list":
        body = _within(_FIELD_1, [b"".join(map(varint, values))])
    else:
        body = _within(_FIELD_1, [struct.pack(f"<{len(values)}f", *values)])
    return _within(_TAGS[list_name], body)


def feature_list(features: Sequence[Parts]) -> Parts:
    return [part for each in features for part in _within(_FIELD_1, each)]


def entry(key: str, value: Parts) -> Parts:
    """A feature or a feature list, under its name."""
    return _within(_FIELD_1, _within(_FIELD_1, [key.encode()]) + _within(_FIELD_2, value))


def head_of_one_value(key: str, list_name: str) -> Callable[[int], bytes]:
    """All of an entry that comes before its only value, given that value's encoded size."""
    heads: dict[int, bytes] = {}

    def head(size: int) -> bytes:
        found = heads.get(size)
        if found is None:
            found = _FIELD_1 + varint(size)
            found = _TAGS[list_name] + varint(len(found) + size) + found
            found = name + _FIELD_2 + varint(len(found) + size) + found
            found = _FIELD_1 + varint(len(found) + size) + found
            if size <= _MOST_CACHED_SIZE:
                heads[size] = found
        return found

    name = b"".join(_within(_FIELD_1, [key.encode()]))
    return head


def message(features: Parts, feature_lists: Parts | None) -> bytes:
    """An Example or, given `feature_lists`, a SequenceExample."""
    parts = _within(_FIELD_1, features)
    if feature_lists is not None:
        parts += _within(_FIELD_2, feature_lists)
    payload = b"".join(parts)
    if len(payload) >= 1 << 31:
        raise BuildError(f"An example has {len(payload):,} bytes, and TFRecord allows under 2 GB")
    return payload


def _within(tag: bytes, parts: Parts) -> Parts:
    return [tag + varint(sum(map(len, parts))), *parts]
