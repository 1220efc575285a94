"""Pools of processes, for Python code that the GIL would keep on one core."""

import contextlib
import fcntl
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import IO, Any

from shardwright.errors import BuildError
from shardwright.util import concurrency

# Their threads are missing in a forked process, where a call may then wait for them forever.
_THREADED_LIBRARIES = {"tensorflow", "torch", "jax", "polars", "onnxruntime"}
# The first message is the parent's sys.path, without which even Shardwright may not be found.
_START = """
import sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
sys.path[:] = connection.recv()
from shardwright.util import forking
forking.serve(connection.recv(), connection, wait_for_parent=sys.stdin.buffer.raw.readall)
"""


class WorkerDiedError(BuildError):
    """A process of a pool ended in the middle of a call."""


def can_fork(runs_users_code: bool) -> bool:
    """Whether a fork is safe. Our own code calls no library that has started threads."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return False
    return not runs_users_code or sys.modules.keys().isdisjoint(_THREADED_LIBRARIES)


class _Turns:
    """Lets one thread through at a time, of this process and of all that its pools fork."""

    def __init__(self) -> None:
        self._threads = concurrency.ProcessLock()
        self._file: IO[bytes] | None = None

    def share(self) -> None:
        """Is called before a fork. The kernel frees the lock of a file if its holder dies."""
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with self._threads.get(), contextlib.ExitStack() as stack:
            if self._file:
                fcntl.lockf(self._file, fcntl.LOCK_EX)
                stack.callback(fcntl.lockf, self._file, fcntl.LOCK_UN)
            yield


# It is for work that takes so much memory that the total must not grow with the cores.
HUGE_WORK = _Turns()


class ForkPool:
    """Calls `function` in `size` processes, which end with this one however it ends.

    A forked process has the function already, so only arguments and results are pickled.
    """

    def __init__(self, size: int, function: Callable[[Any], Any]) -> None:
        self._threads = concurrency.Pool(size)
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._processes: dict[Connection, BaseProcess | subprocess.Popen[bytes]] = {}
        for _ in range(size):
            ours, theirs = multiprocessing.Pipe()
            with theirs:
                self._processes[ours] = self._start(function, theirs)
            self._idle.put(ours)

    def call(self, argument: Any) -> Any:
        """Waits for an idle process, and returns or raises what the function does there."""
        connection = self._idle.get()
        try:
            connection.send(argument)
            result, error = connection.recv()
        except (EOFError, ConnectionError) as lost:
            # Its pipe closes before its other files do, and the caller may look at their locks.
            _end(self._processes[connection])
            raise WorkerDiedError("A worker died, perhaps because memory ran out") from lost
        finally:
            self._idle.put(connection)
        if error:
            raise error
        return result

    def submit(self, argument: Any) -> Future[Any]:
        return self._threads.submit(self.call, argument)

    def close(self) -> None:
        self._threads.close()
        for process in self._processes.values():
            _end(process)

    def _start(
        self, function: Callable[[Any], Any], connection: Connection
    ) -> BaseProcess | subprocess.Popen[bytes]:
        HUGE_WORK.share()
        context = multiprocessing.get_context("fork")
        process = context.Process(
            target=serve, args=(function, connection, _join_parent), daemon=True
        )
        process.start()
        return process


class InterpreterPool(ForkPool):
    """Starts new interpreters, for when a fork is not safe. It pickles the function too.

    Unlike multiprocessing's "spawn", it does not run the user's script again.
    """

    def __init__(self, size: int, function: Any) -> None:
        super().__init__(size, function)
        for connection in self._processes:
            connection.send(sys.path)
            connection.send(function)

    def _start(
        self, function: Callable[[Any], Any], connection: Connection
    ) -> BaseProcess | subprocess.Popen[bytes]:
        descriptor = connection.fileno()
        command = [sys.executable, "-c", _START, str(descriptor)]
        # Like forked processes, all must iterate over a set of strings in the same order.
        environment = {"PYTHONHASHSEED": "0", **os.environ}
        # What the code prints goes to standard error, as it does in the launcher.
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=2, pass_fds=[descriptor], env=environment
        )


def serve(
    function: Callable[[Any], Any], connection: Connection, wait_for_parent: Callable[[], object]
) -> None:
    """Is the whole life of a pool's process. `wait_for_parent` returns when the parent ends."""

    def exit_with_parent() -> None:
        """An orphan would go on writing, and a forked one would keep the build's lock."""
        wait_for_parent()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has gone.
        while True:
            argument = connection.recv()
            try:
                outcome: tuple[Any, Exception | None] = function(argument), None
            except Exception as error:
                error.add_note(f"In the worker process:\n{traceback.format_exc()}")
                outcome = None, error
            connection.send(outcome)


def _join_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent, "only a pool's process calls this"
    parent.join()


def _end(process: BaseProcess | subprocess.Popen[bytes]) -> None:
    process.kill()
    if isinstance(process, BaseProcess):
        process.join()
    else:
        assert process.stdin
        process.stdin.close()
        process.wait()
