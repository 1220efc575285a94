"""Describes the records that TFDS's own features serialize, as fields for our readers.

`features.py` goes the other way: it stores a builder's features in our layout, which keeps more.
Here TFDS defines the bytes, and a part that has no better description is given as it is stored.
"""

from typing import Any

import numpy as np
from tensorflow_datasets.core import features as tfds_features
from tensorflow_datasets.core.utils import py_utils

from shardwright.schema.field import Field, Kind, list_of

_IMAGE_TYPES = {("uint8", 1), ("uint8", 3), ("uint8", 4), ("uint16", 1)}
_USUAL_TYPES = {"int": "int64", "float": "float32", "bool": "bool"}
# The names of more classes than this, if they are only numbers, would swell the manifest.
_MAX_UNNAMED_CLASSES = 25_000


class _IrregularError(Exception):
    """A feature is stored in a way that nested fields cannot describe."""


def serialized_fields(features: Any) -> tuple[Field, ...]:
    """Returns the fields of a FeaturesDict, or of a Sequence of one."""
    if not is_stock(features, "get_serialized_info", tfds_features.FeaturesDict):
        return tuple(_flat_fields(features.get_serialized_info()))
    fields: list[Field] = []
    for name, feature in features.items():
        try:
            fields.append(_field(name, feature, depth=0))
        except _IrregularError:
            fields += _flat_fields({name: feature.get_serialized_info()})
    return tuple(fields)


def is_stock(feature: Any, method: str, *classes: type) -> bool:
    """Whether `feature` is of one of `classes`, and has not overridden `method`."""
    own = getattr(type(feature), method)
    return any(isinstance(feature, each) and own is getattr(each, method) for each in classes)


def _field(name: str, feature: Any, depth: int) -> Field:
    """`depth` counts the lists around the feature."""
    if is_stock(feature, "get_serialized_info", tfds_features.FeaturesDict):
        children = [_field(n, f, depth) for n, f in feature.items()]
        if not children or any(child.omits_null for child in children):
            raise _IrregularError
        return Field(name, "record", children=tuple(children))
    if is_stock(feature, "get_serialized_info", tfds_features.Sequence, tfds_features.Dataset):
        return list_of(name, _field(name, feature.feature, depth + 1))
    info = feature.get_serialized_info()
    if tensor := _packed_tensor(name, feature):
        if (depth and isinstance(info, dict)) or feature.get_tensor_info().optional:
            raise _IrregularError
        return tensor
    if isinstance(info, dict) or info.sequence_rank or (depth and info.optional):
        raise _IrregularError
    field = _value(name, info, in_list=depth > 0)
    if field.kind == "bytes":
        return _meaning_of_bytes(field, feature)
    if field.kind == "int" and isinstance(feature, tfds_features.ClassLabel):
        is_named = feature._str2int or 0 < (feature.num_classes or 0) <= _MAX_UNNAMED_CLASSES  # noqa: SLF001
        return field.replace(kind="label", class_names=tuple(feature.names if is_named else ()))
    return field


def _packed_tensor(name: str, feature: Any) -> Field | None:
    """Returns the field of a tensor that is stored as raw bytes."""
    if not is_stock(feature, "encode_example", tfds_features.Tensor):
        return None
    packing, dtype = feature._encoding.value, np.dtype(feature.np_dtype)  # noqa: SLF001
    if packing == "none" or dtype.kind not in "biuf" or 0 in feature.shape:
        return None
    return Field(name, "tensor", shape=tuple(feature.shape), dtype=dtype.name, packing=packing)


def _value(name: str, info: Any, in_list: bool) -> Field:
    kind, dtype = _kind_and_dtype(info)
    shape, optional = tuple(info.shape), {"nullable": info.optional, "omits_null": info.optional}
    if not shape:
        return Field(
            name, kind, dtype=None if dtype == _USUAL_TYPES.get(kind) else dtype, **optional
        )
    if kind == "bytes" and len(shape) == 1 and not in_list:
        return list_of(name, kind, **optional)
    if kind == "bytes" or info.optional or 0 in shape or shape.count(None) > (not in_list):
        raise _IrregularError
    return Field(name, "tensor", shape=shape, dtype=dtype)


def _kind_and_dtype(info: Any) -> tuple[Kind, str | None]:
    dtype = np.dtype(info.np_dtype)
    if dtype.kind in "OUS":
        return "bytes", None
    if dtype.kind in "biu":
        return "bool" if dtype.kind == "b" else "int", dtype.name
    # TFDS rounds a float64 to 32 bits.
    return "float", "float16" if dtype == np.float16 else "float32"


def _meaning_of_bytes(field: Field, feature: Any) -> Field:
    if isinstance(feature, tfds_features.Text):
        return field.replace(kind="text")
    if is_stock(feature, "decode_example", tfds_features.Image, tfds_features.LabeledImage):
        shape, dtype = tuple(feature.shape), np.dtype(feature.np_dtype).name
        if len(shape) == 3 and (dtype, shape[-1]) in _IMAGE_TYPES:
            is_usual = shape == (None, None, 3)
            return field.replace(
                kind="image",
                shape=None if is_usual else shape,
                dtype=None if dtype == "uint8" else dtype,
            )
    return field


def _flat_fields(infos: Any) -> list[Field]:
    """Returns a field for each key of the record, with all of its values in one list."""
    fields = []
    for key, info in py_utils.flatten_nest_dict(infos).items():
        kind, dtype = _kind_and_dtype(info)
        value = Field(key, kind, dtype=None if dtype == _USUAL_TYPES.get(kind) else dtype)
        if info.sequence_rank > 1:
            fields.append(list_of(f"{key}/ragged_flat_values", value))
            fields += [
                list_of(f"{key}/ragged_row_lengths_{n}", "int")
                for n in range(info.sequence_rank - 1)
            ]
        else:
            field = list_of(key, value) if info.shape else value
            fields.append(field.replace(nullable=info.optional, omits_null=info.optional))
    return fields
