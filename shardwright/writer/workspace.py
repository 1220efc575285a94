"""The folder where an unfinished build keeps its state, and through which its parts talk.

    <version>.unfinished/
      dataset/     the shards, until the commit
      plans/       each shard's items, and the job for remote workers
      receipts/    one for each finished shard
      fingerprints/  of each finished shard's examples, for finding duplicates
      state/       marks that outlast a run
      run/         what lasts for one run only: progress, failures, the workers' permit

TFDS passes over it, since its name is not a version. On GCS, where moving an object copies it,
a new dataset's shards go straight to the version folder; only a replacement is staged.
"""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats import manifest

IN_PLACE = "in-place"  # What lies in the version folder is this build's.
REPLACING = "replacing"  # The old dataset is gone, and the staged one is being copied over it.


@dataclasses.dataclass(frozen=True)
class Workspace:
    target: str  # The version folder.
    in_place: bool = False
    run: str = ""  # Tells this run's workers from those that an earlier one left going.

    @property
    def folder(self) -> str:
        return f"{self.target}.unfinished"

    @property
    def output(self) -> str:
        return self.target if self.in_place else self.path("dataset")

    @property
    def files(self) -> storage.Storage:
        return storage.get_filesystem(self.target)

    @property
    def hasty_files(self) -> storage.Storage:
        """For what must not hold up a build that is failing, or has been interrupted."""
        return storage.get_filesystem(self.target, patient=False)

    def path(self, *names: str) -> str:
        return storage.join(self.folder, *names)

    def names(self, *folder: str) -> list[str]:
        """The finished files in one of the workspace's folders."""
        return sorted(name for name in self.files.names(self.path(*folder)) if name[0] != ".")

    def mark(self, state: str) -> None:
        storage.write(self.path("state", state), b"")

    def owns_target(self) -> bool:
        """Whether a version folder with no manifest is this build's unfinished work."""
        return not {IN_PLACE, REPLACING}.isdisjoint(self.names("state"))

    def for_writing(self) -> "Workspace":
        """Decides where shards go, without writing anything."""
        if not self.files.remote:
            return self
        present, state = self.files.names(self.target), self.names("state")
        ours = not present or (IN_PLACE in state and manifest.FILE_NAME not in present)
        return Workspace(self.target, in_place=ours and REPLACING not in state)

    def for_a_new_run(self) -> "Workspace":
        """Workers write only while their run's permit is there, so this stops any earlier ones."""
        self.files.remove_tree(self.path("run"))
        new = dataclasses.replace(self, run=uuid.uuid4().hex)
        storage.write(new.path("run", "permits", new.run), b"")
        return new

    def earlier_runs(self) -> list["Workspace"]:
        """Those that nothing has stopped: their launcher died."""
        return [dataclasses.replace(self, run=run) for run in self.names("run", "permits")]

    def request_stop(self) -> None:
        self.hasty_files.remove(self.path("run", "permits", self.run))

    def stop_requested(self, patient: bool = True) -> bool:
        return self.run not in storage.get_filesystem(self.target, patient).names(
            self.path("run", "permits")
        )

    def clear(self) -> None:
        """Removes all but the lock, which takes the empty folder with it."""
        # A mark must not outlast the files that it vouches for.
        order = {"plans": 0, "state": 1}
        for name in sorted(self.files.names(self.folder), key=lambda name: order.get(name, 2)):
            if name != "lock":
                self.files.remove_tree(self.path(name))

    @contextlib.contextmanager
    def locked(self) -> Iterator[Callable[[], bool]]:
        """Keeps a second build out. Gives a function that says whether the lock still holds."""
        with contextlib.ExitStack() as stack:
            try:
                still_held = stack.enter_context(self.files.lock(self.path("lock")))
            except BlockingIOError as error:
                raise BuildError(
                    f"Another build is writing {self.target}; wait for it to end"
                ) from error
            yield still_held
