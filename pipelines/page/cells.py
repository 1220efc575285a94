"""One stored value as the page shows it: a few words, and any pictures and sounds in it."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from shardwright.errors import BadInputError
from shardwright.schema.decoding import make_decoder
from shardwright.schema.field import MEDIA, Field, walk

from . import media

_MAX_ELEMENTS, _MAX_LETTERS = 6, 240


@dataclasses.dataclass
class Cell:
    text: str | None  # None for a null.
    pictures: list[media.Picture] = dataclasses.field(default_factory=list)
    sounds: list[media.Sound] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)


def cell(field: Field, value: Any, side: int, most_media: int) -> Cell:
    """Of more images or sounds than `most_media`, it has some from the first to the last."""
    if value is None:
        return Cell(None)
    made = Cell(abridged(words(field, value)))
    found = list(_media_in(field, value, field.name))
    count = min(most_media, len(found))
    for number in range(count):
        where, kind, data = found[number * (len(found) - 1) // max(count - 1, 1)]
        try:
            if kind == "image":
                made.pictures.append(media.thumbnail(data, side))
            else:
                made.sounds.append(media.excerpt(data))
        except BadInputError as error:
            made.problems.append(f"{where} does not decode: {error}")
    return made


def words(field: Field, value: Any) -> str:
    if value is None:
        return "null"
    if field.kind == "list" and field.element.kind == "image":
        return f"{len(value):,} frames"
    if field.kind == "list":
        return f"[{_some((words(field.element, each) for each in value), len(value))}]"
    if field.kind == "map":
        pairs = (f"{key}: {words(field.element, each)}" for key, each in value.items())
        return f"{{{_some(pairs, len(value))}}}"
    if field.kind == "record":
        pairs = (f"{part.name}: {words(part, value[part.name])}" for part in field.children)
        return f"{{{_some(pairs, len(field.children))}}}"
    if field.kind == "tensor":
        return f"{value.dtype}{list(value.shape)}: {_some(map(str, value.flat), value.size)}"
    if field.held_as == "bytes":
        return f"{len(value):,} bytes"
    if field.kind == "label" and 0 <= value < len(field.class_names):
        return field.class_names[value]
    if field.kind == "label" and value < 0:
        return "(no label)"
    if field.kind == "float":
        return f"{value:.7g}"
    present = None if field.held_as == "text" else make_decoder([field], decode=False)
    return str(present({field.name: value})[field.name] if present else value)


def abridged(text: str) -> str:
    return text if len(text) <= _MAX_LETTERS else text[: _MAX_LETTERS - 1] + "…"


def _some(parts: Iterable[str], count: int) -> str:
    rest = [f"… {count - _MAX_ELEMENTS:,} more"] if count > _MAX_ELEMENTS else []
    return ", ".join([*itertools.islice(parts, _MAX_ELEMENTS), *rest])


def _media_in(field: Field, value: Any, where: str) -> Iterator[tuple[str, str, bytes]]:
    if value is None or not any(part.kind in MEDIA for part in walk([field])):
        return
    if field.kind in MEDIA:
        yield where, field.kind, value
    elif field.kind == "record":
        for part in field.children:
            yield from _media_in(part, value[part.name], f"{where}/{part.name}")
    else:
        for key, each in value.items() if field.kind == "map" else enumerate(value):
            yield from _media_in(field.element, each, f"{where}[{key}]")
