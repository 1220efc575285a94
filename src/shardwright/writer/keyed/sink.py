"""Begins and commits a write that has no launcher: `WriteDataset`, in a user's own pipeline.

No process lives long enough to hold the lock throughout. So both steps take it briefly, and between
them the run's permit keeps an earlier pipeline from committing. Shards are always staged.
"""

from __future__ import annotations

import dataclasses
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shardwright import storage
from shardwright.errors import BuildError, UsageError
from shardwright.formats import manifest
from shardwright.formats.settings import Settings
from shardwright.formats.tfds.description import CopiedDescription, files_of
from shardwright.storage import checksums
from shardwright.util.options import check_dataset_name
from shardwright.writer.job import read_receipts
from shardwright.writer.keyed.job import KeyedCommitter, KeyedJob, Split
from shardwright.writer.keyed.updating import NEEDS_KEYS, UpdatingCommitter, UpdatingJob
from shardwright.writer.worker import Worker
from shardwright.writer.workspace import Workspace

if TYPE_CHECKING:
    from shardwright.writer.keyed.encoding import Encoding

_SETTINGS = ("format", "compression", "num_shards", "shard_size")
_DESCRIPTIVE = (
    *("description", "citation", "homepage", "license"),
    *("supervised_keys", "metadata", "disable_shuffling"),
)
_OPTIONS = (
    *_SETTINGS,
    "version",
    "overwrite",
    "update",
    "ignore_duplicates",
    "release_notes",
    *_DESCRIPTIVE,
)


@dataclasses.dataclass(frozen=True)
class SinkOptions:
    """The checked arguments of `WriteDataset`. `info` is a TFDS DatasetInfo."""

    info: Any
    settings: Settings
    overwrite: bool
    ignore_duplicates: bool
    update: bool

    @classmethod
    def of(
        cls, data_dir: str | os.PathLike[str], name: str, features: Any, options: Mapping[str, Any]
    ) -> SinkOptions:
        # Late: a worker that only writes or commits needs no TFDS.
        from tensorflow_datasets.core import dataset_info, utils
        from tensorflow_datasets.core.features import features_dict

        if unknown := options.keys() - set(_OPTIONS):
            raise UsageError(
                f"WriteDataset has no option {', '.join(sorted(unknown))}; it has "
                f"{', '.join(sorted(_OPTIONS))}"
            )
        check_dataset_name(name)
        given = {key: value for key, value in options.items() if value is not None}
        settings = Settings(**{key: given[key] for key in _SETTINGS if key in given})
        described = {key: given[key] for key in _DESCRIPTIVE if key in given}
        if type(described.get("metadata")) is dict:
            described["metadata"] = dataset_info.MetadataDict(described["metadata"])
        if given.get("update") and given.get("overwrite"):
            raise UsageError("WriteDataset takes update or overwrite, and not both")
        if given.get("update") and given.get("disable_shuffling"):
            raise UsageError(f"{NEEDS_KEYS}, as disable_shuffling asks")
        if not features:
            raise UsageError("WriteDataset needs `features`: a TFDS feature for each name")
        try:
            version = utils.Version(given.get("version", "1.0.0"))
            identity = dataset_info.DatasetIdentity(
                name=name,
                version=version,
                data_dir=storage.join(
                    storage.absolute(data_dir), name, settings.format, str(version)
                ),
                module_name="shardwright.engine.transforms",
                config_name=settings.format,
                release_notes=given.get("release_notes"),
            )
            features = features_dict.to_feature(features)
            info = dataset_info.DatasetInfo(builder=identity, features=features, **described)
        except (ValueError, TypeError) as error:
            raise UsageError(f"WriteDataset: {error}") from error
        switches = (bool(given.get(key)) for key in ("overwrite", "ignore_duplicates", "update"))
        return cls(info, settings, *switches)

    def new_workspace(self) -> Workspace:
        return Workspace(self.info.data_dir, run=uuid.uuid4().hex)

    def rules_for(self, split: str) -> tuple[Encoding, Split]:
        from shardwright.writer.keyed.encoding import Encoding  # Late: it imports TFDS.

        is_shuffled = not self.info.disable_shuffling
        return (
            Encoding(self.info.features, split, "hash" if is_shuffled else "key", is_shuffled),
            Split(split, "any" if self.ignore_duplicates else "error"),
        )

    def sink(self, splits: Sequence[str], runs_folder: str) -> Sink:
        from shardwright.formats.tfds.serialized import serialized_fields  # Late, likewise.

        info, settings = self.info, self.settings
        stored = None if self.overwrite else manifest.find(info.data_dir)
        fields = serialized_fields(info.features, stored.fields if stored else ())
        digest = checksums.digest(
            [sorted(splits), settings.recorded(), [f.to_dict() for f in fields]]
        )
        description = CopiedDescription(
            name=info.name,
            folder=info.data_dir,
            default_config=Settings.format,
            files=files_of(info),
        )
        job = (UpdatingJob if self.update else KeyedJob)(info.name, fields, settings, digest)
        kind = UpdatingCommitter if self.update else KeyedCommitter
        committer = kind(job, splits, fields, description.metadata)
        return Sink(committer, description, runs_folder, self.overwrite)


