"""Converts Arrow columns to their stored form, as `encoding` does for single values.

A stored batch has a column for each field, in their order. Its types are those of `stored_type`,
and every value fits its field. Tables travel in this form from the parser to the shard, and readers
decode runs of records to it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardwright.schema.arrow import LIST_TYPES
from shardwright.schema.field import NO_LABEL, Field, walk

_TYPES = {
    "text": pa.large_string(),
    "bytes": pa.large_binary(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),  # It may also be float32, so that embeddings are not copied.
    "double": pa.float64(),
}
_TEXT = (pa.string(), pa.large_string())


class UnfitError(Exception):
    """A column needs more than a cast. Its values must be converted, or refused, one by one."""


def can_hold(fields: Sequence[Field], in_null: bool = False) -> bool:
    """Returns whether the shard writers take stored batches of these fields.

    `in_null` says that the record which holds them may be null.
    """
    return all(_can_hold(field, in_null or field.nullable) for field in fields)


def _can_hold(field: Field, may_be_null: bool) -> bool:
    is_sized = field.kind == "tensor" or (field.kind == "list" and field.shape)
    # TFRecord would need a filler of that size.
    if field.kind == "map" or field.omits_null or (is_sized and may_be_null):
        return False
    if field.kind != "tensor":
        return not field.packing and can_hold(
            field.children, may_be_null and field.kind == "record"
        )
    is_exact = field.packing == "bytes" or (not field.packing and field.dtype != "float64")
    return is_exact and field.dtype != "uint64" and None not in (field.shape or (None, None))[1:]


def stored_type(field: Field) -> pa.DataType:
    if field.kind == "record":
        return pa.struct({child.name: stored_type(child) for child in field.children})
    if field.kind == "list":
        return pa.large_list(stored_type(field.element))
    if field.kind == "map":
        return pa.large_list(stored_type(entry_field(field)))
    if field.kind == "tensor":  # Its values are flattened.
        values = pa.large_list(pa.from_numpy_dtype(field.dtype))
        with_shape = pa.struct({"shape": pa.large_list(pa.int64()), "value": values})
        return with_shape if (field.shape or ()).count(None) > 1 else values
    return pa.uint64() if field.dtype == "uint64" else _TYPES[field.held_as]


def row_field(fields: Sequence[Field]) -> Field:
    """Returns the field of a whole example."""
    return Field("", "record", children=tuple(fields))


def entry_field(field: Field) -> Field:
    """Returns the field of an entry of a map."""
    return row_field([Field("key", "text"), field.element.replace(name="value")])


def as_stored(batch: pa.RecordBatch, fields: Sequence[Field]) -> pa.RecordBatch | None:
    """Returns a batch of stored values as a stored batch, or None if casts are not enough."""
    names = [field.name for field in fields]
    if sorted(batch.schema.names) != sorted(names):
        return None
    try:
        return pa.RecordBatch.from_arrays([conform(batch[f.name], f) for f in fields], names)
    except UnfitError:
        return None


def renumbered(
    batch: pa.RecordBatch, before: Sequence[Field], after: Sequence[Field]
) -> pa.RecordBatch | None:
    """Gives each label the number of its name in `after`. Returns None if a label is nested."""
    columns, namesakes = {}, {field.name: field for field in after}
    for field in before:
        if any(part.kind == "label" for part in walk(field.children)):
            return None
        columns[field.name] = values = batch[field.name]
        if field.class_names:
            places = {name: n for n, name in enumerate(namesakes[field.name].class_names)}
            new = np.array([*map(places.__getitem__, field.class_names), NO_LABEL])
            columns[field.name] = pc.if_else(values.is_null(), values, new[numbers(values)])
    return as_stored(pa.RecordBatch.from_pydict(columns), after)


def conform(values: pa.Array, field: Field, parent_nulls: int = 0) -> pa.Array:
    """Returns a column in its stored form, or raises UnfitError. It takes stored values.

    `parent_nulls` of its nulls only stand in for null records around it.
    """
    if values.null_count > parent_nulls and not field.nullable:
        raise UnfitError
    if values.null_count == len(values):
        return pa.nulls(len(values), stored_type(field))
    if field.kind == "record" and isinstance(values.type, pa.StructType):
        return _record(values, field)
    if field.kind == "list" and isinstance(values.type, LIST_TYPES):
        bounds = np.zeros(len(values) + 1, np.int64)
        np.cumsum(numbers(pc.list_value_length(values)), out=bounds[1:])
        if field.shape and (np.diff(bounds) != field.shape[0]).any():
            raise UnfitError
        elements = conform(values.flatten(), field.element)
        return pa.LargeListArray.from_arrays(from_numpy(bounds), elements, mask=_mask(values))
    if field.kind == "tensor":
        return _tensors(values, field)
    if field.held_as in ("int", "float", "double"):
        return _number(values, field)
    if field.kind == "json" and values.type == pa.large_binary():
        return values.cast(stored_type(field))
    allowed = {"text": _TEXT, "bytes": (*_TEXT, pa.binary(), pa.large_binary())}
    if field.children or values.type not in allowed.get(field.held_as, (stored_type(field),)):
        raise UnfitError
    return values.cast(stored_type(field))


def offsets(values: pa.Array) -> np.ndarray:
    """Returns where each value of a large list, string or binary array starts, and the end."""
    if not len(values):
        return np.zeros(1, np.int64)
    return np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, 8 * values.offset)


def numbers(values: pa.Array) -> np.ndarray:
    """Returns an array of numbers as NumPy's, with 0 for a null."""
    return (values.fill_null(0) if values.null_count else values).to_numpy()


