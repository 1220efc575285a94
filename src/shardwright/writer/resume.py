"""Decides which earlier work is still valid: a finished dataset, or some shards of a build.

Inputs are compared by content and never by time stamp. So a copied or touched folder is the same
input, and a file that was edited in place is not. Only the version of an object in a bucket, which
never changes, can stand in for its content.
"""

import collections

from shardwright.errors import BuildError, DatasetError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, Skipped
from shardwright.readers import integrity
from shardwright.schema import geometry
from shardwright.storage import checksums
from shardwright.storage.base import remove_files
from shardwright.util import concurrency
from shardwright.writer import stamps
from shardwright.writer.job import Receipt, find_receipt
from shardwright.writer.plan import PlannedShard
from shardwright.writer.source_job import BuildPlan
from shardwright.writer.workspace import Workspace

_THREADS = 16


def find_up_to_date_dataset(
    plan: BuildPlan, workspace: Workspace, overwrite: bool
) -> Manifest | None:
    """Returns the finished dataset if it is what this build would write.

    Raises if something else is in its place, unless `overwrite` is set.
    """
    target = workspace.target
    try:
        stored = manifest.find(target)
        stored = stored and stored.with_all_skipped(target)
    except DatasetError as error:
        stored, difference = None, f"cannot be read ({error})"
    else:
        if stored:
            difference = _difference(plan, target, stored) or ""
        elif workspace.is_target_taken():
            difference = "holds files that are not a Shardwright dataset"
        else:
            return None
    if difference and not overwrite:
        can_follow = difference.startswith("was built from")
        advice = " --update writes only what has changed." if can_follow else ""
        raise BuildError(f"{target} {difference}. Pass --overwrite to replace it.{advice}")
    return None if difference else stored


def plan_difference(plan: BuildPlan, stored: Manifest) -> str | None:
    """Says how the settings or the listing of a finished dataset differ from this build's."""
    changed = [
        f"{name} was {stored.settings.get(name)} and is now {value}"
        for name, value in plan.recipe.settings.recorded().items()
        if stored.settings.get(name, value) != value
    ]
    if changed:
        return f"was built with other settings ({', '.join(changed)})"
    if stored.plan_digest != plan.digest(_with_stored_reasons(plan, stored)):
        return "was built from other files, classes or builder code, or other values that it uses"
    return None


def has_same_content(plan: BuildPlan, stored: Manifest) -> bool:
    return stored.content_digest == checksums.digest(list(plan.content_digests(plan.shards)))


def valid_receipts(plan: BuildPlan, workspace: Workspace) -> dict[str, Receipt]:
    """Returns the receipts that are still valid, by shard name, and removes the others."""

    def check(shard: PlannedShard) -> Receipt | None:
        receipt = find_receipt(workspace, shard.name, plan.task_digest(shard))
        if (
            receipt
            and shard.name in fingerprinted
            and (plan.recipe.settings.on_error == "skip" or not receipt.skipped)
            and not integrity.file_problems(workspace.output, receipt.shards[0])
        ):
            return receipt
        return None

    present = set(workspace.names("receipts"))
    fingerprinted = set(workspace.names("fingerprints")) & set(workspace.names("ledger"))
    candidates = [shard for shard in plan.shards if shard.name in present]
    found = concurrency.ordered_map(check, candidates, _THREADS)
    whole = [(shard, receipt) for shard, receipt in zip(candidates, found, strict=True) if receipt]
    contents = plan.content_digests([shard for shard, _ in whole])
    valid = {
        shard.name: receipt
        for (shard, receipt), content in zip(whole, contents, strict=True)
        if receipt.content_digest == content
    }
    stale = [shard.name for shard in candidates if shard.name not in valid]
    remove_files(workspace.files, workspace.path("receipts"), stale)
    return valid


def _difference(plan: BuildPlan, target: str, stored: Manifest) -> str | None:
    if difference := plan_difference(plan, stored):
        return difference
    if "turned upright" in stored.converted and geometry.has_geometry(stored.fields):
        return "has images that an earlier release turned away from their boxes or masks"
    if not stamps.prove_same(target, stored, plan):
        if not has_same_content(plan, stored):
            return "was built from files whose content has since changed"
        stamps.save(target, stored, plan)
    damage = integrity.metadata_problems(target, stored)
    damage += [found[0] for found in integrity.damaged_files(target, stored).values()]
    return f"is damaged ({damage[0]}), which --repair can fix" if damage else None


def _with_stored_reasons(plan: BuildPlan, stored: Manifest) -> list[Skipped]:
    """The digest covers the reason for each rejected input, which a release may have reworded."""
    earlier = collections.defaultdict(list)
    for skipped in reversed(stored.skipped):
        earlier[skipped.source].append(skipped)
    return [(earlier[each.source] or [each]).pop() for each in plan.rejected]
