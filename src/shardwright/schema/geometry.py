"""Recognizes the features that refer to places in an image, so that the image must not move."""

import re
from collections.abc import Sequence
from typing import Any

from shardwright.schema.field import Example, Field, walk
from shardwright.schema.splits import WORD

_PLACE = re.compile(
    r"b?box(es)?|bndbox|rects?|keypoints?|kpts?|kps|landmarks?|joints|points|polygons?|contours?"
    r"|masks?|seg|segmentations?|segments|trimaps?|rle|[xy](min|max)|coord(inate)?s"
)
_PLACE_NAME = re.compile(r"(^|[_/])([xy]_?(min|max|center|[0-2])|encoded_?pixels)$", re.IGNORECASE)
# An image of such a name is aligned with another image.
_MAP = re.compile(r"labels?|annotations?|targets?|gt|truth|depth|normals?|flow|instances?|semantic")
_OF_TEXT = {"attention", "token", "tokens", "loss", "padding"}


def has_geometry(fields: Sequence[Field]) -> bool:
    """Whether examples have boxes, keypoints or masks, by the names and shapes of the features."""
    parts = list(walk(fields))
    images = [part for part in parts if part.kind == "image"]
    if not images:
        return False
    return any(_names_a_place(part.name) or _has_geometric_shape(part) for part in parts) or (
        len(images) > 1 and any(map(_is_map, images))
    )


def holds_geometry(example: Example, fields: Sequence[Field]) -> bool:
    """Whether one of the example's JSON features, which have no schema, has a key for a place."""
    texts = (example[field.name] or "" for field in fields if field.kind == "json")
    keys = {key for text in texts for key in re.findall(r'"(\w{1,40})": *[-\d\[{]', text)}
    return any(map(_names_a_place, keys))


def _names_a_place(name: str) -> bool:
    words = {word.lower() for word in WORD.findall(name)}
    is_place = any(map(_PLACE.fullmatch, words)) or _PLACE_NAME.search(name) is not None
    return is_place and words.isdisjoint(_OF_TEXT)


def _has_geometric_shape(field: Field) -> bool:
    """These are the shapes of TFDS's BBoxFeature, of a list of points, and of a mask."""
    shape: Any = field.shape or ()
    if field.kind == "list":
        return field.element.kind == "tensor" and field.element.shape in ((2,), (3,), (4,))
    return field.kind == "tensor" and (len(shape) > 1 or shape == (4,))


def _is_map(image: Field) -> bool:
    is_gray = bool(image.shape) and (image.shape or ())[-1] == 1
    return is_gray or any(_MAP.fullmatch(word.lower()) for word in WORD.findall(image.name))
