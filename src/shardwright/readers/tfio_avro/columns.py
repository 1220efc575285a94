"""Extracts each feature as an Arrow column with a row per record, to be shuffled and batched.

Every problem of a record is found here, while its file and number are still known.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf

from shardwright.errors import UsageError
from shardwright.formats.avro import arrays
from shardwright.formats.avro.arrays import BadValueError
from shardwright.formats.avro.types import Type
from shardwright.readers.tfio_avro import keys
from shardwright.readers.tfio_avro.features import ARROW_TYPES, VarLenFeatureWithRank
from shardwright.readers.tfio_avro.selection import Selector

_NO_DEFAULT = "it is null or absent, and the feature has no default_value"


class Entries(NamedTuple):
    """The values in nested lists, each with its coordinates."""

    values: pa.Array
    coordinates: np.ndarray  # A row for each value: its record, then its index at each level.
    extents: np.ndarray  # A row for each record: its longest list at each level.


class Column:
    """`shape` is that of one record's value, with None where it varies."""

    paths: list[keys.Path]
    shape: tuple[int | None, ...]
    default: np.ndarray | None = None

    def __init__(self, key: str, dtype: Any, root: Type) -> None:
        if not any(dtype == known for known in ARROW_TYPES if dtype is not None):
            raise UsageError(f"dtype must be one of {', '.join(each.name for each in ARROW_TYPES)}")
        self.key, self.dtype, self._root = key, tf.as_dtype(dtype), root
        self._leaf = ARROW_TYPES[self.dtype]

    def extract(self, records: pa.Array) -> pa.Array:
        raise NotImplementedError

    def _select(self, records: pa.Array) -> pa.Array:
        return Selector(records, self._root, self._leaf).select(self.paths[0])


class Dense(Column):
    """Its column holds the values, in fixed-size lists if a record has several."""

    def __init__(self, key: str, feature: Any, root: Type) -> None:
        super().__init__(key, feature.dtype, root)
        self.paths = [keys.parse(key, root)]
        self.shape = shape = tuple(filter(None, _shape(feature.shape)))
        self.size = math.prod(shape)
        self._depth = keys.depth(self.paths[0])
        # One list is laid out over the shape, whatever its rank.
        self._bounds = shape if self._depth == len(shape) else (self.size,)
        if self._depth not in (1, len(self.shape)) and (self._depth or self.size > 1):
            raise _wrong_rank(self._depth, f"the shape {list(self.shape)}")
        self.default = _default(feature.default_value, self.dtype, (1, self.size))

    def extract(self, records: pa.Array) -> pa.Array:
        values = self._select(records)
        if self._depth:
            values = self._laid_out(values)
        if values.null_count:
            if self.default is None:
                raise BadValueError(_NO_DEFAULT)
            positions = np.arange(len(values))
            missing = arrays.as_numpy(values.is_null())
            positions[missing] = len(values) + positions[missing] % len(self.default)
            values = pa.concat_arrays([values, pa.array(self.default, self._leaf)]).take(positions)
        return values if self.size == 1 else pa.FixedSizeListArray.from_arrays(values, self.size)

    def _laid_out(self, lists: pa.Array) -> pa.Array:
        """Returns the values in row-major order, with nulls to fill short lists."""
        values = lists
        for bound in self._bounds:
            if (arrays.lengths(values) != bound).any():
                break
            values = values.flatten()
        else:
            return values
        found = _entries(lists, self._depth)
        _check_fit(found.extents, self._bounds, padded=self.default is not None)
        positions = np.full((len(lists), *self._bounds), -1)
        positions[tuple(found.coordinates.T)] = np.arange(len(found.values))
        return arrays.take(found.values, positions.ravel())


class Padded(Column):
    """A dense feature with an open dimension. Its column is sparse until it is in a batch."""

    def __init__(self, key: str, feature: Any, root: Type) -> None:
        super().__init__(key, feature.dtype, root)
        self.paths = [keys.parse(key, root)]
        self.shape = _shape(feature.shape)
        if keys.depth(self.paths[0]) != len(self.shape):
            raise _wrong_rank(keys.depth(self.paths[0]), f"the shape {list(self.shape)}")
        self.default = _default(feature.default_value, self.dtype, (1,))

    def extract(self, records: pa.Array) -> pa.Array:
        lists = self._select(records)
        found = _entries(lists, len(self.shape))
        _check_fit(found.extents, self.shape, padded=True)
        if self.default is None and (lists.null_count or found.values.null_count):
            raise BadValueError(_NO_DEFAULT)
        min_extents = [size or 0 for size in self.shape]
        return _sparse_column(found._replace(extents=np.maximum(found.extents, min_extents)))


class VarLen(Column):
    def __init__(self, key: str, dtype: Any, rank: int, root: Type) -> None:
        super().__init__(key, dtype, root)
        self.paths = [keys.parse(key, root)]
        self._depth = keys.depth(self.paths[0])
        self.shape = (None,) * max(self._depth, 1)
        if rank != len(self.shape):
            raise _wrong_rank(self._depth, f"the rank {rank}")

    def extract(self, records: pa.Array) -> pa.Array:
        lists = self._select(records)
        if not self._depth:
            lists = arrays.lists(lists, np.ones(len(lists), np.int64))
        return _sparse_column(_entries(lists, len(self.shape)))


