"""A pool of forked processes, for Python code that the GIL would keep on one core.

A forked process has the function already, so only arguments and results are pickled.
"""

import contextlib
import multiprocessing
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from shardwright.errors import BuildError
from shardwright.util import concurrency

# Their threads are missing in a forked process, where a call may then wait for them forever.
_THREADED_LIBRARIES = {"tensorflow", "torch", "jax", "polars", "onnxruntime"}


def can_fork(runs_users_code: bool, unused: Collection[str] = ()) -> bool:
    """Whether a fork is safe. Our own code calls no library that has started threads.

    `unused` names libraries that the user's code is known not to call.
    """
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return False
    return not runs_users_code or sys.modules.keys().isdisjoint(_THREADED_LIBRARIES - {*unused})


class ForkPool:
    """Calls `function` in `size` processes, which end with this one however it ends."""

    def __init__(self, size: int, function: Callable[[Any], Any]) -> None:
        context = multiprocessing.get_context("fork")
        self._threads = concurrency.Pool(size)
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._processes = []
        for _ in range(size):
            ours, theirs = context.Pipe()
            self._processes.append(
                context.Process(target=_serve, args=(function, theirs), daemon=True)
            )
            self._processes[-1].start()
            theirs.close()
            self._idle.put(ours)

    def call(self, argument: Any) -> Any:
        """Waits for an idle process, and returns or raises what the function does there."""
        connection = self._idle.get()
        try:
            connection.send(argument)
            result, error = connection.recv()
        except (EOFError, ConnectionError) as lost:
            raise BuildError("A worker died, perhaps because memory ran out") from lost
        finally:
            self._idle.put(connection)
        if error:
            raise error
        return result

    def submit(self, argument: Any) -> Future[Any]:
        return self._threads.submit(self.call, argument)

    def close(self) -> None:
        self._threads.close()
        for process in self._processes:
            process.kill()
            process.join()


def _serve(function: Callable[[Any], Any], connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has gone.
        while True:
            argument = connection.recv()
            try:
                outcome: tuple[Any, Exception | None] = function(argument), None
            except Exception as error:
                error.add_note(f"In the forked process:\n{traceback.format_exc()}")
                outcome = None, error
            connection.send(outcome)


def _exit_with_parent() -> None:
    """An orphan would keep the build's lock, whose file it has inherited."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)
