"""The steps of every job that writes: find, compare, lock, check again, run, commit and report.

A job supplies the comparison, whose result is a `Decision`. `WriteDataset` has no launcher that
could hold the lock throughout, so its graph takes it to `begin`, to `plan` and to `end`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from shardwright import storage
from shardwright.engine.options import BuildOptions
from shardwright.errors import BuildError, DatasetError, UsageError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, Skipped
from shardwright.schema.field import is_utf8
from shardwright.storage import checksums
from shardwright.util.terminal import sample_names, tell
from shardwright.writer import commit, crash_log, worker
from shardwright.writer.job import Committer, Proof
from shardwright.writer.keyed.planning import Planner, SortedPlan, Summaries, plan_once
from shardwright.writer.monitor import Activity
from shardwright.writer.result import BuildResult, SizedShard, sizes_of
from shardwright.writer.updating import versions
from shardwright.writer.workspace import COMMITTED, PUBLISHING, Workspace

if TYPE_CHECKING:
    from shardwright.runners.runner import Runner


@dataclasses.dataclass(frozen=True)
class Stored:
    """What a job found in its target folder.

    Attributes:
      marker: the name of the file that a commit writes last.
      content: what that file held, if it was there.
    """

    folder: str
    marker: str
    content: bytes | None

    @classmethod
    def read(cls, folder: str, marker: str = manifest.FILE_NAME) -> Stored:
        try:
            return cls(folder, marker, storage.read(storage.join(folder, marker)))
        except FileNotFoundError:
            return cls(folder, marker, None)

    @property
    def dataset(self) -> Manifest | None:
        """The finished dataset, if there is one that can be read."""
        return self._found if isinstance(self._found, Manifest) else None

    @property
    def obstacle(self) -> str | None:
        """Says what else is in the folder, in the words of `writer.differences`."""
        return self._found if isinstance(self._found, str) else None

    @functools.cached_property
    def _found(self) -> Manifest | str | None:
        if self.content is not None:
            try:
                return manifest.load(self.folder).with_all_skipped(self.folder)
            except DatasetError as error:
                return f"cannot be read ({error})"
        is_taken = Workspace(self.folder).is_target_taken()
        return "holds files that are not a Shardwright dataset" if is_taken else None

    def refusal(self, difference: str, advice: str = "") -> BuildError:
        message = f"{self.folder} {difference}. Pass --overwrite to replace it. {advice}"
        return BuildError(message.rstrip())


class Written(NamedTuple):
    """What a job knows only once it has run.

    Attributes:
      reused: how many shards of the result it did not have to write, or None for all.
    """

    reused: int | None = 0
    notes: Sequence[str] = ()
    changes: dict[str, int] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decision:
    """What a job will do about what is stored.

    Attributes:
      write: runs and commits the job under the lock. It is None if what is stored is up to date.
      shards: those that it would give each split, as far as it knows. A dry run reports them.
      rejected: the inputs that it already knows that it will skip.
      changes: as in `BuildResult`.
      conclude: runs on the launcher once the dataset is there, and returns more notes.
      describe: stands in for the manifest, if the job writes something else than a dataset.
    """

    write: Callable[[Workspace], Written] | None
    shards: Mapping[str, Sequence[SizedShard]] = dataclasses.field(default_factory=dict)
    rejected: Sequence[Skipped] = ()
    notes: Sequence[str] = ()
    changes: dict[str, int] | None = None
    conclude: Callable[[Manifest], Sequence[str]] | None = None
    describe: Callable[[str], BuildResult] | None = None


def find(
    target: str, source: str | None, dry_run: bool, marker: str = manifest.FILE_NAME
) -> Stored:
    """Completes what earlier jobs left undone, and returns what is then in the folder `target`."""
    _check_target(target, source)
    workspace = Workspace(target)
    if commit.is_interrupted(target):
        if dry_run:
            raise BuildError(f"The commit of {target} was interrupted; a real run will finish it")
        with workspace.locked():
            if commit.finish_interrupted(workspace):  # Else its own build has just finished it.
                workspace.clear()
    if not dry_run:
        remove_source_text(target)
    return Stored.read(target, marker)


def remove_source_text(target: str) -> None:
    """It says so at once, since the job may go on to fail."""
    for note in versions.remove_source_text(target):
        tell(f"Note: {note}")


def run(
    stored: Stored, compare: Callable[[Stored], Decision], options: BuildOptions, name: str
) -> BuildResult:
    """Takes a job from what `find` returned to its result. `compare` raises to refuse the job."""
    runner, workspace = options.runner, Workspace(stored.folder, flushes=not options.no_flush)
    decision = compare(stored)
    written = Written(reused=None)
    if decision.write and runner.dry_run:
        note = "This was a dry run: nothing was submitted or written."
        return _preview(stored.folder, decision, [note])
    # A kill in the very last step of a build leaves its workspace behind, perhaps empty.
    if decision.write or (not runner.dry_run and _exists(workspace)):
        with _locked(workspace, runner):
            now = Stored.read(stored.folder, stored.marker)
            if now != stored:  # Another build, or the job of an earlier launch, has committed.
                decision = compare(now)
            if decision.write:
                workspace = workspace.for_a_new_run()
                workspace.begin_run()
                written = decision.write(workspace)
                if runner.makes_template:
                    note = "Wrote the template. Its job, when run, writes and commits the dataset."
                    return _preview(stored.folder, decision, [*written.notes, note])
            if not workspace.clear():
                written = written._replace(notes=[*written.notes, *_notes_on_kept(workspace)])
    if runner.makes_template and not runner.dry_run:  # Whoever asked for one expects to find it.
        runner.run_nothing(name)
    return _report(stored.folder, decision, written, runner.dry_run)


def begin(workspace: Workspace, overwrite: bool) -> None:
    """Starts a job that has no launcher, unless it has started. Its permit stands in for the lock.

    It stops any earlier pipeline, since nothing shows whether that one is still running.
    """
    with workspace.in_turn(is_needless=workspace.has_permit):
        if workspace.has_permit():
            return
        # If a runner's retry could take the permit back, two pipelines would stop each other.
        if _overtaken(workspace) in workspace.names("state"):
            raise BuildError(f"A later pipeline has begun to write {workspace.target}")
        commit.finish_interrupted(workspace)
        stored = Stored.read(workspace.target)
        if stored.obstacle and not overwrite:
            raise BuildError(
                f"{stored.folder} {stored.obstacle}. Pass overwrite=True to replace it."
            )
        for earlier in workspace.earlier_runs():
            if not earlier.has_reached(PUBLISHING):  # Else the stored dataset may be its own.
                workspace.mark(_overtaken(earlier))
            earlier.revoke_permit()
        workspace.discard("plans", "receipts", "dataset")
        workspace.begin_run()


def plan(workspace: Workspace, planner: Planner, summaries: Summaries) -> SortedPlan:
    """Plans the shards of such a job. The lock keeps its plan from replacing a later job's."""
    given = checksums.digest(sorted((split, each.encoded) for split, each in summaries.items()))
    with workspace.in_turn(is_needless=lambda: not workspace.has_permit()):
        Activity(workspace, "The plan").check_permit()
        # Each job of a template has the same run, so this may be another job and not a retry.
        if not workspace.has_reached(given):
            if workspace.has_reached(PUBLISHING) or workspace.has_reached(COMMITTED):
                workspace.revoke_permit()
                raise BuildError(
                    f"An earlier attempt at this pipeline began to commit other examples to "
                    f"{workspace.target}. Run it again."
                )
            workspace.reach(given)
        return plan_once(planner, summaries, workspace)


