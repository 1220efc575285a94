"""The last step of a build: checks the receipts, assembles the manifest, and publishes."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardwright import concurrency, formats, storage
from shardwright.errors import BuildError
from shardwright.formats import manifest
from shardwright.formats.manifest import Manifest, Shard, Skipped
from shardwright.formats.statistics import duplicates
from shardwright.formats.statistics.summary import FeatureStatistics
from shardwright.readers import integrity
from shardwright.schema.field import Field
from shardwright.settings import Settings
from shardwright.storage import checksums
from shardwright.writer import publish, receipts, skipping
from shardwright.writer.receipts import Receipt
from shardwright.writer.workspace import Workspace


class Expected(NamedTuple):
    split: str
    shard_name: str
    digest: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Commit:
    """Holds no builder, so that the job of a template, which has no launcher, can run it."""

    name: str
    workspace: Workspace
    settings: Settings
    fields: tuple[Field, ...]
    expected: Sequence[Expected]
    rejected: Sequence[Skipped]
    incidental: Sequence[str]  # The features in which duplicates may differ.
    plan_digest: str
    metadata: Callable[[Manifest], Mapping[str, bytes]]  # The files to store beside the manifest.

    def run(self) -> Manifest:
        threads = self.workspace.files.parallel_requests
        dataset = self._assemble(
            list(concurrency.ordered_map(self._receipt, self.expected, threads))
        )
        skipping.require_few(dataset, self.settings, self.workspace)
        publish.publish(self.workspace, dataset, self.metadata(dataset))
        self.workspace.clear()
        return dataset

    def _receipt(self, expected: Expected) -> Receipt:
        receipt = receipts.find(self.workspace, expected.shard_name, expected.digest)
        if not receipt:
            raise BuildError(
                f"The Beam job ended, but {expected.shard_name} was not written to "
                f"{self.workspace.output}. The workers and the launcher must see the same storage."
            )
        return receipt

    def _assemble(self, finished: Sequence[Receipt]) -> Manifest:
        by_split = collections.defaultdict(list)
        converted: collections.Counter[str] = collections.Counter()
        for expected, receipt in zip(self.expected, finished, strict=True):
            by_split[expected.split].append(receipt)
            converted.update(receipt.converted)
        for split, its_receipts in by_split.items():
            if not any(receipt.shard.examples for receipt in its_receipts):
                skipped = [each for receipt in its_receipts for each in receipt.skipped]
                why = f"; for one, {skipped[0].source}: {skipped[0].reason}" if skipped else ""
                raise BuildError(f"Split {split} is empty: none of its inputs gave an example{why}")
        skipped = [*self.rejected, *(each for receipt in finished for each in receipt.skipped)]
        return Manifest(
            name=self.name,
            settings=self.settings.recorded(),
            fields=self.fields,
            splits={
                split: self._without_empty_shards(split, [each.shard for each in its_receipts])
                for split, its_receipts in by_split.items()
            },
            skipped=tuple(sorted(skipped, key=lambda each: each.source)),
            converted=dict(sorted(converted.items())),
            plan_digest=self.plan_digest,
            content_digest=checksums.digest([receipt.content_digest for receipt in finished]),
            statistics=self._statistics(by_split),
        )

    def _statistics(self, by_split: Mapping[str, Sequence[Receipt]]) -> dict[str, Any]:
        def fingerprints(its_receipts: Sequence[Receipt]) -> bytes:
            paths = [self.workspace.path("fingerprints", each.shard.name) for each in its_receipts]
            requests = self.workspace.files.parallel_requests
            return b"".join(concurrency.prefetched(storage.read, paths, requests))

        count = sum(each.shard.examples for its in by_split.values() for each in its)
        fits = count <= duplicates.MAX_EXAMPLES
        return {
            "splits": {
                split: FeatureStatistics.joined(
                    FeatureStatistics.from_dict(each.figures) for each in its
                ).to_dict()
                for split, its in by_split.items()
            },
            "duplicates": duplicates.find({k: fingerprints(v) for k, v in by_split.items()})
            if fits
            else None,
            "incidental": list(self.incidental),
        }

    def _without_empty_shards(self, split: str, shards: Sequence[Shard]) -> tuple[Shard, ...]:
        """Drops the shards whose inputs were all skipped, and numbers the rest anew."""
        kept = [shard for shard in shards if shard.examples]
        if len(kept) == len(shards):
            return tuple(kept)
        settings, output = self.settings, self.workspace.output
        shard_format = formats.create(settings.format, settings.compression, self.fields)
        renamed = []
        for number, old in enumerate(kept):
            name = manifest.shard_name(self.name, split, settings.format, number, len(kept))
            new = dataclasses.replace(old, name=name)
            if old.index and (index_name := shard_format.index_name(name)):
                new = dataclasses.replace(
                    new, index=dataclasses.replace(old.index, name=index_name)
                )
            for before, after in zip(old.files, new.files, strict=True):
                with contextlib.suppress(FileNotFoundError):  # Moved by an earlier try.
                    self.workspace.files.move(
                        storage.join(output, before.name), storage.join(output, after.name)
                    )
            if problems := integrity.file_problems(output, new):
                raise BuildError(f"In {output}, {problems[0]}; run the build again")
            renamed.append(new)
        return tuple(renamed)
