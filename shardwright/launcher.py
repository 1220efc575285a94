"""The launcher: the process that plans a job, holds its lock, starts it on Beam and waits."""

import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardwright import forking, storage
from shardwright.errors import BuildError, DatasetError, ShardwrightError, UsageError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest
from shardwright.formats.tfds.description import BaseDescription
from shardwright.readers import integrity
from shardwright.runners import fingerprint, preflight, shared_state
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import UserCode, find_user_code
from shardwright.schema.field import is_utf8
from shardwright.settings import Settings
from shardwright.sources.base import Listing, Source, loader_of
from shardwright.splits import Fractions
from shardwright.storage import spool
from shardwright.storage.input_file import locate
from shardwright.terminal import sample_names, tell
from shardwright.transforms import (
    CommitDataset,
    KeyedWrite,
    ReadPlan,
    WriteShards,
    WriteShuffledShards,
)
from shardwright.writer import commit, crash_log, progress, repair, resume
from shardwright.writer.assembly import DatasetCommitter, ExpectedShard, check_skipped_share
from shardwright.writer.forked_loading import ForkedLoading, has_tiny_blocks
from shardwright.writer.job import Committer, Job, Task, stage_tasks
from shardwright.writer.keyed import shuffling
from shardwright.writer.keyed.job import KeyedCommitter, KeyedJob, runs_folder
from shardwright.writer.plan import assign_splits, make_plan
from shardwright.writer.recipe import Features, Recipe, accept_rejected, infer_schema, list_inputs
from shardwright.writer.result import BuildResult
from shardwright.writer.source_job import BuildPlan, SourceJob
from shardwright.writer.updating import stamps
from shardwright.writer.worker import Worker, is_committed
from shardwright.writer.workspace import Workspace

DRY_RUN_NOTE = "This was a dry run: nothing was submitted or written."

