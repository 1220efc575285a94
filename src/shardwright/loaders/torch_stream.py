"""`Dataset.to_torch`: a shuffled stream of examples that reads runs of neighboring records."""

from collections.abc import Generator
from typing import Any

import numpy as np

from shardwright.errors import UsageError
from shardwright.loaders.epochs import EpochOptions, WindowedEpochs
from shardwright.readers.view import DatasetView
from shardwright.schema.field import Example
from shardwright.util import concurrency
from shardwright.util.options import check_int

try:
    from torch.utils.data import IterableDataset
except ModuleNotFoundError as error:
    raise UsageError("to_torch needs PyTorch: pip install torch") from error


class TorchStream(WindowedEpochs[Example], IterableDataset):
    """`Dataset.to_torch` creates it. Each iteration over it is one epoch."""

    def __init__(
        self,
        dataset: DatasetView,
        options: EpochOptions,
        *,
        shuffle_buffer: int | None,
        loader_batch_size: int,
    ) -> None:
        super().__init__(dataset, options, shuffle_buffer)
        check_int("loader_batch_size", loader_batch_size)
        self._multiple = loader_batch_size

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "loader_batch_size": self._multiple}

    def _read(self, epoch: int, lane: range, done: int) -> Generator[Example, None, None]:
        windows = self._windows(epoch, lane, done)
        for indexes, examples in concurrency.ordered_map(self._load, windows, threads=1):
            while indexes:  # They are popped, so that a window shrinks while the next one grows.
                yield self._dataset.decode(examples.pop(), indexes.pop())

    def _load(self, indexes: np.ndarray) -> tuple[list[int], list[Example]]:
        """Returns the indexes and the stored examples of a window, in reverse order."""
        return indexes[::-1].tolist(), self._dataset.read_many(indexes[::-1])
