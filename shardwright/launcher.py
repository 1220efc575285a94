"""Runs a build from start to end: plan, reuse what stands, write on Beam, commit."""

import contextlib
import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence

from shardwright import storage
from shardwright.errors import BuildError, UsageError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest
from shardwright.readers import integrity
from shardwright.runners import fingerprint
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import UserCode
from shardwright.schema.field import Field
from shardwright.settings import Settings
from shardwright.sources.base import Listing, Source
from shardwright.sources.hooks import hooks_of
from shardwright.splits import Fractions
from shardwright.storage import checksums
from shardwright.storage.input_file import locate
from shardwright.terminal import sample_names, tell
from shardwright.transforms import CommitDataset, WriteShards
from shardwright.writer import (
    failures,
    plan,
    progress,
    publish,
    repair,
    reuse,
    skipping,
    traces,
    worker,
)
from shardwright.writer.commit import Commit, Expected
from shardwright.writer.job import Job, stage_tasks
from shardwright.writer.plan import PlannedShard
from shardwright.writer.result import BuildResult
from shardwright.writer.workspace import IN_PLACE, Workspace

_STOP_SECONDS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    name: str
    target: str  # The version folder.
    source: Source
    code: UserCode
    listing: Listing
    fields: tuple[Field, ...]
    settings: Settings
    metadata: Callable[[Manifest], Mapping[str, bytes]]
    overwrite: bool
    repair: bool
    show_progress: bool


def build(request: Request, runner: Runner) -> BuildResult:
    with fingerprint.fingerprinted(request.source, request.code) as live:
        recipe = reuse.recipe_digest(
            request.code, live, request.listing, request.fields, request.settings
        )
        return _build(request, runner, recipe)


def _build(request: Request, runner: Runner, recipe: str) -> BuildResult:
    listing, target = request.listing, request.target
    _require_usable(request.source.root, target)
    _refuse_own_output(request.source.root, listing, target)
    rejected = skipping.accept_rejected(request.source.root, listing, request.settings)
    items = listing.items
    if request.settings.split_fractions and not listing.dealt:
        items = plan.assign_splits(items, Fractions.parse(request.settings.split_fractions))
    shards, notes = plan.make_plan(request.name, items, request.settings, listing.ordered)
    notes = [*listing.notes, *notes]
    workspace = Workspace(target)
    job = Job(request.source, request.fields, request.settings, workspace, recipe)
    plan_digest = checksums.digest([recipe, [(s.name, s.digest) for s in shards], rejected])

    if manifest.locate(target) != target and not runner.dry_run:
        with workspace.locked():
            if manifest.locate(target) != target:  # Else its own build has just finished it.
                publish.finish_cut_off(workspace)
    seen = _version_of(target)
    if request.repair:
        return _repair(request, job, shards, plan_digest, runner, notes)
    if standing := reuse.find_up_to_date_dataset(job, shards, plan_digest, request.overwrite):
        skipping.require_few(standing, request.settings, None)
        # A kill in the very last step leaves the workspace there, and empty.
        is_left = workspace.files.has_files(workspace.folder) or os.path.isdir(workspace.folder)
        if is_left and not runner.dry_run:
            with workspace.locked():
                _take_over(workspace, runner)
                workspace.clear()
        if runner.makes_template and not runner.dry_run:
            runner.run_nothing(request.name)  # Whoever asked for a template expects to find one.
        return BuildResult.of(target, standing, len(list(standing.shards)), notes)
    if runner.dry_run:
        notes.append("A dry run: nothing was submitted or written.")
        return BuildResult.planned(target, shards, rejected, notes)

    with workspace.locked() as still_locked:
        if _version_of(target) != seen:
            raise BuildError(f"Another build has just written {target}; run this one again")
        _take_over(workspace, runner)
        workspace = workspace.for_writing().for_a_new_run()
        if workspace.in_place:
            workspace.mark(IN_PLACE)
        publish.withdraw(workspace.output)  # A commit that was cut off may have begun.
        job = dataclasses.replace(job, workspace=workspace)
        commit = Commit(
            name=request.name,
            workspace=workspace,
            settings=request.settings,
            fields=request.fields,
            expected=[Expected(s.split, s.name, job.shard_digest(s)) for s in shards],
            rejected=rejected,
            incidental=hooks_of(request.source).incidental,
            plan_digest=plan_digest,
            metadata=request.metadata,
        )
        reused = reuse.finished_shards(job, shards)
        pending = [shard for shard in shards if shard.name not in reused]
        if runner.makes_template:
            _write(request, job, pending, runner, commit)
            notes.append("Wrote the template. Its job, when run, writes and commits the dataset.")
            return BuildResult.planned(target, shards, rejected, notes)
        if pending:
            _write(request, job, pending, runner)
        _require_lock(still_locked, target)
        dataset = commit.run()
    if dropped := len(shards) - len(list(dataset.shards)):
        notes.append(f"Dropped {dropped} of the shards, since none of their inputs was kept.")
    kept = sum(receipt.shard.examples > 0 for receipt in reused.values())
    return BuildResult.of(target, dataset, kept, notes)


