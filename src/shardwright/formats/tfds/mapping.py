"""The one mapping from TFDS's features to fields. It imports no TFDS.

TFDS defines the bytes of the records, whoever wrote them. A part that nested fields cannot describe
becomes a feature of its own, under its key in the record, and holds the values as they are stored.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from shardwright.formats.tfds.declaration import STRING, Declaration, sequence_of
from shardwright.formats.tfrecord.columns import FLAT_VALUES, ROW_LENGTHS
from shardwright.schema.field import INTEGERS, Field, list_of

NUMBERS = (*INTEGERS, "bool", "float16", "float32", "float64")

# The names of more classes than this, if they are only numbers, would swell the manifest.
_MAX_UNNAMED_CLASSES = 25_000
# The numbers of channels in which each type of image can be decoded.
_CHANNELS = {"uint8": (None, 1, 3, 4), "uint16": (1, 3), "float32": (1,)}


def fields_of(features: Declaration, stored: Sequence[Field] = ()) -> tuple[Field, ...]:
    """Returns the fields of a dataset's top-level feature, without its unknown parts.

    Args:
      features: a dict, or a sequence of dicts.
      stored: the fields of the dataset that the records are compared with or added to. An older
        manifest describes the same features in less detail, and the result then does so too.
    """
    namesakes = {field.name: field for field in stored}
    fields: list[Field] = []
    for name, feature in members_of(features).items():
        flat = [_without_details(field) for field in _flat_fields(name, feature, ())]
        was_flat = features.element or name not in namesakes
        if was_flat and all(field in stored for field in flat):
            fields += flat
            continue
        nested = _nested_field(name, feature, (), is_top=True)
        found = [nested] if nested else []
        found += _irregular_fields(name, feature, (), is_top=True)
        fields += [_as_detailed_as(field, namesakes.get(field.name)) for field in found]
    return tuple(fields)


def is_known(feature: Declaration) -> bool:
    return all(part.kind != "unknown" for _, part in feature.walk())


def members_of(features: Declaration) -> Mapping[str, Declaration]:
    """Returns the feature of each name in an example. TFDS reads a list of dicts as lists."""
    if not features.element:
        return features.members
    members = members_of(features.element)
    return {name: sequence_of(member, features.length) for name, member in members.items()}


def leaf_field(name: str, feature: Declaration) -> Field:
    """Returns the field of a feature that has no parts, for a value that is present."""
    if feature.kind == "text":
        return Field(name, "text")
    if feature.kind == "label":
        unnamed = feature.num_classes if feature.num_classes <= _MAX_UNNAMED_CLASSES else 0
        names = feature.class_names or tuple(map(str, range(unnamed)))
        return Field(name, "label", class_names=names)
    if feature.kind == "image":
        return _image_field(name, feature)
    if feature.holds_files:
        return Field(name, "audio", sample_rate=feature.sample_rate)
    value = _scalar_field(name, feature.dtype)
    if feature.encoding and feature.dtype not in NUMBERS:
        return Field(name, "bytes")
    if not (feature.shape or feature.encoding):
        return value
    if feature.dtype == STRING:
        return list_of(name, value, shape=None if None in feature.shape else feature.shape)
    return Field(
        name,
        "tensor",
        shape=feature.shape,
        dtype=value.numpy_dtype,
        packing=feature.encoding,
        is_sound=feature.kind == "audio",
        sample_rate=feature.sample_rate,
    )


def _image_field(name: str, feature: Declaration) -> Field:
    shape, dtype = feature.shape, feature.dtype
    if len(shape) != 3 or 0 in shape or shape[-1] not in _CHANNELS.get(dtype, ()):
        return Field(name, "bytes")
    is_usual = (shape, dtype) == ((None, None, 3), "uint8")
    return Field(
        name,
        "image",
        shape=None if is_usual else shape,
        dtype=None if dtype == "uint8" else dtype,
        is_mask=feature.is_mask,
    )


def _scalar_field(name: str, dtype: str) -> Field:
    if dtype == STRING:
        return Field(name, "bytes")
    if dtype == "bool":
        return Field(name, "bool")
    if dtype in INTEGERS:
        return Field(name, "int", dtype=None if dtype == "int64" else dtype)
    # TFDS stores every float in 32 bits, and gives it back in its declared type.
    return Field(name, "float", dtype=dtype if dtype in ("float16", "float64") else None)


# The length of each sequence around a feature, outermost first.
_Lengths = tuple[int | None, ...]


def _nested_field(
    name: str, feature: Declaration, lengths: _Lengths, is_top: bool = False
) -> Field | None:
    """Returns the field of a feature's regular parts, or None if it has none."""
    if feature.element:
        element = _nested_field(name, feature.element, (*lengths, feature.length))
        shape = (feature.length,) if feature.length else None
        return list_of(name, element, shape=shape) if element else None
    if feature.kind == "dict":
        found = (_nested_field(key, member, lengths) for key, member in feature.members.items())
        children = tuple(child for child in found if child)
        return Field(name, "record", children=children) if children else None
    if not _is_regular(feature, lengths, is_top):
        return None
    field = leaf_field(name, feature)
    if not feature.is_optional:
        return field
    field = field.replace(nullable=True, omits_null=True)
    return field.replace(shape=None) if field.kind == "list" else field


