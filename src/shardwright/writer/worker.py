"""What a worker process does: it runs tasks, and one of the processes runs the commit."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.writer.job import Committer, Job, Receipt, Task, find_receipt, write_receipt
from shardwright.writer.monitor import Activity, StoppedError
from shardwright.writer.workspace import Workspace

_LOG = logging.getLogger(__name__)


class Worker:
    """Runs the tasks of one job in one process. The process's threads share it.

    Args:
      threads: how many threads the tasks of this process may use between them.
      timeout: how many seconds a task may be stuck on one input.
      on_cluster: whether the runner is a cluster, which retries a failed bundle.
    """

    def __init__(
        self, job: Job, workspace: Workspace, threads: int, timeout: float, on_cluster: bool
    ) -> None:
        self._job, self._workspace = job, workspace
        self._threads, self._timeout, self._on_cluster = threads, timeout, on_cluster
        self._running = 0
        self._running_changed = threading.Condition()
        self._stopped = threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self._job, self._workspace, self._threads, self._timeout, self._on_cluster)

    def run(self, task: Task) -> Receipt:
        """Writes a task's shards unless it has a receipt. Two attempts may run at once."""
        workspace = self._workspace
        activity = Activity(
            workspace, task.name, self._stopped, self._threads, lambda: self._running
        )
        with self._counted(), reporting(activity, self._on_cluster):
            activity.check_permit()
            if receipt := find_receipt(workspace, task.name, task.digest):
                return receipt
            write = functools.partial(self._write, task, activity)
            return activity.supervise(write, self._timeout, self._on_cluster)

    def stop(self, seconds: float) -> None:
        """Stops the workers of every process, and waits for those of this one."""
        self._stopped.set()  # This works in an outage too.
        try:
            self._workspace.revoke_permit()
        except OSError as error:  # The build's own failure is the one to report.
            _LOG.warning("Could not signal the workers of other processes to stop: %s", error)
        with self._running_changed:
            self._running_changed.wait_for(lambda: not self._running, seconds)

    def _write(self, task: Task, activity: Activity) -> Receipt:
        receipt = self._job.write(task, self._workspace, activity)
        write_receipt(self._workspace, task.name, receipt)
        return receipt

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        with self._running_changed:
            self._running += 1
        try:
            yield
        finally:
            with self._running_changed:
                self._running -= 1
                self._running_changed.notify_all()


def run_commit(
    load: Callable[[], Committer], proof: tuple[str, str], workspace: Workspace, on_cluster: bool
) -> None:
    """Commits the result. A cluster may outlive its launcher, so it also clears the workspace."""

    # The plans are the first thing to be cleared, so without them this attempt is a retry.
    def is_done() -> bool:
        return not workspace.names("plans") and is_committed(workspace, proof)

    if not is_done():
        activity = Activity(workspace, "The commit")
        with reporting(activity, on_cluster, as_is=True):
            try:
                activity.check_permit()
                load().commit(workspace)
            except (OSError, BuildError, StoppedError):
                # A faster attempt may have committed, and removed what this one needs.
                if not (on_cluster and is_done()):
                    raise
    if on_cluster:
        workspace.clear()


def is_committed(workspace: Workspace, proof: tuple[str, str]) -> bool:
    name, text = proof
    try:
        return text.encode() in storage.read(storage.join(workspace.target, name))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def reporting(activity: Activity, is_retried: bool, as_is: bool = False) -> Iterator[None]:
    """Reports a failure of the block to the launcher."""
    try:
        yield
    except StoppedError:
        raise
    except Exception as error:
        activity.report_failure(error, is_retried, as_is)
        raise
