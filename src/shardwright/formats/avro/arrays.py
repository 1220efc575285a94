"""Defines how Avro values are held in Arrow, and adds the few operations that Arrow lacks.

A record is a struct, and an array or a map is a list. A union with one non-null option is that
option. Any other is a struct with a numbered child for each option, of which at most one is not
null.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.formats.avro.types import TEXTS, Type
from shardwright.schema import batches

TEXT = pa.large_binary()
LEAVES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    **dict.fromkeys(TEXTS, TEXT),
}
# In a decoder's output, an int has not been range-checked, and an enum is its number.
DECODED_LEAVES = {**LEAVES, "int": pa.int64(), "enum": pa.int64()}


class BadValueError(Exception):
    """Some record cannot be converted as requested. The reader finds out which one."""


def arrow_type(of: Type, leaves: Mapping[str, pa.DataType] = LEAVES) -> pa.DataType:
    """Returns the Arrow type of an Avro type, which must not be recursive."""
    if of.kind == "record":
        return pa.struct([(each.name, arrow_type(each.type, leaves)) for each in of.members])
    if of.kind in ("array", "map"):
        return pa.large_list(arrow_type(of.items, leaves))
    if of.kind != "union":
        return leaves[of.kind]
    options = [arrow_type(option, leaves) for option in of.options]
    if len(options) > 1:
        return pa.struct([(str(number), option) for number, option in enumerate(options)])
    return options[0] if options else pa.null()


def child(structs: pa.Array, name: str) -> pa.Array:
    """Returns a child array, which is null wherever its parent is."""
    return pc.struct_field(structs, [structs.type.get_field_index(name)])


def branches(values: pa.Array, of: Type) -> list[tuple[pa.Array, Type]]:
    """Returns each option of a type with its values, which are null where another applies."""
    if len(of.options) == 1:
        return [(values, of.options[0])]
    return [(child(values, str(number)), option) for number, option in enumerate(of.options)]


def structs(children: Mapping[str, pa.Array], nulls_of: pa.Array) -> pa.Array:
    # Unlike `from_arrays`, this keeps the length of a struct with no children.
    validity = None
    if nulls_of.null_count:
        validity = pa.py_buffer(np.packbits(as_numpy(nulls_of.is_valid()), bitorder="little"))
    fields = pa.struct([(name, each.type) for name, each in children.items()])
    return pa.Array.from_buffers(
        fields, len(nulls_of), [validity], children=list(children.values())
    )


def lengths(lists: pa.Array) -> np.ndarray:
    """Returns the sizes that match `lists.flatten()`. A null list counts as empty."""
    if isinstance(lists, pa.LargeListArray) and not lists.null_count:
        return np.diff(batches.offsets(lists))
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def offsets(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate(([0], np.cumsum(sizes, dtype=np.int64)))


def owners(sizes: np.ndarray) -> np.ndarray:
    """Returns the number of the list that each item is in."""
    return np.repeat(np.arange(len(sizes)), sizes)


def lists(items: pa.Array, sizes: np.ndarray, nulls_of: pa.Array | None = None) -> pa.Array:
    mask = nulls_of.is_null() if nulls_of is not None and nulls_of.null_count else None
    return pa.LargeListArray.from_arrays(offsets(sizes), items, mask=mask)


def take(values: pa.Array, positions: np.ndarray) -> pa.Array:
    """A negative position gives a null."""
    return values.take(pa.array(positions, mask=positions < 0))


def as_numpy(values: pa.Array) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)


def merged(parts: Sequence[pa.Array]) -> pa.Array:
    """Returns, at each position, the value of the part that is not null there."""
    if len(parts) == 1:
        return parts[0]
    size = len(parts[0])
    positions = np.full(size, -1)
    for number, part in enumerate(parts):
        held = np.flatnonzero(as_numpy(part.is_valid()))
        positions[held] = held + number * size
    return take(pa.concat_arrays(parts), positions)


def holds_any(values: pa.Array) -> bool:
    return values.null_count < len(values)
