"""Feeds NVIDIA DALI. docs/dali.md has whole pipelines."""

from shardwright.dali.records import tfrecord_arguments
from shardwright.dali.sequences import SequenceSource

__all__ = ["SequenceSource", "tfrecord_arguments"]
