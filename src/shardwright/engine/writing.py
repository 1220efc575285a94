"""Writes every shard of a source's plan, in its order or shuffled, and commits them."""

import collections
import contextlib
import dataclasses
import functools
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from shardwright import storage
from shardwright.engine import jobs
from shardwright.engine.lifecycle import Decision, Written
from shardwright.engine.planning import Planned
from shardwright.formats.manifest import Manifest
from shardwright.sources.base import BatchLoader, Item
from shardwright.storage import scanning
from shardwright.util import forking
from shardwright.writer import forked_job, process_loading, stamps
from shardwright.writer.committer import Contents, DatasetCommitter, ExpectedShard
from shardwright.writer.forked_job import ForkedJob
from shardwright.writer.job import Task
from shardwright.writer.keyed import shuffling
from shardwright.writer.keyed.merging import MergeJob
from shardwright.writer.keyed.planning import ShardPlanner, Split
from shardwright.writer.plan import PlannedShard
from shardwright.writer.source_job import SourceJob, StagedItems
from shardwright.writer.workspace import Workspace

_MAX_CHAIN = 32  # A huge stream still gets several workers.
_LARGE_BLOCK = 8 << 20
# Threads that took this long, and kept only this many cores busy, were bound by the GIL. Imports
# and the garbage collector can account for a shorter time.
_NOTICEABLE_SECONDS, _MIN_BUSY_CORES, _MAX_BUSY_CORES = 10, 0.4, 1.25

History = Sequence[dict[str, Any]]


def everything(planned: Planned, resumes: bool = True, history: History = ()) -> Decision:
    """Decides to write the whole plan. If it `resumes`, it keeps the shards of an earlier run."""
    plan = planned.plan

    def write(workspace: Workspace) -> Written:
        workspace = workspace.for_writing()
        if plan.shuffle_seed is not None:  # A shuffled shard depends on every input.
            workspace.discard("receipts")
        elif not resumes:
            workspace.remove("receipts")
        write_shards = _write_in_order if plan.shuffle_seed is None else _write_shuffled
        return write_shards(planned, history, workspace)

    def conclude(dataset: Manifest) -> list[str]:
        stamps.save(planned.target, dataset, plan)
        dropped = len(plan.shards) - len(list(dataset.shards))
        if dropped and plan.shuffle_seed is None:
            return [f"Dropped {dropped} of the shards, since none of their inputs was kept."]
        return []

    by_split = collections.defaultdict(list)
    for shard in plan.shards:
        by_split[shard.split].append(shard)
    return Decision(
        write=write, shards=by_split, rejected=plan.rejected, notes=planned.notes, conclude=conclude
    )


def committer_of(planned: Planned, plan_digest: str) -> DatasetCommitter:
    plan = planned.plan
    return DatasetCommitter(
        description=planned.description,
        settings=plan.recipe.settings,
        origin=plan.origin,
        plan_digest=plan_digest,
        rejected=plan.rejected,
        incidental=plan.recipe.processing.incidental,
        division=planned.division,
        replaces=planned.replaces,
    )


@contextlib.contextmanager
def source_job(
    planned: Planned, shards: Sequence[PlannedShard], notes: list[str]
) -> Iterator[SourceJob | ForkedJob]:
    """Yields the job that loads these shards, and adds a note if processes could have helped."""
    recipe, runner, processes = planned.plan.recipe, planned.launch.runner, planned.processes
    has_cores = runner.in_process and runner.workers > 1
    may_fork = not (processes or recipe.watch) and forking.can_fork(runs_users_code=False)
    with contextlib.ExitStack() as stack:
        if has_cores and may_fork and forked_job.is_worthwhile(recipe, shards, planned.target):
            job = ForkedJob(SourceJob(recipe), min(runner.workers, len(shards)))
            yield stack.enter_context(contextlib.closing(job))
            return
        if has_cores and may_fork and process_loading.has_tiny_blocks(recipe, shards):
            load = functools.partial(process_loading.load_chunk, recipe)
            processes = forking.ForkPool(runner.workers, load)
            stack.callback(processes.close)
        started, cpu_started = time.monotonic(), time.process_time()
        yield SourceJob(recipe, processes)
    busy = time.process_time() - cpu_started
    on_one_core = _MIN_BUSY_CORES < busy / (time.monotonic() - started) < _MAX_BUSY_CORES
    if has_cores and recipe.watch and busy > _NOTICEABLE_SECONDS and on_one_core:
        notes.append(
            f"The build kept only one of {runner.workers} cores busy, as Python code does on "
            "threads. If `examples` is stateless, pass --processes or set PROCESSES = True."
        )


