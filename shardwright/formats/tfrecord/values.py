"""How the values of one column lie in a feature's list. TFDS reads them so."""

import struct
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.formats.tfrecord import wire
from shardwright.schema.field import Field

_DOUBLE, _FLOAT = struct.Struct("<d"), struct.Struct("<f")


class Storing(NamedTuple):
    list_name: str
    # From some of a column's values to the entries of the list, and back.
    pack: Callable[[Sequence[Any]], Sequence[Any]]
    unpack: Callable[[list[Any]], list[Any]]
    # One value's bytes on the wire, where that is always one entry.
    to_wire: Callable[[Any], bytes] | None = None


def _same(values: Any) -> Any:
    return values


def _each(change: Callable[[Any], Any]) -> Callable[[Sequence[Any]], list[Any]]:
    return lambda values: list(map(change, values))


_SCALARS = {
    "bytes": Storing("bytes_list", _same, _same, _same),
    "text": Storing("bytes_list", _each(str.encode), _each(bytes.decode), str.encode),
    "int": Storing("int64_list", _same, _same, wire.varint),
    "uint64": Storing("int64_list", _same, _each(lambda n: n % (1 << 64)), wire.varint),
    "bool": Storing("int64_list", _same, _each(bool), (b"\0", b"\1").__getitem__),
    "float": Storing("float_list", _same, _same, _FLOAT.pack),
    # A float_list holds only 32 bits.
    "double": Storing(
        "bytes_list", _each(_DOUBLE.pack), _each(lambda b: _DOUBLE.unpack(b)[0]), _DOUBLE.pack
    ),
}


def storing(field: Field, in_list: bool) -> Storing:
    if field.kind != "tensor":
        return _SCALARS["uint64" if field.dtype == "uint64" else field.held_as]
    return _packed_tensor(field) if field.packing else _flat_tensor(field, in_list)


def all_to_wire(field: Field, values: Sequence[Any]) -> list[bytes]:
    to_wire: Any = storing(field, False).to_wire
    if to_wire is wire.varint:
        return wire.varints(values, field.dtype == "uint64")
    return list(map(to_wire, values))


def has_free_shape(field: Field) -> bool:
    """Whether a tensor's shape cannot be told from its size, and is stored beside it."""
    return field.kind == "tensor" and (field.shape or ()).count(None) > 1


def _shape(field: Field) -> list[int]:
    return [-1] if has_free_shape(field) else [size or -1 for size in field.shape or ()]


def _packed_tensor(field: Field) -> Storing:
    zipped = field.packing == "zlib"

    def pack(array: np.ndarray) -> bytes:
        return zlib.compress(array.tobytes()) if zipped else array.tobytes()

    def unpack(data: bytes) -> np.ndarray:
        raw = bytearray(zlib.decompress(data) if zipped else data)
        return np.frombuffer(raw, field.dtype).reshape(_shape(field))

    return Storing("bytes_list", _each(pack), _each(unpack))


def _flat_tensor(field: Field, in_list: bool) -> Storing:
    is_real = np.dtype(field.dtype).kind == "f"

    def unpack(values: list[Any]) -> list[np.ndarray]:
        flat = np.array(values, np.float32 if is_real else np.int64).astype(field.dtype)
        return (
            list(flat.reshape([-1, *_shape(field)])) if in_list else [flat.reshape(_shape(field))]
        )

    return Storing(
        "float_list" if is_real else "int64_list",
        lambda arrays: [value for array in arrays for value in array.ravel().tolist()],
        unpack,
    )
