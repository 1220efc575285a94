"""The one Beam pipeline that the splits of a TFDS builder share, if they are Beam transforms."""

import contextlib
import functools
from typing import Any

import apache_beam as beam

from shardwright import storage
from shardwright.engine import launcher, transforms
from shardwright.engine.generation.request import Request
from shardwright.engine.generation.splits import (
    blaming,
)
from shardwright.formats.tfds import patches
from shardwright.runners import payload, preflight
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import UserCode
from shardwright.util.terminal import tell
from shardwright.writer.job import Committer
from shardwright.writer.keyed.encoding import Encoding
from shardwright.writer.keyed.job import KeyedJob, Split, runs_folder
from shardwright.writer.worker import Worker
from shardwright.writer.workspace import Workspace


def problems(runner: Runner, manual_dir: Any, folder: str | None) -> list[preflight.Problem]:
    """Returns what would keep the builder's Beam pipeline from running on the runner's workers."""
    if runner.is_local:
        return []
    source = storage.absolute(manual_dir) if manual_dir else None
    # The builder may read a local source on the launcher, and give the workers something else.
    source = source if source and storage.get_filesystem(source).remote else None
    return preflight.problems(runner, None, UserCode(), source, folder)


class SplitsPipeline:
    """It is made on first use. `stack` releases what was shipped to the workers."""

    def __init__(
        self,
        request: Request,
        launch: launcher.Launch,
        job: KeyedJob,
        worker: Worker,
        workspace: Workspace,
        stack: contextlib.ExitStack,
    ) -> None:
        self._request, self._launch, self._runner = request, launch, launch.runner
        self._job, self._worker, self._workspace, self._stack = job, worker, workspace, stack
        self._pipeline: beam.Pipeline | None = None
        self._written: list[beam.PCollection] = []

    @property
    def exists(self) -> bool:
        return self._pipeline is not None

    @property
    def has_splits(self) -> bool:
        return bool(self._written)

    def get(self) -> beam.Pipeline:
        if self._pipeline is None:
            manual_dir = self._request.download_config.manual_dir
            preflight.require_none(problems(self._runner, manual_dir, self._workspace.target))
            # TFDS turns the checks off, so existing builders may not pass them.
            self._pipeline = self._runner.new_pipeline(self._launch.name, checks_types=False)
        return self._pipeline

    def add(self, split: Split, encoding: Encoding, examples: Any) -> None:
        write = transforms.WriteKeyedShards(self._keyed_write, encoding, split)
        with blaming(f"Split {split.name}"):
            if isinstance(examples, beam.PTransform):
                examples = self.get() | split.name >> examples
            self._written.append(examples | f"{split.name}_write" >> write)

    def run(self) -> Any:
        if self._request.show_progress:
            tell("Running the builder's Beam pipeline")
        return launcher.run_pipeline(self.get(), self._worker, self._workspace, self._launch)

    def run_and_commit(self, committer: Committer) -> None:
        workspace, runner = self._workspace, self._runner
        workspace.expect_commit()
        commit = transforms.CommitDataset(
            workspace, self._ship(committer), committer.proof, not runner.is_local
        )
        self._written | "AllSplits" >> beam.Flatten() | commit
        self.run()
        if not runner.makes_template:
            launcher.require_committed(workspace, committer)

    def code_for_workers(self) -> contextlib.AbstractContextManager[None]:
        if self._runner.in_process:
            return contextlib.nullcontext()
        folder = self._workspace.path("plans")
        return payload.with_every_pickle(self._launch.code, patches.disable_bucket_lookup, folder)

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

    def _ship(self, content: Any) -> payload.WorkerPayload[Any]:
        shipped = self._runner.ship(content, UserCode(), self._workspace.path("plans"))
        return self._stack.enter_context(shipped)
