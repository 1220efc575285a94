"""Runs the tasks of a job on Beam, and finds out why it failed. `lifecycle` holds the lock.

The transforms are imported late, so that a job can be planned while Beam is still loading.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from shardwright import storage
from shardwright.errors import BuildError, ShardwrightError, UsageError
from shardwright.formats.settings import Settings
from shardwright.runners import preflight, results
from shardwright.runners.payload import WorkerPayload
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import UserCode
from shardwright.util import concurrency
from shardwright.writer import crash_log, progress
from shardwright.writer.job import Committer, Job, Task
from shardwright.writer.keyed.planning import Planner, Summaries
from shardwright.writer.worker import Worker, is_committed
from shardwright.writer.workspace import Workspace

if TYPE_CHECKING:
    import apache_beam as beam

    from shardwright.engine.transforms import Sorting

Content = TypeVar("Content")
Argument = TypeVar("Argument")
Result = TypeVar("Result")

_LOG = logging.getLogger(__name__)
_STOP_SECONDS = 10
_WATCH_SECONDS = 2
_RESULTS_AHEAD = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """How to run a job on Beam."""

    name: str
    runner: Runner
    code: UserCode = dataclasses.field(default_factory=UserCode)
    timeout: float = Settings.item_timeout
    show_progress: bool = False
    title: str = "Writing"  # That of the progress bar of `write_and_commit`.


class Run(contextlib.ExitStack):
    """One run of a job. When its block ends, it releases what it has shipped to the workers."""

    def __init__(self, workspace: Workspace, launch: Launch) -> None:
        super().__init__()
        self.workspace, self._launch, self._runner = workspace, launch, launch.runner
        self._workers: list[Worker] = []

    def ship(self, content: Content, code: UserCode | None = None) -> WorkerPayload[Content]:
        """Makes `content` available to the workers, with the user's code that it refers to."""
        folder = self.workspace.path("plans")
        return self.enter_context(self._runner.ship(content, code or UserCode(), folder))

    def worker(self, job: Job, threads: int) -> Worker:
        on_cluster = not self._runner.is_local
        self._workers.append(Worker(job, self.workspace, threads, self._launch.timeout, on_cluster))
        return self._workers[-1]

    def sorting(self, is_local: bool, threads: int) -> Sorting:
        """`is_local` says that this machine writes and reads all of the sorted runs."""
        from shardwright.engine.transforms import Sorting

        if is_local:  # A cluster may outlive its launcher, and clears its own workspace.
            self.callback(self.workspace.remove_runs, is_local)
        return Sorting(
            workspace=self.workspace,
            in_bundles=self._runner.shuffles_in_memory or self._runner.works_here,
            is_local=is_local,
            threads=threads,
        )

    def write_sorted(
        self,
        summaries: Sequence[beam.PCollection],
        planner: Planner,
        worker: Worker,
        presorted: Summaries | None = None,
        loading: Mapping[str, int] | None = None,
    ) -> beam.PCollection:
        """`loading` gives the size of each task that loads the examples, if they have tasks."""
        import apache_beam as beam

        from shardwright.engine.transforms import WriteSorted

        if self._launch.show_progress and not self._runner.makes_template:
            self.enter_context(progress.sorted_write(self.workspace, loading or {}))
        shipped = self.ship(planner), self.ship(presorted or {}), self.ship(worker)
        every = summaries | "AllSplits" >> beam.Flatten()
        written, _ = every | WriteSorted(self.workspace, *shipped)
        return written

    def execute(self, pipeline: beam.Pipeline) -> Any:
        """Returns Beam's result."""
        check: Callable[[], None] = functools.partial(crash_log.check_workers, self.workspace)
        if not self._runner.is_local:
            check = _FailureWatch(self.workspace)
        with self.watched():
            return self._runner.execute(
                pipeline, self._launch.code, self.workspace.job_record, check
            )

    def execute_and_commit(self, written: beam.PCollection, committer: Committer) -> None:
        """Ends the graph with the commit, and runs it. A template's job is yet to run."""
        from shardwright.engine.transforms import CommitDataset

        workspace, runner = self.workspace, self._runner
        # A Builder's description may refer to its code. A stock builder's code is there already.
        code = self._launch.code
        shipped = self.ship(committer, None if code.is_stock_builder else code)
        written | CommitDataset(workspace, shipped, committer.proof, not runner.is_local)
        self.execute(written.pipeline)
        if not (runner.makes_template or is_committed(workspace, committer.proof)):
            raise BuildError(
                f"The Beam job ended, but nothing was committed to {workspace.target}. The workers "
                "and the launcher must see the same storage."
            )

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """If the block fails, this stops the local workers, and raises the first cause."""
        with crash_log.enabled(self.workspace):
            try:
                yield
            except BaseException as error:
                for worker in self._workers if self._runner.is_local else ():
                    worker.stop(_STOP_SECONDS)
                if not isinstance(error, Exception | SystemExit):
                    raise
                raise progress.first_cause(self.workspace, error) from error