def _irregular_fields(
    key: str, feature: Declaration, lengths: _Lengths, is_top: bool = False
) -> Iterator[Field]:
    if feature.element:
        yield from _irregular_fields(key, feature.element, (*lengths, feature.length))
    elif feature.kind == "dict":
        for name, member in feature.members.items():
            yield from _irregular_fields(f"{key}/{name}", member, lengths)
    elif not _is_regular(feature, lengths, is_top):
        yield from _flat_fields(key, feature, lengths)


def _is_regular(feature: Declaration, lengths: _Lengths, is_top: bool) -> bool:
    """Whether `leaf_field` is stored under the same keys, in the same way, as the feature."""
    shape = _shape_of_values(feature)
    if feature.kind == "unknown" or 0 in shape:
        return False
    is_tensor = feature.dtype != STRING and (shape or feature.encoding)
    if feature.is_optional and (is_tensor or not is_top):
        return False
    if feature.encoding:
        return shape.count(None) < 2 or (not lengths and feature.dtype in NUMBERS)
    if feature.dtype == STRING:
        return len(shape) <= (0 if lengths else 1)
    # The number of values decides one open size, and a list around the tensor uses that up.
    return shape.count(None) <= (0 if lengths else 1)


def _shape_of_values(feature: Declaration) -> tuple[int | None, ...]:
    return () if feature.kind == "image" or feature.holds_files else feature.shape


def _flat_fields(key: str, feature: Declaration, lengths: _Lengths) -> Iterator[Field]:
    """Yields a field for each key of the record, with all of its values in one list."""
    shape = _shape_of_values(feature)
    if feature.element:
        yield from _flat_fields(key, feature.element, (*lengths, feature.length))
    elif feature.kind in ("dict", "unknown"):
        for name, member in feature.members.items():
            yield from _flat_fields(f"{key}/{name}", member, lengths)
    elif shape.count(None) > 1:
        part = dataclasses.replace(feature, kind="tensor", encoding=None, shape=(), dtype=STRING)
        sizes = dataclasses.replace(part, shape=(len(shape),), dtype="int32")
        yield from _flat_fields(f"{key}/shape", sizes, lengths)
        yield from _flat_fields(f"{key}/value", part, lengths)
    else:
        is_bytes = feature.kind == "image" or feature.holds_files or feature.encoding
        value = _scalar_field(key, STRING if is_bytes else feature.dtype)
        if len(lengths) > 1:
            yield list_of(f"{key}/{FLAT_VALUES}", value)
            for level in range(len(lengths) - 1):
                yield list_of(f"{key}/{ROW_LENGTHS}{level}", "int")
        else:
            field = list_of(key, value) if lengths or (shape and not is_bytes) else value
            yield field.replace(nullable=feature.is_optional, omits_null=feature.is_optional)


def _as_detailed_as(field: Field, stored: Field | None) -> Field:
    if not stored:
        return field
    if not field.children:
        was_bytes = field.packing and stored == Field(field.name, "bytes")
        return stored if was_bytes or stored == _without_details(field) else field
    namesakes = {child.name: child for child in stored.children}
    children = tuple(_as_detailed_as(child, namesakes.get(child.name)) for child in field.children)
    return field.replace(children=children, shape=field.shape if stored.shape else None)


def _without_details(field: Field) -> Field:
    """Drops what older manifests do not record. None of it changes a stored byte."""
    pixels = field.dtype, (field.shape or (3,))[-1]
    is_plain_image = pixels in ((None, 1), (None, 3), (None, 4), ("uint16", 1))
    if field.kind == "audio" or (field.kind == "image" and not is_plain_image):
        return Field(field.name, "bytes", nullable=field.nullable, omits_null=field.omits_null)
    dtype = field.dtype
    if dtype == "float64" and not field.packing:
        dtype = "float32" if field.kind == "tensor" else None
    children = tuple(map(_without_details, field.children))
    return field.replace(
        dtype=dtype, children=children, is_mask=False, is_sound=False, sample_rate=None
    )
