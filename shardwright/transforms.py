"""Every Beam transform. Each is only wiring over a plain function of the `writer` package.

A build has five steps:

1. List the inputs as items, which are references to byte ranges (`writer.recipe.list_inputs`).
2. Infer the schema (`writer.recipe.infer_schema`).
3. Shuffle the items, and cut them into shards (`writer.plan.make_plan`).
4. Write each shard, and then its receipt (`WriteShards`).
5. Check the receipts, and publish the manifest last (`CommitDataset`).

The launcher runs the first three, since they call the builder's methods, and since their result
decides whether any job is needed. It stages the plan as a file, and the rest is this graph:

    ReadPlan | WriteShards | CommitDataset

Conversions, exports and repairs run the same graph with another job or committer. Its elements are
references to shards, so payload never enters a shuffle. Jobs that only read a dataset run:

    MapShards | CollectResults
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from shardwright import storage
from shardwright.errors import DatasetError
from shardwright.runners.payload import WorkerPayload
from shardwright.writer import worker
from shardwright.writer.job import Committer, Task, read_tasks
from shardwright.writer.monitor import Activity
from shardwright.writer.workspace import Workspace


class ReadPlan(beam.PTransform):
    """Reads a staged plan as a PCollection of (position, task), with a task for each shard."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def expand(self, root: beam.pvalue.PBegin) -> beam.PCollection:
        return root | beam.Impulse() | "ReadTasks" >> beam.FlatMap(_numbered_tasks, self._path)


class Distribute(beam.PTransform):
    """Shuffles (position, element) pairs, so that the runner can send each to another worker."""

    def expand(self, numbered: beam.PCollection) -> beam.PCollection:
        return numbered | beam.GroupByKey() | "Ungroup" >> beam.FlatMap(_values)


class WriteShards(beam.PTransform):
    """Writes the shard and the receipt of each task. Gives the number of examples in each."""

    def __init__(self, workspace: Workspace, payload: WorkerPayload[worker.Worker]) -> None:
        super().__init__()
        self._write = _WriteShardFn(workspace, payload)

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        return tasks | Distribute() | "WriteShard" >> beam.ParDo(self._write)


class CommitDataset(beam.PTransform):
    """Waits for every shard, and then commits the result atomically."""

    def __init__(
        self,
        workspace: Workspace,
        payload: WorkerPayload[Committer],
        proof: tuple[str, str],
        on_cluster: bool,
    ) -> None:
        super().__init__()
        self._arguments = payload.open, proof, workspace, on_cluster

    def expand(self, written: beam.PCollection) -> beam.PCollection:
        return (
            written
            | "WaitForShards" >> beam.CombineGlobally(sum)
            | "Commit" >> beam.Map(_commit, *self._arguments)
        )


class MapShards(beam.PTransform):
    """Calls `function` on each of `count` shards in the payload. Gives (position, outcome) pairs.

    The function must be idempotent, and return what JSON can hold.
    """

    def __init__(
        self, function: Callable[[Any], Any], payload: WorkerPayload[Sequence[Any]], count: int
    ) -> None:
        super().__init__()
        self._call, self._count = _MapShardFn(function, payload), count

    def expand(self, root: beam.pvalue.PBegin) -> beam.PCollection:
        return (
            root
            | beam.Impulse()
            | "ListShards" >> beam.FlatMap(_positions, self._count)
            | Distribute()
            | "MapShard" >> beam.ParDo(self._call)
        )


class CollectResults(beam.PTransform):
    """Writes a small PCollection to one JSON file, from which the launcher reads it."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def expand(self, results: beam.PCollection) -> beam.PCollection:
        return results | beam.combiners.ToList() | "Write" >> beam.Map(_write_json, self._path)


class _WriteShardFn(beam.DoFn):
    def __init__(self, workspace: Workspace, payload: WorkerPayload[worker.Worker]) -> None:
        self._workspace, self._payload = workspace, payload

    def setup(self) -> None:
        activity = Activity(self._workspace, "Loading the builder's code on a worker")
        with worker.reporting(activity, is_retried=True):
            self._worker = self._payload.open()

    def process(self, task: Sequence[Any]) -> Iterator[int]:
        receipt = self._worker.run(Task(*task))
        examples = sum(shard.examples for shard in receipt.shards)
        _count("shards", len(receipt.shards))
        _count("examples", examples)
        _count("bytes", sum(shard.size for shard in receipt.shards))
        _count("skipped", len(receipt.skipped))
        yield examples

    def teardown(self) -> None:
        self.__dict__.pop("_worker", None)


class _MapShardFn(beam.DoFn):
    def __init__(
        self, function: Callable[[Any], Any], payload: WorkerPayload[Sequence[Any]]
    ) -> None:
        self._function, self._payload = function, payload

    def setup(self) -> None:
        self._shards = self._payload.open()

    def process(self, position: int) -> Iterator[tuple[int, dict[str, Any]]]:
        try:
            outcome = {"result": self._function(self._shards[position])}
        except DatasetError as error:  # A retry would find the same damage, and blur the message.
            outcome = {"damage": str(error)}
        _count("shards", 1)
        yield position, outcome


def _numbered_tasks(_: bytes, path: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
    return enumerate(map(tuple, read_tasks(path)))


def _positions(_: bytes, count: int) -> Iterator[tuple[int, int]]:
    return enumerate(range(count))


def _values(group: tuple[int, Iterable[Any]]) -> Iterable[Any]:
    return group[1]


def _commit(_: int, *arguments: Any) -> None:
    worker.run_commit(*arguments)


def _write_json(results: list[Any], path: str) -> None:
    storage.write(path, json.dumps(results).encode())


def _count(name: str, amount: int) -> None:
    Metrics.counter("shardwright", name).inc(amount)