def _write_in_order(planned: Planned, history: History, workspace: Workspace) -> Written:
    plan, launch, runner = planned.plan, planned.launch, planned.launch.runner
    contents = Contents(
        shards=[ExpectedShard(s.split, s.name, plan.task_digest(s)) for s in plan.shards],
        fields=plan.recipe.fields,
        plan_digest=plan.digest(),
        history=history,
    )
    contents.stage(workspace)
    reused = plan.resume(workspace)
    shards = [shard for shard in plan.shards if shard.name not in reused]
    tasks = plan.stage(workspace, shards)
    if storage.get_filesystem(plan.recipe.root).remote and not runner.in_process:
        tasks = list(_chained(tasks, shards))
    elif runner.is_local and isinstance(plan.recipe.loader, BatchLoader):
        tasks = _dealt_in_runs(tasks, runner.workers)
    committer = committer_of(planned, contents.plan_digest)
    notes: list[str] = []
    with source_job(planned, shards, notes) as job:
        jobs.write_and_commit(job, tasks, committer, workspace, launch)
    return Written(sum(receipt.shards[0].examples > 0 for receipt in reused.values()), notes)


def _write_shuffled(planned: Planned, history: History, workspace: Workspace) -> Written:
    from shardwright.engine.transforms import LoadShuffled  # Late, as in `jobs`.

    plan, launch, runner = planned.plan, planned.launch, planned.launch.runner
    recipe, tasks = plan.recipe, shuffling.stage_loading(plan, workspace)
    planner = ShardPlanner(
        name=planned.description.name,
        fields=recipe.fields,
        settings=recipe.settings,
        splits=list(map(Split, tasks)),
        plan_digest=plan.digest(),
        history=history,
        holds_examples=False,
    )
    loaded = {task.name: task.digest for its in tasks.values() for task in its}
    committer = dataclasses.replace(committer_of(planned, planner.plan_digest), loaded=loaded)
    threads = runner.threads_in_each_process(len(plan.shards))
    with jobs.Run(workspace, launch) as run:
        sorting = run.sorting(runner.is_local, threads)
        shuffler = run.ship(
            shuffling.Shuffler(recipe, plan.shuffle_seed or 0, threads), launch.code
        )
        worker = run.worker(MergeJob(recipe.settings, holds_examples=False), threads)
        pipeline = runner.new_pipeline(launch.name, len(plan.shards))
        summaries = [
            pipeline | f"Load({split})" >> LoadShuffled(sorting, split, run.ship(its), shuffler)
            for split, its in tasks.items()
        ]
        sizes = {task.name: task.size for its in tasks.values() for task in its}
        written = run.write_sorted(summaries, planner, worker, loading=sizes)
        run.execute_and_commit(written, committer)
    return Written()


def _chained(
    tasks: Sequence[Task[StagedItems]], shards: Sequence[PlannedShard]
) -> Iterator[Task[StagedItems]]:
    """Gives one worker the shards that begin in one stream, so that it is downloaded once."""
    before, length = None, 0
    for task, shard in zip(tasks, shards, strict=True):
        stream = _stream_of(shard.items[0])
        follows = stream is not None and stream == before and length < _MAX_CHAIN
        before, length = stream, length + 1 if follows else 1
        yield dataclasses.replace(task, follows=follows)


def _stream_of(item: Item) -> Hashable:
    """Names what must be read from its start to reach an item: a compressed file or a row group."""
    file = item.files[0] if item.files else None
    if file and scanning.is_in_stream(file) and not file.spool_size:
        return item.split, file.path
    if file and item.span and file.size > _LARGE_BLOCK:
        return item.split, file.path, file.offset
    return None


def _dealt_in_runs(tasks: Sequence[Task[StagedItems]], workers: int) -> list[Task[StagedItems]]:
    """A local runner deals tasks out in turn. In this order, each worker gets consecutive shards.

    It can then resume a table's block where its last shard ended, and need not parse it again.
    """
    places = sorted(range(len(tasks)), key=lambda place: place % workers)
    by_place = dict(zip(places, tasks, strict=True))
    return [by_place[place] for place in range(len(tasks))]
