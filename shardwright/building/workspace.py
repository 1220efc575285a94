"""The folder where an unfinished build keeps its state, and through which its parts talk.

    <version>.unfinished/
      dataset/     the shards, until the commit
      plans/       each shard's items, and the job for remote workers
      receipts/    one for each finished shard
      fingerprints/  of each finished shard's examples, for finding duplicates
      state/       marks that outlast a run
      run/         what lasts for one run only: progress, failures, the signal to stop

TFDS passes over it, since its name is not a version. On GCS, where moving an object copies it,
a new dataset's shards go straight to the version folder; only a replacement is staged.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from shardwright import manifest, storage
from shardwright.errors import BuildError

IN_PLACE = "in-place"  # What lies in the version folder is this build's.
REPLACING = "replacing"  # The old dataset is gone, and the staged one is being copied over it.


@dataclasses.dataclass(frozen=True)
class Workspace:
    target: str  # The version folder.
    in_place: bool = False

    @property
    def folder(self) -> str:
        return f"{self.target}.unfinished"

    @property
    def output(self) -> str:
        return self.target if self.in_place else self.path("dataset")

    @property
    def files(self) -> storage.Storage:
        return storage.of(self.target)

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

    def request_stop(self) -> None:
        if not self.stop_requested():
            storage.write(self.path("run", "stop", "now"), b"")

    def stop_requested(self) -> bool:
        return bool(self.names("run", "stop"))

    def clear(self) -> None:
        """Removes all but the lock, which takes the empty folder with it."""
        for name in sorted(self.files.names(self.folder), key=lambda name: name != "plans"):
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
