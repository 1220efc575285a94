"""The workspace: the folder where an unfinished build keeps its state.

    <version>.unfinished/
      dataset/       the shards, until the commit
      plans/         the tasks' items, the shards to expect, and the code for other processes
      sorted/        the sorted runs of examples that have no address
      paths/         the sorted runs and the results of the paths that a builder has parsed
      receipts/      a file for each finished task
      fingerprints/  the hashes of each finished shard's examples, for finding duplicates
      ledger/        each finished task's part of the ledger
      state/         marks that outlast a run
      run/           the permit, the stages reached and the status files, which last for one run

A run is one launch of a build. Its workers write only while its permit, an empty file, exists.

TFDS ignores the folder, since its name is not a version. In a bucket, where moving an object
copies it, the shards of a new dataset go straight to the version folder.
"""

import contextlib
import dataclasses
import logging
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.storage import retention

IN_PLACE = "in-place"  # The files in the version folder belong to this build.
REPLACING = "replacing"  # The old dataset is gone, and the staged one is being copied over it.

# The stages of a run, by which a repeated step knows what is left to do.
PUBLISHING = "publishing"  # Every shard is written, and the commit may have changed the target.
COMMITTED = "committed"

_LOG = logging.getLogger(__name__)
_LOCK, _REVOKED = "lock", ".revoked"
_POLL_SECONDS, _TELL_SECONDS, _WAIT_SECONDS = 0.1, 20, 3600


