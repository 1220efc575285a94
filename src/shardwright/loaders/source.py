"""What a loader reads: one dataset or a mixture of several, as the parts of a single view."""

import dataclasses
import fractions
import itertools
import math
import numbers
from collections.abc import Sequence

import numpy as np

from shardwright.errors import UsageError
from shardwright.readers.opening import JoinedSelection
from shardwright.readers.view import DatasetView, OpenDataset, view_of
from shardwright.storage import checksums
from shardwright.util.options import check_int


@dataclasses.dataclass(frozen=True)
class Part:
    """One dataset of a source."""

    view: DatasetView
    indexes: range  # Where its examples are in the source's view.


@dataclasses.dataclass(frozen=True)
class DataSource:
    """Loaders read `view`, and only the order of an epoch looks at the parts."""

    view: DatasetView
    parts: tuple[Part, ...]
    weights: tuple[float, ...] | None = None  # By default they are the parts' lengths.
    size: int | None = None  # By default it is the sum of the lengths.

    def shares(self, lengths: Sequence[int]) -> list[int]:
        """Returns how much of each part an epoch has. The largest remainders are rounded up."""
        size = sum(lengths) if self.size is None else self.size
        weights = [fractions.Fraction(weight) for weight in self.weights or lengths]
        exact = [size * weight / (sum(weights) or 1) for weight in weights]
        shares = [math.floor(each) for each in exact]
        by_remainder = sorted(range(len(exact)), key=lambda n: shares[n] - exact[n])
        for number in by_remainder[: size - sum(shares)]:
            shares[number] += 1
        for part, length, share in zip(self.parts, lengths, shares, strict=True):
            if share and not length:
                raise UsageError(f"The part of the mixture from {part.view.path} is empty")
        return shares

    def locate(self, indexes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the part of each index of the view, and its index in that part's own dataset."""
        parts, own = np.zeros_like(indexes), np.zeros_like(indexes)
        for number, part in enumerate(self.parts):
            index, between = np.divmod(indexes - part.indexes.start, part.indexes.step)
            inside = (between == 0) & (index >= 0) & (index < len(part.indexes))
            parts[inside], own[inside] = number, index[inside]
        return parts, own

    def fingerprint(self) -> str:
        """Identifies the same examples in the same shares, wherever they are stored."""
        prints = [part.view.fingerprint() for part in self.parts]
        if len(prints) == 1 and self.size is None:
            return prints[0]
        return checksums.digest([prints, self.weights, self.size])[:16]


class OpenMixture:
    """The base class of the public `Mixture`, through which the loaders reach its source."""

    def __init__(self, source: DataSource) -> None:
        self._source = source


Readable = OpenDataset | OpenMixture


def source_of(dataset: Readable) -> DataSource:
    """Returns the source of a dataset or a mixture that a user has passed in."""
    if isinstance(dataset, OpenMixture):
        return dataset._source  # noqa: SLF001
    view = view_of(dataset)
    return DataSource(view, (Part(view, range(len(view))),))


def mixed(
    datasets: Sequence[OpenDataset], weights: Sequence[float] | None, size: int | None
) -> DataSource:
    """Does the work of `shardwright.mix`, which describes the arguments."""
    if not isinstance(datasets, Sequence) or isinstance(datasets, str) or not datasets:
        raise UsageError(f"mix takes a list of datasets; got {datasets!r}")
    views = [view_of(dataset) for dataset in datasets]
    if len({view.decodes_media for view in views}) > 1:
        raise UsageError("Open all the datasets of a mixture with the same `decode`")
    if size is not None:
        check_int("size", size)
    joined = JoinedSelection([view.selection for view in views])
    firsts = itertools.accumulate((len(view.selection) for view in views), initial=0)
    parts = []
    for view, first in zip(views, firsts, strict=False):
        own = view.positions
        parts.append(Part(view, range(first + own.start, first + own.stop, own.step)))
    whole = DatasetView(joined, range(len(joined)), views[0].decodes_media)
    source = DataSource(whole, tuple(parts), _checked_weights(weights, len(views)), size)
    source.shares([len(view) for view in views])  # This raises if a part is empty.
    return source


def _checked_weights(weights: Sequence[float] | None, count: int) -> tuple[float, ...] | None:
    if weights is None:
        return None
    given = list(weights) if isinstance(weights, Sequence | np.ndarray) else []
    are_valid = all(isinstance(each, numbers.Real) and 0 <= each < math.inf for each in given)
    if len(given) != count or not are_valid or not any(given):
        raise UsageError(
            f"weights must have a number for each of the {count} datasets, none negative and "
            f"not all 0; got {weights!r}"
        )
    return tuple(map(float, given))
