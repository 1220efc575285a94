"""Derives the default features from an Avro schema, and maps their dtypes to Arrow."""

import dataclasses
from collections.abc import Iterator
from typing import TypeAlias

import pyarrow as pa
import tensorflow as tf

from shardwright.errors import UsageError
from shardwright.formats.avro import arrays
from shardwright.formats.avro.types import Type
from shardwright.readers.tfio_avro import keys
from shardwright.readers.tfio_avro.selection import branch_name

ARROW_TYPES = {
    **{
        t: pa.from_numpy_dtype(t.name)
        for t in (tf.bool, tf.int32, tf.int64, tf.float32, tf.float64)
    },
    tf.string: arrays.TEXT,
}
_DTYPES = {
    k: t for t, leaf in ARROW_TYPES.items() for k in arrays.LEAVES if arrays.LEAVES[k] == leaf
}
# One dtype holds every branch of these unions exactly.
_COMMON = [({"int", "long"}, tf.int64), ({"int", "float", "double"}, tf.float64)]
_FILLERS = {tf.bool: False, tf.string: b"", tf.float32: float("nan"), tf.float64: float("nan")}
_MAX_DERIVED = 100_000


@dataclasses.dataclass(frozen=True)
class VarLenFeatureWithRank:
    """Lists of any length, as a `tf.SparseTensor` with `rank` dimensions after the batch's.

    Args:
      dtype: the type of the values.
      rank: the levels of lists, of which each `[*]` or filter in the feature's key gives one.
    """

    dtype: tf.DType
    rank: int = 1


Feature: TypeAlias = "tf.io.FixedLenFeature | tf.io.SparseFeature | VarLenFeatureWithRank"


def derive(root: Type) -> dict[str, Feature]:
    """Returns a feature for each leaf of the schema. Together they lose no value."""
    features: dict[str, Feature] = {}
    for key, feature in _features(root, "", 0, False, ()):
        if key in features:
            raise UsageError(f"Two leaves of the schema have the key {key!r}; give `features`")
        features[key] = feature
        if len(features) > _MAX_DERIVED:
            raise UsageError(f"The schema has over {_MAX_DERIVED} leaves; give `features`")
    if not features:
        raise UsageError("The schema has no fields to read")
    return features


def _features(
    of: Type, key: str, rank: int, optional: bool, parents: tuple[Type, ...]
) -> Iterator[tuple[str, Feature]]:
    if of in parents:
        raise UsageError(f"{key} is recursive, so no features can be derived; give `features`")
    optional = optional or of.nullable or (len(of.options) > 1 and not _dtype(of))
    dtype = _dtype(of)
    if dtype and rank:
        yield key, VarLenFeatureWithRank(dtype, rank)
    elif dtype or not of.options:
        if dtype:
            filler = _FILLERS.get(dtype, 0) if optional else None
            yield key, tf.io.FixedLenFeature([], dtype, filler)
        if optional and not rank:
            yield f"{key}:null", tf.io.FixedLenFeature([], tf.bool)
    elif of.kind == "union":
        for option in of.options:
            chosen = f"{key}:{branch_name(option)}" if len(of.options) > 1 else key
            yield from _features(option, chosen, rank, optional, parents)
    elif of.kind == "record":
        for member in of.members:
            inner = keys.of_field(key, member.label)
            yield from _features(member.type, inner, rank, optional, (*parents, of))
    else:
        yield from _features(of.items, f"{key}[*]", rank + 1, optional, parents)


def _dtype(of: Type) -> tf.DType | None:
    dtypes = {_DTYPES.get(option.kind) for option in of.options}
    if len(dtypes) <= 1:
        return next(iter(dtypes), None)
    kinds = {option.kind for option in of.options}
    return next((dtype for held, dtype in _COMMON if kinds <= held), None)
