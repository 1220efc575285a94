"""What Parquet and Arrow IPC files share: their Arrow schema, and the metadata in it."""

import contextlib
import json
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from shardwright.errors import BadInputError, BuildError
from shardwright.formats.table import BLOCK_SIZE, FileScan
from shardwright.schema.arrow import LIST_TYPES, check_distinct, infer_type
from shardwright.schema.inference import EXACT_IN_A_DOUBLE, InferredType, merge_columns
from shardwright.sources.table.row_batch import RowBatch
from shardwright.sources.table.summary import BlockSummary

# A batch this large makes the cost of a Python call negligible, and still fits the CPU's cache.
_BATCH_BYTES, _BATCH_ROWS = 2 * BLOCK_SIZE, 1 << 14
_PLAIN = {
    pa.string_view(): pa.large_string(),
    pa.binary_view(): pa.large_binary(),
    pa.date64(): pa.date32(),
}
# Arrow's type ids. pyarrow has a name, and arrays, only for the last of the three.
_INTERVALS = (21, 22, pa.month_day_nano_interval().id)
# The values of these extension types mean something else without their type.
_LOSSY = {
    "pandas.period": "periods, which are stored as their numbers since 1970",
    "arrow.fixed_shape_tensor": "tensors, which are stored as flat lists",
}

Indexes = dict[str, tuple[int, int]]
Columns = dict[str, InferredType]