def _repair(
    request: Request,
    job: Job,
    shards: Sequence[PlannedShard],
    plan_digest: str,
    runner: Runner,
    notes: list[str],
) -> BuildResult:
    if request.overwrite or runner.makes_template or runner.dry_run:
        raise UsageError("repair goes with neither overwrite, a template nor a dry run")
    target, workspace = request.target, job.workspace
    if _version_of(target) is None:
        raise BuildError(f"There is no dataset to repair in {target}; build it without --repair")
    with workspace.locked() as still_locked:
        dataset = manifest.load(target)
        if difference := reuse.other_recipe(job, plan_digest, dataset):
            raise BuildError(f"{target} {difference}, and a repair needs the same ones.")
        broken = list(integrity.damaged_files(target, dataset))
        rebuilt = repair.to_rebuild(dataset, broken, shards)
        _take_over(workspace, runner)
        workspace.clear()
        if rebuilt:
            job = dataclasses.replace(job, workspace=workspace.for_a_new_run())
            _write(request, job, rebuilt, runner)
        _require_lock(still_locked, target)
        is_sound = not broken and not integrity.metadata_problems(target, dataset)
        repair.replace(job, broken, rebuilt, {} if is_sound else request.metadata(dataset))
        workspace.clear()
    return BuildResult.of(target, dataset, len(list(dataset.shards)) - len(broken), notes)


def _take_over(workspace: Workspace, runner: Runner) -> None:
    """Waits for a job that an earlier run left going, and says where one died."""
    runner.wait_for_earlier_job(_job_record(workspace))
    for earlier in workspace.earlier_runs():
        if at_hand := traces.inputs_in_flight(earlier):
            tell(
                f"Note: an earlier run ended abruptly, while it was reading {sample_names(at_hand)}."
            )
        traces.forget(earlier)


def _require_lock(still_locked: Callable[[], bool], target: str) -> None:
    if not still_locked():
        raise BuildError(f"Another build took over {target} while this one was stalled")


def _require_usable(root: str, target: str) -> None:
    source, output = (path if "://" in path else os.path.realpath(path) for path in (root, target))
    if f"{source}/".startswith(f"{output}/"):
        raise UsageError(f"The source {root} lies inside the dataset's own folder, {target}")
    if os.path.islink(target):  # A commit would replace the link, and leave what it leads to.
        raise UsageError(f"{target} is a link. Link a folder above it instead")
    for path in () if "://" in target else (pathlib.Path(target), *pathlib.Path(target).parents):
        if path.is_file():
            raise UsageError(f"Cannot build in {path}: it is a file, not a folder")


def _refuse_own_output(root: str, listing: Listing, target: str) -> None:
    home = target.rsplit("/", 2)[0] + "/"  # It holds every format and version of this dataset.
    if not home.startswith(f"{root}/"):
        return
    for file in (file for item in listing.items for file in item.files):
        if locate(root, file.path).startswith(home):
            raise UsageError(
                f"{locate(root, file.path)} is part of this dataset, and would be taken for its "
                "input. Choose a --data-dir outside the source"
            )


def _version_of(target: str) -> bytes | None:
    try:
        return storage.read(storage.join(target, manifest.FILE_NAME))
    except FileNotFoundError:
        return None


def _job_record(workspace: Workspace) -> str:
    return workspace.path("state", "dataflow-job")


def _write(
    request: Request,
    job: Job,
    shards: Sequence[PlannedShard],
    runner: Runner,
    commit_in_the_job: Commit | None = None,
) -> None:
    workspace, plans = job.workspace, job.workspace.path("plans")
    threads = runner.threads_in_each_process(len(shards))
    job = dataclasses.replace(job, threads=threads, remote=not runner.is_local)
    parcel = runner.ship(job, request.code, plans)
    transform = WriteShards(workspace, parcel, stage_tasks(job, shards))
    if commit_in_the_job:
        transform |= CommitDataset(
            commit_in_the_job, runner.ship(commit_in_the_job, request.code, plans)
        )
    bar = progress.shown(workspace, {shard.name: shard.count for shard in shards})
    look = functools.partial(traces.require_no_death, workspace)
    is_shown = request.show_progress and not commit_in_the_job
    with traces.wanted(workspace):
        try:
            with bar if is_shown else contextlib.nullcontext():
                record = _job_record(workspace)
                runner.run(transform, len(shards), request.name, request.code, record, look)
        except BaseException as error:
            if runner.is_local:
                worker.stop(workspace, _STOP_SECONDS)
            if not isinstance(error, Exception):
                raise
            raise failures.first_cause(workspace, error) from error
