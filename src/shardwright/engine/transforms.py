"""Every Beam transform. Each is only wiring over a plain function of the `writer` package.

A *planned write* has inputs with an address. The launcher lists them and plans the shards, so the
graph's elements are only references, and payload never enters a shuffle:

    ReadPlan | WriteShards | CommitDataset

A *sorted write* has examples with no address, such as those of a TFDS builder or a PCollection, so
their payload must be sorted. Each split is sorted by itself, and one step then plans them all:

    SortExamples | WriteSorted | CommitDataset

`WriteDataset` is that graph. A table that is built with `--shuffle` starts with `LoadShuffled`
instead. Jobs that write no dataset, such as the scans that a plan needs, run:

    ReadPlan | MapTasks
"""

from __future__ import annotations

import dataclasses
import functools
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import apache_beam as beam
from apache_beam.coders.coder_impl import CallbackCoderImpl
from apache_beam.metrics import Metrics
from apache_beam.transforms.window import GlobalWindows

from shardwright import storage
from shardwright.engine import beam_schema, lifecycle
from shardwright.engine.sink import Sink
from shardwright.errors import UsageError
from shardwright.formats import manifest
from shardwright.readers import parts
from shardwright.runners import results
from shardwright.runners.engines import (
    refuse_unsupported,
    shuffles_in_memory,
    stays_on_this_machine,
)
from shardwright.runners.payload import InlinePayload, WorkerPayload
from shardwright.schema.field import Field
from shardwright.schema.splits import DEFAULT_SPLIT
from shardwright.util import concurrency
from shardwright.writer import worker
from shardwright.writer.job import Committer, Proof, Task
from shardwright.writer.keyed.inferring import Inferrer, Types
from shardwright.writer.keyed.key_ranges import Groups
from shardwright.writer.keyed.merging import MergeJob
from shardwright.writer.keyed.planning import Planner, Summaries, merge_summaries, plan_once
from shardwright.writer.keyed.runs import BLOCK_SIZE, KeyedRecords, RunWriter, SplitSummary
from shardwright.writer.keyed.shuffling import ItemsToShuffle, Shuffler
from shardwright.writer.monitor import Activity
from shardwright.writer.recipe import StateWatch
from shardwright.writer.workspace import Workspace

if TYPE_CHECKING:
    from shardwright.writer.keyed.encoding import Encoding, KeyedEncoder

_PERMIT_SECONDS = 1
_THIS_PROCESS = uuid.uuid4().hex


