"""Decides whether the dataset of a TFDS builder is reused, built or updated."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from shardwright import storage
from shardwright.engine import launcher
from shardwright.engine.generation.finished import find_finished, report_update
from shardwright.engine.generation.pipeline import problems
from shardwright.engine.generation.request import Request
from shardwright.engine.generation.run import Run, described_files
from shardwright.engine.generation.splits import is_sharded
from shardwright.errors import UsageError
from shardwright.formats.tfds.serialized import serialized_fields
from shardwright.runners import preflight
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import UserCode, find_builder_code
from shardwright.writer.keyed.updating import (
    NEEDS_KEYS,
    open_ledger,
)
from shardwright.writer.result import BuildResult
from shardwright.writer.updating.versions import Parent, find_parent
from shardwright.writer.workspace import Workspace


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
        result = Run(request, runner, code, workspace.for_a_new_run().for_writing()).run()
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
    open_ledger(parent, serialized_fields(request.builder.info.features, parent.dataset.fields))
    if runner.dry_run:
        note = "This was a dry run: the builder's code was not run, so its new keys are unknown."
        return BuildResult.planned(request.folder, (), (), [note])
    settings = dataclasses.replace(request.settings, **stored)
    with launcher.locked(workspace, runner):
        run = workspace.for_a_new_run().for_writing()
        result = Run(
            dataclasses.replace(request, settings=settings), runner, code, run, parent
        ).run()
    return report_update(result, parent)


def write_description_only(builder: Any, folder: str) -> None:
    """Does what TFDS does for `max_examples_per_split=0`. A real build replaces the result."""
    if not storage.get_filesystem(folder).has_files(folder):
        for name, data in described_files(builder.info).items():
            storage.write(storage.join(folder, name), data)
