"""Every Beam transform. Each is only wiring over a plain function of the `writer` package.

A build has five steps:

1. List the inputs as items, which are references to byte ranges (`writer.recipe.list_inputs`).
2. Infer the schema (`writer.recipe.infer_schema`).
3. Shuffle the items, and cut them into shards (`writer.plan.make_plan`).
4. Write each shard, and then its receipt (`WriteShards`).
5. Check the receipts, and publish the manifest last (`CommitDataset`).

The launcher runs the first three, since they call the builder's methods, and since their result
decides whether any job is needed. Where they need payload, as for the members of a tar file or the
types of a table, the workers read it, in `ScanInputs`. The launcher then stages the plan as a file,
and the rest is this graph:

    ReadPlan | WriteShards | CommitDataset

Conversions, exports and repairs run the same graph with another job or committer. Its elements are
references to shards, so payload never enters a shuffle. Jobs that only read a dataset run:

    MapShards | CollectResults

The examples of a TFDS builder or of a user's PCollection have no address to plan from, so their
payload must be sorted. For each split, `WriteKeyedShards` stands in for `ReadPlan | WriteShards`:

    EncodeExamples | SortIntoRuns | PlanShards | WriteShards

`WriteDataset` is that graph followed by `CommitDataset`, and `ReadDataset` is its inverse. A table
that is built with `--shuffle` takes the same steps after the first, in `WriteShuffledShards`.
"""

from __future__ import annotations

import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import apache_beam as beam
from apache_beam.metrics import Metrics
from apache_beam.transforms.window import GlobalWindows

from shardwright import storage
from shardwright.errors import DatasetError, UsageError
from shardwright.readers import parts
from shardwright.runners.payload import InlinePayload, WorkerPayload
from shardwright.runners.runner import shuffles_in_memory
from shardwright.schema.splits import DEFAULT_SPLIT
from shardwright.util import concurrency
from shardwright.writer import scan_results, worker
from shardwright.writer.job import Committer, Task, read_tasks
from shardwright.writer.keyed.job import KeyedJob, Split, SplitSummary, runs_folder
from shardwright.writer.keyed.key_ranges import Groups
from shardwright.writer.keyed.runs import BLOCK_SIZE, KeyedRecords, RunWriter
from shardwright.writer.keyed.shuffling import Shuffler
from shardwright.writer.keyed.sink import Sink, SinkOptions
from shardwright.writer.monitor import Activity
from shardwright.writer.workspace import Workspace

if TYPE_CHECKING:
    from shardwright.writer.keyed.encoding import Encoding, KeyedEncoder

_PERMIT_SECONDS = 1


class WriteDataset(beam.PTransform):
    """Writes a PCollection, or a dict of them by split, to `data_dir/name/format/version`.

    An element is a (key, example) pair, or a bare example. The output holds the dataset's path, and
    appears after the commit. docs/beam.md describes the options.

    Args:
      features: the TFDS features of an example, by name.
      **options: `format`, `version`, `compression`, `num_shards`, `shard_size`, `overwrite`,
        `update`, `ignore_duplicates`, `disable_shuffling`, and TFDS's descriptive fields.
    """

    def __init__(
        self, data_dir: str | os.PathLike[str], name: str, features: Any, **options: Any
    ) -> None:
        super().__init__(f"WriteDataset({name})")
        self._options = SinkOptions.of(data_dir, name, features, options)

    def expand(self, examples: Any) -> beam.PCollection:
        options = self._options
        by_split = examples if isinstance(examples, Mapping) else {DEFAULT_SPLIT: examples}
        if not all(
            isinstance(its, beam.PCollection) and its.is_bounded for its in by_split.values()
        ):
            raise UsageError("WriteDataset takes a bounded PCollection, or a dict of them by split")
        pipeline = next(iter(by_split.values())).pipeline
        in_memory, workspace = shuffles_in_memory(pipeline.runner), options.new_workspace()
        sink = options.sink(list(map(str, by_split)), runs_folder(workspace, in_memory))
        write = KeyedWrite(
            job=sink.committer.job,
            workspace=workspace,
            worker=InlinePayload(sink.worker(workspace)),
            runs_folder=sink.runs_folder,
            shuffles_in_memory=in_memory,
            threads=concurrency.core_count() if in_memory else 1,
        )
        begun = pipeline | beam.Impulse() | "Begin" >> beam.Map(_begin, sink, workspace)
        written = [
            its | str(name) >> WriteKeyedShards(write, *options.rules_for(str(name)), after=begun)
            for name, its in by_split.items()
        ]
        commit = CommitDataset(workspace, InlinePayload(sink), sink.proof, on_cluster=True)
        return written | beam.Flatten() | commit


