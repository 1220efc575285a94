"""What the image and video loaders do to pixels: the crop, and then the form of the output."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import numpy as np
import numpy.typing as npt

from shardwright.errors import UsageError
from shardwright.loaders.annotations import Placement
from shardwright.loaders.media import StoredBatch, Transform
from shardwright.loaders.reading import Draws
from shardwright.media.image import crops
from shardwright.media.image.crops import Crop
from shardwright.util.options import check_choice, check_int


def default_crop(
    shuffle: bool, scale: Sequence[float], ratio: Sequence[float]
) -> Literal["random", "center"]:
    """A pass in the stored order is an evaluation, unless its options describe a random crop."""
    bounds = _bounds("scale", scale, 1), _bounds("ratio", ratio, math.inf)
    return "random" if shuffle or bounds != (crops.AREA, crops.ASPECT_RATIO) else "center"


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
        is_pair = isinstance(size, Sequence) and len(size) == 2
        height, width = cast(Sequence[int], size if is_pair else (size, size))
        for side in (height, width):
            check_int("size, or each of its height and width,", side)
        check_choice("crop", crop, ("random", "center", "none"))
        if not (isinstance(center_fraction, int | float) and 0 < center_fraction <= 1):
            raise UsageError(f"center_fraction must be over 0 and at most 1: {center_fraction!r}")
        self.shape = (height, width, 3)
        self._crop, self._center_fraction = crop, center_fraction
        self._scale, self._ratio = _bounds("scale", scale, 1), _bounds("ratio", ratio, math.inf)
        if crop != "random" and (self._scale, self._ratio) != (crops.AREA, crops.ASPECT_RATIO):
            raise UsageError(f'scale and ratio are for crop="random", not crop="{crop}"')
        self._flip = crop == "random" if flip is None else bool(flip)
        self._antialias = bool(antialias)

    def settings(self) -> dict[str, Any]:
        """Returns its part of a saved state. Defaults are omitted, so that older states load."""
        height, width, _ = self.shape
        settings: dict[str, Any] = {
            "crop": self._crop,
            "size": height if height == width else [height, width],
        }
        if self._scale != crops.AREA:
            settings["scale"] = list(self._scale)
        if self._ratio != crops.ASPECT_RATIO:
            settings["ratio"] = list(self._ratio)
        if self._flip != (self._crop == "random"):
            settings["flip"] = self._flip
        return settings

    @property
    def keeps_fractions(self) -> bool:
        """Whether a fraction of the stored image is the same fraction of the output."""
        return self._crop == "none" and not self._flip

    def draw(self, batch: StoredBatch | Draws) -> list[Crop]:
        return [
            Crop(self._chooser(draws), self._flip and draws[-1] < 0.5, self._antialias)
            for draws in batch.uniform(crops.DRAWS + 1).tolist()
        ]

    def place(
        self, batch: StoredBatch | Draws, sizes: Sequence[tuple[int, int]]
    ) -> list[Placement]:
        """Returns the crops of `draw`, for images of these widths and heights."""
        height, width, _ = self.shape
        return [
            Placement(crop.choose(*size), size, (width, height), crop.flip)
            for crop, size in zip(self.draw(batch), sizes, strict=True)
        ]

    def crop_at(self, place: Placement) -> Crop:
        return Crop(place.box_in, place.flip, self._antialias)

    def _chooser(self, draws: Sequence[float]) -> Callable[[int, int], crops.Box]:
        if self._crop == "random":
            return functools.partial(crops.random_box, draws, scale=self._scale, ratio=self._ratio)
        if self._crop == "center":
            ratio = self.shape[1] / self.shape[0]
            return functools.partial(crops.center_box, fraction=self._center_fraction, ratio=ratio)
        return crops.whole_box


def _bounds(name: str, value: Sequence[float], limit: float) -> tuple[float, float]:
    at_most = f" <= {limit}" if limit < math.inf else ""
    problem = UsageError(f"{name} must be (low, high) with 0 < low <= high{at_most}; got {value!r}")
    try:
        low, high = map(float, value)
    except (TypeError, ValueError) as error:
        raise problem from error
    if not (0 < low <= high <= limit and math.isfinite(high)):
        raise problem
    return low, high


class PixelOutput:
    """Gives uint8 or, with `mean` or `std`, float32 of (pixel / 255 - mean) / std."""

    def __init__(
        self,
        transform: Transform | None,
        mean: float | Sequence[float] | None,
        std: float | Sequence[float] | None,
        channels_first: bool,
    ) -> None:
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of (pixels, rng); got {transform!r}")
        self._transform = transform
        self._channels_first = bool(channels_first)
        self._scale_and_offset = None
        if mean is not None or std is not None:
            means = _for_each_channel("mean", 0 if mean is None else mean)
            stds = _for_each_channel("std", 1 if std is None else std)
            if (stds <= 0).any():
                raise UsageError(f"std must be over 0; got {std!r}")
            self._scale_and_offset = np.array([1 / (255 * stds), -means / stds], np.float32)

    def convert(self, batch: StoredBatch, decoded: np.ndarray) -> np.ndarray:
        """`decoded` is uint8, with an example on each row and the channels last."""
        if not (self._transform or self._channels_first) and self._scale_and_offset is None:
            return decoded
        # The first example decides the shape and the dtype, which a transform may change.
        first: np.ndarray | None = None
        out = np.empty(0)
        generators = batch.generators()

        def add(number: int, pixels: np.ndarray) -> None:
            nonlocal first, out
            if self._transform:
                pixels = self._checked(self._transform(pixels, next(generators)), first)
            if first is None:
                first, out = pixels, self._new_batch(batch, pixels)
            self._store(out[number], pixels)

        batch.map(add, range(len(batch)), decoded)
        return out

    def _checked(self, result: npt.ArrayLike, first: np.ndarray | None) -> np.ndarray:
        pixels = np.asarray(result)
        normalizes = self._scale_and_offset is not None
        if pixels.dtype.kind not in "biuf" or not pixels.ndim:
            raise UsageError(f"transform must return an array, not {type(result).__name__}")
        if first is not None and (pixels.dtype, pixels.shape) != (first.dtype, first.shape):
            wanted = f"one shape and dtype, such as {first.dtype} {list(first.shape)}"
        elif normalizes and pixels.dtype != np.uint8:
            wanted = "uint8 pixels for mean and std"
        elif (normalizes or self._channels_first) and (pixels.ndim < 3 or pixels.shape[-1] != 3):
            wanted = "3 channels, last, for mean, std and channels_first"
        else:
            return pixels
        raise UsageError(f"transform must return {wanted}; got {pixels.dtype} {list(pixels.shape)}")

    def _new_batch(self, batch: StoredBatch, pixels: np.ndarray) -> np.ndarray:
        shape = (3, *pixels.shape[:-1]) if self._channels_first else pixels.shape
        dtype = pixels.dtype if self._scale_and_offset is None else np.float32
        return batch.memory.empty((len(batch), *shape), dtype)

    def _store(self, out: np.ndarray, pixels: np.ndarray) -> None:
        out[...] = np.moveaxis(pixels, -1, 0) if self._channels_first else pixels
        if self._scale_and_offset is None:
            return
        if self._channels_first:
            rows = out.reshape(3, -1)
            scale, offset = self._scale_and_offset[:, :, None]
        else:  # The terms fill a whole row, since NumPy is slow on an axis of 3.
            width = out.shape[-2]
            rows = out.reshape(-1, 3 * width)
            scale, offset = np.tile(self._scale_and_offset, width)
        rows *= scale
        rows += offset


def _for_each_channel(name: str, value: float | Sequence[float]) -> np.ndarray:
    problem = UsageError(f"{name} must be a finite number, or three of them; got {value!r}")
    try:
        numbers = np.broadcast_to(np.asarray(value, np.float64), 3)
    except (TypeError, ValueError) as error:
        raise problem from error
    if not np.isfinite(numbers).all():
        raise problem
    return numbers
