"""Adds the examples whose keys are new to a finished dataset, and keeps all of its shards.

A shard's part of the ledger is the sort keys of its examples.
"""

import dataclasses
import json
from collections.abc import Iterator, Sequence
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
from shardwright.writer import ledger
from shardwright.writer.assembly import ExpectedShard
from shardwright.writer.job import Receipt, Task, read_receipts, write_receipt
from shardwright.writer.keyed.job import KeyedCommitter, KeyedJob, Split, SplitSummary, with_bytes
from shardwright.writer.keyed.key_ranges import KEY, Histogram, as_number
from shardwright.writer.keyed.runs import ENTRY, Run
from shardwright.writer.ledger import Ledger
from shardwright.writer.updating import schema
from shardwright.writer.updating.versions import Parent, find_parent
from shardwright.writer.workspace import Workspace

NEEDS_KEYS = "An update goes by the hashes of keys, so it cannot keep examples in a given order"

# The keys of features.json that no stored value depends on.
_MAY_CHANGE = ("numClasses", "description", "valueRange", "pythonClassName")


class _Kept(NamedTuple):
    split: str
    shard: Shard
    part: int  # Its number in the ledger.


def open_ledger(parent: Parent, fields: Sequence[Field]) -> Ledger:
    """Raises unless examples of these fields can be added to `parent` by their keys."""
    stored = Ledger.find(*parent)
    if not stored or "not_utf8" not in stored.recipe:
        raise parent.refusal("it has no record of its keys")
    if manifest.tfds_info(parent.folder).get("disableShuffling"):
        raise parent.refusal("it was built with disable_shuffling")
    schema.stable_fields(parent, with_bytes(fields, stored.recipe["not_utf8"]))
    return stored


@dataclasses.dataclass(frozen=True)
class UpdatingJob(KeyedJob):
    """Plans shards for the new keys only. They are numbered after the stored shards."""

    def plan(self, summary: SplitSummary, split: Split, workspace: Workspace) -> list[Task]:
        parent = find_parent(workspace.target)
        storage.write(_base_path(workspace, split.name), _base(parent))
        if not parent:
            return super().plan(summary, split, workspace)
        parent.require_same(self.settings)
        stored = open_ledger(parent, self.fields)
        not_utf8 = {*summary.not_utf8, *stored.recipe["not_utf8"]}
        kept = [each for each in _kept(parent, stored) if each.split == split.name]
        if not kept:
            return super().plan(dataclasses.replace(summary, not_utf8=not_utf8), split, workspace)
        keys = np.frombuffer(b"".join(stored.part(each.part) for each in kept), KEY)
        new = SplitSummary.merge([SplitSummary(not_utf8=not_utf8), _without(summary.runs, keys)])
        size = self.settings.shard_size
        if self.settings.num_shards:
            size = max(each.shard.size for each in kept)
        ranges = new.histogram.cut_by_size(None, size) if new.runs else []
        return self.plan_ranges(new, split, ranges, workspace, after=len(kept))


