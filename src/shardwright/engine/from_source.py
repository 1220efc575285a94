"""Builds a dataset from a source, and decides whether what is stored is kept, replaced or repaired.

Inputs are compared by content and never by time stamp. So a copied or touched folder is the same
input, and a file that was edited in place is not. Only the version of an object in a bucket, which
never changes, can stand in for its content.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable

from shardwright import storage
from shardwright.engine import jobs, lifecycle, planning, writing
from shardwright.engine.jobs import Launch
from shardwright.engine.lifecycle import Decision, Stored, Written
from shardwright.engine.options import BuildOptions
from shardwright.engine.planning import Planned, SourceRequest
from shardwright.engine.update import Update, keep
from shardwright.errors import BuildError
from shardwright.formats.manifest import Manifest
from shardwright.readers import integrity
from shardwright.runners import preflight
from shardwright.schema.classes import class_names
from shardwright.storage import checksums
from shardwright.util import preloading
from shardwright.util.terminal import tell
from shardwright.writer import differences, ledger, repair, stamps
from shardwright.writer.held_out.division import MisplacedError
from shardwright.writer.result import BuildResult
from shardwright.writer.source_job import DIGEST_VERSION
from shardwright.writer.updating import changes, schema, versions
from shardwright.writer.updating.versions import Parent
from shardwright.writer.workspace import Workspace

# One more plan settles the splits, unless the pins change which inputs a sample takes.
_MAX_PLANS = 5


def build(request: SourceRequest, options: BuildOptions) -> BuildResult:
    """Builds, resumes, reuses, updates or repairs the dataset."""
    runner, source, description = options.runner, request.source, request.description
    if not runner.is_local:
        data_dir = description.folder.rsplit("/", 3)[0]
        found = preflight.problems(runner, source, request.code, source.root, data_dir)
        preflight.require_none(found)
    launch = Launch(
        name=description.name,
        runner=runner,
        code=request.code,
        timeout=request.settings.item_timeout,
        show_progress=options.progress,
    )
    target = description.folder
    stored = lifecycle.find(target, source.root, runner.dry_run)
    compare: Callable[[Planned, Stored], Decision]
    if options.update:
        compare = functools.partial(_update, options)
    elif options.repair:
        compare = _repair
    else:
        compare = _overwrite if options.overwrite else _build
    earlier = target
    if request.settings.split_fractions and (options.update or options.overwrite):
        earlier = versions.latest_up_to(target)
    plans_left = _MAX_PLANS
    logging.getLogger("apache_beam.runners.common").addFilter(_is_failure)
    while True:
        with contextlib.ExitStack() as stack:
            with _importing_beam(request, options, stored):
                planned = stack.enter_context(
                    planning.planned(request, launch, options.processes, earlier)
                )
            try:
                decide = functools.partial(compare, planned)
                return lifecycle.run(stored, decide, options, launch.name)
            except BuildError:
                plans_left -= 1
                division = planned.division
                if not (plans_left and division and division.can_plan_again(target)):
                    raise
        if options.progress:
            tell("Writing again, so that equal files share a split and stored ones keep theirs.")


def _importing_beam(
    request: SourceRequest, options: BuildOptions, stored: Stored
) -> contextlib.AbstractContextManager[None]:
    """Overlaps Beam's import with the listing and the scans, if they are ours and a job is due."""
    is_ours = not request.code.files and request.features.__module__.startswith("shardwright.")
    expects_job = not (options.dry_run or (stored.dataset and not options.overwrite))
    if not (is_ours and expects_job):
        return contextlib.nullcontext()
    storage.get_filesystem(request.source.root)  # Its client shares packages with Beam.
    return preloading.importing("apache_beam")


def _is_failure(record: logging.LogRecord) -> bool:
    """Beam logs a traceback for a commit that asks for another plan, although the build goes on."""
    return not (record.exc_info and isinstance(record.exc_info[1], MisplacedError))


def _build(planned: Planned, stored: Stored) -> Decision:
    if stored.obstacle:
        raise stored.refusal(stored.obstacle)
    if not stored.dataset:
        return writing.everything(planned)
    planned = _require_current(planned, stored, stored.dataset)
    damage = differences.damage(stored.folder, stored.dataset)
    if damage:
        raise stored.refusal(f"{damage}, which --repair can fix")
    return keep(planned, stored.dataset)


