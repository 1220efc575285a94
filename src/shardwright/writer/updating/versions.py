"""Finds the dataset that an update starts from, shares its shards, and records its descent."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from shardwright import storage
from shardwright.errors import BuildError, DatasetError, UsageError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, Shard
from shardwright.formats.settings import Settings
from shardwright.media.image import losses
from shardwright.storage import local
from shardwright.writer import commit, differences, ledger
from shardwright.writer.job import Receipt, write_receipt
from shardwright.writer.workspace import Workspace

# What an update does with stored examples that its source no longer gives.
Missing = Literal["keep", "remove"]

WAY_OUT = "Pass --overwrite, without --update, to build it again."

_VERSION = re.compile(r"(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)\.(0|[1-9][0-9]*)")
_MAX_HISTORY = 20  # Every reader parses the manifest.
_MAX_SMALL_SHARDS, _MAX_UNMIXED_SHARE = 10, 0.2


class Parent(NamedTuple):
    """The finished dataset that an update starts from."""

    folder: str
    dataset: Manifest

    def history(
        self, target: str, changes: Mapping[str, int], appended: int | None
    ) -> list[dict[str, Any]]:
        """Returns the history of its successor.

        That has `appended` examples in new shards, or None if all of its shards are planned anew.
        """
        earlier = self.dataset.history
        before = earlier[-1]["appended"] if earlier else 0
        update = {
            "version": target.rpartition("/")[2],
            "parent": self.folder.rpartition("/")[2],
            **changes,
            "appended": 0 if appended is None else before + appended,
        }
        return [*earlier, update][-_MAX_HISTORY:]

    def refusal(self, why: str) -> BuildError:
        return BuildError(f"{self.folder} cannot be updated: {why}. {WAY_OUT}")

    def loss(self, what: str) -> BuildError:
        """Returns the error for examples that would go, although the user has not said so."""
        return BuildError(
            f"{self.folder} was not updated, since {what}. If the source is complete, pass "
            "--missing remove. To keep the stored examples that it lacks, pass --missing keep."
        )

    def require_no(self, difference: str | None) -> None:
        if difference:
            raise self.refusal(f"it {difference}")

    def require_same(self, settings: Settings) -> None:
        names = set(settings.recorded())
        if not self.dataset.skipped:  # Either policy would have stored the same.
            names.remove("on_error")
        converted = self.dataset.converted
        if settings.keep_orientation and not losses.may_have_turned(converted):
            names.remove("keep_orientation")
        if settings.turn_upright and any(losses.NOT_TURNED in how for how in converted):
            raise self.refusal("it holds images that were not turned upright")
        self.require_no(differences.in_settings(self.dataset, settings, names))

    def keep_shard(
        self, receipt: Receipt, name: str, part: bytes, fingerprints: bytes, workspace: Workspace
    ) -> None:
        """Puts the receipt's shard in the new dataset, as if the task `name` had written it.

        `part` and `fingerprints` are its entries in the ledger. The call is idempotent.
        """
        workspace.files.remove(workspace.path("receipts", name))
        shared = self.share(receipt.shards[0], workspace, name)
        ledger.stage(workspace, name, part, fingerprints)
        write_receipt(workspace, name, dataclasses.replace(receipt, shards=[shared]))

    def share(self, shard: Shard, workspace: Workspace, name: str) -> Shard:
        """Gives a shard a second name in the workspace's output."""
        index_name = self.dataset.shard_format().index_name(name) or ""
        index = shard.index and dataclasses.replace(shard.index, name=index_name)
        shared = dataclasses.replace(shard, name=name, index=index)
        for old, new in zip(shard.files, shared.files, strict=True):
            _link(storage.join(self.folder, old.name), storage.join(workspace.output, new.name))
        if not workspace.files.remote:  # In a bucket, the commit compares the checksums.
            shared.open(workspace.output)
            shared.read_index(workspace.output)
        return shared


def version_folder(folder: str, version: str | None) -> str:
    """Returns the folder of another version of the dataset in `folder`."""
    if version is None:
        return folder
    if not _VERSION.fullmatch(str(version)):
        raise UsageError(f"A version is three numbers, such as 1.1.0; got {version!r}")
    return f"{folder.rpartition('/')[0]}/{version}"


