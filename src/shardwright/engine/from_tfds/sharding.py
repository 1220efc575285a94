"""Cuts a split into the shards that stock TFDS would write.

`tfds.load` interleaves the shards, so by default their bounds decide the order of its examples.
"""

import itertools
from typing import Any

from shardwright.formats.tfrecord.framing import FRAMING_SIZE
from shardwright.writer.keyed.key_ranges import KeyRange
from shardwright.writer.keyed.runs import SplitSummary


def by_count(shard_config: Any, summary: SplitSummary) -> list[KeyRange]:
    """Gives each shard the same number of examples, as TFDS does for a generator."""
    examples, shards = summary.histogram.examples, _count(shard_config, summary, True)
    return summary.histogram.cut_at([round(examples * (n / shards)) for n in range(shards + 1)])


def by_hash(shard_config: Any, summary: SplitSummary) -> list[KeyRange]:
    """Gives each shard the same range of hashes, as TFDS does on Beam."""
    shards, largest = _count(shard_config, summary, False), max(run.last for run in summary.runs)
    bounds = [*(-(-largest * n // shards) for n in range(shards)), largest + 1]
    examples = summary.histogram.examples // shards
    return [KeyRange(start, stop, 0, None, examples) for start, stop in itertools.pairwise(bounds)]


def _count(shard_config: Any, summary: SplitSummary, is_precise: bool) -> int:
    examples = summary.histogram.examples
    size = summary.histogram.size - FRAMING_SIZE * examples
    return min(examples, shard_config.get_number_shards(size, examples, is_precise))
