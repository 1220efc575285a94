"""Allocates the arrays of batches."""

import collections
import contextlib
import math
import weakref
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt


class BatchMemory:
    """Reuses the memory of unreferenced batches, so that the kernel need not zero new pages."""

    def __init__(self) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=6)

    def empty(self, shape: Sequence[int], dtype: npt.DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = self._take(size)
        # The memoryview makes every view of `lent` keep `lent` alive, and not only `memory`.
        lent = np.frombuffer(memory.data[:size], np.uint8)
        weakref.finalize(lent, self._free.append, memory)
        return lent.view(dtype).reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        """Each step is atomic, so it needs no lock, which a finalizer could deadlock on."""
        with contextlib.suppress(IndexError):  # Another thread has taken the last.
            for _ in range(len(self._free)):
                memory = self._free.pop()
                if size <= memory.size <= 2 * size:  # Padded batches vary in size.
                    return memory
                self._free.appendleft(memory)
        return np.empty(size, np.uint8)