class WriteDataset(beam.PTransform):
    """Writes a PCollection, or a dict of them by split, to `data_dir/name/format/version`.

    An element is an example, a (key, example) pair, or an Arrow batch of examples. An example is a
    dict, a `beam.Row`, a NamedTuple or a dataclass. The output holds the dataset's path, and
    appears after the commit.

    Args:
      data_dir: where datasets go. Every worker must reach it.
      name: the dataset's name.
      features: the TFDS features of an example by name, such as a dataset's `features`, or an
        Arrow schema. By default they come from the PCollection's schema, or else from its values.
      **options: `format`, `version`, `compression`, `num_shards`, `shard_size`, `overwrite`,
        `update`, `missing`, `no_flush`, `ignore_duplicates`, `disable_shuffling`, and TFDS's
        descriptive fields. docs/beam.md describes them.
    """

    def __init__(
        self, data_dir: str | os.PathLike[str], name: str, features: Any = None, **options: Any
    ) -> None:
        super().__init__(f"WriteDataset({name})")
        self._sink = Sink.of(data_dir, name, features, options)

    def expand(self, examples: Any) -> beam.PCollection:
        sink, by_split = self._sink, _by_split(examples)
        pipeline = next(iter(by_split.values())).pipeline
        refuse_unsupported(pipeline.runner)
        workspace = Workspace(sink.target, flushes=not sink.options.no_flush).for_a_new_run()
        begin = functools.partial(lifecycle.begin, workspace, sink.options.overwrite)
        # This is only a guess, since any runner can be given the pipeline. It decides the speed.
        is_local = stays_on_this_machine(pipeline.runner)
        sorting = Sorting(
            workspace=workspace,
            in_bundles=shuffles_in_memory(pipeline.runner),
            is_local=is_local,
            threads=concurrency.core_count() if is_local else 1,
            begin=begin,
        )
        if sink.features is None:
            schema = beam_schema.shared_fields(its.element_type for its in by_split.values())
            known = {name: field for name, field in schema.items() if field}
            if schema and known == schema:
                sink = sink.with_inferred(tuple(known.values()))
            else:
                by_split, inferred = cast(Any, by_split) | InferFeatures(sink, known)

        def part(label: str, make: Callable[..., Any], *arguments: Any) -> Any:
            """What depends on features that are not yet known is a side input."""
            if sink.features is not None:
                return make(sink, *arguments)
            return beam.pvalue.AsSingleton(inferred | label >> beam.Map(make, *arguments))

        summaries = [pipeline | beam.Impulse() | "Begin" >> beam.Map(_begin, begin)]
        for name, its in by_split.items():
            encoding = part(f"Encoding({name})", _encoding, name)
            summaries.append(its | name >> SortExamples(sorting, name, encoding))
        job, timeout = MergeJob(sink.settings), sink.settings.item_timeout
        write = WriteSorted(
            workspace,
            part("Planner", _planner, list(by_split)),
            InlinePayload({}),
            InlinePayload(worker.Worker(job, workspace, 1, timeout, True)),
            has_launcher=False,
        )
        written, proof = summaries | beam.Flatten() | write
        committer = part("Committer", _committer)
        return written | CommitDataset(
            workspace, committer, beam.pvalue.AsSingleton(proof), has_launcher=False
        )


class ReadDataset(beam.PTransform):
    """Reads the dicts that `shardwright.open` gives, in parallel and so in no particular order.

    Args:
      path: a version folder, or external files.
      split: a split's name, or any TFDS split expression. The default is `train`, or the only one.
      decode: give images, audio and tensors as NumPy arrays.
      features: read only the features that have these names.
      batches: give Arrow record batches of a few megabytes, which `WriteDataset` also takes.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: str | None = None,
        *,
        decode: bool = False,
        features: Sequence[str] | None = None,
        batches: bool = False,
    ) -> None:
        super().__init__(f"ReadDataset({split})" if split else None)
        if batches and decode:
            raise UsageError("Arrow batches hold media as it is stored: omit decode or batches")
        self._reader = parts.PartReader(storage.absolute(path), split, decode, features)
        self._read = self._reader.read_batches if batches else self._reader.read

    def expand(self, root: beam.pvalue.PBegin) -> beam.PCollection:
        refuse_unsupported(root.pipeline.runner)
        return (
            root
            | beam.Impulse()
            | "ListParts" >> beam.FlatMap(_numbered_parts, self._reader)
            | Distribute()
            | "ReadPart" >> beam.FlatMap(self._read)
        )


class ReadPlan(beam.PTransform):
    """Gives the tasks that the launcher has staged, since Dataflow limits the size of a graph."""

    def __init__(self, tasks: WorkerPayload[Sequence[Task[Any]]]) -> None:
        super().__init__()
        self._tasks = tasks

    def expand(self, root: beam.pvalue.PBegin) -> beam.PCollection:
        return root | beam.Impulse() | "ReadTasks" >> beam.FlatMap(_read_tasks, self._tasks)


class Distribute(beam.PTransform):
    """Shuffles numbered lists, so that a runner can send each list's elements to another worker."""

    def expand(self, numbered: beam.PCollection) -> beam.PCollection:
        return numbered | beam.GroupByKey() | "Ungroup" >> beam.FlatMap(_elements)


