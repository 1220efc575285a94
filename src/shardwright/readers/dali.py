"""Feeds DALI, through its own TFRecord reader or through an external source of video clips."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from shardwright import storage
from shardwright.errors import BadInputError, UsageError
from shardwright.formats.manifest import Shard
from shardwright.formats.tfrecord.columns import FLAT_VALUES, ROW_LENGTHS, Column, Columns
from shardwright.formats.tfrecord.values import has_free_shape, value_codec
from shardwright.readers.opening import Path, open_view
from shardwright.readers.view import DatasetView, OpenDataset, view_of
from shardwright.schema.field import MEDIA, Example, Field
from shardwright.util.options import check_choice, check_int

if TYPE_CHECKING:
    from nvidia.dali.types import BatchInfo


def tfrecord_arguments(
    path: Path | Sequence[Path],
    split: str | None = None,
    *,
    features: Sequence[str] | None = None,
    index_dir: Path | None = None,
) -> dict[str, Any]:
    """Returns the `path`, `index_path` and `features` arguments of `fn.readers.tfrecord`.

    Args:
      path: a local dataset in uncompressed TFRecord, or a list of them, or external files.
      split: whole splits, such as "train" or "train+test".
      features: the names of the features to read. By default it reads all that DALI can.
      index_dir: for external files, the `--out` of `shardwright index`.
    """
    dataset = open_view(path, split, features=features)
    manifest, spans = dataset.manifest, dataset.spans() or []
    stored = manifest.settings["format"], manifest.settings["compression"]
    if stored != ("tfrecord", "none") or storage.get_filesystem(dataset.path).remote:
        raise UsageError(f"DALI reads local, uncompressed TFRecord; convert or copy {dataset.path}")
    if not spans:
        raise UsageError(f"{split!r} of {dataset.path} has no examples")
    if any(stop - start != shard.examples for shard, start, stop in spans):
        raise UsageError(f"DALI reads whole shards, and {split!r} takes a part of one")
    # DALI returns stale memory for a feature that a record lacks.
    omitted = [field.name for field in dataset.fields if field.omits_null]
    if omitted and features:
        raise UsageError(
            f"DALI cannot read {omitted[0]!r}, which some records of {dataset.path} lack"
        )
    specs = {}
    wanted = [field for field in dataset.fields if field.name not in omitted]
    for column in Columns(manifest.fields, wanted).all:
        parts = _specs(column)
        if parts:
            specs.update(parts)
        elif features or column.in_steps:
            raise UsageError(f"DALI cannot read {column.key!r}, {_why_unreadable(column)}")
    if not specs:
        raise UsageError(f"DALI cannot read any feature of {dataset.path}")
    return {
        "path": [dataset.selection.reader(span.shard).path for span in spans],
        "index_path": [_index_path(dataset, span.shard, index_dir) for span in spans],
        "features": specs,
    }


def _why_unreadable(column: Column) -> str:
    field = column.field
    if column.in_steps:
        return "a feature list. Build with --clip-length, or use shardwright.dali.SequenceSource"
    if field.kind in MEDIA:
        return (
            f"a list of {field.kind} files. For frames, build with --clip-length, or use "
            "shardwright.dali.SequenceSource"
        )
    if field.numpy_dtype == "float64":
        return (
            "a list of float64, since TFRecord holds each as a string, and DALI reads no list of "
            "those. Build it as float32, with --schema for a table"
        )
    if field.kind == "tensor":
        return "a list of tensors that are stored as bytes. Build it with no `encoding`"
    return "a list of strings. Use shardwright.dali.SequenceSource"


def _index_path(dataset: DatasetView, shard: Shard, index_dir: Path | None) -> str:
    """DALI checks nothing, so each shard and index is checked here."""
    reader = dataset.selection.reader(shard)
    if shard.index:
        reader.read(shard.examples - 1)
        return reader.path.removesuffix(shard.name) + shard.index.name
    index = storage.join(storage.absolute(index_dir or "."), f"{os.path.basename(reader.path)}.idx")
    lines = storage.read(index).splitlines() if index_dir and os.path.isfile(index) else []
    last = [int(word) for line in lines[-1:] for word in line.split() if word.isdigit()]
    if len(lines) != shard.examples or sum(last) != shard.size:
        raise UsageError(
            f"{reader.path} has no matching index. Run `shardwright index {reader.path} --out "
            "DIR`, and pass index_dir"
        )
    return index


def _specs(column: Column) -> dict[str, Any]:
    from nvidia.dali import tfrecord

    key, depth = column.key, len(column.lists)
    list_name = value_codec(column.field, depth > 0).list_name
    if column.in_steps or (list_name == "bytes_list" and depth):
        return {}
    lengths = tfrecord.VarLenFeature(tfrecord.int64, 0)
    if list_name == "bytes_list":
        string = tfrecord.FixedLenFeature([], tfrecord.string, "")
        has_shape = has_free_shape(column.field)
        return {f"{key}/value": string, f"{key}/shape": lengths} if has_shape else {key: string}
    details = (tfrecord.int64, 0) if list_name == "int64_list" else (tfrecord.float32, 0.0)
    if depth > 1:
        rows = {f"{key}/{ROW_LENGTHS}{level}": lengths for level in range(depth - 1)}
        return {f"{key}/{FLAT_VALUES}": tfrecord.VarLenFeature(*details), **rows}
    is_many = depth or column.field.kind == "tensor"
    return {
        key: tfrecord.VarLenFeature(*details) if is_many else tfrecord.FixedLenFeature([], *details)
    }


class _Order(NamedTuple):
    epoch: int
    indexes: np.ndarray


class SequenceSource:
    """Yields a clip of each video to DALI, which cannot read a SequenceExample's feature lists.

    Call `outputs()` inside a pipeline's definition. An epoch has each video once, over all shards.

    Args:
      dataset: a dataset whose top-level lists have an element for each frame.
      batch_size: the clips in a batch. Give the pipeline the same.
      frames: the length of a clip. A shorter video repeats its last frame.
      start: where a clip starts: at "random", or at the "first" frame.
      shuffle: give each epoch an order of its own, and not the stored order.
      seed: with the epoch, it decides the order and where each clip starts.
      shard_id: the number of this process, from 0.
      num_shards: the number of processes that share each epoch.
    """

    def __init__(
        self,
        dataset: OpenDataset,
        batch_size: int,
        frames: int,
        *,
        start: Literal["random", "first"] = "random",
        shuffle: bool = True,
        seed: int = 0,
        shard_id: int = 0,
        num_shards: int = 1,
    ) -> None:
        view = view_of(dataset)
        self._dataset = view
        check_int("batch_size", batch_size)
        check_int("frames", frames)
        check_int("num_shards", num_shards)
        check_int("seed", seed, least=0)
        check_int("shard_id", shard_id, least=0)
        if shard_id >= num_shards:
            raise UsageError(f"shard_id must be below num_shards, {num_shards}; got {shard_id}")
        check_choice("start", start, ("random", "first"))
        # This uses all stored features, so that omitting some never makes a context list per-frame.
        stored = view.manifest.fields
        steps = [field for field in stored if field.packing == "steps"]
        self._lists = {field.name for field in steps or stored if field.kind == "list"}
        self._batch_size, self._frames = batch_size, frames
        self._start, self._shuffle, self._seed = start, shuffle, seed
        self._share = slice(shard_id, None, num_shards)
        self._fields = [field for field in view.fields if self._output_count(field)]
        if not any(field.name in self._lists for field in self._fields):
            raise UsageError(
                f"{view.path}: none of the features read is a per-frame list of numbers or "
                "strings that cannot be null"
            )
        self._last_order: _Order | None = None

    def outputs(self, **options: Any) -> dict[str, Any]:
        """Returns the nodes of `fn.external_source`, by feature.

        Encoded frames give a list of nodes. A list of numbers for each frame gives its values and
        their count in each frame. Other nested features, tensors and nullable features are omitted.

        Args:
          **options: further arguments of `fn.external_source`.
        """
        from nvidia.dali import fn

        count = sum(map(self._output_count, self._fields))
        nodes = iter(fn.external_source(self, count, batch=True, batch_info=True, **options))
        found = {}
        for field in self._fields:
            parts = [next(nodes) for _ in range(self._output_count(field))]
            is_one = field.name not in self._lists or field.element.batch_dtype
            found[field.name] = parts[0] if is_one else parts
        return found

    def __call__(self, batch: "BatchInfo") -> list[list[np.ndarray]]:
        first = batch.iteration * self._batch_size
        chosen = self._order(batch.epoch_idx)[first : first + self._batch_size].tolist()
        if not chosen:
            raise StopIteration
        samples = [self._sample(index, batch.epoch_idx) for index in chosen]
        return list(map(list, zip(*samples, strict=True)))

    def _order(self, epoch: int) -> np.ndarray:
        """Returns this shard's videos. It is cached, since a shuffle per batch takes n² time."""
        if self._last_order is None or self._last_order.epoch != epoch:
            order = np.arange(len(self._dataset))
            if self._shuffle:
                np.random.default_rng([self._seed, epoch]).shuffle(order)
            self._last_order = _Order(epoch, order[self._share])
        return self._last_order.indexes

    def _output_count(self, field: Field) -> int:
        """Returns the number of DALI outputs that a feature has."""
        value = field.element if field.kind == "list" else field
        leaf = value.element if value.kind == "list" else value
        is_nullable = field.nullable or value.nullable or leaf.nullable
        if is_nullable or leaf.children or leaf.kind == "tensor":
            return 0
        is_per_frame = field.name in self._lists
        if value is not leaf:  # A list for each frame gives its numbers, and their counts.
            return 2 if leaf.batch_dtype and is_per_frame else 0
        if leaf.batch_dtype:
            return 1
        if is_per_frame:  # An output cannot hold several strings.
            return self._frames
        return 0 if field.kind == "list" else 1

    def _sample(self, index: int, epoch: int) -> list[np.ndarray]:
        video: Example = self._dataset.read(index)
        lengths = {f.name: len(video[f.name]) for f in self._fields if f.name in self._lists}
        count = min(lengths.values())
        if not 0 < count == max(lengths.values()):
            problem = BadInputError(
                f"its lists are empty, or differ in length: {lengths}. To omit one, pass "
                "`features` to shardwright.open"
            )
            raise self._dataset.error_at(index, problem)
        slack = max(0, count - self._frames) if self._start == "random" else 0
        start = int(np.random.default_rng([self._seed, epoch, index]).integers(slack + 1))
        positions = [min(place, count - 1) for place in range(start, start + self._frames)]
        arrays = []
        for field in self._fields:
            value = video[field.name]
            if field.name in self._lists:
                value = [value[position] for position in positions]
            arrays += _arrays(field, value)
        return arrays


def _arrays(field: Field, value: Any) -> list[np.ndarray]:
    element = field.element if field.kind == "list" else field
    if element.kind == "list":
        flat = [each for frame in value for each in frame]
        counts = np.array(list(map(len, value)), np.int64)
        return [np.array(flat, element.element.batch_dtype), counts]
    if element.batch_dtype:
        return [np.array(value, element.batch_dtype)]
    strings = value if field.kind == "list" else [value]
    return [np.frombuffer(s.encode() if isinstance(s, str) else s, np.uint8) for s in strings]
