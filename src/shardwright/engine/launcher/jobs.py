"""Runs a job on Beam under the lock of its workspace, and finds out why it failed."""

import contextlib
import dataclasses
import functools
import json
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardwright import storage
from shardwright.engine.transforms import (
    CommitDataset,
    ReadPlan,
    WriteShards,
)
from shardwright.errors import BuildError, DatasetError, ShardwrightError, UsageError
from shardwright.formats import manifest
from shardwright.formats.settings import Settings
from shardwright.runners import preflight
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import UserCode
from shardwright.util import concurrency
from shardwright.util.terminal import sample_names, tell
from shardwright.writer import commit, crash_log, progress
from shardwright.writer.job import Committer, Job, MarkDone, Task, stage_tasks
from shardwright.writer.worker import Worker, is_committed
from shardwright.writer.workspace import Workspace

_STOP_SECONDS = 10
_RESULTS_AHEAD = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """How to run a job on Beam."""

    name: str
    runner: Runner
    code: UserCode = dataclasses.field(default_factory=UserCode)
    timeout: float = Settings.item_timeout
    show_progress: bool = False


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
    parallel = sum(not task.follows for task in tasks)
    threads = runner.threads_in_each_process(parallel)
    worker = Worker(job, workspace, threads, launch.timeout, on_cluster)
    with contextlib.ExitStack() as stack:
        for_writing = stack.enter_context(runner.ship(worker, launch.code, plans))
        for_commit = stack.enter_context(runner.ship(committer, launch.code, plans))
        graph = (
            ReadPlan(stage_tasks(workspace, tasks))
            | WriteShards(workspace, for_writing)
            | CommitDataset(workspace, for_commit, committer.proof, on_cluster)
        )
        pipeline = runner.new_pipeline(launch.name, parallel)
        pipeline | graph
        if launch.show_progress and not runner.makes_template:
            sizes = {task.name: task.size for task in tasks}
            stack.enter_context(progress.progress_bar(workspace, sizes))
        run_pipeline(pipeline, worker, workspace, launch)
    finish(workspace, committer, runner)


def finish(workspace: Workspace, committer: Committer, runner: Runner) -> None:
    """Checks that a job has committed, and clears its workspace. A template's job is yet to run."""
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
    scratch = _scratch_folder(runner, reads)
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


def results_of(
    job: Job, stage: Callable[[Workspace], Sequence[Task]], beside: str, launch: Launch
) -> Iterator[bytes]:
    """Runs a job whose tasks each write a file of their name to its target, and yields the files.

    `stage` gives the tasks. The target is temporary, and may lie `beside` a dataset.
    """
    scratch = _scratch_folder(launch.runner, beside)
    try:
        workspace = Workspace(storage.join(scratch, "results")).for_a_new_run()
        tasks = stage(workspace)
        write_and_commit(job, tasks, MarkDone(), workspace, launch)
        paths = (storage.join(workspace.target, task.name) for task in tasks)
        yield from concurrency.prefetched(storage.read, paths, _RESULTS_AHEAD)
    finally:
        storage.get_filesystem(scratch).remove_tree(scratch)


def check_side_job(launch: Launch, reads: str, writes: str | None = None) -> None:
    """Runs the preflight checks of a job that is not a build."""
    runner = launch.runner
    if runner.makes_template or runner.dry_run:
        raise UsageError(f"`{launch.name}` has no template and no dry run")
    if not runner.is_local:
        preflight.require_none(preflight.problems(runner, None, launch.code, reads, writes))


def finish_interrupted_commit(workspace: Workspace) -> None:
    target = workspace.target
    if manifest.locate(target) != target:
        with workspace.locked():
            if manifest.locate(target) != target:  # Otherwise its own build has just finished it.
                commit.finish_interrupted(workspace)


def _scratch_folder(runner: Runner, dataset: str) -> str:
    """Remote workers may share nothing with the launcher except the dataset's own storage."""
    home = tempfile.gettempdir() if runner.is_local else runner.option("temp_location")
    return storage.join(home or dataset.rpartition("/")[0], f".shardwright-{uuid.uuid4().hex}")


def _job_record(workspace: Workspace) -> str:
    return workspace.path("state", "dataflow-job")
