"""Maps the values of one column to the entries of a feature's list, in the way that TFDS does."""

import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.formats.tfrecord import wire
from shardwright.schema.field import Field
from shardwright.schema.traversal import each_element

_DOUBLE, _FLOAT = struct.Struct("<d"), struct.Struct("<f")


class ValueCodec(NamedTuple):
    list_name: str
    # These convert some of a column's values to the entries of the list, and back.
    pack: Callable[[Any], Sequence[Any]]
    unpack: Callable[[list[Any]], list[Any]]
    # This gives one value's wire bytes, if a value is always exactly one entry.
    to_wire: Callable[[Any], bytes] | None = None


def _same(values: Any) -> Any:
    return values


_SCALARS = {
    "bytes": ValueCodec("bytes_list", _same, _same, _same),
    "text": ValueCodec(
        "bytes_list", each_element(str.encode), each_element(bytes.decode), str.encode
    ),
    "int": ValueCodec("int64_list", _same, _same, wire.varint),
    "uint64": ValueCodec("int64_list", _same, each_element(lambda n: n % (1 << 64)), wire.varint),
    "bool": ValueCodec("int64_list", _same, each_element(bool), (b"\0", b"\1").__getitem__),
    "float": ValueCodec("float_list", _same, _same, _FLOAT.pack),
    # A float_list holds only 32 bits.
    "double": ValueCodec(
        "bytes_list",
        each_element(_DOUBLE.pack),
        each_element(lambda b: _DOUBLE.unpack(b)[0]),
        _DOUBLE.pack,
    ),
}


def value_codec(field: Field, in_list: bool) -> ValueCodec:
    if field.kind != "tensor":
        return _SCALARS["uint64" if field.dtype == "uint64" else field.held_as]
    return _bytes_tensor(field) if field.packing else _flat_tensor(field, in_list)


def all_to_wire(field: Field, values: Sequence[Any]) -> list[bytes]:
    to_wire: Any = value_codec(field, False).to_wire
    if to_wire is wire.varint:
        return wire.varints(values, field.dtype == "uint64")
    return list(map(to_wire, values))


def has_free_shape(field: Field) -> bool:
    """Returns whether a tensor's size does not determine its shape, which is then stored too."""
    return field.kind == "tensor" and (field.shape or ()).count(None) > 1


def _shape(field: Field) -> list[int]:
    return [-1] if has_free_shape(field) else [size or -1 for size in field.shape or ()]


def _bytes_tensor(field: Field) -> ValueCodec:
    is_compressed = field.packing == "zlib"

    def pack(array: np.ndarray) -> bytes:
        return zlib.compress(array.tobytes()) if is_compressed else array.tobytes()

    def unpack(data: bytes) -> np.ndarray:
        raw = bytearray(zlib.decompress(data) if is_compressed else data)
        return np.frombuffer(raw, field.dtype).reshape(_shape(field))

    return ValueCodec("bytes_list", each_element(pack), each_element(unpack))


def _flat_tensor(field: Field, in_list: bool) -> ValueCodec:
    is_float = np.dtype(field.dtype).kind == "f"

    def unpack(values: list[Any]) -> list[np.ndarray]:
        flat = np.array(values, np.float32 if is_float else np.int64).astype(field.dtype)
        return (
            list(flat.reshape([-1, *_shape(field)])) if in_list else [flat.reshape(_shape(field))]
        )

    return ValueCodec(
        "float_list" if is_float else "int64_list",
        lambda arrays: [value for array in arrays for value in array.ravel().tolist()],
        unpack,
    )
