"""Resolves split expressions with TFDS, so that both libraries select the same examples."""

from collections.abc import Iterator
from typing import Any

from tensorflow_datasets.core import splits as tfds_splits

from shardwright.errors import UsageError
from shardwright.formats.manifest import Manifest, Shard


def resolve(manifest: Manifest, split: Any) -> Iterator[tuple[Shard, int, int]]:
    """Yields each shard that `split` touches, with the start and stop of its part."""
    infos = {
        name: tfds_splits.SplitInfo(name, [shard.examples for shard in shards], num_bytes=0)
        for name, shards in manifest.splits.items()
    }
    try:
        parts = tfds_splits.AbstractSplit.from_spec(split).to_absolute(infos)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise UsageError(f"Cannot select the split {split!r}: {error}") from error
    for part in parts:
        start = part.from_ or 0
        stop = infos[part.splitname].num_examples if part.to is None else part.to
        for shard in manifest.splits[part.splitname]:
            if max(start, 0) < min(stop, shard.examples):
                yield shard, max(start, 0), min(stop, shard.examples)
            start, stop = start - shard.examples, stop - shard.examples
