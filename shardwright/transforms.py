"""The Beam pipeline. Its elements are references to shards; payload never enters a shuffle."""

from collections.abc import Iterable, Iterator

import apache_beam as beam
from apache_beam.metrics import Metrics

from shardwright.formats import manifest
from shardwright.runners.payload import WorkerPayload
from shardwright.writer import failures, worker
from shardwright.writer.commit import Commit
from shardwright.writer.job import Job, Task, read_tasks
from shardwright.writer.workspace import Workspace


class WriteShards(beam.PTransform):
    """Writes the shards that the file at `tasks_path` lists, and gives a 1 for each."""

    def __init__(self, workspace: Workspace, job: WorkerPayload[Job], tasks_path: str) -> None:
        super().__init__()
        self._workspace = workspace
        self._job = job
        self._tasks_path = tasks_path

    def expand(self, root: beam.pvalue.PBegin) -> beam.PCollection:
        return (
            root
            | "Start" >> beam.Impulse()
            | "ReadTasks" >> beam.FlatMap(_numbered_tasks, self._tasks_path)
            # A key for each shard, so that the runner can hand each to another worker.
            | "Spread" >> beam.GroupByKey()
            | "Write" >> beam.FlatMap(_write, self._workspace, self._job)
        )


class CommitDataset(beam.PTransform):
    """Commits once every shard is written. `parcel` holds `commit`."""

    def __init__(self, commit: Commit, parcel: WorkerPayload[Commit]) -> None:
        super().__init__()
        self._arguments = commit.workspace, commit.plan_digest, parcel

    def expand(self, written: beam.PCollection) -> beam.PCollection:
        return written | "Wait" >> beam.CombineGlobally(sum) | beam.Map(_commit, *self._arguments)


def _numbered_tasks(_: bytes, tasks_path: str) -> Iterator[tuple[int, tuple]]:
    return enumerate(map(tuple, read_tasks(tasks_path)))


def _write(
    numbered: tuple[int, Iterable[tuple]], workspace: Workspace, parcel: WorkerPayload
) -> Iterator[int]:
    try:
        job = parcel.open()
    except Exception as error:
        failures.record(workspace, "Loading the builder's code on a worker", error, retried=True)
        raise
    for task in numbered[1]:
        receipt = worker.run_task(job, Task(*task))
        Metrics.counter("shardwright", "shards").inc()
        Metrics.counter("shardwright", "examples").inc(receipt.shard.examples)
        Metrics.counter("shardwright", "bytes").inc(receipt.shard.size)
        Metrics.counter("shardwright", "skipped").inc(len(receipt.skipped))
        yield 1


def _commit(_: int, workspace: Workspace, plan_digest: str, parcel: WorkerPayload) -> None:
    # The plans go first once a dataset is published, so without them this bundle is a retry.
    stored = None if workspace.names("plans") else manifest.find(workspace.target)
    if stored and stored.plan_digest == plan_digest:
        workspace.clear()
    else:
        parcel.open().run()
