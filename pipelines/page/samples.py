"""Picks the examples that the page shows, and reads them."""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardwright.errors import DatasetError
from shardwright.readers.dataset import Dataset, view_of
from shardwright.readers.rates import media_of
from shardwright.schema.field import Field

from ..inspection import Inspection, naming_feature
from .cells import Cell, abridged, cell, words

_MAX_SPLITS, _MAX_ROWS, _MAX_COLUMNS = 6, 12, 40
_COUNTS = {"image": 24, "video": 6, "audio": 12, "table": _MAX_ROWS}
_LARGE, _SMALL = 224, 112
_FRAMES = 6
_COLUMNS_OF_A_DUPLICATE = 6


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

    def __init__(self, inspection: Inspection, splits: Mapping[str, Dataset]) -> None:
        self._splits = splits
        self.media = media_of(next(iter(splits.values())))
        fields = inspection.manifest.fields
        mains = [] if self.media.kind == "table" else [self.media.feature]
        self._main = next((field for field in fields if field.name in mains), None)
        self._naming = naming_feature(fields)
        self._label = next((field for field in fields if field.kind == "label"), None)
        others = [field for field in fields if field is not self._main]
        self.columns = others[:_MAX_COLUMNS]
        self.more_columns = len(others) - len(self.columns)

    def samples(self) -> list[Sample]:
        """Only the first few of each split have their `cells`."""
        names = sorted(self._splits, key=lambda name: -len(self._splits[name]))[:_MAX_SPLITS]
        return [sample for name in names for sample in self._of_split(name, len(names))]

    def duplicate(self, group: Sequence[Mapping[str, Any]]) -> Sample:
        """One stands for all, since they are equal."""
        columns = () if self._main else self.columns[:_COLUMNS_OF_A_DUPLICATE]
        return self._read(group[0]["split"], group[0]["position"], columns, _SMALL, 1)

    def _of_split(self, split: str, among: int) -> Iterator[Sample]:
        size = len(self._splits[split])
        count = min(size, _COUNTS[self.media.kind] // among)
        for number, position in enumerate(sorted(random.Random(0).sample(range(size), count))):
            columns = self.columns if number < _MAX_ROWS // among else ()
            yield self._read(split, position, columns, _LARGE, _FRAMES)

    def _read(
        self, split: str, position: int, columns: Sequence[Field], side: int, frames: int
    ) -> Sample:
        sample = Sample(split, position)
        try:
            example = view_of(self._splits[split]).read(position)
        except DatasetError as error:
            sample.problems.append(str(error))
            return sample
        if self._naming and example[self._naming] is not None:
            sample.name = abridged(str(example[self._naming]))
        if self._label:
            sample.label = abridged(words(self._label, example[self._label.name]))
        if self._main:
            sample.main = cell(self._main, example[self._main.name], side, frames)
        sample.cells = [cell(field, example[field.name], _SMALL, 2) for field in columns]
        shown = filter(None, [sample.main, *sample.cells])
        sample.problems = [problem for each in shown for problem in each.problems]
        return sample
