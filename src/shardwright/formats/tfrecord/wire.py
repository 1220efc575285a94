"""Writes the protobuf bytes of `tf.train.Example` and `tf.train.SequenceExample`.

Protobuf itself orders a map differently from one release to the next, and copies an image at every
level of the message. Here a message is a list of parts, which is joined once.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.errors import BuildError

Parts = list[bytes]

# The first byte of a length-delimited field with the number 1, 2 or 3.
_FIELD_1, _FIELD_2, _FIELD_3 = b"\x0a", b"\x12", b"\x1a"
_TAGS = {"bytes_list": _FIELD_1, "float_list": _FIELD_2, "int64_list": _FIELD_3}
_MAX_CACHED_SIZE, _MAX_CACHED_VARINT = 512, 1 << 18
_MIN_VECTOR_LENGTH = 200  # For fewer numbers, NumPy's overhead outweighs its speed.
_SHIFTS = np.arange(0, 70, 7, dtype="u8")
# These encode a varint 14 bits at a time: bits that more bits follow, and the last bits.
_MORE = [bytes([bits & 127 | 128, bits >> 7 | 128]) for bits in range(1 << 14)]
_LAST = [bytes([b] if b < 128 else [b & 127 | 128, b >> 7]) for b in range(1 << 14)]


def varint(number: int) -> bytes:
    if 0 <= number < 1 << 14:
        return _LAST[number]
    if number < 0:
        number += 1 << 64
    start = b""
    while number >= 1 << 14:
        start += _MORE[number & 0x3FFF]
        number >>= 14
    return start + _LAST[number]


def varints(numbers: Sequence[int], is_unsigned: bool) -> list[bytes]:
    shifted = np.array(numbers, "u8" if is_unsigned else "i8").view("u8")[:, None] >> _SHIFTS
    digits = (shifted & 127).astype("u1")
    digits[:, :-1] |= (shifted[:, 1:] > 0).view("u1") << 7
    # NumPy strips trailing zero bytes from a string, and only the varint of 0 ends in one.
    return [each or b"\0" for each in digits.view("S10").ravel().tolist()]


def messages(bodies: Sequence[bytes]) -> list[bytes]:
    """Returns Examples, given the joined entries of each."""
    return list(map(bytes.__add__, message_starts(list(map(len, bodies))), bodies))


def message_starts(sizes: Sequence[int]) -> list[bytes]:
    """Returns what comes before the entries of each Example, given their sizes."""
    check_size(max(sizes) + 6)
    return list(map(_FIELD_1.__add__, varints(sizes, True)))


def feature(list_name: str, values: Sequence[Any] | np.ndarray) -> Parts:
    if list_name == "bytes_list":
        body = [part for value in values for part in (_FIELD_1 + varint(len(value)), value)]
    elif not len(values):
        body = []
    elif list_name == "int64_list":
        body = _within(_FIELD_1, [_packed_varints(values)])
    elif isinstance(values, np.ndarray):
        body = _within(_FIELD_1, [values.astype("<f4").tobytes()])
    else:
        body = _within(_FIELD_1, [struct.pack(f"<{len(values)}f", *values)])
    return _within(_TAGS[list_name], body)


def feature_list(features: Sequence[Parts]) -> Parts:
    return [part for each in features for part in _within(_FIELD_1, each)]


def entry(key: str, value: Parts) -> Parts:
    """Returns the map entry of a feature or a feature list."""
    return _within(_FIELD_1, _within(_FIELD_1, [key.encode()]) + _within(_FIELD_2, value))


class Heads(dict[int, bytes]):
    """Caches the bytes of an entry that precede its only value, by that value's encoded size."""

    def __init__(self, key: str, list_name: str) -> None:
        self._name, self._tag = b"".join(_within(_FIELD_1, [key.encode()])), _TAGS[list_name]

    def __missing__(self, size: int) -> bytes:
        head = _FIELD_1 + varint(size)
        head = self._tag + varint(len(head) + size) + head
        head = self._name + _FIELD_2 + varint(len(head) + size) + head
        head = _FIELD_1 + varint(len(head) + size) + head
        if size <= _MAX_CACHED_SIZE:
            self[size] = head
        return head


def message(features: Parts, feature_lists: Parts | None) -> bytes:
    """Returns an Example or, given `feature_lists`, a SequenceExample."""
    parts = [_FIELD_1, varint(sum(map(len, features))), *features]
    if feature_lists is not None:
        parts += _within(_FIELD_2, feature_lists)
    payload = b"".join(parts)
    check_size(len(payload))
    return payload


class _Varints(dict[int, bytes]):
    """Caches the varints of small numbers, which token ids are."""

    def __missing__(self, number: int) -> bytes:
        encoded = varint(number)
        if 0 <= number < _MAX_CACHED_VARINT:
            self[number] = encoded
        return encoded


_VARINTS = _Varints()


def _packed_varints(values: Sequence[int] | np.ndarray) -> bytes:
    if not isinstance(values, np.ndarray):
        return b"".join(map(_VARINTS.__getitem__, values))
    if len(values) < _MIN_VECTOR_LENGTH:
        return _packed_varints(values.astype("i8").tolist())
    unsigned = values.astype("i8").view("u8")
    shifted = unsigned[:, None] >> _SHIFTS[: len(varint(int(unsigned.max())))]
    digits, is_used = (shifted & 127).astype("u1"), shifted > 0
    digits[:, :-1] |= is_used[:, 1:].view("u1") << 7
    is_used[:, 0] = True
    return digits[is_used].tobytes()


def check_size(size: int) -> None:
    if size >= 1 << 31:
        raise BuildError(f"An example has {size:,} bytes, and TFRecord allows under 2 GB")


def _within(tag: bytes, parts: Parts) -> Parts:
    return [tag + varint(sum(map(len, parts))), *parts]
