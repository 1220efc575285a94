"""Exact statistics of the numbers in the steps of RLDS episodes, such as actions and states.

A percentile needs every value, so the values wait in a temporary file, and one dimension at a time
is in memory.
"""

import contextlib
import dataclasses
import itertools
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from shardwright import storage
from shardwright.errors import UsageError
from shardwright.formats.manifest import ExternalShard
from shardwright.formats.tfrecord.steps import STEPS, steps_field
from shardwright.readers.opening import JoinedSelection
from shardwright.readers.view import DatasetView, Selection
from shardwright.schema.field import Example, Field, paths, selected
from shardwright.storage import checksums
from shardwright.storage.cache import Cache

# A larger feature is an embedding or a depth map, and not an action or a state.
MAX_DIMENSIONS = 256
_RLDS_FLAGS = ("is_first", "is_last", "is_terminal")
_NUMBERS = ("int", "float", "bool", "tensor")
_BLOCK_VALUES = 1 << 19
_CACHE_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Dimensions:
    """The statistics of one feature. Each is a float64 array with the shape of a step's value.

    They cover the finite values, and are NaN for a dimension that has none.

    Attributes:
      std: the standard deviation of the population, as `np.std` gives it.
      p1: the 1st percentile, as `np.percentile` gives it.
      not_finite: how many values are NaN, infinite or null. It holds integers.
    """

    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    p1: np.ndarray
    p99: np.ndarray
    not_finite: np.ndarray


@dataclasses.dataclass(frozen=True)
class StepStatistics:
    """What `Dataset.step_statistics` returns.

    Attributes:
      lengths: the number of steps in each episode.
      features: the statistics of each feature, by its path inside `steps`.
    """

    lengths: np.ndarray
    features: dict[str, Dimensions]

    @property
    def episodes(self) -> int:
        return len(self.lengths)

    @property
    def steps(self) -> int:
        return int(self.lengths.sum())


class _Leaf(NamedTuple):
    """A feature of the steps that has the same number of values in each."""

    path: tuple[str, ...]
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return "/".join(self.path)


def of_view(view: DatasetView, names: Sequence[str] | None = None) -> StepStatistics:
    """Reads the episodes, unless the cache has their statistics."""
    steps = steps_field(view.fields)
    if not steps:
        raise UsageError(f"{view.path} has no RLDS episodes: no feature `steps` is being read")
    leaves = _chosen(list(_leaves(steps.element, ())), names)
    cache = view.selection.cache or Cache(storage.cache_folder(), None)
    described = [_CACHE_VERSION, _identity(view), steps.to_dict(), leaves]
    key = f"step statistics {checksums.digest(described)}"
    stored = cache.get(key)
    if stored is None:
        # With no numbers to read, any one feature gives the lengths.
        wanted = [leaf.name for leaf in leaves] or list(paths(steps.element.children))[-1:]
        with contextlib.closing(_narrowed(view, wanted)) as narrow:
            stored = json.dumps(_compute(narrow, leaves)).encode()
        cache.put(key, stored)
    found = json.loads(stored)
    features = {
        leaf.name: Dimensions(
            **{name: np.reshape(values, leaf.shape) for name, values in its.items()}
        )
        for leaf, its in zip(leaves, found["features"], strict=True)
    }
    return StepStatistics(np.array(found["lengths"], np.int64), features)


def _identity(view: DatasetView) -> object:
    """A file that we did not write has no checksum, so it goes by its place and its version."""
    selection = view.selection
    external = [
        (selection.owner(shard).folder, shard.where.path, shard.where.version)
        for shard, _, _ in selection.spans(0, len(selection))
        if isinstance(shard, ExternalShard)
    ]
    return view.fingerprint(), external


def _narrowed(view: DatasetView, names: Sequence[str]) -> DatasetView:
    """Returns the same episodes, with only these features of their steps."""
    whole, wanted = view.selection, [f"{STEPS}/{name}" for name in names]
    by_owner = itertools.groupby(whole.spans(0, len(whole)), lambda span: whole.owner(span.shard))
    parts = [
        Selection(
            owner.folder, owner.manifest, list(spans), selected(owner.fields, wanted), owner.cache
        )
        for owner, spans in by_owner
    ]
    return DatasetView(JoinedSelection(parts) if parts else whole, view.positions, False)


