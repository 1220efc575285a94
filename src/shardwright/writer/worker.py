"""What a worker process does: it runs tasks, and one of the processes runs the commit."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.storage import local
from shardwright.util import concurrency
from shardwright.writer.job import Job, Proof, Receipt, Task, find_receipt, write_receipt
from shardwright.writer.monitor import Activity, StoppedError
from shardwright.writer.workspace import COMMITTED, Workspace

_LOG = logging.getLogger(__name__)
# Later shards leave the page cache once they are flushed. The next shard then reuses their pages,
# which on a virtual machine is much faster than touching new ones, and the inputs stay cached.
_CACHED_BYTES = 256 << 20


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
        self._flushes: list[Future[None]] = []
        self._flushed_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Worker, (self._job, self._workspace, self._threads, self._timeout, self._on_cluster)

    def run(self, task: Task[Any]) -> Receipt:
        """Writes a task's shards unless it has a receipt. Two attempts may run at once."""
        workspace = self._workspace
        activity = Activity(
            workspace, task.name, self._stopped, self._threads, lambda: self._running
        )
        with self._counted(), reporting(activity, self._on_cluster):
            try:
                activity.check_permit()
                if receipt := find_receipt(workspace, task.name, task.digest):
                    return receipt
                write = functools.partial(self._write, task, activity)
                return activity.supervise(write, self._timeout, self._on_cluster)
            except FileNotFoundError:
                if workspace.has_reached(COMMITTED):  # The runner has repeated a finished task.
                    return Receipt(digest=task.digest, shards=[])
                activity.check_permit()  # A later run removes this one's files.
                raise

    def wait_for_disk(self) -> None:
        """Each finished shard is flushed while the next task runs. This waits for those so far."""
        with reporting(Activity(self._workspace, "Flushing"), self._on_cluster):
            for flush in list(self._flushes):
                try:
                    flush.result()
                finally:
                    with contextlib.suppress(ValueError):  # Another thread has waited for it too.
                        self._flushes.remove(flush)

    def stop(self, seconds: float) -> None:
        """Stops the workers of every process, and waits for those of this one."""
        self._stopped.set()  # This works in an outage too.
        try:
            self._workspace.revoke_permit()
        except OSError as error:  # The build's own failure is the one to report.
            _LOG.warning("Could not signal the workers of other processes to stop: %s", error)
        with self._running_changed:
            self._running_changed.wait_for(lambda: not self._running, seconds)

    def _write(self, task: Task[Any], activity: Activity) -> Receipt:
        receipt = self._job.write(task, self._workspace, activity)
        write_receipt(self._workspace, task.name, receipt)
        if self._workspace.flushes and not self._workspace.files.remote:
            flush = functools.partial(self._flush, task.name, receipt)
            self._flushes.append(concurrency.in_background(flush))
        return receipt

    def _flush(self, name: str, receipt: Receipt) -> None:
        workspace = self._workspace
        try:
            for file in (file for shard in receipt.shards for file in shard.files):
                path = storage.join(workspace.output, file.name)
                workspace.files.flush(path)
                self._flushed_bytes += file.size
                if self._flushed_bytes > _CACHED_BYTES:
                    local.evict(path)
        except OSError:  # The kernel reports it only once, so no later attempt may trust the shard.
            workspace.files.remove(workspace.path("receipts", name))
            raise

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
    commit: Callable[[], None], proof: Proof, workspace: Workspace, on_cluster: bool
) -> None:
    """Ends a launcher's graph. A cluster may outlive its launcher, and then clears up itself."""
    with contextlib.ExitStack() as stack:
        if on_cluster and not workspace.files.remote:  # Two swaps would restore the old dataset.
            is_done = functools.partial(is_committed, workspace, proof)
            stack.enter_context(workspace.in_turn(is_done, "run/commit-lock"))
        commit_once(commit, proof, workspace, on_cluster)
    if on_cluster and not workspace.has_lock_file():
        workspace.clear()
    elif on_cluster and workspace.has_reached(COMMITTED):
        # Until the job has ended, the runner may start it again, and that needs the plans and the
        # receipts. What is large goes now, in case the launcher was killed.
        workspace.discard("state", "dataset", "sorted")


def commit_once(
    commit: Callable[[], None], proof: Proof, workspace: Workspace, is_retried: bool
) -> None:
    """Calls `commit` unless another attempt has."""
    if is_committed(workspace, proof):
        return
    activity = Activity(workspace, "The commit")
    with reporting(activity, is_retried, as_is=True):
        try:
            activity.check_permit()
            commit()
            workspace.reach(COMMITTED)
        except (OSError, BuildError, StoppedError):
            # A faster attempt may have committed, and removed what this one needs.
            if not (is_retried and is_committed(workspace, proof)):
                raise


def is_committed(workspace: Workspace, proof: Proof) -> bool:
    """The proof may be that of an earlier build, until a commit has removed this run's plans."""
    if workspace.has_reached(COMMITTED):
        return True
    return not workspace.names("plans") and is_proven(workspace, proof)


def is_proven(workspace: Workspace, proof: Proof) -> bool:
    try:
        return proof.text.encode() in storage.read(storage.join(workspace.target, proof.name))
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
