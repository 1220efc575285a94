"""Divides a stored split into parts that a pipeline's workers can read independently."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardwright.errors import DatasetError
from shardwright.readers.opening import open_view
from shardwright.readers.view import DatasetView
from shardwright.schema.field import Example

_MAX_PART_SIZE = 128 << 20


class Part(NamedTuple):
    """A range of the examples of a split."""

    fingerprint: str  # The split's, so that a worker notices if the dataset is replaced.
    start: int
    stop: int


class PartReader:
    """Takes the arguments of `shardwright.open`. Each worker's copy opens the dataset once."""

    def __init__(
        self, path: str, split: str | None, decode: bool, features: Sequence[str] | None
    ) -> None:
        self._arguments = path, split, decode, features

    def __reduce__(self) -> tuple[Any, ...]:
        return PartReader, self._arguments

    def list(self) -> Iterator[Part]:
        """Yields a part for each shard, and several for a large one."""
        position = 0
        for shard, start, stop in self._view.spans() or ():
            step = max(1, shard.examples * _MAX_PART_SIZE // max(1, shard.size))
            end = position + stop - start
            for first in range(position, end, step):
                yield Part(self._fingerprint, first, min(first + step, end))
            position = end

    def read(self, part: Part) -> Iterator[Example]:
        if part.fingerprint != self._fingerprint:
            raise DatasetError(f"{self._view.path} was replaced while the pipeline was reading it")
        return iter(self._view[part.start : part.stop])

    @functools.cached_property
    def _view(self) -> DatasetView:
        path, split, decode, features = self._arguments
        return open_view(path, split, decode=decode, features=features)

    @functools.cached_property
    def _fingerprint(self) -> str:
        return self._view.fingerprint()
