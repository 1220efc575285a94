"""`Dataset.to_torch`: a shuffled stream of examples that reads runs of neighboring records."""

import functools
import itertools
from collections.abc import Generator
from typing import Any

import numpy as np

from shardwright import concurrency, storage
from shardwright.errors import UsageError
from shardwright.options import check_int
from shardwright.readers.epoch_order import EpochOrder
from shardwright.readers.epochs import Epochs
from shardwright.readers.view import DatasetView
from shardwright.schema.field import Example

try:
    from torch.utils.data import IterableDataset
except ModuleNotFoundError as error:
    raise UsageError("to_torch needs PyTorch: pip install torch") from error

# A run is a few Avro or gzip blocks, since part of the blocks at its two ends is wasted.
_RUN_BYTES = 128 << 10
_BUFFER_BYTES, _BUFFER_EXAMPLES = 64 << 20, 1 << 17
_MIN_RUNS_IN_BUFFER, _MAX_RUNS_IN_BUFFER = 128, 1024
_MIN_RUNS_FOR_RANK = 256
_MAX_GAP = 1024


class TorchStream(Epochs[Example], IterableDataset):
    """`Dataset.to_torch` creates it. Each iteration over it is one epoch."""

    def __init__(
        self,
        dataset: DatasetView,
        *,
        seed: int,
        shuffle: bool,
        shuffle_buffer: int | None,
        rank: int | None,
        world_size: int | None,
        even_ranks: str | None,
        loader_batch_size: int,
    ) -> None:
        super().__init__(dataset, seed, shuffle, rank, world_size, even_ranks)
        check_int("loader_batch_size", loader_batch_size)
        self._multiple = loader_batch_size
        example_size = _mean_example_size(dataset)
        self._max_run = max(1, _RUN_BYTES // example_size)
        if shuffle_buffer is None:
            runs = _MAX_RUNS_IN_BUFFER if shuffle else _MIN_RUNS_IN_BUFFER
            fitting = max(1, _BUFFER_BYTES // example_size)
            shuffle_buffer = min(_BUFFER_EXAMPLES, fitting, runs * self._max_run)
        check_int("shuffle_buffer", shuffle_buffer)
        self._buffer = shuffle_buffer

    def _settings(self) -> dict[str, Any]:
        own = {"shuffle_buffer": self._buffer, "loader_batch_size": self._multiple}
        return {**super()._settings(), **own}

    def _read(self, epoch: int, lane: range, done: int) -> Generator[Example, None, None]:
        run = min(
            self._max_run,
            self._buffer // _MIN_RUNS_IN_BUFFER,
            len(self._dataset) // self._rank()[1] // _MIN_RUNS_FOR_RANK,
        )
        # The windows have even sizes, since a small last one would shuffle badly.
        count = -(-len(lane) // self._buffer)
        cuts = [len(lane) * number // count for number in range(count + 1)]
        windows = [(lane[a:b], max(0, done - a)) for a, b in itertools.pairwise(cuts) if b > done]
        load = functools.partial(self._load_window, self._order(epoch, max(1, run)), epoch)
        for indexes, examples in concurrency.ordered_map(load, windows, threads=1):
            while indexes:  # They are popped, so that a window shrinks while the next one grows.
                yield self._dataset.decode(examples.pop(), indexes.pop())

    def _load_window(
        self, order: EpochOrder, epoch: int, task: tuple[range, int]
    ) -> tuple[list[int], list[Example]]:
        """Returns the positions and the stored examples of a window, in reverse order."""
        window, done = task
        indexes = order.positions(window.start, window.stop)
        if self._shuffle:
            np.random.default_rng([self._seed, epoch, window.start + 1]).shuffle(indexes)
        indexes = indexes[done:][::-1]
        wanted, inverse = np.unique(indexes, return_inverse=True)
        # Records within about a block of each other cost less in one read than in two.
        gap = min(self._max_run // 4, _MAX_GAP)
        groups = np.split(wanted, np.flatnonzero(np.diff(wanted) > gap + 1) + 1)
        requests = storage.get_filesystem(self._dataset.path).parallel_requests
        read = concurrency.prefetched(self._read_group, groups, requests)
        examples = list(itertools.chain.from_iterable(read))
        return indexes.tolist(), [examples[place] for place in inverse.tolist()]

    def _read_group(self, wanted: np.ndarray) -> list[Example]:
        first, last = int(wanted[0]), int(wanted[-1])
        if first == last or self._dataset.positions.step != 1:  # Then there is no run to read.
            return list(map(self._dataset.read, wanted.tolist()))
        keep = np.zeros(last - first + 1, bool)
        keep[wanted - first] = True
        examples = self._dataset[first : last + 1].read_all()
        return list(itertools.compress(examples, keep.tolist()))


def _mean_example_size(dataset: DatasetView) -> int:
    shards = [span.shard for span in dataset.selection.spans(0, len(dataset.selection))]
    return max(1, sum(s.size for s in shards) // max(1, sum(s.examples for s in shards)))