def end(workspace: Workspace, committer: Committer, proof: Proof) -> None:
    """Commits such a job. A second attempt waits for the first, and finds the commit done."""
    with workspace.in_turn():
        # If a later pipeline has begun, this one has succeeded only if its result is stored.
        if workspace.has_permit() or not worker.is_proven(workspace, proof):
            commit_it = functools.partial(committer.commit, workspace)
            worker.commit_once(commit_it, proof, workspace, is_retried=True)
        workspace.remove_runs(is_local=True)
        if workspace.earlier_runs() in ([], [workspace]) and not workspace.clear():
            for note in _notes_on_kept(workspace):
                tell(f"Note: {note}")


def _notes_on_kept(workspace: Workspace) -> list[str]:
    notes = [
        f"The bucket refuses to delete {workspace.folder}, as a retention policy does. The result "
        "does not need it, and the same command removes it once the bucket allows that."
    ]
    dataset = manifest.find(workspace.target)
    strays = commit.stray_shards(workspace.target, dataset) if dataset else []
    if strays:
        notes.append(
            f"It also keeps {sample_names(strays)} in {workspace.target}. They are not part of "
            "the dataset, so do not read its shards by a pattern until you have deleted them."
        )
    return notes


def _overtaken(workspace: Workspace) -> str:
    return f"overtaken-{workspace.run}"