def _leaves(field: Field, path: tuple[str, ...]) -> Iterator[_Leaf]:
    if field.kind == "record":
        for child in field.children:
            yield from _leaves(child, (*path, child.name))
    elif field.kind in _NUMBERS and np.dtype(field.numpy_dtype).kind in "biuf":
        shape = tuple(size or 0 for size in field.shape or ())
        if math.prod(shape):
            yield _Leaf(path, shape)


def _chosen(leaves: list[_Leaf], names: Sequence[str] | None) -> list[_Leaf]:
    if names is None:
        small = (leaf for leaf in leaves if math.prod(leaf.shape) <= MAX_DIMENSIONS)
        return [leaf for leaf in small if leaf.name not in _RLDS_FLAGS]
    chosen = {}
    for name in [names] if isinstance(names, str) else names:
        found = {leaf.name: leaf for leaf in leaves if f"{leaf.name}/".startswith(f"{name}/")}
        if not found:
            known = ", ".join(leaf.name for leaf in leaves) or "none"
            raise UsageError(
                f"The steps have no numbers of a fixed shape in {name!r}; they have {known}"
            )
        chosen.update(found)
    return list(chosen.values())


def _compute(view: DatasetView, leaves: Sequence[_Leaf]) -> dict[str, Any]:
    with tempfile.TemporaryFile() as file:
        columns, lengths = [_Values(leaf, file) for leaf in leaves], []
        for episode in view.read_all():
            steps = episode[STEPS] or []
            lengths.append(len(steps))
            for column in columns:
                column.add(steps)
        return {"lengths": lengths, "features": [column.describe() for column in columns]}


class _Block(NamedTuple):
    """Some steps in the file. It has their values for each dimension in turn."""

    offset: int
    steps: int


class _Values:
    """All the values of one feature."""

    def __init__(self, leaf: _Leaf, file: IO[bytes]) -> None:
        self._leaf, self._file = leaf, file
        self._width = math.prod(leaf.shape)
        self._null = np.full(leaf.shape, np.nan)
        self._pending: list[Any] = []
        self._blocks: list[_Block] = []

    def add(self, steps: Sequence[Example]) -> None:
        values: Sequence[Any] = steps
        for name in self._leaf.path:
            values = [None if value is None else value[name] for value in values]
        self._pending += [self._null if value is None else value for value in values]
        if len(self._pending) * max(16, self._width) >= _BLOCK_VALUES:
            self._write_block()

    def describe(self) -> dict[str, list[float]]:
        self._write_block()
        described = [_describe(self._dimension(number)) for number in range(self._width)]
        return {name: [each[name] for each in described] for name in described[0]}

    def _write_block(self) -> None:
        values = np.array(self._pending, np.float64).reshape(-1, self._width)
        self._blocks.append(_Block(self._file.seek(0, 2), len(values)))
        self._file.write(values.T.tobytes())
        self._pending = []

    def _dimension(self, number: int) -> np.ndarray:
        values, done = np.empty(sum(block.steps for block in self._blocks)), 0
        for block in self._blocks:
            size = block.steps * values.itemsize
            self._file.seek(block.offset + number * size)
            values[done : done + block.steps] = np.frombuffer(self._file.read(size))
            done += block.steps
        return values


def _describe(values: np.ndarray) -> dict[str, float]:
    finite = values[np.isfinite(values)]
    not_finite = len(values) - len(finite)
    if not len(finite):
        finite = np.array([np.nan])
    p1, p99 = np.percentile(finite, [1, 99])
    return {
        "mean": finite.mean(),
        "std": finite.std(),
        "min": finite.min(),
        "max": finite.max(),
        "p1": p1,
        "p99": p99,
        "not_finite": not_finite,
    }
