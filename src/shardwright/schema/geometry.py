"""Finds the values of an example that could be coordinates.

Their form decides. A name only tells that a number is a size, which by itself is no place, or that
numbers of no telling form are places. A build asks of one example before it turns or shrinks an
image. A loader crops every image, so it asks the narrower question of `coordinate_features`.
"""

import collections
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.media.image.kinds import has_image_extension
from shardwright.schema.field import Example, Field

_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_GAP = r"[\s,;|x+()\[\]{}]"
_KEY = re.compile(r"""["']?\b[a-z_]\w{0,40}["']? ?[=:]""", re.IGNORECASE)
# Prose rarely has four numbers in a row. Fewer count in brackets, or if the text has nothing else.
_SERIES = re.compile(
    rf"(?<![\d.]){_NUMBER}(?:{_GAP}+{_NUMBER}){{3,}}"
    rf"|(?<=[(\[]){_NUMBER}(?:[ ,]+(?!0\d){_NUMBER}){{1,2}}(?=[)\]])"
    rf"|\A{_GAP}*{_NUMBER}(?:{_GAP}+{_NUMBER})+{_GAP}*\Z"
    r"|\A\d+(?:[-_:/]\d+){3}\Z"
)
_XML_NUMBER = re.compile(rf"""\b(\w+)(?:>\s*|=["'])({_NUMBER})\s*[<"']""")
_SIZE_NAME = re.compile(
    r"(width|height|size|resolution|dimensions|(\b|_)[wh])(_?(px|pixels))?$", re.IGNORECASE
)
_MAX_SIDES = 3  # With more numbers, such a name is like `position_and_size`.
_POSITION_NAME = re.compile(r"(\b|_)(c?[xy](\d|min|max)?|left|top)(\b|_)", re.IGNORECASE)
_PLACES_NAME = re.compile(
    r"box|bounds|point|landmark|polygon|contour|segmentation|joint|coord|(\b|_)rois?(\b|_)",
    re.IGNORECASE,
)
_MAP_NAME = re.compile(r"mask|panoptic|label|annotation|depth|(\b|_)seg", re.IGNORECASE)
_NUMBER_KINDS = ("int", "float", "double", "decimal")
_BOX_LENGTH = 4
_PLACE_LENGTHS = range(2, 6)  # From a point to a box with a score.
_RUN_LENGTH_KEYS = {"size", "counts"}  # COCO compresses the counts of a mask to a text.


class _Number(NamedTuple):
    name: str  # That of the innermost feature, key or tag.
    value: float


def possible_coordinates(example: Example, fields: Sequence[Field]) -> list[str]:
    """Returns the features whose numbers could together be a place in an image.

    A place takes at least two numbers, and integers that are all 0 or 1 are flags.

    Args:
      example: an example in its stored form.
      fields: the features to look at.
    """
    found = _numbers_by_feature(example, fields)
    numbers = [number for its in found.values() for number in its]
    are_flags = all(isinstance(number, int) and number in (0, 1) for number in numbers)
    return [] if len(numbers) < 2 or are_flags else [name for name, its in found.items() if its]


def possible_pixels(example: Example, fields: Sequence[Field], sides: Collection[int]) -> list[str]:
    """Returns the features whose numbers could be a place in pixels, and not in fractions."""
    longest = max(sides)
    counts = {
        name: sum(1 < number <= longest for number in its)
        for name, its in _numbers_by_feature(example, fields).items()
    }
    return [name for name, count in counts.items() if count] if sum(counts.values()) > 1 else []


def coordinate_features(
    fields: Sequence[Field], examples: Sequence[Example], only_pixels: bool
) -> list[str]:
    """Returns the paths of the features that have the form of places in an image.

    Args:
      fields: the features to look at.
      examples: a few examples in their stored form, which show what lists and texts hold.
      only_pixels: whether to pass over features whose numbers in `examples` are all fractions.
    """
    values = collections.defaultdict(list)
    for example in examples:
        for path, value in _leaf_values(fields, example, ""):
            values[path].append(value)
    parts = dict(leaves(fields))
    positions = [path for path, field in parts.items() if _is_position(field)]
    found = []
    for path, field in parts.items():
        numbers = [list(_numbers(field, value, field.name)) for value in values[path]]
        filled = [its for its in numbers if its]
        if only_pixels and filled and all(abs(each.value) <= 1 for its in filled for each in its):
            continue
        if (path in positions and len(positions) > 1) or _holds_places(field, values[path], filled):
            found.append(path)
    return found


def leaves(fields: Sequence[Field], prefix: str = "") -> Iterator[tuple[str, Field]]:
    """Yields the path and the field of each part that holds no record. A list adds no name."""
    for field in fields:
        inner = innermost(field)
        if inner.kind == "record":
            yield from leaves(inner.children, f"{prefix}{field.name}/")
        else:
            yield prefix + field.name, field


def innermost(field: Field) -> Field:
    """Returns the element of nested lists, or a field that is no list."""
    return innermost(field.element) if field.kind == "list" else field


def rank(field: Field) -> int:
    """Counts the axes of a tensor or of nested lists."""
    if field.kind == "list":
        return 1 + rank(field.element)
    return len(field.shape or ()) if field.kind == "tensor" else 0