class WriteShards(beam.PTransform):
    """Writes the shard and the receipt of each task. Gives the number of examples in each."""

    def __init__(self, workspace: Workspace, payload: WorkerPayload[worker.Worker]) -> None:
        super().__init__()
        self._write = _WriteShardFn(workspace, payload)

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        return tasks | Distribute() | "WriteShard" >> beam.ParDo(self._write)


class CommitDataset(beam.PTransform):
    """Waits for every shard, and then commits the result atomically. Gives its path.

    Args:
      proof: what shows that the commit is done. It may be a side input.
      on_cluster: whether the runner retries a failed bundle, and may outlive the launcher.
      has_launcher: whether one holds the lock. Otherwise the commit takes it.
    """

    def __init__(
        self,
        workspace: Workspace,
        committer: WorkerPayload[Committer] | beam.pvalue.AsSingleton,
        proof: Proof | beam.pvalue.AsSingleton,
        on_cluster: bool = True,
        has_launcher: bool = True,
    ) -> None:
        super().__init__()
        if has_launcher:
            self._commit = beam.Map(_commit, committer, proof, workspace, on_cluster)
        else:
            self._commit = beam.Map(_end, committer, proof, workspace)

    def expand(self, written: beam.PCollection) -> beam.PCollection:
        return written | "WaitForShards" >> beam.CombineGlobally(sum) | "Commit" >> self._commit


class InferFeatures(beam.PTransform):
    """Looks at every element of a dict of splits, since only all of them show each type and null.

    It gives the same dict, whose elements are now plain data, and the `Sink` with the features.

    Args:
      known: the fields that the splits' schema gives.
    """

    def __init__(self, sink: Sink, known: Mapping[str, Field]) -> None:
        super().__init__()
        self._sink, self._known = sink, known

    def expand(self, by_split: Any) -> Any:
        plain, types = {}, []
        for name, examples in by_split.items():
            infer = beam.ParDo(_InferFn(self._known)).with_outputs("types", main="elements")
            seen = _in_one_window(examples, f"Window({name})") | f"Infer({name})" >> infer
            plain[name] = seen.elements
            types.append(seen.types)
        merged = types | beam.Flatten() | beam.CombineGlobally(_merge_types)
        return plain, merged | beam.Map(_with_inferred, self._sink, self._known)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sorting:
    """How the splits of one sorted write become runs.

    Attributes:
      in_bundles: whether each bundle writes its own runs, so that no record enters the runner.
      is_local: whether this machine writes and reads all of the runs.
      threads: how many may encode the images, audio and video of one bundle.
      begin: issues the run's permit, if no launcher has. It is called before any run is written.
    """

    workspace: Workspace
    in_bundles: bool
    is_local: bool
    threads: int
    begin: Callable[[], None] | None = None
    made_in: str = dataclasses.field(default_factory=lambda: _THIS_PROCESS)

    @property
    def folder(self) -> str:
        """Only workers in the process that made the graph are sure to share one machine's disk."""
        return self.workspace.runs_folder(self.is_local and self.made_in == _THIS_PROCESS)


class SortExamples(beam.PTransform):
    """Encodes the elements of one split, and sorts them. Gives `Summaries`.

    Args:
      encoding: it may be a side input.
      watch: what checks the encoding's features after each bundle.
    """

    def __init__(
        self,
        sorting: Sorting,
        split: str,
        encoding: Encoding | beam.pvalue.AsSingleton,
        watch: StateWatch | None = None,
    ) -> None:
        super().__init__()
        self._sorting, self._split = sorting, split
        # Beam pickles the arguments together, so the watch sees the features that encode.
        encode = beam.ParDo(_EncodeFn(sorting), encoding, watch)
        self._encode = encode.with_outputs("summaries", main="records")

    def expand(self, examples: beam.PCollection) -> beam.PCollection:
        encoded = _in_one_window(examples, "Window") | "Encode" >> self._encode
        return encoded.records | SortIntoRuns(self._sorting, self._split, encoded.summaries)


