"""Adds the examples whose keys are new to a finished dataset, and keeps all of its shards.

A shard's part of the ledger is the sort keys of its examples.
"""

import collections
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright import storage
from shardwright.formats import manifest
from shardwright.formats.manifest import Shard
from shardwright.formats.statistics.summary import FeatureStatistics
from shardwright.formats.tfrecord.framing import FRAMING_SIZE
from shardwright.schema.classes import class_names
from shardwright.schema.field import Field
from shardwright.storage import checksums
from shardwright.util import concurrency
from shardwright.util.terminal import sample_names
from shardwright.writer import ledger
from shardwright.writer.committer import Contents, ExpectedShard
from shardwright.writer.job import Receipt, Task
from shardwright.writer.keyed.key_ranges import KEY, Histogram, KeyRange, as_number
from shardwright.writer.keyed.merging import MergeRange, with_bytes
from shardwright.writer.keyed.planning import ShardPlanner, Split, Summaries
from shardwright.writer.keyed.runs import ENTRY, Run, SplitSummary
from shardwright.writer.ledger import Ledger
from shardwright.writer.updating import schema
from shardwright.writer.updating.versions import Parent, find_parent
from shardwright.writer.workspace import Workspace

NEEDS_KEYS = "An update goes by the hashes of keys, so it cannot keep examples in a given order"

# The keys of features.json that no stored value depends on.
_MAY_CHANGE = ("numClasses", "description", "valueRange", "pythonClassName")
_KEPT = "kept"  # The digest of the task that a stored shard stands for.


class _Kept(NamedTuple):
    split: str
    shard: Shard
    part: int  # Its number in the ledger.


def open_ledger(parent: Parent, fields: Sequence[Field]) -> Ledger:
    """Raises unless examples of these fields can be added to `parent` by their keys."""
    stored = Ledger.find(*parent)
    if not stored or stored.origin.not_utf8 is None or stored.origin.source is not None:
        raise parent.refusal("it has no record of its keys")
    if manifest.tfds_info(parent.folder).get("disableShuffling"):
        raise parent.refusal("it was built with disable_shuffling")
    schema.stable_fields(parent, with_bytes(fields, stored.origin.not_utf8))
    return stored


@dataclasses.dataclass(frozen=True)
class UpdatePlanner:
    """Plans shards for the new keys only. They are numbered after the stored shards.

    Attributes:
      fresh: the planner of a build from scratch, which serves if there is no dataset yet.
      features_json: TFDS's description of the features.
    """

    fresh: ShardPlanner
    features_json: bytes

    def plan(self, summaries: Summaries, workspace: Workspace) -> list[Task[MergeRange]]:
        parent = find_parent(workspace.target)
        if not parent:
            return self.fresh.plan(summaries, workspace)
        parent.require_same(self.fresh.settings)
        stored = open_ledger(parent, self.fresh.fields)
        found = (key for summary in summaries.values() for key in summary.not_utf8)
        not_utf8 = sorted({*found, *(stored.origin.not_utf8 or ())})
        fields = with_bytes(self.fresh.fields, not_utf8)
        self._require_same_meaning(parent, fields)
        kept = list(_kept(parent, stored))
        tasks, contents, added = [], [], 0
        for split in self.fresh.splits:
            summary = summaries.get(split.name, SplitSummary())
            its = [each for each in kept if each.split == split.name]
            if its:
                keys = np.frombuffer(b"".join(stored.part(each.part) for each in its), KEY)
                summary = dataclasses.replace(
                    _without(summary.runs, keys), not_utf8=summary.not_utf8
                )
            ranges = self._cut(split, summary, its)
            tasks += self.fresh.tasks(split, summary, ranges, not_utf8, after=len(its))
            count, content = _distinct(summary.runs)
            added += count
            contents.append((split.name, content))
        is_current = not tasks and parent.folder == workspace.target
        if is_current and fields == parent.dataset.fields:
            shards = []
        else:
            shards = self._with_kept(tasks, kept, parent, stored, workspace)
        start = [self.fresh.plan_digest, ledger.identity(parent.dataset)]
        changes = {"added": added, "removed": 0, "changed": 0}
        Contents(
            shards=shards,
            fields=fields,
            plan_digest=checksums.digest([start, contents]),
            history=parent.history(workspace.target, changes, added),
            not_utf8=not_utf8,
        ).stage(workspace)
        return tasks

    def _cut(self, split: Split, new: SplitSummary, kept: Sequence[_Kept]) -> list[KeyRange]:
        """New shards are no larger than the stored ones."""
        if not kept:
            return self.fresh.cut(split, new)
        settings = self.fresh.settings
        size = max(each.shard.size for each in kept) if settings.num_shards else settings.shard_size
        return new.histogram.cut_by_size(None, size) if new.runs else []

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

    def _with_kept(
        self,
        tasks: Sequence[Task[MergeRange]],
        kept: Sequence[_Kept],
        parent: Parent,
        stored: Ledger,
        workspace: Workspace,
    ) -> list[ExpectedShard]:
        """Keeps the stored shards, and returns them with the new ones, in their order."""
        new = [ExpectedShard(task.inputs.split, task.name, task.digest) for task in tasks]
        counts = collections.Counter(each.split for each in kept)
        counts.update(each.split for each in new)

        def keep(given: tuple[_Kept, bytes, bytes]) -> ExpectedShard:
            (split, shard, _), keys, fingerprints = given
            number = parent.dataset.splits[split].index(shard)
            name = self.fresh.shard_name(split, number, counts[split])
            # The first shard's receipt carries the statistics of the whole split.
            of_split = parent.dataset.statistics["splits"][split]
            receipt = Receipt(
                digest=_KEPT,
                shards=[shard],
                content_digest=shard.crc32c,
                statistics=FeatureStatistics().to_dict() if number else of_split,
            )
            parent.keep_shard(receipt, name, keys, fingerprints, workspace)
            return ExpectedShard(split, name, _KEPT)

        parts = ((each, stored.part(each.part), stored.fingerprints(each.part)) for each in kept)
        old = list(concurrency.prefetched(keep, parts, workspace.files.parallel_requests))
        splits = list(counts)
        return sorted([*old, *new], key=lambda each: splits.index(each.split))


