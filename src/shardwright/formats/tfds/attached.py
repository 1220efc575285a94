"""Attaches a dataset's fields to its TFDS features, so that `WriteDataset` can store the same.

TFDS's classes cannot say that a value may be null, or that it is a time, a map or a video file.
Each top-level feature holds its own fields, so a user can drop, rename and add features.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorflow_datasets.core.features import FeatureConnector, FeaturesDict

from shardwright.formats.tfds.features import to_fields
from shardwright.schema.field import Field

_ATTRIBUTE = "_shardwright_fields"


class _Attached(NamedTuple):
    name: str  # The feature's, with which the name of each field begins.
    fields: tuple[Field, ...]


def attach(features: FeatureConnector, fields: Sequence[Field]) -> None:
    vars(features)[_ATTRIBUTE] = _Attached("", tuple(fields))
    if not isinstance(features, FeaturesDict):
        return
    members = dict(features.items())
    own: dict[str, list[Field]] = {}
    for field in fields:
        # A part that nested fields cannot describe is a field of its own, such as `a/b`.
        name = field.name if field.name in members else field.name.partition("/")[0]
        own.setdefault(name, []).append(field)
    for name in own.keys() & members.keys():
        vars(members[name])[_ATTRIBUTE] = _Attached(name, tuple(own[name]))


def is_attached(feature: object) -> bool:
    return _attached_to(feature) is not None


def fields_of(features: Any) -> tuple[Field, ...] | None:
    """Returns None if no feature is a dataset's. Any others are stored as a `Builder`'s are."""
    whole = _attached_to(features)
    if whole and not whole.name:
        return whole.fields
    members = dict(features.items()) if isinstance(features, Mapping | FeaturesDict) else {}
    if not any(map(is_attached, members.values())):
        return None
    fields: list[Field] = []
    for name, feature in members.items():
        found = _attached_to(feature)
        if found and not found.name:  # All of a dataset's features have become one.
            # Inside a record, a null needs a mark.
            parts = (each.replace(omits_null=False) for each in found.fields)
            fields.append(Field(name, "record", children=tuple(parts)))
        elif found:
            fields += [_named(f, name + f.name.removeprefix(found.name)) for f in found.fields]
        else:
            fields += to_fields({name: feature})
    return tuple(fields)


def _attached_to(feature: object) -> _Attached | None:
    """A Sequence would forward `getattr` to its element."""
    return vars(feature).get(_ATTRIBUTE) if isinstance(feature, FeatureConnector) else None


def _named(field: Field, name: str) -> Field:
    if field.kind in ("list", "map"):  # An element has the name of its list.
        return field.replace(name=name, children=(_named(field.element, name),))
    return field.replace(name=name)