def _overwrite(planned: Planned, stored: Stored) -> Decision:
    dataset = stored.dataset
    if dataset:
        planned = _with_stored_numbers(planned, dataset)
    # The user's code may have read files of its own, so nothing shows that a shard is current.
    if planned.plan.origin.code:
        return writing.everything(planned, resumes=False)
    if dataset and not (
        differences.in_settings(dataset, planned.plan.recipe.settings)
        or _difference_in_inputs(planned, dataset)
        or differences.damage(stored.folder, dataset)
    ):
        return keep(planned, dataset)
    return writing.everything(planned)


def _update(options: BuildOptions, planned: Planned, stored: Stored) -> Decision:
    parent = versions.find_parent(stored.folder, is_named=options.version is not None)
    if parent:
        return Update(planned, parent).decide(options.missing)
    added = changes.Changes(added=changes.inputs_of(planned.plan))
    return dataclasses.replace(writing.everything(planned), changes=added.counts())


def _repair(planned: Planned, stored: Stored) -> Decision:
    folder, dataset = stored.folder, stored.dataset
    if stored.content is not None and stored.obstacle:
        raise stored.refusal(stored.obstacle)
    if not dataset:
        raise BuildError(f"There is no dataset to repair in {folder}; build it without --repair")
    if dataset.history:  # No single plan gave its shards, so their inputs are loaded again.
        update = Update(planned, Parent(folder, dataset))
        _refuse_any(stored, update.difference())
        return update.decide_repair()
    planned = _require_current(planned, stored, dataset)
    plan, broken = planned.plan, list(integrity.damaged_files(folder, dataset))
    is_valid = not broken and not integrity.metadata_problems(folder, dataset)
    if plan.shuffle_seed is not None:  # A shuffled shard needs every input.
        return keep(planned, dataset) if is_valid else writing.everything(planned)

    def write(workspace: Workspace) -> Written:
        workspace.remove("dataset", "receipts")
        shards = repair.shards_to_rebuild(dataset, broken, plan.shards)
        tasks = plan.stage(workspace, shards)
        committer = repair.RepairCommitter(
            broken,
            {task.name: task.digest for task in tasks},
            {} if is_valid else planned.description.metadata(dataset),
            dataset.plan_digest,
            dataset.fields if plan.recipe.settings.compression == "gzip" else None,
        )
        with writing.source_job(planned, shards, []) as job:
            jobs.write_and_commit(job, tasks, committer, workspace, planned.launch)
        return Written(reused=len(list(dataset.shards)) - len(broken))

    return Decision(write=write, notes=planned.notes)


def _require_current(planned: Planned, stored: Stored, dataset: Manifest) -> Planned:
    """Raises unless the dataset holds what the source has now. Returns the plan as it is stored."""
    if dataset.history or not dataset.plan_digest.startswith(DIGEST_VERSION):
        update = Update(planned, Parent(stored.folder, dataset))
        _refuse_any(stored, update.difference())
        return update.planned
    settings = differences.in_settings(dataset, planned.plan.recipe.settings)
    if settings:
        raise stored.refusal(settings)
    planned = _with_stored_numbers(planned, dataset)
    _refuse_any(stored, _difference_in_inputs(planned, dataset))
    return planned


def _with_stored_numbers(planned: Planned, dataset: Manifest) -> Planned:
    """A model that was trained on a version must still fit it after an overwrite."""
    listed = planned.plan.recipe.fields
    if planned.are_classes_fixed or listed == dataset.fields:
        return planned
    before = ledger.read_origin(planned.target, dataset).classes or class_names(dataset.fields)
    fields = schema.with_stored_numbers(dataset.fields, listed, before)
    if fields == listed:
        return planned
    note = "The classes keep their stored numbers. To number them afresh, build another --version."
    notes = planned.notes if fields == dataset.fields else [*planned.notes, note]
    return dataclasses.replace(planned.with_fields(fields), notes=notes)


def _refuse_any(stored: Stored, difference: str | None) -> None:
    if difference:
        raise stored.refusal(difference, "--update applies the changes, and keeps what it can.")


def _difference_in_inputs(planned: Planned, dataset: Manifest) -> str | None:
    """Compares a dataset with the one plan that would give it."""
    plan = planned.plan
    if not plan.is_traceable:
        return f"may be outdated, since {differences.UNKNOWN_SETUP}"
    if dataset.plan_digest != plan.digest():
        return "was built from other files, classes or builder code, or other values that it uses"
    if stamps.prove_same(planned.target, dataset, plan):
        return None
    if dataset.content_digest != checksums.digest(list(plan.content_digests(plan.shards))):
        return "was built from files whose content has since changed"
    return None
