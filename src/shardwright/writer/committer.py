"""Commits a dataset, however its shards were planned: it assembles the manifest from receipts."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardwright import formats, storage
from shardwright.errors import BuildError, DatasetError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, Shard, Skipped, StoredFile
from shardwright.formats.settings import Settings
from shardwright.formats.statistics import duplicates
from shardwright.formats.statistics.summary import FeatureStatistics
from shardwright.formats.tfds.description import BaseDescription
from shardwright.schema.field import Field
from shardwright.storage import checksums
from shardwright.util import concurrency
from shardwright.util.terminal import one_line
from shardwright.writer import commit, differences, ledger
from shardwright.writer.held_out.division import Division
from shardwright.writer.job import Proof, Receipt, read_receipts
from shardwright.writer.workspace import PUBLISHING, Workspace


class ExpectedShard(NamedTuple):
    split: str
    name: str
    digest: str  # That of its task.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contents:
    """What a plan decides of a dataset. The launcher or a worker stages it for the commit.

    Attributes:
      shards: they are empty if an update has found nothing to write.
      history: the updates that led to the dataset, with this one last.
      not_utf8: for keyed examples, the keys of the text features that hold other bytes.
      records: for a sorted write, how many records the shards of each split must account for.
    """

    shards: Sequence[ExpectedShard]
    fields: tuple[Field, ...]
    plan_digest: str
    history: Sequence[dict[str, Any]] = ()
    not_utf8: Sequence[str] | None = None
    records: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def stage(self, workspace: Workspace) -> None:
        staged = {**vars(self), "fields": [field.to_dict() for field in self.fields]}
        storage.write(_contents_path(workspace), json.dumps(staged).encode())

    @classmethod
    def read(cls, workspace: Workspace) -> "Contents":
        try:
            staged = json.loads(storage.read(_contents_path(workspace)))
        except FileNotFoundError as error:
            raise BuildError(
                f"The plan of the shards is not in {workspace.folder}. The workers and the "
                "launcher must see the same storage."
            ) from error
        staged["shards"] = [ExpectedShard(*shard) for shard in staged["shards"]]
        staged["fields"] = tuple(map(Field.from_dict, staged["fields"]))
        return cls(**staged)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetCommitter:
    """Commits the staged `Contents`. It holds no builder, so that a worker can run it.

    Attributes:
      plan_digest: that of the dataset after the commit, if it is known in advance.
      loaded: the digest of each task that read the inputs, by name, if those wrote no shard.
      without_shard: what an update keeps of the ledger besides shards.
      replaces: the number of examples in the dataset that an update starts from, unless the user
        has allowed it to remove most of them.
      if_different: if it is set, a dataset in the target is never replaced. An equal one is kept,
        and any other is an error that ends with this advice.
      division: checks the splits that fractions gave.
    """

    description: BaseDescription
    settings: Settings
    origin: ledger.Origin
    plan_digest: str = ""
    rejected: Sequence[Skipped] = ()
    incidental: Sequence[str] = ()
    loaded: Mapping[str, str] = dataclasses.field(default_factory=dict)
    without_shard: ledger.Part | None = None
    replaces: int = 0
    if_different: str | None = None
    division: Division | None = None

    @property
    def proof(self) -> Proof:
        return Proof(manifest.FILE_NAME, self.plan_digest)

    def commit(self, workspace: Workspace) -> None:
        """It may be retried, even after it has published."""
        contents = Contents.read(workspace)
        origin = dataclasses.replace(self.origin, not_utf8=contents.not_utf8)
        if not contents.shards:
            self._keep(manifest.load(workspace.target), origin, contents, workspace)
            return
        written = read_receipts(workspace, {each.name: each.digest for each in contents.shards})
        _check_counts(contents, written, workspace)
        loaded = read_receipts(workspace, self.loaded) or written
        if origin.source is not None:
            origin = dataclasses.replace(origin, keeps_state=any(r.keeps_state for r in loaded))
        if workspace.has_reached(PUBLISHING):
            commit.finish_interrupted(workspace)
            if self._is_stored(contents, loaded, workspace):
                # It may still be the old dataset, with other labels, other code or some damage.
                stored = manifest.load(workspace.target)
                is_new = stored.plan_digest == contents.plan_digest and _holds(stored, written)
                if is_new and not differences.damage(workspace.target, stored):
                    self._keep(stored, origin, contents, workspace)
                    commit.flush_published(workspace)
                    return
        elif self.if_different and manifest.find(workspace.target):
            if not self._is_stored(contents, loaded, workspace):
                raise BuildError(
                    f"{workspace.target} holds a dataset with other examples or settings. "
                    f"{self.if_different}"
                )
            self._keep(manifest.load(workspace.target), origin, contents, workspace)
            return
        dataset = self._assemble(contents, written, loaded, workspace)
        check_skipped_share(dataset, self.settings, workspace)
        count = sum(shard.examples for shard in dataset.shards)
        if 2 * count < self.replaces:
            raise BuildError(
                f"{workspace.target} was not updated, since {count:,} examples would replace "
                f"{self.replaces:,}. If the source is complete, pass --missing remove."
            )
        metadata = {**self.description.metadata(dataset), **dataset.to_files()}
        self._write_ledger(workspace.output, dataset, origin, contents, workspace)
        if self.division:
            self.division.check(dataset, workspace)
        workspace.reach(PUBLISHING)
        commit.commit(dataset.shards, workspace, metadata, manifest.MARKERS, [ledger.FILE_NAME])

    def _keep(
        self, stored: Manifest, origin: ledger.Origin, contents: Contents, workspace: Workspace
    ) -> None:
        """The same examples may now come from other code or other files."""
        found = ledger.Ledger.find(workspace.target, stored)
        if not found:
            self._write_ledger(workspace.target, stored, origin, contents, workspace)
        elif found.origin.to_dict() != origin.to_dict():
            ledger.rewrite_origin(workspace.target, origin)
        self.description.refresh(stored)

    def _is_stored(
        self, contents: Contents, loaded: Sequence[Receipt], workspace: Workspace
    ) -> bool:
        try:
            stored = manifest.find(workspace.target)
        except DatasetError:  # Only an overwrite gets this far, and it replaces the damage.
            return False
        return bool(
            stored
            and stored.content_digest == _content_digest(loaded)
            and stored.fields == contents.fields
            and stored.splits.keys() == {shard.split for shard in contents.shards}
            and list(stored.history) == list(contents.history)
            and not differences.in_settings(stored, self.settings)
        )

    def _write_ledger(
        self,
        folder: str,
        dataset: Manifest,
        origin: ledger.Origin,
        contents: Contents,
        workspace: Workspace,
    ) -> None:
        tasks = list(self.loaded) or [each.name for each in contents.shards]
        share = sum(shard.examples for shard in dataset.shards) // len(tasks)
        has_fingerprints = dataset.statistics["duplicates"] is not None
        parts = ledger.read_staged(workspace, tasks, share, has_fingerprints)
        last = [(self.without_shard.to_bytes(), b"")] if self.without_shard else []
        ledger.write(folder, dataset, origin, itertools.chain(parts, last))

    def _assemble(
        self,
        contents: Contents,
        written: Sequence[Receipt],
        loaded: Sequence[Receipt],
        workspace: Workspace,
    ) -> Manifest:
        by_split = collections.defaultdict(list)
        for expected, receipt in zip(contents.shards, written, strict=True):
            by_split[expected.split].append(receipt)
        for split, its in by_split.items():
            if not any(shard.examples for shard in _shards(its)):
                skipped = [each for receipt in its for each in receipt.skipped]
                why = f"; for one, {one_line(': '.join(skipped[0]))}" if skipped else ""
                raise BuildError(f"Split {split} is empty: none of its inputs gave an example{why}")
        converted: collections.Counter[str] = collections.Counter()
        converted.update(self.without_shard.conversions() if self.without_shard else {})
        for receipt in loaded:
            converted.update(receipt.converted)
        skipped = [*self.rejected, *(each for receipt in loaded for each in receipt.skipped)]
        return Manifest(
            name=self.description.name,
            settings=self.settings.recorded(),
            fields=contents.fields,
            splits={
                split: self._without_empty_shards(workspace, contents.fields, split, _shards(its))
                for split, its in by_split.items()
            },
            skipped=tuple(sorted(skipped, key=lambda each: each.source)),
            converted=dict(sorted(converted.items())),
            plan_digest=contents.plan_digest,
            content_digest=_content_digest(loaded),
            statistics=merged_statistics(workspace, by_split, self.incidental),
            history=tuple(contents.history),
        )

    def _without_empty_shards(
        self, workspace: Workspace, fields: Sequence[Field], split: str, shards: Sequence[Shard]
    ) -> tuple[Shard, ...]:
        """Drops the shards whose inputs were all skipped, and renumbers the rest."""
        kept = [shard for shard in shards if shard.examples]
        if len(kept) == len(shards):
            return tuple(kept)
        settings, renamed = self.settings, []
        shard_format = formats.create(settings.format, settings.compression, fields)
        for number, old in enumerate(kept):
            name = manifest.shard_name(
                self.description.name, split, settings.format, number, len(kept)
            )
            index_name = shard_format.index_name(name) or ""
            index = old.index and StoredFile(index_name, old.index.size, old.index.crc32c)
            renamed.append(dataclasses.replace(old, name=name, index=index))
        commit.rename_shards(workspace, kept, renamed)
        return tuple(renamed)


def merged_statistics(
    workspace: Workspace, by_split: Mapping[str, Sequence[Receipt]], incidental: Sequence[str]
) -> dict[str, Any]:
    """Returns a manifest's statistics, from the receipts and the staged fingerprints."""

    def fingerprints(receipts: Sequence[Receipt]) -> bytes:
        paths = [workspace.path("fingerprints", shard.name) for shard in _shards(receipts)]
        requests = workspace.files.parallel_requests
        return b"".join(concurrency.prefetched(storage.read, paths, requests))

    def merged(receipts: Sequence[Receipt]) -> dict[str, Any]:
        parts = (FeatureStatistics.from_dict(receipt.statistics) for receipt in receipts)
        return FeatureStatistics.merge(parts).to_dict()

    count = sum(shard.examples for its in by_split.values() for shard in _shards(its))
    found = None
    if count <= duplicates.MAX_EXAMPLES:
        hashes = {split: fingerprints(its) for split, its in by_split.items()}
        # A dataset that an update has brought under the limit kept none for its old shards.
        is_whole = sum(map(len, hashes.values())) == duplicates.FINGERPRINT_SIZE * count
        found = duplicates.find(hashes) if is_whole else None
    return {
        "splits": {split: merged(its) for split, its in by_split.items()},
        "duplicates": found,
        "incidental": list(incidental),
    }


