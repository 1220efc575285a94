"""Runs the code of a TFDS builder on the launcher, writes each split, and commits them.

A split is a plain generator (generators.py) or a Beam transform (pipeline.py).
"""

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import Any

from tensorflow_datasets.core import utils

from shardwright.engine import launcher
from shardwright.engine.generation import sharding
from shardwright.engine.generation.checkpoints import Checkpoints
from shardwright.engine.generation.generators import GeneratorWriter
from shardwright.engine.generation.pipeline import SplitsPipeline
from shardwright.engine.generation.request import Request
from shardwright.engine.generation.splits import (
    blaming,
    get_splits,
    is_on_beam,
    is_sharded,
    needs_pipeline_result,
)
from shardwright.errors import UsageError
from shardwright.formats import manifest
from shardwright.formats.tfds import patches
from shardwright.formats.tfds.description import CopiedDescription, files_of, read_files
from shardwright.formats.tfds.serialized import serialized_fields
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import UserCode
from shardwright.storage import checksums
from shardwright.util.terminal import sample_names, tell
from shardwright.writer import ledger
from shardwright.writer.keyed.encoding import Encoding, Order
from shardwright.writer.keyed.job import KeyedCommitter, KeyedJob, Split
from shardwright.writer.keyed.updating import (
    UpdatingCommitter,
    UpdatingJob,
)
from shardwright.writer.result import BuildResult
from shardwright.writer.updating.versions import Parent
from shardwright.writer.worker import Worker
from shardwright.writer.workspace import Workspace


class Run:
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
        self._stored = parent.dataset.fields if parent else ()
        self._request, self._builder, self._workspace = request, request.builder, workspace
        self._runner, self._config = runner, request.download_config
        fields, settings = (
            serialized_fields(self._builder.info.features, self._stored),
            request.settings,
        )
        origin = checksums.digest([str(self._config.manual_dir), code.fingerprint()])
        self._job = (UpdatingJob if parent else KeyedJob)(
            self._builder.name, fields, settings, self._digest(), origin=origin
        )
        self._stack = contextlib.ExitStack()
        worker = Worker(self._job, workspace, 1, settings.item_timeout, not runner.is_local)
        launch = launcher.Launch(name=self._builder.name, runner=runner, code=code)
        self._pipeline = SplitsPipeline(request, launch, self._job, worker, workspace, self._stack)
        self._generators = GeneratorWriter(
            self._job, worker, workspace, runner.workers, request.show_progress
        )
        self._notes: list[str] = []
        self._reused: dict[str, int] = {}

    def run(self) -> BuildResult:
        workspace, builder = self._workspace, self._builder
        workspace.files.remove_tree(workspace.path("sorted"))
        with self._stack:
            self._stack.enter_context(patches.without_bucket_lookup())
            self._stack.enter_context(self._with_temporary_data_dir())
            self._stack.enter_context(self._pipeline.code_for_workers())
            with blaming(f"The splits of {builder.name}"):
                dl_manager = builder._make_download_manager(
                    self._request.download_dir, self._config
                )
                splits = get_splits(builder, dl_manager, self._pipeline.get)
            self._write_splits(splits)
            builder.info.download_size = dl_manager.downloaded_size
            self._commit(list(splits))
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

    def _write_splits(self, splits: Mapping[str, Any]) -> None:
        """Writes each generator's split, and adds the others to the pipeline."""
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
        for name, examples in splits.items():
            finished = checkpoints.finished_shards(name)
            if finished and (is_on_beam(examples) or checkpoints.restore(name)):
                self._reused[name] = finished
            elif is_on_beam(examples):
                self._pipeline.add(rules[name], self._encoding(name, "key"), examples)
            else:
                if finished:
                    self._notes.append(
                        f"Generated {name} again, since its generator changes state that a later "
                        "split may use."
                    )
                with checkpoints.recording(name):
                    encoding = self._encoding(name, "key or position")
                    self._generators.write(rules[name], encoding, examples)

    def _commit(self, splits: list[str]) -> None:
        """Runs the pipeline if there is one. Its graph commits, unless it must return first."""
        pipeline, builder = self._pipeline, self._builder
        needs_result = pipeline.exists and needs_pipeline_result(builder)
        if pipeline.has_splits and not needs_result:
            pipeline.run_and_commit(self._committer(splits))
            return
        if self._runner.makes_template:
            raise UsageError(
                f"{builder.name} cannot be a template: it has no Beam split left to write, or it "
                "needs the result of its pipeline. Launch it directly."
            )
        if needs_result or (pipeline.exists and not self._reused):
            builder._process_pipeline_result(pipeline_result=pipeline.run())
        self._committer(splits).commit(self._workspace)

    def _committer(self, splits: list[str]) -> KeyedCommitter:
        builder, default = self._builder, self._builder.get_default_builder_config()
        description = CopiedDescription(
            name=builder.name,
            folder=self._workspace.target,
            default_config=default.name if default else None,
            files={**read_files(self._workspace.path("files")), **described_files(builder.info)},
            changes={"version": self._workspace.target.rpartition("/")[2]},
        )
        fields = serialized_fields(builder.info.features, self._stored)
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

    def _with_temporary_data_dir(self) -> contextlib.AbstractContextManager[None]:
        """As in TFDS, files that the builder writes to its `data_dir` join the dataset."""
        folder = self._workspace.path("files")
        if not self._workspace.files.remote:
            os.makedirs(folder, exist_ok=True)
        return utils.temporary_assignment(self._builder, "_data_dir", folder)

    def _digest(self) -> str:
        info = self._builder.info
        fields = [field.to_dict() for field in serialized_fields(info.features, self._stored)]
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


def described_files(info: Any) -> dict[str, bytes]:
    with blaming("The dataset's description"):
        return files_of(info)
