"""Chooses how a `Builder` stores its features, and describes fields for stock TFDS."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import json_format
from tensorflow_datasets.core import features as tfds_features
from tensorflow_datasets.core.features import FeatureConnector, features_dict
from tensorflow_datasets.core.utils import py_utils

from shardwright.errors import UsageError
from shardwright.formats.tfds import mapping
from shardwright.formats.tfds.declaration import STRING, Declaration
from shardwright.formats.tfds.serialized import declaration_of, stored_declaration
from shardwright.formats.tfrecord.columns import Column, Columns
from shardwright.media.image import codec
from shardwright.schema.field import Field, list_of, walk

_RECORDS = (tfds_features.FeaturesDict, tfds_features.Translation)
_LISTS = (
    tfds_features.Sequence,
    tfds_features.Video,
    tfds_features.Dataset,
    tfds_features.TranslationVariableLanguages,
)
_TENSORS = (tfds_features.Tensor, tfds_features.Scalar, tfds_features.BBoxFeature)


class Audio(tfds_features.Tensor):
    """A feature for encoded audio, which is checked and stored unchanged.

    Stock TFDS reads it as a scalar string. `tfds.features.Audio` is stored the same way, but
    creating one imports TensorFlow.

    Args:
      sample_rate: the rate that every file must have. It is required in order to pass samples.
    """

    def __init__(self, *, sample_rate: int | None = None, doc: str | None = None) -> None:
        super().__init__(shape=(), dtype=np.str_, doc=doc)
        self.sample_rate = sample_rate

    @property
    def _fully_qualified_class_name(self) -> str:
        """Stock TFDS then reads it from features.json without Shardwright."""
        return f"{tfds_features.Tensor.__module__}.Tensor"


_LEAVES = (
    *(*_TENSORS, tfds_features.Text, tfds_features.ClassLabel),
    *(tfds_features.Image, tfds_features.LabeledImage, tfds_features.Audio, Audio),
)


def to_fields(features: Mapping[str, Any]) -> tuple[Field, ...]:
    return tuple(_to_field(name, feature, in_list=False) for name, feature in features.items())


def stored_features(fields: Sequence[Field], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns features.json. It keeps each `given` feature that describes what is stored."""
    tree = _feature_tree(fields)
    for field in fields:
        if isinstance(given.get(field.name), tfds_features.Dataset):
            tree[field.name] = tfds_features.Dataset(_element_of(tree[field.name]))
        if field.name in given and all(part.kind != "audio" for part in walk([field])):
            own, made = (features_dict.to_feature(each[field.name]) for each in (given, tree))
            if _layout(own) == _layout(made):
                tree[field.name] = own
    stored = tfds_features.FeaturesDict(tree)
    _copy_docs(given, stored)
    return json_format.MessageToDict(stored.to_proto())


def _copy_docs(given: Any, made: FeatureConnector) -> None:
    """Gives each part of `made` the doc of the same part of `given`, if that has one."""
    doc = getattr(given, "doc", None)
    if isinstance(given, tfds_features.FeatureConnector) and doc and (doc.desc or doc.value_range):
        made._set_doc(doc)  # noqa: SLF001
    while isinstance(given, tfds_features.Sequence):
        given = given.feature
    if isinstance(made, tfds_features.FeaturesDict) and hasattr(given, "keys"):
        for name in set(given.keys()) & set(made.keys()):
            _copy_docs(given[name], made[name])


def _element_of(lists: Any) -> Any:
    if isinstance(lists, dict):
        return {name: _element_of(each) for name, each in lists.items()}
    return lists.feature


