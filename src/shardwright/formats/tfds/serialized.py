"""Describes the records that TFDS's own features serialize, as fields for our readers.

It serves the datasets that stock TFDS built and those that we built from a TFDS builder. TFDS
defines their bytes, and a part that has no better description is given as it is stored.
`features.py` has another job: it chooses the bytes for the features that a `Builder` declares.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensorflow_datasets.core import features as tfds_features
from tensorflow_datasets.core.features import FeatureConnector, TensorInfo
from tensorflow_datasets.core.utils import py_utils

from shardwright.media.image import codec
from shardwright.schema.field import Field, list_of

# The names of more classes than this, if they are only numbers, would swell the manifest.
_MAX_UNNAMED_CLASSES = 25_000


class _IrregularError(Exception):
    """A feature is stored in a way that nested fields cannot describe."""


def serialized_fields(
    features: FeatureConnector, stored: Sequence[Field] = ()
) -> tuple[Field, ...]:
    """Returns the fields of a FeaturesDict, or of a Sequence of one.

    Args:
      features: the top-level feature of a dataset.
      stored: the fields of the dataset that the records are compared with or added to. A manifest
        may describe the same features in less detail, and the result then does so too.
    """
    members = _members(features)
    if members is None:
        return _flat_fields(features.get_serialized_info())
    if _is_list(features) and tuple(stored) == _flat_fields(features.get_serialized_info()):
        return tuple(stored)
    fields: list[Field] = []
    for name, feature in members.items():
        try:
            fields.append(_field(name, feature, depth=0))
        except _IrregularError:
            fields += _flat_fields({name: feature.get_serialized_info()})
    if stored and all(field == _without_details(field) for field in stored):
        return tuple(map(_without_details, fields))
    return tuple(fields)


def is_stock(feature: FeatureConnector, method: str, *classes: type) -> bool:
    """Whether `feature` is of one of `classes`, and has not overridden `method`."""
    own = getattr(type(feature), method)
    return any(isinstance(feature, each) and own is getattr(each, method) for each in classes)


def _is_record(feature: FeatureConnector) -> bool:
    return is_stock(feature, "get_serialized_info", tfds_features.FeaturesDict)


def _is_list(feature: FeatureConnector) -> bool:
    return is_stock(feature, "get_serialized_info", tfds_features.Sequence, tfds_features.Dataset)


def _length(sequence: tfds_features.Sequence) -> int | None:
    return sequence._length  # noqa: SLF001


def _members(features: FeatureConnector) -> dict[str, FeatureConnector] | None:
    """Returns the feature of each name in an example. TFDS reads a list of dicts as lists."""
    if _is_record(features):
        return dict(features.items())
    if _is_list(features) and _is_record(features.feature):
        return {
            name: tfds_features.Sequence(feature, length=_length(features))
            for name, feature in features.feature.items()
        }
    return None


def _without_details(field: Field) -> Field:
    """Drops what older manifests do not record. None of it changes a stored byte."""
    is_deep_rgb = field.kind == "image" and field.dtype and field.shape and field.shape[-1] == 3
    if field.kind == "audio" or is_deep_rgb:
        return Field(field.name, "bytes", nullable=field.nullable, omits_null=field.omits_null)
    shape = None if field.kind == "list" else field.shape
    children = tuple(map(_without_details, field.children))
    return field.replace(shape=shape, children=children, is_mask=False)


def _field(name: str, feature: FeatureConnector, depth: int) -> Field:
    """`depth` counts the lists around the feature."""
    if _is_record(feature):
        children = [_field(key, child, depth) for key, child in feature.items()]
        if not children or any(child.omits_null for child in children):
            raise _IrregularError
        return Field(name, "record", children=tuple(children))
    if _is_list(feature):
        length = _length(feature)
        element = _field(name, feature.feature, depth + 1)
        return list_of(name, element, shape=(length,) if length else None)
    info = feature.get_serialized_info()
    tensor = _packed_tensor(name, feature)
    if tensor:
        if (depth and isinstance(info, dict)) or feature.get_tensor_info().optional:
            raise _IrregularError
        return tensor
    if isinstance(info, dict) or info.sequence_rank or (depth and info.optional):
        raise _IrregularError
    field = _value(name, info, in_list=depth > 0)
    if field.kind == "bytes":
        return _meaning_of_bytes(field, feature)
    if field.kind == "int" and isinstance(feature, tfds_features.ClassLabel):
        return field.replace(kind="label", class_names=_class_names(feature))
    return field


def _class_names(label: tfds_features.ClassLabel) -> tuple[str, ...]:
    has_names = bool(label._str2int)  # noqa: SLF001
    if has_names or 0 < (label.num_classes or 0) <= _MAX_UNNAMED_CLASSES:
        return tuple(label.names)
    return ()


def _packed_tensor(name: str, feature: FeatureConnector) -> Field | None:
    """Returns the field of a tensor that is stored as raw bytes."""
    if not is_stock(feature, "encode_example", tfds_features.Tensor):
        return None
    packing, dtype = feature._encoding.value, np.dtype(feature.np_dtype)  # noqa: SLF001
    if packing == "none" or dtype.kind not in "biuf" or 0 in feature.shape:
        return None
    return Field(name, "tensor", shape=tuple(feature.shape), dtype=dtype.name, packing=packing)


def _value(name: str, info: TensorInfo, in_list: bool) -> Field:
    """Returns the field of what TFDS stores under one key, in the key's own type."""
    scalar = _scalar(name, info)
    shape = tuple(info.shape)
    if not shape:
        return scalar.replace(nullable=info.optional, omits_null=info.optional)
    if scalar.kind == "bytes" and len(shape) == 1 and not in_list:
        length = shape if shape[0] and not info.optional else None
        return list_of(name, scalar, shape=length, nullable=info.optional, omits_null=info.optional)
    # The number of values decides one open size, and a list around the tensor uses that up.
    allowed_open_sizes = 0 if in_list else 1
    has_known_shape = 0 not in shape and shape.count(None) <= allowed_open_sizes
    if scalar.kind == "bytes" or info.optional or not has_known_shape:
        raise _IrregularError
    return Field(name, "tensor", shape=shape, dtype=scalar.numpy_dtype)