class _FailureWatch:
    """Raises once a worker has ended the run, which a cluster would otherwise retry in vain."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._since_last = workspace, concurrency.Stopwatch()

    def __call__(self) -> None:
        if self._since_last.seconds() < _WATCH_SECONDS:
            return
        try:
            # A commit also removes the permit, but only after the plans.
            has_failed = not self._workspace.has_permit(fail_fast=True) and self._has_plans()
        except OSError as error:  # The job may outlast the launcher's outage.
            _LOG.warning("Cannot tell whether the job has failed: %s", error)
            has_failed = False
        self._since_last.reset()
        if has_failed:
            raise BuildError("A worker has stopped the job")

    def _has_plans(self) -> bool:
        return self._workspace.fail_fast_files.has_files(self._workspace.path("plans"))


def write_and_commit(
    job: Job, tasks: Sequence[Task[Any]], committer: Committer, workspace: Workspace, launch: Launch
) -> None:
    """Runs the graph `ReadPlan | WriteShards | CommitDataset`."""
    from shardwright.engine.transforms import ReadPlan, WriteShards

    runner = launch.runner
    if not tasks and not runner.makes_template:  # A commit alone is not worth a job.
        committer.commit(workspace)
        return
    parallel = max(1, sum(not task.follows for task in tasks))
    with Run(workspace, launch) as run:
        worker = run.worker(job, runner.threads_in_each_process(parallel))
        written = (
            runner.new_pipeline(launch.name, parallel)
            | ReadPlan(run.ship(tasks))
            | WriteShards(workspace, run.ship(worker, launch.code))
        )
        if launch.show_progress and not runner.makes_template:
            sizes = {task.name: task.size for task in tasks}
            run.enter_context(progress.progress_bar(workspace, sizes, launch.title))
        run.execute_and_commit(written, committer)


def map_to_files(
    function: Callable[[Argument], object],
    arguments: Mapping[str, Argument],
    folder: str,
    launch: Launch,
) -> None:
    """Has the workers call `function` on each argument, and write the result to its file.

    `arguments` goes by the name of that file in `folder`. The function must be idempotent, and
    return plain data, which `read_results` then gives.
    """
    from shardwright.engine.transforms import MapTasks, ReadPlan

    runner = launch.runner
    tasks = [Task(name, "", 1, position) for position, name in enumerate(arguments)]
    call = functools.partial(_call_at, function, list(arguments.values()))
    payloads = storage.join(folder, f"payloads-{uuid.uuid4().hex}")
    try:
        with (
            runner.ship(call, launch.code, payloads) as shipped,
            runner.ship(tasks, UserCode(), payloads) as plan,
        ):
            graph = ReadPlan(plan) | MapTasks(shipped, folder)
            runner.run(graph, len(tasks), launch.name, launch.code)
    except ShardwrightError:
        raise
    except Exception as error:
        raise BuildError(f"The Beam job {launch.name} failed: {error}") from error
    finally:
        storage.discard_tree(payloads)


def read_results(folder: str, names: Iterable[str]) -> Iterator[Any]:
    """Yields each result, or raises the error that its call raised."""
    paths = (storage.join(folder, name) for name in names)
    return concurrency.prefetched(results.read, paths, _RESULTS_AHEAD)


def map_on_workers(
    function: Callable[[Argument], Result], arguments: Sequence[Argument], near: str, launch: Launch
) -> list[Result]:
    """Returns the result for each argument. The workers must be able to write beside `near`."""
    folder = scratch_folder(launch.runner, near)
    by_name = {str(number): argument for number, argument in enumerate(arguments)}
    try:
        map_to_files(function, by_name, folder, launch)
        return list(read_results(folder, by_name))
    finally:
        storage.discard_tree(folder)


def scratch_folder(runner: Runner, near: str) -> str:
    """Remote workers may share nothing with the launcher except the dataset's own storage."""
    home = tempfile.gettempdir() if runner.is_local else runner.option("temp_location")
    return storage.join(home or near.rpartition("/")[0], f".shardwright-{uuid.uuid4().hex}")


def check_side_job(launch: Launch, reads: str, writes: str | None = None) -> None:
    """Runs the preflight checks of a job that is not a build."""
    runner = launch.runner
    if runner.makes_template or runner.dry_run:
        raise UsageError(f"`{launch.name}` has no template and no dry run")
    if not runner.is_local:
        preflight.require_none(preflight.problems(runner, None, launch.code, reads, writes))


def _call_at(
    function: Callable[[Argument], Result], arguments: list[Argument], position: int
) -> Result:
    """The arguments travel together, since they may share much, such as a manifest."""
    return function(arguments[position])