class LoadShuffled(beam.PTransform):
    """Loads the tasks of one split, and sorts their records by random keys. Gives `Summaries`."""

    def __init__(
        self,
        sorting: Sorting,
        split: str,
        tasks: WorkerPayload[Sequence[Task[ItemsToShuffle]]],
        shuffler: WorkerPayload[Shuffler],
    ) -> None:
        super().__init__()
        self._sorting, self._split, self._tasks = sorting, split, tasks
        self._load = _LoadShuffledFn(sorting.workspace, shuffler)

    def expand(self, root: beam.pvalue.PBegin) -> beam.PCollection:
        load = beam.ParDo(self._load).with_outputs("summaries", main="records")
        loaded = root | ReadPlan(self._tasks) | Distribute() | "Load" >> load
        return loaded.records | SortIntoRuns(self._sorting, self._split, loaded.summaries)


class SortIntoRuns(beam.PTransform):
    """Writes batches of records to sorted temporary files. Gives the split's `Summaries`.

    A cluster first shuffles the records into small ranges of keys, so that a shard needs only a few
    of the files. A runner whose shuffle is in memory writes each bundle's records as they come.

    Args:
      summaries: the `SplitSummary` of each bundle of the records.
    """

    def __init__(self, sorting: Sorting, split: str, summaries: beam.PCollection) -> None:
        super().__init__()
        self._sorting, self._split, self._summaries = sorting, split, summaries

    def expand(self, records: beam.PCollection) -> beam.PCollection:
        sorting, summaries = self._sorting, self._summaries
        records.element_type = KeyedRecords
        if sorting.in_bundles:
            runs = records | "SortBundle" >> beam.ParDo(_SortBundleFn(sorting))
        else:
            groups = summaries | beam.CombineGlobally(SplitSummary.merge) | beam.Map(_groups)
            runs = (
                records
                | "AssignGroups" >> beam.FlatMap(_by_group, beam.pvalue.AsSingleton(groups))
                | beam.GroupByKey()
                | "SortGroup" >> beam.Map(_sort_group, sorting)
            )
        return (summaries, runs) | beam.Flatten() | "NameSplit" >> beam.Map(_of_split, self._split)


class WriteSorted(beam.PTransform):
    """Merges the `Summaries` of all splits, plans their shards, and writes them.

    It gives two PCollections: the output of `WriteShards`, and the `Proof` of the commit.

    Args:
      presorted: the summaries of the splits that the launcher has sorted itself.
      has_launcher: whether one holds the lock. Otherwise the plan takes it.
    """

    def __init__(
        self,
        workspace: Workspace,
        planner: WorkerPayload[Planner] | beam.pvalue.AsSingleton,
        presorted: WorkerPayload[Summaries],
        payload: WorkerPayload[worker.Worker],
        *,
        has_launcher: bool = True,
    ) -> None:
        super().__init__()
        plan = beam.FlatMap(_plan_shards, planner, presorted, workspace, has_launcher)
        self._plan = plan.with_outputs("proof", main="tasks")
        self._write = WriteShards(workspace, payload)

    def expand(self, summaries: beam.PCollection) -> Any:  # Beam warns of a tuple's type.
        planned = summaries | beam.CombineGlobally(_merge) | "PlanShards" >> self._plan
        return planned.tasks | self._write, planned.proof


class MapTasks(beam.PTransform):
    """Calls a function on the input of each task. The result goes to a file of the task's name."""

    def __init__(self, function: WorkerPayload[Callable[[Any], object]], folder: str) -> None:
        super().__init__()
        self._function, self._folder = function, folder

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        return tasks | Distribute() | "Call" >> beam.Map(_call_task, self._function, self._folder)


class _RecordsCoder(beam.coders.PickleCoder):
    """Beam's own would encode some batches only to report their size."""

    def _create_impl(self) -> Any:
        return CallbackCoderImpl(pickle.dumps, pickle.loads, lambda batch: batch.records.nbytes)


beam.coders.registry.register_coder(KeyedRecords, _RecordsCoder)


