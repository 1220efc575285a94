"""Plans an update of keyed examples.

A stored shard is kept unless it holds an example that has changed, moved to another split or is
removed. The new and the changed examples go in new shards, after the others of their split.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright import storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.manifest import Shard
from shardwright.formats.statistics.summary import FeatureStatistics
from shardwright.formats.tfrecord.framing import FRAMING_SIZE
from shardwright.schema.classes import class_names
from shardwright.schema.field import Field
from shardwright.storage import checksums
from shardwright.util import concurrency
from shardwright.util.terminal import sample_names
from shardwright.writer import differences, ledger
from shardwright.writer.committer import Contents, ExpectedShard
from shardwright.writer.job import Receipt, Task
from shardwright.writer.keyed import kept_shards
from shardwright.writer.keyed.comparing import SplitChanges, find_moves
from shardwright.writer.keyed.kept_shards import IN_LEDGER, KeptShard
from shardwright.writer.keyed.key_ranges import Histogram
from shardwright.writer.keyed.merging import MergeRange, with_bytes
from shardwright.writer.keyed.planning import ShardPlanner, SortedPlan, Split, Summaries
from shardwright.writer.keyed.runs import SplitSummary
from shardwright.writer.ledger import Ledger
from shardwright.writer.updating import schema
from shardwright.writer.updating.versions import Missing, Parent, find_parent
from shardwright.writer.workspace import Workspace

NEEDS_KEYS = "An update goes by the hashes of keys, so it cannot keep examples in a given order"

# The keys of features.json that no stored value depends on.
_MAY_CHANGE = ("numClasses", "description", "valueRange", "pythonClassName")
_KEPT = "kept"  # The digest of the task that a shared shard stands for.


class _Stored(NamedTuple):
    """A stored shard, with what the ledger has of its examples."""

    shard: Shard
    entries: np.ndarray
    fingerprints: bytes


def open_ledger(parent: Parent, fields: Sequence[Field]) -> Ledger:
    """Raises unless examples of these fields can be added to `parent` by their keys."""
    stored = Ledger.find(*parent)
    if not stored or stored.origin.not_utf8 is None or stored.origin.source is not None:
        raise parent.refusal("it has no record of its keys")
    if manifest.tfds_info(parent.folder).get("disableShuffling"):
        raise parent.refusal("it was built with disable_shuffling")
    schema.stable_fields(parent, with_bytes(fields, stored.origin.not_utf8))
    return stored


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdatePlanner:
    """Holds the key and the hash of every example in memory, and none of their records.

    Attributes:
      fresh: the planner of a build from scratch, which serves if there is no dataset yet.
      features_json: TFDS's description of the features.
      missing: what the user has said of stored examples whose keys are not given.
      is_complete: whether every example is normally given, so that a missing one is a question.
    """

    fresh: ShardPlanner
    features_json: bytes
    missing: Missing | None
    is_complete: bool

    def plan(self, summaries: Summaries, workspace: Workspace) -> SortedPlan:
        parent = find_parent(workspace.target)
        if not parent:
            return self.fresh.plan(summaries, workspace)
        parent.require_same(self.fresh.settings)
        stored_ledger = open_ledger(parent, self.fresh.fields)
        found = (key for summary in summaries.values() for key in summary.not_utf8)
        not_utf8 = sorted({*found, *(stored_ledger.origin.not_utf8 or ())})
        fields = with_bytes(self.fresh.fields, not_utf8)
        parent.require_no(differences.damage(*parent, in_place=parent.folder == workspace.target))
        self._require_same_meaning(parent, fields)

        stored = _read_stored(parent, stored_ledger)
        given = {split.name: split for split in self.fresh.splits}
        splits = {name: given.get(name, Split(name)) for name in {**stored, **given}}
        changes = {}
        for name, split in splits.items():
            entries = [np.empty(0, IN_LEDGER), *(each.entries for each in stored.get(name, ()))]
            runs = summaries[name].runs if name in summaries else ()
            changes[name] = SplitChanges.of(np.concatenate(entries), runs, split.duplicates)
        self._settle_missing(parent, changes)
        counts = _counts(changes)
        if not any(counts.values()) and (parent.folder, parent.dataset.fields) == (
            workspace.target,
            fields,
        ):
            Contents(shards=[], fields=fields, plan_digest="", not_utf8=not_utf8).stage(workspace)
            return SortedPlan([], parent.dataset.plan_digest)

        tasks: list[Task[MergeRange | KeptShard]] = []
        shards: list[ExpectedShard] = []
        for name, split in splits.items():
            summary = summaries.get(name, SplitSummary())
            update = _SplitUpdate(self.fresh, parent, split, stored.get(name, []), changes[name])
            its_tasks, its_shards = update.plan(summary, not_utf8, workspace)
            tasks += its_tasks
            shards += its_shards
        if not shards:
            raise parent.refusal("no example would be left")
        digest = self.fresh.digest_of(summaries, ledger.identity(parent.dataset), counts)
        history = parent.history(workspace.target, counts, counts["added"] + counts["changed"])
        Contents(
            shards=shards,
            fields=fields,
            plan_digest=digest,
            history=history,
            not_utf8=not_utf8,
            records={name: its.records for name, its in changes.items()},
        ).stage(workspace)
        return SortedPlan(tasks, digest)

    def _settle_missing(self, parent: Parent, changes: Mapping[str, SplitChanges]) -> None:
        # A pipeline may give any part of a dataset, so its "keep" holds for every stored example.
        may_move = self.is_complete or self.missing != "keep"
        moves = list(find_moves(changes)) if may_move else []
        doubtful = [move for move in moves if not move.is_clear]
        for move in moves:
            if move.is_clear:
                changes[move.old_split].goes[move.places] = True
                changes[move.old_split].is_missing[move.places] = False
        count = sum(int(its.is_missing.sum()) for its in changes.values())
        if self.missing == "remove":
            for its in changes.values():
                its.goes |= its.is_missing
        elif not self.missing and self.is_complete and count:
            where = sample_names(name for name, its in changes.items() if its.is_missing.any())
            raise parent.loss(f"the builder no longer yields {count:,} of its keys, in {where}")
        elif not self.missing and doubtful:
            move = doubtful[0]
            raise BuildError(
                f"{parent.folder} was not updated, since the key {move.key} is stored in "
                f"{move.old_split}, and is now given in {move.new_split}. If each split has keys "
                'of its own, pass missing="keep". If it has moved, give every example, and pass '
                'missing="remove".'
            )

    def _require_same_meaning(self, parent: Parent, fields: Sequence[Field]) -> None:
        """A builder's features are final only once it has generated its examples."""
        shifted = list(schema.renumbered(class_names(parent.dataset.fields), fields))
        if shifted:
            raise parent.refusal(
                f"the classes of {sample_names(shifted)} must begin with the stored ones, in "
                "their order, and new ones must follow"
            )
        # TFDS's features say more of what the values mean than fields do, such as a sample rate.
        before = _declarations(storage.read(storage.join(parent.folder, "features.json")))
        for name, declaration in _declarations(self.features_json).items():
            if declaration != before.get(name):
                raise parent.refusal(f"the feature {name!r} is declared differently")