def _feature_tree(fields: Sequence[Field]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for column in Columns(fields).all:
        record = functools.reduce(lambda at, key: at.setdefault(key, {}), column.path[:-1], tree)
        record[column.path[-1]] = _to_feature(column)
    return tree


def _layout(feature: FeatureConnector) -> dict[str, Any]:
    """Returns the shape and the list type of each key that a feature has in a record."""
    lists = {"b": "int", "i": "int", "u": "int", "f": "float"}
    infos = py_utils.flatten_nest_dict({"": feature.get_serialized_info()})
    return {
        key: (info.shape, lists.get(np.dtype(info.np_dtype).kind), info.optional)
        for key, info in infos.items()
    }


def _to_feature(column: Column) -> FeatureConnector:
    field = column.field
    feature: FeatureConnector
    if field.kind == "image":
        feature = tfds_features.Image(
            shape=field.shape,
            dtype=np.dtype(field.dtype or "uint8").type,
            use_colormap=field.is_mask and (field.shape or ())[-1:] == (1,),
        )
    elif field.kind == "label":
        feature = tfds_features.ClassLabel(num_classes=len(field.class_names))
    elif field.held_as == "text":
        feature = tfds_features.Text(doc=_meaning(field))
    else:
        dtype = np.dtype(field.numpy_dtype or "str").type
        encoding = "bytes" if field.kind == "double" else field.packing or "none"
        feature = tfds_features.Tensor(
            shape=field.shape or (), dtype=dtype, encoding=encoding, doc=_meaning(field)
        )
    # TFDS cannot read back a list of lists that has a fixed length.
    length = column.lists[0].shape if len(column.lists) == 1 else None
    for _ in column.lists:
        feature = tfds_features.Sequence(feature, length=length[0] if length else None)
    return feature


def _meaning(field: Field) -> str | None:
    return {
        "audio": "An encoded audio file.",
        "video": "A video file.",
        "timestamp": f"{field.unit} since 1970-01-01 {'UTC' if field.zone else 'local time'}.",
        "date": "Days since 1970-01-01.",
        "time": f"{field.unit} since midnight.",
        "duration": f"A duration in {field.unit}.",
        "decimal": "A decimal number.",
        "json": "JSON text.",
    }.get(field.kind)


def _to_field(name: str, given: Any, in_list: bool) -> Field:
    try:
        feature = features_dict.to_feature(given)
    except ValueError as error:
        raise UsageError(f"The feature {name!r}, {given!r}, is not a TFDS feature") from error
    kind = type(feature)
    if kind in _RECORDS and len(feature):
        children = (_to_field(key, each, in_list) for key, each in feature.items())
        return Field(name, "record", children=tuple(children))
    if kind in _LISTS:
        length = feature._length  # noqa: SLF001
        element = _to_field(name, feature.feature, in_list=True)
        return list_of(name, element, shape=None if length is None else (length,))
    declared = _stored_exactly(feature) if kind in _LEAVES else None
    if declared is None or not _can_store(declared, in_list):
        raise UsageError(
            f"Cannot store the feature {name!r}, {feature!r}; docs/builders.md lists those that "
            "can be"
        )
    field = mapping.leaf_field(name, declared).replace(nullable=declared.is_optional)
    if declared.dtype == "float64" and not declared.shape:
        return field.replace(kind="double", dtype=None)
    if declared.kind == "image" and feature.encoding_format == "jpeg":
        return field.replace(array_format="jpeg")
    return field


def _stored_exactly(feature: FeatureConnector) -> Declaration:
    """Returns how a build stores a feature, where TFDS's own way would lose something."""
    if isinstance(feature, Audio | tfds_features.Audio):
        return Declaration("audio", sample_rate=feature.sample_rate, holds_files=True)
    declared = declaration_of(feature)
    if declared.kind == "label" and declared.num_classes:
        return dataclasses.replace(declared, class_names=tuple(feature.names))
    if declared.kind == "image" and declared.dtype == "float32":
        # TFDS stores the floats as an RGBA PNG, which no other reader would decode correctly.
        declared = Declaration("tensor", shape=declared.shape, dtype="float32")
    elif type(feature) in _TENSORS:
        encoding = declared.encoding if feature.shape else None
        declared = dataclasses.replace(
            stored_declaration(feature.get_tensor_info()), encoding=encoding
        )
    needs_bytes = declared.dtype == "float64" or declared.shape.count(None) > 1
    if declared.kind == "tensor" and declared.shape and needs_bytes:
        return dataclasses.replace(declared, encoding=declared.encoding or "bytes")
    return declared


def _can_store(feature: Declaration, in_list: bool) -> bool:
    shape = feature.shape
    if feature.kind == "image":
        return len(shape) == 3 and codec.can_store(feature.dtype, shape[-1])
    if (in_list and None in shape) or 0 in shape:
        return False
    return len(shape) <= 1 if feature.dtype == STRING else feature.dtype in mapping.NUMBERS
