"""Applies the user's transform, dtype and layout to a batch of decoded images or clips."""

from typing import Any

import numpy as np

from shardwright.errors import UsageError
from shardwright.readers.media_loader import StoredBatch, Transform


class PixelOutput:
    """Gives uint8 or, with `mean` or `std`, float32 of (pixel / 255 - mean) / std."""

    def __init__(
        self, transform: Transform | None, mean: Any, std: Any, channels_first: bool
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
        first: Any = None
        out: Any = None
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

    def _checked(self, result: Any, first: np.ndarray | None) -> np.ndarray:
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
            rows, terms = out.reshape(3, -1), self._scale_and_offset[:, :, None]
        else:  # The terms fill a whole row, since NumPy is slow on an axis of 3.
            width = out.shape[-2]
            rows, terms = out.reshape(-1, 3 * width), np.tile(self._scale_and_offset, width)
        rows *= terms[0]
        rows += terms[1]


def _for_each_channel(name: str, value: Any) -> np.ndarray:
    problem = UsageError(f"{name} must be a finite number, or three of them; got {value!r}")
    try:
        numbers = np.broadcast_to(np.asarray(value, np.float64), 3)
    except (TypeError, ValueError) as error:
        raise problem from error
    if not np.isfinite(numbers).all():
        raise problem
    return numbers
