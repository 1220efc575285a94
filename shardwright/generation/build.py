"""Runs the build of a TFDS builder on the launcher.

A split that is a generator is encoded here, on every core. The splits that are Beam transforms
share one pipeline, in which each is followed by `WriteKeyedShards`.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam
from tensorflow_datasets.core import utils

from shardwright import concurrency, launcher, storage, transforms
from shardwright.errors import ShardwrightError, UsageError, blame
from shardwright.formats import manifest
from shardwright.formats.tfds import patches
from shardwright.formats.tfds.description import CopiedDescription, files_of, read_files
from shardwright.formats.tfds.serialized import serialized_fields
from shardwright.generation import sharding
from shardwright.generation.checkpoints import Checkpoints
from shardwright.generation.finished import find_finished, report_update
from shardwright.generation.splits import get_splits, is_on_beam, is_sharded, needs_pipeline_result
from shardwright.runners import payload, preflight
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import UserCode, find_builder_code
from shardwright.settings import Settings
from shardwright.storage import checksums
from shardwright.terminal import sample_names, tell
from shardwright.writer import ledger, progress
from shardwright.writer.keyed.encoding import Encoding, KeyedEncoder, Order
from shardwright.writer.keyed.job import KeyedCommitter, KeyedJob, Split, SplitSummary, runs_folder
from shardwright.writer.keyed.runs import RunWriter
from shardwright.writer.keyed.updating import (
    NEEDS_KEYS,
    UpdatingCommitter,
    UpdatingJob,
    open_ledger,
)
from shardwright.writer.result import BuildResult
from shardwright.writer.updating.versions import Parent, find_parent
from shardwright.writer.worker import Worker
from shardwright.writer.workspace import Workspace


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """What to build, and where.

    Attributes:
      given: the names of the settings that the user chose.
      download_config: TFDS's DownloadConfig.
    """

    builder: Any
    folder: str
    settings: Settings
    given: frozenset[str]
    download_config: Any
    download_dir: Any = None
    overwrite: bool = False
    update: bool = False
    show_progress: bool = False


def build(request: Request, runner: Runner) -> BuildResult:
    """Builds the dataset, or resumes or reuses an earlier build of it."""
    workspace, code = Workspace(request.folder), find_builder_code(request.builder)
    if request.update and (request.overwrite or runner.makes_template):
        raise UsageError("update goes with neither overwrite nor a template")
    if request.update and (request.builder.info.disable_shuffling or is_sharded(request.builder)):
        raise UsageError(f"{NEEDS_KEYS}, as {request.builder.name} does. Pass --overwrite")
    # A sample must never be taken for the whole dataset.
    names = (request.given - {"item_timeout"}) | {"format", "max_examples_per_split"}
    required = {name: getattr(request.settings, name) for name in names}
    if not runner.dry_run:
        launcher.check_target(request.download_config.manual_dir, request.folder)
        launcher.finish_interrupted_commit(workspace)
    if request.update and (parent := find_parent(request.folder)):
        return _update(request, runner, code, parent, required)
    if not request.overwrite and (result := find_finished(workspace, required)):
        if runner.makes_template:  # Whoever asked for a template expects to find one.
            runner.run_nothing(request.builder.name)
        return result
    if runner.dry_run:
        preflight.require_none(problems(runner, request.download_config.manual_dir, request.folder))
        note = "This was a dry run: the builder's code was not run, and nothing was written."
        return BuildResult.planned(request.folder, (), (), [note])
    with launcher.locked(workspace, runner):
        if request.overwrite:
            workspace.clear()
        elif result := find_finished(workspace, required):  # An earlier job has just committed.
            workspace.clear()
            return result
        result = _Build(request, runner, code, workspace.for_a_new_run().for_writing()).run()
    if not request.update:
        return result
    added = sum(split["examples"] for split in result.splits.values())
    return dataclasses.replace(result, changes={"added": added, "removed": 0, "changed": 0})


def _update(
    request: Request, runner: Runner, code: UserCode, parent: Parent, required: Mapping[str, Any]
) -> BuildResult:
    """Runs the whole builder, and stores the examples whose keys `parent` lacks."""
    workspace, stored = Workspace(request.folder), parent.dataset.settings
    parent.require_settings(required, {name: stored.get(name) for name in required})
    if stored["max_examples_per_split"]:
        raise parent.refusal("it is a sample, built with max_examples_per_split")
    open_ledger(parent, serialized_fields(request.builder.info.features))
    if runner.dry_run:
        note = "This was a dry run: the builder's code was not run, so its new keys are unknown."
        return BuildResult.planned(request.folder, (), (), [note])
    settings = dataclasses.replace(request.settings, **stored)
    with launcher.locked(workspace, runner):
        run = workspace.for_a_new_run().for_writing()
        result = _Build(
            dataclasses.replace(request, settings=settings), runner, code, run, parent
        ).run()
    return report_update(result, parent)


def problems(runner: Runner, manual_dir: Any, folder: str | None) -> list[preflight.Problem]:
    """Returns what would keep the builder's Beam pipeline from running on the runner's workers."""
    if runner.is_local:
        return []
    source = storage.absolute(manual_dir) if manual_dir else None
    # The builder may read a local source on the launcher, and give the workers something else.
    source = source if source and storage.get_filesystem(source).remote else None
    return preflight.problems(runner, None, UserCode(), source, folder)


def write_description_only(builder: Any, folder: str) -> None:
    """Does what TFDS does for `max_examples_per_split=0`. A real build replaces the result."""
    if not storage.get_filesystem(folder).has_files(folder):
        for name, data in _files_of(builder.info).items():
            storage.write(storage.join(folder, name), data)


class _Build:
    """One run of a build. Its caller holds the lock."""

    def __init__(
        self,
        request: Request,
        runner: Runner,
        code: UserCode,
        workspace: Workspace,
        parent: Parent | None = None,
    ) -> None:
        self._parent = parent
        self._request, self._builder, self._workspace = request, request.builder, workspace
        self._runner, self._config = runner, request.download_config
        self._launch = launcher.Launch(name=self._builder.name, runner=runner, code=code)
        fields, settings = serialized_fields(self._builder.info.features), request.settings
        origin = checksums.digest([str(self._config.manual_dir), code.fingerprint()])
        self._job = (UpdatingJob if parent else KeyedJob)(
            self._builder.name, fields, settings, self._digest(), origin=origin
        )
        self._worker = Worker(self._job, workspace, 1, settings.item_timeout, not runner.is_local)
        self._stack = contextlib.ExitStack()
        self._notes: list[str] = []
        self._reused: dict[str, int] = {}

    def run(self) -> BuildResult:
        workspace, builder = self._workspace, self._builder
        workspace.files.remove_tree(workspace.path("sorted"))
        with self._stack:
            self._stack.enter_context(patches.without_bucket_lookup())
            self._stack.enter_context(self._with_temporary_data_dir())
            self._stack.enter_context(self._code_for_workers())
            with _blaming(f"The splits of {builder.name}"):
                dl_manager = builder._make_download_manager(
                    self._request.download_dir, self._config
                )
                splits = get_splits(builder, dl_manager, lambda: self._pipeline)
            written = self._write_splits(splits)
            builder.info.download_size = dl_manager.downloaded_size
            self._commit(list(splits), written)
        if self._runner.makes_template:
            self._notes.append("Wrote the template. Its job writes and commits the dataset.")
            return BuildResult.planned(workspace.target, (), (), self._notes)
        workspace.clear()
        if kept := sample_names(self._reused):
            remedy = "update again" if self._parent else "pass --overwrite"
            self._notes.append(
                f"Kept the splits that an interrupted build had finished: {kept}. "
                f"If their inputs have changed since, {remedy}."
            )
        dataset = manifest.load(workspace.target)
        return BuildResult.of(workspace.target, dataset, sum(self._reused.values()), self._notes)

    def _write_splits(self, splits: Mapping[str, Any]) -> list[beam.PCollection]:
        """Writes each generator's split. Returns the ends of the graphs that write the others."""
        checkpoints = Checkpoints(self._builder, splits, self._job, self._workspace)
        rules = {name: self._rules(name, is_on_beam(examples)) for name, examples in splits.items()}
        generators = [name for name, examples in splits.items() if not is_on_beam(examples)]
        if generators and not self._runner.is_local:
            self._tell_once(
                f"A plain generator cannot be distributed, so {sample_names(generators)} runs on "
                "this machine. To use the workers, return a Beam transform from _generate_examples."
            )
        if len(generators) < len(splits) and self._request.settings.max_examples_per_split:
            self._notes.append("As in TFDS, max_examples_per_split does not limit a Beam split.")
        written = []
        for name, examples in splits.items():
            finished = checkpoints.finished_shards(name)
            if finished and (is_on_beam(examples) or checkpoints.restore(name)):
                self._reused[name] = finished
            elif is_on_beam(examples):
                written.append(self._add_to_pipeline(rules[name], examples))
            else:
                if finished:
                    self._notes.append(
                        f"Generated {name} again, since its generator changes state that a later "
                        "split may use."
                    )
                with checkpoints.recording(name):
                    self._write_generated(rules[name], examples)
        return written

    def _write_generated(self, split: Split, examples: Iterable[Any]) -> None:
        folder = runs_folder(self._workspace, is_local=True)
        try:
            tasks = self._job.plan(self._sort(split.name, examples, folder), split, self._workspace)
            with launcher.watched(self._worker, self._workspace, is_local=True):
                list(concurrency.ordered_map(self._worker.run, tasks, self._runner.workers))
        finally:
            storage.get_filesystem(folder).remove_tree(folder)

    def _sort(self, split: str, examples: Iterable[Any], folder: str) -> SplitSummary:
        """Encodes a generator's examples, and sorts them into runs."""
        encoder = KeyedEncoder(
            self._encoding(split, "key or position"), self._runner.workers, may_fork=True
        )
        runs = RunWriter(folder)
        element: Any = None
        counter = progress.counter(f"Generating {split}", self._request.show_progress)
        with contextlib.closing(encoder), counter:
            try:
                for element in itertools.islice(
                    examples, self._job.settings.max_examples_per_split
                ):
                    for records in encoder.add(element):
                        runs.add(records)
                        counter.update(len(records.keys))
            except ShardwrightError:
                raise
            except Exception as error:
                is_pair = isinstance(element, tuple) and len(element) == 2
                place = f", after the example with the key {element[0]!r}" if is_pair else ""
                raise blame(f"Split {split}{place}", error) from error
            for records in encoder.flush():
                runs.add(records)
                counter.update(len(records.keys))
        return dataclasses.replace(encoder.take_summary(), runs=runs.finish())

    def _add_to_pipeline(self, split: Split, examples: Any) -> beam.PCollection:
        write = transforms.WriteKeyedShards(
            self._keyed_write, self._encoding(split.name, "key"), split
        )
        with _blaming(f"Split {split.name}"):
            if isinstance(examples, beam.PTransform):
                examples = self._pipeline | split.name >> examples
            return examples | f"{split.name}_write" >> write

    def _commit(self, splits: list[str], written: list[beam.PCollection]) -> None:
        """Runs the pipeline if there is one. Its graph commits, unless it must return first."""
        workspace, runner, builder = self._workspace, self._runner, self._builder
        needs_result = "_pipeline" in vars(self) and needs_pipeline_result(builder)
        if runner.makes_template and (needs_result or not written):
            raise UsageError(
                f"{builder.name} cannot be a template: it has no Beam split left to write, or it "
                "needs the result of its pipeline. Launch it directly."
            )
        if written and not needs_result:
            workspace.expect_commit()
            committer = self._committer(splits)
            for_commit = self._ship(committer)
            commit = transforms.CommitDataset(
                workspace, for_commit, committer.proof, not runner.is_local
            )
            written | "AllSplits" >> beam.Flatten() | commit
            self._run_pipeline()
            if not runner.makes_template:
                launcher.require_committed(workspace, committer)
            return
        if needs_result or ("_pipeline" in vars(self) and not self._reused):
            builder._process_pipeline_result(pipeline_result=self._run_pipeline())
        self._committer(splits).commit(workspace)

    def _run_pipeline(self) -> Any:
        if self._request.show_progress:
            tell("Running the builder's Beam pipeline")
        return launcher.run_pipeline(self._pipeline, self._worker, self._workspace, self._launch)

    @functools.cached_property
    def _pipeline(self) -> beam.Pipeline:
        preflight.require_none(
            problems(self._runner, self._config.manual_dir, self._workspace.target)
        )
        # TFDS turns the checks off, so existing builders may not pass them.
        return self._runner.new_pipeline(self._builder.name, checks_types=False)

    @functools.cached_property
    def _keyed_write(self) -> transforms.KeyedWrite:
        runner = self._runner
        folder = runs_folder(self._workspace, runner.shuffles_in_memory)
        if runner.shuffles_in_memory:
            self._stack.callback(storage.get_filesystem(folder).remove_tree, folder)
        return transforms.KeyedWrite(
            job=self._job,
            workspace=self._workspace,
            worker=self._ship(self._worker),
            runs_folder=folder,
            shuffles_in_memory=runner.shuffles_in_memory,
            threads=runner.workers if runner.in_process else 1,
            has_launcher=True,
        )

    def _committer(self, splits: list[str]) -> KeyedCommitter:
        builder, default = self._builder, self._builder.get_default_builder_config()
        description = CopiedDescription(
            name=builder.name,
            folder=self._workspace.target,
            default_config=default.name if default else None,
            files={**read_files(self._workspace.path("files")), **_files_of(builder.info)},
            changes={"version": self._workspace.target.rpartition("/")[2]},
        )
        fields = serialized_fields(builder.info.features)
        kind = UpdatingCommitter if self._parent else KeyedCommitter
        return kind(self._job, splits, fields, description.metadata)

    def _rules(self, name: str, on_beam: bool) -> Split:
        config, is_shuffled = self._config, not self._builder.info.disable_shuffling
        # On Beam, TFDS's shards of unshuffled keys can be of any size, so ours are used instead.
        cut = (sharding.by_hash if is_shuffled else None) if on_beam else sharding.by_count
        if "shard_size" in self._request.given:
            cut = None
        return Split(
            name,
            ("any" if on_beam else "first") if config.ignore_duplicates else "error",
            cut and functools.partial(cut, config.get_shard_config()),
        )

    def _encoding(self, split: str, unshuffled: Order) -> Encoding:
        builder = self._builder
        keeps_order = builder.info.disable_shuffling or is_sharded(builder)
        return Encoding(builder.info.features, split, unshuffled if keeps_order else "hash")

    def _ship(self, content: Any) -> payload.WorkerPayload[Any]:
        shipped = self._runner.ship(content, UserCode(), self._workspace.path("plans"))
        return self._stack.enter_context(shipped)

    def _code_for_workers(self) -> contextlib.AbstractContextManager[None]:
        if self._runner.in_process:
            return contextlib.nullcontext()
        folder = self._workspace.path("plans")
        return payload.with_every_pickle(self._launch.code, patches.disable_bucket_lookup, folder)

    def _with_temporary_data_dir(self) -> contextlib.AbstractContextManager[None]:
        """As in TFDS, files that the builder writes to its `data_dir` join the dataset."""
        folder = self._workspace.path("files")
        if not self._workspace.files.remote:
            os.makedirs(folder, exist_ok=True)
        return utils.temporary_assignment(self._builder, "_data_dir", folder)

    def _digest(self) -> str:
        info = self._builder.info
        fields = [field.to_dict() for field in serialized_fields(info.features)]
        options = self._config.ignore_duplicates, info.disable_shuffling
        settings = self._request.settings.recorded()
        base = [ledger.identity(self._parent.dataset)] if self._parent else []
        return checksums.digest([info.full_name, fields, options, settings, *base])

    def _tell_once(self, note: str) -> None:
        """Says at once what the user should not learn only when the build has ended."""
        if self._request.show_progress:
            tell(f"Note: {note}")
        else:
            self._notes.append(note)


def _files_of(info: Any) -> dict[str, bytes]:
    with _blaming("The dataset's description"):
        return files_of(info)


@contextlib.contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except ShardwrightError:
        raise
    except Exception as error:
        raise blame(source, error) from error