class Sparse(Column):
    def __init__(self, key: str, feature: Any, root: Type) -> None:
        super().__init__(key, feature.dtype, root)
        indexes = [feature.index_key] if isinstance(feature.index_key, str) else feature.index_key
        if not indexes or not all(isinstance(each, str) for each in (feature.value_key, *indexes)):
            raise UsageError("it needs an index_key and a value_key")
        self.paths = [
            keys.parse(name[1:] if name.startswith("@") else f"{key}[*].{name}", root)
            for name in (feature.value_key, *indexes)
        ]
        self.shape = _shape(np.atleast_1d(feature.size).tolist())
        if len(self.shape) != len(indexes) or None in self.shape:
            raise UsageError("it needs one size for each index_key")
        if any(keys.depth(path) != 1 for path in self.paths):
            raise UsageError("its indexes and its values must each be one list")
        self._sort = not feature.already_sorted

    def extract(self, records: pa.Array) -> pa.Array:
        values = self._select(records)
        indexes = list(map(Selector(records, self._root, pa.int64()).select, self.paths[1:]))
        sizes = arrays.lengths(values)
        if any((arrays.lengths(each) != sizes).any() for each in indexes):
            raise BadValueError("its indexes and its values differ in number")
        values, indexes = values.flatten(), [each.flatten() for each in indexes]
        if any(each.null_count for each in indexes):
            raise BadValueError("one of its indexes is null or absent")
        coordinates = np.stack([arrays.owners(sizes), *map(arrays.as_numpy, indexes)], axis=1)
        outside = ((coordinates[:, 1:] < 0) | (coordinates[:, 1:] >= self.shape)).any(axis=1)
        if outside.any():
            index = coordinates[outside][0, 1:].tolist()
            raise BadValueError(f"the index {index} lies outside the size {list(self.shape)}")
        if self._sort:
            order = np.lexsort(coordinates.T[::-1])
            values, coordinates = values.take(order), coordinates[order]
        extents = np.tile(np.array(self.shape), (len(sizes), 1))
        return _sparse_column(Entries(values, coordinates, extents))


def create(key: str, feature: Any, root: Type) -> Column:
    if isinstance(feature, tf.io.FixedLenFeature):
        return (Padded if None in _shape(feature.shape) else Dense)(key, feature, root)
    if isinstance(feature, VarLenFeatureWithRank | tf.io.VarLenFeature):
        return VarLen(key, feature.dtype, getattr(feature, "rank", 1), root)
    if isinstance(feature, tf.io.SparseFeature):
        return Sparse(key, feature, root)
    raise UsageError(
        f"{feature!r} is not a FixedLenFeature, VarLenFeatureWithRank or SparseFeature"
    )


def _shape(given: Any) -> tuple[int | None, ...]:
    try:
        shape = tuple(tf.TensorShape(given).as_list())
    except (TypeError, ValueError) as error:
        raise UsageError(f"{given!r} is not a shape") from error
    if 0 in shape:
        raise UsageError(f"the shape {list(shape)} holds no value")
    return shape


def _default(value: Any, dtype: tf.DType, sizes: Sequence[int | None]) -> np.ndarray | None:
    if value is None:
        return None
    try:
        with tf.init_scope():
            flat = tf.reshape(tf.convert_to_tensor(value, dtype), [-1]).numpy()
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"the default_value {value!r} is not a valid {dtype.name}") from error
    if (
        dtype.is_integer and flat.tolist() != np.ravel(value).tolist()
    ):  # TensorFlow wraps or rounds.
        raise UsageError(f"the default_value {value!r} does not fit {dtype.name}")
    if len(flat) not in sizes:
        raise UsageError(f"the default_value has {len(flat)} values, not {sizes[-1]}")
    return flat


def _wrong_rank(depth: int, asked: str) -> UsageError:
    return UsageError(f"the key gives {depth} levels of lists, which does not fit {asked}")


def _check_fit(extents: np.ndarray, bounds: Sequence[int | None], padded: bool) -> None:
    for sizes, bound in zip(extents.T, bounds, strict=True):
        if bound and (sizes > bound).any():
            raise BadValueError(f"it has {sizes.max()} values where its shape allows {bound}")
    if not padded:
        raise BadValueError("it has too few values, and the feature has no default_value")


def _entries(lists: pa.Array, depth: int) -> Entries:
    extents = np.zeros((len(lists), depth), np.int64)
    coordinates = [np.arange(len(lists))]
    for level in range(depth):
        sizes = arrays.lengths(lists)
        np.maximum.at(extents[:, level], coordinates[0], sizes)
        lists = lists.flatten()
        within = np.arange(len(lists)) - np.repeat(arrays.offsets(sizes)[:-1], sizes)
        coordinates = [*(np.repeat(each, sizes) for each in coordinates), within]
    return Entries(lists, np.stack(coordinates, axis=1), extents)


def _sparse_column(found: Entries) -> pa.Array:
    """Returns each record's `values`, their `indexes` in one flat list, and its `extent`."""
    values, coordinates, extents = found
    if values.null_count:
        values, coordinates = values.drop_null(), coordinates[arrays.as_numpy(values.is_valid())]
    count, rank = extents.shape
    sizes = np.bincount(coordinates[:, 0], minlength=count)
    children = [
        arrays.lists(values, sizes),
        arrays.lists(pa.array(coordinates[:, 1:].ravel()), sizes * rank),
        pa.FixedSizeListArray.from_arrays(pa.array(extents.ravel()), rank),
    ]
    return pa.StructArray.from_arrays(children, ["values", "indexes", "extent"])