def find_parent(target: str, is_named: bool = True) -> Parent | None:
    """Returns the dataset in `target` or else the latest finished version before it, if any.

    Unless the user has named the target's version, it must be the latest.
    """
    later = _later_versions(target)
    if later and not is_named:
        own = target.rpartition("/")[2]
        raise UsageError(
            f"There is a later version than {target}. Pass --version {later[-1]} to update that "
            f"one, a higher version to keep both, or --version {own} to update the earlier one"
        )
    earlier = [folder for folder in _versions(target) if _number(folder) < _number(target)]
    for folder in (target, *reversed(earlier)):
        if folder != target and commit.is_interrupted(folder):
            raise BuildError(f"The commit of {folder} was interrupted; run its build again first")
        try:
            dataset = manifest.find(folder)
            if dataset:
                return Parent(folder, dataset.with_all_skipped(folder))
        except DatasetError as error:
            raise BuildError(f"{error}. {WAY_OUT}") from error
        if Workspace(folder).is_target_taken():
            raise BuildError(
                f"{folder} is not a Shardwright dataset, so it cannot be updated. {WAY_OUT}"
            )
    if later:
        raise UsageError(
            f"{target} does not exist, and an update cannot start from the later version "
            f"{later[-1]}. Pass --version {later[-1]} to update that one, or a higher version"
        )
    return None


def latest_up_to(target: str) -> str:
    """Returns the folder of the latest finished version that is not after `target`, or `target`."""
    known = (folder for folder in _versions(target) if _number(folder) <= _number(target))
    finished = [f for f in known if manifest.FILE_NAME in storage.get_filesystem(f).names(f)]
    return finished[-1] if finished else target


def remove_source_text(target: str) -> list[str]:
    """Removes a builder's text from the ledger of each version of a dataset. Returns notes."""
    cleaned = []
    for folder in filter(ledger.holds_source_text, _versions(target)):
        with Workspace(folder).locked():
            if ledger.holds_source_text(folder):  # Else another build has just replaced it.
                ledger.rewrite_origin(folder)
                cleaned.append(folder)
    return [
        f"Removed the text of the builder's files from {folder}/{ledger.FILE_NAME}. Copies of the "
        "dataset still hold it, so replace any secret that was in those files."
        for folder in cleaned
    ]


def advice(target: str, dataset: Manifest, removed: int) -> list[str]:
    """Returns what the user should know after an update."""
    notes, others = [], [f.rpartition("/")[2] for f in _versions(target) if f != target]
    if removed and others:
        notes.append(
            f"The other versions ({', '.join(others)}) may still hold what was removed. For a "
            "takedown, delete them."
        )
    small = max(map(_count_small, dataset.splits.values()))
    total = sum(shard.examples for shard in dataset.shards)
    share = min(1, dataset.history[-1]["appended"] / total) if dataset.history else 0
    found = [f"{small} small shards in a split"] if small > _MAX_SMALL_SHARDS else []
    if share > _MAX_UNMIXED_SHARE:
        found.append(f"up to {share:.0%} of the examples together at the end")
    if found:
        notes.append(
            f"Updates have left {' and '.join(found)}. --overwrite restores even shards and the "
            "full shuffle."
        )
    return notes


def _count_small(shards: Sequence[Shard]) -> int:
    largest = max(shard.size for shard in shards)
    return sum(4 * shard.size < largest for shard in shards)


def _later_versions(target: str) -> list[str]:
    later = (folder for folder in _versions(target) if _number(folder) > _number(target))
    finished = (f for f in later if manifest.FILE_NAME in storage.get_filesystem(f).names(f))
    return [folder.rpartition("/")[2] for folder in finished]


def _versions(target: str) -> list[str]:
    home = target.rpartition("/")[0]
    names = filter(_VERSION.fullmatch, storage.get_filesystem(home).names(home))
    return sorted((f"{home}/{name}" for name in names), key=_number)


def _number(folder: str) -> tuple[int, ...]:
    return tuple(map(int, folder.rpartition("/")[2].split(".")))


def _link(path: str, new_path: str) -> None:
    """A stored file is never written in place, so a hard link is as safe as a copy."""
    files = storage.get_filesystem(path)
    if files.remote:
        files.copy(path, new_path)
        return
    os.makedirs(os.path.dirname(new_path), exist_ok=True)
    files.remove(new_path)
    local.link(os.path.realpath(path), new_path)
