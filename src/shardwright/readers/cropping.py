"""The crop options that the image and video loaders share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwright.errors import UsageError
from shardwright.media.image import crops
from shardwright.media.image.crops import Crop
from shardwright.util.options import check_choice, check_int


class Cropping:
    """Validates the options, which `ImageLoader` describes, and draws each example's crop."""

    def __init__(
        self,
        size: int | Sequence[int],
        crop: str,
        scale: Sequence[float],
        ratio: Sequence[float],
        flip: bool | None,
        center_fraction: float,
        antialias: bool,
    ) -> None:
        sides = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
        for side in sides:
            check_int("size, or each of its height and width,", side)
        check_choice("crop", crop, ("random", "center", "none"))
        if not (isinstance(center_fraction, int | float) and 0 < center_fraction <= 1):
            raise UsageError(f"center_fraction must be over 0 and at most 1: {center_fraction!r}")
        self.shape: tuple[Any, ...] = (*sides, 3)
        self._crop, self._center_fraction = crop, center_fraction
        self._scale, self._ratio = _bounds("scale", scale, 1), _bounds("ratio", ratio, math.inf)
        if crop != "random" and (self._scale, self._ratio) != (crops.AREA, crops.ASPECT_RATIO):
            raise UsageError(f'scale and ratio are for crop="random", not crop="{crop}"')
        self._flip = crop == "random" if flip is None else bool(flip)
        self._antialias = bool(antialias)

    def settings(self) -> dict[str, Any]:
        """Returns its part of a saved state. Defaults are omitted, so that older states load."""
        height, width, _ = self.shape
        return {
            "crop": self._crop,
            "size": height if height == width else [height, width],
            **({"scale": list(self._scale)} if self._scale != crops.AREA else {}),
            **({"ratio": list(self._ratio)} if self._ratio != crops.ASPECT_RATIO else {}),
            **({"flip": self._flip} if self._flip != (self._crop == "random") else {}),
        }

    def draw(self, random: np.random.Generator, count: int) -> list[Crop]:
        return [
            Crop(self._chooser(draws), self._flip and draws[-1] < 0.5, self._antialias)
            for draws in random.random((count, crops.DRAWS + 1)).tolist()
        ]

    def _chooser(self, draws: Sequence[float]) -> Callable[[int, int], crops.Box]:
        if self._crop == "random":
            return functools.partial(crops.random_box, draws, scale=self._scale, ratio=self._ratio)
        if self._crop == "center":
            ratio = self.shape[1] / self.shape[0]
            return functools.partial(crops.center_box, fraction=self._center_fraction, ratio=ratio)
        return crops.whole_box


def _bounds(name: str, value: Any, limit: float) -> tuple[float, float]:
    at_most = f" <= {limit}" if limit < math.inf else ""
    problem = UsageError(f"{name} must be (low, high) with 0 < low <= high{at_most}; got {value!r}")
    try:
        low, high = map(float, value)
    except (TypeError, ValueError) as error:
        raise problem from error
    if not (0 < low <= high <= limit and math.isfinite(high)):
        raise problem
    return low, high
