"""Limits the values that take no bytes, such as nulls, of which a tiny block can claim billions."""

from shardwright.formats.avro.container import decode_long
from shardwright.formats.avro.types import Type
from shardwright.formats.base import DamageError

MAX_IN_A_BLOCK = 1 << 22
_SIZES = {"null": 0, "boolean": 1, "float": 4, "double": 8}


def can_repeat(of: Type) -> bool:
    """Returns whether a block's size does not bound its number of values. `of` has no cycle."""
    return _is_empty(of) or _has_empty_items(of)


def check(of: Type, count: int, encoded: bytes) -> None:
    """Steps over the `count` records of a block, without making their values."""
    at = empty = 0

    def number() -> int:
        nonlocal at
        value, at = decode_long(encoded, at)
        return value

    def skip(of: Type, times: int) -> None:
        nonlocal at, empty
        if _is_empty(of):
            if (empty := empty + times * _width(of)) > MAX_IN_A_BLOCK:
                raise DamageError(f"a block has over {MAX_IN_A_BLOCK:,} values that take no bytes")
        elif of.kind in _SIZES or of.kind == "fixed":
            at += times * _SIZES.get(of.kind, of.size)
        else:
            for _ in range(times):
                skip_one(of)
        if at > len(encoded):
            raise DamageError("a record runs past the end of its block")

    def skip_one(of: Type) -> None:
        nonlocal at
        if of.kind == "record":
            for member in of.members:
                skip(member.type, 1)
        elif of.kind in ("array", "map"):
            while items := number():
                if items < 0:
                    number()  # The size of these items, for a reader that skips them.
                skip(of.items, abs(items))
        elif of.kind == "union":
            if not 0 <= (branch := number()) < len(of.children):
                raise DamageError("a record names a type that its union lacks")
            skip(of.children[branch], int(not _is_empty(of.children[branch])))
        else:
            value = number()
            at += max(0, value) if of.kind in ("bytes", "string") else 0

    skip(of, count)


def _is_empty(of: Type) -> bool:
    if of.kind == "record":
        return all(_is_empty(member.type) for member in of.members)
    return of.kind == "null" or (of.kind == "fixed" and not of.size)


def _width(of: Type) -> int:
    return 1 + sum(_width(member.type) for member in of.members)


def _has_empty_items(of: Type) -> bool:
    parts = [*of.children, *(member.type for member in of.members)]
    return (of.kind == "array" and _is_empty(of.items)) or any(map(_has_empty_items, parts))