def from_numpy(values: np.ndarray) -> pa.Array:
    of = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(of, len(values), [None, pa.py_buffer(values)])


def tensor_bytes(tensors: pa.Array) -> pa.LargeBinaryArray:
    """Returns what `tobytes` gives for each tensor of a stored column."""
    flat, bounds = tensors.flatten().to_numpy(zero_copy_only=False), offsets(tensors)
    buffers = [None, pa.py_buffer((bounds - bounds[0]) * flat.itemsize), pa.py_buffer(flat)]
    return pa.Array.from_buffers(pa.large_binary(), len(tensors), buffers)


def first_sizes(field: Field, tensors: pa.Array) -> np.ndarray:
    """Returns the size of each tensor's first axis, which is the only one that may vary."""
    return np.diff(offsets(tensors)) // math.prod(filter(None, (field.shape or ())[1:]))


def _mask(values: pa.Array) -> Any:
    return values.is_null() if values.null_count else None


def _record(values: pa.StructArray, field: Field) -> pa.Array:
    given = dict(zip(values.type.names, values.flatten(), strict=True))
    children = [
        conform(given.pop(child.name, pa.nulls(len(values))), child, values.null_count)
        for child in field.children
    ]
    if given:
        raise UnfitError
    names = [child.name for child in field.children]
    return pa.StructArray.from_arrays(children, names, mask=_mask(values))


def _tensors(values: pa.Array, field: Field) -> pa.Array:
    """Takes flattened tensors in their stored type, or nested lists of the tensor's own dtype."""
    first, *others = field.shape or (None,)
    row_size = math.prod(filter(None, others))
    is_flat = values.type == stored_type(field)
    if None in others or not isinstance(values.type, LIST_TYPES) or values.null_count:
        raise UnfitError
    sizes = numbers(pc.list_value_length(values)).astype(np.int64) * (1 if is_flat else row_size)
    flat = values.flatten()
    for size in () if is_flat else others:
        is_list = isinstance(flat.type, LIST_TYPES)
        if not is_list or (numbers(pc.list_value_length(flat)) != size).any():
            raise UnfitError
        flat = flat.flatten()
    fits = sizes == first * row_size if first else sizes % row_size == 0
    if flat.null_count or flat.type != pa.from_numpy_dtype(field.dtype) or not fits.all():
        raise UnfitError
    return pa.LargeListArray.from_arrays(from_numpy(np.append(0, np.cumsum(sizes))), flat)


def _number(values: pa.Array, field: Field) -> pa.Array:
    is_real = field.held_as != "int"
    if is_real and values.type == pa.float32() and not field.dtype and field.kind == "float":
        return values
    if not (pa.types.is_integer(values.type) or (is_real and pa.types.is_floating(values.type))):
        raise UnfitError
    try:
        stored = values.cast(stored_type(field))  # Arrow refuses to change an integer.
    except pa.ArrowInvalid as error:
        raise UnfitError from error
    if field.kind not in ("label", "float", "date", "time") and not field.dtype:
        return stored
    if not (_reals_fit if is_real else _integers_fit)(stored, field):
        raise UnfitError
    return stored


def _integers_fit(integers: pa.Array, field: Field) -> bool:
    limits = np.iinfo(str(field.range_dtype))
    lowest, highest = limits.min, limits.max
    if field.kind == "label":
        lowest, highest = NO_LABEL, len(field.class_names) - 1
    extremes = pc.min_max(integers).as_py()
    return bool(lowest <= extremes["min"] and extremes["max"] <= highest)


def _reals_fit(reals: pa.Array, field: Field) -> bool:
    """An infinity fits any type. A float16 must be rounded already, since no writer rounds it."""
    sizes = np.abs(numbers(reals))
    is_finite = np.isfinite(sizes)
    if (is_finite & (sizes > np.finfo(str(field.range_dtype)).max)).any():
        return False
    return field.dtype != "float16" or bool((sizes.astype(np.float16) == sizes)[is_finite].all())
