"""`Dataset.to_torch`: a shuffled stream of examples that reads runs of neighboring records."""

from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from shardwright.errors import UsageError
from shardwright.loaders.epochs import EpochOptions, Epochs
from shardwright.loaders.ranks import Batching
from shardwright.loaders.reading import Draws, Reading
from shardwright.loaders.source import DataSource
from shardwright.schema.field import TEMPORAL, Example, Field
from shardwright.util import concurrency
from shardwright.util.options import check_int

try:
    import torch
    from torch.utils import data as torch_data
    from torch.utils.data._utils.collate import default_collate_fn_map
except ModuleNotFoundError as error:
    raise UsageError("to_torch and TorchLoader need PyTorch: pip install torch") from error


class TorchStream(Epochs[Example | list[Example]], torch_data.IterableDataset):
    """`Dataset.to_torch` creates it. Each iteration over it is one epoch."""

    _gives_batches = False
    _reads_windows = True

    def __init__(self, source: DataSource, options: EpochOptions, loader_batch_size: int) -> None:
        check_int("loader_batch_size", loader_batch_size)
        # A DataLoader fills each batch but the last.
        super().__init__(source, options, Batching(int(loader_batch_size), can_borrow=False))

    def _read(self, reading: Reading) -> Generator[Example | list[Example], None, None]:
        """A `TorchLoader` takes whole batches, which lets the one before the last be short."""
        in_batches = self._current is not None and self._current.batching.can_borrow
        mark_lists = _list_marker(self._dataset.fields)

        def read(window: Draws) -> tuple[Iterator[Example], list[bool]]:
            examples = reading.dataset.take_lazily(window.indexes, arrays=True)
            return map(mark_lists, examples) if mark_lists else examples, window.is_last.tolist()

        batch: list[Example] = []
        for examples, ends in concurrency.ordered_map(read, reading.windows(), threads=1):
            if not in_batches:
                yield from examples
                continue
            for example, is_last in zip(examples, ends, strict=True):
                batch.append(example)
                if is_last:
                    yield batch
                    batch = []


class NumberList(list):
    """A list of numbers, or of lists or arrays of them, which PyTorch collates into one tensor.

    It would make a tensor for each position of a plain list.
    """

    dtype: str | None


def _list_marker(fields: Sequence[Field]) -> Callable[[Example], Example] | None:
    """Returns a function that turns an example's lists of numbers into `NumberList`s, in place."""
    records = {each.name: _list_marker(each.children) for each in fields if each.kind == "record"}
    markers = {name: marker for name, marker in records.items() if marker}
    dtypes = {each.name: _number_type(each.element) for each in fields if each.kind == "list"}
    lists = {name: dtype for name, dtype in dtypes.items() if dtype}

    def mark(example: Example) -> Example:
        for name, marker in markers.items():
            if example[name] is not None:
                marker(example[name])
        for name, dtype in lists.items():
            if example[name] is not None:
                example[name] = NumberList(example[name])
                example[name].dtype = dtype
        return example

    return mark if markers or lists else None


def _number_type(field: Field) -> str | None:
    """Returns the type that `batches` would give, or None unless all the values are numbers."""
    if field.nullable or field.kind in TEMPORAL:
        return None
    if field.kind == "list":
        return _number_type(field.element)
    return field.dtype if field.kind == "tensor" else field.batch_dtype


def _collate_lists(batch: Sequence[NumberList], collate_fn_map: object = None) -> torch.Tensor:
    try:
        return torch.from_numpy(np.array(batch, batch[0].dtype))
    except ValueError as error:
        raise UsageError(
            "The lists of numbers in a batch have different lengths, so they make no tensor. Give "
            "the DataLoader a collate_fn that pads them"
        ) from error


default_collate_fn_map[NumberList] = _collate_lists