def _leaf_values(fields: Sequence[Field], record: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields the values of `leaves`. `record` may be nested lists of records."""
    if isinstance(record, list):
        for each in record:
            yield from _leaf_values(fields, each, prefix)
    elif record is not None:
        for field in fields:
            inner, value = innermost(field), record[field.name]
            if inner.kind == "record":
                yield from _leaf_values(inner.children, value, f"{prefix}{field.name}/")
            elif value is not None:
                yield prefix + field.name, value


def _is_position(field: Field) -> bool:
    return innermost(field).kind in _NUMBER_KINDS and bool(_POSITION_NAME.search(field.name))


def _holds_places(field: Field, values: Sequence[Any], numbers: Sequence[list[_Number]]) -> bool:
    """`numbers` has those of each value that has any."""
    inner = innermost(field)
    is_named = bool(_PLACES_NAME.search(field.name))
    if inner.kind == "image":  # One channel holds classes or depth.
        return is_named or bool(_MAP_NAME.search(field.name)) or (inner.shape or (3,))[-1] == 1
    if _SIZE_NAME.search(field.name):
        return False
    if inner.kind in ("json", "map"):
        names = {number.name for its in numbers for number in its}
        has_position = sum(bool(_POSITION_NAME.search(name)) for name in names) > 1
        counts = (collections.Counter(number.name for number in its) for its in numbers)
        has_boxes = bool(numbers) and all(_BOX_LENGTH in its.values() for its in counts)
        return has_position or has_boxes or any(map(_PLACES_NAME.search, names))
    if inner.kind in ("text", "bytes"):
        return bool(numbers) and (is_named or len(numbers) == sum(map(bool, values)))
    if inner.kind not in (*_NUMBER_KINDS, "tensor") or not rank(field):
        return False
    if inner.dtype == "bool" and rank(field) == 1:  # These are flags, where a grid may be a mask.
        return False
    lengths = {inner.shape[-1]} if inner.shape and inner.shape[-1] else set(map(len, numbers))
    return is_named or rank(field) > 1 or (len(lengths) == 1 and lengths.pop() in _PLACE_LENGTHS)


def _numbers_by_feature(example: Example, fields: Sequence[Field]) -> dict[str, list[float]]:
    """Leaves out sizes, unless a position in pixels could make them those of a box."""
    found = {field.name: list(_numbers(field, example[field.name], field.name)) for field in fields}
    names = collections.Counter(
        number.name for its in found.values() for number in its if not 0 < number.value < 1
    )
    has_position = sum(bool(_POSITION_NAME.search(name)) for name in names) > 1
    sizes = {name for name in names if _SIZE_NAME.search(name) and names[name] <= _MAX_SIDES}
    return {
        feature: [number.value for number in its if has_position or number.name not in sizes]
        for feature, its in found.items()
    }


def _numbers(field: Field, value: Any, name: str) -> Iterator[_Number]:
    if value is None:
        return
    if field.kind == "record":
        for child in field.children:
            yield from _numbers(child, value[child.name], _name_in(value, child.name))
    elif field.kind == "map":
        for key, each in value.items():
            yield from _numbers(field.element, each, _name_in(value, key))
    elif field.kind == "list":
        numbers = (number for each in value for number in _numbers(field.element, each, name))
        yield from _as_grid(numbers) if field.element.kind == "list" else numbers
    elif field.kind == "tensor":
        values = (value.astype(np.float64) if value.ndim > 1 else value).ravel().tolist()
        yield from (_Number(name, each) for each in values)
    elif field.kind in ("int", "float", "double"):
        yield _Number(name, value)
    elif field.kind == "decimal":
        yield _Number(name, float(value))
    elif field.kind == "json":
        yield from _numbers_in_json(json.loads(value), name)
    elif field.kind == "text":
        yield from _numbers_in_text(value, name)
    elif field.kind == "bytes" and value.isascii():  # This is how TFDS's strings are held.
        yield from _numbers_in_text(value.decode(), name)


def _name_in(record: Mapping[str, Any], key: object) -> str:
    """The size of a run-length mask stands for its pixels, so it gets no name."""
    return "" if record.keys() >= _RUN_LENGTH_KEYS else str(key)


def _as_grid(numbers: Iterator[_Number]) -> Iterator[_Number]:
    """A grid of 0 and 1 may be a mask, so its values must not pass for flags."""
    return (_Number(name, float(value)) for name, value in numbers)


def _numbers_in_json(value: Any, name: str) -> Iterator[_Number]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            if key != "exif":  # img2dataset copies the camera's tags, which are no labels.
                yield from _numbers_in_json(each, _name_in(value, key))
    elif isinstance(value, list):
        for each in value:
            numbers = _numbers_in_json(each, name)
            yield from _as_grid(numbers) if isinstance(each, list) else numbers
    elif isinstance(value, str):
        yield from _numbers_in_text(value, name)
    elif type(value) in (int, float):
        yield _Number(name, value)


def _numbers_in_text(text: str, name: str) -> Iterator[_Number]:
    """Yields those of a text such as "[10, 20, 30, 40]" or "x=10 y=20", and none of a caption."""
    if has_image_extension(text):
        return
    if text.lstrip().startswith("<"):
        yield from (_Number(tag, abs(float(number))) for tag, number in _XML_NUMBER.findall(text))
    for series in _SERIES.findall(_KEY.sub(" ", text)):
        yield from (_Number(name, abs(float(number))) for number in re.findall(_NUMBER, series))
