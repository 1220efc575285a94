"""A small value that a process shares with the workers that it forks or spawns."""

import contextlib
import fcntl
import json
import multiprocessing.context
import multiprocessing.reduction
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any


class SharedState:
    """A JSON dict that is kept in an anonymous file. An ordinary pickle makes a copy.

    Each owning process has its own value, so ranks that inherit one instance stay independent.
    """

    def __init__(self, value: dict[str, Any], inherited: Any = None) -> None:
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
            if (new_text := json.dumps(values).encode().ljust(len(text))) != text:
                os.pwrite(self._descriptor, new_text, 0)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # This needs no writable folder.
        return os.memfd_create("shardwright")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
