"""Decides what earlier work still stands: a whole dataset, or the shards of an unfinished one.

Sources are compared by content, never by time stamp, so a copied or touched folder is the same
input and a file edited in place is not.
"""

from collections.abc import Sequence

from shardwright import concurrency
from shardwright.errors import BuildError, DatasetError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest
from shardwright.readers import integrity
from shardwright.runners.user_code import UserCode
from shardwright.schema.field import Field
from shardwright.settings import Settings
from shardwright.sources.base import Listing, input_files
from shardwright.storage import checksums
from shardwright.writer import receipts
from shardwright.writer.job import Job
from shardwright.writer.plan import PlannedShard
from shardwright.writer.receipts import Receipt

_THREADS = 16


def recipe_digest(
    code: UserCode, live: str | None, listing: Listing, fields: Sequence[Field], settings: Settings
) -> str:
    """Covers all that turns an item into stored bytes."""
    # Not on_error: after a failure, a rerun that skips can keep the finished shards.
    described = {**settings.recorded(), "on_error": "fail"}
    features = [field.to_dict() for field in fields]
    own_code = [*code.fingerprint(), *filter(None, [live])]
    return checksums.digest([described, features, dict(listing.settings), own_code])


def find_up_to_date_dataset(
    job: Job, shards: Sequence[PlannedShard], plan_digest: str, overwrite: bool
) -> Manifest | None:
    """The finished dataset, if it is what this build would write. Refuses to replace another."""
    workspace, target = job.workspace, job.workspace.target
    try:
        stored = manifest.find(target)
    except DatasetError as error:
        stored, difference = None, f"cannot be read ({error})"
    else:
        if stored:
            difference = _difference(job, shards, plan_digest, stored) or ""
        elif workspace.files.has_files(target) and not workspace.owns_target():
            difference = "holds files that are not a Shardwright dataset"
        else:
            return None
    if difference and not overwrite:
        raise BuildError(f"{target} {difference}. Pass --overwrite to replace it.")
    return None if difference else stored


def other_recipe(job: Job, plan_digest: str, stored: Manifest) -> str | None:
    """How the finished dataset's settings or listing differ from this build's; None if not."""
    changed = [
        f"{name} was {stored.settings.get(name)} and is now {value}"
        for name, value in job.settings.recorded().items()
        if stored.settings.get(name, value) != value
    ]
    if changed:
        return f"was built with other settings ({', '.join(changed)})"
    if stored.plan_digest != plan_digest:
        return "was built from other files, classes or builder code, or other values that it uses"
    return None


def _difference(
    job: Job, shards: Sequence[PlannedShard], plan_digest: str, stored: Manifest
) -> str | None:
    """Why the finished dataset is not what this build would write; None if it is."""
    if difference := other_recipe(job, plan_digest, stored):
        return difference
    contents = concurrency.ordered_map(lambda shard: _content_digest(job, shard), shards, _THREADS)
    if stored.content_digest != checksums.digest(list(contents)):
        return "was built from files whose content has since changed"
    target = job.workspace.target
    damage = integrity.metadata_problems(target, stored)
    damage += [found[0] for found in integrity.damaged_files(target, stored).values()]
    return f"is damaged ({damage[0]}), which --repair can mend" if damage else None


def finished_shards(job: Job, shards: Sequence[PlannedShard]) -> dict[str, Receipt]:
    """The receipts that still hold, by shard name. Removes the others."""
    workspace = job.workspace

    def standing_receipt(shard: PlannedShard) -> Receipt | None:
        receipt = receipts.find(workspace, shard.name, job.shard_digest(shard))
        if (
            receipt
            and shard.name in fingerprinted
            and (job.settings.on_error == "skip" or not receipt.skipped)
            and not integrity.file_problems(workspace.output, receipt.shard)
            and receipt.content_digest == _content_digest(job, shard)
        ):
            return receipt
        receipts.remove(workspace, shard.name)
        return None

    present = set(workspace.names("receipts"))
    fingerprinted = set(workspace.names("fingerprints"))
    candidates = [shard for shard in shards if shard.name in present]
    found = concurrency.ordered_map(standing_receipt, candidates, _THREADS)
    return {receipt.shard.name: receipt for receipt in found if receipt}


def _content_digest(job: Job, shard: PlannedShard) -> str:
    files = (file for item in shard.items for file in input_files(job.source.root, item))
    return receipts.content_digest(file.fingerprint() for file in files)