@dataclasses.dataclass(frozen=True)
class Sink:
    """Both steps are idempotent. Without `overwrite`, only an equal dataset may already exist."""

    committer: KeyedCommitter
    description: CopiedDescription
    runs_folder: str
    overwrite: bool

    @property
    def proof(self) -> tuple[str, str]:
        return self.committer.proof

    def worker(self, workspace: Workspace) -> Worker:
        job = self.committer.job
        return Worker(job, workspace, 1, job.settings.item_timeout, on_cluster=True)

    def begin(self, workspace: Workspace) -> None:
        """Removes what earlier runs left, and issues this run's permit."""
        files, target = workspace.files, workspace.target
        with workspace.locked():
            if workspace.has_permit():
                return
            if manifest.locate(target) != target:
                files.publish(workspace.output, target, manifest.MARKERS, lambda: None)
            if not self.overwrite and not manifest.find(target) and workspace.is_target_taken():
                raise BuildError(
                    f"{target} holds files that are not a Shardwright dataset. Pass overwrite=True "
                    "to replace them."
                )
            # This run's examples are being sorted already.
            earlier = [f"sorted/{run}" for run in workspace.names("sorted") if run != workspace.run]
            for name in ("run", "plans", "splits", "receipts", "dataset", *earlier):
                files.remove_tree(workspace.path(name))
            workspace.expect_commit()
            workspace.issue_permit()

    def commit(self, workspace: Workspace) -> None:
        with workspace.locked():
            if not workspace.has_permit():
                raise BuildError(f"A later pipeline has begun to write {workspace.target}")
            self._publish(workspace)
            storage.get_filesystem(self.runs_folder).remove_tree(self.runs_folder)
            workspace.clear()

    def _publish(self, workspace: Workspace) -> None:
        if isinstance(self.committer, UpdatingCommitter):
            self.committer.commit(workspace)
            return
        committer = self.committer.for_plans(workspace)
        # If nothing is staged, an earlier attempt has moved it to the target.
        if self.overwrite and workspace.files.has_files(workspace.output):
            committer.commit(workspace)
        elif stored := manifest.find(workspace.target):
            receipts = read_receipts(workspace, {e.name: e.digest for e in committer.expected})
            content = checksums.digest([receipt.content_digest for receipt in receipts])
            if (stored.plan_digest, stored.content_digest) != (committer.plan_digest, content):
                raise BuildError(
                    f"{workspace.target} holds a dataset with other examples or settings. Pass "
                    "overwrite=True to replace it, or choose another version. update=True adds the "
                    "keys that are new."
                )
            self.description.refresh(stored)
        else:
            committer.commit(workspace)
