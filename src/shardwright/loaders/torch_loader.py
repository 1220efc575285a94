"""`TorchLoader`: a loader under PyTorch's DataLoader, in the form that training frameworks want."""

from collections.abc import Generator, Mapping
from typing import Any

from shardwright.errors import UsageError
from shardwright.loaders import processes
from shardwright.loaders.epochs import Epochs
from shardwright.loaders.ranks import Batching
from shardwright.loaders.torch_stream import TorchStream, torch_data
from shardwright.util.options import check_int

_ORDERING_OPTIONS = {"shuffle", "sampler", "batch_sampler", "in_order"}


class TorchLoader:
    """Gives this rank's batches as tensors, and keeps its state exact while workers read ahead.

    It is not a DataLoader itself, since Accelerate would divide one among the ranks again.

    Args:
      loader: any of our loaders, or what `batches` or `to_torch` returns.
      batch_size: only for `to_torch`: the examples in a batch. By default its `loader_batch_size`.
      drop_last: only for `to_torch`: drop a last, smaller step.
      **options: those of the DataLoader, such as `num_workers`, `pin_memory` and `collate_fn`.
    """

    def __init__(
        self, loader: Epochs, batch_size: int | None = None, drop_last: bool = False, **options: Any
    ) -> None:
        if not isinstance(loader, Epochs):
            raise UsageError(f"Give TorchLoader a loader, such as ds.to_torch(); got {loader!r}")
        if options.keys() & _ORDERING_OPTIONS:
            name = min(options.keys() & _ORDERING_OPTIONS)
            raise UsageError(f"TorchLoader takes no {name}, since its loader decides the order")
        self._batching = loader._batching  # noqa: SLF001
        if isinstance(loader, TorchStream):
            size = self._batching.size if batch_size is None else batch_size
            check_int("batch_size", size)
            self._batching = Batching(size, bool(drop_last))
            options["collate_fn"] = options.get("collate_fn") or torch_data.default_collate
        elif batch_size is not None or drop_last:
            raise UsageError(
                f"{type(loader).__name__} makes its own batches, so give batch_size and "
                "drop_remainder to it, and not to TorchLoader"
            )
        processes.mark_as_iterable_dataset(type(loader))  # It may be older than PyTorch's import.
        self._loader, self.sampler = loader, loader.sampler
        self._data_loader = torch_data.DataLoader(loader, batch_size=None, **options)  # type: ignore[arg-type,var-annotated]

    def __len__(self) -> int:
        return self._loader._count_batches(self._batching)  # noqa: SLF001

    def __iter__(self) -> Generator[Any, None, None]:
        return self._loader._track(self._data_loader, self._batching)  # noqa: SLF001

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        """Sets where the next pass starts.

        Args:
          epoch: its number, from 0. A different epoch discards any restored position.
          step: the number of its batches to skip, for a framework that saves only this count.
        """
        self._loader.set_epoch(epoch, step)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the last batch that was yielded, as a small JSON dict."""
        return self._loader._state_dict(self._batching)  # noqa: SLF001

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next pass resume from where `state_dict` was called.

        Args:
          state_dict: what it returned. The ranks, the workers and the batch size may differ.
        """
        self._loader.load_state_dict(state_dict)
