"""What a loader must know of Accelerate and Lightning. `make test-frameworks` runs the real ones.

A plain DataLoader tells its dataset nothing, and these two change what is right for it. So the
functions here look at their callers, if the program has imported the framework. A `TorchLoader`
needs neither of them.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from shardwright.loaders.state import Position

SECOND_DIVISION = (
    "This loader gives each rank its own part, and Accelerate would divide that part again, so "
    "some examples would never be seen. Use `shardwright.TorchLoader(loader)` in place of "
    "`accelerator.prepare(DataLoader(loader))`. Under the Hugging Face Trainer, override "
    "`get_train_dataloader` to return it. docs/frameworks.md has both programs"
)
_DIVIDING_CLASSES = ("DataLoaderDispatcher", "DataLoaderShard", "IterableDatasetShard")
_LIGHTNING_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")


class Progress(NamedTuple):
    """Where a Lightning run is, and how its DataLoader reads."""

    epoch: int
    step: int
    batch_size: int | None
    workers: int


class LightningEpochs:
    """Turns Lightning's numbers, which all ranks agree on, into a loader's.

    After a resume they can differ: Lightning counts an epoch that `max_steps` has cut short twice,
    and may run one without a batch. So a restored position holds until a pass begins there.
    """

    def __init__(self) -> None:
        self._offset = 0
        self._awaited: Position | None = None

    def translate(self, epoch: int, upcoming: Position | None, size: int) -> int:
        """Returns the epoch of the next pass.

        Args:
          epoch: Lightning's number for it.
          upcoming: where the loader would start it, or None if it is within a pass.
          size: the examples in an epoch.
        """
        if upcoming and (upcoming.done or upcoming == self._awaited):
            self._awaited = Position(upcoming.epoch + (upcoming.done == size))
            self._offset = self._awaited.epoch - epoch
        else:
            self._awaited = None
        return max(0, epoch + self._offset)


def is_divided_by_accelerate() -> bool:
    """Whether the call comes from a DataLoader that Accelerate has prepared."""
    return any(
        frame.f_code.co_qualname.partition(".")[0] in _DIVIDING_CLASSES
        for frame in _callers_in("accelerate.data_loader")
    )


def lightning_progress(dataset: object) -> Progress | None:
    """Returns None unless Lightning is about to start training on a DataLoader of `dataset`.

    Lightning then asks for its length, after it has restored its own counters.
    """
    frame = next(_callers_in(*_LIGHTNING_LOOPS), None)
    if not frame or frame.f_code.co_name != "setup_data":
        return None
    loaders = frame.f_locals.get("dataloaders", ())
    loader = next((each for each in loaders if getattr(each, "dataset", None) is dataset), None)
    if loader is None or not hasattr(loader, "num_workers"):
        return None
    loop = frame.f_locals["self"]
    epoch, batches = loop.epoch_progress.current.started, loop.epoch_loop.batch_progress
    step = 0
    if loop.restarting and batches.current.processed and len(loaders) == 1:
        # After a completed last batch, Lightning first ends that epoch, and drops the pass that it
        # has begun. Workers begin to read at once, so that pass must be an empty one.
        is_dropped = batches.current.completed == batches.current.processed and loader.num_workers
        if not batches.is_last_batch or is_dropped:
            epoch, step = epoch - 1, batches.current.processed
    return Progress(epoch, step, loader.batch_size, loader.num_workers)


def _callers_in(*modules: str) -> Iterator[FrameType]:
    """Yields the calls in progress that belong to these modules, starting with the latest."""
    frame = inspect.currentframe() if sys.modules.keys() & modules else None
    while frame:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back