@dataclasses.dataclass(frozen=True)
class Workspace:
    target: str  # The version folder.
    in_place: bool = False
    run: str = ""  # Identifies the run, so that an earlier run's workers can be stopped.
    flushes: bool = True  # Whether the commit waits until the result would survive a power failure.

    @property
    def folder(self) -> str:
        return f"{self.target}.unfinished"

    @property
    def output(self) -> str:
        return self.target if self.in_place else self.path("dataset")

    @property
    def job_record(self) -> str:
        """The file that names a Dataflow job while it runs."""
        return self.path("state", "dataflow-job")

    @property
    def status_folder(self) -> str:
        return self.path("run", f"status-{self.run}")

    @property
    def files(self) -> storage.Storage:
        return storage.get_filesystem(self.target)

    @property
    def fail_fast_files(self) -> storage.Storage:
        """The storage for requests that must not delay a failing or interrupted build."""
        return storage.get_filesystem(self.target, fail_fast=True)

    def path(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def names(self, *folder: str) -> list[str]:
        """Returns the names of the finished files in one of the workspace's folders."""
        return sorted(name for name in self.files.names(self.path(*folder)) if name[0] != ".")

    def runs_folder(self, is_local: bool) -> str:
        """Returns where sorted runs go, given whether this machine writes and reads all of them.

        Such runs each span every key, so in a bucket they would cost a request for each shard.
        """
        if is_local and self.files.remote:
            return storage.join(tempfile.gettempdir(), f"shardwright-{self.run}")
        return self.path("sorted", self.run)

    def remove_runs(self, is_local: bool) -> None:
        folder = self.runs_folder(is_local)
        files = storage.get_filesystem(folder)
        with retention.Discarding(files):
            files.remove_tree(folder)

    def remove(self, *folders: str) -> None:
        for folder in folders:
            self.files.remove_tree(self.path(folder))

    def discard(self, *folders: str) -> bool:
        """Removes folders in order, as far as a bucket allows. Returns whether all are gone."""
        with retention.Discarding(self.files) as removal:
            self.remove(*folders)
        return not removal.was_refused

    def mark(self, state: str) -> None:
        storage.write(self.path("state", state), b"")

    def reach(self, stage: str) -> None:
        storage.write(self.path("run", "stages", f"{self.run}.{stage}"), b"")

    def has_reached(self, stage: str) -> bool:
        return f"{self.run}.{stage}" in self.names("run", "stages")

    def owns_target(self) -> bool:
        """Whether a version folder with no manifest is this build's unfinished work."""
        return not {IN_PLACE, REPLACING}.isdisjoint(self.names("state"))

    def is_target_taken(self) -> bool:
        """Whether a version folder with no manifest holds files that a build must not replace."""
        if not self.files.has_files(self.target) or self.owns_target():
            return False
        # `tfds build --max_examples_per_split 0` leaves a description of no data.
        described = manifest.tfds_info(self.target)
        has_shards = any("-of-" in name for name in self.files.names(self.target))
        return has_shards or not described or "splits" in described

    def for_writing(self) -> "Workspace":
        """Decides where a dataset's shards go, and removes the markers of an interrupted commit."""
        chosen = self
        if self.files.remote:
            present, state = self.files.names(self.target), self.names("state")
            is_ours = not present or (IN_PLACE in state and manifest.FILE_NAME not in present)
            chosen = dataclasses.replace(self, in_place=is_ours and REPLACING not in state)
        if chosen.in_place:
            chosen.mark(IN_PLACE)
        # A new dataset has no manifest, so a marker that its bucket keeps vouches for nothing.
        remove = storage.discard if chosen.in_place else chosen.files.remove
        for name in reversed(manifest.MARKERS):
            remove(storage.join(chosen.output, name))
        return chosen

    def for_a_new_run(self) -> "Workspace":
        return dataclasses.replace(self, run=uuid.uuid4().hex)

    def begin_run(self) -> None:
        """Issues this run's permit. That revokes those of earlier runs, and so stops their workers.

        Nothing can continue from their sorted runs, which go too.
        """
        for earlier in self.earlier_runs():
            earlier.revoke_permit()
        self.discard("run", *(f"sorted/{run}" for run in self.names("sorted") if run != self.run))
        storage.write(self.path("plans", self.run), b"")  # See `worker.is_committed`.
        storage.write(self.path("run", "permits", self.run), b"")

    def earlier_runs(self) -> list["Workspace"]:
        """Returns the runs that still have a permit, because their launcher died."""
        return [dataclasses.replace(self, run=run) for run in self._permits(self.files)]

    def revoke_permit(self) -> None:
        files, permit = self.fail_fast_files, self.path("run", "permits", self.run)
        with retention.Discarding(files) as removal:
            files.remove(permit)
        if removal.was_refused:
            storage.write(permit + _REVOKED, b"")

    def has_permit(self, fail_fast: bool = False) -> bool:
        return self.run in self._permits(storage.get_filesystem(self.target, fail_fast))

    def _permits(self, files: storage.Storage) -> list[str]:
        names = files.names(self.path("run", "permits"))
        return sorted(name for name in names if "." not in name and name + _REVOKED not in names)

    def clear(self) -> bool:
        """Discards everything except the lock. Releasing the lock removes the empty folder."""
        # A mark must not outlast the files that it vouches for. A job that starts again while its
        # permit exists must find the stages that it has reached.
        first = ("plans", "state")
        others = sorted(set(self.files.names(self.folder)) - {*first, "run", _LOCK})
        return self.discard(*first, *others, "run/permits", "run")

    def has_lock_file(self) -> bool:
        """Whether a build holds the lock, or was killed while it did."""
        return _LOCK in self.names()

    @contextlib.contextmanager
    def locked(self) -> Iterator[Callable[[], bool]]:
        """Keeps a second build out. Yields a function that says whether the lock still holds."""
        with contextlib.ExitStack() as stack:
            try:
                still_held = self._take(_LOCK, stack)
            except BlockingIOError as error:
                raise self._busy() from error
            yield still_held

    @contextlib.contextmanager
    def in_turn(
        self, is_needless: Callable[[], bool] = lambda: False, lock: str = _LOCK
    ) -> Iterator[bool]:
        """Waits for a lock, since a runner fails a job whose step fails a few times.

        Yields whether it holds the lock. It gives up as soon as that `is_needless`.
        """
        started, has_told = time.monotonic(), False
        with contextlib.ExitStack() as stack:
            while not is_needless():
                try:
                    self._take(lock, stack)
                except BlockingIOError as error:
                    if time.monotonic() > started + _WAIT_SECONDS:
                        raise self._busy() from error
                except FileNotFoundError:  # On a disk, its last holder has just removed the folder.
                    if self.files.remote or time.monotonic() > started + _TELL_SECONDS:
                        raise
                else:
                    yield True
                    return
                if not has_told and time.monotonic() > started + _TELL_SECONDS:
                    _LOG.warning("Waiting for another build that is writing %s", self.target)
                    has_told = True
                time.sleep(_POLL_SECONDS)
            yield False

    def _take(self, lock: str, stack: contextlib.ExitStack) -> Callable[[], bool]:
        try:
            return stack.enter_context(self.files.lock(self.path(lock)))
        except PermissionError as error:
            if not (self.files.remote and self.has_lock_file()):
                raise
            # The lease is stale, and the bucket lets nobody replace it. Nor can two builds then
            # replace each other's files, and the later one's permit stops the earlier one.
            _LOG.info("Going on without the lock: %s", error)
            return lambda: True

    def _busy(self) -> BuildError:
        return BuildError(f"Another build is writing {self.target}; wait for it to end")