class _SplitUpdate(NamedTuple):
    fresh: ShardPlanner
    parent: Parent
    split: Split
    stored: Sequence[_Stored]
    changes: SplitChanges

    def plan(
        self, summary: SplitSummary, not_utf8: Sequence[str], workspace: Workspace
    ) -> tuple[list[Task[MergeRange | KeptShard]], list[ExpectedShard]]:
        """Shares the shards that need no task. Returns the tasks, and every shard in order."""
        fresh, split, changes = self.fresh, self.split, self.changes
        if not self.stored:
            new = fresh.tasks(split, summary, fresh.cut(split, summary), not_utf8)
            return list(new), self._expected(new)
        bounds = np.cumsum([each.shard.examples for each in self.stored])[:-1]
        pairs = zip(self.stored, np.split(~changes.goes, bounds), strict=True)
        survivors = [(each, stays) for each, stays in pairs if stays.any()]
        summary = self._narrowed(summary)
        ranges = summary.histogram.cut_by_size(None, self._shard_size()) if summary.runs else []
        new = fresh.tasks(split, summary, ranges, not_utf8, len(survivors), is_whole=False)
        count = len(survivors) + len(new)
        names = [fresh.shard_name(split.name, number, count) for number in range(len(survivors))]
        requests = workspace.files.parallel_requests
        if changes.goes.any():
            staged = concurrency.prefetched(
                lambda n: self._task(names[n], *survivors[n], workspace),
                range(len(names)),
                requests,
            )
            tasks: list[Task[MergeRange | KeptShard]] = [*staged, *new]
            return tasks, self._expected(tasks)
        shared = concurrency.prefetched(
            lambda n: self._share(n, names[n], workspace), range(len(names)), requests
        )
        return list(new), [*shared, *self._expected(new)]

    def _expected(self, tasks: Sequence[Task[object]]) -> list[ExpectedShard]:
        return [ExpectedShard(self.split.name, task.name, task.digest) for task in tasks]

    def _shard_size(self) -> int:
        """New shards are no larger than the stored ones."""
        settings = self.fresh.settings
        largest = max(each.shard.size for each in self.stored)
        return largest if settings.num_shards else settings.shard_size

    def _narrowed(self, summary: SplitSummary) -> SplitSummary:
        """Returns the summary of only the records that go in new shards."""
        given, written = self.changes.given, self.changes.written
        entries = given.entries[written]
        histogram = Histogram.of(entries["key"].copy(), entries["size"] + FRAMING_SIZE)
        runs = given.subset(written)
        return SplitSummary(runs, Histogram.merge([histogram]), not_utf8=summary.not_utf8)

    def _share(self, number: int, name: str, workspace: Workspace) -> ExpectedShard:
        shard, entries, fingerprints = self.stored[number]
        # The first shard's receipt carries the statistics of the whole split.
        of_split = self.parent.dataset.statistics["splits"][self.split.name]
        receipt = Receipt(
            digest=_KEPT,
            shards=[shard],
            content_digest=shard.crc32c,
            statistics=FeatureStatistics().to_dict() if number else of_split,
        )
        self.parent.keep_shard(receipt, name, entries.tobytes(), fingerprints, workspace)
        return ExpectedShard(self.split.name, name, _KEPT)

    def _task(
        self, name: str, stored: _Stored, stays: np.ndarray, workspace: Workspace
    ) -> Task[KeptShard]:
        folder, dataset = self.parent
        light = Parent(folder, dataclasses.replace(dataset, splits={}, statistics={}))
        kept = KeptShard(light, stored.shard, workspace.path("plans", f"{name}.{workspace.run}"))
        fingerprints = np.frombuffer(stored.fingerprints, np.uint64)
        left = fingerprints[stays] if len(fingerprints) else fingerprints
        kept.stage(stays, stored.entries[stays].tobytes(), left.tobytes())
        return Task(name, checksums.digest(kept.staged), int(stays.sum()), kept)


def _read_stored(parent: Parent, stored: Ledger) -> dict[str, list[_Stored]]:
    """A part of the ledger is empty if its shard was dropped."""
    parts = filter(stored.part_size, range(stored.count))

    def read(shard: Shard) -> _Stored:
        number = next(parts)
        entries = kept_shards.entries_of(stored.part(number), parent, shard)
        return _Stored(shard, entries, stored.fingerprints(number))

    return {split: list(map(read, shards)) for split, shards in parent.dataset.splits.items()}


def _counts(changes: Mapping[str, SplitChanges]) -> dict[str, int]:
    """An example that moves to another split is removed from one, and added to the other."""
    changed = sum(len(its.changed) for its in changes.values())
    return {
        "added": sum(len(its.added) for its in changes.values()),
        "removed": sum(int(its.goes.sum()) for its in changes.values()) - changed,
        "changed": changed,
    }


def _declarations(features_json: bytes) -> dict[str, Any]:
    def without_details(part: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in part.items() if k not in _MAY_CHANGE or isinstance(v, dict)}

    top = json.loads(features_json, object_hook=without_details)
    return top.get("featuresDict", {}).get("features", {"": top})
