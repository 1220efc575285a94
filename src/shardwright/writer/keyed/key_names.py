"""Spells the user's keys as TFDS does, since published slices depend on the order of their hashes.

A *name* is a key's spelling after one byte for its type, so that an error can show the key.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

_TEXT, _BYTES, _NUMBER = b"t", b"b", b"n"


def name_of(key: object) -> bytes:
    if isinstance(key, str):
        return _TEXT + key.replace("\\", "/").encode(errors="surrogateescape")
    if isinstance(key, int):
        return _NUMBER + str(key).encode()
    if isinstance(key, bytes):
        return _BYTES + key
    if isinstance(key, np.ndarray | np.integer) and key.size == 1:
        return name_of(key.item())
    raise TypeError("a key must be a str, bytes or an int")


def shown(name: bytes) -> str:
    """Returns the key as Python would print it."""
    kind, spelling = name[:1], name[1:]
    if kind == _NUMBER:
        return spelling.decode()
    return repr(spelling if kind == _BYTES else spelling.decode(errors="surrogateescape"))


def sort_keys(split: str, spellings: Iterable[bytes | memoryview]) -> list[bytes]:
    """Returns TFDS's hash of each key. A name without its first byte is a spelling."""
    salt = name_of(split)[1:]
    return [hashlib.md5(salt + each, usedforsecurity=False).digest() for each in spellings]