@dataclasses.dataclass(frozen=True)
class UpdatingCommitter(KeyedCommitter):
    """It may be retried, even after it has published."""

    @property
    def proof(self) -> tuple[str, str]:
        return manifest.FILE_NAME, '"plan_digest"'  # With no new key, the manifest stays as it is.

    def commit(self, workspace: Workspace) -> None:
        target = workspace.target
        if manifest.locate(target) != target:
            workspace.files.publish(workspace.output, target, manifest.MARKERS, lambda: None)
        new, parent = self.for_plans(workspace), find_parent(target)
        bases = {storage.read(_base_path(workspace, split)) for split in self.splits}
        digest = new.plan_digest
        receipts = read_receipts(workspace, {each.name: each.digest for each in new.expected})
        if any(bases):
            contents = [receipt.content_digest for receipt in receipts]
            digest = checksums.digest([digest, min(bases).decode(), contents])
        if parent and (parent.folder, parent.dataset.plan_digest) == (target, digest):
            return
        if bases != {_base(parent)}:
            raise BuildError(f"Another build has just written {target}; run this one again")
        if not parent:
            new.commit(workspace)
            return
        stored = open_ledger(parent, new.fields)
        fields = with_bytes(new.fields, stored.recipe["not_utf8"])
        if why := self._objection(parent, fields):
            workspace.files.remove_tree(workspace.path("splits"))  # No rerun may resume from them.
            raise parent.refusal(why)
        added = sum(shard.examples for receipt in receipts for shard in receipt.shards)
        if not added and parent.folder == target and fields == parent.dataset.fields:
            return
        changes = {"added": added, "removed": 0, "changed": 0}
        dataclasses.replace(
            new,
            fields=fields,
            expected=self._with_kept(new.expected, parent, stored, workspace),
            plan_digest=digest,
            recipe={"not_utf8": sorted({*new.recipe["not_utf8"], *stored.recipe["not_utf8"]})},
            history=parent.history(target, changes, added),
        ).commit(workspace)

    def _objection(self, parent: Parent, fields: Sequence[Field]) -> str | None:
        """A builder's features are final only once it has generated its examples."""
        if shifted := list(schema.renumbered(class_names(parent.dataset.fields), fields)):
            return (
                f"the classes of {sample_names(shifted)} must begin with the stored ones, in "
                "their order, and new ones must follow"
            )
        # TFDS's features say more of what the values mean than fields do, such as a sample rate.
        before = _declarations(storage.read(storage.join(parent.folder, "features.json")))
        now = _declarations(self.metadata(parent.dataset)["features.json"])
        changed = [name for name in now if now[name] != before.get(name)]
        return f"the feature {changed[0]!r} is declared differently" if changed else None

    def _with_kept(
        self, new: Sequence[ExpectedShard], parent: Parent, stored: Ledger, workspace: Workspace
    ) -> list[ExpectedShard]:
        """Shares the stored shards, and gives each a receipt as if a task had written it."""
        dataset = parent.dataset

        def share(given: tuple[_Kept, bytes, bytes]) -> ExpectedShard:
            (split, shard, _), keys, fingerprints = given
            number = dataset.splits[split].index(shard)
            count = len(dataset.splits[split]) + sum(each.split == split for each in new)
            name = manifest.shard_name(
                self.job.name, split, self.job.settings.format, number, count
            )
            statistics = (
                FeatureStatistics().to_dict() if number else dataset.statistics["splits"][split]
            )
            shared = parent.share(shard, workspace, name)
            ledger.stage(workspace, name, keys, fingerprints)
            write_receipt(
                workspace, name, Receipt("kept", [shared], shard.crc32c, (), {}, statistics)
            )
            return ExpectedShard(split, name, "kept")

        parts = (
            (k, stored.part(k.part), stored.fingerprints(k.part)) for k in _kept(parent, stored)
        )
        kept = list(concurrency.prefetched(share, parts, workspace.files.parallel_requests))
        splits = list(dict.fromkeys(each.split for each in (*kept, *new)))
        return sorted([*kept, *new], key=lambda each: splits.index(each.split))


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
        if len(entries := entries[~is_stored]):
            first, last = map(as_number, entries["key"][[0, -1]].tolist())
            narrowed = Run(run.path, first, last, f"{run.path}.new")
            storage.write(narrowed.subset, entries.tobytes())
            histogram = Histogram.of(entries["key"].copy(), entries["size"] + FRAMING_SIZE)
            summary = SplitSummary.merge([summary, SplitSummary([narrowed], histogram)])
    return summary


def _base(parent: Parent | None) -> bytes:
    return ledger.identity(parent.dataset).encode() if parent else b""


def _base_path(workspace: Workspace, split: str) -> str:
    """The file says which dataset the split's plan follows."""
    return workspace.path("splits", f"{split}@base")
