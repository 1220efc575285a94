"""Compares a dataset with its source by its ledger, and applies the changes.

A rerun comes here too if no single plan gave the dataset. docs/updates.md describes an update.
"""

import dataclasses
import posixpath
from collections.abc import Collection, Sequence

import numpy as np

from shardwright.engine import jobs, writing
from shardwright.engine.lifecycle import Decision, Written
from shardwright.engine.planning import Planned
from shardwright.engine.user_state import UserState
from shardwright.formats.manifest import Manifest, Shard
from shardwright.readers import integrity
from shardwright.sources import tar_blocks
from shardwright.sources.base import InferredLoader
from shardwright.sources.migration import source_settings
from shardwright.storage import checksums
from shardwright.util.terminal import sample_names
from shardwright.writer import differences, stamps
from shardwright.writer.committer import check_skipped_share
from shardwright.writer.ledger import InputName, Ledger, Origin
from shardwright.writer.updating import changes, schema, versions
from shardwright.writer.updating.changes import Changes, Holding
from shardwright.writer.updating.plan import UpdatePlan
from shardwright.writer.updating.rewriting import UpdateJob, skipped_in
from shardwright.writer.updating.versions import Missing, Parent
from shardwright.writer.workspace import Workspace


def keep(planned: Planned, dataset: Manifest, taken: np.ndarray | None = None) -> Decision:
    """Decides to write no shard, since the dataset is up to date. `taken` holds its stamps."""
    check_skipped_share(dataset, planned.plan.recipe.settings, None)

    def conclude(dataset: Manifest) -> list[str]:
        stamps.save(planned.target, dataset, planned.plan, taken)
        # The shards can be valid although the docstring or the supervised keys have changed.
        changed = planned.description.refresh(dataset)
        return [f"Updated {' and '.join(changed)} to the builder's description."] if changed else []

    return Decision(write=None, notes=planned.notes, conclude=conclude)


