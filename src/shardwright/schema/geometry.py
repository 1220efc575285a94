"""Finds the values of an example that could be coordinates, by their form and never by a name."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardwright.media.image.kinds import has_image_extension
from shardwright.schema.field import Example, Field

_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_GAP = r"[\s,;|x+()\[\]{}]"
_KEY = re.compile(r"""["']?\b[a-z_]\w{0,40}["']? ?[=:]""", re.IGNORECASE)
# Prose rarely has four numbers in a row. Fewer count only if the text has nothing else.
_SERIES = re.compile(
    rf"(?<![\d.]){_NUMBER}(?:{_GAP}+{_NUMBER}){{3,}}"
    rf"|\A{_GAP}*{_NUMBER}(?:{_GAP}+{_NUMBER})+{_GAP}*\Z"
    r"|\A\d+(?:[-_:/]\d+){3}\Z"
)


def possible_coordinates(
    example: Example, fields: Sequence[Field], sides: Collection[int]
) -> list[str]:
    """Returns the features whose numbers could together be a place in an image.

    A place takes at least two numbers, and integers that are all 0 or 1 are flags.

    Args:
      example: an example in its stored form.
      fields: the features to look at.
      sides: the image's width and height. A feature that only repeats them is no place.
    """
    found = _numbers_by_feature(example, fields)
    found = {name: its for name, its in found.items() if not all(n in sides for n in its)}
    numbers = [number for its in found.values() for number in its]
    are_flags = all(isinstance(number, int) and number in (0, 1) for number in numbers)
    return [] if len(numbers) < 2 or are_flags else list(found)


def possible_pixels(example: Example, fields: Sequence[Field], sides: Collection[int]) -> list[str]:
    """Returns the features whose numbers could be a place in pixels, and not in fractions."""
    longest = max(sides)
    counts = {
        name: sum(1 < number < longest and number not in sides for number in its)
        for name, its in _numbers_by_feature(example, fields).items()
    }
    return [name for name, count in counts.items() if count] if sum(counts.values()) > 1 else []


def _numbers_by_feature(example: Example, fields: Sequence[Field]) -> dict[str, list[float]]:
    return {field.name: list(_numbers(field, example[field.name])) for field in fields}


def _numbers(field: Field, value: Any) -> Iterator[float]:
    if value is None:
        return
    if field.kind == "record":
        for child in field.children:
            yield from _numbers(child, value[child.name])
    elif field.kind == "map":
        for each in value.values():
            yield from _numbers(field.element, each)
    elif field.kind == "list":
        numbers = (number for each in value for number in _numbers(field.element, each))
        # A grid of 0 and 1 may be a mask, so its values must not pass for flags.
        yield from map(float, numbers) if field.element.kind == "list" else numbers
    elif field.kind == "tensor":
        yield from (value.astype(np.float64) if value.ndim > 1 else value).ravel().tolist()
    elif field.kind in ("int", "float", "double"):
        yield value
    elif field.kind == "decimal":
        yield float(value)
    elif field.kind == "json":
        yield from _numbers_in_json(json.loads(value))
    elif field.kind == "text":
        yield from _numbers_in_text(value)
    elif field.kind == "bytes" and value.isascii():  # This is how TFDS's strings are held.
        yield from _numbers_in_text(value.decode())


def _numbers_in_json(value: Any) -> Iterator[float]:
    if isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            is_row = isinstance(value, list) and isinstance(each, list)
            yield from map(float, _numbers_in_json(each)) if is_row else _numbers_in_json(each)
    elif isinstance(value, str):
        yield from _numbers_in_text(value)
    elif type(value) in (int, float):
        yield value


def _numbers_in_text(text: str) -> Iterator[float]:
    """Yields those of a text such as "[10, 20, 30, 40]" or "x=10 y=20", and none of a caption."""
    if has_image_extension(text):
        return
    for series in _SERIES.findall(_KEY.sub(" ", text)):
        yield from (abs(float(number)) for number in re.findall(_NUMBER, series))
