"""The job of an update, whose tasks write new shards or rewrite stored ones without some inputs."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, cast

from shardwright import storage
from shardwright.formats.base import Record
from shardwright.formats.manifest import Shard, Skipped
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.readers import integrity
from shardwright.readers.shard import as_written
from shardwright.readers.view import DatasetView, Selection, Span
from shardwright.writer import ledger
from shardwright.writer.forked_job import ForkedJob
from shardwright.writer.job import Receipt, Task, find_receipt
from shardwright.writer.ledger import Entry, Part
from shardwright.writer.monitor import Activity
from shardwright.writer.shard import Destination, write_shard
from shardwright.writer.source_job import SourceJob, StagedItems
from shardwright.writer.updating.versions import Parent
from shardwright.writer.workspace import Workspace


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """The `ranges` of a stored shard's examples. The file `part` has their part of the ledger."""

    shard: Shard
    ranges: Sequence[range]
    part: str

    @property
    def fingerprints(self) -> str:
        return f"{self.part}.fingerprints"

    def entries(self) -> Sequence[Entry]:
        return Part.from_bytes(storage.read(self.part)).entries


@dataclasses.dataclass(frozen=True)
class UpdateJob:
    """Rewrites the shards of `parent`, and leaves the new ones to `source`."""

    source: SourceJob | ForkedJob
    parent: Parent

    def write(
        self, task: Task[Rewrite | StagedItems], workspace: Workspace, activity: Activity
    ) -> Receipt:
        rewrite, recipe = task.inputs, self.source.recipe
        if not isinstance(rewrite, Rewrite):
            return self.source.write(cast(Task[StagedItems], task), workspace, activity)
        collector = StatisticsCollector(recipe.fields, recipe.processing.incidental)

        def records() -> Iterator[Record]:
            for record in _read(self.parent, rewrite):
                activity.steps += 1
                activity.status.done += 1 if isinstance(record, dict) else len(record)
                yield collector.add(record)

        written = write_shard(
            activity.guarded(records()),
            Destination(workspace.output, task.name),
            self.parent.dataset.shard_format(),
        )
        part = Part(rewrite.entries(), collector.statistics().to_dict())
        ledger.stage(workspace, task.name, part.to_bytes(), storage.read(rewrite.fingerprints))
        return receipt_of(task.digest, written, part)


def skipped_in(entries: Sequence[Entry]) -> list[Skipped]:
    return [Skipped(entry.source, reason) for entry in entries for reason in entry.skipped]


def receipt_of(digest: str, shard: Shard, part: Part) -> Receipt:
    """Returns the receipt of a shard whose inputs were loaded by an earlier build."""
    return Receipt(
        digest=digest,
        shards=[shard],
        content_digest=shard.crc32c,
        skipped=skipped_in(part.entries),
        converted=part.conversions(),
        statistics=dict(part.statistics),
    )


def is_written(workspace: Workspace, task: Task[Rewrite]) -> bool:
    """Removes a receipt that no longer holds, since a worker would trust it."""
    receipt = find_receipt(workspace, task.name, task.digest)
    if receipt and not integrity.file_problems(workspace.output, receipt.shards[0]):
        written = Part.from_bytes(storage.read(workspace.path("ledger", task.name)))
        if written.entries == task.inputs.entries():
            return True
    workspace.files.remove(workspace.path("receipts", task.name))
    return False


def _read(parent: Parent, rewrite: Rewrite) -> Iterator[Any]:
    """Yields stored examples, as batches where the fields allow it."""
    fields = parent.dataset.fields
    spans = [Span(rewrite.shard, each.start, each.stop) for each in rewrite.ranges]
    selection = Selection(*parent, spans, fields)
    view = DatasetView(selection, range(len(selection)), decodes_media=False)
    return as_written(view.read_stored(), fields)
