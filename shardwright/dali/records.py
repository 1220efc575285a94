"""The arguments of DALI's own TFRecord reader."""

import os
from collections.abc import Sequence
from typing import Any

import shardwright
from shardwright import storage
from shardwright.errors import UsageError
from shardwright.formats.columns import Column, Columns
from shardwright.formats.example_proto import FLAT_VALUES, ROW_LENGTHS
from shardwright.formats.example_values import has_free_shape, storing
from shardwright.manifest import Shard
from shardwright.readers.dataset import Dataset


def tfrecord_arguments(
    path: str | os.PathLike[str],
    split: str | None = None,
    *,
    features: Sequence[str] | None = None,
    index_dir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """The `path`, `index_path` and `features` of `fn.readers.tfrecord`.

    Args:
      split: whole splits, such as "train" or "train+test".
      features: the names of those to read. By default, all that DALI can.
      index_dir: for files made elsewhere, the `--out` of `shardwright index`.
    """
    dataset = shardwright.open(path, split, features=features)
    manifest, spans = dataset._selection.manifest, dataset._spans() or []
    stored = manifest.settings["format"], manifest.settings["compression"]
    if stored != ("tfrecord", "none") or storage.of(dataset.path).remote:
        raise UsageError(f"DALI reads local, uncompressed TFRecord; convert or copy {dataset.path}")
    if not spans:
        raise UsageError(f"{split!r} of {dataset.path} has no examples")
    if any(stop - start != shard.examples for shard, start, stop in spans):
        raise UsageError(f"DALI reads whole shards, and {split!r} takes a part of one")
    # DALI gives stale memory for what a record lacks.
    lacking = [field.name for field in dataset._fields if field.omits_null]
    if lacking and features:
        raise UsageError(
            f"DALI cannot read {lacking[0]!r}, which some records of {dataset.path} lack"
        )
    specs = {}
    wanted = [field for field in dataset._fields if field.name not in lacking]
    for column in Columns(manifest.fields, wanted).all:
        if its := _specs(column):
            specs.update(its)
        elif features or column.in_steps:
            raise UsageError(
                f"DALI cannot read {column.key!r}, a feature list or a list of strings. Build "
                "with --clip-length, or use shardwright.dali.SequenceSource"
            )
    if not specs:
        raise UsageError(f"DALI cannot read any feature of {dataset.path}")
    pairs = [_pair(dataset, shard, index_dir) for shard, _, _ in spans]
    return {"path": [p for p, _ in pairs], "index_path": [i for _, i in pairs], "features": specs}


def _pair(dataset: Dataset, shard: Shard, index_dir: Any) -> tuple[str, str]:
    """DALI checks nothing, so each shard and index is checked here."""
    reader = dataset._selection.reader(shard)
    if shard.index:
        reader.read(shard.examples - 1)
        return reader.path, storage.join(dataset.path, shard.index.name)
    index = storage.join(storage.absolute(index_dir or "."), f"{os.path.basename(reader.path)}.idx")
    lines = storage.read(index).splitlines() if index_dir and os.path.isfile(index) else []
    last = [int(word) for line in lines[-1:] for word in line.split() if word.isdigit()]
    if len(lines) != shard.examples or sum(last) != shard.size:
        raise UsageError(
            f"{reader.path} has no index that fits it. Run `shardwright index {reader.path} --out "
            "DIR`, and pass index_dir"
        )
    return reader.path, index


def _specs(column: Column) -> dict[str, Any]:
    from nvidia.dali import tfrecord

    key, depth = column.key, len(column.lists)
    list_name = storing(column.field, depth > 0).list_name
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
