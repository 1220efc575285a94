"""Runs an update of a dataset that is built from a source. docs/updates.md describes it."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Generator, Iterator, Sequence

from shardwright.engine import launcher
from shardwright.errors import BuildError, DatasetError, UsageError
from shardwright.formats import manifest
from shardwright.formats.manifest import Shard
from shardwright.readers import integrity
from shardwright.runners.runner import Runner
from shardwright.schema.classes import class_names
from shardwright.sources.base import InferredLoader
from shardwright.sources.migration import source_settings
from shardwright.storage import checksums
from shardwright.util import concurrency
from shardwright.util.terminal import sample_names, tell
from shardwright.writer import ledger, stamps
from shardwright.writer.ledger import InputName, Ledger
from shardwright.writer.monitor import Activity
from shardwright.writer.result import BuildResult
from shardwright.writer.updating import changes, schema, versions
from shardwright.writer.updating.changes import Changes, Holding
from shardwright.writer.updating.hashing import Hashed, HashingJob
from shardwright.writer.updating.job import UpdateJob, UpdatePlan, skipped_in
from shardwright.writer.updating.survey import UNKNOWN, survey
from shardwright.writer.updating.versions import Parent


def build(request: launcher.BuildRequest, runner: Runner, update: bool) -> BuildResult:
    """Builds or updates a dataset. An updated one has no single plan, so its reruns come here."""
    if update and (request.overwrite or request.repair or runner.makes_template):
        raise UsageError("update goes with neither overwrite, repair nor a template")
    with launcher.prepared(request, runner) as ready:
        target = ready.workspace.target
        if not update and (request.overwrite or not _was_updated(target)):
            return launcher.run(request, ready)
        if runner.dry_run and manifest.locate(target) != target:
            raise BuildError(f"The commit of {target} was interrupted; a real run will finish it")
        if parent := versions.find_parent(target):
            return _Update(request, ready, parent).run(may_change=update)
        result = launcher.run(request, ready)
        everything = Changes(added=changes.inputs_of(ready.plan))
        return dataclasses.replace(result, changes=everything.counts())


def _was_updated(target: str) -> bool:
    try:
        dataset = manifest.find(target)
    except DatasetError:
        return False  # The build reports it.
    return bool(dataset and dataset.history)


class _Update:
    def __init__(
        self, request: launcher.BuildRequest, ready: launcher.Prepared, parent: Parent
    ) -> None:
        parent.require_same(request.settings)
        listed = ready.plan.recipe.fields
        fields = schema.stable_fields(parent, listed, can_reload=True)
        recipe = dataclasses.replace(
            ready.plan.recipe, fields=fields, listed_fields=None if fields == listed else listed
        )
        digest = checksums.digest([ready.plan.recipe_digest, class_names(fields)])
        self._plan = dataclasses.replace(ready.plan, recipe=recipe, recipe_digest=digest)
        if fields != listed:
            description = ready.description.with_features(fields, {})
            ready = ready._replace(description=description)
        self._request, self._ready, self._parent = request, ready, parent
        self._workspace, self._runner = ready.workspace, ready.launch.runner
        self._is_shuffled = self._plan.shuffle_seed is not None
        self._nullable = schema.newly_nullable(parent.dataset.fields, fields)
        self._notes = [*ready.notes]
        self._is_surveyed = False
        self._stamps = stamps.take(self._plan)

    def run(self, may_change: bool) -> BuildResult:
        parent, target, repair = self._parent, self._workspace.target, self._request.repair
        holdings, found = self._compare()
        is_current = not found and self._has_same_rest(holdings)
        if not (may_change or is_current):
            counts = ", ".join(f"{count:,} {kind}" for kind, count in found.counts().items())
            what = f"inputs: {counts}" if found else "in its classes or its skipped inputs"
            raise BuildError(
                f"{target} differs from its source ({what}). Pass --update to apply that, or "
                "--overwrite to replace it."
            )
        broken = self._damaged_shards(thorough=not may_change)
        metadata = [] if may_change else integrity.metadata_problems(target, parent.dataset)
        if (broken or metadata) and not (may_change or repair):
            damage = metadata[0] if metadata else f"{broken[0].name} fails its checks"
            raise BuildError(f"{target} is damaged ({damage}), which --repair can fix.")
        if may_change:
            self._describe(found, broken)
            self._notes += versions.notes_on_later(target)
        if is_current and parent.folder == target and not (broken or metadata):
            result = self._reuse(holdings)
        elif self._is_shuffled:
            result = self._reshuffle(found)
        else:
            unusable = set(parent.dataset.shards if self._nullable else broken)
            dropped = {*found.removed, *found.changed, *_held_in(holdings, unusable)}
            result = self._write(holdings, dropped, found)
        return dataclasses.replace(result, changes=found.counts() if may_change else None)

    def _compare(self) -> tuple[list[Holding], Changes]:
        parent, plan = self._parent, self._plan
        stored, holdings = Ledger.find(*parent), []
        if stored and "source" not in stored.recipe:
            raise parent.refusal("it was not built by this kind of builder")
        if stored:
            now = plan.recorded["source"]
            parent.require_settings(now, source_settings(stored.recipe["source"], now))
            holdings = changes.read_holdings(parent, stored, has_shards=not self._is_shuffled)
        if not (doubt := self._doubt(stored)):
            is_stamped = [False] * sum(len(shard.items) for shard in plan.shards)
            if self._stamps is not None:
                is_stamped = stamps.are_known(*parent, self._stamps).tolist()
            return holdings, changes.compare(plan, holdings, is_stamped)
        if self._request.show_progress:
            tell(f"Reading every shard and every input, since {doubt}")
        self._is_surveyed = True
        try:
            with contextlib.closing(self._hashed()) as hashed:
                return survey(parent, plan, hashed, () if self._is_shuffled else holdings)
        except DatasetError as error:
            raise parent.refusal(f"{doubt}, and {error}") from error

    def _hashed(self) -> Generator[Hashed, None, None]:
        """Hashes the stored and then the planned shards, on the workers if there is a cluster."""
        plan, runner, launch = self._plan, self._runner, self._ready.launch
        job = HashingJob(plan.recipe, self._parent)
        if not (runner.is_local or runner.dry_run):
            launch = dataclasses.replace(launch, name=f"compare-{launch.name}", show_progress=False)
            stage = functools.partial(job.tasks, plan)
            results = launcher.results_of(job, stage, self._parent.folder, launch)
            yield from map(Hashed.from_bytes, results)
            return
        activity = Activity(self._workspace, "The comparison", max_threads=runner.workers)
        yield from (job.of_stored(shard, activity) for shard in self._parent.dataset.shards)
        yield from (job.of_planned(shard.items, activity) for shard in plan.shards)

    def _doubt(self, stored: Ledger | None) -> str | None:
        """Says why an unchanged input might not give the examples that are stored for it."""
        plan, recipe = self._plan, self._plan.recipe
        if not stored:
            return "the dataset has no record of its inputs"
        if stored.recipe["code"] != plan.recorded["code"]:
            return "the builder's code, or a value that it uses, has changed"
        if stored.recipe["reading"] != plan.recorded["reading"]:
            return "the other files now change how the cells of a file are read"
        # An input that holds a class as a number means another class once the numbers shift.
        shifted = set(schema.renumbered(stored.recipe["classes"], recipe.loaded_fields))
        if isinstance(recipe.loader, InferredLoader):
            shifted -= set(recipe.loader.named_labels())
        if shifted:  # An item's group holds its class by name.
            groups = {item.group for shard in plan.shards for item in shard.items} - {""}
            shifted -= {f.name for f in recipe.fields if groups and groups <= set(f.class_names)}
        if shifted:
            return f"the source numbers the classes of {sample_names(shifted)} differently"
        return None

    def _has_same_rest(self, holdings: Sequence[Holding]) -> bool:
        """Whether the classes and the names of the skipped inputs are as they are stored."""
        dataset, plan = self._parent.dataset, self._plan
        skipped = [*plan.rejected, *(s for h in holdings for s in skipped_in(h.part.entries))]
        now, before = (sorted(each.source for each in its) for its in (skipped, dataset.skipped))
        return now == before and plan.recipe.fields == dataset.fields

    def _damaged_shards(self, thorough: bool) -> list[Shard]:
        """An update reads only the end and the index of a local shard. A bucket has checksums."""
        folder, dataset = self._parent
        if thorough or self._workspace.files.remote:
            return list(integrity.damaged_files(folder, dataset))

        def is_damaged(shard: Shard) -> bool:
            try:
                shard.open(folder)
                shard.read_index(folder)
            except DatasetError:
                return True
            return False

        shards = list(dataset.shards)
        verdicts = concurrency.ordered_map(is_damaged, shards, self._runner.workers)
        return [shard for shard, verdict in zip(shards, verdicts, strict=True) if verdict]

    def _describe(self, found: Changes, broken: Sequence[Shard]) -> None:
        for kind, names in vars(found).items():
            if keys := [key for scope, key in names if scope != UNKNOWN]:
                self._notes.append(f"Inputs {kind}: {sample_names(keys)}.")
        if found and self._is_surveyed:
            self._notes.append("The changes were counted by comparing the examples themselves.")
        if broken:
            names = sample_names(shard.name for shard in broken)
            self._notes.append(f"The inputs of these damaged shards are loaded again: {names}.")
        if names := sample_names(self._nullable):
            self._notes.append(f"Every shard is written, since these become nullable: {names}.")
        fields = self._parent.dataset.fields, self._plan.recipe.fields
        self._notes += schema.describe_new_classes(*fields)

    def _reuse(self, holdings: Sequence[Holding]) -> BuildResult:
        dataset, ready = self._parent.dataset, self._ready
        if not self._runner.dry_run:
            if self._is_surveyed and not self._is_shuffled:  # The next update need not read it all.
                with self._locked():
                    parts = ((each.part.to_bytes(), each.fingerprints()) for each in holdings)
                    ledger.write(self._workspace.target, dataset, self._plan.recorded, parts)
            stamps.save(self._workspace.target, dataset, self._plan, self._stamps)
        return launcher.reuse(
            dataset, self._plan, ready.description, ready.workspace, ready.launch, self._notes
        )

    def _write(
        self, holdings: Sequence[Holding], dropped: set[InputName], found: Changes
    ) -> BuildResult:
        description, launch, target = (
            self._ready.description,
            self._ready.launch,
            self._workspace.target,
        )
        parent = self._parent
        update = UpdatePlan(description.name, parent, self._plan, holdings, dropped)
        if self._runner.dry_run:
            written = sum(map(len, update.splits.values())) - update.kept
            self._notes.append(
                f"The update would write {written:,} shards and keep {update.kept:,}."
            )
            return dataclasses.replace(self._planned(), splits=update.sizes())
        with self._locked():
            workspace = self._workspace.for_a_new_run().for_writing()
            tasks, resumed = update.stage(workspace)
            committer = update.committer(target, found, description.metadata)
            with launcher.source_job(update.added, tasks, launch) as source:
                job = UpdateJob(source, parent)
                launcher.write_and_commit(job, tasks, committer, workspace, launch)
            return self._committed(update.kept + resumed, found)

    def _reshuffle(self, found: Changes) -> BuildResult:
        self._notes.append("With --shuffle each shard has rows of every file, so all are written.")
        if self._runner.dry_run:
            return self._planned()
        with self._locked():
            workspace = self._workspace.for_a_new_run().for_writing()
            history = self._parent.history(workspace.target, found.counts(), 0)
            origin = [self._plan.recipe_digest, self._parent.dataset.plan_digest]
            plan = dataclasses.replace(self._plan, recipe_digest=checksums.digest(origin))
            ready = self._ready
            launcher.write_shuffled(plan, ready.description, workspace, ready.launch, history)
            return self._committed(0, found)

    def _planned(self) -> BuildResult:
        notes = [*self._notes, launcher.DRY_RUN_NOTE]
        plan = self._plan
        return BuildResult.planned(self._workspace.target, plan.shards, plan.rejected, notes)

    def _committed(self, reused: int, found: Changes) -> BuildResult:
        target = self._workspace.target
        dataset = manifest.load(target)
        stamps.save(target, dataset, self._plan, self._stamps)
        notes = [*self._notes, *versions.advice(target, dataset, len(found.removed))]
        return BuildResult.of(target, dataset, min(reused, len(list(dataset.shards))), notes)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        target = self._workspace.target
        with launcher.locked(self._workspace, self._runner):
            if versions.find_parent(target) != self._parent:
                raise BuildError(f"Another build has just written {target}; run this one again")
            yield


def _held_in(holdings: Sequence[Holding], shards: Collection[Shard]) -> set[InputName]:
    parts = (holding.part for holding in holdings if holding.shard in shards)
    return {entry.name for part in parts for entry in part.entries}
