"""Writes the shards of a plan, in its order or shuffled, and commits them."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from shardwright import storage
from shardwright.engine.launcher.jobs import Launch, finish, run_pipeline, write_and_commit
from shardwright.engine.transforms import (
    CommitDataset,
    KeyedWrite,
    WriteShuffledShards,
)
from shardwright.formats.tfds.description import BaseDescription
from shardwright.runners import fingerprint, shared_state
from shardwright.sources.base import BatchLoader, Item
from shardwright.storage import scanning
from shardwright.util import forking
from shardwright.writer import resume
from shardwright.writer.assembly import DatasetCommitter, ExpectedShard
from shardwright.writer.forked_loading import ForkedLoading, has_tiny_blocks
from shardwright.writer.job import Task, stage_tasks
from shardwright.writer.keyed import shuffling
from shardwright.writer.keyed.job import KeyedCommitter, KeyedJob, runs_folder
from shardwright.writer.plan import PlannedShard
from shardwright.writer.source_job import BuildPlan, SourceJob
from shardwright.writer.worker import Worker
from shardwright.writer.workspace import Workspace

_MAX_CHAIN = 32  # A huge stream still gets several workers.
_LARGE_BLOCK = 8 << 20


def write_in_order(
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
    shards = [shard for shard in plan.shards if shard.name not in reused]
    tasks = plan.stage(workspace, shards)
    if storage.get_filesystem(plan.recipe.root).remote and not launch.runner.in_process:
        tasks = list(_chained(tasks, shards))
    elif launch.runner.is_local and isinstance(plan.recipe.loader, BatchLoader):
        tasks = _dealt_in_runs(tasks, launch.runner.workers)
    with source_job(plan, tasks, launch) as job:
        write_and_commit(job, tasks, committer, workspace, launch)
    return sum(receipt.shards[0].examples > 0 for receipt in reused.values())


def _chained(tasks: Sequence[Task], shards: Sequence[PlannedShard]) -> Iterator[Task]:
    """Gives one worker the shards that begin in one stream, so that it is downloaded once."""
    before, length = None, 0
    for task, shard in zip(tasks, shards, strict=True):
        stream = _stream_of(shard.items[0])
        follows = stream is not None and stream == before and length < _MAX_CHAIN
        before, length = stream, length + 1 if follows else 1
        yield task._replace(follows=follows)


def _stream_of(item: Item) -> Hashable:
    """Names what must be read from its start to reach an item: a compressed file or a row group."""
    file = item.files[0] if item.files else None
    if file and scanning.is_in_stream(file) and not file.spool_size:
        return item.split, file.path
    if file and item.span and file.size > _LARGE_BLOCK:
        return item.split, file.path, file.offset
    return None


def _dealt_in_runs(tasks: Sequence[Task], workers: int) -> list[Task]:
    """A local runner deals tasks out in turn. In this order, each worker gets consecutive shards.

    It can then resume a table's block where its last shard ended, and need not parse it again.
    """
    places = sorted(range(len(tasks)), key=lambda place: place % workers)
    return [task for _, task in sorted(zip(places, tasks, strict=True))]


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
    finish(workspace, committer, runner)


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
