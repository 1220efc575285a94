"""Decides which features move with an image, and stops at coordinates that would be left behind."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.errors import UsageError
from shardwright.formats.tfds import features_json
from shardwright.loaders.source import DataSource
from shardwright.readers.view import DatasetView
from shardwright.schema import geometry
from shardwright.schema.field import Example, Field

_SAMPLED_EXAMPLES = 8
# Only values show whether a feature of these kinds holds coordinates.
_OPEN_KINDS = ("text", "bytes", "json", "map")
_OWN_TEXTS = ("filename",)  # Builds from files add these.


class Declared(NamedTuple):
    """The paths of the features that are known to be boxes, with their formats, and masks."""

    boxes: dict[str, str]
    masks: list[str]


def find_declared(source: DataSource) -> Declared:
    """Returns what the features of all the source's datasets declare."""
    parts = {path: geometry.innermost(field) for path, field in geometry.leaves(source.view.fields)}
    masks = [path for path, field in parts.items() if field.is_mask]
    images = [field for field in parts.values() if field.kind == "image"]
    if len(images) < 2 and not any(field.shape == (4,) for field in parts.values()):
        return Declared({}, masks)  # This saves requests to a bucket.
    selection = source.view.selection
    folders = {selection.owner(span.shard).folder for span in selection.spans(0, len(selection))}
    found = list(map(_declared_in, folders))
    if not found:
        return Declared({}, masks)
    boxes = {
        path: box_format
        for path, box_format in found[0].boxes.items()
        if path in parts and all(each.boxes.get(path) == box_format for each in found)
    }
    # An older manifest does not say which images are masks.
    masks += [
        path
        for path, field in parts.items()
        if field.kind == "image" and not field.is_mask and any(path in each.masks for each in found)
    ]
    return Declared(boxes, masks)


def reject_left_behind(
    source: DataSource,
    fields: Sequence[Field],
    moved: Collection[str],
    unchanged: Collection[str],
    keeps_fractions: bool,
) -> None:
    """Raises if a feature has the form of coordinates, and the user has not said what it is.

    Args:
      source: the datasets, of which it may read the first few examples.
      fields: the features besides the images that are cropped.
      moved: the paths of the boxes and the masks.
      unchanged: the paths that the user wants as they are, with all of their parts.
      keeps_fractions: whether each output shows the whole image, and is not mirrored.
    """
    parts = dict(geometry.leaves(fields))
    for name in unchanged:
        if not any(is_among(path, [name]) for path in parts):
            raise UsageError(f"unchanged must name some of {list(parts)}; got {name!r}")
    left = {
        path: field
        for path, field in parts.items()
        if path not in moved and not is_among(path, unchanged)
    }
    needs_values = any(
        geometry.rank(field) or (field.kind in _OPEN_KINDS and path not in _OWN_TEXTS)
        for path, field in left.items()
    )
    examples = _sample(source) if needs_values or (keeps_fractions and len(left) > 2) else []
    found = geometry.coordinate_features(fields, examples, only_pixels=keeps_fractions)
    found = [path for path in found if path in left]
    if found:
        raise UsageError(
            f"ImageLoader would move the pixels of {source.view.path} but not {', '.join(found)}, "
            "which may refer to places in them. Say what each is: boxes={name: format} for boxes, "
            'such as "XYWH" in pixels or "REL_YXYX" in fractions; masks=[name] for an image of '
            "classes or depth; or unchanged=[name] to get it as it is stored. Or leave it out with "
            "shardwright.open(path, features=[...])"
        )


def as_names(argument: str, given: str | Sequence[str] | None) -> list[str]:
    """Checks an argument that names one feature or several."""
    names = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{argument} must be a name or a list of names; got {given!r}")
    return list(dict.fromkeys(names))


def as_formats(boxes: Mapping[str, str] | None) -> Mapping[str, str]:
    if not isinstance(boxes, Mapping | None):
        raise UsageError(f'boxes must be a dict such as {{"bbox": "XYWH"}}; got {boxes!r}')
    return boxes or {}


def is_among(path: str, names: Collection[str]) -> bool:
    """Whether it is one of the named features, or a part of one."""
    return any(f"{path}/".startswith(f"{name}/") for name in names)


def _declared_in(folder: str) -> Declared:
    described = features_json.read_json(folder)
    with features_json.reporting_damage(folder):
        walked = features_json.declaration_of(described).walk() if described else ()
        parts = [("/".join(path), part) for path, part in walked]
    boxes = {path: part.box_format for path, part in parts if part.box_format}
    return Declared(boxes, [path for path, part in parts if part.is_mask])


def _sample(source: DataSource) -> list[Example]:
    views: list[DatasetView] = [part.view[:_SAMPLED_EXAMPLES] for part in source.parts]
    return [each for view in views if len(view) for each in view.read_many(np.arange(len(view)))]
