"""Puts the statistics of RLDS episodes into the form that `inspect` and its page show."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardwright.formats.tfrecord.steps import steps_field
from shardwright.readers import step_statistics
from shardwright.readers.opening import ResolvedPath

COLUMNS = ("mean", "std", "min", "max", "p1", "p99")


def describe(dataset: ResolvedPath) -> dict[str, dict[str, Any]] | None:
    """Returns the statistics of each split that has episodes, as JSON can hold them."""
    if not steps_field(dataset.manifest.fields):
        return None
    described = {}
    for split in dataset.manifest.splits:
        with contextlib.closing(dataset.view(split)) as view:
            found = step_statistics.of_view(view)
        if found.episodes:
            described[split] = {
                "episodes": found.episodes,
                "steps": found.steps,
                "lengths": {
                    "min": int(found.lengths.min()),
                    "median": float(np.median(found.lengths)),
                    "mean": float(found.lengths.mean()),
                    "max": int(found.lengths.max()),
                },
                "features": {
                    name: {key: _plain(values) for key, values in vars(dimensions).items()}
                    for name, dimensions in found.features.items()
                },
            }
    return described


def rows(features: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, ...]]:
    """Yields each dimension's name, its `COLUMNS`, and how many of its values are not finite."""
    for name, described in features.items():
        not_finite = np.array(described["not_finite"])
        columns = [np.array(described[column], float) for column in COLUMNS]
        for place in np.ndindex(not_finite.shape):
            numbers = (f"{column[place]:.4g}" for column in columns)
            yield f"{name}{list(place) or ''}", *numbers, f"{not_finite[place]:,}"


def _plain(values: np.ndarray) -> Any:
    """JSON has no NaN."""
    if values.ndim:
        return [_plain(np.asarray(each)) for each in values]
    return values.item() if math.isfinite(values) else None
