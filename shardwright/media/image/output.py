"""Allocates a batch of decoded images, and gives it the requested dtype and layout."""

import collections
import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardwright.errors import UsageError


class BatchMemory:
    """Reuses the memory of unreferenced batches, so that the kernel need not zero new pages."""

    def __init__(self) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=4)

    def take(self, size: int) -> np.ndarray:
        try:
            memory = self._free.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        if memory.size != size:
            memory = np.empty(size, np.uint8)
        # The memoryview makes every view of `lent` keep `lent` alive, and not only `memory`.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, self._free.append, memory)
        return lent


class ImageOutput:
    """Gives uint8 or, with `mean` or `std`, float32 of (pixel / 255 - mean) / std."""

    def __init__(self, size: int, mean: Any, std: Any, channels_first: bool) -> None:
        self.size = size
        self._channels_first = bool(channels_first)
        self._scale_and_offset = None
        if mean is not None or std is not None:
            means = _for_each_channel("mean", 0 if mean is None else mean)
            stds = _for_each_channel("std", 1 if std is None else std)
            if (stds <= 0).any():
                raise UsageError(f"std must be over 0; got {std!r}")
            terms = np.array([1 / (255 * stds), -means / stds], np.float32)
            # For channels last the terms fill a whole row, since NumPy is slow on an axis of 3.
            self._scale_and_offset = (
                terms[:, :, None, None] if channels_first else np.tile(terms[:, None], (size, 1))
            )

    def new_batch(self, count: int, memory: BatchMemory) -> np.ndarray:
        shape = (3, self.size, self.size) if self._channels_first else (self.size, self.size, 3)
        kind = np.dtype(np.uint8 if self._scale_and_offset is None else np.float32)
        return memory.take(count * math.prod(shape) * kind.itemsize).view(kind).reshape(-1, *shape)

    def slots(self, batch: np.ndarray) -> Iterator[np.ndarray]:
        """Yields a uint8 RGB array to fill for each image. The batch is complete when this ends."""
        if self._scale_and_offset is None and not self._channels_first:
            yield from batch
            return
        pixels = np.empty((self.size, self.size, 3), np.uint8)
        for image in batch:
            yield pixels
            image[...] = pixels.transpose(2, 0, 1) if self._channels_first else pixels
            if self._scale_and_offset is not None:
                image *= self._scale_and_offset[0]
                image += self._scale_and_offset[1]


def _for_each_channel(name: str, value: Any) -> np.ndarray:
    problem = UsageError(f"{name} must be a finite number, or three of them; got {value!r}")
    try:
        numbers = np.broadcast_to(np.asarray(value, np.float64), 3)
    except (TypeError, ValueError) as error:
        raise problem from error
    if not np.isfinite(numbers).all():
        raise problem
    return numbers
