"""Writes a shard by merging a range of keys from the sorted runs of its split."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import xxhash

from shardwright import formats
from shardwright.errors import BuildError
from shardwright.formats import record_arrays, row_writers
from shardwright.formats.base import Record
from shardwright.formats.serialized import Serialized, Stored
from shardwright.formats.settings import Settings
from shardwright.formats.statistics.collector import StatisticsCollector
from shardwright.formats.tfrecord import batch_layout
from shardwright.formats.tfrecord.example import ExampleCodec
from shardwright.readers.shard import as_written, stored_batch
from shardwright.schema.field import Field
from shardwright.writer import ledger
from shardwright.writer.job import Receipt, Task
from shardwright.writer.keyed import kept_shards, key_names
from shardwright.writer.keyed.kept_shards import IN_LEDGER, KeptShard
from shardwright.writer.keyed.key_ranges import KeyRange
from shardwright.writer.keyed.runs import Merge, Run
from shardwright.writer.monitor import Activity
from shardwright.writer.shard import Destination, write_shard
from shardwright.writer.workspace import Workspace

# What happens to examples that share a key. A generator's "first" is well defined. The order of a
# PCollection is not, so "any" keeps the one whose record has the smallest hash.
Duplicates = Literal["error", "first", "any"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class MergeRange:
    """The records of one shard.

    Attributes:
      fields: the dataset's, without the names of their classes.
      statistics: those to put in the receipt, or None to collect them from the records.
    """

    split: str
    keys: KeyRange
    runs: Sequence[Run]
    duplicates: Duplicates
    fields: tuple[Field, ...]
    statistics: dict[str, Any] | None

    def open(self) -> tuple[Merge, int]:
        """Returns the records, and how many it has dropped since they repeat a key."""
        keys = self.keys
        merge = Merge(self.runs, keys.start, keys.stop, by_content=self.duplicates == "any")
        repeats = merge.repeats() & (merge.entries["name_size"] > 0)  # Bare examples may repeat.
        if repeats.any() and self.duplicates == "error":
            raise _duplicate_error(merge, np.flatnonzero(repeats).tolist(), self.split)
        merge.keep(slice(keys.first, keys.last))
        repeats = repeats[keys.first : keys.last]
        if repeats.any():
            merge.keep(np.flatnonzero(~repeats))
        return merge, int(repeats.sum())


@dataclasses.dataclass(frozen=True)
class MergeJob:
    settings: Settings
    holds_examples: bool = True  # Else the records are already in the shards' format.

    def write(
        self, task: Task[MergeRange | KeptShard], workspace: Workspace, activity: Activity
    ) -> Receipt:
        inputs, settings = task.inputs, self.settings
        if isinstance(inputs, KeptShard):
            return kept_shards.write(task.name, task.digest, inputs, workspace, activity)
        merge, repeats = inputs.open()
        collector, collects = StatisticsCollector(inputs.fields), inputs.statistics is None
        fields = tuple(map(_with_labels_as_numbers, inputs.fields))
        is_avro = settings.format == "avro" and self.holds_examples
        decode = _decoder(fields) if collects or is_avro else None

        def records() -> Iterator[Record]:
            for batch in merge.batches():
                activity.steps += 1
                activity.status.done += len(batch)
                for decoded in decode(batch) if decode else ():
                    if collects:
                        collector.add(decoded)
                    if is_avro:
                        yield decoded
                if not is_avro:
                    yield batch

        shard = write_shard(
            activity.guarded(records()),
            Destination(workspace.output, task.name),
            formats.create(settings.format, settings.compression, fields),
        )
        part = merge.entries[["key", "content"]].astype(IN_LEDGER) if self.holds_examples else b""
        ledger.stage(workspace, task.name, bytes(part), merge.entries["fingerprint"].tobytes())
        return Receipt(
            digest=task.digest,
            shards=[shard],
            content_digest=xxhash.xxh3_128_hexdigest(merge.entries["content"].tobytes()),
            statistics=inputs.statistics or collector.statistics().to_dict(),
            repeats=repeats,
        )


def _decoder(fields: Sequence[Field]) -> Callable[[pa.LargeBinaryArray], Iterable[Stored]]:
    """Its result turns records into stored batches or, if they are large, into examples."""
    codec = ExampleCodec(fields)
    columns = codec.column_decoder()

    def decode(records: pa.LargeBinaryArray) -> Iterable[Stored]:
        batch = None
        if columns and record_arrays.suits_extension(records):
            bounds = batch_layout.offsets_of(records)
            spans = np.column_stack([np.zeros(len(records), np.int64), bounds[:-1], bounds[1:]])
            batch = stored_batch(columns, Serialized([bytes(row_writers.content(records))], spans))
        if batch is None:
            return map(codec.decode, record_arrays.views(records))
        return as_written([batch], fields)

    return decode


def _with_labels_as_numbers(field: Field) -> Field:
    """A writer would check a label against the classes, which the encoder has done already."""
    if field.kind == "label":
        return field.replace(kind="int")
    return field.replace(children=tuple(map(_with_labels_as_numbers, field.children)))


def with_bytes(
    fields: Sequence[Field], keys: Collection[str], prefix: str = ""
) -> tuple[Field, ...]:
    """Turns the text fields that have these keys into bytes."""

    def changed(field: Field) -> Field:
        key = prefix + field.name
        if field.children:
            inner = f"{key}/" if field.kind == "record" else prefix
            return field.replace(children=with_bytes(field.children, keys, inner))
        return field.replace(kind="bytes") if key in keys else field

    return tuple(map(changed, fields))


def _duplicate_error(merge: Merge, positions: Sequence[int], split: str) -> BuildError:
    first, second = (key_names.shown(merge.name(positions[0] + step)) for step in (-1, 0))
    keys = f"the key {first}"
    if first != second:
        keys = f"the keys {first} and {second}, which TFDS takes for one"
    more = f" At least {len(positions) - 1:,} more examples repeat a key." if positions[1:] else ""
    return BuildError(
        f"Two examples of the split {split} have {keys}.{more} Make the keys unique, or set "
        "ignore_duplicates to keep one example for each."
    )
