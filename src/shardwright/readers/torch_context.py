"""Asks PyTorch about this process, but only if the program has already imported it."""

import multiprocessing
import os
import sys
from typing import Any


def worker() -> Any:
    """Returns PyTorch's `WorkerInfo` in a DataLoader's worker, and None elsewhere."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data else None


def training_process() -> int:
    """Returns the id of this process or, in a DataLoader's worker, that of its parent."""
    parent = multiprocessing.parent_process()
    return (parent and worker() and parent.pid) or os.getpid()


def rank_and_world_size() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def mark_as_iterable_dataset(kind: type) -> None:
    if data := sys.modules.get("torch.utils.data"):
        data.IterableDataset.register(kind)