_STOP_SECONDS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """How to run a job on Beam."""

    name: str
    runner: Runner
    code: UserCode = dataclasses.field(default_factory=UserCode)
    timeout: float = Settings.item_timeout
    show_progress: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildRequest:
    source: Source
    features: Features
    description: BaseDescription  # It names the dataset and its version folder.
    settings: Settings
    overwrite: bool = False
    repair: bool = False
    show_progress: bool = False


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A build whose inputs are listed and whose shards are planned."""

    plan: BuildPlan
    description: BaseDescription
    workspace: Workspace
    launch: Launch
    notes: list[str]


def build(request: BuildRequest, runner: Runner) -> BuildResult:
    """Builds a dataset from a source, or resumes, reuses or repairs an earlier build of it."""
    with prepared(request, runner) as ready:
        return run(request, ready)


@contextlib.contextmanager
def prepared(request: BuildRequest, runner: Runner) -> Iterator[Prepared]:
    source, settings, target = request.source, request.settings, request.description.folder
    code = find_user_code(source)
    if not runner.is_local:
        data_dir = target.rsplit("/", 3)[0]
        preflight.require_none(preflight.problems(runner, source, code, source.root, data_dir))
    launch = Launch(
        name=request.description.name,
        runner=runner,
        code=code,
        timeout=settings.item_timeout,
        show_progress=request.show_progress,
    )
    with contextlib.ExitStack() as stack:
        stack.callback(spool.release)
        listing, declared = list_inputs(source, request.features)
        if request.show_progress and listing.summary:
            tell("\n".join(listing.summary))
        fields = infer_schema(listing, declared)
        description = request.description.with_features(fields, declared)
        recipe = Recipe(
            source.root, loader_of(source, listing), listing.processing, fields, settings
        )
        code_digests = stack.enter_context(fingerprint.of_code(source, code))
        plan, notes = _plan(recipe, listing, description, code_digests)
        notes += shared_state.warnings(source, code)
        workspace = Workspace(target)
        if not runner.dry_run:
            finish_interrupted_commit(workspace)
        if request.repair and (request.overwrite or runner.makes_template or runner.dry_run):
            raise UsageError("repair goes with neither overwrite, a template nor a dry run")
        yield Prepared(plan, description, workspace, launch, notes)


def run(request: BuildRequest, ready: Prepared) -> BuildResult:
    arguments = ready.plan, ready.description, ready.workspace, ready.launch, ready.notes
    if request.repair:
        return _repair(*arguments)
    # The user's code may have read files of its own, so nothing shows that a shard is current.
    from_scratch = request.overwrite and bool(ready.plan.recorded["code"])
    return _build(*arguments, request.overwrite, from_scratch)


@contextlib.contextmanager
def locked(workspace: Workspace, runner: Runner) -> Iterator[None]:
    """Keeps other builds out, and waits for any job that an earlier run left running."""
    with workspace.locked():
        runner.wait_for_earlier_job(_job_record(workspace))
        for earlier in workspace.earlier_runs():
            if inputs := crash_log.inputs_in_flight(earlier):
                names = sample_names(inputs)
                tell(f"Note: an earlier run ended abruptly, while it was reading {names}.")
            crash_log.remove(earlier)
        yield


def write_and_commit(
    job: Job, tasks: Sequence[Task], committer: Committer, workspace: Workspace, launch: Launch
) -> None:
    """Runs the tasks and the commit on Beam. The caller holds the lock, and has begun a run."""
    runner = launch.runner
    if not tasks and not runner.makes_template:  # A commit alone is not worth a job.
        committer.commit(workspace)
        workspace.clear()
        return
    on_cluster, plans = not runner.is_local, workspace.path("plans")
    threads = runner.threads_in_each_process(len(tasks))
    worker = Worker(job, workspace, threads, launch.timeout, on_cluster)
    with contextlib.ExitStack() as stack:
        for_writing = stack.enter_context(runner.ship(worker, launch.code, plans))
        for_commit = stack.enter_context(runner.ship(committer, launch.code, plans))
        graph = (
            ReadPlan(stage_tasks(workspace, tasks))
            | WriteShards(workspace, for_writing)
            | CommitDataset(workspace, for_commit, committer.proof, on_cluster)
        )
        pipeline = runner.new_pipeline(launch.name, len(tasks))
        pipeline | graph
        if launch.show_progress and not runner.makes_template:
            sizes = {task.name: task.size for task in tasks}
            stack.enter_context(progress.progress_bar(workspace, sizes))
        run_pipeline(pipeline, worker, workspace, launch)
    if not runner.makes_template:
        require_committed(workspace, committer)
        workspace.clear()


def run_pipeline(pipeline: Any, worker: Worker, workspace: Workspace, launch: Launch) -> Any:
    """Runs a pipeline that writes shards, and returns Beam's result."""
    check = functools.partial(crash_log.check_workers, workspace)
    with watched(worker, workspace, launch.runner.is_local):
        return launch.runner.execute(pipeline, launch.code, _job_record(workspace), check)


@contextlib.contextmanager
def watched(worker: Worker, workspace: Workspace, is_local: bool) -> Iterator[None]:
    """If the block fails, this stops the local workers, and raises the first cause."""
    with crash_log.enabled(workspace):
        try:
            yield
        except BaseException as error:
            if is_local:
                worker.stop(_STOP_SECONDS)
            if not isinstance(error, Exception):
                raise
            raise progress.first_cause(workspace, error) from error


def require_committed(workspace: Workspace, committer: Committer) -> None:
    if not is_committed(workspace, committer.proof):
        raise BuildError(
            f"The Beam job ended, but nothing was committed to {workspace.target}. The workers "
            "and the launcher must see the same storage."
        )


def collect(
    graph: Callable[[Any, int, str], Any], shards: Sequence[Any], reads: str, launch: Launch
) -> list[Any]:
    """Runs a job that only reads the folder `reads`, and returns its result for each shard.

    `graph` takes the payload of `shards`, their number, and the path for its results.
    """
    runner = launch.runner
    check_side_job(launch, reads)
    # Remote workers may share nothing with the launcher except the dataset's own storage.
    home = tempfile.gettempdir() if runner.is_local else runner.option("temp_location")
    scratch = storage.join(home or reads.rpartition("/")[0], f".shardwright-{uuid.uuid4().hex}")
    path = storage.join(scratch, "results.json")
    try:
        with runner.ship(shards, launch.code, scratch) as payload:
            runner.run(graph(payload, len(shards), path), len(shards), launch.name)
    except ShardwrightError:
        raise
    except Exception as error:
        raise BuildError(f"The Beam job failed: {error}") from error
    else:
        outcomes = [outcome for _, outcome in sorted(json.loads(storage.read(path)))]
    finally:
        storage.get_filesystem(scratch).remove_tree(scratch)
    for outcome in outcomes:
        if "damage" in outcome:
            raise DatasetError(outcome["damage"])
    return [outcome["result"] for outcome in outcomes]