def _contents_path(workspace: Workspace) -> str:
    return workspace.path("plans", f"{workspace.run}-contents.json")


def _check_counts(contents: Contents, written: Sequence[Receipt], workspace: Workspace) -> None:
    found: collections.Counter[str] = collections.Counter()
    for expected, receipt in zip(contents.shards, written, strict=True):
        found[expected.split] += receipt.repeats + sum(shard.examples for shard in receipt.shards)
    for split, count in contents.records.items():
        if found[split] != count:
            raise BuildError(
                f"{workspace.target} was not committed, since the shards of the split {split} "
                f"hold {found[split]:,} examples, and not {count:,}. Run the job again."
            )


def check_skipped_share(dataset: Manifest, settings: Settings, workspace: Workspace | None) -> None:
    """Enforces `max_skipped`, and lists the skipped inputs in `workspace` if one is given.

    A skipped input counts as one example.
    """
    count = len(dataset.skipped)
    share = count / (count + sum(shard.examples for shard in dataset.shards))
    if settings.max_skipped is None or share <= settings.max_skipped:
        return
    path = manifest.SKIPPED_FILE if dataset.skipped_file else manifest.FILE_NAME
    if workspace:
        path = workspace.path("run", "skipped.json")
        storage.write(
            path, json.dumps([each._asdict() for each in dataset.skipped], indent=1).encode()
        )
    first = dataset.skipped[0]
    raise BuildError(
        f"{count:,} inputs are bad, which is {share:.1%}, and --max-skipped allows "
        f"{settings.max_skipped:.1%}. {path} lists them; the first is {one_line(': '.join(first))}"
    )


def _shards(receipts: Sequence[Receipt]) -> list[Shard]:
    return [shard for receipt in receipts for shard in receipt.shards]


def _holds(dataset: Manifest, receipts: Sequence[Receipt]) -> bool:
    """Whether a dataset's shards are those of the receipts, under whichever names."""
    written = [(shard.size, shard.crc32c) for shard in _shards(receipts) if shard.examples]
    return sorted(written) == sorted((shard.size, shard.crc32c) for shard in dataset.shards)


def _content_digest(receipts: Sequence[Receipt]) -> str:
    return checksums.digest([receipt.content_digest for receipt in receipts])
