"""Divides a stored split into parts that a pipeline's workers can read independently."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardwright.errors import DatasetError
from shardwright.readers.opening import open_view
from shardwright.readers.view import DatasetView
from shardwright.schema.field import Example, Field

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_PART_SIZE = 128 << 20
_BATCH_SIZE = 4 << 20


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
        return iter(self._view_of(part))

    def read_batches(self, part: Part) -> Iterator["pa.RecordBatch"]:
        """Yields the typed batches that `schema.typed_batches` defines."""
        from shardwright.schema import typed_batches  # Late: only a batch needs pyarrow.

        stored, target = self._view_of(part).read_stored(), typed_batches.schema(self.fields)
        return typed_batches.grouped(stored, self.fields, target, _BATCH_SIZE)

    @property
    def fields(self) -> tuple[Field, ...]:
        return self._view.fields

    def _view_of(self, part: Part) -> DatasetView:
        if part.fingerprint != self._fingerprint:
            raise DatasetError(f"{self._view.path} was replaced while the pipeline was reading it")
        return self._view[part.start : part.stop]

    @functools.cached_property
    def _view(self) -> DatasetView:
        path, split, decode, features = self._arguments
        return open_view(path, split, decode=decode, features=features)

    @functools.cached_property
    def _fingerprint(self) -> str:
        return self._view.fingerprint()
