"""The worker's side of watching a run: its permit, its status file, and a watchdog.

Runners wrap, truncate and reorder exceptions, each in its own way. So each attempt at a task
reports its progress and its failure in a file, which progress.py reads on the launcher.
"""

import array
import contextlib
import dataclasses
import json
import logging
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from typing import NamedTuple, TypeVar

from shardwright.errors import BuildError, ShardwrightError, blame
from shardwright.util import concurrency
from shardwright.util.terminal import one_line
from shardwright.writer import crash_log
from shardwright.writer.workspace import Workspace

Result = TypeVar("Result")

_LOG = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_HEARTBEAT_SECONDS = 0.25
_OTHER_THREADS = 2  # Besides its pool, the thread of a task and one that parses ahead load inputs.


class StoppedError(Exception):
    """A worker gave up because its run is failing elsewhere, or a later run has replaced it."""


@dataclasses.dataclass
class Status:
    """The state of one attempt at a task."""

    done: int = 0  # In the units of `Task.size`.
    error: str | None = None
    error_type: str = ""
    traceback: str = ""
    is_final: bool = False  # Whether a retry would fail in the same way.
    failed_at: int = 0


class _Batch(NamedTuple):
    """Inputs that one native call works through."""

    names: Sequence[str]
    place: "array.array[int]"  # It holds the number of the input that the call is at.


class Activity:
    """One attempt at a task. The task's threads call it for each input, so it takes no lock.

    Args:
      stopped: is set when the launcher, if it is this process, ends the run.
      max_threads: the threads of the process.
      tasks: returns how many tasks share those threads at the moment.
    """

    def __init__(
        self,
        workspace: Workspace,
        name: str,
        stopped: threading.Event | None = None,
        max_threads: int = 1,
        tasks: Callable[[], int] = lambda: 1,
    ) -> None:
        self.max_threads, self.tasks = max_threads, tasks
        self.status = Status()
        self.steps = 0  # A task that adds none for too long is stuck.
        self.abandoned = False
        self._workspace, self._name = workspace, name
        self._stopped = stopped or threading.Event()
        self._path = self._new_path()
        self._log_input: Callable[[str], None] | None = None
        self._in_flight: dict[int, str] = {}
        self._batches: dict[int, _Batch] = {}

    def threads(self) -> int:
        """Returns the task's share of the threads. The last task to run gets them all."""
        return -(-self.max_threads // max(1, self.tasks()))

    def start(self, position: int, name: str) -> None:
        self._in_flight[position] = name
        if self._log_input:
            self._log_input(name)

    @contextlib.contextmanager
    def in_batch(self, position: int, names: Sequence[str]) -> Iterator["array.array[int]"]:
        """Surrounds a call for many inputs. It gives a place to keep the current one's number."""
        self.start(position, one_of(names))
        self._batches[position] = batch = _Batch(names, array.array("q", [-1]))
        yield batch.place
        del self._batches[position]
        self.finish(position)

    def finish(self, position: int) -> None:
        self._in_flight.pop(position, None)
        self.steps += 1

    def check_permit(self, fail_fast: bool = False) -> None:
        if self._stopped.is_set() or not self._workspace.has_permit(fail_fast):
            raise StoppedError(
                f"{self._name}: this run has ended, or a later one has begun to write "
                f"{self._workspace.target}"
            )

    def guarded(self, records: Iterable[Result]) -> Iterator[Result]:
        """Yields `records`, and then checks the permit, to protect a later run's shard."""
        yield from records
        self.check_permit()

    def supervise(self, work: Callable[[], Result], timeout: float, on_cluster: bool) -> Result:
        """Runs `work` on a thread of its own, so that a stuck input can be named and abandoned."""
        # In a bucket each heartbeat costs two requests, and a cluster has many workers.
        period = _HEARTBEAT_SECONDS * (
            60 if on_cluster else 8 if self._workspace.files.remote else 1
        )
        next_heartbeat = time.monotonic() + period
        threads = self.max_threads + _OTHER_THREADS
        with crash_log.recording(self._workspace, threads) as self._log_input:
            future = concurrency.in_background(work)
            steps, stuck = self._all_steps(), concurrency.Stopwatch()
            try:
                while not wait([future], _POLL_SECONDS).done:
                    if self._stopped.is_set() or time.monotonic() >= next_heartbeat:
                        self._heartbeat()
                        next_heartbeat = time.monotonic() + period
                    if self._all_steps() != steps:
                        steps = self._all_steps()
                        stuck.reset()
                    elif stuck.seconds() > timeout:
                        raise BuildError(
                            f"{self._oldest_input()}: a worker has been stuck on it for "
                            f"{timeout:g} s. If it is only slow, raise --item-timeout."
                        )
            except BaseException:
                self.abandoned = True
                wait([future], 10 * _POLL_SECONDS)  # It removes its draft, unless it is stuck.
                raise
        return future.result()

    def report_failure(self, error: Exception, is_retried: bool, as_is: bool = False) -> None:
        """Stores the failure, and stops the other workers unless a retry may overcome it.

        With `as_is`, the launcher raises a storage error as it is, and not as a BuildError.
        """
        is_known = isinstance(error, ShardwrightError) or (as_is and isinstance(error, OSError))
        known = error if is_known else blame(self._name, error)
        # Storage can recover, but bad data and bugs do not.
        cause = error.__cause__ if isinstance(error, BuildError) else error
        is_final = not (is_retried and isinstance(cause, OSError))
        trace = "".join(traceback.format_exception(error))
        self.status = Status(0, str(known), type(known).__name__, trace, is_final, time.time_ns())
        try:
            if self._workspace.has_permit(fail_fast=True):  # Else another failure came first.
                self._path = self._new_path()  # A bucket may refuse to replace a heartbeat.
                self._write_status()
                if is_final:
                    self._workspace.revoke_permit()
        except OSError as second:  # The runner then carries `error` as well as it can.
            error.add_note(f"It could not be recorded either: {second}")

    def _all_steps(self) -> list[int]:
        places = [batch.place[0] for batch in self._batches.copy().values()]
        return [self.steps, concurrency.SHARED_STEPS.count, *places]

    def _heartbeat(self) -> None:
        try:
            self.check_permit(fail_fast=True)
            self._write_status()
        except PermissionError as error:  # The launcher then counts only the finished shards.
            _LOG.info("The bucket keeps the first status of %s: %s", self._name, error)
        except OSError as error:  # If the outage lasts, the shard's own writes fail.
            _LOG.warning("Cannot report the progress of %s: %s", self._name, error)

    def _new_path(self) -> str:
        return f"{self._workspace.status_folder}/{self._name}.{uuid.uuid4().hex[:8]}"

    def _write_status(self) -> None:
        with self._workspace.fail_fast_files.create(self._path) as write:
            write(json.dumps(dataclasses.asdict(self.status)).encode())

    def _oldest_input(self) -> str:
        """Examples are written in order, so the oldest input is the one that blocks the rest."""
        in_flight = self._in_flight.copy()
        if not in_flight:
            return self._name
        batch = self._batches.get(min(in_flight))
        is_placed = batch and batch.place[0] >= 0
        return one_line(
            batch.names[batch.place[0]] if batch and is_placed else in_flight[min(in_flight)]
        )


def one_of(names: Sequence[str]) -> str:
    """Names consecutive inputs, any of which may have caused a failure."""
    others = f" or one of the {len(names) - 1} inputs after it" if len(names) > 1 else ""
    return names[0] + others