def check_side_job(launch: Launch, reads: str, writes: str | None = None) -> None:
    """Runs the preflight checks of a job that is not a build."""
    runner = launch.runner
    if runner.makes_template or runner.dry_run:
        raise UsageError(f"`{launch.name}` has no template and no dry run")
    if not runner.is_local:
        preflight.require_none(preflight.problems(runner, None, launch.code, reads, writes))


def _plan(
    recipe: Recipe, listing: Listing, description: BaseDescription, code: Sequence[str]
) -> tuple[BuildPlan, list[str]]:
    settings = recipe.settings
    check_target(recipe.root, description.folder)
    _reject_own_output(recipe.root, listing, description.folder)
    rejected = accept_rejected(recipe.root, listing, settings)
    items = listing.items
    if settings.split_fractions and not listing.dealt:
        items = assign_splits(items, Fractions.parse(settings.split_fractions))
    shards, notes = make_plan(description.name, items, settings, listing.ordered)
    digest, recorded = recipe.digest(listing, code), recipe.recorded(listing, code)
    plan = BuildPlan(recipe, digest, shards, rejected, listing.shuffle_seed, recorded)
    return plan, [*listing.notes, *notes]


def _build(
    plan: BuildPlan,
    description: BaseDescription,
    workspace: Workspace,
    launch: Launch,
    notes: list[str],
    overwrite: bool,
    from_scratch: bool,
) -> BuildResult:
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
            kept = _write_in_order(plan, description, workspace, launch)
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


def _write_in_order(
    plan: BuildPlan, description: BaseDescription, workspace: Workspace, launch: Launch
) -> int:
    """Writes and commits the planned shards. Returns how many an earlier run had written."""
    committer = DatasetCommitter(
        name=description.name,
        settings=plan.recipe.settings,
        fields=plan.recipe.fields,
        expected=[ExpectedShard(s.split, s.name, plan.task_digest(s)) for s in plan.shards],
        rejected=plan.rejected,
        incidental=plan.recipe.processing.incidental,
        plan_digest=plan.digest(),
        metadata=description.metadata,
        recipe=plan.recorded,
    )
    reused = resume.valid_receipts(plan, workspace)
    tasks = plan.stage(workspace, [shard for shard in plan.shards if shard.name not in reused])
    with source_job(plan, tasks, launch) as job:
        write_and_commit(job, tasks, committer, workspace, launch)
    return sum(receipt.shards[0].examples > 0 for receipt in reused.values())


def write_shuffled(
    plan: BuildPlan,
    description: BaseDescription,
    workspace: Workspace,
    launch: Launch,
    history: Sequence[Any] = (),
) -> None:
    """Every shard depends on every input, so nothing of an earlier run can be used."""
    runner, recipe, plans = launch.runner, plan.recipe, workspace.path("plans")
    for name in ("sorted", "splits", "receipts"):
        workspace.files.remove_tree(workspace.path(name))
    tasks = shuffling.stage_loading(plan, workspace)
    job = KeyedJob(description.name, recipe.fields, recipe.settings, plan.digest(), False)
    committer = shuffling.ShuffledCommitter(
        KeyedCommitter(job, list(tasks), recipe.fields, description.metadata),
        {task.name: task.digest for its in tasks.values() for task in its},
        plan.rejected,
        recipe.processing.incidental,
        plan.recorded,
        history,
    )
    on_cluster, threads = not runner.is_local, runner.threads_in_each_process(len(plan.shards))
    worker = Worker(job, workspace, threads, launch.timeout, on_cluster)
    shuffler = shuffling.Shuffler(recipe, plan.shuffle_seed or 0, threads)
    folder = runs_folder(workspace, runner.is_local)
    with contextlib.ExitStack() as stack:
        for_loading, for_writing, for_commit = (
            stack.enter_context(runner.ship(each, launch.code, plans))
            for each in list[Any]([shuffler, worker, committer])
        )
        if runner.is_local:  # A cluster may outlive its launcher, and clears its own workspace.
            stack.callback(storage.get_filesystem(folder).remove_tree, folder)
        write = KeyedWrite(
            job=job,
            workspace=workspace,
            worker=for_writing,
            runs_folder=folder,
            shuffles_in_memory=runner.is_local,
            threads=threads,
        )
        staged = {split: stage_tasks(workspace, its) for split, its in tasks.items()}
        pipeline = runner.new_pipeline(launch.name, len(plan.shards))
        (
            pipeline
            | WriteShuffledShards(write, for_loading, staged)
            | CommitDataset(workspace, for_commit, committer.proof, on_cluster)
        )
        run_pipeline(pipeline, worker, workspace, launch)
    if not runner.makes_template:
        require_committed(workspace, committer)
        workspace.clear()


