"""Converts stored batches, which `batches` defines, to examples and back, a column at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardwright.schema import batches, decoding
from shardwright.schema.field import TEMPORAL, Example, Field, walk

_SLICE_ROWS = 512

# It turns a column without nulls into Python values.
_Reader = Callable[[pa.Array], list[Any]]


def to_examples(batch: pa.RecordBatch, fields: Sequence[Field]) -> list[Example]:
    """Returns the rows as stored examples. It checks nothing."""
    return _values(_stored_reader, batches.row_field(fields), batch.to_struct_array())


def to_decoded(batch: pa.RecordBatch, fields: Sequence[Field], arrays: bool) -> list[Example]:
    """Returns the rows as `decoding.make_decoder` would leave them, except that media stays bytes.

    With `arrays`, tensors are NumPy arrays.
    """
    reader = functools.partial(_decoded_reader, arrays)
    return _values(reader, batches.row_field(fields), batch.to_struct_array())


def slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cuts a batch, so that few rows at a time are Python objects, which are many times larger."""
    return (batch.slice(start, _SLICE_ROWS) for start in range(0, len(batch), _SLICE_ROWS))


def to_columns(batch: pa.RecordBatch, fields: Sequence[Field]) -> dict[str, list[Any]]:
    """Returns the stored values of each field."""
    return {field.name: _values(_stored_reader, field, batch[field.name]) for field in fields}


def from_examples(examples: Sequence[Example], fields: Sequence[Field]) -> pa.RecordBatch:
    """Returns stored examples as a stored batch."""
    return pa.RecordBatch.from_struct_array(_column(batches.row_field(fields), examples))


def _values(reader_of: Callable[[Field], _Reader | None], field: Field, column: pa.Array) -> Any:
    if not any(part.kind == "map" or reader_of(part) for part in walk([field])):
        return column.to_pylist()
    if column.null_count:
        present = iter(_values(reader_of, field, column.drop_null()))
        return [next(present) if is_valid else None for is_valid in column.is_valid().to_pylist()]
    if field.kind == "record":
        names = [child.name for child in field.children]
        parts = [_values(reader_of, child, column.field(child.name)) for child in field.children]
        return list(map(dict, map(zip, itertools.repeat(names), zip(*parts, strict=True))))
    if field.kind == "list":
        return _divided(_values(reader_of, field.element, column.flatten()), column)
    if field.kind == "map":
        keys, values = column.flatten().flatten()
        pairs = zip(keys.to_pylist(), _values(reader_of, field.element, values), strict=True)
        return list(map(dict, _divided(list(pairs), column)))
    read = reader_of(field)
    return read(column) if read else column.to_pylist()


def _divided(items: Any, lists: pa.Array) -> list[Any]:
    """Cuts the items of all the lists into those of each."""
    bounds = batches.offsets(lists)
    return [items[start:stop] for start, stop in itertools.pairwise((bounds - bounds[0]).tolist())]


def _stored_reader(field: Field) -> _Reader | None:
    return functools.partial(_arrays, field) if field.kind == "tensor" else None


def _decoded_reader(arrays: bool, field: Field) -> _Reader | None:
    if field.kind == "tensor":
        return functools.partial(_arrays if arrays else _nested_lists, field)
    if field.kind in TEMPORAL:
        return lambda column: decoding.times(field, batches.numbers(column))
    parse = decoding.value_decoder(False, field)
    return (lambda column: list(map(parse, column.to_pylist()))) if parse else None


def _views(field: Field, column: pa.Array) -> list[np.ndarray]:
    shapes: Any = itertools.repeat([size or -1 for size in field.shape or ()])
    if isinstance(column, pa.StructArray):
        shapes, column = column.field("shape").to_pylist(), column.field("value")
    vectors = _divided(column.flatten().to_numpy(zero_copy_only=False), column)
    return list(map(np.ndarray.reshape, vectors, shapes))


def _arrays(field: Field, column: pa.Array) -> list[np.ndarray]:
    """Each is a copy, so that it can be changed, and does not keep the batch in memory."""
    return list(map(np.ndarray.copy, _views(field, column)))


def _nested_lists(field: Field, column: pa.Array) -> list[Any]:
    return list(map(np.ndarray.tolist, _views(field, column)))


def _column(field: Field, values: Sequence[Any]) -> pa.Array:
    if not any(part.kind in ("map", "tensor") for part in walk([field])):
        return pa.array(values, batches.stored_type(field))
    is_null = np.array([value is None for value in values], bool)
    if is_null.any():
        present = _column(field, [value for value in values if value is not None])
        return present.take(pa.array(np.cumsum(~is_null) - 1, mask=is_null))
    if field.kind == "record":
        parts = [_column(child, [each[child.name] for each in values]) for child in field.children]
        return pa.StructArray.from_arrays(parts, [child.name for child in field.children])
    if field.kind == "list":
        return _lists(_column(field.element, list(itertools.chain.from_iterable(values))), values)
    if field.kind == "map":
        entries = [{"key": key, "value": value} for each in values for key, value in each.items()]
        return _lists(_column(batches.entry_field(field), entries), values)
    vectors = [tensor.ravel() for tensor in values]
    flat = _lists(pa.array(np.concatenate([np.empty(0, field.dtype), *vectors])), vectors)
    if not isinstance(batches.stored_type(field), pa.StructType):
        return flat
    shapes = pa.array([tensor.shape for tensor in values], pa.large_list(pa.int64()))
    return pa.StructArray.from_arrays([shapes, flat], ["shape", "value"])


def _lists(items: pa.Array, sequences: Sequence[Any]) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, sequences)]), items)
