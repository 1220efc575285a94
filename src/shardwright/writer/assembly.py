"""Assembles the manifest of a dataset from the receipts of its shards, and commits it."""

import collections
import contextlib
import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardwright import formats, storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, Shard, Skipped, StoredFile
from shardwright.formats.settings import Settings
from shardwright.formats.statistics import duplicates
from shardwright.formats.statistics.summary import FeatureStatistics
from shardwright.readers import integrity
from shardwright.schema.field import Field
from shardwright.storage import checksums
from shardwright.util import concurrency
from shardwright.util.terminal import one_line
from shardwright.writer import ledger
from shardwright.writer.commit import commit
from shardwright.writer.job import Receipt, read_receipts
from shardwright.writer.workspace import Workspace

# Returns TFDS's files for a dataset, by name.
Metadata = Callable[[Manifest], Mapping[str, bytes]]


class ExpectedShard(NamedTuple):
    split: str
    name: str
    digest: str  # That of its task.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetCommitter:
    """Holds no builder, so that a worker can run it."""

    name: str
    settings: Settings
    fields: tuple[Field, ...]
    expected: Sequence[ExpectedShard]
    rejected: Sequence[Skipped]
    incidental: Sequence[str]
    plan_digest: str
    metadata: Metadata
    # The digest of each task that read the inputs, by name, if those did not write the shards.
    loaded: Mapping[str, str] = dataclasses.field(default_factory=dict)
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For the ledger.
    history: Sequence[Any] = ()
    without_shard: ledger.Part | None = None  # What an update keeps of the ledger besides shards.

    @property
    def proof(self) -> tuple[str, str]:
        return manifest.FILE_NAME, self.plan_digest

    def commit(self, workspace: Workspace) -> None:
        receipts = read_receipts(workspace, {each.name: each.digest for each in self.expected})
        dataset = self._assemble(workspace, receipts)
        check_skipped_share(dataset, self.settings, workspace)
        metadata = {**self.metadata(dataset), **dataset.to_files()}
        self._write_ledger(workspace, dataset)
        commit(dataset.shards, workspace, metadata, manifest.MARKERS, [ledger.FILE_NAME])

    def _write_ledger(self, workspace: Workspace, dataset: Manifest) -> None:
        tasks = list(self.loaded) or [each.name for each in self.expected]
        has_fingerprints = not self.loaded and dataset.statistics["duplicates"] is not None
        parts = ledger.read_staged(workspace, tasks, has_fingerprints)
        last = [(self.without_shard.to_bytes(), b"")] if self.without_shard else []
        ledger.write(workspace.output, dataset, self.recipe, itertools.chain(parts, last))

    def _assemble(self, workspace: Workspace, receipts: Sequence[Receipt]) -> Manifest:
        by_split = collections.defaultdict(list)
        converted: collections.Counter[str] = collections.Counter()
        converted.update(self.without_shard.conversions() if self.without_shard else {})
        for expected, receipt in zip(self.expected, receipts, strict=True):
            by_split[expected.split].append(receipt)
        receipts = read_receipts(workspace, dict(self.loaded)) or receipts
        for receipt in receipts:
            converted.update(receipt.converted)
        for split, its in by_split.items():
            if not any(shard.examples for shard in _shards(its)):
                skipped = [each for receipt in its for each in receipt.skipped]
                why = f"; for one, {one_line(': '.join(skipped[0]))}" if skipped else ""
                raise BuildError(f"Split {split} is empty: none of its inputs gave an example{why}")
        skipped = [*self.rejected, *(each for receipt in receipts for each in receipt.skipped)]
        return Manifest(
            name=self.name,
            settings=self.settings.recorded(),
            fields=self.fields,
            splits={
                split: self._without_empty_shards(workspace, split, _shards(its))
                for split, its in by_split.items()
            },
            skipped=tuple(sorted(skipped, key=lambda each: each.source)),
            converted=dict(sorted(converted.items())),
            plan_digest=self.plan_digest,
            content_digest=checksums.digest([receipt.content_digest for receipt in receipts]),
            statistics=self._statistics(workspace, by_split),
            history=tuple(self.history),
        )

    def _statistics(
        self, workspace: Workspace, by_split: Mapping[str, Sequence[Receipt]]
    ) -> dict[str, Any]:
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
            "incidental": list(self.incidental),
        }

    def _without_empty_shards(
        self, workspace: Workspace, split: str, shards: Sequence[Shard]
    ) -> tuple[Shard, ...]:
        """Drops the shards whose inputs were all skipped, and renumbers the rest."""
        kept = [shard for shard in shards if shard.examples]
        if len(kept) == len(shards):
            return tuple(kept)
        settings, renamed = self.settings, []
        shard_format = formats.create(settings.format, settings.compression, self.fields)
        for number, old in enumerate(kept):
            name = manifest.shard_name(self.name, split, settings.format, number, len(kept))
            index_name = shard_format.index_name(name) or ""
            index = old.index and StoredFile(index_name, old.index.size, old.index.crc32c)
            renamed.append(new := dataclasses.replace(old, name=name, index=index))
            _move_shard(workspace, old, new)
        return tuple(renamed)


def _move_shard(workspace: Workspace, old: Shard, new: Shard) -> None:
    """Renames a shard and its index in the workspace's output folder. The call is idempotent."""
    output = workspace.output
    for before, after in zip(old.files, new.files, strict=True):
        with contextlib.suppress(FileNotFoundError):  # An earlier attempt has moved it.
            workspace.files.move(
                storage.join(output, before.name), storage.join(output, after.name)
            )
    if problems := integrity.file_problems(output, new):
        raise BuildError(f"In {output}, {problems[0]}; run the build again")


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