@contextlib.contextmanager
def source_job(plan: BuildPlan, tasks: Sequence[Task], launch: Launch) -> Iterator[SourceJob]:
    """Gives stateless Python in a local build the option of running in other processes."""
    recipe, runner, code = plan.recipe, launch.runner, launch.code
    size = min(runner.workers, sum(task.size for task in tasks))
    unused = {"tensorflow"} if code.imports.isdisjoint({"tensorflow", "keras"}) else set()
    is_users = fingerprint.runs_users_code(recipe.loader, code)
    if not (
        runner.in_process
        and size > 1
        and (is_users or has_tiny_blocks(plan.recipe, plan.shards))
        and not shared_state.warnings(recipe.loader, code)
        and forking.can_fork(True, unused)
    ):
        yield SourceJob(recipe)
        return
    with contextlib.closing(ForkedLoading(recipe, size, unused)) as forks:
        yield SourceJob(recipe, forks)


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


def _repair(
    plan: BuildPlan,
    description: BaseDescription,
    workspace: Workspace,
    launch: Launch,
    notes: list[str],
) -> BuildResult:
    target = workspace.target
    if _read_manifest(target) is None:
        raise BuildError(f"There is no dataset to repair in {target}; build it without --repair")
    if plan.shuffle_seed is not None:  # A shuffled shard needs every input.
        dataset = manifest.load(target).with_all_skipped(target)
        _require_same_plan(plan, dataset, target)
        if not resume.has_same_content(plan, dataset):
            raise BuildError(f"{target} was built from files whose content has since changed")
        return _build(plan, description, workspace, launch, notes, True, False)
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


def finish_interrupted_commit(workspace: Workspace) -> None:
    target = workspace.target
    if manifest.locate(target) != target:
        with workspace.locked():
            if manifest.locate(target) != target:  # Otherwise its own build has just finished it.
                commit.finish_interrupted(workspace)


def check_target(root: str | None, target: str) -> None:
    """Raises if a commit to `target` would destroy the source `root`, or could not be made."""
    if not is_utf8(target):
        raise UsageError(f"Cannot build in {target}: TFDS needs a folder whose name is UTF-8")
    paths = (storage.absolute(path) for path in (root or target, target))
    source, output = (path if "://" in path else os.path.realpath(path) for path in paths)
    if root and f"{source}/".startswith(f"{output}/"):
        raise UsageError(f"The source {root} lies inside the dataset's own folder, {target}")
    if os.path.islink(target):  # A commit would replace the link, and leave what it leads to.
        raise UsageError(f"{target} is a link. Link a folder above it instead")
    for path in () if "://" in target else (pathlib.Path(target), *pathlib.Path(target).parents):
        if path.is_file():
            raise UsageError(f"Cannot build in {path}: it is a file, not a folder")


def _reject_own_output(root: str, listing: Listing, target: str) -> None:
    home = target.rsplit("/", 2)[0] + "/"  # It holds every format and version of this dataset.
    if not home.startswith(f"{root}/"):
        return
    for file in (file for item in listing.items for file in item.files):
        if locate(root, file.path).startswith(home):
            raise UsageError(
                f"{locate(root, file.path)} is part of this dataset, and would be taken for its "
                "input. Choose a --data-dir outside the source"
            )


def _read_manifest(target: str) -> bytes | None:
    try:
        return storage.read(storage.join(target, manifest.FILE_NAME))
    except FileNotFoundError:
        return None


def _job_record(workspace: Workspace) -> str:
    return workspace.path("state", "dataflow-job")
