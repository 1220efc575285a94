"""Picks the examples that the page shows, reads them, and abridges their values."""

import dataclasses
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardwright.errors import BadInputError, DatasetError
from shardwright.readers.view import DatasetView
from shardwright.schema.decoding import make_decoder
from shardwright.schema.field import MEDIA, Field, walk

from ..datasets import main_media
from ..formatting import format_count
from ..statistics import identifier_feature
from . import media

_MAX_SPLITS, _MAX_ROWS, _MAX_COLUMNS = 6, 12, 40
_MAX_ELEMENTS, _MAX_CHARACTERS = 6, 240
_SAMPLE_COUNTS = {"image": 24, "video": 6, "audio": 12, "table": _MAX_ROWS}
_LARGE, _SMALL = 224, 112  # The sides of thumbnails, in pixels.
_FRAMES = 6
_COLUMNS_OF_A_DUPLICATE = 6


@dataclasses.dataclass
class Cell:
    """One stored value as the page shows it: a short text, and previews of any media."""

    text: str | None  # None for a null.
    pictures: list[media.Picture] = dataclasses.field(default_factory=list)
    sounds: list[media.Sound] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Sample:
    split: str
    position: int
    name: str | None = None
    label: str | None = None
    main: Cell | None = None  # Its image, sound or video.
    cells: list[Cell] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)


class Sampler:
    """The same dataset always gives the same samples."""

    def __init__(self, splits: Mapping[str, DatasetView]) -> None:
        self._splits = splits
        first = next(iter(splits.values()))
        self.media, fields = main_media(first), first.fields
        mains = [] if self.media.kind == "table" else [self.media.feature]
        self._main = next((field for field in fields if field.name in mains), None)
        self._identifier = identifier_feature(fields)
        self._label = next((field for field in fields if field.kind == "label"), None)
        others = [field for field in fields if field is not self._main]
        self.columns = others[:_MAX_COLUMNS]
        self.more_columns = len(others) - len(self.columns)

    def samples(self) -> list[Sample]:
        """Only the first few samples of each split have `cells`."""
        names = sorted(self._splits, key=lambda name: -len(self._splits[name]))[:_MAX_SPLITS]
        return [sample for name in names for sample in self._of_split(name, len(names))]

    def duplicate(self, group: Sequence[Mapping[str, Any]]) -> Sample:
        """Reads only the first example of a group, since all are equal."""
        columns = () if self._main else self.columns[:_COLUMNS_OF_A_DUPLICATE]
        return self._read(group[0]["split"], group[0]["position"], columns, _SMALL, 1)

    def _of_split(self, split: str, split_count: int) -> Iterator[Sample]:
        size = len(self._splits[split])
        count = min(size, _SAMPLE_COUNTS[self.media.kind] // split_count)
        for number, position in enumerate(sorted(random.Random(0).sample(range(size), count))):
            columns = self.columns if number < _MAX_ROWS // split_count else ()
            yield self._read(split, position, columns, _LARGE, _FRAMES)

    def _read(
        self, split: str, position: int, columns: Sequence[Field], side: int, frames: int
    ) -> Sample:
        sample = Sample(split, position)
        try:
            example = self._splits[split].read(position)
        except DatasetError as error:
            sample.problems.append(str(error))
            return sample
        if self._identifier and example[self._identifier] is not None:
            sample.name = _abridged(str(example[self._identifier]))
        if self._label:
            sample.label = _abridged(_as_text(self._label, example[self._label.name]))
        if self._main:
            sample.main = _make_cell(self._main, example[self._main.name], side, frames)
        sample.cells = [_make_cell(field, example[field.name], _SMALL, 2) for field in columns]
        shown = filter(None, [sample.main, *sample.cells])
        sample.problems = [problem for each in shown for problem in each.problems]
        return sample


def _make_cell(field: Field, value: Any, side: int, max_media: int) -> Cell:
    """A value with more than `max_media` images or sounds shows evenly spaced ones."""
    if value is None:
        return Cell(None)
    cell = Cell(_abridged(_as_text(field, value)))
    found = list(_media_in(field, value, field.name))
    for number in media.evenly_spaced(max_media, len(found)):
        where, kind, data = found[number]
        try:
            if kind == "image":
                cell.pictures.append(media.thumbnail(data, side))
            elif kind == "video":
                cell.pictures += media.filmstrip(data, side, max_media if len(found) == 1 else 1)
            else:
                cell.sounds.append(media.excerpt(data))
        except BadInputError as error:
            cell.problems.append(f"{where} does not decode: {error}")
    return cell


def _as_text(field: Field, value: Any) -> str:
    if value is None:
        return "null"
    if field.kind == "list" and field.element.kind == "image":
        return format_count(len(value), "frame")
    if field.kind == "list":
        return f"[{_first_few((_as_text(field.element, each) for each in value), len(value))}]"
    if field.kind == "map":
        pairs = (f"{key}: {_as_text(field.element, each)}" for key, each in value.items())
        return f"{{{_first_few(pairs, len(value))}}}"
    if field.kind == "record":
        pairs = (f"{part.name}: {_as_text(part, value[part.name])}" for part in field.children)
        return f"{{{_first_few(pairs, len(field.children))}}}"
    if field.kind == "tensor":
        return f"{value.dtype}{list(value.shape)}: {_first_few(map(str, value.flat), value.size)}"
    if field.held_as == "bytes":
        return format_count(len(value), "byte")
    if field.kind == "label" and 0 <= value < len(field.class_names):
        return field.class_names[value]
    if field.kind == "label" and value < 0:
        return "(no label)"
    if field.kind == "float":
        return f"{value:.7g}"
    decoder = None if field.held_as == "text" else make_decoder([field], decode=False)
    return str(decoder({field.name: value})[field.name] if decoder else value)


def _abridged(text: str) -> str:
    return text if len(text) <= _MAX_CHARACTERS else text[: _MAX_CHARACTERS - 1] + "…"


def _first_few(parts: Iterable[str], count: int) -> str:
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
