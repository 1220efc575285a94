"""Decides whether a planned build is written, resumed, reused or repaired."""

import os

from shardwright import storage
from shardwright.engine.launcher.jobs import Launch, locked, write_and_commit
from shardwright.engine.launcher.planning import BuildRequest, Prepared, prepared
from shardwright.engine.launcher.writing import write_in_order, write_shuffled
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest
from shardwright.formats.tfds.description import BaseDescription
from shardwright.readers import integrity
from shardwright.runners.runner import Runner
from shardwright.writer import repair, resume, stamps
from shardwright.writer.assembly import check_skipped_share
from shardwright.writer.result import BuildResult
from shardwright.writer.source_job import BuildPlan, SourceJob
from shardwright.writer.workspace import Workspace

DRY_RUN_NOTE = "This was a dry run: nothing was submitted or written."


def build(request: BuildRequest, runner: Runner) -> BuildResult:
    """Builds a dataset from a source, or resumes, reuses or repairs an earlier build of it."""
    with prepared(request, runner) as ready:
        return run(request, ready)


def run(request: BuildRequest, ready: Prepared) -> BuildResult:
    if request.repair:
        return _repair(ready)
    # The user's code may have read files of its own, so nothing shows that a shard is current.
    from_scratch = request.overwrite and bool(ready.plan.recorded["code"])
    return _build(ready, request.overwrite, from_scratch)


def _build(ready: Prepared, overwrite: bool, from_scratch: bool) -> BuildResult:
    plan, description, workspace, launch, notes = ready
    runner, target = launch.runner, workspace.target
    seen = _read_manifest(target)
    if not from_scratch and (dataset := resume.find_up_to_date_dataset(plan, workspace, overwrite)):
        return reuse(dataset, plan, description, workspace, launch, notes)
    if runner.dry_run:
        notes.append(DRY_RUN_NOTE)
        return BuildResult.planned(target, plan.shards, plan.rejected, notes)
    with locked(workspace, runner):
        if from_scratch:
            workspace.files.remove_tree(workspace.path("receipts"))
        elif _read_manifest(target) != seen:  # The job of an earlier launch may have committed.
            if not (dataset := resume.find_up_to_date_dataset(plan, workspace, overwrite=True)):
                raise BuildError(f"Another build has just written {target}; run this one again")
            workspace.clear()
            return BuildResult.of(target, dataset, len(list(dataset.shards)), notes)
        workspace = workspace.for_a_new_run().for_writing()
        if plan.shuffle_seed is None:
            kept = write_in_order(plan, description, workspace, launch)
        else:
            kept = 0
            write_shuffled(plan, description, workspace, launch)
        if runner.makes_template:
            notes.append("Wrote the template. Its job, when run, writes and commits the dataset.")
            return BuildResult.planned(target, plan.shards, plan.rejected, notes)
        dataset = manifest.load(target)
    stamps.save(target, dataset, plan)
    if plan.shuffle_seed is None and (dropped := len(plan.shards) - len(list(dataset.shards))):
        notes.append(f"Dropped {dropped} of the shards, since none of their inputs was kept.")
    return BuildResult.of(target, dataset, kept, notes)


def reuse(
    dataset: Manifest,
    plan: BuildPlan,
    description: BaseDescription,
    workspace: Workspace,
    launch: Launch,
    notes: list[str],
) -> BuildResult:
    check_skipped_share(dataset, plan.recipe.settings, None)
    if not launch.runner.dry_run:
        # A kill in the very last step of a build leaves its workspace behind, perhaps empty.
        if workspace.files.has_files(workspace.folder) or os.path.isdir(workspace.folder):
            with locked(workspace, launch.runner):
                workspace.clear()
        if launch.runner.makes_template:  # Whoever asked for a template expects to find one.
            launch.runner.run_nothing(launch.name)
        # The shards can be valid although the docstring or the supervised keys have changed.
        if changed := description.refresh(dataset):
            notes.append(f"Updated {' and '.join(changed)} to the builder's description.")
    return BuildResult.of(workspace.target, dataset, len(list(dataset.shards)), notes)


def _repair(ready: Prepared) -> BuildResult:
    plan, description, workspace, launch, notes = ready
    target = workspace.target
    if _read_manifest(target) is None:
        raise BuildError(f"There is no dataset to repair in {target}; build it without --repair")
    if plan.shuffle_seed is not None:  # A shuffled shard needs every input.
        dataset = manifest.load(target).with_all_skipped(target)
        _require_same_plan(plan, dataset, target)
        if not resume.has_same_content(plan, dataset):
            raise BuildError(f"{target} was built from files whose content has since changed")
        return _build(ready, overwrite=True, from_scratch=False)
    with locked(workspace, launch.runner):
        dataset = manifest.load(target).with_all_skipped(target)
        _require_same_plan(plan, dataset, target)
        broken = list(integrity.damaged_files(target, dataset))
        is_valid = not broken and not integrity.metadata_problems(target, dataset)
        workspace.clear()
        workspace = workspace.for_a_new_run()
        tasks = plan.stage(workspace, repair.shards_to_rebuild(dataset, broken, plan.shards))
        committer = repair.RepairCommitter(
            broken,
            {task.name: task.digest for task in tasks},
            {} if is_valid else description.metadata(dataset),
            dataset.plan_digest,
        )
        write_and_commit(SourceJob(plan.recipe), tasks, committer, workspace, launch)
    return BuildResult.of(target, dataset, len(list(dataset.shards)) - len(broken), notes)


def _require_same_plan(plan: BuildPlan, dataset: Manifest, target: str) -> None:
    if difference := resume.plan_difference(plan, dataset):
        raise BuildError(f"{target} {difference}, and a repair needs the same ones.")


def _read_manifest(target: str) -> bytes | None:
    try:
        return storage.read(storage.join(target, manifest.FILE_NAME))
    except FileNotFoundError:
        return None