def _check_target(target: str, source: str | None) -> None:
    """Raises if a commit to `target` would destroy the source, or could not be made."""
    if not is_utf8(target):
        raise UsageError(f"Cannot build in {target}: TFDS needs a folder whose name is UTF-8")
    if source and f"{_resolved(source)}/".startswith(f"{_resolved(target)}/"):
        raise UsageError(f"The source {source} lies inside the dataset's own folder, {target}")
    if storage.get_filesystem(target).remote:
        return
    if os.path.islink(target):  # A commit would replace the link, and leave what it leads to.
        raise UsageError(f"{target} is a link. Link a folder above it instead")
    for path in (pathlib.Path(target), *pathlib.Path(target).parents):
        if path.is_file():
            raise UsageError(f"Cannot build in {path}: it is a file, not a folder")


def _resolved(path: str) -> str:
    return path if storage.get_filesystem(path).remote else os.path.realpath(path)


def _exists(workspace: Workspace) -> bool:
    return workspace.files.has_files(workspace.folder) or os.path.isdir(workspace.folder)


@contextlib.contextmanager
def _locked(workspace: Workspace, runner: Runner) -> Iterator[None]:
    """Keeps other builds out, and waits for any job that an earlier run left running."""
    with workspace.locked():
        runner.wait_for_earlier_job(workspace.job_record)
        for earlier in workspace.earlier_runs():
            names = sample_names(crash_log.inputs_in_flight(earlier))
            if names:
                tell(f"Note: an earlier run ended abruptly, while it was reading {names}.")
            crash_log.remove(earlier)
        yield


def _preview(target: str, decision: Decision, notes: Sequence[str]) -> BuildResult:
    return BuildResult(
        path=target,
        splits={split: sizes_of(shards) for split, shards in decision.shards.items()},
        skipped=tuple(decision.rejected),
        notes=(*decision.notes, *notes),
        committed=False,
        changes=decision.changes,
    )


def _report(target: str, decision: Decision, written: Written, dry_run: bool) -> BuildResult:
    notes = [*decision.notes, *written.notes]
    if decision.describe:
        result = decision.describe(target)
    else:
        dataset = manifest.load(target)
        result = BuildResult.of(target, dataset)
        if decision.conclude and not dry_run:
            notes += decision.conclude(dataset)
    count = sum(split["shards"] for split in result.splits.values())
    reused = count if written.reused is None else min(count, written.reused)
    return dataclasses.replace(
        result,
        shards_written=count - reused,
        shards_reused=reused,
        notes=(*notes, *result.notes),
        changes=written.changes or decision.changes,
    )
