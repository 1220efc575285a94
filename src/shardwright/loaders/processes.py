"""The processes of a training job: asks PyTorch about this one, and shares a value with workers.

PyTorch is asked only if the program has already imported it.
"""

import contextlib
import fcntl
import json
import multiprocessing
import multiprocessing.context
import multiprocessing.reduction
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from shardwright.errors import UsageError


class Worker(Protocol):
    """What the loaders use of PyTorch's `WorkerInfo`."""

    id: int
    num_workers: int
    seed: int


class Rank(NamedTuple):
    number: int
    world_size: int


class _InheritedDescriptor(Protocol):
    def detach(self) -> int: ...


def worker() -> Worker | None:
    """Returns PyTorch's `WorkerInfo` in a DataLoader's worker, and None elsewhere."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data else None


def training_process() -> int:
    """Returns the id of this process or, in a DataLoader's worker, that of its parent."""
    parent = multiprocessing.parent_process()
    if parent and parent.pid and worker():
        return parent.pid
    return os.getpid()


def distributed_rank() -> Rank | None:
    """Returns the rank of this process, or None if it is in no process group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    return None


def lone_rank() -> Rank:
    """Returns the rank of a process that is in no group, unless a launcher has started several."""
    launched = os.environ.get("WORLD_SIZE", "")
    if launched.isdecimal() and int(launched) > 1:
        raise UsageError(
            f"WORLD_SIZE is {launched}, but there is no process group, so every rank would read "
            "all the data. Call torch.distributed.init_process_group first, or pass rank and "
            "world_size. To read everything in this process, pass rank=0, world_size=1"
        )
    return Rank(0, 1)


def mark_as_iterable_dataset(kind: type) -> None:
    """Makes a DataLoader iterate over instances of a class that does not import PyTorch."""
    data = sys.modules.get("torch.utils.data")
    if data:
        data.IterableDataset.register(kind)


class SharedState:
    """A JSON dict that is kept in an anonymous file. An ordinary pickle makes a copy.

    Each owning process has its own value, so ranks that inherit one instance stay independent.
    """

    def __init__(
        self, value: dict[str, Any], inherited: _InheritedDescriptor | None = None
    ) -> None:
        self._last_seen = json.dumps(value)
        self._descriptor = inherited.detach() if inherited else _anonymous_file()
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        with self.locked(os.getpid()) as value:
            if multiprocessing.context.get_spawning_popen() is None:
                return SharedState, (value,)
            return SharedState, (value, multiprocessing.reduction.DupFd(self._descriptor))

    @contextlib.contextmanager
    def locked(self, owner: int) -> Iterator[dict[str, Any]]:
        """Yields the value of the process `owner`. Changes are saved unless the block raises."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)  # It is released even if its holder is killed.
        try:
            text = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
            values = json.loads(text or b"{}")
            value = values.setdefault(str(owner), json.loads(self._last_seen))
            yield value
            self._last_seen = json.dumps(value)
            new_text = json.dumps(values).encode().ljust(len(text))
            if new_text != text:
                os.pwrite(self._descriptor, new_text, 0)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # This needs no writable folder.
        return os.memfd_create("shardwright")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