class _InferFn(beam.DoFn):
    def __init__(self, known: Mapping[str, Field]) -> None:
        self._known = known

    def start_bundle(self) -> None:
        self._inferrer = Inferrer(self._known)

    def process(self, element: Any) -> Iterable[Any]:
        return self._inferrer.add(element)

    def finish_bundle(self) -> Iterator[Any]:
        yield from map(GlobalWindows.windowed_value, self._inferrer.flush())
        types = GlobalWindows.windowed_value(self._inferrer.types)
        yield beam.pvalue.TaggedOutput("types", types)


class _EncodeFn(beam.DoFn):
    def __init__(self, sorting: Sorting) -> None:
        self._sorting = sorting
        self._watch: StateWatch | None = None
        self._encoder: KeyedEncoder | None = None
        self._checked_at = 0.0

    def start_bundle(self) -> None:
        self._begin = self._sorting.begin  # The runner may not have run the step `Begin` yet.

    def process(self, element: Any, encoding: Any, watch: Any) -> Iterable[Any]:
        if not self._encoder:
            from shardwright.writer.keyed.encoding import KeyedEncoder  # Late: it imports TFDS.

            self._encoder = KeyedEncoder(encoding, self._sorting.threads)
            self._watch = watch
            if self._watch:
                self._watch.start()
        ready = self._encoder.add(element)
        return map(self._checked, ready) if ready else ()

    def finish_bundle(self) -> Iterator[Any]:
        if self._encoder:
            for records in self._encoder.flush():
                yield GlobalWindows.windowed_value(self._checked(records))
            if self._watch:
                self._watch.keeps_state()
            summary = GlobalWindows.windowed_value(self._encoder.take_summary())
            yield beam.pvalue.TaggedOutput("summaries", summary)

    def teardown(self) -> None:
        if self._encoder:
            self._encoder.close()

    def _checked(self, records: KeyedRecords) -> KeyedRecords:
        """Stops a bundle whose run has failed elsewhere."""
        if time.monotonic() > self._checked_at + _PERMIT_SECONDS:
            if self._begin:
                self._begin()
            else:
                Activity(self._sorting.workspace, "Encoding").check_permit()
            self._begin, self._checked_at = None, time.monotonic()
        _count("encoded", len(records.keys))
        return records


class _LoadShuffledFn(beam.DoFn):
    def __init__(self, workspace: Workspace, payload: WorkerPayload[Shuffler]) -> None:
        self._workspace, self._payload = workspace, payload

    def process(self, task: Any) -> Iterator[Any]:
        with worker.reporting(Activity(self._workspace, task.name), is_retried=True):
            for found in self._payload.open().load(task, self._workspace):
                if isinstance(found, SplitSummary):
                    yield beam.pvalue.TaggedOutput("summaries", found)
                else:
                    yield found


class _SortBundleFn(beam.DoFn):
    def __init__(self, sorting: Sorting) -> None:
        self._sorting = sorting

    def start_bundle(self) -> None:
        self._runs = RunWriter(self._sorting.folder)

    def process(self, records: Any) -> Iterable[Any]:
        self._runs.add(records)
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

    def process(self, task: Any) -> Iterator[int]:
        receipt = self._worker.run(task)
        examples = sum(shard.examples for shard in receipt.shards)
        _count("shards", len(receipt.shards))
        _count("examples", examples)
        _count("bytes", sum(shard.size for shard in receipt.shards))
        _count("skipped", len(receipt.skipped))
        yield examples

    def finish_bundle(self) -> None:
        self._worker.wait_for_disk()

    def teardown(self) -> None:
        self.__dict__.pop("_worker", None)


# Beam checks the annotations of the functions that it calls, and cannot match generic classes.


def _by_split(examples: Any) -> dict[str, beam.PCollection]:
    given = examples if isinstance(examples, Mapping) else {DEFAULT_SPLIT: examples}
    if not all(isinstance(its, beam.PCollection) and its.is_bounded for its in given.values()):
        raise UsageError("WriteDataset takes a bounded PCollection, or a dict of them by split")
    return {str(name): its for name, its in given.items()}


