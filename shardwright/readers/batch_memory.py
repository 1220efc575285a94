"""Allocates the arrays of batches."""

import collections
import math
import weakref
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt


class BatchMemory:
    """Reuses the memory of unreferenced batches, so that the kernel need not zero new pages."""

    def __init__(self) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=4)

    def empty(self, shape: Sequence[int], dtype: npt.DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            memory = self._free.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        if not size <= memory.size <= 2 * size:  # Padded batches vary in size.
            memory = np.empty(size, np.uint8)
        # The memoryview makes every view of `lent` keep `lent` alive, and not only `memory`.
        lent = np.frombuffer(memory.data[:size], np.uint8)
        weakref.finalize(lent, self._free.append, memory)
        return lent.view(dtype).reshape(shape)
