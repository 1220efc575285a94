"""Lists the inputs of a build, infers its schema and plans its shards."""

import contextlib
import dataclasses
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardwright import storage
from shardwright.engine.launcher import scans
from shardwright.engine.launcher.jobs import Launch, finish_interrupted_commit
from shardwright.errors import UsageError
from shardwright.formats.settings import Settings
from shardwright.formats.tfds.description import BaseDescription
from shardwright.runners import fingerprint, preflight, shared_state
from shardwright.runners.runner import Runner
from shardwright.runners.user_code import find_user_code
from shardwright.schema.field import is_utf8
from shardwright.schema.splits import Fractions
from shardwright.sources.base import Listing, Source, loader_of
from shardwright.storage import spool
from shardwright.storage.input_file import locate
from shardwright.util.terminal import tell
from shardwright.writer.plan import assign_splits, make_plan
from shardwright.writer.recipe import Features, Recipe, accept_rejected, infer_schema, list_inputs
from shardwright.writer.source_job import BuildPlan
from shardwright.writer.updating import versions
from shardwright.writer.workspace import Workspace


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildRequest:
    source: Source
    features: Features
    description: BaseDescription  # It names the dataset and its version folder.
    settings: Settings
    overwrite: bool = False
    repair: bool = False
    show_progress: bool = False


class Prepared(NamedTuple):
    """A build whose inputs are listed and whose shards are planned."""

    plan: BuildPlan
    description: BaseDescription
    workspace: Workspace
    launch: Launch
    notes: list[str]


@contextlib.contextmanager
def prepared(request: BuildRequest, runner: Runner) -> Iterator[Prepared]:
    source, settings, target = request.source, request.settings, request.description.folder
    code = find_user_code(source)
    if not runner.is_local:
        data_dir = target.rsplit("/", 3)[0]
        preflight.require_none(preflight.problems(runner, source, code, source.root, data_dir))
    if not runner.dry_run:
        check_target(source.root, target)
        for note in versions.remove_source_text(target):
            tell(f"Note: {note}")
    launch = Launch(
        name=request.description.name,
        runner=runner,
        code=code,
        timeout=settings.item_timeout,
        show_progress=request.show_progress,
    )
    with contextlib.ExitStack() as stack:
        stack.callback(spool.release)
        stack.enter_context(scans.delegated(launch, source.root, target))
        listing, declared = list_inputs(source, request.features)
        if request.show_progress and listing.summary:
            tell("\n".join(listing.summary))
        fields = infer_schema(listing, declared)
        description = request.description.with_features(fields, declared)
        recipe = Recipe(
            source.root, loader_of(source, listing), listing.processing, fields, settings
        )
        code_digests = stack.enter_context(fingerprint.of_code(source, code))
        plan, notes = _plan(recipe, listing, description, code_digests)
        if runner.runs_in_containers:
            _reject_local_files(plan)
        notes += shared_state.warnings(source, code)
        workspace = Workspace(target)
        if not runner.dry_run:
            finish_interrupted_commit(workspace)
        if request.repair and (request.overwrite or runner.makes_template or runner.dry_run):
            raise UsageError("repair goes with neither overwrite, a template nor a dry run")
        yield Prepared(plan, description, workspace, launch, notes)


def _plan(
    recipe: Recipe, listing: Listing, description: BaseDescription, code: Sequence[str]
) -> tuple[BuildPlan, list[str]]:
    settings = recipe.settings
    check_target(recipe.root, description.folder)
    _reject_own_output(recipe.root, listing, description.folder)
    rejected = accept_rejected(recipe.root, listing, settings)
    items = listing.items
    if settings.split_fractions and not listing.dealt:
        items = assign_splits(items, Fractions.parse(settings.split_fractions))
    shards, notes = make_plan(description.name, items, settings, listing.ordered)
    digest, recorded = recipe.digest(listing, code), recipe.recorded(listing, code)
    plan = BuildPlan(recipe, digest, shards, rejected, listing.shuffle_seed, recorded)
    return plan, [*listing.notes, *notes]


def check_target(root: str | None, target: str) -> None:
    """Raises if a commit to `target` would destroy the source `root`, or could not be made."""
    if not is_utf8(target):
        raise UsageError(f"Cannot build in {target}: TFDS needs a folder whose name is UTF-8")
    paths = (storage.absolute(path) for path in (root or target, target))
    source, output = (path if "://" in path else os.path.realpath(path) for path in paths)
    if root and f"{source}/".startswith(f"{output}/"):
        raise UsageError(f"The source {root} lies inside the dataset's own folder, {target}")
    if os.path.islink(target):  # A commit would replace the link, and leave what it leads to.
        raise UsageError(f"{target} is a link. Link a folder above it instead")
    for path in () if "://" in target else (pathlib.Path(target), *pathlib.Path(target).parents):
        if path.is_file():
            raise UsageError(f"Cannot build in {path}: it is a file, not a folder")


def _reject_local_files(plan: BuildPlan) -> None:
    """A source in a bucket can name files outside it. Each shard's first item stands for all."""
    for file in (file for shard in plan.shards for file in shard.items[0].files):
        # Only a file that was found here has a version. Any other may be in the workers' image.
        if file.path.startswith("/") and file.version is not None:
            raise UsageError(
                f"{file.path} is on this machine, where workers cannot reach it. Copy such files "
                "to a bucket, and refer to them there"
            )


def _reject_own_output(root: str, listing: Listing, target: str) -> None:
    home = target.rsplit("/", 2)[0] + "/"  # It holds every format and version of this dataset.
    if not home.startswith(f"{root}/"):
        return
    for file in (file for item in listing.items for file in item.files):
        if locate(root, file.path).startswith(home):
            raise UsageError(
                f"{locate(root, file.path)} is part of this dataset, and would be taken for its "
                "input. Choose a --data-dir outside the source"
            )