def _in_one_window(examples: beam.PCollection, label: str) -> beam.PCollection:
    is_global = examples.windowing.is_default()
    return examples if is_global else examples | label >> beam.WindowInto(GlobalWindows())


def _merge_types(types: Iterable[Any]) -> Any:
    return Types.merge(types)


def _with_inferred(types: Any, sink: Any, known: Any) -> Any:
    return sink.with_inferred(types.fields(known))


def _encoding(sink: Any, split: str) -> Any:
    return sink.encoding(split)


def _planner(sink: Any, splits: Any) -> Any:
    return InlinePayload(sink.planner(splits))


def _committer(sink: Any) -> Any:
    return InlinePayload(sink.committer())


def _begin(_: bytes, begin: Any) -> Any:
    """Its empty result joins the splits' summaries, so that no shard is planned before it."""
    begin()
    return {}


def _commit(
    _: int, committer: WorkerPayload, proof: Any, workspace: Workspace, on_cluster: bool
) -> str:
    worker.run_commit(lambda: committer.open().commit(workspace), proof, workspace, on_cluster)
    return workspace.target


def _end(_: int, committer: WorkerPayload, proof: Any, workspace: Workspace) -> str:
    lifecycle.end(workspace, committer.open(), proof)
    return workspace.target


def _read_tasks(_: bytes, tasks: WorkerPayload) -> Iterator[tuple[int, Any]]:
    return _numbered_chains(tasks.open())


def _numbered_chains(tasks: Iterable[Task[Any]]) -> Iterator[tuple[int, Any]]:
    """A task that follows another joins its list, and so goes to the same worker."""
    chains: list[list[Task[Any]]] = []
    for task in tasks:
        if not (chains and task.follows):
            chains.append([])
        chains[-1].append(task)
    return enumerate(chains)


def _numbered_parts(_: bytes, reader: parts.PartReader) -> Iterator[tuple[int, Any]]:
    return enumerate([part] for part in reader.list())


def _elements(group: tuple[int, Iterable[Any]]) -> Iterator[Any]:
    _, lists = group
    for elements in lists:
        yield from elements


def _groups(summary: Any) -> Any:
    return summary.histogram.groups(BLOCK_SIZE)


def _by_group(records: Any, groups: Groups) -> Iterator[tuple[Any, Any]]:
    for group, batch in records.by_group(groups).items():
        yield group, tuple(batch)


def _sort_group(group: Any, sorting: Sorting) -> Any:
    _, batches = group
    runs = RunWriter(sorting.folder)
    for records in batches:
        runs.add(KeyedRecords(*records))
    return SplitSummary(runs.finish())


def _of_split(summary: Any, split: str) -> Any:
    return {split: summary}


def _merge(summaries: Iterable[Any]) -> Any:
    return merge_summaries(summaries)


def _plan_shards(
    summaries: Any,
    planner: WorkerPayload,
    presorted: WorkerPayload,
    workspace: Workspace,
    has_launcher: bool,
) -> Iterator[Any]:
    if has_launcher:
        activity = Activity(workspace, "The plan")
        with worker.reporting(activity, is_retried=True, as_is=True):
            activity.check_permit()
            plan = plan_once(planner.open(), {**presorted.open(), **summaries}, workspace)
    else:
        plan = lifecycle.plan(workspace, planner.open(), summaries)
    yield beam.pvalue.TaggedOutput("proof", Proof(manifest.FILE_NAME, plan.plan_digest))
    yield from _numbered_chains(plan.tasks)


def _call_task(task: Any, function: WorkerPayload, folder: str) -> None:
    results.write(lambda: function.open()(task.inputs), storage.join(folder, task.name))
    _count("tasks", 1)


def _count(name: str, amount: int) -> None:
    Metrics.counter("shardwright", name).inc(amount)
