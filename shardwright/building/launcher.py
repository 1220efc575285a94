"""Runs a build from start to end: plan, reuse what stands, write on Beam, commit."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Callable, Mapping, Sequence

from shardwright import checksums, manifest, storage
from shardwright.building import failures, plan, progress, publish, reuse, worker
from shardwright.building.commit import Commit, Expected
from shardwright.building.job import Job, stage_tasks
from shardwright.building.plan import PlannedShard
from shardwright.building.result import BuildResult
from shardwright.building.transforms import CommitDataset, WriteShards
from shardwright.building.workspace import IN_PLACE, Workspace
from shardwright.errors import BuildError, UsageError
from shardwright.manifest import Manifest, Skipped
from shardwright.running.runner import Runner
from shardwright.running.user_code import UserCode
from shardwright.schema import Field
from shardwright.settings import Settings
from shardwright.sources.base import Listing, Source
from shardwright.sources.input_file import describe
from shardwright.splitting import Fractions

_STOP_SECONDS = 10
_MOST_NAMED = 10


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
    show_progress: bool


def build(request: Request, runner: Runner) -> BuildResult:
    listing, target = request.listing, request.target
    _require_usable(request.source.root, target)
    rejected = _accept_rejected(request)
    items = listing.items
    if request.settings.split_fractions and not listing.dealt:
        items = plan.deal(items, Fractions.parse(request.settings.split_fractions))
    shards, notes = plan.make_plan(request.name, items, request.settings, listing.ordered)
    notes = [*listing.notes, *notes]
    recipe = reuse.recipe_digest(request.code, listing, request.fields, request.settings)
    workspace = Workspace(target)
    job = Job(request.source, request.fields, request.settings, workspace, recipe)
    plan_digest = checksums.digest([recipe, [(s.name, s.digest) for s in shards], rejected])

    seen = _version_of(target)
    if standing := reuse.standing_dataset(job, shards, plan_digest, request.overwrite):
        if workspace.files.has_files(workspace.folder) and not runner.dry_run:
            with workspace.locked():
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
        runner.wait_for_earlier_job(_job_record(workspace))
        workspace = workspace.for_writing()
        if workspace.in_place:
            workspace.mark(IN_PLACE)
            publish.withdraw(target)  # A commit that was cut off may have begun.
        job = dataclasses.replace(job, workspace=workspace)
        commit = Commit(
            name=request.name,
            workspace=workspace,
            settings=request.settings,
            fields=request.fields,
            expected=[Expected(s.split, s.name, job.shard_digest(s)) for s in shards],
            rejected=rejected,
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
        if not still_locked():
            raise BuildError(f"Another build took over {target} while this one was stalled")
        dataset = commit.run()
    if dropped := len(shards) - len(list(dataset.shards)):
        notes.append(f"Dropped {dropped} of the shards, since none of their inputs was kept.")
    kept = sum(receipt.shard.examples > 0 for receipt in reused.values())
    return BuildResult.of(target, dataset, kept, notes)


def _require_usable(root: str, target: str) -> None:
    source, output = (path if "://" in path else os.path.realpath(path) for path in (root, target))
    if f"{source}/".startswith(f"{output}/"):
        raise UsageError(f"The source {root} lies inside the dataset's own folder, {target}")
    for path in () if "://" in target else (pathlib.Path(target), *pathlib.Path(target).parents):
        if path.is_file():
            raise UsageError(f"Cannot build in {path}: it is a file, not a folder")


def _accept_rejected(request: Request) -> list[Skipped]:
    root = request.source.root
    rejected = sorted(Skipped(*each) for each in request.listing.rejected)
    if rejected and (request.settings.on_error != "skip" or not request.listing.items):
        lines = [f"{describe(root, path)}: {why}" for path, why in rejected[:_MOST_NAMED]]
        if len(rejected) > _MOST_NAMED:
            lines.append(f"... and {len(rejected) - _MOST_NAMED} more")
        hint = failures.SKIP_HINT if request.listing.items else "That leaves nothing to build."
        raise BuildError("\n".join([*lines, hint]))
    if not request.listing.items:
        raise BuildError(f"The builder found no inputs in {root}")
    return rejected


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
    workspace.files.remove_tree(workspace.path("run"))
    threads = runner.threads_in_each_process(len(shards))
    job = dataclasses.replace(job, threads=threads, remote=not runner.is_local)
    parcel = runner.ship(job, request.code, plans)
    transform = WriteShards(workspace, parcel, stage_tasks(job, shards))
    if commit_in_the_job:
        transform |= CommitDataset(
            commit_in_the_job, runner.ship(commit_in_the_job, request.code, plans)
        )
    bar = progress.shown(workspace, {shard.name: shard.count for shard in shards})
    try:
        with bar if request.show_progress and not commit_in_the_job else contextlib.nullcontext():
            runner.run(transform, len(shards), request.name, request.code, _job_record(workspace))
    except BaseException as error:
        if runner.is_local:
            worker.stop(workspace, _STOP_SECONDS)
        if isinstance(error, UsageError) or not isinstance(error, Exception):
            raise
        raise failures.first_cause(workspace, error) from error
