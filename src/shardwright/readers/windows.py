"""Shuffles an epoch a window at a time, so that neighboring records are read together."""

import itertools
from collections.abc import Iterator

import numpy as np

from shardwright.readers.epochs import Epochs, Item
from shardwright.readers.view import DatasetView
from shardwright.util.options import check_int

# A run is a few Avro or gzip blocks, since part of the blocks at its two ends is wasted.
_RUN_BYTES = 128 << 10
_BUFFER_BYTES, _BUFFER_EXAMPLES = 64 << 20, 1 << 17
_MIN_RUNS_IN_BUFFER, _MAX_RUNS_IN_BUFFER = 128, 1024
_MIN_RUNS_FOR_RANK = 256


class WindowedEpochs(Epochs[Item]):
    """A window is runs of consecutive examples from all over the dataset, shuffled together."""

    def __init__(
        self,
        dataset: DatasetView,
        seed: int,
        shuffle: bool,
        shuffle_buffer: int | None,
        rank: int | None,
        world_size: int | None,
        even_ranks: str | None,
    ) -> None:
        super().__init__(dataset, seed, shuffle, rank, world_size, even_ranks)
        example_size = dataset.mean_example_size()
        self._max_run = max(1, _RUN_BYTES // example_size)
        if shuffle_buffer is None:
            runs = _MAX_RUNS_IN_BUFFER if shuffle else _MIN_RUNS_IN_BUFFER
            fitting = max(1, _BUFFER_BYTES // example_size)
            shuffle_buffer = min(_BUFFER_EXAMPLES, fitting, runs * self._max_run)
        check_int("shuffle_buffer", shuffle_buffer)
        self._buffer = shuffle_buffer

    def _settings(self) -> dict[str, object]:
        return {**super()._settings(), "shuffle_buffer": self._buffer}

    def _windows(self, epoch: int, lane: range, done: int) -> Iterator[np.ndarray]:
        """Yields the indexes of each window's examples. Only the last can end with a short item."""
        run = min(
            self._max_run,
            self._buffer // _MIN_RUNS_IN_BUFFER,
            len(self._dataset) // self._rank()[1] // _MIN_RUNS_FOR_RANK,
        )
        order = self._order(epoch, max(1, run))
        # The windows have even sizes, since a small last one would shuffle badly.
        items = -(-len(lane) // self._item_size)
        count = -(-items // max(1, self._buffer // self._item_size))
        cuts = [items * number // count * self._item_size for number in range(count + 1)]
        for start, stop in itertools.pairwise(cuts):
            if stop > done:
                window = lane[start:stop]
                indexes = order.positions(window.start, window.stop)
                if self._shuffle:
                    np.random.default_rng([self._seed, epoch, window.start + 1]).shuffle(indexes)
                yield indexes[max(0, done - start) :]
