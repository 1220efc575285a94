"""Decodes many Avro records into the columns of a `BatchLayout`, in C."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardwright.formats.avro import arrays, decoding
from shardwright.formats.avro.native import Program
from shardwright.formats.serialized import Serialized
from shardwright.formats.tfrecord import batch_layout
from shardwright.formats.tfrecord.batch_layout import lists, offsets_of
from shardwright.formats.tfrecord.values import has_free_shape
from shardwright.schema.field import Field

_KEY = Field("key", "text")


class _NullError(Exception):
    """A null has a filler that is a tensor, or a list that is not empty."""


class AvroColumnDecoder:
    """`program` decodes the `wanted` fields."""

    def __init__(self, program: Program, wanted: Sequence[Field]) -> None:
        self._program, self.wanted = program, wanted

    def decode(self, records: Serialized) -> list[pa.Array] | None:
        structs = decoding.to_arrow(self._program, records)
        try:
            return None if structs is None else _record(self.wanted, structs)
        except (_NullError, ValueError, OverflowError):  # The general decoder takes over.
            return None


def _record(fields: Sequence[Field], structs: pa.Array) -> list[pa.Array]:
    """A child is null wherever its record is, so it takes its own filler there."""
    pairs = zip(fields, structs.flatten(), strict=True)
    return [column for field, values in pairs for column in _columns(field, values)]


def _columns(field: Field, values: pa.Array) -> list[pa.Array]:
    if values.null_count and (field.kind == "tensor" or (field.kind == "list" and field.shape)):
        raise _NullError
    if field.kind == "list" and field.shape and (arrays.lengths(values) != field.shape).any():
        raise ValueError("a list does not have its fixed length")
    if field.kind == "record":
        found = _record(field.children, values)
    elif field.packing == "keyed":
        items, length = values.flatten(), (field.shape or (0,))[0] or 0
        parts = (items.take(np.arange(number, len(items), length)) for number in range(length))
        found = [column for part in parts for column in _columns(field.element, part)]
    elif field.children:
        items = values.flatten()
        is_map = field.kind == "map"
        inner = _record([_KEY, field.element], items) if is_map else _columns(field.element, items)
        found = [lists(column, offsets_of(values)) for column in inner]
    else:
        found = [_tensors(field, values) if field.kind == "tensor" else _leaves(field, values)]
    return [*found, values.is_null()] if field.nullable else found


def _leaves(field: Field, values: pa.Array) -> pa.Array:
    if field.dtype == "uint64":  # It is stored as a decimal.
        whole = [int.from_bytes(each or b"", "big") for each in values.to_pylist()]
        return batch_layout.numbers(np.array(whole, np.uint64))
    if field.range_dtype != field.numpy_dtype:
        values = values.cast(field.range_dtype)  # It raises for a number that is out of range.
    of = batch_layout.leaf_type(field)
    return batch_layout.filled(field, values if values.type == of else values.cast(of))


def _tensors(field: Field, values: pa.Array) -> pa.Array:
    if isinstance(values, pa.StructArray):
        shapes, raw = values.flatten()
        tensors = batch_layout.raw_tensors(field, raw)
        return batch_layout.shaped_tensors(shapes, tensors) if has_free_shape(field) else tensors
    offsets = np.arange(len(values) + 1)
    for _ in field.shape or ():
        offsets, values = offsets_of(values)[offsets], values.flatten()
    flat = arrays.as_numpy(values).astype(field.dtype, copy=False)
    return lists(batch_layout.numbers(flat), offsets)