class ReadDataset(beam.PTransform):
    """Reads the dicts that `shardwright.open` gives, in parallel and so in no particular order."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: str | None = None,
        *,
        decode: bool = False,
        features: Sequence[str] | None = None,
    ) -> None:
        super().__init__(f"ReadDataset({split})" if split else None)
        self._reader = parts.PartReader(storage.absolute(path), split, decode, features)

    def expand(self, root: beam.pvalue.PBegin) -> beam.PCollection:
        return (
            root
            | beam.Impulse()
            | "ListParts" >> beam.FlatMap(_numbered_parts, self._reader)
            | Distribute()
            | "ReadPart" >> beam.FlatMap(self._reader.read)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyedWrite:
    """What the splits of one keyed write share."""

    job: KeyedJob
    workspace: Workspace
    worker: WorkerPayload[worker.Worker]
    runs_folder: str
    shuffles_in_memory: bool
    threads: int  # For the images, audio and video of one bundle.
    has_launcher: bool = False  # Then the run's permit exists from the start.


class WriteKeyedShards(beam.PTransform):
    """Writes the (key, example) pairs of one split. No shard is written before `after` is done."""

    def __init__(
        self, write: KeyedWrite, encoding: Encoding, split: Split, after: Any = None
    ) -> None:
        super().__init__()
        self._write, self._encoding, self._split, self._after = write, encoding, split, after

    def expand(self, examples: beam.PCollection) -> beam.PCollection:
        write = self._write
        records, summaries = examples | EncodeExamples(write, self._encoding)
        runs = records | SortIntoRuns(write, summaries)
        tasks = (summaries, runs) | PlanShards(write, self._split, self._after)
        return tasks | WriteShards(write.workspace, write.worker)


class WriteShuffledShards(beam.PTransform):
    """Loads the staged tasks of each split, and writes their examples in a random order."""

    def __init__(
        self, write: KeyedWrite, shuffler: WorkerPayload[Shuffler], plans: Mapping[str, str]
    ) -> None:
        super().__init__()
        self._write, self._plans = write, plans
        self._load = _LoadShuffledFn(write.workspace, shuffler)

    def expand(self, root: beam.pvalue.PBegin) -> beam.PCollection:
        write, written = self._write, []
        for split, path in self._plans.items():
            tasks = root | f"Read({split})" >> (ReadPlan(path) | Distribute())
            load = beam.ParDo(self._load).with_outputs("summaries", main="records")
            loaded = tasks | f"Load({split})" >> load
            runs = loaded.records | f"Sort({split})" >> SortIntoRuns(write, loaded.summaries)
            written.append(
                (loaded.summaries, runs)
                | f"Plan({split})" >> PlanShards(write, Split(split), None)
                | f"Write({split})" >> WriteShards(write.workspace, write.worker)
            )
        return written | beam.Flatten()


class EncodeExamples(beam.PTransform):
    """Gives batches of serialized records of a few megabytes, and a summary of each bundle."""

    def __init__(self, write: KeyedWrite, encoding: Encoding) -> None:
        super().__init__()
        self._encode = _EncodeFn(
            encoding, write.threads, write.workspace if write.has_launcher else None
        )

    def expand(self, examples: beam.PCollection) -> Any:  # Beam warns of a tuple's type.
        if not examples.windowing.is_default():
            examples |= beam.WindowInto(GlobalWindows())
        encoded = examples | "Encode" >> beam.ParDo(self._encode).with_outputs(
            "summaries", main="records"
        )
        return encoded.records, encoded.summaries


class SortIntoRuns(beam.PTransform):
    """Writes batches of records to sorted temporary files, and gives summaries that name them.

    A cluster first shuffles the records into small ranges of keys, so that a shard needs only a few
    of the files. A runner whose shuffle is in memory writes each bundle's records as they come.
    """

    def __init__(self, write: KeyedWrite, summaries: beam.PCollection) -> None:
        super().__init__()
        self._write, self._summaries = write, summaries

    def expand(self, records: beam.PCollection) -> beam.PCollection:
        folder = self._write.runs_folder
        if self._write.shuffles_in_memory:
            return records | "SortBundle" >> beam.ParDo(_SortBundleFn(folder))
        groups = self._summaries | beam.CombineGlobally(SplitSummary.merge) | beam.Map(_groups)
        return (
            records
            | "AssignGroups" >> beam.FlatMap(_by_group, beam.pvalue.AsSingleton(groups))
            | beam.GroupByKey()
            | "SortGroup" >> beam.Map(_sort_group, folder)
        )


class PlanShards(beam.PTransform):
    """Merges the summaries of a split, and gives a (position, task) for each of its shards."""

    def __init__(self, write: KeyedWrite, split: Split, after: beam.PCollection | None) -> None:
        super().__init__()
        self._arguments, self._after = (write.job, split, write.workspace), after

    def expand(self, summaries: Any) -> beam.PCollection:
        waits = [] if self._after is None else [beam.pvalue.AsList(self._after)]
        return (
            summaries
            | beam.Flatten()
            | beam.CombineGlobally(SplitSummary.merge)
            | "Plan" >> beam.FlatMap(_plan_shards, *self._arguments, *waits)
        )


class ScanInputs(beam.PTransform):
    """Runs the scans that a plan needs. Each task is named for the file that gets its results."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def expand(self, root: beam.pvalue.PBegin) -> beam.PCollection:
        same_versions = InlinePayload(None)
        tasks = root | ReadPlan(self._path) | Distribute()
        return tasks | "Scan" >> beam.Map(_scan, same_versions)