def _distinct(runs: Sequence[Run]) -> tuple[int, int]:
    """Returns how many examples the runs give, and a hash of their records in any order."""
    bare, keys, content = 0, [np.empty(0, KEY)], 0
    for run in runs:
        entries = np.frombuffer(storage.read(run.subset or run.path), ENTRY)
        has_key = entries["name_size"] > 0
        bare += int((~has_key).sum())
        keys.append(entries["key"][has_key])
        content += int(entries["content"].sum())
    return bare + len(np.unique(np.concatenate(keys))), content % 2**64


def _declarations(features_json: bytes) -> dict[str, Any]:
    def without_details(part: dict[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in part.items() if k not in _MAY_CHANGE or isinstance(v, dict)}

    top = json.loads(features_json, object_hook=without_details)
    return top.get("featuresDict", {}).get("features", {"": top})


def _kept(parent: Parent, stored: Ledger) -> Iterator[_Kept]:
    shards = ((split, shard) for split, its in parent.dataset.splits.items() for shard in its)
    parts = filter(stored.part_size, range(stored.count))
    return (_Kept(*placed, part) for placed, part in zip(shards, parts, strict=True))


def _without(runs: Sequence[Run], stored: np.ndarray) -> SplitSummary:
    """Gives the runs new indexes that lack the stored keys. No record is read or moved.

    Bare examples may repeat, so only as many of those are left out as are stored.
    """
    keys, unmatched = np.unique(stored, return_counts=True)
    summary = SplitSummary()
    for run in sorted(runs):
        entries = np.frombuffer(storage.read(run.path), ENTRY)
        places = np.minimum(keys.searchsorted(entries["key"]), len(keys) - 1)
        repeat = np.arange(len(entries)) - entries["key"].searchsorted(entries["key"])
        is_bare = entries["name_size"] == 0
        is_stored = (keys[places] == entries["key"]) & (~is_bare | (repeat < unmatched[places]))
        np.subtract.at(unmatched, places[is_stored], 1)
        entries = entries[~is_stored]
        if len(entries):
            first, last = map(as_number, entries["key"][[0, -1]].tolist())
            narrowed = Run(run.path, first, last, f"{run.path}.new")
            storage.write(narrowed.subset, entries.tobytes())
            histogram = Histogram.of(entries["key"].copy(), entries["size"] + FRAMING_SIZE)
            summary = SplitSummary.merge([summary, SplitSummary([narrowed], histogram)])
    return summary
