"""`Dataset.to_torch`: a shuffled stream of examples that reads runs of neighboring records."""

from collections.abc import Generator, Iterator

from shardwright.errors import UsageError
from shardwright.loaders.epochs import EpochOptions, Epochs
from shardwright.loaders.ranks import Batching
from shardwright.loaders.reading import Draws, Reading
from shardwright.loaders.source import DataSource
from shardwright.schema.field import Example
from shardwright.util import concurrency
from shardwright.util.options import check_int

try:
    from torch.utils.data import IterableDataset
except ModuleNotFoundError as error:
    raise UsageError("to_torch needs PyTorch: pip install torch") from error


class TorchStream(Epochs[Example], IterableDataset):
    """`Dataset.to_torch` creates it. Each iteration over it is one epoch."""

    _gives_batches = False
    _reads_windows = True

    def __init__(self, source: DataSource, options: EpochOptions, loader_batch_size: int) -> None:
        check_int("loader_batch_size", loader_batch_size)
        # A DataLoader fills each batch but the last.
        super().__init__(source, options, Batching(int(loader_batch_size), can_borrow=False))

    def _read(self, reading: Reading) -> Generator[Example, None, None]:
        def read(window: Draws) -> Iterator[Example]:
            return reading.dataset.take_lazily(window.indexes)

        for examples in concurrency.ordered_map(read, reading.windows(), threads=1):
            yield from examples