def _scalar(name: str, info: TensorInfo) -> Field:
    """Returns the field of a single value of this type."""
    dtype = np.dtype(info.np_dtype)
    if dtype.kind in "OUS":
        return Field(name, "bytes")
    if dtype.kind == "b":
        return Field(name, "bool")
    if dtype.kind in "iu":
        return Field(name, "int", dtype=None if dtype == np.int64 else dtype.name)
    # TFDS rounds a float64 to 32 bits.
    return Field(name, "float", dtype="float16" if dtype == np.float16 else None)


def _holds_files(audio: tfds_features.Audio) -> bool:
    """Whether TFDS stores each recording's file, and not its samples."""
    return audio._lazy_decode and audio._encoding.value == "none"  # noqa: SLF001


def _meaning_of_bytes(field: Field, feature: FeatureConnector) -> Field:
    if isinstance(feature, tfds_features.Text):
        return field.replace(kind="text")
    if is_stock(feature, "decode_example", tfds_features.Audio) and _holds_files(feature):
        return field.replace(kind="audio", sample_rate=feature.sample_rate or None)
    if is_stock(feature, "decode_example", tfds_features.Image, tfds_features.LabeledImage):
        shape, dtype = tuple(feature.shape), np.dtype(feature.np_dtype).name
        if len(shape) == 3 and codec.can_store(dtype, shape[-1]):
            is_usual = (shape, dtype) == ((None, None, 3), "uint8")
            return field.replace(
                kind="image",
                shape=None if is_usual else shape,
                dtype=None if dtype == "uint8" else dtype,
                is_mask=bool(feature.use_colormap),
            )
    return field


def _flat_fields(infos: Mapping[str, Any]) -> tuple[Field, ...]:
    """Returns a field for each key of the record, with all of its values in one list."""
    fields = []
    for key, info in py_utils.flatten_nest_dict(infos).items():
        value = _scalar(key, info)
        if info.sequence_rank > 1:
            fields.append(list_of(f"{key}/ragged_flat_values", value))
            fields += [
                list_of(f"{key}/ragged_row_lengths_{n}", "int")
                for n in range(info.sequence_rank - 1)
            ]
        else:
            field = list_of(key, value) if info.shape else value
            fields.append(field.replace(nullable=info.optional, omits_null=info.optional))
    return tuple(fields)