class Layout:
    """The types as which a file's columns are read."""

    def __init__(self, schema: pa.Schema) -> None:
        check_distinct(schema.names, "it has two columns")
        for field in schema:
            _reject_intervals(field.name, field.type)
        self._schema = schema
        self._expanded = pa.schema(_retyped(field, _expanded) for field in schema)
        self._freed = pa.schema(
            field.with_type(with_free_lists(field.type)) if _has_matrices(field.type) else field
            for field in self._expanded
        )
        self._stored = pa.schema(_retyped(field, _as_stored) for field in self._freed)
        self.is_plain = self._expanded == schema

    def expand(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Replaces dictionaries, views and extension types with plain ones."""
        return _cast_batch(batch, self._expanded)

    def rows(
        self, batches: Iterable[pa.RecordBatch], first: int, indexes: Indexes
    ) -> Iterator[RowBatch]:
        """Takes expanded batches, of which the first starts at the row number `first`."""
        for batch in self._prepared(batches):
            yield self._row_batch(batch, first, indexes)
            first += len(batch)

    def scan_block(
        self, batches: Iterable[pa.RecordBatch], first: int, indexes: Indexes, summary: BlockSummary
    ) -> Columns:
        """Reads every value, since only the data says whether a nullable column has nulls."""
        found: list[Columns] = []
        for batch in self._prepared(batches):
            batch.validate(full=True)
            found = [merge_columns([*found, _infer(batch)], None, False)]
            if summary.needs_rows:
                summary.add(self._row_batch(batch, first, indexes))
            first += len(batch)
        return found[0] if found else {}

    def finish_scan(self, found: FileScan, types: Sequence[Columns], indexes: Indexes) -> None:
        """Merges the `types` of the blocks, and adds what the file's metadata says."""
        types = types or [_infer(pa.RecordBatch.from_pylist([], self._expanded))]
        found.columns = merge_columns(types, None, False)
        for name in (field.name for field in self._expanded if _has_matrices(field.type)):
            found.columns[name] = found.columns[name].replace(is_matrix=True)
        rows = sum(block.rows for block in found.blocks)
        for name, (start, step) in indexes.items():
            large = max(abs(start), abs(start + step * rows)) > EXACT_IN_A_DOUBLE
            found.columns[name] = InferredType(name, "int", large=large)
        for field in self._schema:
            # Arrow knows pandas's types only once pandas has used them.
            unknown = (field.metadata or {}).get(b"ARROW:extension:name", b"")
            name = getattr(field.type, "extension_name", unknown.decode(errors="replace"))
            what = _LOSSY.get(name)
            if what:
                found.notes.append(f"the column {field.name!r} holds {what}")
        described = (self._schema.metadata or {}).get(b"huggingface")
        if described:
            try:
                found.features = dict(json.loads(described).get("info", {}).get("features") or {})
            except (ValueError, TypeError, AttributeError, RecursionError):
                found.notes.append("ignored its Hugging Face metadata, which is damaged")

    def range_indexes(self, count_rows: Callable[[], int]) -> Indexes:
        """Returns the start and step of each named RangeIndex, which pandas stores as metadata."""
        try:
            return {
                each["name"]: (each["start"], each["step"])
                for each in (self._schema.pandas_metadata or {}).get("index_columns", ())
                if isinstance(each, dict)
                and isinstance(each["name"], str)
                and each["name"] not in self._schema.names
                and len(range(each["start"], each["stop"], each["step"])) == count_rows()
            }
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise BadInputError(f"its pandas metadata is damaged: {error!r}") from error

    def _prepared(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Frees the lists of matrices only now, since a block's size counts the expanded types."""
        return (_cast_batch(batch, self._freed) for batch in _resized(batches))

    def _row_batch(self, batch: pa.RecordBatch, first: int, indexes: Indexes) -> RowBatch:
        if batch.schema != self._stored:
            columns = list(map(_viewed, batch.columns, self._stored.types))
            batch = pa.RecordBatch.from_arrays(columns, schema=self._stored)
        for name, (start, step) in indexes.items():
            positions = np.arange(first - 1, first - 1 + len(batch))
            batch = batch.append_column(name, pa.array(start + step * positions))
        return RowBatch.of_columns(batch, first)


@contextlib.contextmanager
def as_bad_input(format_name: str) -> Iterator[None]:
    caught = pa.ArrowException, OSError  # A parked reader is closed at exit, when `pa` is gone.
    try:
        yield
    except caught as error:
        # Arrow also reports damage as a bare OSError. One from our storage is raised in our code.
        origin = traceback.extract_tb(error.__traceback__)[-1].filename
        if isinstance(error, MemoryError) or not origin.startswith("pyarrow/"):
            raise
        raise BadInputError(f"truncated or corrupt {format_name}: {error}") from error


def with_free_lists(of: pa.DataType) -> pa.DataType:
    if isinstance(of, pa.BaseExtensionType) and of.storage_type.num_fields:
        return with_free_lists(of.storage_type)
    if isinstance(of, pa.MapType):
        return pa.map_(of.key_field, of.item_field.with_type(with_free_lists(of.item_type)))
    if isinstance(of, LIST_TYPES):
        return pa.large_list(of.value_field.with_type(with_free_lists(of.value_type)))
    if isinstance(of, pa.StructType):
        return pa.struct([child.with_type(with_free_lists(child.type)) for child in of])
    return of


def _has_matrices(of: pa.DataType) -> bool:
    """Whether one fixed-size list holds another.

    Arrow's `take` and `filter` return the wrong rows of a slice of these, or read beyond its end.
    """
    parts = [of.field(number).type for number in range(of.num_fields)]
    is_matrix = pa.types.is_fixed_size_list(of) and pa.types.is_fixed_size_list(parts[0])
    return is_matrix or any(map(_has_matrices, parts))


def _reject_intervals(name: str, of: pa.DataType) -> None:
    of = of.value_type if isinstance(of, pa.DictionaryType) else getattr(of, "storage_type", of)
    if of.id in _INTERVALS:
        raise BuildError(
            f"the column {name!r} has the type {of}, which cannot be stored. Convert its "
            "intervals to durations or to numbers"
        )
    for number in range(of.num_fields):
        _reject_intervals(name, of.field(number).type)


def _resized(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joins small batches, and cuts large ones."""
    held: list[pa.RecordBatch] = []
    size = rows = 0
    for batch in batches:
        its_size = batch.get_total_buffer_size()
        parts = max(1, its_size // _BATCH_BYTES, len(batch) // _BATCH_ROWS)
        step = max(1, -(-len(batch) // parts))
        for start in range(0, len(batch), step):
            held.append(batch.slice(start, step))
            size, rows = size + its_size * len(held[-1]) // len(batch), rows + len(held[-1])
            if 2 * size > _BATCH_BYTES or rows >= _BATCH_ROWS:
                yield _joined(held)
                held, size, rows = [], 0, 0
    if held:
        yield _joined(held)


def _joined(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    if len(batches) == 1:
        return batches[0]
    return pa.Table.from_batches(batches).combine_chunks().to_batches()[0]


def _infer(batch: pa.RecordBatch) -> Columns:
    pairs = zip(batch.schema.names, batch.columns, strict=True)
    return {name: infer_type(name, values) for name, values in pairs}


def _cast_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    if batch.schema == schema:
        return batch
    return pa.RecordBatch.from_arrays(list(map(_cast, batch.columns, schema.types)), schema=schema)


def _cast(values: pa.Array, of: pa.DataType) -> pa.Array:
    """Expands an array, one part at a time if Arrow's `cast` cannot do the whole."""
    if values.type == of:
        return values
    if isinstance(values.type, pa.BaseExtensionType):
        return _cast(values.storage, of)
    if _is_castable(values.type):
        return values.cast(of)
    if isinstance(values.type, pa.DictionaryType):
        return _cast(values.dictionary, of).take(values.indices)
    mask = values.is_null() if values.null_count else None
    if isinstance(of, pa.StructType):
        children = [_cast(values.field(n), child.type) for n, child in enumerate(of)]
        return pa.StructArray.from_arrays(children, fields=list(of), mask=mask)
    if isinstance(values.type, pa.FixedSizeListType):
        bounds = values.type.list_size * (values.offset + np.arange(len(values) + 1))
    else:
        bounds = values.offsets.to_numpy()
    inner = _cast(values.values[bounds[0] : bounds[-1]], of.field(0).type)
    offsets = (bounds - bounds[0]).astype("i4" if isinstance(of, pa.MapType) else "i8")
    buffers = [mask and values.is_valid().buffers()[1], pa.py_buffer(offsets)]
    return pa.Array.from_buffers(of, len(values), buffers, children=[inner])


def _is_castable(of: pa.DataType, is_in_list: bool = False) -> bool:
    """Arrow's `cast` cuts short the nulls in a list, and refuses some dictionaries."""
    of = getattr(of, "storage_type", of)
    if isinstance(of, pa.DictionaryType):
        return not (of.value_type in _PLAIN or pa.types.is_nested(of.value_type))
    is_in_list |= isinstance(of, (pa.MapType, *LIST_TYPES))
    parts = (_is_castable(of.field(n).type, is_in_list) for n in range(of.num_fields))
    return all(parts) and not (is_in_list and of == pa.null())


def _viewed(values: pa.Array, of: pa.DataType) -> pa.Array:
    """Retypes an array of the same layout. Arrow's `view` and `cast` break a child of nulls."""
    if values.type == of:
        return values
    if isinstance(of, pa.StructType):
        children = [_viewed(values.field(n), child.type) for n, child in enumerate(of)]
        mask = values.is_null() if values.null_count else None
        return pa.StructArray.from_arrays(children, fields=list(of), mask=mask)
    if not pa.types.is_nested(of):
        return values.view(of)
    buffers, child = values.buffers()[: of.num_buffers], _viewed(values.values, of.field(0).type)
    return pa.Array.from_buffers(of, len(values), buffers, -1, values.offset, [child])


def _retyped(field: pa.Field, change: Callable[[pa.DataType], pa.DataType]) -> pa.Field:
    """Returns the field with `change` applied to each of its leaf types."""
    of = field.type
    if isinstance(of, pa.BaseExtensionType) and of != pa.uuid():
        return _retyped(field.with_type(of.storage_type), change)
    if isinstance(of, pa.DictionaryType):
        return _retyped(field.with_type(of.value_type), change)
    if isinstance(of, pa.MapType):
        of = pa.map_(_retyped(of.key_field, change), _retyped(of.item_field, change))
    elif isinstance(of, LIST_TYPES):
        element = _retyped(of.value_field, change)
        if change is _expanded:
            of = of if element == of.value_field else pa.large_list(element)
        elif isinstance(of, pa.LargeListType):  # `_viewed` keeps the layout.
            of = pa.large_list(element)
        else:
            of = pa.list_(element, getattr(of, "list_size", -1))
    elif isinstance(of, pa.StructType):
        of = pa.struct([_retyped(child, change) for child in of])
    else:
        of = change(of)
    return field.with_type(of)


def _expanded(of: pa.DataType) -> pa.DataType:
    return _PLAIN.get(of, of)


def _as_stored(of: pa.DataType) -> pa.DataType:
    """Times are stored as integers."""
    if pa.types.is_temporal(of):
        return pa.int32() if of.bit_width == 32 else pa.int64()
    return of