class ReadPlan(beam.PTransform):
    """Reads a staged plan as a PCollection of (position, task), with a task for each shard.

    A task that follows another has its position, and so goes to the same worker.
    """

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
    """Waits for every shard, and then commits the result atomically. Gives its path."""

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


class _EncodeFn(beam.DoFn):
    def __init__(self, encoding: Encoding, threads: int, permits: Workspace | None) -> None:
        self._encoding, self._threads, self._permits = encoding, threads, permits
        self._encoder: KeyedEncoder | None = None
        self._checked_at = 0.0

    def process(self, element: Any) -> Iterator[Any]:
        if not self._encoder:
            from shardwright.writer.keyed.encoding import KeyedEncoder  # Late: it imports TFDS.

            self._encoder = KeyedEncoder(self._encoding, self._threads)
        for records in self._encoder.add(element):
            yield self._checked(records)

    def finish_bundle(self) -> Iterator[Any]:
        if self._encoder:
            for records in self._encoder.flush():
                yield GlobalWindows.windowed_value(self._checked(records))
            summary = GlobalWindows.windowed_value(self._encoder.take_summary())
            yield beam.pvalue.TaggedOutput("summaries", summary)

    def teardown(self) -> None:
        if self._encoder:
            self._encoder.close()

    def _checked(self, records: KeyedRecords) -> tuple[Any, ...]:
        """Stops a bundle whose run has failed elsewhere. Beam's own coder takes a plain tuple."""
        if self._permits and time.monotonic() > self._checked_at + _PERMIT_SECONDS:
            Activity(self._permits, "Encoding").check_permit()
            self._checked_at = time.monotonic()
        _count("encoded", len(records.keys))
        return tuple(records)


class _LoadShuffledFn(beam.DoFn):
    def __init__(self, workspace: Workspace, payload: WorkerPayload[Shuffler]) -> None:
        self._workspace, self._payload = workspace, payload

    def process(self, given: Sequence[Any]) -> Iterator[Any]:
        task = Task(*given)
        with worker.reporting(Activity(self._workspace, task.name), is_retried=True):
            for found in self._payload.open().load(task, self._workspace):
                if isinstance(found, SplitSummary):
                    yield beam.pvalue.TaggedOutput("summaries", found)
                else:
                    yield tuple(found)


class _SortBundleFn(beam.DoFn):
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def start_bundle(self) -> None:
        self._runs = RunWriter(self._folder)

    def process(self, records: Any) -> Iterable[Any]:
        self._runs.add(KeyedRecords(*records))
        return ()

    def finish_bundle(self) -> Iterator[Any]:
        yield GlobalWindows.windowed_value(SplitSummary(self._runs.finish()))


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


def _scan(given: Sequence[Any], same_versions: InlinePayload) -> None:
    same_versions.open()
    task = Task(*given)
    path, offset, size = task.inputs
    scan_results.write(storage.get_filesystem(path).open(path).read(offset, size), task.name)
    _count("scanned", 1)


def _begin(_: bytes, sink: Sink, workspace: Workspace) -> None:
    sink.begin(workspace)


def _groups(summary: Any) -> Any:
    return summary.histogram.groups(BLOCK_SIZE)


def _by_group(records: Any, groups: Groups) -> Iterator[tuple[Any, Any]]:
    batch = KeyedRecords(*records)
    for group, positions in groups.assign(batch.keys).items():
        yield group, tuple(batch.take(positions))


def _sort_group(group: Any, folder: str) -> Any:
    runs = RunWriter(folder)
    for records in group[1]:
        runs.add(KeyedRecords(*records))
    return SplitSummary(runs.finish())


def _plan_shards(
    summary: Any, job: KeyedJob, split: Split, workspace: Workspace, *_: Any
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    return enumerate(map(tuple, job.plan(summary, split, workspace)))


def _numbered_parts(_: bytes, reader: parts.PartReader) -> Iterator[tuple[int, Any]]:
    return enumerate(reader.list())


def _numbered_tasks(_: bytes, path: str) -> Iterator[tuple[int, tuple[Any, ...]]]:
    position = -1
    for task in read_tasks(path):
        position += not task.follows
        yield position, tuple(task)


def _positions(_: bytes, count: int) -> Iterator[tuple[int, int]]:
    return enumerate(range(count))


def _values(group: tuple[int, Iterable[Any]]) -> Iterable[Any]:
    return sorted(group[1])  # Tasks that share a position run in the order of their names.


def _commit(_: int, load: Any, proof: Any, workspace: Workspace, on_cluster: bool) -> str:
    worker.run_commit(load, proof, workspace, on_cluster)
    return workspace.target


def _write_json(results: list[Any], path: str) -> None:
    storage.write(path, json.dumps(results).encode())


def _count(name: str, amount: int) -> None:
    Metrics.counter("shardwright", name).inc(amount)
