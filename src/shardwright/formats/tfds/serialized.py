"""Describes TFDS's feature objects as declarations, and so the records that they serialize."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from tensorflow_datasets.core import features as tfds_features
from tensorflow_datasets.core.features import FeatureConnector, TensorInfo

from shardwright.formats.tfds import mapping
from shardwright.formats.tfds.declaration import STRING, Declaration, sequence_of
from shardwright.schema.field import Field


def serialized_fields(
    features: FeatureConnector, stored: Sequence[Field] = ()
) -> tuple[Field, ...]:
    """Does what `mapping.fields_of` does, for a dataset's top-level feature."""
    return mapping.fields_of(declaration_of(features), stored)


def is_stock(feature: FeatureConnector, method: str, *classes: type) -> bool:
    """Whether `feature` is of one of `classes`, and has not overridden `method`."""
    own = getattr(type(feature), method)
    return any(isinstance(feature, each) and own is getattr(each, method) for each in classes)


def declaration_of(feature: FeatureConnector) -> Declaration:
    """A user's class counts as TFDS's as far as it keeps the methods that store and decode."""
    return dataclasses.replace(_declaration(feature), class_name=type(feature).__name__)


def _declaration(feature: FeatureConnector) -> Declaration:
    if is_stock(feature, "get_serialized_info", tfds_features.FeaturesDict):
        return Declaration("dict", members={k: declaration_of(v) for k, v in feature.items()})
    if is_stock(feature, "get_serialized_info", tfds_features.Sequence, tfds_features.Dataset):
        return sequence_of(declaration_of(feature.feature), feature._length)
    stored = stored_declaration(feature.get_serialized_info())
    if is_stock(feature, "decode_example", tfds_features.Audio):
        audio = _tensor(feature)
        return dataclasses.replace(
            audio,
            kind="audio",
            sample_rate=feature.sample_rate or None,
            holds_files=feature._lazy_decode and not audio.encoding,
        )
    if is_stock(feature, "decode_example", tfds_features.Tensor) and feature._encoded_to_bytes:
        return _tensor(feature)
    if stored.kind != "tensor" or stored.shape:
        return stored
    if stored.dtype == STRING and isinstance(feature, tfds_features.Text):
        return dataclasses.replace(stored, kind="text")
    if stored.dtype == STRING and is_stock(feature, "decode_example", tfds_features.Image):
        shape, dtype = tuple(feature.shape), _dtype_name(feature.np_dtype)
        return Declaration("image", shape=shape, dtype=dtype, is_mask=bool(feature.use_colormap))
    if stored.dtype == "int64" and isinstance(feature, tfds_features.ClassLabel):
        names = tuple(feature.names) if feature._str2int else ()
        count = feature.num_classes or 0
        return dataclasses.replace(stored, kind="label", num_classes=count, class_names=names)
    return stored


def _tensor(feature: tfds_features.Tensor) -> Declaration:
    encoding = feature._encoding.value if feature._encoded_to_bytes else None
    return dataclasses.replace(stored_declaration(feature.get_tensor_info()), encoding=encoding)


def stored_declaration(info: TensorInfo | Mapping[str, TensorInfo]) -> Declaration:
    """Describes the values under the keys of a record, whatever they mean."""
    if not isinstance(info, TensorInfo):
        return Declaration(
            "dict", members={name: stored_declaration(each) for name, each in info.items()}
        )
    lengths, shape = info.shape[: info.sequence_rank], info.shape[info.sequence_rank :]
    found = Declaration(
        "tensor", shape=tuple(shape), dtype=_dtype_name(info.np_dtype), is_optional=info.optional
    )
    for length in reversed(lengths):
        found = sequence_of(found, length)
    return found


def _dtype_name(dtype: type) -> str:
    return STRING if np.dtype(dtype).kind in "OUS" else np.dtype(dtype).name