class Update:
    """The changes between a source and the dataset `parent`. It raises if none could bridge them.

    Attributes:
      planned: the plan of a fresh build, but with the stored numbers for its classes.
    """

    def __init__(self, planned: Planned, parent: Parent) -> None:
        parent.require_same(planned.plan.recipe.settings)
        parent, self._outdated_masks = schema.with_masks(parent, planned.plan.recipe.fields)
        fields = schema.stable_fields(parent, planned.plan.recipe.fields, can_reload=True)
        self._parent, self.planned = parent, planned.with_fields(fields)
        self._plan = plan = self.planned.plan
        self._stamps = stamps.take(plan)
        stored = Ledger.find(*parent)
        self._origin = stored.origin if stored else Origin()
        self._holdings: list[Holding] = []
        if not stored:
            self._changes = Changes(changed=changes.inputs_of(plan))
            return
        if stored.origin.source is None:
            raise parent.refusal("it was not built by this kind of builder")
        wanted = plan.origin.source or {}
        parent.require_no(
            differences.in_options(source_settings(stored.origin.source, wanted), wanted)
        )
        self._holdings = changes.read_holdings(parent, stored, plan.shuffle_seed is None)
        if self._doubt():
            self._changes = changes.all_changed(plan, self._holdings)
            return
        if self._stamps is None:
            is_stamped = [False] * sum(len(shard.items) for shard in plan.shards)
        else:
            is_stamped = stamps.are_known(*parent, self._stamps).tolist()
        self._changes = changes.compare(plan, self._holdings, is_stamped)

    def difference(self) -> str | None:
        """Says how the dataset differs from its source, in the words of `writer.differences`."""
        doubt = self._doubt()
        if doubt:
            return f"may be outdated, since {doubt}"
        if self._changes:
            counts = (f"{count:,} {kind}" for kind, count in self._changes.counts().items())
            return f"differs from its source (inputs: {', '.join(counts)})"
        dataset, plan = self._parent.dataset, self._plan
        loaded = (each for held in self._holdings for each in skipped_in(held.part.entries))
        skipped = sorted(each.source for each in (*plan.rejected, *loaded))
        if skipped != sorted(each.source for each in dataset.skipped):
            return "differs from its source (in its skipped inputs)"
        if plan.recipe.fields != dataset.fields:
            return "differs from its source (in its classes)"
        return None

    def decide(self, missing: Missing | None) -> Decision:
        in_place = self._parent.folder == self.planned.target
        broken = list(differences.damaged_shards(*self._parent, in_place))
        if missing == "keep":
            self._keep_missing(broken)
        elif not missing:
            self._refuse_large_loss()
        if missing != "remove":
            stored = sum(shard.examples for shard in self._parent.dataset.shards)
            self.planned = dataclasses.replace(self.planned, replaces=stored)
        is_current = not (self.difference() or broken)
        if is_current and in_place:
            decision = keep(self.planned, self._parent.dataset, self._stamps)
        else:
            decision = self._write(broken)
        notes = [*decision.notes, *self._describe(broken)]
        return dataclasses.replace(decision, notes=notes, changes=self._changes.counts())

    def decide_repair(self) -> Decision:
        folder, dataset = self._parent
        broken = list(integrity.damaged_files(folder, dataset))
        if broken or integrity.metadata_problems(folder, dataset):
            return self._write(broken)
        return keep(self.planned, dataset, self._stamps)

    def _refuse_large_loss(self) -> None:
        """A source that is not mounted, or is half copied, must not empty the dataset."""
        parent, removed = self._parent, set(self._changes.removed)
        gone = parent.dataset.splits.keys() - {shard.split for shard in self._plan.shards}
        if gone:
            raise parent.loss(f"the source no longer has the split {sample_names(gone)}")
        entries = (entry for held in self._holdings for entry in held.part.entries)
        # A file that comes back under another folder or split has only moved.
        moved = {_file_name(name.key) for name in self._changes.added}
        lost = sum(
            entry.examples
            for entry in entries
            if entry.name in removed and _file_name(entry.key) not in moved
        )
        stored = sum(shard.examples for shard in parent.dataset.shards)
        if 2 * lost > stored:
            raise parent.loss(f"the source no longer gives {lost:,} of its {stored:,} examples")

    def _keep_missing(self, broken: Collection[Shard]) -> None:
        """From here on, an input that has gone counts as unchanged."""
        removed, reason = set(self._changes.removed), self._reason_to_write_all()
        if reason and (removed or not self._holdings):
            raise self._parent.refusal(
                f"--missing keep needs the stored shards, but each is written again, since {reason}"
            )
        if not removed.isdisjoint(_held_in(self._holdings, broken)):
            raise self._parent.refusal("a damaged shard holds inputs that the source no longer has")
        self._changes = dataclasses.replace(self._changes, removed=())

    def _doubt(self) -> str | None:
        """Says why an unchanged input might not give the examples that are stored for it."""
        plan, recipe, stored = self._plan, self._plan.recipe, self._origin
        if stored.source is None:
            return "it has no record of its inputs"
        if self._outdated_masks:
            return f"its masks are now stored differently: {sample_names(self._outdated_masks)}"
        if recipe.processing.earlier_fault and stored.revision != plan.origin.revision:
            return f"an earlier release {recipe.processing.earlier_fault}"
        if not plan.is_traceable:
            return differences.UNKNOWN_SETUP
        if stored.code != plan.origin.code:
            return "the builder's code, or a value that it uses, has changed"
        if stored.reading != plan.origin.reading:
            return "the other files now change how the cells of a file are read"
        # An input that holds a class as a number means another class once the numbers shift.
        shifted = set(schema.renumbered(stored.classes or {}, recipe.loaded_fields))
        if isinstance(recipe.loader, InferredLoader):
            shifted -= set(recipe.loader.named_labels())
        if shifted:  # An item's group holds its class by name.
            groups = {item.group for shard in plan.shards for item in shard.items} - {""}
            shifted -= {f.name for f in recipe.fields if groups and groups <= set(f.class_names)}
        if shifted:
            return f"the source numbers the classes of {sample_names(shifted)} differently"
        return None

    def _reason_to_write_all(self) -> str | None:
        plan, doubt = self._plan, self._doubt()
        if doubt:
            return doubt
        if self._origin.revision != plan.origin.revision:
            return "this release converts such inputs differently"
        if plan.shuffle_seed is not None:
            return "with --shuffle each has rows of every file"
        nullable = schema.newly_nullable(self._parent.dataset.fields, plan.recipe.fields)
        if nullable:
            return f"these become nullable: {sample_names(nullable)}"
        if self._origin.keeps_state and plan.recipe.watch:
            return (
                "the builder's code may keep state from one item to the next. If it does not, pass "
                "--processes or set PROCESSES = True"
            )
        return None

    def _write(self, broken: Collection[Shard]) -> Decision:
        reason, found, target = self._reason_to_write_all(), self._changes, self.planned.target
        if reason:
            history = self._parent.history(target, found.counts(), appended=None)
            decision = writing.everything(self._as_successor(), history=history)
            note = f"Every shard is written, since {reason}."
        else:
            dropped = {*found.removed, *found.changed, *_held_in(self._holdings, broken)}
            name = self.planned.description.name
            update = UpdatePlan(name, self._parent, self._plan, self._holdings, dropped)
            decision = Decision(
                write=lambda workspace: self._write_changes(update, workspace),
                shards=update.splits,
                rejected=self._plan.rejected,
            )
            written = sum(map(len, update.splits.values())) - update.kept
            note = f"The update would write {written:,} shards and keep {update.kept:,}."

        def conclude(dataset: Manifest) -> list[str]:
            stamps.save(target, dataset, self._plan, self._stamps)
            return versions.advice(target, dataset, len(found.removed))

        is_told = reason or self.planned.launch.runner.dry_run
        notes = [*self.planned.notes, note] if is_told else self.planned.notes
        return dataclasses.replace(decision, notes=notes, conclude=conclude)

    def _as_successor(self) -> Planned:
        """Its fingerprint must differ from the parent's, by which a retry tells the two apart."""
        digest = checksums.digest([self._plan.recipe_digest, self._parent.dataset.plan_digest])
        plan = dataclasses.replace(self._plan, recipe_digest=digest)
        return dataclasses.replace(self.planned, plan=plan)

    def _write_changes(self, update: UpdatePlan, workspace: Workspace) -> Written:
        planned, workspace = self.planned, workspace.for_writing()
        watch = self._plan.recipe.watch
        if isinstance(watch, UserState) and self._origin.keeps_state is None:
            watch.is_shared = True  # The build that wrote the kept shards did not look.
        contents = update.contents(planned.target, self._changes)
        contents.stage(workspace)
        tasks, resumed = update.stage(workspace)
        committer = dataclasses.replace(
            writing.committer_of(planned, contents.plan_digest),
            rejected=[*self._plan.rejected, *skipped_in(update.without_shard.entries)],
            without_shard=update.without_shard,
        )
        notes: list[str] = []
        with writing.source_job(planned, update.added.shards, notes) as source:
            job = UpdateJob(source, self._parent)
            jobs.write_and_commit(job, tasks, committer, workspace, planned.launch)
        return Written(update.kept + resumed, notes)

    def _describe(self, broken: Sequence[Shard]) -> list[str]:
        notes = [
            f"Inputs {kind}: {sample_names(name.key for name in names)}."
            for kind, names in vars(self._changes).items()
            if names and not self._doubt()
        ]
        if broken:
            names = sample_names(shard.name for shard in broken)
            notes.append(f"The inputs of these damaged shards are loaded again: {names}.")
        notes += schema.describe_new_classes(self._parent.dataset.fields, self._plan.recipe.fields)
        return notes


def _file_name(key: str) -> str:
    """Returns the part of an input's key that stays when the input joins another class."""
    return posixpath.basename(tar_blocks.key_without_class(key))


def _held_in(holdings: Sequence[Holding], shards: Collection[Shard]) -> set[InputName]:
    parts = (holding.part for holding in holdings if holding.shard in shards)
    return {entry.name for part in parts for entry in part.entries}
