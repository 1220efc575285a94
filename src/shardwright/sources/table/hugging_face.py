"""Recognizes the labels, images and audio that Hugging Face's metadata describes."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardwright.errors import BuildError
from shardwright.formats.table import Table
from shardwright.schema import classes
from shardwright.schema.field import Field

_MEDIA = {"Image": "image", "Audio": "audio"}


def declared_fields(
    tables: Iterable[Table], fields: Mapping[str, Field], notes: list[str]
) -> dict[str, Field]:
    """Returns those of the inferred `fields` that the metadata changes."""
    declared: dict[str, Field] = {}
    origins: dict[str, str] = {}
    features: dict[str, Any] = {}
    for table in tables:
        for name, feature in table.scan.features.items():
            if name not in fields or features.get(name) == feature:
                continue
            features[name] = feature
            try:
                field = _described(fields[name], feature, may_be_media=True)
            except BuildError as error:
                notes.append(f"Kept the labels of {name!r} as integers. {error}.")
                continue
            if field != fields[name] and declared.setdefault(name, field) != field:
                raise BuildError(
                    f"{origins[name]} and {table.file.name} give {name!r} different classes or "
                    "kinds of media. Build them apart, or give the column's type in a --schema"
                )
            origins.setdefault(name, table.file.name)
    return declared


def _described(field: Field, feature: Any, may_be_media: bool) -> Field:
    if isinstance(feature, list) and len(feature) == 1:  # Older releases wrote a list this way.
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        return field
    kind = str(feature.get("_type"))
    if field.kind == "list":
        element = _described(field.element, feature.get("feature"), may_be_media)
        return field.replace(children=(element,))
    if kind == "ClassLabel" and field.kind == "int" and (names := _names(feature)):
        return Field(field.name, "label", nullable=field.nullable, class_names=names)
    is_encoded = {child.name for child in field.children} == {"bytes", "path"}
    if kind in _MEDIA and may_be_media and (is_encoded or field.kind in ("text", "bytes")):
        return Field(field.name, _MEDIA[kind], nullable=field.nullable)  # type: ignore[arg-type]
    if field.kind != "record":
        return field
    if kind == "Sequence" and isinstance(feature.get("feature"), dict):  # It is a dict of lists.
        feature = {name: [each] for name, each in feature["feature"].items()}
    children = (_described(child, feature.get(child.name), False) for child in field.children)
    return field.replace(children=tuple(children))


def _names(feature: Mapping[str, Any]) -> tuple[str, ...]:
    names = feature.get("names")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return ()
    classes.check_storable(names)
    if len(set(names)) < len(names) or "" in names:
        raise BuildError("A class name is empty or occurs twice, which TFDS cannot store")
    return tuple(names)
