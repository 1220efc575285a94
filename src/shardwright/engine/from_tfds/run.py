"""Runs the code of a TFDS builder on the launcher, sorts each split, and writes them.

A split is a plain generator, which the launcher sorts itself, a list of paths, which workers parse,
or a Beam transform. The splits that are transforms share one pipeline, which then also writes and
commits the others.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
from tensorflow_datasets.core import dataset_info, utils

from shardwright import storage
from shardwright.engine import jobs
from shardwright.engine.from_tfds import sharding
from shardwright.engine.from_tfds.path_contract import SplitPaths
from shardwright.engine.from_tfds.path_sorting import Identify, Parser, PathSorting
from shardwright.engine.from_tfds.request import TfdsRequest
from shardwright.engine.from_tfds.splits import (
    get_splits,
    is_on_beam,
    is_sharded,
    needs_pipeline_result,
)
from shardwright.engine.options import BuildOptions
from shardwright.engine.transforms import SortExamples, Sorting
from shardwright.engine.user_state import FeatureState
from shardwright.errors import BuildError, ShardwrightError, UsageError, blame, blaming
from shardwright.formats.manifest import Skipped
from shardwright.formats.tfds import patches
from shardwright.formats.tfds.description import CopiedDescription, files_of, read_files
from shardwright.runners import payload, preflight
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import UserCode
from shardwright.schema.field import Field
from shardwright.storage import checksums
from shardwright.util import concurrency
from shardwright.util.terminal import sample_names, tell
from shardwright.writer import progress
from shardwright.writer.committer import DatasetCommitter
from shardwright.writer.keyed.encoding import Encoding, KeyedEncoder, Order
from shardwright.writer.keyed.merging import Duplicates, MergeJob
from shardwright.writer.keyed.planning import Planner, ShardPlanner, Split, require_examples
from shardwright.writer.keyed.runs import RunWriter, SplitSummary
from shardwright.writer.keyed.updating import UpdatePlanner
from shardwright.writer.ledger import Origin
from shardwright.writer.workspace import Workspace


def problems(runner: Runner, source: str | None, folder: str | None) -> list[preflight.Problem]:
    """Returns what would keep the builder's Beam pipeline from running on the runner's workers."""
    if runner.is_local:
        return []
    # The builder may read a local source on the launcher, and give the workers something else.
    is_remote = source and storage.get_filesystem(source).remote
    return preflight.problems(runner, None, UserCode(), source if is_remote else None, folder)


def described_files(info: dataset_info.DatasetInfo) -> dict[str, bytes]:
    with blaming("The dataset's description"):
        return files_of(info)


def _prepare_local_worker(roots: Collection[str]) -> None:
    sys.path[:0] = roots
    patches.prepare_worker()


class ByPath(NamedTuple):
    """The inputs of a builder that parses by path."""

    paths: SplitPaths
    identify: Identify


class Generation:
    """One run of a builder. Its caller holds the lock."""

    def __init__(
        self,
        request: TfdsRequest,
        options: BuildOptions,
        launch: jobs.Launch,
        workspace: Workspace,
        by_path: ByPath | None,
    ) -> None:
        self._by_path = by_path
        self._skipped: list[Skipped] = []
        self._request, self._builder, self._options = request, request.builder, options
        self._launch, self._runner, self._workspace = launch, launch.runner, workspace
        self._run = jobs.Run(workspace, launch)
        self._pipeline: beam.Pipeline | None = None
        self._notes: list[str] = []

    def run(
        self,
        origin: Callable[[], Origin],
        is_update: bool,
        if_different: str | None,
        check: Callable[[Sequence[Field]], None] | None,
    ) -> list[str]:
        """Writes and commits the dataset, and returns notes for the user.

        Args:
          origin: returns what the ledger records. It may have to wait, so it is called late.
          if_different: as in `DatasetCommitter`.
          check: gets the final fields before any shard is written, and raises to refuse them.
        """
        builder, run = self._builder, self._run
        with run:
            self._prepare()
            splits: Mapping[str, Any]
            if self._by_path:
                splits = self._by_path.paths
                presorted, on_beam = self._sort_paths(self._by_path)
            else:
                with blaming(f"The splits of {builder.name}"):
                    manager = self._request.download_manager()
                    splits = get_splits(builder, manager, self._get_pipeline)
                presorted, on_beam = self._sort(splits)
                builder.info.download_size = manager.downloaded_size
            fresh = self._planner(splits)
            if check:
                check(fresh.fields)
            planner: Planner = fresh
            if is_update:
                planner = UpdatePlanner(
                    fresh=fresh,
                    features_json=described_files(builder.info)["features.json"],
                    missing=self._options.missing,
                    is_complete=True,
                )
            worker = run.worker(MergeJob(fresh.settings), threads=1)

            def committer() -> DatasetCommitter:
                return DatasetCommitter(
                    description=self._description(),
                    settings=fresh.settings,
                    origin=origin(),
                    plan_digest="" if is_update or if_different else fresh.plan_digest,
                    rejected=self._skipped,
                    if_different=if_different,
                )

            if on_beam:
                written = run.write_sorted(on_beam, planner, worker, presorted)
                # A local launcher commits afterwards, and so need not wait here for the `origin`.
                if not (self._runner.is_local or needs_pipeline_result(builder)):
                    self._announce_pipeline()
                    run.execute_and_commit(written, committer())
                    return self._notes
            if self._runner.makes_template:
                raise UsageError(
                    f"{builder.name} cannot be a template: it has no Beam split, or it needs the "
                    "result of its pipeline. Launch it directly."
                )
            if not on_beam:
                tasks = planner.plan(presorted, self._workspace).tasks
                with run.watched():
                    list(concurrency.ordered_map(worker.run, tasks, self._runner.workers))
                    worker.wait_for_disk()
            if self._pipeline:
                self._announce_pipeline()
                result = run.execute(self._pipeline)
                with blaming(f"The result of the pipeline of {builder.name}"):
                    builder._process_pipeline_result(pipeline_result=result)
            committer().commit(self._workspace)
        return self._notes

    def _prepare(self) -> None:
        run, workspace = self._run, self._workspace
        run.enter_context(patches.without_bucket_lookup())
        # As in TFDS, files that the builder writes to its `data_dir` join the dataset.
        folder = workspace.path("files")
        if not workspace.files.remote:
            os.makedirs(folder, exist_ok=True)
        run.enter_context(utils.temporary_assignment(self._builder, "_data_dir", folder))
        if not self._runner.in_process:
            code = self._launch.code
            prepare: Callable[[], None] = patches.prepare_worker
            if self._runner.is_local:  # Its processes can import the modules where they are.
                prepare, code = functools.partial(_prepare_local_worker, code.roots), UserCode()
            run.enter_context(payload.with_every_pickle(code, prepare, workspace.path("plans")))

    def _get_pipeline(self) -> beam.Pipeline:
        if self._pipeline is None:
            if self._request.settings.max_examples_per_split:
                raise UsageError(
                    f"{self._builder.name} runs on Beam, which cannot stop a builder's transforms "
                    "after some examples, so max_examples_per_split would run the whole job. For "
                    "a trial, give it a SOURCE or a config with fewer inputs."
                )
            found = problems(self._runner, self._request.source, self._workspace.target)
            preflight.require_none(found)
            # TFDS turns the checks off, so existing builders may not pass them.
            self._pipeline = self._runner.new_pipeline(self._launch.name, checks_types=False)
        return self._pipeline

    def _sort(
        self, splits: Mapping[str, Any]
    ) -> tuple[dict[str, SplitSummary], list[beam.PCollection]]:
        """Sorts each generator's split, and adds the others to the pipeline, in their order."""
        runner = self._runner
        generators = [name for name, examples in splits.items() if not is_on_beam(examples)]
        has_transforms = len(generators) < len(splits)
        if has_transforms:
            self._get_pipeline()  # What it refuses must be known before a generator runs.
        if generators and not runner.is_local:
            self._tell_once(
                f"A plain generator cannot be distributed, so {sample_names(generators)} runs on "
                "this machine. To use the workers, return a Beam transform from _generate_examples."
            )
        sorting = self._run.sorting(
            is_local=runner.is_local or not has_transforms,
            threads=runner.workers if runner.in_process else 1,
        )
        for name in splits:
            Split(name)  # A bad name must not be found only after hours.
        presorted, on_beam = {}, []
        for name, examples in splits.items():
            if name in generators:
                presorted[name] = self._sort_generator(name, examples, sorting)
                continue
            with blaming(f"Split {name}"):
                if isinstance(examples, beam.PTransform):
                    examples = self._get_pipeline() | name >> examples
                encoding = self._encoding(name, "key")
                watch = None if encoding.is_stateless else FeatureState(encoding.features)
                sort = SortExamples(sorting, name, encoding, watch)
                on_beam.append(examples | f"{name}_sort" >> sort)
        return presorted, on_beam

    def _sort_paths(
        self, by_path: ByPath
    ) -> tuple[dict[str, SplitSummary], list[beam.PCollection]]:
        """On a cluster, one job parses the paths, and a second one writes the shards."""
        request, runner, paths = self._request, self._runner, by_path.paths
        if runner.makes_template:
            raise UsageError(f"{self._builder.name} parses by path, so it cannot be a template")
        for name, its in paths.items():
            Split(name)
            if not (its or self._options.update):
                raise BuildError(f"Split {name} is empty: _split_paths gave it no path")
        parser = Parser(type(self._builder).PARSE_FCN, request.settings.on_error == "skip")
        limit = request.settings.max_examples_per_split
        if limit:
            sample = functools.partial(parser.sample, limit=limit, skipped=self._skipped)
            return self._sort({name: sample(its) for name, its in paths.items()})
        on_beam = []
        if not runner.is_local:  # The step that plans the shards needs an input.
            on_beam.append(self._get_pipeline() | "NoSummaries" >> beam.Create([{}]))
        encodings = {name: self._encoding(name, "key") for name in paths}
        sorting = PathSorting(parser, by_path.identify, self._workspace, self._launch)
        summaries, self._skipped = sorting.sort(paths, encodings)
        for name, summary in summaries.items():
            if self._skipped and not (summary.runs or self._options.update):
                first = ": ".join(self._skipped[0])
                raise BuildError(f"Split {name} is empty, and the first skipped path is {first}")
        return summaries, on_beam

    def _sort_generator(
        self, split: str, examples: Iterable[Any], sorting: Sorting
    ) -> SplitSummary:
        """The generator runs on this thread, and its examples are encoded on every core."""
        encoding = self._encoding(split, "key or position")
        encoder = KeyedEncoder(encoding, self._runner.workers, may_fork=True)
        runs, limit = RunWriter(sorting.folder), self._request.settings.max_examples_per_split
        counter = progress.counter(f"Generating {split}", self._launch.show_progress)
        element: Any = None
        with contextlib.closing(encoder), counter:
            try:
                for element in itertools.islice(examples, limit):
                    for records in encoder.add(element):
                        runs.add(records)
                        counter.update(len(records.keys))
            except ShardwrightError:
                raise
            except (Exception, SystemExit) as error:
                is_pair = isinstance(element, tuple) and len(element) == 2
                place = f", after the example with the key {element[0]!r}" if is_pair else ""
                raise blame(f"Split {split}{place}", error) from error
            for records in encoder.flush():
                runs.add(records)
                counter.update(len(records.keys))
        summary = dataclasses.replace(encoder.take_summary(), runs=runs.finish())
        if not self._options.update:  # An update may have nothing new for a split.
            require_examples(split, summary)
        return summary

    def _encoding(self, split: str, unshuffled: Order) -> Encoding:
        builder = self._builder
        keeps_order = builder.info.disable_shuffling or is_sharded(builder)
        order = unshuffled if keeps_order else "hash"
        return Encoding(builder.info.features, split, order, is_stateless=self._options.processes)

    def _planner(self, splits: Mapping[str, Any]) -> ShardPlanner:
        info, settings = self._builder.info, self._request.settings
        fields = self._request.fields()
        rules = self._request.download_config.ignore_duplicates, info.disable_shuffling
        described = [info.full_name, [f.to_dict() for f in fields], rules, settings.recorded()]
        return ShardPlanner(
            name=self._builder.name,
            fields=fields,
            settings=settings,
            splits=[self._split(name, is_on_beam(examples)) for name, examples in splits.items()],
            plan_digest=checksums.digest(described),
        )

    def _split(self, name: str, on_beam: bool) -> Split:
        config = self._request.download_config
        duplicates: Duplicates = "error"
        if config.ignore_duplicates:
            duplicates = "any" if on_beam or self._by_path else "first"
        # On Beam, TFDS's shards of unshuffled keys can be of any size, so ours are used instead.
        is_uneven = on_beam and self._builder.info.disable_shuffling
        if is_uneven or "shard_size" in self._request.given:
            return Split(name, duplicates)
        cut = sharding.by_hash if on_beam else sharding.by_count
        return Split(name, duplicates, functools.partial(cut, config.get_shard_config()))

    def _description(self) -> CopiedDescription:
        builder, workspace = self._builder, self._workspace
        default = builder.get_default_builder_config()
        return CopiedDescription(
            name=builder.name,
            folder=workspace.target,
            default_config=default.name if default else None,
            files={**read_files(workspace.path("files")), **described_files(builder.info)},
            changes={"version": workspace.target.rpartition("/")[2]},
        )

    def _announce_pipeline(self) -> None:
        if self._launch.show_progress:
            tell("Running the builder's Beam pipeline")

    def _tell_once(self, note: str) -> None:
        """Says at once what the user should not learn only when the build has ended."""
        if self._launch.show_progress:
            tell(f"Note: {note}")
        else:
            self._notes.append(note)
